import re

import pytest
import torch

from bese.errors import InputError
from bese.gpt import GPT, make_config
from bese.gpt.data import describe_epochs
from bese.gpt.plan import describe_size


def plan(code_bytes, **settings):
    config = make_config(**settings)
    with torch.device("meta"):
        model = GPT(config)
    return "\n".join(describe_size(model, code_bytes))


def test_the_projection_is_near_the_baselines_published_size():
    projected = re.match(r"projected_size:(\d+)", plan(0, preset="baseline", vocab_size=1024))
    assert int(projected[1]) == pytest.approx(15_815_847, rel=0.01)


def test_the_deepest_fit_fits_and_one_more_layer_does_not():
    seven, eight = (plan(90_000, preset="baseline", vocab_size=8192, num_layers=count) for count in (7, 8))
    assert "deepest_fit:NUM_LAYERS=7 " in seven
    assert "WARNING" not in seven
    assert "too large. Set NUM_LAYERS=7" in eight


def test_the_record_gets_what_the_code_leaves():
    assert plan(40_000, preset="record", vocab_size=8192) == (
        "projected_size:16000000 of 16000000 bytes (int6+ans, with the code) bits_a_weight:3.54"
    )


def test_a_budget_that_cannot_hold_the_floats_is_refused_before_training():
    with pytest.raises(InputError, match="ARTIFACT_BYTES leaves 1,000 bytes"):
        plan(0, preset="small", vocab_size=256, artifact_bytes=1000)


def test_starvation_is_announced():
    baseline = make_config(preset="baseline")
    assert "DATA STARVATION" in describe_epochs(baseline, 12_600_000)[1]
    (line,) = describe_epochs(baseline, 8_000_000_000)
    assert line.startswith("planned_epochs:1.31 ")
