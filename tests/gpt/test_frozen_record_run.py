"""Runs, checkpoints and float weights of format versions 2 and 3. Never make them again."""

import shutil

import pytest

from bese.gpt import load_run
from tests.gpt.toy import FROZEN, train_tiny

RUN = FROZEN / "record"
DATA = {"data_path": FROZEN / "shards", "tokenizer_path": RUN / "tokenizer.json"}


@pytest.fixture(scope="module")
def frozen():
    return load_run(RUN, device="cpu")


def test_the_run_gives_its_score(frozen):
    assert frozen.evaluate(FROZEN / "shards")[0].val_bpb == pytest.approx(
        frozen.summary.score.val_bpb, rel=1e-5
    )


def test_the_checkpoint_and_the_float_weights_give_the_unquantized_score(frozen, tmp_path):
    expected = pytest.approx(frozen.summary.unquantized_score.val_bpb, rel=1e-4)
    settings = frozen.config.experiment() | DATA
    shutil.copytree(RUN, tmp_path / "cut", ignore=shutil.ignore_patterns("run.json"))
    (tmp_path / "cut/train_gpt.py").touch()
    lines = []
    resumed = train_tiny(tmp_path / "cut", lines.append, **settings, resume=True)
    assert "resumed_from_step:8" in lines and resumed.summary.unquantized_score.val_bpb == expected
    again = train_tiny(tmp_path / "again", **(settings | {"init_from": RUN, "iterations": 0}))
    assert again.summary.unquantized_score.val_bpb == expected


def test_version_3_opens_resumes_and_is_finished(tmp_path):
    run = load_run(FROZEN / "version3", device="cpu")
    expected = pytest.approx(run.summary.score.val_bpb, rel=1e-3)
    assert run.evaluate(FROZEN / "version3_shards")[0].val_bpb == expected
    data = {"data_path": FROZEN / "version3_shards", "tokenizer_path": run.tokenizer_path}
    for step, missing in (12, "run.json"), (8, "final_model.pt"):
        cut = shutil.copytree(
            run.folder, tmp_path / missing, ignore=shutil.ignore_patterns("run.json", missing)
        )
        lines = []
        resumed = train_tiny(cut, lines.append, **run.config.experiment() | data, resume=True)
        assert f"resumed_from_step:{step}" in lines and resumed.val_bpb == expected
