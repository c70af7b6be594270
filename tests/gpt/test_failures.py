"""A run fails before its first step or not at all, and it never loses trained weights."""

import pytest
import torch

from bese.errors import InputError
from bese.formats.run import load_metrics
from bese.gpt import checks, make_config, train
from bese.gpt.checkpoint import RunWriter
from bese.gpt.launch import main
from bese.gpt.runtime import Runtime
from bese.gpt.score import Evaluator
from tests.gpt.test_hooks import model_file
from tests.gpt.test_training import log_of
from tests.gpt.toy import TINY, new_trainer, tiny_config, train_tiny


def fail_in_scoring(monkeypatch, out_dir, **settings):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluator, "score", lambda *_: 1 / 0)
        train_tiny(out_dir, **settings)


@pytest.mark.parametrize("flags", [{}, {"overwrite": 1}, {"resume": 1}, {"val_batch_size": 32}])
def test_the_same_command_only_finishes_a_run_whose_scoring_failed(
    data, finished, tmp_path, monkeypatch, flags
):
    fail_in_scoring(monkeypatch, tmp_path, **data)
    lines = []
    again = train_tiny(tmp_path, lines.append, **data, **flags)
    assert not any("train_loss" in line for line in lines)
    assert (again.summary.artifact_sha256, again.summary.steps) == (finished.summary.artifact_sha256, 12)
    assert len(load_metrics(tmp_path)) == len(load_metrics(finished.folder))
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in finished.folder.iterdir()}


def test_a_command_that_names_no_folder_finds_its_unfinished_run(data, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fail_in_scoring(monkeypatch, "", **data)
    (folder,) = tmp_path.glob("runs/*")
    assert train_tiny("", **data, seed=1).folder.name != folder.name
    again = train_tiny("", **data)
    assert (again.folder.name, again.val_bpb) == (folder.name, finished.val_bpb)


def test_other_settings_keep_the_weights_and_init_from_takes_them(data, finished, tmp_path, monkeypatch):
    fail_in_scoring(monkeypatch, tmp_path / "run", **data)
    for flags, message in ({}, "with trained weights"), ({"resume": 1}, "SEED=1337, not 1"):
        with pytest.raises(InputError, match=message):
            train_tiny(tmp_path / "run", **data, seed=1, **flags)
    again = train_tiny(tmp_path / "again", **data, init_from=tmp_path / "run", iterations=0)
    assert again.val_bpb == finished.val_bpb


@pytest.mark.parametrize("files_written", [0, 1, 2, 4])
def test_the_same_command_works_after_a_kill_at_the_start(
    data, finished, tmp_path, monkeypatch, files_written
):
    save, saved = RunWriter.save, []

    def die_in_time(writer, name, content):
        if len(saved) == files_written:
            (writer.folder / f".{name}.0123abcd.tmp").write_bytes(content[:9])
            raise KeyboardInterrupt
        saved.append(save(writer, name, content))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunWriter, "save", die_in_time)
        train_tiny(tmp_path, **data)
    assert train_tiny(tmp_path, **data).val_bpb == finished.val_bpb
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("fails_if", "settings"),
    [
        ("ids.size(1) > 16", {"eval_seq_len": 32}),
        ("ids.size(1) == 40 and self.training", {"seq_len_schedule": "8@0.9,40@1"}),
        ("self.looped and self.training", {"loop_passes": 2, "loop_start": 0.9}),
        ("ids.size(1) == 5", {"eval_mode": "ttt", "ttt_chunk": 5}),
        ("len(ids) > 5 and not self.training", {}),
    ],
)
def test_a_model_that_would_fail_later_fails_before_the_first_step(data, tmp_path, fails_if, settings):
    text = f"class Model(GPT):\n    def logits(self, ids):\n        assert not ({fails_if})\n"
    file = model_file(tmp_path, text + "        return super().logits(ids)\n")
    with pytest.raises(InputError, match=r"mine\.py, line 5: AssertionError"):
        train_tiny(tmp_path / "run", **data, **settings, model_file=file)
    assert not (tmp_path / "run").exists()


def test_a_budget_that_no_steps_can_meet_is_refused_before_training(data, tmp_path):
    with pytest.raises(InputError, match="even with the coarsest steps"):
        train_tiny(tmp_path / "run", **data, artifact_bytes=400)
    assert not (tmp_path / "run").exists()


def test_diverged_test_time_training_names_its_rate(data, tmp_path):
    with pytest.raises(InputError, match="Lower TTT_LR"):
        train_tiny(tmp_path, **data, eval_mode="ttt", ttt_lr=1e30, ttt_weight_decay=0, ttt_rank=2)
    assert "resumed_from_step:12" in log_of(train_tiny(tmp_path, **data, eval_mode="ttt", ttt_rank=2))


def test_gpus_that_torch_cannot_use_are_refused(monkeypatch, capsys):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12080). Please update")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    assert main(["--rehearse"]) == 2
    assert "8 GPUs: The NVIDIA driver on your system is too old" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InputError, match="PRESET=record needs a GPU"):
        train(make_config(preset="record"))


def test_a_rehearsal_needs_no_shards_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    assert main(["--rehearse", *flags, "--preset=record-small", "--num-layers=3", "--vocab-size=64"]) == 0
    assert "rehearsal passed" in capsys.readouterr().out and not any(tmp_path.iterdir())


def test_a_compiler_that_gives_wrong_gradients_is_refused(monkeypatch):
    monkeypatch.setattr(torch._functorch.config, "enable_autograd_cache", True)
    batch = torch.randint(40, (1, 2, 5, 16))
    for factor in 1, 1.1:
        monkeypatch.setattr(Runtime, "compiled", lambda _, loss, k=factor: lambda *inputs: k * loss(*inputs))
        trainer = new_trainer(tiny_config(), Runtime(torch.device("cpu"), torch.float32, compiles=True))
        if factor == 1:
            assert checks.choose_kernels(trainer, lambda _: batch) == [
                "kernels:torch worst_gradient_error:0.0000"
            ]
    with pytest.raises(InputError, match=r"compiles this model wrongly here.*off by 10\.0%.*COMPILE=0"):
        checks.choose_kernels(trainer, lambda _: batch)
