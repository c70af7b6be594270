import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import bese
from bese.gpt import GPT, make_config
from bese.workflows.arms import folder_name, parse_arms
from bese.workflows.experiment import Experiment
from bese.workflows.experiment_results import compare
from tests.support import prose, write_jsonl

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = ["iterations=4", "num_layers=1", "model_dim=16", "train_seq_len=16", "train_batch_tokens=64"]
SET_SMALL = [word for setting in SMALL for word in ("--set", setting)]


@pytest.fixture
def experiment(command, tmp_path, monkeypatch):
    """Runs an experiment on a tiny model, in the folder `out`."""
    monkeypatch.chdir(tmp_path)
    corpus = write_jsonl(tmp_path / "a.jsonl", prose(30))
    for alphabet in "bese", "bytes":
        bese.train(corpus, 270, alphabet, val_docs=3).save(f"{alphabet}.json")

    def run(*flags, tokenizer="bytes", text=corpus):
        fixed = ["--tokenizer", f"{tokenizer}.json", "--val-docs", 3, *SET_SMALL, "--jobs", 2, "-o", "out"]
        return command("experiment", text, *fixed, *flags)

    return run


def read_results(folder="out"):
    rows = json.loads(Path(folder, "results.json").read_text())["tokenizers"]
    return {(row["tokenizer"], row["arm"]): row for row in rows}


@pytest.mark.parametrize("preset", ["cpu", "h100"])
def test_every_vocabulary_gets_the_same_parameters(preset, tmp_path):
    experiment, sizes = Experiment(tmp_path, preset, {"mlp_mult": "3"}), {"a": 288, "b": 1024}
    runs = experiment.plan_runs(sizes, [1])
    configs = (make_config(**run.settings, vocab_size=sizes[run.variant.tokenizer]) for run in runs)
    small, large = (sum(weights.numel() for weights in GPT(config).parameters()) for config in configs)
    assert small == pytest.approx(large, rel=0.001)
    with pytest.raises(bese.InputError, match="no MLP"):
        experiment.plan_runs({"a": 50_000}, [1])


def test_an_arm_may_have_no_use_for_a_shared_setting(tmp_path):
    shared, arms = {"eval_mode": "ttt", "ttt_lr": "0.01"}, parse_arms(["plain:EVAL_MODE=stream"], [])
    runs = Experiment(tmp_path, "cpu", shared, arms=arms).plan_runs({"a": 300}, [1])
    assert [run.settings.get("ttt_lr") for run in runs] == ["0.01", None]


def test_a_value_may_hold_commas_and_a_name_anything():
    arms = parse_arms(["a:SEQ_LEN_SCHEDULE=8@0.5,16@1, xsa=1"], ["seq-len-schedule=8@0.1,16@1,16@1"])
    assert arms["a"] == {"seq_len_schedule": "8@0.5,16@1", "xsa": "1"}
    assert list(arms)[2:] == ["SEQ_LEN_SCHEDULE=8@0.1,16@1", "SEQ_LEN_SCHEDULE=16@1"]
    names = [folder_name(name) for name in ("a", "A", "a/b", "a_b", "..", "[a]", "x" * 300, "x" * 301)]
    assert len(set(names)) == 8 and all(Path(name).name == name and len(name) < 80 for name in names)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--arm XSA=1", "it has no name"),
        ("--arm a:XSA", "sets nothing"),
        ("--arm base:XSA=1", "changes nothing has that name"),
        ("--arm a:XSA=1 --arm a:SMEAR=1", "two arms have that name"),
        ("--arm a:XSA=1,XSA=0", "two values"),
        ("--arm a:MATRX_LR=1", "arm a: matrx_lr: no such setting"),
        ("--arm a:TTT_LR=0.1", "arm a: TTT_LR would have no effect"),
        ("--grid SEED=1,2", "Use --seeds"),
        ("--grid NUM_HEADS=2,3", "arm NUM_HEADS=3: "),
        ("--grid BETA2=0.9,", "sets nothing"),
        ("--arm a:MODEL_FILE=gone.py", "arm a: gone.py"),
        ("--arm a:MODEL_FILE=empty.py", "arm a: empty.py: it has no `class Model"),
        ("--arm a:INIT_FROM=gone", "arm a: gone"),
    ],
)
def test_a_bad_arm_is_refused_before_the_first_run(experiment, flags, cause):
    Path("empty.py").write_text("import torch")
    status, _, message = experiment(*flags.split())
    assert status == 2 and cause in message and not list(Path("out").rglob("seed*"))


