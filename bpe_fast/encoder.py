"""Text to ids: what applying each merge in order would give, by the quickest way for the model."""

import functools
import threading

import numpy as np

from bpe_fast.automaton import Automaton, build_automaton, bytes_that_repay_building
from bpe_fast.automaton_walk import run_automaton
from bpe_fast.batch import Batch, Scratch
from bpe_fast.merger import MAX_SYMBOLS, Rules, make_bench, make_rules
from bpe_fast.model import Model, id_dtype
from bpe_fast.piece_cache import SLACK, encode_pieces, make_cache
from bpe_fast.spelling import LONGEST_CODE
from bpe_fast.split import split_batch
from bpe_fast.threads import Lender

SMALLEST_AUTOMATON_BATCH = 256  # bytes; below this, setting up the lanes costs more than they save


class Encoder:
    """Any number of threads may share one.

    >>> ids, offsets = Encoder(Model([(97, 97), (256, 98)])).encode(Batch.of([b"aaab", b"aab"]))
    >>> ids.tolist(), offsets.tolist()
    ([256, 97, 98, 257], [0, 3, 4])
    """

    def __init__(self, model: Model, id_count: int = 0) -> None:
        """Ids are uint16, or uint32 if the model's ids or `id_count` need it."""
        self.model = model
        self._id_count = max(id_count, int(model.ids.max()) + 1)
        self.dtype = id_dtype(self._id_count)
        self._scratches, self._workers = Lender(Scratch), Lender(lambda: _Worker(model, self._rules))
        self._text_ids = np.zeros(self._id_count, bool)
        self._text_ids[model.ids[[symbol for code in model.spelling.codes for symbol in code]]] = True
        self._text_ids[model.ids[model.spelling.size :]] = True
        self._automaton: Automaton | None = None
        self._building = threading.Lock()
        suits_automaton = model.split == "none" and self.dtype == np.uint16
        self._bytes_until_automaton = bytes_that_repay_building(model) if suits_automaton else float("inf")

    def encode(self, batch: Batch, bos: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns ids and offsets: text i is `ids[offsets[i]:offsets[i + 1]]`, after `bos` if given."""
        if bos is not None and (not 0 <= bos < self._id_count or self._text_ids[bos]):
            raise ValueError(f"bos must be an id below {self._id_count} that no text produces, not {bos}")
        self.model.spelling.check(batch)
        automaton = self._automaton_for(batch.size)
        bos = -1 if bos is None else bos
        with self._scratches.borrow() as scratch:
            if automaton:
                ids, offsets = run_automaton(automaton, batch, bos, scratch)
            else:
                with self._workers.borrow() as worker:
                    ids, offsets = worker.encode(batch, bos, scratch)
            return ids.copy(), offsets

    @functools.cached_property
    def _rules(self) -> Rules:
        return make_rules(self.model, self.dtype)

    def _automaton_for(self, size: int) -> Automaton | None:
        if size < SMALLEST_AUTOMATON_BATCH:
            return None
        with self._building:
            self._bytes_until_automaton -= size
            if self._bytes_until_automaton <= 0:
                self._automaton = build_automaton(self.model)
                self._bytes_until_automaton = float("inf")
        return self._automaton


class _Worker:
    """One thread's piece cache, and its room for the pieces that are not in it."""

    def __init__(self, model: Model, rules: Rules) -> None:
        self._model, self._rules = model, rules
        self._bench = make_bench(rules, 4096)
        self._cache = make_cache(model.joinable_bytes, rules.ids.dtype)

    def encode(self, batch: Batch, bos: int, scratch: Scratch) -> tuple[np.ndarray, np.ndarray]:
        pieces = split_batch(batch, self._model.split, scratch)
        room = batch.size * self._model.spelling.longest + batch.texts + SLACK
        out, offsets = scratch.array("ids", room, self._rules.ids.dtype), np.empty_like(batch.offsets)
        while True:
            size = encode_pieces(
                self._rules, self._bench, self._cache, pieces, batch.offsets, bos, out, offsets
            )
            if size >= 0:
                return out[:size], offsets
            symbols = -size * LONGEST_CODE
            if symbols > MAX_SYMBOLS:
                limit = MAX_SYMBOLS // LONGEST_CODE
                raise ValueError(f"{-size:,} bytes in a row have nowhere to be cut; the limit is {limit:,}")
            self._bench = make_bench(self._rules, min(2 * symbols, MAX_SYMBOLS))
