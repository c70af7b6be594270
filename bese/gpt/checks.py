"""Check that a model is causal, that it can be scored, and that its gradients are right.

A costly run should fail in its first minute or not at all, so all of these run before the first step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bese.errors import InputError
from bese.gpt.model import GPT, UNSCORED, LanguageModel, seeded
from bese.gpt.optim import Trainer, schedule_forms
from bese.gpt.quantize import (
    collect_hessians,
    compressor_name,
    count_codes,
    pack_artifact,
    quantize,
    unpack_artifact,
)
from bese.gpt.score import Evaluator

CAUSALITY_TOLERANCE = 1e-3  # in nats. A model may round differently when later tokens change its shapes.
PROBE_VALUES = 32
PROBE_TOLERANCE = 2e-3  # in nats


@contextmanager
def in_full_precision(model: LanguageModel) -> Iterator[None]:
    """Compute in true float32, which gives nearly the same result on every device."""
    dtype, precision = model.compute_dtype, torch.get_float32_matmul_precision()
    model.compute_dtype = torch.promote_types(dtype, torch.float32)
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        model.compute_dtype = dtype
        torch.set_float32_matmul_precision(precision)


@contextmanager
def with_noisy_weights(model: LanguageModel, std: float) -> Iterator[None]:
    """Add noise to the weights for a while. A new model's zero matrices would hide every fault."""
    saved = {name: weights.clone() for name, weights in model.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    for weights in model.state_dict().values():
        weights += std * torch.randn(weights.shape, generator=generator).to(weights)
    try:
        yield
    finally:
        model.load_state_dict(saved)


def made_up_ids(model: LanguageModel, length: int) -> Tensor:
    """Return two rows of ids that look random and never change. The first row has a BOS in its middle."""
    config = model.config
    ids = ((torch.arange(2 * length) + 7) ** 2 * 40503 % 65521 % config.vocab_size).view(2, length)
    ids[0, length // 2] = max(0, config.bos_id)
    return ids.to(next(model.parameters()).device)


@torch.no_grad()
def require_causal(model: LanguageModel) -> None:
    """Refuse a model in which a prediction changes with later tokens or with another row of the batch.

    This catches mistakes, such as a missing mask or a norm over time. The proof is `bese compress`.
    """
    name, length, size = model.config.model_file or "the model", model.config.context, model.config.vocab_size
    ids = made_up_ids(model, length)
    cuts = {1, 2, length // 3, length // 2, length // 2 + 1, length - 2, length - 1}
    with in_full_precision(model):
        expected = model.logits(ids)[0].log_softmax(-1)
        if (model.logits(ids)[0].log_softmax(-1) - expected).abs().max() > CAUSALITY_TOLERANCE:
            raise InputError(
                f"{name}: it gives other logits each time, so it has no one score. Draw random numbers, as "
                "dropout does, only if `self.training`."
            )
        for cut in sorted(cut for cut in cuts if cut > 0):
            changed = (ids + 1 + cut % (size - 1 or 1)) % size
            changed[0, :cut] = ids[0, :cut]
            moved = (model.logits(changed)[0, :cut].log_softmax(-1) - expected[:cut]).abs().amax(-1)
            if moved.max() > CAUSALITY_TOLERANCE:
                raise InputError(
                    f"{name}: it failed the causality check, so it has no score. The prediction at position "
                    f"{int(moved.argmax())} changed with the tokens from position {cut} on, or with another "
                    "row. Let it look only backwards."
                )


@torch.no_grad()
def probe_model(model: LanguageModel) -> list[float]:
    """Return a few losses on fixed ids. Other code that gives the same values is the same model."""
    ids = made_up_ids(model, model.config.train_seq_len + 1)[:1]
    with in_full_precision(model):
        losses = model.losses(ids[:, :-1], ids[:, 1:])[0]
    return [round(loss, 5) for loss in losses.flip(0)[:: -(-len(losses) // PROBE_VALUES)].tolist()]


def matches_probe(model: LanguageModel, stored: list[float]) -> bool:
    found = probe_model(model)
    return len(found) == len(stored) and all(
        abs(now - then) <= PROBE_TOLERANCE for now, then in zip(found, stored, strict=True)
    )


def rehearse_scoring(model: LanguageModel, evaluator: Evaluator, budget: int) -> None:
    """Run every stage that follows training, on little data. `model` must be one that can be thrown away."""
    config, roles = model.config, model.roles()
    with with_noisy_weights(model, std=0.05):
        require_causal(model)
        probe_model(model)
        ids = made_up_ids(model, config.train_seq_len)
        hessians = collect_hessians(model, [ids])[0] if config.quantizer == "gptq" else {}
        weights = model.stored_weights()
        kinds = {(weights[name].shape, roles[name]): name for name in weights if weights[name].ndim == 2}
        sample = {name: weights[name][:8] for name in kinds.values()}
        tensors = quantize(sample, roles, replace(config, keep_float_max_numel=0), hessians)
        unpack_artifact(pack_artifact(tensors, compressor_name(config)))
        del hessians
        if budget:  # Only a tight budget needs the real search to show that it can be met.
            codes, float_bytes = count_codes(model, budget)
            if budget < float_bytes + codes / 4 + 400 * len(weights):
                quantize(weights, roles, config, budget=budget)
        with torch.no_grad():  # Sampling and compressing start from one token.
            model.predict(ids[:1, :1], 1, {})
        evaluator.rehearse(model)


# ---- The gradients ----
# A wrong kernel, or a fault in the compiler, raises no error: the model just learns less. So the loss is
# compiled as training will use it, and every gradient is compared with that of plain torch in float32.

CHECKED_ROWS = 8
FEW_VALUES = 64
# A gradient may be off by this share of its length, plus a multiple of what bf16 costs the plain model.
GRADIENT_TOLERANCE = 0.02
ROUNDING_ALLOWANCE = 3


class Kernels(NamedTuple):
    """One way to compute a step."""

    triton: bool
    cudnn: bool

    def __str__(self) -> str:
        return ("triton" if self.triton else "torch") + ("+cudnn" if self.cudnn else "")


def choose_kernels(trainer: Trainer, first_batch: Callable[[int], Tensor]) -> list[str]:
    """Take the fastest kernels whose gradients are right on every rank, or refuse. Return lines for the log.

    `first_batch` gives a step's batch for a context length.
    """
    config, runtime, model = trainer.config, trainer.runtime, trainer.model
    hopper = runtime.on_cuda and torch.cuda.get_device_capability(runtime.device)[0] == 9
    suits = hopper and runtime.compiles and runtime.dtype == torch.bfloat16 and type(model) is GPT
    fused = [True, False] if config.kernels == "1" or (config.kernels == "auto" and suits) else [False]
    lines: list[str] = []
    for kernels in (
        Kernels(triton, cudnn) for cudnn in sorted({runtime.on_cuda, False})[::-1] for triton in fused
    ):
        model.fused, trainer.uses_cudnn = kernels
        if not (any(kernels) or runtime.compiles):
            return lines  # This is plain torch itself.
        try:
            error, failure = check_gradients(trainer, first_batch)
        except Exception as cause:  # Triton, cuDNN and the compiler raise many unrelated types.
            if not any(kernels) or isinstance(cause, torch.OutOfMemoryError):
                raise
            error, failure = 0.0, f"{type(cause).__name__}: {cause}".splitlines()[0]
        failures = torch.tensor(float(bool(failure)), device=runtime.device)
        runtime.sum_over_ranks(failures)
        if not failures:
            return [*lines, f"kernels:{kernels} worst_gradient_error:{error:.4f}"]
        failure = failure or "another rank failed"
        lines.append(f"NOTICE: the kernels {kernels} failed their check, so they are not used: {failure}")
        torch.compiler.reset()  # No graph of the failed kernels may be used again, even from the disk.
        torch._functorch.config.enable_autograd_cache = False
    raise InputError(
        f"torch {torch.__version__} compiles this model wrongly here: {failure}. Install another version of "
        "torch, or set COMPILE=0."
    )


def check_gradients(trainer: Trainer, first_batch: Callable[[int], Tensor]) -> tuple[float, str]:
    """Return the worst relative error of a large parameter's gradient, and the failure if there is one."""
    config, model = trainer.config, trainer.model
    head, hidden = (
        config.model_dim // config.num_heads,
        config.mlp_hidden or config.mlp_mult * config.model_dim,
    )
    if model.fused and not isinstance(model, GPT):
        return 0.0, "the model is no GPT"
    if model.fused and (
        head.bit_count() > 1 or config.rope_dims.bit_count() > 1 or (config.model_dim | hidden) % 8
    ):
        return 0.0, "they need powers of two for a head's size and ROPE_DIMS, and widths that 8 divides"
    worst = 0.0
    with with_noisy_weights(model, std=0.02):
        for schedule in schedule_forms(config):
            trainer.follow(schedule)
            fast, rounded, exact = _three_gradients(trainer, first_batch(schedule.seq_len)[0])
            for name, allowed in _allowed_errors(exact, rounded).items():
                error, length = (fast[name] - exact[name]).norm(), exact[name].norm()
                if not error <= allowed:  # This also catches NaN.
                    return 0.0, f"the gradient of {name} is off by {error / length:.1%}"
                if length and exact[name].numel() >= FEW_VALUES:
                    worst = max(worst, float(error / length))
    return worst, ""


def _three_gradients(trainer: Trainer, one_pass: Tensor) -> list[dict[str, Tensor]]:
    """Return the gradients as training computes them, from plain torch, and from plain torch in float32."""
    model, fused = trainer.model, trainer.model.fused
    if type(model) is GPT:  # The pass has its full size, but the slow plain model needs only the scored rows.
        rows = torch.linspace(0, one_pass.size(1) - 1, CHECKED_ROWS).long().unique().tolist()
        parts = [one_pass[:, row : row + 1] for row in rows]
        checked = one_pass.clone()
        checked[1] = UNSCORED
        checked[1, rows] = one_pass[1, rows]
    else:  # A user's loss need not be a sum over the rows.
        checked = one_pass[:, :2]
        parts = [checked]

    def gradients() -> dict[str, Tensor]:
        return {name: trainer.gradient_of[weights].clone() for name, weights in model.named_parameters()}

    def plain_gradients(seed: int) -> dict[str, Tensor]:
        trainer.zero_gradients()
        model.fused = False
        with seeded(seed):
            for ids, targets in parts:
                (model.training_loss(ids, targets) / trainer.config.train_batch_tokens).backward()
        model.fused = fused
        return gradients()

    # Compiled dropout draws other numbers than torch's own, so a user's model is checked as it is scored.
    trainer.compute_gradients(checked[None], training=type(model) is GPT)
    fast, rounded = gradients(), plain_gradients(seed=0)
    with in_full_precision(model):  # If the loss is random even so, the other seed widens the allowance.
        return [fast, rounded, plain_gradients(seed=1)]


def _allowed_errors(exact: dict[str, Tensor], rounded: dict[str, Tensor]) -> dict[str, Tensor]:
    rounding = {name: (rounded[name] - exact[name]).norm() for name in exact}
    # A few values can round well by luck, so small parameters all get the largest error among them.
    small = [name for name in exact if exact[name].numel() < FEW_VALUES]
    if small:
        rounding |= dict.fromkeys(small, torch.stack([rounding[name] for name in small]).max())
    return {
        name: GRADIENT_TOLERANCE * exact[name].norm() + ROUNDING_ALLOWANCE * rounding[name] for name in exact
    }
