"""CANONICAL_MASK against the encoders themselves, and TREE_EMBEDDING against sums written out by hand."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

import bese
from bese.compression.coding import compress, decompress, encode_exactly
from bese.compression.container import OVERHEAD_BYTES
from bese.errors import InputError
from bese.formats.run import load_run_summary
from bese.gpt import GPT, build_model, load_run
from bese.gpt.token_tree import canonical_mask
from bese.tokenizers.token_tree import describe_tokens
from bpe_fast.split import SPLITS
from tests.gpt.test_launcher import WITH_THREE_LIBRARIES_ONLY, run_main
from tests.gpt.toy import ROOT, TINY, TOKENIZER, launch, tiny_config, train_tiny
from tests.support import prose, read_jsonl, read_shard, write_shard

# Few fragments, so that a small vocabulary merges nearly all that the splits let meet.
FRAGMENTS = [
    *(
        text.encode()
        for text in [*"aeslltSEL  \n\t12'!/.", "'s", "'ll", "'RE", "é", "É", "中", "\u0301", "\u017f"]
    ),
    *(b"\xe4", b"\xb8", b"\xf0\x9f", "\ue001".encode(), "\U0001f600".encode()),
]
BOTH = {"canonical_mask": True, "tree_embedding": True, "eval_mode": "ttt", "ttt_rank": 2, "iterations": 4}


def babble(count, seed, fragments=FRAGMENTS):
    rng = random.Random(seed)
    return [b"".join(rng.choices(rng.sample(fragments, 5), k=rng.randrange(40))) for _ in range(count)]


def mask_of(tokenizer):
    return canonical_mask(json.dumps(describe_tokens(tokenizer, with_mask=True)))


def false_masks(tokenizer, mask, texts):
    ids, offsets = tokenizer.encode_batch(texts)
    ids = np.insert(ids, offsets, tokenizer.bos_id)
    wrong = np.flatnonzero(mask[ids[:-1], ids[1:]])
    return [[tokenizer.vocab[token] for token in ids[max(0, at - 2) : at + 3]] for at in wrong[:3]]


@pytest.mark.parametrize(
    "options",
    [
        *({"split": split} for split in SPLITS),
        *({"split": split, "transform": "case", "cross_words_after": 500} for split in ("gpt2", "o200k")),
        {"transform": "caseops", "whole_characters": True},
        {"whole_characters": True, "cross_words_after": 450},
        *(
            {"alphabet": name, "split": split}
            for name in ("bese", "bese-lossless")
            for split in ("none", "cl100k", "o200k")
        ),
        {"alphabet": "bese40", "split": "gpt2", "cross_words_after": 200},
        {"model": "sp-bpe"},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_no_pair_that_the_encoder_writes_is_masked(options):
    fragments = FRAGMENTS[:-5] if "model" in options else FRAGMENTS
    tokenizer = bese.train(babble(1500, 0, fragments), 600, **options)
    mask = mask_of(tokenizer)
    assert mask.mean() > 0.003
    assert false_masks(tokenizer, mask, babble(12_000, 1)) == []


def test_with_no_split_the_mask_is_exactly_what_the_encoder_rejects():
    tokenizer = bese.train(babble(300, 0), 330, split="none")
    tokens = [token for token in range(4, 330) if token >= 260 or bytes([token - 4]) in b"ales '"]
    texts = {token: tokenizer.decode_bytes([token]) for token in tokens}
    rejected = [[tokenizer.encode(texts[a] + texts[b]) != [a, b] for b in tokens] for a in tokens]
    assert mask_of(tokenizer)[np.ix_(tokens, tokens)].tolist() == rejected


@pytest.mark.parametrize("name", ["fineweb_1024_bpe", "fineweb_8192_caseops"])
def test_the_challenges_models_write_no_masked_pair(test_data, name):
    tokenizer = bese.load(test_data / f"sentencepiece/{name}.model")
    mask = mask_of(tokenizer)
    assert mask.mean() > 0.01
    assert false_masks(tokenizer, mask, read_jsonl(test_data / "corpora/fineweb200.jsonl")) == []
    if name == "fineweb_1024_bpe":  # SentencePiece itself wrote these.
        ids = read_shard(test_data / "baseline/fineweb_val_000000.bin")
        assert not mask[ids[:-1], ids[1:]].any()


def test_a_tokenizer_without_merges_is_refused():
    with pytest.raises(InputError, match="TREE_EMBEDDING does not know this tokenizer"):
        describe_tokens(bese.train(prose(5), 30, model="chars"), with_mask=False)


@pytest.mark.parametrize("tied", [True, False])
def test_the_tree_embedding_is_a_plain_model_with_summed_rows(tied):
    left, right = [-1] * 38 + [4, 38], [-1] * 38 + [5, 38]
    config = tiny_config(tree_embedding=True, tree_decay=0.5, tie_embeddings=tied, smear=True, bos_id=1)
    model = GPT(config.with_token_tree(json.dumps({"left": left, "right": right})))
    plain = GPT(tiny_config(tie_embeddings=False, smear=True, bos_id=1))
    weights = {name: 0.3 * torch.randn_like(part) for name, part in model.state_dict().items()}
    model.load_state_dict(weights)
    inputs, outputs = (
        weights["tok_emb.weight"].clone(),
        weights.get("lm_head.weight", weights["tok_emb.weight"]).clone(),
    )
    for rows, leaf in (inputs, 5), (outputs, 4):
        rows[39] += 0.5 * rows[38] + 0.25 * rows[leaf]
        rows[38] += 0.5 * rows[leaf]
    plain.load_state_dict(weights | {"tok_emb.weight": inputs, "lm_head.weight": outputs})
    ids = torch.tensor([[1, 39, 38, 5, 39]])
    torch.testing.assert_close(model.logits(ids), plain.logits(ids))


@pytest.fixture(scope="module")
def aware(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("aware")
    bese.export(prose(60), tokenizer, folder / "shards", val_docs=1)
    return train_tiny(
        folder / "run", data_path=folder / "shards", quantizer="gptq", calibration_tokens=64, **BOTH
    )


def test_every_mode_scores_with_the_mask_and_compress_proves_it(aware):
    run, text = load_run(aware.folder), prose(1, seed=5)[0].encode()[:200]
    assert run.evaluate()[0] == aware.summary.score
    ids = encode_exactly(run, text)
    probabilities = run.model.predict(torch.from_numpy(ids[None, :16]))[0].softmax(-1).numpy()
    assert ((probabilities == 0) == canonical_mask(run.config.token_tree)[ids[:16]]).all()
    for mode in "stream", "documents", "ttt":
        content, score = compress(run, text, mode=mode), run.score(ids, mode=mode, text_bytes=len(text))
        assert len(content) - OVERHEAD_BYTES == pytest.approx(score.val_bpb * len(text) / 8, abs=8)
        assert decompress(run, content, "file") == text


def test_the_packed_script_holds_the_merges_and_counts_them(aware, finished, tmp_path):
    shutil.copy(aware.folder / "train_gpt.py", tmp_path)
    settings = TINY | aware.summary.recipe | {"data_path": aware.folder.parent / "shards", "run_id": "again"}
    done = launch("-c", WITH_THREE_LIBRARIES_ONLY, cwd=tmp_path, **settings)
    assert done.returncode == 0, done.stderr
    assert load_run_summary(tmp_path / "runs/again").score == aware.summary.score
    assert aware.summary.code_bytes > finished.summary.code_bytes + 100


def test_a_script_without_the_merges_refuses(aware, tmp_path, monkeypatch, capsys):
    assert (
        run_main(monkeypatch, **TINY | BOTH, data_path=aware.folder.parent / "shards", out_dir=tmp_path) == 2
    )
    assert "uncounted" in capsys.readouterr().err


@pytest.mark.parametrize("split", ["train", "val"])
def test_shards_with_a_masked_pair_are_refused_before_training(tmp_path, split):
    (tmp_path / "toy.json").write_text(json.dumps(TOKENIZER))
    for name in "train", "val":  # The tokenizer joins 4 and 5.
        write_shard(tmp_path / f"toy_{name}_000000.bin", [1, 38, 39, 4, 5 if name == split else 6] * 20)
    with pytest.raises(InputError, match=f"{split}.*at token 4, id 5 follows id 4"):
        train_tiny(
            tmp_path / "run", data_path=tmp_path, tokenizer_path=tmp_path / "toy.json", canonical_mask=1
        )
    assert not (tmp_path / "run").exists()


def test_both_compile_as_one_graph_with_the_examples_hooks(aware):
    tree = (aware.folder / "token_tree.json").read_text()
    settings = BOTH | {"vocab_size": 320, "num_layers": 1, "model_file": ROOT / "examples/auxiliary_head.py"}
    model = build_model(tiny_config(**settings).with_token_tree(tree))
    model.progress, (ids, targets) = torch.tensor(0.5), torch.randint(320, (2, 2, 16))
    compiled = torch.compile(model.training_loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, targets), model.training_loss(ids, targets))
