"""MODEL_FILE, and the rule that no command scores another model than the run's own."""

import json
import lzma
import shutil

import pytest
import torch

from bese.errors import InputError
from bese.formats.run import load_run_summary
from bese.gpt import bigram_bpb, load_run, model
from bese.gpt.config import PRESETS
from bese.gpt.model_file import read_model_source
from tests.gpt.test_launcher import WITH_THREE_LIBRARIES_ONLY, run_main
from tests.gpt.test_training import interrupt_at
from tests.gpt.toy import FROZEN, ROOT, TINY, launch, train_tiny

EXAMPLE = ROOT / "examples/convolution_model.py"
LAST_LINE = "return self.head(rms_norm(self.blocks(x)))"
OLD_SCRIPT = lzma.decompress((FROZEN / "released_script.py.xz").read_bytes()).decode()  # as 0.1 wrote it


@pytest.fixture(scope="module")
def own(data, tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("own"), **data, model_file=EXAMPLE, iterations=200)


def edited_example(folder, old, new):
    assert old in EXAMPLE.read_text()
    (folder / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    return folder / "mine.py"


def test_the_example_learns_and_opens_only_with_the_flag(data, own, command):
    assert own.summary.unquantized_score.val_bpb < bigram_bpb(**data)
    assert load_run(own.folder, run_code=True).evaluate()[0] == own.summary.score
    for arguments in ["evaluate"], ["sample", "--tokens", 3]:
        status, _, error = command(*arguments, own.folder)
        assert status == 2 and "--run-code" in error
        assert command(*arguments, own.folder, "--run-code")[0] == 0


def test_the_packed_script_holds_the_model(data, own, tmp_path):
    shutil.copy(own.folder / "train_gpt.py", tmp_path)
    settings = TINY | data | {"iterations": 200, "run_id": "again"}
    done = launch("-c", WITH_THREE_LIBRARIES_ONLY, cwd=tmp_path, **settings)
    assert done.returncode == 0, done.stderr
    again = load_run_summary(tmp_path / "runs/again")
    assert (again.artifact_sha256, again.model_file) == (own.summary.artifact_sha256, "model.py")


def test_a_single_file_refuses_a_model_that_it_does_not_count(data, tmp_path, monkeypatch, capsys):
    assert run_main(monkeypatch, **TINY, **data, out_dir=tmp_path, model_file=EXAMPLE) == 2
    assert "uncounted" in capsys.readouterr().err


@pytest.mark.parametrize(
    "leak",
    [
        "x.roll(-1, 1)",
        "x + x.mean(1, keepdim=True)",
        "x + x.mean(0, keepdim=True)",
        "self.blocks(x.flip(1)).flip(1)",  # This is hidden while the projections are still zero.
        "x + x[:, (torch.arange(x.size(1)) | 3).clamp(max=x.size(1) - 1)]",
    ],
)
def test_a_model_that_looks_ahead_is_refused_before_it_trains(data, tmp_path, leak):
    file = edited_example(tmp_path, LAST_LINE, f"return self.head({leak})")
    with pytest.raises(InputError, match=r"mine\.py: it failed the causality check"):
        train_tiny(tmp_path / "run", **data, model_file=file)
    assert not (tmp_path / "run").exists()


def test_a_leak_that_opens_in_training_gets_no_score(data, tmp_path):
    leak = "return self.head(x + (self.embedding.weight.abs().max() > 0.3) * x.roll(-1, 1))"
    lines = []
    with pytest.raises(InputError, match="causality"):
        file = edited_example(tmp_path, LAST_LINE, leak)
        train_tiny(tmp_path / "run", lines.append, **data, model_file=file, tied_embed_lr=0.2)
    assert "step:10/12" in str(lines) and "val_bpb" not in str(lines)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Model(", "class Net(", "no `class Model"),
        ("REACH = 4", "REACH = = 4", "not valid Python"),
        ("REACH = 4", "REACH = 4 // 0", r"mine\.py, line \d+: ZeroDivisionError"),
        ("Linear(width, 2 * hidden, Role.MLP)", "nn.Linear(width, 2 * hidden)", "blocks.0.up has no role"),
        ("self.dilation = dilation", "self.register_buffer('dilation', torch.tensor(1))", "is a buffer"),
        ("def logits(", "def forward(", "overrides `forward`"),
        (LAST_LINE, "return x", r"shape \(2, 3, 16\)"),
    ],
)
def test_a_file_that_breaks_the_contract_is_told_how(data, tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        train_tiny(tmp_path / "run", **data, model_file=edited_example(tmp_path, old, new))


def test_a_missing_file_is_not_called_bad_python(tmp_path):
    with pytest.raises(InputError, match=r"nope\.py: cannot read the model file.*Check the path\.$"):
        read_model_source(str(tmp_path / "nope.py"))


def test_a_file_saved_on_windows_is_the_same_model(tmp_path):
    (tmp_path / "mine.py").write_bytes(b"\xef\xbb\xbf" + EXAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert read_model_source(str(tmp_path / "mine.py")) == read_model_source(str(EXAMPLE))


def test_a_subclass_of_gpt_is_asked_through_its_own_logits(data, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from bese.gpt import GPT\n"
        "class Model(GPT):\n"
        "    def logits(self, ids):\n"
        "        return 2 * super().logits(ids)\n"
    )
    train_tiny(tmp_path / "run", **data, model_file=tmp_path / "mine.py")
    opened, ids = load_run(tmp_path / "run", run_code=True).model, torch.tensor([[1, 5, 6]])
    assert opened.predict(ids, cache={}).equal(opened.logits(ids))


def test_a_changed_model_file_neither_resumes_nor_opens(data, own, tmp_path):
    settings = data | {"checkpoint_every": 4}
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "cut", interrupt_at("step:7/"), **settings, model_file=EXAMPLE)
    with pytest.raises(InputError, match="MODEL_FILE_SHA256"):
        train_tiny(
            tmp_path / "cut", **settings, resume=True, model_file=edited_example(tmp_path, "silu", "gelu")
        )
    resumed = train_tiny(tmp_path / "cut", **settings, resume=True, model_file=tmp_path / "cut/model.py")
    assert resumed.val_bpb == train_tiny(tmp_path / "whole", **settings, model_file=EXAMPLE).val_bpb
    shutil.copy(tmp_path / "mine.py", tmp_path / "cut/model.py")
    with pytest.raises(InputError, match="not the file that trained"):
        load_run(tmp_path / "cut", run_code=True)


def test_a_run_from_an_edited_trainer_neither_opens_nor_resumes(data, tmp_path, monkeypatch, command):
    with monkeypatch.context() as patch:
        patch.setattr(model.MLP, "forward", lambda self, x: self.proj(self.fc(x).tanh() ** 2))
        train_tiny(tmp_path, **data, checkpoint_every=4)
    for name in "evaluate", "sample":
        status, _, error = command(name, tmp_path)
        assert status == 2 and "train_gpt.py" in error and "edited" in error
    (tmp_path / "run.json").unlink()
    with pytest.raises(InputError, match="a script with another model"):
        train_tiny(tmp_path, **data, resume=True)


def test_an_old_runs_script_is_compared_with_the_released_ones(tmp_path):
    run, script = shutil.copytree(FROZEN / "int8", tmp_path / "run"), OLD_SCRIPT
    (run / "train_gpt.py").write_text("# My notes.\n" + script, newline="\r\n")
    load_run(run)
    (run / "train_gpt.py").write_text(script.replace("FIRST_STEPS_LOGGED = 10", "FIRST_STEPS_LOGGED = 3"))
    load_run(run)
    (run / "train_gpt.py").write_text(script.replace(".relu()", ".tanh()"))
    with pytest.raises(InputError, match=r"train_gpt\.py.*edited"):
        load_run(run)


def test_an_old_checkpoint_resumes_only_if_its_script_has_our_model(tmp_path):
    run = shutil.copytree(FROZEN / "int8", tmp_path / "run", ignore=shutil.ignore_patterns("run.json"))
    data = {"data_path": FROZEN / "shards", "tokenizer_path": FROZEN / "int8/tokenizer.json"}
    (run / "train_gpt.py").write_text(OLD_SCRIPT.replace(".relu()", ".tanh()"))
    with pytest.raises(InputError, match="a script with another model"):
        train_tiny(run, **data, resume=True)
    (run / "train_gpt.py").write_text(OLD_SCRIPT)
    assert train_tiny(run, **data, resume=True).summary.steps == 12
    (run / "run.json").unlink()  # It is as if that attempt was cut short, after it had replaced the script.
    assert train_tiny(run, **data, resume=True).summary.steps == 12


def test_a_changed_preset_changes_no_stored_run(finished, monkeypatch):
    monkeypatch.setitem(PRESETS["small"], "xsa", True)
    assert load_run(finished.folder).evaluate()[0] == finished.summary.score


def test_a_model_of_a_later_version_is_refused(finished, tmp_path):
    run = shutil.copytree(finished.folder, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["model"]["version"] += 1
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="version 2"):
        load_run(run)
