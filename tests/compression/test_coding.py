import math

import numpy as np
import pytest
import torch

import bese
from bese.compression.coding import compress, decompress
from bese.compression.predictor import Predictor
from bese.gpt import load_run
from tests.gpt.toy import train_tiny
from tests.support import prose, run_bese

TEXT = "".join(prose(60, seed=9)).encode()


def train_run(folder, tokenizer, **settings):
    bese.export(prose(100), tokenizer, folder / "shards", val_docs=5)
    return load_run(train_tiny(folder / "run", data_path=folder / "shards", iterations=30, **settings).folder)


@pytest.fixture(scope="module")
def run(tokenizer, tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("compress"), tokenizer)


@pytest.mark.parametrize(
    "settings",
    [{"num_layers": 1}, {"num_layers": 5, "num_heads": 4, "num_kv_heads": 2}, {"tie_embeddings": False}],
)
def test_the_predictor_is_the_model(tokenizer, tmp_path, settings):
    run = train_run(tmp_path, tokenizer, **settings)
    torch.manual_seed(0)
    for weights in run.model.parameters():
        weights.normal_(std=0.5)
    ids, predictor = [1, *tokenizer.encode(TEXT)[:15]], Predictor(run, 0)
    chances = np.array([predictor.after(token).copy() for token in ids])
    assert np.log(chances) == pytest.approx(
        run.model.logits(torch.tensor([ids]))[0].log_softmax(-1).numpy(), abs=1e-3
    )


@pytest.mark.parametrize("stride", [0, 5])
def test_the_size_is_the_evaluators_score(run, tokenizer, stride):
    content = compress(run, TEXT, stride)
    assert 8 * len(content) / len(TEXT) == pytest.approx(
        run.score([1, *tokenizer.encode(TEXT)], stride=stride).val_bpb, rel=0.01
    )
    assert decompress(run, content, "file") == TEXT


def test_every_targets_loss_counts_once(tmp_path):
    # BESE's group symbols stand for no bytes, and the text ends within a window.
    tokenizer = bese.train("text", 38, "bese-lossless")
    run, ids = train_run(tmp_path, tokenizer), [1, *tokenizer.encode(TEXT[:999])]
    predictor = Predictor(run, 0)
    bits = sum(-math.log2(predictor.after(ids[at - 1])[ids[at]]) for at in range(1, len(ids)))
    assert (len(ids) - 1) % 16 and len(ids) > 1200
    assert run.score(ids).val_bpb == pytest.approx(bits / 999, rel=1e-5)


def test_a_model_that_sees_the_future_does_not_compress_so_well(run, tokenizer, monkeypatch):
    honest = run.model.logits

    def peeking(ids):
        return honest(ids) + 5 * torch.nn.functional.one_hot(ids.roll(-1, 1), 320)

    monkeypatch.setattr(run.model, "logits", peeking)
    assert run.score([1, *tokenizer.encode(TEXT)]).val_bpb < 0.5 * 8 * len(compress(run, TEXT)) / len(TEXT)


@pytest.mark.parametrize("text", [b"", b"a", bytes(range(256)), b"\0" * 2000])
def test_any_bytes_come_back(run, text):
    assert decompress(run, compress(run, text), "file") == text


def test_a_new_process_restores_the_file(run, command, tmp_path):
    (tmp_path / "text").write_bytes(TEXT)
    status, out, _ = command("compress", run.folder, tmp_path / "text", "-o", tmp_path / "packed")
    assert status == 0 and "by the evaluator" in out
    assert run_bese("decompress", run.folder, tmp_path / "packed", "-o", tmp_path / "back").returncode == 0
    assert (tmp_path / "back").read_bytes() == TEXT


def test_damage_anywhere_is_refused(run):
    content = compress(run, TEXT[:50])
    for at in range(len(content)):
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]:
            with pytest.raises(bese.InputError, match=r"damaged|did not write"):
                decompress(run, damaged, "file")


def test_the_wrong_model_is_refused(run, tokenizer, tmp_path, monkeypatch):
    content = compress(run, TEXT[:500])
    with pytest.raises(bese.InputError, match="another model"):
        decompress(train_run(tmp_path, tokenizer, seed=2), content, "file")
    monkeypatch.setattr(run.model.tok_emb.weight, "data", run.model.tok_emb.weight * 1.01)
    with pytest.raises(bese.InputError, match="does not decode"):
        decompress(run, content, "file")


def test_a_lossy_tokenizer_is_refused(tmp_path):
    with pytest.raises(bese.InputError, match="is lossy"):
        compress(train_run(tmp_path, bese.train("text", 38, "bese")), b"text")
