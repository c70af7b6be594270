"""A model file's own settings, optimizers, schedule and unstored matrices."""

import shutil

import pytest
import torch

from bese.errors import InputError
from bese.formats.run import load_run_summary
from bese.gpt import load_artifact, load_run, load_weights, make_config
from bese.gpt.optim import schedule_of
from tests.gpt.test_launcher import WITH_THREE_LIBRARIES_ONLY
from tests.gpt.test_training import interrupt_at, log_of
from tests.gpt.toy import ROOT, TINY, launch, new_trainer, tiny_config, train_tiny

EXAMPLE = ROOT / "examples/auxiliary_head.py"
OWN = {"model_file": EXAMPLE, "aux_weight": "0.5", "checkpoint_every": 4}
HEAD = "import torch\nfrom bese.gpt import GPT, Linear, Role\n"
PLAIN = "class Model(GPT): pass\n"
ADAM = "def build_optimizers(model, _): return [torch.optim.Adam([{{'params': model.parameters(), {}}}])]"


@pytest.fixture(scope="module")
def own(data, tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("own"), **data, **OWN)


def model_file(folder, text):
    (folder / "mine.py").write_text(HEAD + text)
    return folder / "mine.py"


def test_the_hooks_are_logged_and_stored_and_the_unstored_head_is_left_out(own):
    assert "AUX_WEIGHT=0.5 AUX_LR=0.004" in log_of(own)
    assert "optimizer:Adam lr:0.004 role:head weights:640" in log_of(own)
    assert "optimizer:AdamW lr:0.02 role:embedding" in log_of(own)
    assert load_weights(own.folder)["aux_head.weight"].any()
    stored = load_artifact(own.folder / own.summary.artifact_file)
    assert "aux_head.weight" not in stored
    assert own.summary.parameters == sum(part.numel() for part in stored.values())
    run = load_run(own.folder, run_code=True)
    assert (run.config.aux_weight, run.evaluate()[0]) == (0.5, own.summary.score)


def test_the_files_schedule_is_followed():
    config = tiny_config(model_file=EXAMPLE)
    assert [schedule_of(config, step).rate_scale for step in (0, 4, 6)] == pytest.approx([1, 0.75, 0.5])


def test_it_resumes_only_with_the_same_settings(data, own, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path, interrupt_at("step:7/"), **data, **OWN)
    with pytest.raises(InputError, match=r"AUX_WEIGHT=0\.5, not 0\.1"):
        train_tiny(tmp_path, **data, **OWN | {"aux_weight": 0.1}, resume=True)
    assert train_tiny(tmp_path, **data, **OWN, resume=True).summary.score == own.summary.score


def test_the_packed_script_has_the_files_settings(data, own, tmp_path):
    shutil.copy(own.folder / "train_gpt.py", tmp_path)
    done = launch(
        "-c", WITH_THREE_LIBRARIES_ONLY, cwd=tmp_path, **TINY, **data, aux_weight=0.5, out_dir="again"
    )
    assert done.returncode == 0, done.stderr
    assert load_run_summary(tmp_path / "again").artifact_sha256 == own.summary.artifact_sha256


def test_the_command_has_the_files_flags(data, own, tmp_path, command):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (TINY | data | OWN).items()]
    assert command("train-gpt", *flags, "--aux-weight", 0, "--out-dir", tmp_path)[0] == 0
    assert load_run_summary(tmp_path).score != own.summary.score
    with pytest.raises(InputError, match=r"AUX_WEIGHT='much'.*a number"):
        make_config(model_file=EXAMPLE, aux_weight="much")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SETTINGS = {'seed': 1}\n" + PLAIN, "that name is taken"),
        ("SETTINGS = {'sizes': [1]}\n" + PLAIN, "a bool, int, float or str"),
        ("def build_optimizers(model, config): pass\n" + PLAIN, "a list of optimizers"),
        ("def build_optimizers(model, config): return []\n" + PLAIN, "a list of optimizers"),
        (ADAM.format("") + " * 2\n" + PLAIN, "a parameter to only one"),
        (ADAM.format("'f': lambda: 0") + "\n" + PLAIN, "a checkpoint cannot hold"),
        ("import numpy\n" + ADAM.format("'lr': numpy.sqrt(1e-6)") + "\n" + PLAIN, "a checkpoint cannot hold"),
        ("def build_optimizer(model, config): pass\n" + PLAIN, "Define `build_optimizers`"),
        ("def lr_scale(progress, config): pass\n" + PLAIN, "Define `rate_scale`"),
        ("SETTING = {}\n" + PLAIN, "Define `SETTINGS`"),
        ("class Model(GPT):\n    def rate_scale(self, progress, config): pass", "at the top level"),
        (
            "class Model(GPT):\n    def training_loss(self, ids, targets):\n"
            "        return self.typo if self.progress > 0.6 else self(ids, targets)",
            "no attribute 'typo'",
        ),
        ("def rate_scale(progress, config): return 0.9 - progress\n" + PLAIN, "`rate_scale` gave -"),
        (
            "class Model(GPT):\n"
            "    def __init__(self, config):\n"
            "        super().__init__(config)\n"
            "        self.lm_head = Linear(16, 40, Role.HEAD, stored=False)\n",
            "calls lm_head, which has stored=False",
        ),
        (
            "class Model(GPT):\n    def logits(self, ids): return super().logits(ids) * torch.rand(1)",
            "other logits each time",
        ),
    ],
)
def test_a_wrong_hook_is_refused_before_the_first_step(data, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        train_tiny(tmp_path / "run", **data, model_file=model_file(tmp_path, text), checkpoint_every=4)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", [{"rope_base": 500}, {"logit_softcap": 10}, {"tie_embeddings": 0}])
def test_a_setting_that_only_our_gpt_reads_is_refused_for_another_model(setting):
    make_config(model_file=EXAMPLE, **setting)
    with pytest.raises(InputError, match="a MODEL_FILE that reads it"):
        make_config(model_file=ROOT / "examples/convolution_model.py", **setting)


def test_a_tied_embedding_keeps_its_rate_beside_a_second_head(tmp_path):
    text = "class Model(GPT):\n    def __init__(self, config):\n        super().__init__(config)\n"
    file = model_file(tmp_path, text + "        self.second = Linear(16, 40, Role.HEAD)\n")
    assert (
        "optimizer:AdamW lr:0.02 role:embedding weights:640"
        in new_trainer(tiny_config(model_file=file)).describe_rates()
    )


def test_dropout_gives_one_score_for_a_seed_resumed_or_not(data, tmp_path):
    text = "class Model(GPT):\n    def logits(self, ids):\n"
    text += "        return self.head(torch.dropout(self.final_states(ids), 0.3, self.training))\n"
    settings = data | {"model_file": model_file(tmp_path, text), "checkpoint_every": 4}
    whole = train_tiny(tmp_path / "whole", **settings)
    torch.rand(1)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "cut", interrupt_at("step:7/"), **settings)
    assert train_tiny(tmp_path / "cut", **settings, resume=True).val_bpb == whole.val_bpb


def test_a_matrix_called_by_keyword_is_calibrated_and_adapted(data, tmp_path):
    source = (
        (ROOT / "examples/convolution_model.py").read_text().replace("self.up(mixed)", "self.up(x=mixed)")
    )
    settings = {
        "quantizer": "gptq",
        "calibration_tokens": 64,
        "eval_mode": "ttt",
        "ttt_rank": 2,
        "iterations": 2,
    }
    summary = train_tiny(
        tmp_path / "run", **data, **settings, model_file=model_file(tmp_path, source)
    ).summary
    assert summary.score != summary.quantized_score
