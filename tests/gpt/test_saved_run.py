import json
import shutil

import pytest
import torch
from click.testing import CliRunner

from bese.cli.evaluate import command as evaluate
from bese.errors import InputError
from bese.gpt import load_run
from tests.gpt.toy import FROZEN, train_tiny


@pytest.fixture(scope="module")
def run(finished):
    return load_run(finished.folder, device="cpu")


@pytest.mark.parametrize("name", ["int8", "int6"])
def test_a_frozen_run_still_gives_its_score(name):
    frozen = load_run(FROZEN / name, device="cpu")
    score, label = frozen.evaluate(FROZEN / "shards")
    assert score.val_bpb == pytest.approx(frozen.summary.score.val_bpb, rel=1e-5)
    assert "LOSSY" in label


def test_a_frozen_checkpoint_still_resumes(tmp_path):
    shutil.copytree(FROZEN / "int8", tmp_path / "run", ignore=shutil.ignore_patterns("run.json"))
    (tmp_path / "run/train_gpt.py").touch()
    lines = []
    data = {"data_path": FROZEN / "shards", "tokenizer_path": FROZEN / "int8/tokenizer.json"}
    resumed = train_tiny(tmp_path / "run", lines.append, **data, resume=True)
    assert "resumed_from_step:8" in lines
    expected = load_run(FROZEN / "int8", device="cpu").summary.unquantized_score
    assert resumed.summary.unquantized_score.val_bpb == pytest.approx(expected.val_bpb, rel=1e-4)


def test_the_command_scores_a_folder_of_validation_shards(data, finished, tmp_path):
    shutil.copy(data["data_path"] / "fineweb_val_000000.bin", tmp_path)
    arguments = [str(finished.folder), "--data", str(tmp_path), "--device", "cpu", "--json"]
    printed = json.loads(CliRunner().invoke(evaluate, arguments).stdout)
    assert printed["val_bpb"] == finished.val_bpb
    assert "LOSSY" in printed["label"]


def test_greedy_ids_are_the_likeliest_even_past_the_context(run):
    ids = [1, 7]
    for token in run.generate([1, 7], 20, temperature=0):
        assert token == run.model.logits(torch.tensor([ids[-16:]]))[0, -1].argmax()
        ids.append(token)
    assert run.generate([1, 7], 20, top_k=1) == ids[2:]


def test_the_seed_decides_a_sample(run):
    assert run.generate([1], 20, seed=3) == run.generate([1], 20, seed=3) != run.generate([1], 20, seed=4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: run.score([1, 40]), "from 0 to 39"),
        (lambda run: run.score([1]), "no bytes"),
        (lambda run: run.score("text"), "flat list"),
        (lambda run: run.score([1, 5], mode="best"), "one of stream"),
        (lambda run: load_run(None), "folder is None"),
        (lambda run: run.generate([], 1), "at least one id"),
        (lambda run: run.generate([1], 1, temperature=float("nan")), "finite"),
        (lambda run: run.evaluate(stride=17), "0 to 16"),
        (lambda run: run.evaluate("nowhere"), "no such folder"),
    ],
)
def test_misuse_is_refused(run, misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(run)


def test_another_runs_weights_are_refused(tmp_path):
    shutil.copytree(FROZEN / "int8", tmp_path / "run")
    shutil.copy(FROZEN / "int6/final_model.int6.ptz", tmp_path / "run/final_model.int8.ptz")
    with pytest.raises(InputError, match="from another run"):
        load_run(tmp_path / "run")
