import re
from dataclasses import asdict, fields

import pytest
import torch

from bese.errors import InputError
from bese.gpt import Config, make_config
from tests.gpt.toy import ROOT

CHALLENGE_DEFAULTS = """SEED=1337 NUM_LAYERS=9 MODEL_DIM=512 NUM_HEADS=8 NUM_KV_HEADS=4 MLP_MULT=2
TIE_EMBEDDINGS=1 ROPE_BASE=10000 LOGIT_SOFTCAP=30 QK_GAIN_INIT=1.5 ITERATIONS=20000 WARMDOWN_ITERS=1200
WARMUP_STEPS=20 TRAIN_BATCH_TOKENS=524288 TRAIN_SEQ_LEN=1024 MAX_WALLCLOCK_SECONDS=600 VAL_BATCH_SIZE=524288
VAL_LOSS_EVERY=1000 TRAIN_LOG_EVERY=200 EMBED_LR=0.6 HEAD_LR=0.008 TIED_EMBED_LR=0.05
TIED_EMBED_INIT_STD=0.005 MATRIX_LR=0.04 SCALAR_LR=0.04 MUON_MOMENTUM=0.95 MUON_MOMENTUM_WARMUP_START=0.85
MUON_MOMENTUM_WARMUP_STEPS=500 MUON_BACKEND_STEPS=5 BETA1=0.9 BETA2=0.95 ADAM_EPS=1e-8 GRAD_CLIP_NORM=0"""


def test_with_a_gpu_the_defaults_are_the_challenges(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    expected = {name.lower(): float(value) for name, value in re.findall(r"(\w+)=(\S+)", CHALLENGE_DEFAULTS)}
    assert asdict(make_config()).items() >= expected.items()
    assert make_config(device="cpu").preset == "small"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_layers": "nine"}, "NUM_LAYERS='nine'.*whole number"),
        ({"num_layers": 2.5}, "whole number"),
        ({"num_layers": "0"}, "at least 1"),
        ({"matrix_lr": "nan"}, "MATRIX_LR.*finite"),
        ({"beta2": "1"}, "below 1"),
        ({"tie_embeddings": "2"}, "0 or 1"),
        ({"quant_bits": "3"}, "one of 4, 5, 6, 7, 8"),
        ({"num_heads": 5}, "MODEL_DIM=512 must be a multiple of twice NUM_HEADS=5"),
        ({"num_kv_heads": 3}, "NUM_KV_HEADS=3"),
        ({"train_seq_len": 1000}, "TRAIN_BATCH_TOKENS"),
        ({"eval_stride": 1025}, "EVAL_STRIDE=1025 must be at most"),
        ({"resume": 1}, "names no run"),
        ({"resume": 1, "overwrite": 1, "run_id": "a"}, "without OVERWRITE"),
        ({"rope_dims": 66}, "ROPE_DIMS=66"),
        ({"parallel_layers": 10}, "PARALLEL_LAYERS=10 must be at most"),
        ({"loop_passes": 2, "loop_last_layer": 7, "parallel_layers": 2}, "LOOP_LAST_LAYER=7"),
        ({"layers": 3}, "nearest is num_layers"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make_config(preset="baseline", **settings)


@pytest.mark.parametrize("preset", ["small", "baseline", "record", "record-small"])
@pytest.mark.parametrize("settings", [{}, {"iterations": 20000, "num_layers": 9, "shuffle": False}])
def test_the_recipe_repeats_the_experiment(preset, settings):
    config = make_config(preset=preset, **settings)
    as_typed = {name: str(value) for name, value in config.recipe().items()}
    assert make_config(**as_typed).experiment() == config.experiment()


def test_the_manual_names_every_setting():
    manual = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*ing.md"))
    assert [spec.name for spec in fields(Config) if not re.search(rf"`{spec.name.upper()}\b", manual)] == []


def test_a_choice_may_be_typed_in_capitals():
    assert make_config(preset="Record", quantizer=" GPTQ", kernels="False", run_id="a") == make_config(
        preset="record", kernels="0", run_id="a"
    )


@pytest.mark.parametrize(
    ("settings", "need"),
    [
        ({"ttt_lr": 1e-4}, "TTT_LR .* EVAL_MODE=ttt"),
        ({"ttt_rank": 3, "eval_mode": "documents"}, "TTT_RANK .* EVAL_MODE=ttt"),
        ({"calibration_tokens": 99}, "QUANTIZER=gptq"),
        ({"loop_last_layer": 2}, "LOOP_PASSES"),
        ({"embed_lr": 0.1}, "TIE_EMBEDDINGS=0"),
        ({"mlp_mult": 3, "mlp_hidden": 64}, "MLP_HIDDEN=0"),
        ({"tree_decay": 0.1}, "TREE_EMBEDDING=1"),
        (
            {"xsa": 1, "model_file": ROOT / "examples/convolution_model.py"},
            "XSA .* a MODEL_FILE that reads it",
        ),
        (
            {"warmdown_frac": 0.2, "model_file": ROOT / "examples/auxiliary_head.py"},
            "`rate_scale` that reads it",
        ),
        ({"ttt_lr": 1000, "eval_mode": "ttt"}, "Lower TTT_LR"),
    ],
)
def test_a_setting_that_cannot_do_its_job_is_refused(settings, need):
    with pytest.raises(InputError, match=need):
        make_config(**settings)


@pytest.mark.parametrize(
    "schedule", ["16", "16@0.5", "16@0.7,32@0.2,8@1", "0@1", "16@nan", "16@0,8@1", "a@1"]
)
def test_a_bad_schedule_of_contexts_is_refused(schedule):
    with pytest.raises(InputError, match=r"SEQ_LEN_SCHEDULE=.*rising to 1"):
        make_config(seq_len_schedule=schedule)
