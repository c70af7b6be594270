import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from bese.errors import InputError
from bese.gpt import Role, load_run
from bese.gpt.optim import time_budget
from bese.gpt.quantize import (
    StoredTensor,
    collect_hessians,
    error_feedback,
    pack_artifact,
    quantize,
    round_with_feedback,
)
from bese.legacy.checkpoint import unpack_version_1
from tests.gpt.toy import FROZEN, random_model, stutter, tiny_config, train_tiny


def correlated_inputs(columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(columns, columns, generator=generator) * torch.logspace(0, -2, columns)[:, None]
    return torch.randn(1000, columns, generator=generator) @ mixing


def rounded_by_least_squares(values, hessian, top):
    """GPTQ's definition: after each column is rounded, solve again for the best values of the others."""
    hessian = hessian + 0.01 * hessian.diagonal().mean() * np.eye(len(hessian))
    order, codes = np.argsort(-hessian.diagonal()), np.zeros_like(values)
    for count, column in enumerate(order):
        done, free = order[:count], order[count:]
        push = np.linalg.solve(hessian[np.ix_(free, free)], hessian[np.ix_(free, done)])[0]
        codes[:, column] = (values[:, column] + (values - codes)[:, done] @ push).round().clip(-top, top)
    return codes


def test_gptq_equals_its_definition_across_blocks():
    inputs = torch.stack([correlated_inputs(150, seed) for seed in (0, 1)]).double()
    hessians, values = (
        inputs.mT @ inputs,
        3 * torch.randn(2, 5, 150, generator=torch.Generator().manual_seed(2)),
    )
    codes = round_with_feedback(values, 7, error_feedback(hessians))
    for at in range(2):
        expected = rounded_by_least_squares(values[at].double().numpy(), hessians[at].numpy(), 7)
        assert np.array_equal(codes[at], expected)
    assert codes.abs().max() == 7


def test_a_matrix_whose_inputs_were_all_zero_is_rounded_to_nearest():
    values = torch.linspace(-5, 5, 12).view(1, 3, 4)
    assert torch.equal(round_with_feedback(values, 7, error_feedback(torch.zeros(1, 4, 4))), values.round())


def test_gptq_errs_less_than_nearest_at_the_same_size():
    inputs, config = correlated_inputs(64), tiny_config(compressor="ans")
    weights = {"w": torch.randn(256, 64, generator=torch.Generator().manual_seed(1))}
    errors = []
    for hessians in {}, {"w": inputs.T @ inputs}:
        stored = quantize(weights, {"w": Role.MLP}, config, hessians, budget=7500)["w"]
        errors.append((inputs @ (stored.weights() - weights["w"]).T).square().sum())
    assert errors[1] < 0.4 * errors[0]


def test_a_hessian_sums_every_visit_and_the_tied_embedding_takes_the_heads_input():
    model = random_model(tiny_config(loop_passes=3, loop_first_layer=1, loop_last_layer=1))
    batches, seen = torch.from_numpy(stutter(64, 0)).view(2, 2, 16), {"blocks.1.mlp.proj": [], "lm_head": []}
    for name, inputs in seen.items():
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, inputs=inputs: inputs.append(x[0]))
    hessians, tokens = collect_hessians(model, batches)
    assert tokens == 64 and len(seen["blocks.1.mlp.proj"]) == 6
    assert hessians.keys() == {name for name, role in model.roles().items() if role is not Role.CONTROL}
    for name, inputs in zip(["blocks.1.mlp.proj.weight", "tok_emb.weight"], seen.values(), strict=True):
        rows = torch.cat(inputs).flatten(0, 1)
        torch.testing.assert_close(hessians[name], rows.T @ rows, rtol=1e-4, atol=1e-2)
    assert collect_hessians(model, batches, seconds=0)[1] == 32


