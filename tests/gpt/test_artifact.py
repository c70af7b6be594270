import io
import lzma
import zlib
from pathlib import Path

import pytest
import torch

from bese.errors import InputError
from bese.gpt import make_config
from bese.gpt.artifact import load_artifact, pack_artifact, quantize_rows
from bese.gpt.planning import describe_epochs, describe_size, project_weight_bytes
from tests.gpt.toy import random_model, tiny_config


@pytest.mark.parametrize("bits", [6, 8])
def test_rounding_uses_its_bits_and_errs_by_half_a_step(bits):
    torch.manual_seed(0)
    matrix = torch.randn(3, 5000) * torch.tensor([[0.0], [1.0], [100.0]])
    levels, steps = quantize_rows(matrix, bits)
    assert levels.abs().amax(dim=1).tolist() == [0, 2 ** (bits - 1) - 1, 2 ** (bits - 1) - 1]
    assert ((levels * steps.float() - matrix).abs() <= 0.5001 * steps.float()).all()


def test_int6_with_lzma_is_the_smallest_and_reads_back(tmp_path):
    shape = {"model_dim": 128, "num_layers": 1}
    weights = random_model(tiny_config(**shape)).state_dict()
    int8 = pack_artifact(weights, tiny_config(**shape))
    int6_zlib = pack_artifact(weights, tiny_config(**shape, quant_bits=6, compressor="zlib"))
    int6 = pack_artifact(weights, tiny_config(**shape, quant_bits=6))
    assert len(int6) < len(int6_zlib) < 0.8 * len(int8)
    assert lzma.decompress(int6) == zlib.decompress(int6_zlib)
    for artifact, error in (int8, 0.011), (int6, 0.045):
        (tmp_path / "model").write_bytes(artifact)
        torch.testing.assert_close(load_artifact(tmp_path / "model"), dict(weights), atol=error, rtol=0)


@pytest.mark.parametrize("bits", [6, 8])
def test_a_cut_artifact_is_refused(tmp_path, bits):
    config = tiny_config(quant_bits=bits)
    (tmp_path / "model").write_bytes(pack_artifact(random_model(config).state_dict(), config)[:-9])
    with pytest.raises(InputError, match="damaged model"):
        load_artifact(tmp_path / "model")


def test_loading_runs_no_code_from_the_file(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    payload = io.BytesIO()
    torch.save({"format": "bese-artifact", "version": 1, "tensors": Toucher()}, payload)
    (tmp_path / "model").write_bytes(zlib.compress(payload.getvalue()))
    with pytest.raises(InputError, match="more than tensors"):
        load_artifact(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_the_projection_is_near_the_baselines_published_size():
    outside, block = project_weight_bytes(make_config(preset="baseline", vocab_size=1024))
    assert outside + 9 * block == pytest.approx(15_815_847, rel=0.01)


def test_the_deepest_fit_fits_and_one_more_layer_does_not():
    def plan(layers):
        return "\n".join(
            describe_size(make_config(preset="baseline", vocab_size=8192, num_layers=layers), 90_000)
        )

    assert "deepest_fit:NUM_LAYERS=7 " in plan(7)
    assert "WARNING" not in plan(7)
    assert "too large. Set NUM_LAYERS=7" in plan(8)


def test_starvation_is_announced():
    baseline = make_config(preset="baseline")
    assert "DATA STARVATION" in describe_epochs(baseline, 12_600_000)[1]
    (line,) = describe_epochs(baseline, 8_000_000_000)
    assert line.startswith("planned_epochs:1.31 ")
