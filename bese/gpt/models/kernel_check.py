"""Decide, before the clock starts, whether a run uses the fused kernels.

A wrong kernel, or a compiler fault around one, raises no error: the model just learns less. So the training
loss is compiled exactly as training will use it, and every gradient is compared with the plain model's.
"""

import torch
from torch import Tensor

from bese.gpt.models.contract import UNSCORED
from bese.gpt.models.model import GPT
from bese.gpt.models.model_checks import in_full_precision, with_noisy_weights
from bese.gpt.optimization.learner import Learner

CHECKED_ROWS = 8
FEW_VALUES = 64
# A gradient may be off by this share of its length, plus a multiple of what bf16 costs the plain model.
GRADIENT_TOLERANCE = 0.02
ROUNDING_ALLOWANCE = 3


def choose_kernels(learner: Learner, batch: Tensor) -> list[str]:
    """Turn the kernels on if they are wanted and pass their check on every rank. Return lines for the log."""
    config, runtime, model = learner.config, learner.runtime, learner.model
    hopper = runtime.on_cuda and torch.cuda.get_device_capability(runtime.device)[0] == 9
    suits = hopper and runtime.compiles and runtime.dtype == torch.bfloat16 and type(model) is GPT
    if config.kernels == "0" or (config.kernels == "auto" and not suits):
        return []
    try:
        error, failure = check_kernels(learner, batch)
    except Exception as cause:  # Triton and the compiler raise many unrelated types.
        error, failure = 0.0, f"{type(cause).__name__}: {cause}".splitlines()[0]
    failures = torch.tensor(float(bool(failure)), device=runtime.device)
    runtime.sum_over_ranks(failures)
    model.fused = not failures
    if runtime.on_cuda:
        torch.cuda.reset_peak_memory_stats()
    if model.fused:
        return [f"kernels:triton worst_gradient_error:{error:.4f}"]
    return [f"NOTICE: training uses plain torch, not the Triton kernels: {failure or 'another rank failed'}"]


def check_kernels(learner: Learner, batch: Tensor) -> tuple[float, str]:
    """Return the worst relative error of a large parameter's gradient, and the failure if there is one."""
    config, model = learner.config, learner.model
    if not isinstance(model, GPT):
        return 0.0, "the model is no GPT"
    head = config.model_dim // config.num_heads
    hidden = config.mlp_hidden or config.mlp_mult * config.model_dim
    if head.bit_count() > 1 or config.rope_dims.bit_count() > 1 or config.model_dim % 8 or hidden % 8:
        return 0.0, "they need powers of two for a head's size and ROPE_DIMS, and widths that 8 divides"

    # The kernels get a full pass, but only some rows are scored. The slow plain model then needs only those.
    rows = torch.linspace(0, batch.size(2) - 1, CHECKED_ROWS).long().unique().tolist()
    one_pass = batch[:1].clone()
    one_pass[0, 1] = UNSCORED
    one_pass[0, 1, rows] = batch[0, 1, rows]
    worst = 0.0
    with with_noisy_weights(model, std=0.02):
        for looped in learner.loop_states():
            model.looped, model.fused = looped, True
            learner.compute_gradients(one_pass)
            fused = _gradients(model)
            rounded = _plain_gradients(learner, one_pass[0], rows)
            with in_full_precision(model):
                exact = _plain_gradients(learner, one_pass[0], rows)
            for name, allowed in _allowed_errors(exact, rounded).items():
                error, length = (fused[name] - exact[name]).norm(), exact[name].norm()
                if not error <= allowed:  # This also catches NaN.
                    return 0.0, f"the gradient of {name} is off by {error / length:.1%}"
                if length and exact[name].numel() >= FEW_VALUES:
                    worst = max(worst, float(error / length))
    return worst, ""


def _gradients(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        name: weights.grad.clone() for name, weights in model.named_parameters() if weights.grad is not None
    }


def _plain_gradients(learner: Learner, one_pass: Tensor, rows: list[int]) -> dict[str, Tensor]:
    learner.shared.zero_()
    for row in rows:
        (learner.model(*one_pass[:, row : row + 1]) / learner.config.train_batch_tokens).backward()
    return _gradients(learner.model)


def _allowed_errors(exact: dict[str, Tensor], rounded: dict[str, Tensor]) -> dict[str, Tensor]:
    rounding = {name: (rounded[name] - exact[name]).norm() for name in exact}
    # A few values can round well by luck, so small parameters all get the largest error among them.
    small = [name for name in exact if exact[name].numel() < FEW_VALUES]
    if small:
        rounding |= dict.fromkeys(small, torch.stack([rounding[name] for name in small]).max())
    return {
        name: GRADIENT_TOLERANCE * exact[name].norm() + ROUNDING_ALLOWANCE * rounding[name] for name in exact
    }
