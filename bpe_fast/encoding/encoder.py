"""Text to ids: what applying each merge in order would give, by the quickest way for the model.

Words go through the piece cache. A text that has no split and few other places to cut goes through the
automaton. Either may apply only the early merges, and `late_merges` then applies the rest.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.encoding.automaton import Automaton, build_automaton, bytes_that_repay_building, tokens_that_fit
from bpe_fast.encoding.automaton_walk import run_automaton
from bpe_fast.encoding.fragments import cut_into_fragments, cut_table
from bpe_fast.encoding.late_merges import LateMerges, apply_late_merges, make_late_merges
from bpe_fast.encoding.merge_table import MergeTable, make_table
from bpe_fast.encoding.merger import make_workspace
from bpe_fast.encoding.piece_cache import SLACK, PieceCache, encode_pieces, enlarged, make_cache
from bpe_fast.encoding.piece_store import store_of
from bpe_fast.model import Model, id_dtype
from bpe_fast.split import split_batch
from bpe_fast.threads import Lender

SMALLEST_AUTOMATON_BATCH = 256  # bytes; below this, setting up the lanes costs more than they save
WORD_BYTES = 6  # the piece cache is the quicker way while fragments are on average no longer than this
# Fresh memory is slow, so a thread's cache grows with the bytes that it has read. Only the first threads may
# have a large one, so that many threads need little memory.
CACHE_BYTES_AFTER = {0: 1 << 20, 1 << 21: 1 << 23, 1 << 28: 1 << 24}
CACHE_LIMITS, LAST_CACHE_LIMIT = (1 << 24, 1 << 24, 1 << 22, 1 << 22, 1 << 22, 1 << 22), 1 << 21

Encoded = tuple[np.ndarray, np.ndarray]  # ids, offsets


class Encoder:
    """Any number of threads may share one.

    >>> ids, offsets = Encoder(Model([(97, 97), (256, 98)])).encode(Batch.of([b"aaab", b"aab"]))
    >>> ids.tolist(), offsets.tolist()
    ([256, 97, 98, 257], [0, 3, 4])
    """

    def __init__(self, model: Model, id_count: int = 0) -> None:
        """Ids are uint16, or uint32 if the model's ids or `id_count` need it."""
        self.model = model
        self._id_count = max(id_count, model.id_count)
        self.dtype = id_dtype(self._id_count)
        self._text_ids = np.zeros(self._id_count, bool)
        self._text_ids[model.ids[[symbol for code in model.spelling.codes for symbol in code]]] = True
        self._text_ids[model.ids[model.spelling.size :]] = True
        self._text_ids[list(model.whole_pieces.values())] = True
        limits = itertools.chain(CACHE_LIMITS, itertools.repeat(LAST_CACHE_LIMIT))
        self._workers, self._lock = Lender(lambda: _Worker(next(limits))), threading.Lock()

        self._unsplit = model.split == "none" and not model.whole_pieces
        self._cached = _Stages(model, model.size if self._unsplit else model.cross_words_after, self.dtype)
        self._automaton: Automaton | None = None
        self._walked, self._bytes_until_automaton = self._cached, math.inf
        if self._unsplit and model.ranks is None:
            self._walked = _Stages(model, tokens_that_fit(model), self.dtype)
            if self._walked.early is not model or self.dtype == np.uint16:  # the automaton writes 16 bits
                self._bytes_until_automaton = bytes_that_repay_building(self._walked.early)

    def encode(self, batch: Batch, bos: int | None = None) -> Encoded:
        """Return ids and offsets: text i is `ids[offsets[i]:offsets[i + 1]]`, after `bos` if given."""
        with self._workers.borrow() as worker:
            return self._encode(worker, batch, split_batch(batch, self.model.split, worker.scratch), bos)

    def encode_pieces(self, batch: Batch, pieces: Batch, bos: int | None = None) -> Encoded:
        """Do the same for a batch that the caller has cut into `pieces` with the model's split."""
        with self._workers.borrow() as worker:
            return self._encode(worker, batch, pieces, bos)

    def _encode(self, worker: "_Worker", batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        if bos is not None and (not 0 <= bos < self._id_count or self._text_ids[bos]):
            raise ValueError(f"bos must be an id below {self._id_count} that no text produces, not {bos}")
        self.model.spelling.check(batch)
        bos = -1 if bos is None else bos
        if self._automaton and batch.size >= SMALLEST_AUTOMATON_BATCH:
            stages = self._walked
            ids, offsets = run_automaton(self._automaton, batch, -1 if stages.late else bos, worker.scratch)
        else:
            stages = self._cached
            if self._unsplit:
                pieces = cut_into_fragments(batch, stages.cuts, worker.scratch)
                if self._builds_automaton(pieces):
                    return self._encode(worker, batch, batch, None if bos < 0 else bos)
            ids, offsets = self._look_up(worker, batch, pieces, -1 if stages.late else bos)
        if stages.late:
            late = functools.partial(apply_late_merges, stages.late)
            out = worker.scratch.array("late ids", len(ids) + batch.texts + 1, self.dtype)
            ids, offsets = worker.run(late, (ids, offsets, bos), out, batch.texts)
        return ids.astype(self.dtype), offsets

    def _look_up(self, worker: "_Worker", batch: Batch, pieces: Batch, bos: int) -> Encoded:
        table = self._cached.table
        wanted = max(size for read, size in CACHE_BYTES_AFTER.items() if worker.bytes_read >= read)
        size = min(wanted, worker.cache_limit)
        if worker.cache is None:
            worker.cache = make_cache(
                size, store_of(self.model.whole_pieces, table.ids.dtype), self._cached.cuts
            )
        elif worker.cache.words.nbytes < size:
            worker.cache = enlarged(worker.cache, size)
        worker.bytes_read += batch.size
        room = batch.size * self.model.spelling.longest + batch.texts + SLACK
        out, arguments = worker.scratch.array("ids", room, table.ids.dtype), (pieces, batch.offsets, bos)
        return worker.run(
            functools.partial(encode_pieces, table), (worker.cache, *arguments), out, batch.texts
        )

    def _builds_automaton(self, fragments: Batch) -> bool:
        """Build the automaton once it would have been the quicker way for enough text. Say if it is there."""
        suits_cache = self._walked.early is not self.model and fragments.size <= WORD_BYTES * fragments.texts
        if suits_cache or fragments.size < SMALLEST_AUTOMATON_BATCH:
            return False
        with self._lock:
            self._bytes_until_automaton -= fragments.size
            if self._bytes_until_automaton <= 0:
                self._automaton, self._bytes_until_automaton = build_automaton(self._walked.early), math.inf
        return self._automaton is not None


class _Stages:
    """A model as its early merges and its late ones. Each table is built when it is first needed."""

    def __init__(self, model: Model, early_tokens: int | None, dtype: np.dtype) -> None:
        self._model, self._dtype = model, dtype
        self.early = model if early_tokens in (None, model.size) else model.first_tokens(early_tokens or 0)

    @functools.cached_property
    def table(self) -> MergeTable:
        return make_table(self.early, self._dtype if self.early is self._model else id_dtype(self.early.size))

    @functools.cached_property
    def cuts(self) -> np.ndarray:
        return cut_table(self.early.joinable_bytes)

    @functools.cached_property
    def late(self) -> LateMerges | None:
        return (
            None if self.early is self._model else make_late_merges(self._model, self.early.size, self._dtype)
        )


class _Worker:
    """The memory of one thread."""

    def __init__(self, cache_limit: int) -> None:
        self.scratch, self._work = Scratch(), make_workspace()
        self.cache: PieceCache | None = None
        self.cache_limit, self.bytes_read = cache_limit, 0

    def run(self, merge: Callable[..., int], arguments: tuple, out: np.ndarray, texts: int) -> Encoded:
        """Call a kernel that merges, with a larger workspace whenever it asks for one."""
        work, offsets = self._work, np.empty(texts + 1, np.int64)
        while (size := merge(work, *arguments, out, offsets)) < 0:
            work = make_workspace(-size)
        return out[:size], offsets
