"""Score models both with bese and with a plain loop, and print the results as JSON.

It runs in a process of its own, since transformers needs an older tokenizers than the other tests.
"""

import json
import math
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

import bese
from bese.reports import hf_model
from bese.reports.corpus_score import score_corpus
from bese.tokenizers.conversion import convert
from tests.support import prose

TEXTS = ["The quiet otter swam home.", "", "Café, naïve: 12 345!\n\n\tIndented 語", *prose(4, words=25)]
SHAPE = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE |= {"max_position_embeddings": 24, "initializer_range": 0.5}
CAPPED = {"num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 16, "final_logit_softcapping": 1.0}


@torch.no_grad()
def plain_loop(model, documents, context, stride):
    """Return text_bpb and val_bpb. Each document is a list of ids with both its marks."""
    nats = []
    for ids in documents:
        losses, start = [], 0
        while len(losses) < len(ids) - 1:
            window = torch.tensor(ids[start : start + context + 1])
            logits = model(window[None, :-1]).logits[0]
            found = -logits.log_softmax(-1).gather(1, window[1:, None])[:, 0]
            losses += found.tolist()[len(losses) - start :]
            start += stride or context
        nats.append((sum(losses[:-1]), sum(losses)))
    return [sum(column) / math.log(2) / len("".join(TEXTS).encode()) for column in zip(*nats, strict=True)]


def attempt(model, **options):
    try:
        return asdict(score_corpus(model, TEXTS, **options))
    except bese.InputError as error:
        return {"error": str(error)}


def tiny_models(home):
    tokenizer, results = bese.train(prose(40, seed=1), 300), {}
    documents = [[tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id] for text in TEXTS]
    torch.manual_seed(0)

    def save(name, model):
        model.eval().save_pretrained(home / name)
        (home / name / "tokenizer.json").write_bytes(convert(tokenizer, "hf", "ours"))
        return model

    def edit_config(name, **fields):
        path = shutil.copytree(home / "gpt2", home / name) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    hf_model.MAX_LOGITS = 300 * 50  # A pass then takes several slices.
    gpt2 = save("gpt2", transformers.GPT2LMHeadModel(transformers.GPT2Config(**SHAPE)))
    capped = save("capped", transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SHAPE, **CAPPED)))
    edit_config("kernel", attn_implementation="nobody/kernel")
    edit_config("quantized", quantization_config={"quant_method": "mxfp4"})
    for name, model, options in [
        ("kernel", gpt2, {}),
        ("gpt2", gpt2, {}),
        ("gpt2", gpt2, {"context": 10, "stride": 3}),
        ("capped", capped, {}),
    ]:
        expected = plain_loop(model, documents, options.get("context", 24), options.get("stride", 0))
        results[" ".join([name, *options])] = attempt(home / name, **options) | {"expected": expected}

    results["too long"] = attempt(home / "gpt2", context=25)
    save("few ids", transformers.GPT2LMHeadModel(transformers.GPT2Config(**SHAPE | {"vocab_size": 100})))
    xlnet = transformers.XLNetConfig(vocab_size=300, d_model=16, n_layer=1, n_head=2, initializer_range=0.5)
    save("xlnet", transformers.XLNetLMHeadModel(xlnet))
    edit_config("bert", model_type="bert", architectures=["BertForMaskedLM"])
    edit_config("t5", model_type="t5", architectures=["T5ForConditionalGeneration"], is_encoder_decoder=True)
    edit_config("deeper", n_layer=2)
    for name, kind in ("own kind", "mine"), ("own class", "gpt2"):
        code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.MyModel"}
        edit_config(name, model_type=kind, architectures=["MyModel"], auto_map=code)
        (home / name / "mine.py").write_text(f"open({str(home / 'ran')!r}, 'w')")
    edit_config("damaged")
    (home / "damaged/model.safetensors").write_bytes(b"cut short")
    names = "few ids", "xlnet", "bert", "t5", "deeper", "own kind", "own class", "damaged", "quantized"
    return results | {name: attempt(home / name) for name in names}


def published_model(name):
    result = attempt(f"hf://{name}")
    if "error" not in result:
        # AutoTokenizer would rebuild SmolLM2's tokenizer without the file's rule for digits.
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, use_kernels=False
        )
        documents = [
            [model.config.bos_token_id, *tokenizer.encode(text), model.config.eos_token_id] for text in TEXTS
        ]
        result["expected"] = plain_loop(model, documents, model.config.max_position_embeddings, 0)
    return result


if __name__ == "__main__":
    published = {name: published_model(name) for name in sys.argv[2:]}
    print(json.dumps(published | tiny_models(Path(sys.argv[1]))))
