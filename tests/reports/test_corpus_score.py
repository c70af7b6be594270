"""`bese evaluate --corpus`, against plain loops over the models."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

import bese
from bese.gpt import load_run
from bese.reports.corpus_score import score_corpus
from tests.gpt.toy import ROOT, train_tiny
from tests.support import prose, write_jsonl

PUBLISHED = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["", "Café\n", *prose(6, words=30, seed=5)]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tokenizer, documents):
    home = tmp_path_factory.mktemp("run")
    bese.export(documents, tokenizer, home / "shards", val_docs=5)
    return train_tiny(home / "run", data_path=home / "shards").folder


@pytest.mark.parametrize(("context", "stride"), [(None, None), (7, 3), (1, 1)])
def test_a_run_scores_as_a_loop_over_its_targets_does(run, tokenizer, context, stride):
    saved, nats, closing = load_run(run), 0.0, 0.0
    length = context or saved.config.train_seq_len
    step = stride or length
    for text in TEXTS:
        ids = torch.tensor([tokenizer.bos_id, *tokenizer.encode(text), tokenizer.bos_id])
        for target in range(1, len(ids)):
            start = max(0, math.ceil((target - length) / step)) * step
            loss = -saved.model.logits(ids[None, start:target])[0, -1].log_softmax(0)[ids[target]].item()
            nats += loss
        closing += loss
    score, size = score_corpus(run, TEXTS, context=context, stride=stride), len("".join(TEXTS).encode())
    assert (score.bytes, score.documents, score.context) == (size, len(TEXTS), length)
    assert score.val_bpb == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert score.text_bpb == pytest.approx((nats - closing) / math.log(2) / size, rel=1e-5)


def test_the_command_scores_a_file_and_names_a_lossy_tokenizer(documents, tmp_path, command):
    bese.export(documents, bese.train(prose(9, seed=1), 60, alphabet="bese"), tmp_path / "shards", val_docs=5)
    run = train_tiny(tmp_path / "run", data_path=tmp_path / "shards").folder
    corpus = write_jsonl(tmp_path / "corpus.jsonl", TEXTS)
    status, out, _ = command("evaluate", run, "--corpus", corpus, "--json")
    assert (status, json.loads(out)["bytes"]) == (0, len("".join(TEXTS).encode()))
    assert "LOSSY" in json.loads(out)["label"] and "LOSSY" in command("evaluate", run, "--corpus", corpus)[1]


def test_special_text_is_read_as_in_training_and_learned_text_is_labelled(documents, tmp_path):
    tokenizer = bese.train(documents, 270, special_tokens=["<|user|>"], val_docs=5)
    bese.export(documents, tokenizer, tmp_path / "shards", val_docs=5, special_text="token")
    run = train_tiny(tmp_path / "run", data_path=tmp_path / "shards").folder
    score = score_corpus(run, ["<|user|>"])
    assert (score.tokens, score.bytes) == (2, 8)
    assert "NOT HELD OUT" not in score_corpus(run, documents[:5]).label
    score = score_corpus(run, iter(documents))
    assert "NOT HELD OUT" in score.label and score.documents == len(documents)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--corpus corpus.jsonl --context 9999", "its context is"),
        ("--corpus corpus.jsonl --context 4 --stride 5", "would skip tokens"),
        ("--corpus corpus.jsonl --mode stream", "--mode"),
        ("--corpus corpus.jsonl --data shards", "--data"),
        ("--corpus empty.jsonl", "no text"),
        ("--context 4", "--corpus"),
        ("--text-field body", "--corpus"),
    ],
)
def test_bad_usage_is_refused(run, tmp_path, monkeypatch, command, flags, cause):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus.jsonl", TEXTS)
    write_jsonl(tmp_path / "empty.jsonl", [""])
    status, _, err = command("evaluate", run, *flags.split())
    assert status == 2 and cause in err


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    libraries = os.environ.get("BESE_TEST_OLD_TOKENIZERS") or pytest.skip(
        "set BESE_TEST_OLD_TOKENIZERS to a folder with transformers and tokenizers 0.23, as `make test` does"
    )
    home = tmp_path_factory.mktemp("models")
    published = PUBLISHED if os.environ.get("BESE_TEST_MODELS") else ()
    command = [sys.executable, ROOT / "tests/reports/with_transformers.py", home, *published]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([libraries, str(ROOT)])}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"code has run": (home / "ran").exists()}


def test_hugging_face_models_score_as_under_a_plain_loop_or_are_refused(theirs):
    for case in "gpt2", "gpt2 context stride", "capped", "kernel":
        found = theirs[case]
        assert [found.get("text_bpb"), found.get("val_bpb")] == pytest.approx(found["expected"], 1e-5), found
    causes = {
        "too long": "its context is 24 tokens",
        "few ids": "the model has only 100 ids",
        "xlnet": "XLNetLMHeadModel",
        "bert": "BertForMaskedLM is a masked model",
        "t5": "T5ForConditionalGeneration is an encoder-decoder model",
        "deeper": "its weights lack transformer.h.1.",
        "own kind": "MyModel needs code of its own",
        "own class": "MyModel is a model with code of its own",
        "quantized": "Give the float model",
        "damaged": "cannot load this model",
    }
    for case, cause in causes.items():
        assert cause in theirs[case]["error"]
    assert not theirs["code has run"]
    for name in PUBLISHED:
        if name not in theirs or "cannot download" in theirs[name].get("error", ""):
            pytest.skip(f"{name} is not downloaded. Set BESE_TEST_MODELS, and check the network")
        found = theirs[name]
        assert [found.get("text_bpb"), found.get("val_bpb")] == pytest.approx(found["expected"], 1e-4), found
