"""GPTQ (Frantar et al., 2022): round a matrix so that its outputs on real inputs change little.

The columns are rounded one at a time, and each one's error is made up for in the columns that are still to
come. The Hessian `H = X^T X` of the matrix's inputs `X` says which columns can stand in for which.
"""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bese.gpt.models.contract import HookPoint, LanguageModel

GPTQ_BLOCK_COLUMNS = 128
GPTQ_DAMPING = 0.01  # Adding this share of the mean diagonal keeps a Hessian invertible.


class ErrorFeedback(NamedTuple):
    """GPTQ needs only this much of a stack of Hessians."""

    # (matrices, columns). The columns with the largest inputs are rounded first.
    order: Tensor
    # (matrices, columns, columns). Row j says how much of column j's error each later column takes.
    shares: Tensor


@torch.no_grad()
def collect_hessians(
    model: LanguageModel, batches: Iterable[Tensor], seconds: float = math.inf
) -> tuple[dict[str, Tensor], int]:
    """Return `X^T X` for each matrix, summed over the batches of ids, and the number of tokens read.

    A looped layer adds the inputs of all its visits.
    After the first batch, another is read only if it is likely to end within `seconds`.
    """
    hessians: dict[str, Tensor] = {}

    def add_inputs(point: HookPoint, inputs: Tensor, outputs: Tensor) -> Tensor:
        if point.matrix:
            rows = inputs.flatten(0, -2).float()
            hessians[point.matrix] = rows.T @ rows + hessians.get(point.matrix, 0)
        return outputs

    started, tokens = time.perf_counter(), 0
    with model.hooked(add_inputs):
        for done, ids in enumerate(batches, 1):
            model.logits(ids)[0, 0, 0].item()  # Reading a value waits for a GPU, so the clock is true.
            tokens += ids.numel()
            if (time.perf_counter() - started) * (done + 1) / done > seconds:
                break
    return hessians, tokens


def error_feedback(hessians: Tensor) -> ErrorFeedback:
    """Factor a stack of Hessians. The result does not depend on the steps, so one serves a whole search."""
    orders, shares = [], []
    for hessian in hessians:
        order = hessian.diagonal().argsort(descending=True, stable=True)
        damped = hessian[order][:, order].double()
        damped.diagonal().add_(GPTQ_DAMPING * damped.diagonal().mean() + 1e-30)
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
        orders.append(order)
        shares.append((factor / factor.diagonal()[:, None]).float())
    return ErrorFeedback(torch.stack(orders), torch.stack(shares))


def round_with_feedback(values: Tensor, top: int, feedback: ErrorFeedback) -> Tensor:
    """Round (matrices, rows, columns), given in steps, to whole numbers from -top to top.

    Matrices of one shape are rounded together, because a GPU's time here goes by the number of calls.
    """
    order, shares = feedback
    columns = values.mT.take_along_dim(order[:, :, None], dim=1).contiguous()
    codes = torch.empty_like(columns)
    for start in range(0, order.size(1), GPTQ_BLOCK_COLUMNS):
        stop = min(start + GPTQ_BLOCK_COLUMNS, order.size(1))
        for j in range(start, stop):
            codes[:, j] = columns[:, j].round().clamp(-top, top)
            columns[:, j] -= codes[:, j]  # From here on, the column holds its rounding error.
            columns[:, j + 1 : stop].addcmul_(shares[:, j, j + 1 : stop, None], columns[:, j, None], value=-1)
        # The columns after the block take all of its errors in one product.
        columns[:, stop:] -= shares[:, start:stop, stop:].mT @ columns[:, start:stop]
    return codes.take_along_dim(order.argsort()[:, :, None], dim=1).mT
