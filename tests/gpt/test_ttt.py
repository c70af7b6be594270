import json
import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from bese.errors import InputError
from bese.formats.run import Score
from bese.gpt import LanguageModel, Linear, Role, load_run
from bese.gpt.runtime import Runtime
from bese.gpt.saved_run import score_model
from bese.gpt.score import Adapters, Evaluator
from tests.gpt.test_evaluation import CPU, nats_token_by_token
from tests.gpt.toy import FROZEN, LAUNCHER, TINY, TWO_RANKS, launch, random_model, stutter, tiny_config
from tests.support import write_shard

SETTINGS = {"bos_id": 1, "ttt_chunk": 6, "ttt_rank": 3, "ttt_lr": 0.01, "loop_passes": 2}
SETTINGS |= {"loop_first_layer": 1, "loop_last_layer": 1, "eval_mode": "ttt"}
# The stream starts inside a document, has an empty one, and has ends both on and off the chunks' ends.
DOCUMENTS = [[7, 8], *([1, *stutter(count, count)] for count in (40, 0, 5, 11, 18)), [1]]
TOKENS = np.concatenate(DOCUMENTS)
SPANS = [[*document, following[0]] for document, following in pairwise(DOCUMENTS)]


def nats(model, runtime=CPU, tokens=TOKENS, **settings):
    score = Evaluator(tokens, 1, replace(tiny_config(**SETTINGS), **settings), runtime).scorer(model)()
    assert score.tokens == len(tokens) - 1
    return score.val_bpb * math.log(2)


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(**SETTINGS))


@pytest.mark.parametrize("stride", [0, 5])
def test_a_document_is_scored_as_if_it_stood_alone(model, stride):
    expected = sum(nats_token_by_token(model, span, 16, stride or 16) for span in SPANS)
    assert nats(model, eval_mode="documents", eval_stride=stride) == pytest.approx(expected, rel=1e-5)


def nats_by_the_recipe(model, span):
    """One document, with a hook for each adapter and torch's own AdamW."""
    modules = [model.lm_head]
    modules += [part for b in model.blocks for part in (b.attn.c_q, b.attn.c_k, b.attn.c_v, b.attn, b.mlp)]
    random, matrices, calls = np.random.RandomState(0), [], []

    def adapt(module, inputs, y):
        x, call = inputs[0], len(calls)
        calls.append(module)
        if 2 * call == len(matrices):
            a = torch.tensor(random.uniform(-1, 1, (3, 16)) / 4, dtype=torch.float32)
            matrices.extend([a.requires_grad_(), torch.zeros(y.size(-1), 3, requires_grad=True)])
        return y + 1.8 * x @ matrices[2 * call].T @ matrices[2 * call + 1].T

    hooks = [module.register_forward_hook(adapt) for module in modules]
    span, total, optimizer = torch.tensor([span]), 0.0, None
    for first in range(0, span.size(1) - 1, 6):
        calls.clear()
        window = span[:, max(0, first + 6 - 16) : first + 7]
        losses = model.losses(window[:, :-1], window[:, 1:])[0, min(first, 10) :]
        total += losses.sum().item()
        optimizer = optimizer or torch.optim.AdamW(matrices, 0.01, (0.0, 0.99), 1e-10, 0.5)
        optimizer.zero_grad()
        losses.mean().backward(inputs=matrices)
        optimizer.step()
    for hook in hooks:
        hook.remove()
    assert len(calls) == 3 * 5 + 1  # The looped layer has its own adapters on each visit.
    return total


@pytest.mark.parametrize("batch", [1, 4, 64])
def test_ttt_follows_the_recipe_at_any_batch_size(model, batch):
    expected = sum(nats_by_the_recipe(model, span) for span in SPANS)
    assert nats(model, eval_mode="ttt", ttt_batch_documents=batch) == pytest.approx(expected, rel=1e-5)
    assert nats(model, eval_mode="ttt", ttt_lr=0.0) != pytest.approx(expected, rel=1e-3)


def test_ttt_reports_the_share_of_its_chunks(model):
    shares = []
    config = replace(tiny_config(**SETTINGS), eval_mode="ttt", ttt_batch_documents=1)
    Evaluator(TOKENS, 1, config, CPU).scorer(model, shares.append)()
    chunks = sum(math.ceil((len(span) - 1) / SETTINGS["ttt_chunk"]) for span in SPANS)
    assert shares == [done / chunks for done in range(1, chunks + 1)]


