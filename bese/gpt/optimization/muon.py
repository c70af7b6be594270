"""Muon (Keller Jordan and others, 2024): momentum whose update is made nearly orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from bese.gpt.runtime import Runtime

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Muon's published coefficients


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Push every singular value of each matrix in a stack (count, rows, columns) towards one.

    Each step applies a*s + b*s**3 + c*s**5 to the singular values s, and leaves the singular vectors alone.
    """
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # The Gram matrix of the short side is the cheap one.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Matrices of one shape are updated as one stack, and each rank orthogonalizes its share of the stack.

    Every rank keeps all the momentum. That is cheap, and lets a checkpoint resume on any number of ranks.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float,
        steps: int,
        runtime: Runtime,
        weight_decay: float = 0.0,
        row_norm: bool = False,
    ) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": same_shape} for same_shape in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum})
        self.steps, self.runtime, self.weight_decay, self.row_norm = steps, runtime, weight_decay, row_norm

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices, momentum = group["params"], group["momentum"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].mul_(momentum).add_(gradients)
            updates = self._orthogonalize_shared(gradients.add_(velocity, alpha=momentum))  # Nesterov
            rows, columns = matrices[0].shape
            rate = group["lr"] * max(1, rows / columns) ** 0.5
            if self.weight_decay:
                torch._foreach_mul_(matrices, 1 - self.weight_decay * group["lr"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-rate)

    def _orthogonalize_shared(self, stack: Tensor) -> Tensor:
        rank, ranks = self.runtime.rank, self.runtime.ranks
        share = -(-len(stack) // ranks)
        mine = stack[rank * share : (rank + 1) * share]
        if self.row_norm:  # Rows of equal length give Newton-Schulz a better conditioned start.
            mine = functional.normalize(mine, dim=2, eps=1e-7)
        result = orthogonalize(mine.to(self.runtime.dtype), self.steps)
        if ranks > 1:
            padded = result.new_zeros(share, *stack.shape[1:])
            padded[: len(result)] = result
            result = result.new_empty(ranks * share, *stack.shape[1:])
            distributed.all_gather(list(result.split(share)), padded)
        # With the weights' own type and layout, one kernel updates all the matrices.
        return result[: len(stack)].contiguous().float()
