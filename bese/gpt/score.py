"""Bits per byte is the loss of every token but the first, over the bytes that those tokens stand for.

The tokens are cut into spans: one for the whole stream, or one for each document. A span is cut into windows,
which may overlap as context but never as targets. So every target is scored exactly once, in every mode.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.run import Score
from bese.gpt.config import Config
from bese.gpt.model import UNSCORED, HookPoint, LanguageModel, token_losses
from bese.gpt.runtime import Runtime

TTT_EPS = 1e-10
Report = Callable[[float], None]
SummedLoss = Callable[[Tensor, Tensor], Tensor]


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
    chunk = min(config.ttt_chunk, config.context)
    for first in range(0, targets, chunk):
        yield ScoredWindow(max(0, first + chunk - config.context), first, first + chunk)


def inputs_and_targets(windows: Sequence[tuple[np.ndarray, ScoredWindow]], rows: int, length: int) -> Tensor:
    """Return (2, rows, length). A window that passes its span's end is padded, not dropped."""
    batch = np.zeros((2, rows, length), np.int64)
    batch[1] = UNSCORED
    for row, (span, (start, first, stop)) in enumerate(windows):
        stop = min(stop, len(span) - 1)
        batch[0, row, : stop - start] = span[start:stop]
        batch[1, row, first - start : stop - start] = span[first + 1 : stop + 1]
    return torch.from_numpy(batch)


def score_from_nats(nats: float, tokens: int, text_bytes: int) -> Score:
    return Score(nats / tokens, nats / math.log(2) / text_bytes, tokens, text_bytes)


class Adapters:
    """Score-first test-time training. Each LoRA adapter adds `TTT_SCALE * B A x` to one module's output.

    A document is cut into chunks. A chunk's losses go into the score first, and only then do the adapters
    take a step on them. Every document starts from the same adapters, so its score depends on no other
    document, and therefore on neither the batch size nor the number of ranks.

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
            documents = config.eval_mode == "documents"
            summed_loss = self.runtime.compiled(model)
            if self.runtime.compiles:
                self._first_pass(summed_loss, config.eval_stride, documents)
            return partial(self.score, summed_loss, config.eval_stride, documents=documents)
        adapters = Adapters(model, config, self.runtime.compiles)
        if self.runtime.compiles:
            self._first_chunks(adapters)
        return partial(self.score_ttt, adapters, report)

    def rehearse(self, model: LanguageModel) -> None:
        """Make one pass of the largest shape that each of the run's scores needs."""
        config, summed_loss = self.config, self.runtime.compiled(model)
        self._first_pass(summed_loss, 0, documents=False)
        if config.eval_mode == "ttt":
            self._first_chunks(Adapters(model, config, self.runtime.compiles))
        elif config.eval_mode == "documents" or config.eval_stride:
            self._first_pass(summed_loss, config.eval_stride, config.eval_mode == "documents")

    @torch.no_grad()
    def score(self, summed_loss: SummedLoss, stride: int = 0, *, documents: bool = False) -> Score:
        """Score with fixed weights. With `documents`, no window reaches back past its document's BOS."""
        totals = self._new_totals()
        for ids, targets in self._passes(stride, documents):
            totals[0] += summed_loss(ids, targets)
            totals[1] += (targets != UNSCORED).sum()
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
        score = self._score_of(totals)  # It is the same on every rank, so they all stop or none does.
        if not math.isfinite(score.val_loss):
            raise InputError(f"test-time training diverged with TTT_LR={self.config.ttt_lr}. Lower TTT_LR.")
        return score

    def _passes(self, stride: int, documents: bool) -> Iterator[Tensor]:
        """Yield this rank's windows. All passes are padded to one shape, so one graph serves them."""
        config, runtime, length = self.config, self.runtime, self.config.context
        spans = self._documents() if documents else [self.tokens]
        windows = (
            (span, window) for span in spans for window in sliding_windows(len(span) - 1, length, stride)
        )
        mine = islice(windows, runtime.rank, None, runtime.ranks)
        pass_tokens = min(config.val_batch_size // runtime.ranks, config.micro_batch_tokens)
        batch = list(islice(mine, max(1, pass_tokens // length)))
        rows = len(batch)
        while batch:
            yield self._inputs_and_targets(batch, rows, length)
            batch = list(islice(mine, rows))

    @torch.no_grad()
    def _first_pass(self, summed_loss: SummedLoss, stride: int, documents: bool) -> None:
        for ids, targets in islice(self._passes(stride, documents), 1):
            summed_loss(ids, targets)

    def _first_chunks(self, adapters: Adapters) -> None:
        """Adapt to made-up documents: a first chunk, which is never compiled, and one with full context."""
        config, chunk = self.config, min(self.config.ttt_chunk, self.config.context)
        rows = min(config.ttt_batch_documents, -(-len(self._documents()) // self.runtime.ranks))
        ids = torch.zeros(rows, config.context, dtype=torch.int64, device=self.runtime.device)
        with adapters.attached(rows):
            for length in chunk, config.context:
                adapters.score_then_learn(ids[:, :length], ids[:, :chunk])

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
        batch = inputs_and_targets(windows, rows, length)
        return self.runtime.pinned(batch).to(self.runtime.device, non_blocking=True)

    def _new_totals(self) -> Tensor:
        """Return room for the nats and for the number of targets that were scored."""
        return torch.zeros(2, dtype=torch.float64, device=self.runtime.device)

    def _score_of(self, totals: Tensor) -> Score:
        self.runtime.sum_over_ranks(totals)
        nats, scored = totals.tolist()
        if scored != self.targets:
            raise RuntimeError(f"scored {scored:.0f} of {self.targets} targets")
        return score_from_nats(nats, self.targets, self.text_bytes)