def test_arms_are_paired_by_seed_and_only_what_is_new_runs(experiment, monkeypatch):
    monkeypatch.setenv("NUM_HEADS", "3")  # not the experiment's
    monkeypatch.setenv("PACE", "0.5")
    Path("still.py").write_text(
        "from bese.gpt import GPT as Model\n"
        "SETTINGS = {'pace': 0.0}\n"
        "def rate_scale(progress, config): return config.pace\n"
    )
    assert experiment("--seeds", "1,2")[0] == 0
    arm = ["--arm", "still:MODEL_FILE=still.py", "--seeds", "1,2"]
    status, table, log = experiment(*arm)
    assert status == 0 and log.count("training out") == log.count("arms/still") == 2
    assert "training out" not in experiment(*arm)[2]

    base, still = (
        [json.loads(Path(f"out/bytes/{arm}seed{seed}/run.json").read_text()) for seed in (1, 2)]
        for arm in ("", "arms/still/")
    )
    assert still[0]["settings"]["pace"] == 0
    a, b = (
        ours["score"]["val_bpb"] - theirs["score"]["val_bpb"]
        for ours, theirs in zip(still, base, strict=True)
    )
    row, margin = read_results()["bytes", "still"], 12.7062 * abs(a - b) / 2
    assert row["difference"] == pytest.approx((a + b) / 2) and row["difference"] > 0
    assert row["interval"] == pytest.approx([(a + b) / 2 - margin, (a + b) / 2 + margin], abs=1e-5)
    assert row["verdict"] == ("worse" if row["interval"][0] > 0 else "not shown") and row["verdict"] in table
    assert f"{row['p_value']:.4f}" in table and Path("out/results.png").exists()

    status, table, _ = experiment("--seeds", 1, tokenizer="bese")
    assert status == 0 and table.index("bytes ") < table.index("LOSSY") < table.index("bese ")
    results = read_results()
    assert "difference" not in results["bytes", "base"] and results["bese", "base"]["paired_seeds"] == [1]
    assert results["bese", "base"]["omitted_bits_per_byte"] > 0

    assert (
        "arm base, which differs in BETA1" in experiment("--set", "BETA1=0.5", "--gpt-preset", "baseline")[2]
    )
    Path("still.py").write_text("from bese.gpt import GPT as Model")
    assert "another recipe for the arm still, which differs in PACE, MODEL_FILE" in experiment(*arm)[2]
    shutil.copy("bytes.json", "twin.json")
    reordered = write_jsonl(Path("b.jsonl"), prose(30)[:3] + prose(30)[:2:-1])
    assert "another text" in experiment(tokenizer="twin", text=reordered)[2]


def test_an_arm_may_be_a_model_with_no_mlp_width(experiment):
    model = Path(__file__).parents[2] / "examples/convolution_model.py"
    assert experiment("--arm", f"own:MODEL_FILE={model}", "--seeds", 1)[0] == 0
    # The embedding, then one block's taps, its two gated matrices and the one that leads back.
    assert read_results()["bytes", "own"]["parameters"] == 270 * 16 + 4 * 16 + 3 * 16 * 32
    with pytest.raises(bese.InputError, match="compare tokenizers of one size"):
        Experiment(Path("other"), "cpu", {"model_file": str(model)}).plan_runs({"a": 288, "b": 1024}, [1])


def row(tokenizer, scores, **facts):
    usual = {"lossless": True, "failed_runs": 0, "epochs": 1, "validation_in_tokenizer": 0}
    return SimpleNamespace(tokenizer=tokenizer, val_bpb=dict(enumerate(scores)), **usual | facts)


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (row("a", [1.98, 2.081, 2.179]), "better"),  # The seeds differ by far more than the arms do.
        (row("a", [2.02, 2.121, 2.219, 1.0]), "worse"),
        (row("a", [1.9, 2.2, 2.1]), "not shown"),
        (row("a", [1.0]), "not shown"),
        (row("a", [1.98, 2.081, 2.179], failed_runs=1), "not shown"),
        (row("b", [1.98, 2.081, 2.179], lossless=False), "not shown"),
        (row("b", [2.02, 2.121, 2.219], lossless=False), "worse"),
        (row("b", [1.98, 2.081, 2.179], validation_in_tokenizer=1), "not shown"),
        (row("b", [2.02, 2.121, 2.219], epochs=5), "not shown"),
        (row("a", [2.02, 2.121, 2.219], epochs=5), "worse"),
    ],
)
def test_the_verdict(other, verdict):
    assert compare(other, row("a", [2.0, 2.1, 2.2])).verdict == verdict


def test_an_experiment_of_version_1_opens_and_takes_a_new_arm(command, tmp_path):
    out = shutil.copytree(FIXTURES / "experiment_v1", tmp_path / "out")
    shutil.copy(out / "bytes/shards/tokenizer.json", tmp_path / "bytes.json")
    [old] = json.loads((out / "results.json").read_text())["tokenizers"]
    arguments = ["experiment", FIXTURES / "corpus.jsonl", "--tokenizer", tmp_path / "bytes.json", *SET_SMALL]
    arguments += ["--seeds", 1, "-o", out, "--grid", "MATRIX_LR=1e30"]
    status, _, log = command(*arguments)  # The arm diverges, and the results are written all the same.
    assert status == 2 and log.count("training /") == 1 and "training failed" in log
    assert read_results(out)["bytes", "base"].items() >= old.items()


def test_presets_are_compared_at_equal_time(command, tmp_path):
    corpus, out = write_jsonl(tmp_path / "a.jsonl", prose(30)), tmp_path / "out"
    bese.train(corpus, 270, val_docs=3).save(tmp_path / "bytes.json")
    arguments = ["experiment", corpus, "--tokenizer", tmp_path / "bytes.json", "--val-docs", 3, "-o", out]
    arguments += ["--gpt-preset", "small", "--gpt-preset", "record-small", "--seeds", 1, "--jobs", 2]
    for setting in "model_dim=32", "train_batch_tokens=128", "quantizer=nearest", "eval_mode=documents":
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
    [failure] = experiment.train(experiment.plan_runs({"unexported": 270}, [1, 2]), jobs=1, gpus=2)
    assert re.search(r"training failed: \S*unexported/shards: no such folder", failure)
