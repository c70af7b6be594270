"""scripts/record.sh, which is meant for eight H100s, at a tiny size on two CPU ranks."""

import json
import subprocess
import sys

import pytest

from bese.formats.run import load_run_summary
from tests.gpt.toy import ROOT, environment
from tests.support import prose, write_jsonl

TOKENIZER = "--vocab-size 280 --split cl100k --transform case"
STEPS = {"val_docs": 3, "tokenizer_flags": TOKENIZER, "nproc": 2, "author": "The Test"}
SHAPE = {"device": "cpu", "model_dim": 32, "num_heads": 2, "num_kv_heads": 1, "mlp_mult": 1}
SCHEDULE = {"train_seq_len": 64, "train_batch_tokens": 128, "warmup_steps": 1, "ema_decay": 0.3}
SCORING = {"keep_float_max_numel": 0, "artifact_bytes": 50_000, "calibration_tokens": 256, "ttt_rank": 2}


def test_the_commands_end_in_a_checked_three_seed_record(tmp_path):
    places = {"corpus": write_jsonl(tmp_path / "my text.jsonl", prose(40)), "work": tmp_path / "my work"}
    env = environment(**STEPS, **SHAPE, **SCHEDULE, **SCORING, **places, python=sys.executable)
    command = [ROOT / "scripts/record.sh", tmp_path / "record", "--iterations", "4"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    runs = [load_run_summary(tmp_path / f"my work/seed{seed}") for seed in (1, 2, 3)]
    for run in runs:
        assert (run.ranks, run.codec, run.settings["eval_mode"]) == (2, "int6+ans", "ttt")
        assert 49_500 <= run.artifact_bytes <= 50_000
    submission = json.loads((tmp_path / "record/submission.json").read_text())
    assert abs(submission["val_bpb"] - sum(run.score.val_bpb for run in runs) / 3) < 1e-4
    assert (tmp_path / "record/train_gpt.py").stat().st_size <= 60_000

    command[1] = tmp_path / "another"
    other = subprocess.run(command, env=env | {"VAL_DOCS": "4"}, capture_output=True, text=True)
    assert other.returncode == 2 and "made with other flags" in other.stderr


def run_with_stand_in(tmp_path, fails, **variables):
    """Run the script with a Python that only notes its arguments, and fails on those that hold `fails`."""
    tools = {
        "python": f'echo "$*" >> {tmp_path}/calls\ncase "$*" in *"{fails}"*) exit 2;; esac',
        "df": f'printf "\\n- - - {variables.pop("free_kilobytes", 10**9)}\\n"',
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    env = environment(**{"author": "A", "nproc": 1, "python": tmp_path / "python"} | variables)
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    command = [ROOT / "scripts/record.sh", "record"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 2
    return (tmp_path / "calls").read_text(), done.stderr


@pytest.mark.parametrize(
    ("fails", "variables", "cause"),
    [
        ("--rehearse --preset record --vocab-size 8192", {}, ""),
        ("--split wrong", {"tokenizer_flags": "--split wrong"}, ""),
        ("--max-tokens many", {"max_tokens": "many"}, ""),
        ("fetch", {"seeds": "1 2 2"}, "SEEDS"),
        ("fetch", {"seeds": "1,2"}, "SEEDS"),
        ("fetch", {"free_kilobytes": 10**7}, "room for 10 GB"),
        ("fetch", {"work": "calls/work"}, "cannot write"),
    ],
)
def test_what_would_fail_later_fails_before_the_download(tmp_path, fails, variables, cause):
    calls, error = run_with_stand_in(tmp_path, fails, **variables)
    assert "fetch" not in calls and cause in error


def test_a_record_that_is_there_already_is_refused_first(tmp_path):
    (tmp_path / "record/logs").mkdir(parents=True)
    calls, error = run_with_stand_in(tmp_path, "fetch")
    assert not calls and "there already" in error


@pytest.mark.parametrize(("fails", "runs"), [("bese verify", 0), ("--dry-run", 1)])
def test_no_seed_is_trained_after_a_failed_check(tmp_path, fails, runs):
    calls, _ = run_with_stand_in(tmp_path, fails)
    assert "fetch" in calls and calls.count("--seed") == runs
