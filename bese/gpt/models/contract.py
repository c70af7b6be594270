"""Every model follows this contract, whether it is ours or comes from a MODEL_FILE.

A model subclasses `LanguageModel`, builds its matrices from `Linear`, and writes `logits`. The optimizers,
the quantizer and the scorers use nothing but this file.

Weights are float32. Activations take the model's `compute_dtype`, and each weight is cast to it where it is
used, so the optimizer never loses a small update to bf16's rounding.
"""

import enum
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bese.gpt.settings.config import Config

UNSCORED = -100  # A target with this value adds no loss. It marks padding, or context in a sliding window.
NORM_EPS = torch.finfo(torch.float32).eps


class Role(enum.Enum):
    """A parameter's role decides its optimizer and the bits with which it is stored."""

    EMBEDDING = "embedding"  # Adam
    HEAD = "head"  # Adam
    ATTENTION = "attention"  # Muon
    MLP = "mlp"  # Muon
    CONTROL = "control"  # Adam. These are gains, gates and scales, and they are stored as floats.


class HookPoint(NamedTuple):
    """GPTQ reads the inputs of such a module, and test-time training adds to its outputs."""

    name: str
    matrix: str  # This names the parameter W if the output is input @ W.T, and is empty otherwise.
    adapts: bool  # Test-time training adds a LoRA adapter from the input to the output.


Hook = Callable[[HookPoint, Tensor, Tensor], Tensor]


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, (x.size(-1),), eps=NORM_EPS)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Linear(nn.Linear):
    """A matrix with a declared role and no bias."""

    def __init__(self, inputs: int, outputs: int, role: Role, *, zero: bool = False, adapts: bool = True):
        super().__init__(inputs, outputs, bias=False)
        self.role, self.adapts = role, adapts and role is not Role.CONTROL
        if zero:  # A block that starts as the identity needs no learning-rate warm-up.
            nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype))


class TiedHead(nn.Module):
    """An output head that multiplies by the embedding's matrix."""

    adapts = True

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.tied = (embedding,)  # The tuple keeps torch from listing the matrix under a second name.

    @property
    def weight(self) -> Tensor:
        return self.tied[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype))


class LanguageModel(nn.Module):
    def __init__(self, config: Config, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.compute_dtype = config, compute_dtype
        self.fused = False  # Training turns this on once GPT's kernels have passed their check.

    def logits(self, ids: Tensor) -> Tensor:
        """Map ids (batch, time) to logits (batch, time, vocabulary). No position may see a later id."""
        raise NotImplementedError

    def predict(self, ids: Tensor, last: int = 0, cache: dict[str, Any] | None = None) -> Tensor:
        """Return the logits of the `last` positions, or of all if that is 0.

        A `cache` starts as an empty dict. Each later call with it gives one more id for each row. GPT then
        reuses its keys and values, and other models compute everything again.
        """
        count = last or ids.size(1)
        if cache is not None:
            ids = cache["ids"] = torch.cat((cache["ids"], ids), dim=1) if cache else ids
        return at_least_float32(self.logits(ids)[:, -count:])

    def losses(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return each target's loss in nats, as (batch, time)."""
        return token_losses(self.logits(ids), targets)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss of the targets. Scores are made of these sums."""
        logits = at_least_float32(self.logits(ids)).flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss that training lowers. A model may add terms, or take a faster path."""
        return self.forward(ids, targets)

    def roles(self) -> dict[str, Role]:
        """Return each parameter's role. A parameter of no `Linear` and no embedding is a control."""
        declared = {}
        for module in self.modules():
            if isinstance(module, Linear):
                declared[module.weight] = module.role
            elif isinstance(module, nn.Embedding):
                declared[module.weight] = Role.EMBEDDING
        return {name: declared.get(weights, Role.CONTROL) for name, weights in self.named_parameters()}

    def hook_points(self) -> dict[nn.Module, HookPoint]:
        """Return each module that applies a quantized matrix, or that sets `adapts = True`."""
        roles = self.roles()
        names = {
            weights: name for name, weights in self.named_parameters() if roles[name] is not Role.CONTROL
        }
        found = {}
        for name, module in self.named_modules():
            matrix = names.get(module.weight, "") if isinstance(module, Linear | TiedHead) else ""  # type: ignore[call-overload]
            point = HookPoint(name, matrix, getattr(module, "adapts", False))
            if point.matrix or point.adapts:
                found[module] = point
        return found

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Replace each hook point's output y with `hook(point, x, y)`, where x is its input."""
        with ExitStack() as hooks:
            for module, point in self.hook_points().items():
                hooks.enter_context(module.register_forward_hook(partial(_call_hook, hook, point)))
            yield


def _call_hook(hook: Hook, point: HookPoint, module: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
    return hook(point, inputs[0], output)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    rows = at_least_float32(logits).flatten(0, 1)
    losses = functional.cross_entropy(rows, targets.flatten(), ignore_index=UNSCORED, reduction="none")
    return losses.view_as(targets)
