"""train_gpt.py as it is really started: by python, by torchrun, and as the generated single file."""

import signal
import subprocess
import sys

import pytest

from bese.formats.run import load_metrics, load_run_summary
from bese.gpt.command_line import main
from bese.gpt.launch import main as launch_main
from tests.gpt.toy import LAUNCHER, ROOT, TINY, TWO_RANKS, environment, launch, train_tiny

WITH_THREE_LIBRARIES_ONLY = """
import runpy, sys
for name in "bese", "bpe_fast", "numba", "click", "rich", "orjson", "pyarrow", "matplotlib", "zlib_ng":
    sys.modules[name] = None
runpy.run_path("train_gpt.py", run_name="__main__")
"""

THREADS_AFTER_TRAINING = """
import pathlib
from bese.gpt.command_line import main
assert main(b"") == 0
print("threads:", *(name.read_text().strip() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def run_main(monkeypatch, *flags, **settings):
    monkeypatch.setattr("os.environ", environment(**settings))
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", *flags])
    return main(b"script")


def test_the_generated_script_stands_alone_and_gives_the_same_run(data, finished, tmp_path):
    (tmp_path / "train_gpt.py").write_bytes((finished.folder / "train_gpt.py").read_bytes())
    done = launch("-c", WITH_THREE_LIBRARIES_ONLY, cwd=tmp_path, **TINY, **data, run_id="again")
    assert done.returncode == 0, done.stderr
    again = load_run_summary(tmp_path / "runs/again")
    assert (again.score, again.artifact_sha256) == (finished.summary.score, finished.summary.artifact_sha256)
    assert again.code_bytes == finished.summary.code_bytes == (tmp_path / "train_gpt.py").stat().st_size


def test_two_ranks_train_and_score_as_one(data, tmp_path):
    # Five sequences a step and three matrices of a shape: neither divides evenly.
    settings = data | {"num_layers": 3, "eval_stride": 5, "checkpoint_every": 4}
    one = train_tiny(tmp_path / "one", **settings)
    done = launch(*TWO_RANKS, LAUNCHER, **(TINY | settings), out_dir=tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("_roundtrip_exact") == 1
    two = load_run_summary(tmp_path / "two")
    losses = [[row.get("train_loss", 0) for row in load_metrics(tmp_path / name)] for name in ("one", "two")]
    assert two.ranks == 2
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert two.score.val_bpb == pytest.approx(one.val_bpb, rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_outlives_a_run(data, tmp_path):
    """One that does can abort its process at exit, and so fail a finished run."""
    (tmp_path / "run.py").write_text(THREADS_AFTER_TRAINING)
    done = launch(*TWO_RANKS, tmp_path / "run.py", **TINY, **data, out_dir=tmp_path / "run", pythonpath=ROOT)
    assert done.returncode == 0, done.stderr
    assert "gloo" not in done.stdout[done.stdout.index("threads:") :]


def test_a_killed_run_resumes_to_the_same_artifact(data, tmp_path):
    settings = data | {"iterations": 100, "checkpoint_every": 1}
    env = environment(**(TINY | settings), out_dir=tmp_path / "killed")
    with subprocess.Popen([sys.executable, LAUNCHER], env=env, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("checkpoint_step:3"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    settings["checkpoint_every"] = 0
    resumed = train_tiny(tmp_path / "killed", **settings, resume=True)
    assert "resumed_from_step" in (resumed.folder / "train.log").read_text()
    assert (
        resumed.summary.artifact_sha256 == train_tiny(tmp_path / "whole", **settings).summary.artifact_sha256
    )


def test_a_flag_wins_over_the_environment(data, tmp_path, monkeypatch):
    assert run_main(monkeypatch, "--iterations", "2", **TINY, **data, out_dir=tmp_path) == 0
    assert load_run_summary(tmp_path).steps == 2


def test_the_plan_needs_no_shards(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert launch_main(["--plan", "--preset", "baseline", "--vocab-size", "288"]) == 0
    assert "deepest_fit:NUM_LAYERS=9 " in capsys.readouterr().out
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ({"num_heads": 3}, 2, "NUM_HEADS=3"),
        ({"data_path": "nowhere"}, 2, "nowhere: no such folder"),
        ({"scalar_lr": 1e30}, 1, "Lower the learning rates"),
    ],
)
def test_a_failure_is_one_message_and_a_status(
    data, tmp_path, monkeypatch, capsys, settings, status, message
):
    assert run_main(monkeypatch, **(TINY | data | settings), out_dir=tmp_path) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("MUON_WD", "set MUON_WEIGHT_DECAY"),
        ("TTT_ENABLED", "set EVAL_MODE=ttt"),
        ("PHASED_TTT_NUM_PHASES", "we have no such setting"),
        ("LQER_RANK", "we have no such setting"),
        ("MLP_CLIP_SIGMAS", "set ARTIFACT_BYTES"),
        ("MATRX_LR", "set MATRIX_LR"),
        ("MUON_MOMENTOM", "set MUON_MOMENTUM"),
        ("SEDE", "set SEED"),
        ("GRAD_CLIP", "set GRAD_CLIP_NORM"),
        ("num_layers", "set NUM_LAYERS"),
        ("SEQ_LEN", "set TRAIN_SEQ_LEN"),
        ("MAX_ITERS", "set ITERATIONS"),
        ("VAL_FILES", "set DATA_PATH"),
        ("WARMUP_ITERS", "we have no such setting"),
    ],
)
def test_a_variable_that_would_be_ignored_is_refused(monkeypatch, capsys, variable, remedy):
    monkeypatch.setenv(variable, "1")
    assert launch_main(["--plan", "--vocab-size", "64"]) == 2
    assert f"{variable} ({remedy}" in capsys.readouterr().err


def test_other_programs_keep_their_variables(monkeypatch, command):
    names = "MODEL_DIR NUM_THREADS OMP_NUM_THREADS WANDB_RUN_ID HF_TOKENIZER_PATH SEEDS COMPILER OS_ID"
    for name in [
        *names.split(),
        "TOKENIZERS_PARALLELISM",
        "DATASET_PATH",
        "OUTPUT_DIR",
        "CUDA_DEVICE",
        "seed",
    ]:
        monkeypatch.setenv(name, "1")
    status, out, _ = command("train-gpt", "--plan", "--vocab-size", 64)
    assert status == 0 and "projected_size" in out
