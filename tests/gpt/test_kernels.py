"""The Triton kernels against their plain twins, through Triton's interpreter."""

import json

import pytest

from tests.gpt.toy import ROOT, launch, train_tiny


@pytest.fixture(scope="module")
def verdicts():
    done = launch(ROOT / "tests/gpt/interpreted_kernels.py", triton_interpret=1, pythonpath=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("model", ["baseline", "record"])
def test_every_gradient_equals_the_plain_models(verdicts, model):
    assert verdicts[model] == [True, "kernels:triton worst_gradient_error:0.0000"]


def test_a_wrong_backward_pass_is_caught(verdicts):
    fused, line = verdicts["wrong slope"]
    assert not fused and line.startswith("NOTICE: ") and "is off by" in line


@pytest.mark.parametrize(("settings", "cause"), [({}, "Error"), ({"mlp_hidden": 33}, "8 divides")])
def test_a_run_whose_kernels_cannot_run_says_so_and_trains_as_without(data, tmp_path, settings, cause):
    lines = []
    asked = train_tiny(tmp_path / "asked", lines.append, **data, **settings, kernels=1)
    assert [cause in line for line in lines if line.startswith("NOTICE: ")] == [True]
    assert asked.val_bpb == train_tiny(tmp_path / "plain", **data, **settings).val_bpb
