"""The encoder gives the ids that applying each merge in order would, by the quickest method for the model.

Pieces go through the piece cache. A text that has no split, and few other places to cut, goes through the
automaton. Either method may apply only the early merges, and late_merges.py then applies the rest.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.chain import CannotChain, Chain
from bpe_fast.encoding.automaton import Automaton, build_automaton, bytes_that_repay_building, tokens_that_fit
from bpe_fast.encoding.automaton_walk import run_automaton
from bpe_fast.encoding.fragments import chain_fragments, cut_into_fragments, cut_table
from bpe_fast.encoding.late_merges import LateMerges, apply_late_merges, make_late_merges
from bpe_fast.encoding.merge_table import MergeTable, make_table
from bpe_fast.encoding.merge_workspace import MergeWorkspace, make_workspace
from bpe_fast.encoding.piece_cache import PieceCache, enlarge_cache, make_cache
from bpe_fast.encoding.piece_encoding import SPARE_IDS, encode_pieces
from bpe_fast.encoding.piece_store import make_store
from bpe_fast.model import Model, id_dtype
from bpe_fast.split import chain_split, split_batch
from bpe_fast.threads import ObjectPool, lazy

SMALLEST_AUTOMATON_BATCH = 256  # for fewer bytes, setting up the lanes costs more than they save
SHORT_FRAGMENT_BYTES = 6  # the piece cache is the quicker method while fragments average no more than this

MB = 1 << 20
# Fresh memory is slow, so a thread's cache grows. This is its size once the thread has got so many bytes.
CACHE_BYTES_AFTER = {0: MB, MB // 2: 8 * MB, 256 * MB: 16 * MB}
# Only the first threads may have a large cache, so that many threads need little memory.
FIRST_CACHE_LIMITS = (16 * MB, 16 * MB, 4 * MB, 4 * MB, 4 * MB, 4 * MB)
LATER_CACHE_LIMIT = 2 * MB
CHAIN_CACHE_BYTES = 8 * MB

NO_BOS = -1  # kernels take this for None

Encoded = tuple[np.ndarray, np.ndarray]  # ids, offsets


class Encoder:
    """An encoder turns texts into a model's ids. Any number of threads may share one.

    >>> ids, offsets = Encoder(Model([(97, 97), (256, 98)])).encode(Batch.of([b"aaab", b"aab"]))
    >>> ids.tolist(), offsets.tolist()
    ([256, 97, 98, 257], [0, 3, 4])
    """

    def __init__(self, model: Model, id_count: int = 0) -> None:
        """Ids are uint16, or uint32 if the model's ids or `id_count` need it."""
        self.model = model
        self._id_count = max(id_count, model.id_count)
        self.dtype = id_dtype(self._id_count)
        self._comes_from_text = np.zeros(self._id_count, bool)
        self._comes_from_text[model.ids[[symbol for code in model.spelling.codes for symbol in code]]] = True
        self._comes_from_text[model.ids[model.spelling.size :]] = True
        self._comes_from_text[list(model.whole_pieces.values())] = True
        limits = itertools.chain(FIRST_CACHE_LIMITS, itertools.repeat(LATER_CACHE_LIMIT))
        self._memories = ObjectPool(lambda: _ThreadMemory(next(limits)))

        self._unsplit = model.split == "none" and not model.whole_pieces
        self._cache_plan = _Plan(model, None if self._unsplit else model.cross_words_after, self.dtype)
        self._automaton_plan = self._cache_plan
        self._automaton: Automaton | None = None
        self._bytes_until_automaton = math.inf
        if self._unsplit and model.ranks is None:
            plan = self._automaton_plan = _Plan(model, tokens_that_fit(model), self.dtype)
            if plan.has_late_merges or self.dtype == np.uint16:  # the automaton writes only 16-bit ids
                self._bytes_until_automaton = bytes_that_repay_building(plan.early_model)

    def encode(self, batch: Batch, bos: int | None = None) -> Encoded:
        """Return ids and offsets: text i is `ids[offsets[i]:offsets[i + 1]]`, after `bos` if given."""
        with self._memories.borrow() as memory:
            return self._encode(memory, batch, split_batch(batch, self.model.split, memory.scratch), bos)

    def encode_pieces(self, batch: Batch, pieces: Batch, bos: int | None = None) -> Encoded:
        """Do what `encode` does, for a batch that the caller has cut into `pieces` with the model's split."""
        with self._memories.borrow() as memory:
            return self._encode(memory, batch, pieces, bos)

    def chain(self, chain: Chain, batch: Batch) -> Encoded:
        """Append what `encode` does for a batch of one text, with no BOS. Return the arrays that it fills."""
        if len(self.model.spelling.codes) < 256:
            raise CannotChain
        plan, work = self._cache_plan, make_workspace()
        pieces = (
            chain_fragments(chain, batch, plan.cuts)
            if self._unsplit
            else chain_split(chain, batch, self.model.split)
        )
        cache = make_cache(
            CHAIN_CACHE_BYTES, make_store(self.model.whole_pieces, plan.table.ids.dtype), plan.cuts
        )
        room = len(batch.data) * self.model.spelling.longest + SPARE_IDS
        early = np.empty(room, plan.table.ids.dtype), np.zeros(2, np.int64)
        chain.add(encode_pieces, plan.table, work, cache, pieces, batch.offsets, NO_BOS, *early, low=0)
        if not plan.has_late_merges:
            return early
        late = np.empty(room, self.dtype), np.zeros(2, np.int64)
        chain.add(apply_late_merges, plan.late_merges, work, *early, NO_BOS, *late, low=0)
        return late

    def _encode(self, memory: "_ThreadMemory", batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        if bos is not None and (not 0 <= bos < self._id_count or self._comes_from_text[bos]):
            raise ValueError(f"bos must be an id below {self._id_count} that no text produces, not {bos}")
        self.model.spelling.check(batch)
        bos = NO_BOS if bos is None else bos

        is_long_enough = batch.size >= SMALLEST_AUTOMATON_BATCH
        automaton = self._automaton if is_long_enough else None
        if automaton is None and self._unsplit:
            pieces = cut_into_fragments(batch, self._cache_plan.cuts, memory.scratch)
            automaton = self._automaton_if_it_pays(pieces) if is_long_enough else None

        plan = self._cache_plan if automaton is None else self._automaton_plan
        early_bos = NO_BOS if plan.has_late_merges else bos
        if automaton is None:
            ids, offsets = self._run_cache(memory, batch, pieces, early_bos)
        else:
            ids, offsets = run_automaton(automaton, batch, early_bos, memory.scratch)
        if plan.has_late_merges:
            ids, offsets = self._run_late_merges(memory, plan.late_merges, ids, offsets, bos)
        return ids.astype(self.dtype), offsets  # this copies the ids out of the scratch memory

    def _automaton_if_it_pays(self, fragments: Batch) -> Automaton | None:
        """Build and return the automaton, once it would have been the quicker method for enough text."""
        are_short = fragments.size <= SHORT_FRAGMENT_BYTES * fragments.texts
        if are_short and self._automaton_plan.has_late_merges:
            return None
        self._bytes_until_automaton -= fragments.size  # a race between threads only delays the building
        if self._bytes_until_automaton <= 0:
            self._automaton = self._automaton_plan.automaton
        return self._automaton

    def _run_cache(self, memory: "_ThreadMemory", batch: Batch, pieces: Batch, bos: int) -> Encoded:
        table = self._cache_plan.table
        memory.bytes_read += batch.size
        wanted = max(size for read, size in CACHE_BYTES_AFTER.items() if memory.bytes_read >= read)
        cache_size = min(wanted, memory.cache_limit)
        if memory.cache is None:
            whole_pieces = make_store(self.model.whole_pieces, table.ids.dtype)
            memory.cache = make_cache(cache_size, whole_pieces, self._cache_plan.cuts)
        elif memory.cache.entries.nbytes < cache_size:
            memory.cache = enlarge_cache(memory.cache, cache_size)

        room = batch.size * self.model.spelling.longest + batch.texts + SPARE_IDS
        out = memory.scratch.array("ids", room, table.ids.dtype)
        out_offsets = np.empty(batch.texts + 1, np.int64)
        cache = memory.cache
        written = memory.run_with_workspace(
            lambda work: encode_pieces(table, work, cache, pieces, batch.offsets, bos, out, out_offsets)
        )
        return out[:written], out_offsets

    def _run_late_merges(
        self, memory: "_ThreadMemory", late: LateMerges, tokens: np.ndarray, offsets: np.ndarray, bos: int
    ) -> Encoded:
        out = memory.scratch.array("late ids", len(tokens) + len(offsets), self.dtype)
        out_offsets = np.empty(len(offsets), np.int64)
        written = memory.run_with_workspace(
            lambda work: apply_late_merges(late, work, tokens, offsets, bos, out, out_offsets)
        )
        return out[:written], out_offsets


class _Plan:
    """A plan divides a model into its first `early_tokens` tokens and the late ones. None makes all early.

    Each table is built when it is first needed.
    """

    def __init__(self, model: Model, early_tokens: int | None, dtype: np.dtype) -> None:
        self._model, self._dtype = model, dtype
        early_size = model.size if early_tokens is None else early_tokens
        self.has_late_merges = early_size < model.size
        self.early_model = model.first_tokens(early_size) if self.has_late_merges else model

    @lazy
    def table(self) -> MergeTable:
        dtype = id_dtype(self.early_model.size) if self.has_late_merges else self._dtype
        return make_table(self.early_model, dtype)

    @lazy
    def cuts(self) -> np.ndarray:
        return cut_table(self.early_model.joinable_bytes)

    @lazy
    def automaton(self) -> Automaton | None:
        return build_automaton(self.early_model)

    @lazy
    def late_merges(self) -> LateMerges:
        return make_late_merges(self._model, self.early_model.size, self._dtype)


class _ThreadMemory:
    """One thread encodes with this scratch, workspace and piece cache, so that it needs no lock."""

    def __init__(self, cache_limit: int) -> None:
        self.scratch = Scratch()
        self.cache: PieceCache | None = None
        self.cache_limit = cache_limit
        self.bytes_read = 0
        self._work = make_workspace()

    def run_with_workspace(self, merge: Callable[[MergeWorkspace], int]) -> int:
        """Return `merge(workspace)`. A result of -n asks for another try, with room for n symbols."""
        result = merge(self._work)
        while result < 0:
            result = merge(make_workspace(-result))
        return result
