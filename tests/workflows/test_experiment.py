import json

import pytest

import bese
from bese.gpt import make_config
from bese.gpt.model import GPT
from bese.workflows.experiment import Experiment
from tests.support import prose, write_jsonl

SMALL = ["iterations=4", "num_layers=1", "model_dim=16", "train_seq_len=16", "train_batch_tokens=64"]


@pytest.mark.parametrize("preset", ["cpu", "h100"])
def test_every_vocabulary_gets_the_same_parameters(preset, tmp_path):
    experiment = Experiment(tmp_path, preset, {})
    configs = (
        make_config(**experiment.plan_run("a", size, 1).settings, vocab_size=size) for size in (288, 1024)
    )
    small, large = (sum(weights.numel() for weights in GPT(config).parameters()) for config in configs)
    assert small == pytest.approx(large, rel=0.001)
    with pytest.raises(bese.InputError, match="no MLP"):
        experiment.mlp_width(50_000)


def test_an_experiment_goes_on_where_it_stopped(command, tmp_path, monkeypatch):
    monkeypatch.setenv("NUM_HEADS", "3")  # not the experiment's
    corpus, out = write_jsonl(tmp_path / "a.jsonl", prose(30)), tmp_path / "out"
    for alphabet in "bese", "bytes":
        bese.train(corpus, 270, alphabet, val_docs=3).save(tmp_path / f"{alphabet}.json")

    def run(name, seeds, *flags, text=corpus):
        settings = [word for setting in SMALL for word in ("--set", setting)]
        tokenizer = ["--tokenizer", tmp_path / f"{name}.json"]
        return command(
            "experiment", text, *tokenizer, "--seeds", seeds, "--val-docs", 3, *settings, *flags, "-o", out
        )

    assert run("bytes", "1,2")[0] == 0
    assert "training " not in run("bytes", "1,2")[2]
    status, table, _ = run("bese", "1")
    assert status == 0 and table.index("bytes ") < table.index("LOSSY") < table.index("bese ")
    results = {row["tokenizer"]: row for row in json.loads((out / "results.json").read_text())["tokenizers"]}
    scores = [
        json.loads((out / f"bytes/seed{seed}/run.json").read_text())["score"]["val_bpb"] for seed in (1, 2)
    ]
    assert results["bytes"]["mean"] == pytest.approx(sum(scores) / 2) and results["bytes"]["spread"] > 0
    assert results["bese"]["omitted_bits_per_byte"] > 0
    assert (out / "results.png").exists()
    assert "another recipe" in run("bytes", "3", "--set", "iterations=5")[2]
    assert "corpus that differs" in run("bytes", "3", text=write_jsonl(tmp_path / "b.jsonl", prose(31)))[2]


def test_presets_are_compared_at_equal_time(command, tmp_path):
    corpus, out = write_jsonl(tmp_path / "a.jsonl", prose(30)), tmp_path / "out"
    bese.train(corpus, 270, val_docs=3).save(tmp_path / "bytes.json")
    arguments = ["experiment", corpus, "--tokenizer", tmp_path / "bytes.json", "--val-docs", 3, "-o", out]
    arguments += ["--gpt-preset", "small", "--gpt-preset", "record-small", "--seeds", 1, "--jobs", 2]
    for setting in "model_dim=32", "train_batch_tokens=128", "eval_mode=documents":
        arguments += ["--set", setting]
    status, table, _ = command(*arguments, "--seconds", 0.5)
    assert status == 0 and "bytes (small)" in table and "bytes (record-small)" in table
    for name, preset, warmdown in ("seed1", "small", 0.5), ("record-small-seed1", "record-small", 0.85):
        settings = json.loads((out / "bytes" / name / "run.json").read_text())["settings"]
        assert (settings["preset"], settings["warmdown_frac"]) == (preset, warmdown)
        assert "stopping_early: wallclock_cap" in (out / "bytes" / name / "train.log").read_text()
    assert "another recipe" in command(*arguments, "--seconds", 1)[2]


def test_a_failure_under_torchrun_gives_the_trainers_own_message(tmp_path):
    experiment = Experiment(tmp_path, "cpu", {})
    (tmp_path / "unexported").mkdir()
    with pytest.raises(bese.InputError, match=r"training failed: \S*unexported/shards: no such folder"):
        experiment.train([experiment.plan_run("unexported", 270, seed=1)], jobs=1, gpus=2)