@pytest.mark.parametrize("bits", [4, 5, 6, 7, 8])
def test_bits_follow_the_role_and_not_the_name(bits):
    matrix = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[0], [1], [100]]
    )
    roles = {"tok_emb.weight": Role.MLP, "q": Role.ATTENTION, "blocks.0.fc.weight": Role.CONTROL}
    roles |= {"blocks.1.fc.weight": Role.EMBEDDING, "scale": Role.HEAD}
    stored = quantize(dict.fromkeys(roles, matrix), roles, tiny_config(quant_bits=bits, embed_bits=7))
    assert torch.equal(stored.pop("blocks.0.fc.weight").values, matrix)
    for name, tensor in stored.items():
        top = 2 ** (bits - 1) - 1 if roles[name] in (Role.MLP, Role.ATTENTION) else 63
        assert tensor.values.abs().amax(dim=1).tolist() == [0, top, top]
        assert ((tensor.weights() - matrix).abs() <= 0.5001 * tensor.steps.float()).all()


def test_the_default_settings_store_a_version_1_runs_weights_as_it_did():
    run = load_run(FROZEN / "int6", device="cpu")
    old = unpack_version_1((run.folder / "final_model.int6.ptz").read_bytes())
    old = {name: StoredTensor(*parts) for name, parts in old.items()}
    new = quantize(run.model.state_dict(), run.model.roles(), run.config)
    torch.testing.assert_close(new, old, rtol=0, atol=0)


@pytest.mark.parametrize("compressor", ["zlib", "lzma", "ans"])
@pytest.mark.parametrize(("bits", "bits_a_weight"), [(4, 3.5), (6, 1), (6, 3.5), (8, 7)])
@pytest.mark.parametrize("orthogonal", [False, True])  # Then all rows have the same spread.
def test_a_budget_is_filled_and_never_passed(compressor, bits, bits_a_weight, orthogonal):
    torch.manual_seed(0)
    matrix = torch.nn.init.orthogonal_(torch.empty(128, 256)) if orthogonal else torch.randn(128, 256)
    weights = {"w": matrix, "zero": torch.zeros(4, 4), "gain": torch.ones(9)}
    roles = {"w": Role.MLP, "zero": Role.ATTENTION, "gain": Role.CONTROL}
    budget = int(matrix.numel() * bits_a_weight / 8)
    stored = quantize(weights, roles, tiny_config(compressor=compressor, quant_bits=bits), budget=budget)
    assert 0.99 * budget <= len(pack_artifact(stored, compressor)) <= budget
    assert stored["w"].values.abs().max().item() < 2 ** (bits - 1)
    assert not stored["zero"].weights().any()


def test_a_budget_that_nothing_fits_is_refused():
    with pytest.raises(InputError, match="even with the coarsest steps"):
        quantize({"w": torch.ones(8, 8)}, {"w": Role.MLP}, tiny_config(), budget=20)


def test_a_run_fills_its_budget_and_counts_calibration_as_training(data, tmp_path):
    lines, settings = [], {"quantizer": "gptq", "compressor": "ans", "calibration_tokens": 640}
    summary = train_tiny(tmp_path, lines.append, **data, **settings, artifact_bytes=3500).summary
    assert 0.99 * 3500 <= (tmp_path / summary.artifact_file).stat().st_size <= 3500
    assert load_run(tmp_path, device="cpu").evaluate()[0] == summary.score
    total = re.search(r"calibration: tokens:640/640 .* train_time:(\d+)ms", "\n".join(lines))[1]
    assert summary.train_seconds == pytest.approx(int(total) / 1000, abs=0.001)


def test_a_budget_that_the_bits_cannot_fill_is_reported(data, tmp_path):
    lines = []
    train_tiny(tmp_path, lines.append, **data, iterations=1, artifact_bytes=-1)
    assert "budget_filled:0.0%" in "\n".join(lines)


def test_only_gptq_keeps_time_for_calibration():
    config = tiny_config(max_wallclock_seconds=600, quantizer="gptq")
    changes = {}, {"max_wallclock_seconds": 20.0}, {"quantizer": "nearest"}
    assert [time_budget(replace(config, **change)) for change in changes] == [592, 18, 600]
