"""Bits per byte is the loss of every token but the first, over the bytes that those tokens stand for.

The tokens are cut into spans: one for the whole stream, or one for each document. A span is cut into windows,
which may overlap as context but never as targets. So every target is scored exactly once, in every mode.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.run import Score
from bese.gpt.models.contract import UNSCORED, LanguageModel
from bese.gpt.runtime import Runtime
from bese.gpt.scoring.ttt import Adapters
from bese.gpt.settings.config import Config

Report = Callable[[float], None]


def ignore_progress(share: float) -> None:
    pass


class ScoredWindow(NamedTuple):
    """The model reads the positions from `start` up to `stop`, and those from `first` on are scored."""

    start: int
    first: int
    stop: int


def sliding_windows(targets: int, length: int, stride: int) -> Iterator[ScoredWindow]:
    """Yield a window every `stride` tokens. Each scores the targets that no earlier one reached."""
    stride = stride or length
    for start in range(0, max(1, targets - length + stride), stride):
        yield ScoredWindow(start, start + length - stride if start else 0, start + length)


def ttt_windows(targets: int, config: Config) -> Iterator[ScoredWindow]:
    """Each window ends with a chunk. Where the document ends has no effect on any context."""
    chunk = min(config.ttt_chunk, config.train_seq_len)
    for first in range(0, targets, chunk):
        yield ScoredWindow(max(0, first + chunk - config.train_seq_len), first, first + chunk)


def score_from_nats(nats: float, tokens: int, text_bytes: int) -> Score:
    return Score(nats / tokens, nats / math.log(2) / text_bytes, tokens, text_bytes)


class Evaluator:
    """This scores one array of tokens. The ranks share the work."""

    def __init__(self, tokens: np.ndarray, text_bytes: int, config: Config, runtime: Runtime) -> None:
        self.tokens, self.config, self.runtime = tokens, config, runtime
        self.targets, self.text_bytes = len(tokens) - 1, text_bytes
        if self.text_bytes == 0:
            raise InputError("the validation tokens stand for no bytes. Give documents that hold text.")
        if config.eval_mode != "stream" and config.bos_id < 0:
            raise InputError("these shards have no BOS to mark their documents. Score them in stream mode.")

    def scorer(self, model: LanguageModel, report: Report = ignore_progress) -> Callable[[], Score]:
        """Compile what the config's mode needs, and return a function that takes the score.

        Test-time training is slow, so it tells `report` what share of this rank's chunks it has scored.
        """
        config = self.config
        if config.eval_mode != "ttt":
            summed_loss = self.runtime.compiled(model)
            return partial(
                self.score, summed_loss, config.eval_stride, documents=config.eval_mode == "documents"
            )
        adapters = Adapters(model, config, self.runtime.compiles)
        if self.runtime.compiles:  # The compiler builds its graph on a made-up document.
            made_up = np.zeros(2 * min(config.ttt_chunk, config.train_seq_len) + 1, np.int64)
            list(self._adapt_to([made_up] * config.ttt_batch_documents, adapters))
        return partial(self.score_ttt, adapters, report)

    @torch.no_grad()
    def score(
        self, summed_loss: Callable[[Tensor, Tensor], Tensor], stride: int = 0, *, documents: bool = False
    ) -> Score:
        """Score with fixed weights. With `documents`, no window reaches back past its document's BOS."""
        config, runtime, length = self.config, self.runtime, self.config.train_seq_len
        spans = self._documents() if documents else [self.tokens]
        windows = (
            (span, window) for span in spans for window in sliding_windows(len(span) - 1, length, stride)
        )
        mine = islice(windows, runtime.rank, None, runtime.ranks)
        pass_tokens = min(config.val_batch_size // runtime.ranks, config.micro_batch_tokens)
        rows, totals = max(1, pass_tokens // length), self._new_totals()
        batch = list(islice(mine, rows))
        rows = len(batch)  # Every pass is padded to the first one's shape, so the model is compiled once.
        while batch:
            ids, targets = self._inputs_and_targets(batch, rows, length)
            totals[0] += summed_loss(ids, targets)
            totals[1] += (targets != UNSCORED).sum()
            batch = list(islice(mine, rows))
        return self._score_of(totals)

    def score_ttt(self, adapters: Adapters, report: Report = ignore_progress) -> Score:
        """Score each document while its own adapters learn from it."""
        runtime, size, totals = self.runtime, self.config.ttt_batch_documents, self._new_totals()
        # Documents of like length share a batch, and dealing them out in turn gives the ranks equal work.
        mine = sorted(self._documents(), key=len, reverse=True)[runtime.rank :: runtime.ranks]
        done, chunks = 0, sum(1 for span in mine for _ in ttt_windows(len(span) - 1, self.config))
        for at in range(0, len(mine), size):
            for losses, targets in self._adapt_to(mine[at : at + size], adapters):
                totals[0] += losses.sum(dtype=torch.float64)
                totals[1] += (targets != UNSCORED).sum()
                done += len(targets)
                report(done / chunks)
        return self._score_of(totals)

    def _adapt_to(self, batch: list[np.ndarray], adapters: Adapters) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the losses and the targets of each chunk. The longest documents must come first."""
        with adapters.attached(len(batch)):
            for window in ttt_windows(len(batch[0]) - 1, self.config):
                unfinished = [(span, window) for span in batch if len(span) - 1 > window.first]
                ids, targets = self._inputs_and_targets(
                    unfinished, len(unfinished), window.stop - window.start
                )
                targets = targets[:, window.first - window.start :]
                yield adapters.score_then_learn(ids, targets), targets

    def _documents(self) -> list[np.ndarray]:
        """Return the documents. Each runs from its BOS to the next BOS, which is its last target."""
        starts = 1 + np.flatnonzero(self.tokens[1:-1] == self.config.bos_id)
        return [self.tokens[start : stop + 1] for start, stop in pairwise([0, *starts, self.targets])]

    def _inputs_and_targets(
        self, windows: Sequence[tuple[np.ndarray, ScoredWindow]], rows: int, length: int
    ) -> Tensor:
        """Return (2, rows, length). A window that passes its span's end is padded, not dropped."""
        batch = np.zeros((2, rows, length), np.int64)
        batch[1] = UNSCORED
        for row, (span, (start, first, stop)) in enumerate(windows):
            stop = min(stop, len(span) - 1)
            batch[0, row, : stop - start] = span[start:stop]
            batch[1, row, first - start : stop - start] = span[first + 1 : stop + 1]
        return self.runtime.pinned(torch.from_numpy(batch)).to(self.runtime.device, non_blocking=True)

    def _new_totals(self) -> Tensor:
        """Return room for the nats and for the number of targets that were scored."""
        return torch.zeros(2, dtype=torch.float64, device=self.runtime.device)

    def _score_of(self, totals: Tensor) -> Score:
        self.runtime.sum_over_ranks(totals)
        nats, scored = totals.tolist()
        if scored != self.targets:
            raise RuntimeError(f"scored {scored:.0f} of {self.targets} targets")
        return score_from_nats(nats, self.targets, self.text_bytes)
