"""Score-first test-time training: each document gets LoRA adapters, which learn from what is already scored.

A document is cut into chunks. A chunk's losses go into the score first, and only then do the adapters take a
step on them. Every document starts from the same adapters, so its score depends on no other document, and
therefore on neither the batch size nor the number of ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.gpt.models.contract import HookPoint, LanguageModel, token_losses
from bese.gpt.settings.config import Config

TTT_EPS = 1e-10


class Adapters:
    """The adapters of a batch of documents. Each adds `TTT_SCALE * B A x` to one module's output.

    A looped layer has other adapters on each visit. A document's matrices lie end to end in its row of
    `values`, so that one operation updates them all.
    """

    def __init__(self, model: LanguageModel, config: Config, compiles: bool = False) -> None:
        self.model, self.config = model, config
        weights = next(model.parameters())
        random = np.random.RandomState(0)  # NumPy promises that this generator's numbers will never change.
        parts = []

        def add_matrices(point: HookPoint, x: Tensor, y: Tensor) -> Tensor:
            if point.adapts:
                if x.ndim < 3 or len(x) != 3:
                    raise InputError(f"ttt needs (batch, time, width) at {point.name}. Set its adapts=False.")
                parts.append(random.uniform(-1, 1, config.ttt_rank * x.size(-1)) / np.sqrt(x.size(-1)))
                parts.append(np.zeros(config.ttt_rank * y.size(-1)))  # B starts at zero.
            return y

        with torch.no_grad(), model.hooked(add_matrices):
            model.predict(torch.zeros(3, 1, dtype=torch.int64, device=weights.device))
        if not parts:
            raise InputError("the model has nothing that adapts, so ttt cannot score it. Use another mode.")
        self.sizes = [len(part) for part in parts]
        self.initial = torch.from_numpy(np.concatenate(parts)).to(weights)
        self.unused: list[Tensor] = []
        self.compiled: Any = torch.compile(self._losses, fullgraph=True) if compiles else None

    @contextmanager
    def attached(self, documents: int) -> Iterator[None]:
        """Start new adapters for this many documents, and hook them into the model."""
        self.values = self.initial.repeat(documents, 1)
        self.squares, self.steps = torch.zeros_like(self.values), 0
        with self.model.hooked(self._add_adapter):
            yield

    def predict(self, ids: Tensor, last: int, cache: dict[str, Any] | None = None) -> Tensor:
        """Do as the model's `predict` does, with the adapters."""
        return self._predict(self.values, ids, last, cache)

    @torch.enable_grad()
    def score_then_learn(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the losses of `targets`, which follow the last ids. Then take one AdamW step on them.

        There may be fewer rows than before: the documents at the end of the batch have then ended.
        """
        config, rows = self.config, len(ids)
        values, squares = self.values[:rows].detach().requires_grad_(), self.squares[:rows]
        # A first chunk has no context, and its shape would need a graph of its own.
        find_losses = self._compiled_losses if self.compiled and self.steps else self._losses
        losses = find_losses(values, ids, targets)
        (gradient,) = torch.autograd.grad(losses.mean(1).sum(), values)
        self.steps += 1
        squares.mul_(config.ttt_beta2).addcmul_(gradient, gradient, value=1 - config.ttt_beta2)
        denominator = (squares / (1 - config.ttt_beta2**self.steps)).sqrt_().add_(TTT_EPS)
        decay = 1 - config.ttt_lr * config.ttt_weight_decay
        # This AdamW has no momentum.
        values.detach().mul_(decay).addcdiv_(gradient, denominator, value=-config.ttt_lr)
        return losses.detach()

    def _compiled_losses(self, *inputs: Tensor) -> Tensor:
        """Use one graph for all lengths and batches. It needs two rows, so a lone row is doubled."""
        rows = len(inputs[0])
        values, ids, targets = (part.repeat(2 if rows == 1 else 1, 1) for part in inputs)
        for tensor, dimensions in (values, [0]), (ids, [0, 1]), (targets, [0]):
            torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
        return self.compiled(values, ids, targets)[:rows]

    def _losses(self, values: Tensor, ids: Tensor, targets: Tensor) -> Tensor:
        return token_losses(self._predict(values, ids, targets.size(1), None), targets)

    def _predict(self, values: Tensor, ids: Tensor, last: int, cache: dict[str, Any] | None) -> Tensor:
        self.unused = list(values.to(self.model.compute_dtype).split(self.sizes, dim=1))
        return self.model.predict(ids, last, cache)

    def _add_adapter(self, point: HookPoint, x: Tensor, y: Tensor) -> Tensor:
        if not point.adapts:
            return y
        a, b = (self.unused.pop(0).unflatten(1, (self.config.ttt_rank, -1)) for _ in range(2))
        low_rank = x.reshape(len(a), -1, x.size(-1)).to(a.dtype) @ a.mT
        return y + (self.config.ttt_scale * low_rank @ b).view_as(y).to(y.dtype)