def test_no_target_is_learned_before_it_is_scored(model):
    # If a chunk's last target has probabilities that sum to one over all ids, the model has not seen it.
    adapters, ids = Adapters(model, tiny_config(**SETTINGS)), torch.from_numpy(stutter(13, 0)).repeat(40, 1)
    ids[:, -1] = torch.arange(40)
    with adapters.attached(40):
        adapters.score_then_learn(ids[:, :6], ids[:, 1:7])
        losses = adapters.score_then_learn(ids[:, :12], ids[:, 7:])
    assert (-losses[:, -1]).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_ttt_is_compiled_before_the_clock_and_never_again(model, monkeypatch):
    graphs, compile_for_real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *given, **options: compile_for_real(*given, **options, backend=backend)
    )
    config = replace(tiny_config(**SETTINGS), num_layers=1, loop_passes=1)
    model = random_model(config).requires_grad_(False)
    take_score = Evaluator(TOKENS, 1, config, Runtime(CPU.device, CPU.dtype, compiles=True)).scorer(model)
    count = len(graphs)
    assert take_score().val_loss == pytest.approx(Evaluator(TOKENS, 1, config, CPU).scorer(model)().val_loss)
    assert count == len(graphs) == 1
    with Adapters(model, config).attached(1):  # torch 2.9 compiles anew for each hook that takes keywords.
        assert not any(module._forward_hooks_with_kwargs for module in model.modules())


def test_two_ranks_calibrate_and_score_as_one(data, tmp_path, command):
    write_shard(tmp_path / "fineweb_val_000000.bin", TOKENS)
    write_shard(tmp_path / "fineweb_train_000000.bin", stutter(2000, 0))
    settings = TINY | SETTINGS | {"data_path": tmp_path, "tokenizer_path": data["tokenizer_path"]}
    settings |= {
        "quantizer": "gptq",
        "calibration_tokens": 80,
        "eval_mode": "ttt",
        "out_dir": tmp_path / "run",
    }
    done = launch(*TWO_RANKS, LAUNCHER, **settings)
    assert done.returncode == 0, done.stderr
    assert "calibration: tokens:80/80 " in done.stdout
    assert done.stdout.splitlines()[-1].endswith(" eval_mode:ttt")
    alone = json.loads(command("evaluate", tmp_path / "run", "--json", "--device", "cpu")[1])
    assert alone["eval_mode"] == "ttt"
    assert alone["val_bpb"] == pytest.approx(load_run(tmp_path / "run").summary.score.val_bpb, rel=1e-6)


@pytest.mark.parametrize("mode", ["documents", "ttt"])
def test_the_shares_of_many_ranks_add_up(model, monkeypatch, mode):
    shares = []
    monkeypatch.setattr(Evaluator, "_score_of", lambda _, totals: shares.append(totals) or Score(1, 1, 1, 1))
    for ranks in 1, 9:  # Some of the nine have no document.
        for rank in range(ranks):
            runtime = Runtime(CPU.device, CPU.dtype, rank=rank, ranks=ranks)
            Evaluator(TOKENS, 1, replace(tiny_config(**SETTINGS), eval_mode=mode), runtime).scorer(model)()
    torch.testing.assert_close(sum(shares[1:]), shares[0], rtol=1e-6, atol=0)


def test_a_run_of_version_1_takes_its_bos_from_the_shards(command):
    arguments = "evaluate", FROZEN / "int8", "--data", FROZEN / "shards", "--mode"
    status, out, _ = command(*arguments, "documents")
    assert status == 0 and "tokens:300 " in out and "eval_mode:documents" in out
    status, _, err = command(*arguments, "ttt", "--stride", 4)
    assert status == 2 and "no stride" in err


def test_a_model_is_scored_without_a_run_unless_it_looks_ahead(model, monkeypatch):
    score = score_model(model, TOKENS.tolist(), 1, replace(tiny_config(**SETTINGS), eval_mode="documents"))
    assert score.val_bpb * math.log(2) == nats(model, eval_mode="documents")
    honest = model.logits
    monkeypatch.setattr(model, "logits", lambda ids: honest(ids.flip(1)))
    with pytest.raises(InputError, match="causality"):
        score_model(model, TOKENS, 1)


def test_a_model_with_no_place_for_adapters_is_refused():
    class Flat(LanguageModel):
        def __init__(self, adapts):
            super().__init__(tiny_config())
            self.head = Linear(1, 40, Role.HEAD, adapts=adapts)

        def logits(self, ids):
            return self.head(ids.view(-1, 1).float()).view(*ids.shape, -1)

    for adapts, message in (True, "at head. Set its adapts=False"), (False, "nothing that adapts"):
        with pytest.raises(InputError, match=message):
            Adapters(Flat(adapts), tiny_config())


def test_documents_need_a_bos(model):
    with pytest.raises(InputError, match="no BOS"):
        nats(model, eval_mode="documents", bos_id=-1)
