"""Quantize the weights. Each becomes a small integer, its code, times a step that its row shares.

A parameter's declared role decides its bits and its share of the budget.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.run import SIZE_CAP_BYTES
from bese.gpt.models.contract import Role
from bese.gpt.quantizing.artifact import StoredTensor, pack_artifact
from bese.gpt.quantizing.gptq import error_feedback, round_with_feedback
from bese.gpt.settings.config import Config

CHALLENGE_STEP = 1 / 127  # The challenge has no finer step, so small weights use few codes and compress well.
SMALLEST_STEP = 2**-24  # This is fp16's smallest positive number.
ATTENTION_STEP = 13 / 11.5  # As in the record, attention's step is this many times an MLP's.
FINEST, COARSEST = -12.0, 6.0  # These bound the coarseness, which is log2(step / the row's RMS).


def compressor_name(config: Config) -> str:
    if config.compressor == "auto":
        return "zlib" if config.quant_bits == 8 else "lzma"
    return config.compressor


def codec_name(config: Config) -> str:
    return f"int{config.quant_bits}+{compressor_name(config)}"


def artifact_budget(config: Config, code_bytes: int) -> int:
    """Return the bytes that the artifact is to fill, or 0 if it has no budget."""
    return max(1, SIZE_CAP_BYTES - code_bytes) if config.artifact_bytes < 0 else config.artifact_bytes


def on_coarse_grid(values: Tensor) -> Tensor:
    """Round up to one of eight values in each doubling, so that the rows' steps compress well."""
    return ((8 * values.log2()).ceil() / 8).exp2()


class MatrixGroup:
    """Matrices of one shape and role are quantized as one stack."""

    def __init__(self, matrices: list[Tensor], role: Role, hessians: list[Tensor], config: Config) -> None:
        self.matrices = torch.stack(matrices).float()
        self.feedback = error_feedback(torch.stack(hessians)) if hessians else None
        # The embedding and the head suffer most from rounding, so they have settings of their own.
        in_block = role in (Role.ATTENTION, Role.MLP)
        self.top = 2 ** ((config.quant_bits if in_block else config.embed_bits) - 1) - 1
        self.widest_steps = self.matrices.abs().amax(2, keepdim=True) / self.top  # These clip no weight.
        share = {Role.ATTENTION: ATTENTION_STEP, Role.MLP: 1}.get(role, config.embed_step)
        self.unit_steps = share * on_coarse_grid(self.matrices.square().mean(2, keepdim=True).sqrt())
        self.finest_steps = self._steps_of_least_error()

    def quantize(self, coarseness: float | None) -> list[StoredTensor]:
        """Round in steps of `2 ** coarseness` times each row's RMS, or with None as the challenge does."""
        if coarseness is None:
            steps = self.widest_steps.clamp(min=CHALLENGE_STEP).half()
        else:
            steps = (2**coarseness * self.unit_steps).maximum(self.finest_steps).half()
        values = self.matrices / steps
        if self.feedback:
            codes = round_with_feedback(values, self.top, self.feedback)
        else:
            codes = values.round().clamp(-self.top, self.top)
        return list(map(StoredTensor, codes.to(torch.int8).contiguous().cpu(), steps.cpu()))

    def _steps_of_least_error(self) -> Tensor:
        """Return the steps below which clipping a row's largest weights costs more than it gains."""
        widest = on_coarse_grid(self.widest_steps).clamp(min=2 * SMALLEST_STEP)
        trials = torch.stack([widest * 2 ** (-eighths / 8) for eighths in range(8)])
        errors = [
            ((self.matrices / steps).round().clamp(-self.top, self.top) * steps - self.matrices).norm(dim=2)
            for steps in trials
        ]
        return trials.take_along_dim(torch.stack(errors).argmin(0)[None, ..., None], dim=0)[0]


@torch.no_grad()
def quantize(
    weights: dict[str, Tensor],
    roles: dict[str, Role],
    config: Config,
    hessians: dict[str, Tensor] | None = None,
    budget: int = 0,
) -> dict[str, StoredTensor]:
    """Quantize a model's weights: by GPTQ where a matrix has a Hessian, and to the nearest code elsewhere.

    With a `budget`, the steps are the finest for which `pack_artifact` gives at most that many bytes.
    """
    hessians = hessians or {}
    floats, alike = {}, defaultdict(list)
    for name, tensor in weights.items():
        if is_quantized(tensor, roles[name], config):
            alike[tensor.shape, roles[name], name in hessians].append(name)
        else:  # Every activation passes through the gains and scales, so they stay fp32 unless bytes count.
            precise = roles[name] is Role.CONTROL and not budget
            floats[name] = StoredTensor(tensor.to("cpu", torch.float32 if precise else torch.half, copy=True))
    groups = [
        MatrixGroup(
            [weights[name] for name in names], role, [hessians[name] for name in names if calibrated], config
        )
        for (_, role, calibrated), names in alike.items()
    ]

    def quantize_all(coarseness: float | None) -> dict[str, StoredTensor]:
        tensors = dict(floats)
        for names, group in zip(alike.values(), groups, strict=True):
            tensors.update(zip(names, group.quantize(coarseness), strict=True))
        return tensors

    if not budget:
        return quantize_all(None)
    count = sum(group.matrices.numel() for group in groups)
    return fit_budget(quantize_all, compressor_name(config), budget, count)


def is_quantized(tensor: Tensor, role: Role, config: Config) -> bool:
    return role is not Role.CONTROL and tensor.numel() > config.keep_float_max_numel


def fit_budget(
    quantize_all: Callable[[float], dict[str, StoredTensor]], compressor: str, budget: int, count: int
) -> dict[str, StoredTensor]:
    """Search for the coarseness at which `count` codes fill the budget. Every trial is really packed.

    Twice the step saves one bit a code, which gives the first guesses. Bisection takes over if they miss.
    """
    slack = min(budget / 400, 4096)
    too_fine, fits = FINEST, COARSEST  # The answer lies between these two.
    best, best_size = None, 0
    guess = 2.05 - 8 * budget / max(1, count)  # This would be right for Gaussian weights.
    for trial in range(24):
        coarseness = guess if trial < 8 and too_fine < guess < fits else (too_fine + fits) / 2
        if guess <= FINEST and too_fine == FINEST:  # The budget may be more than the bits can fill.
            coarseness = FINEST
        tensors = quantize_all(coarseness)
        size = len(pack_artifact(tensors, compressor))
        if size > budget:
            too_fine = coarseness
        else:
            fits = coarseness
            if size == best_size < budget - 1000:  # The bits allow no more. Nearer sizes can tie by chance.
                break
            if size > best_size:
                best, best_size = tensors, size
            if size >= budget - slack:
                break
        guess = coarseness + (size - budget + slack / 2) * 8 / max(1, count)
    if best is None:
        raise InputError(
            f"the weights take {size:,} bytes even with the coarsest steps, and the budget is {budget:,}. "
            "Raise ARTIFACT_BYTES, or lower KEEP_FLOAT_MAX_NUMEL."
        )
    return best
