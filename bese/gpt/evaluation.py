"""Bits per byte: the loss of every token but the first, over the bytes that those tokens stand for."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.run import Score
from bese.gpt.config import Config
from bese.gpt.contract import UNSCORED
from bese.gpt.runtime import Runtime


def score_from_nats(nats: float, tokens: int, text_bytes: int) -> Score:
    return Score(nats / tokens, nats / math.log(2) / text_bytes, tokens, text_bytes)


class Evaluator:
    """Scores one stream of tokens, shared among the ranks.

    Windows of TRAIN_SEQ_LEN start every `stride` tokens. The first scores all its targets and each later
    one only its last `stride`, so every target is scored exactly once. The last is padded, not dropped.
    """

    def __init__(self, tokens: np.ndarray, text_bytes: int, config: Config, runtime: Runtime) -> None:
        self.tokens, self.runtime, self.length = tokens, runtime, config.train_seq_len
        self.targets, self.text_bytes = len(tokens) - 1, text_bytes
        if self.text_bytes == 0:
            raise InputError("the validation tokens stand for no bytes. Give documents that hold text.")
        pass_tokens = min(config.val_batch_size // runtime.ranks, config.micro_batch_tokens)
        self.rows = max(1, pass_tokens // self.length)

    @torch.no_grad()
    def score(self, summed_loss: Callable[[Tensor, Tensor], Tensor], stride: int = 0) -> Score:
        stride = stride or self.length
        starts = range(0, max(1, self.targets - self.length + stride), stride)
        mine = starts[self.runtime.rank :: self.runtime.ranks]
        rows = min(self.rows, len(starts))
        totals = torch.zeros(2, dtype=torch.float64, device=self.runtime.device)
        for first in range(0, len(mine), rows):
            ids, targets = self._windows(mine[first : first + rows], rows, stride)
            totals[0] += summed_loss(ids, targets)
            totals[1] += (targets != UNSCORED).sum()
        self.runtime.sum_over_ranks(totals)
        nats, scored = totals.tolist()
        if scored != self.targets:
            raise RuntimeError(f"scored {scored:.0f} of {self.targets} targets")
        return score_from_nats(nats, self.targets, self.text_bytes)

    def _windows(self, starts: range, rows: int, stride: int) -> Tensor:
        batch = np.zeros((2, rows, self.length), np.int64)
        batch[1] = UNSCORED
        for row, start in enumerate(starts):
            window = self.tokens[start : start + self.length + 1]
            context, end = self.length - stride if start else 0, len(window) - 1
            batch[0, row, :end] = window[:-1]
            batch[1, row, context:end] = window[context + 1 :]
        return self.runtime.pinned(torch.from_numpy(batch)).to(self.runtime.device, non_blocking=True)
