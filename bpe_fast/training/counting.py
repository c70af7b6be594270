"""This module counts the distinct pieces of a corpus. With a split, they are all that training needs."""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import PADDING, Batch, Scratch, aligned_zeros
from bpe_fast.intrinsics import copy_bytes, get, prefetch, put, shift_right
from bpe_fast.jit import kernel
from bpe_fast.piece_keys import any_key, mix, same_bytes, short_key
from bpe_fast.split import split_batch
from bpe_fast.threads import ObjectPool, map_on_threads

# An entry holds a piece's key, its count, and its index among the distinct pieces. HIGH is 0 in an empty one.
LOW, HIGH, COUNT, INDEX = range(4)
ENTRY_SIZE = 4
LOOK_AHEAD = 16  # the loop fetches the entry of the piece this far ahead
LARGEST_SECTION = 1 << 22  # so many bytes are split at a time, which bounds the memory for the offsets
NO_WEIGHTS = np.empty(0, np.int64)


class PieceCounter:
    """A counter splits texts and counts their pieces. Threads may `add` at once: each has its own table."""

    def __init__(self, split: str) -> None:
        self._split = split
        self._tables = ObjectPool(_PieceTable)

    def add(self, batch: Batch) -> None:
        with self._tables.borrow() as table:
            for section in batch.sections(LARGEST_SECTION):
                table.add(split_batch(section, self._split, table.scratch), NO_WEIGHTS)

    def totals(self, threads: int | None = None) -> tuple[Batch, np.ndarray]:
        """Return the distinct pieces, in no particular order, and how often each occurs."""
        tables = self._tables.idle
        while len(tables) > 1:
            pairs_of_tables = [tables[first : first + 2] for first in range(0, len(tables), 2)]
            tables[:] = list(map_on_threads(_combine_tables, pairs_of_tables, threads))
        return (tables[0] if tables else _PieceTable()).totals()


def _combine_tables(tables: list["_PieceTable"]) -> "_PieceTable":
    for other in tables[1:]:
        tables[0].add(*other.totals())
    return tables[0]


class _TableArrays(NamedTuple):
    entries: np.ndarray  # int64 [slots * ENTRY_SIZE], open addressing, at most half full
    shift: int  # turns a hash into a slot
    data: np.ndarray  # with `offsets`, the distinct pieces as a batch
    offsets: np.ndarray


class _PieceTable:
    """One thread counts in this hash table. The kernel stops when it is full, and Python enlarges it."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self._distinct = 0
        self._arrays = _empty_arrays(bits=12, data=np.empty(1 << 16, np.uint8))

    def add(self, pieces: Batch, weights: np.ndarray) -> None:
        done = 0
        while True:
            done, self._distinct = _count(self._arrays, self._distinct, pieces, weights, done)
            if done == pieces.texts:
                return
            self._grow(int(pieces.offsets[done + 1] - pieces.offsets[done]))

    def totals(self) -> tuple[Batch, np.ndarray]:
        counts = np.empty(self._distinct, np.int64)
        _collect_counts(self._arrays.entries, counts)
        return Batch(self._arrays.data, self._arrays.offsets[: self._distinct + 1]), counts

    def _grow(self, next_length: int) -> None:
        old = self._arrays
        used = int(old.offsets[self._distinct])
        if used + next_length + PADDING > len(old.data):
            data = np.empty(2 * (used + next_length + PADDING), np.uint8)
            data[:used] = old.data[:used]
            self._arrays = old._replace(data=data)
        else:
            bits = 64 - old.shift
            self._arrays = _empty_arrays(bits + (2 if bits < 20 else 1), old.data)
            self._arrays.offsets[: len(old.offsets)] = old.offsets
            _rehash(old.entries, self._arrays)


def _empty_arrays(bits: int, data: np.ndarray) -> _TableArrays:
    return _TableArrays(
        aligned_zeros(ENTRY_SIZE << bits), 64 - bits, data, np.zeros(2 ** (bits - 1) + 1, np.int64)
    )


@kernel
def _count(
    table: _TableArrays, distinct: int, pieces: Batch, weights: np.ndarray, first: int
) -> tuple[int, int]:
    """Count pieces from `first` on, until the table is full. Return the next piece and the new `distinct`.

    `weights` has a count for each piece, or is empty for one each.
    """
    data, offsets = pieces
    entries, total = table.entries, len(offsets) - 1
    for piece in range(first, total):
        if piece + LOOK_AHEAD < total:
            start = get(offsets, piece + LOOK_AHEAD)
            low, high = short_key(data, start, get(offsets, piece + LOOK_AHEAD + 1) - start)
            prefetch(entries, shift_right(mix(low, high), table.shift) * ENTRY_SIZE)
        start = get(offsets, piece)
        length = get(offsets, piece + 1) - start
        low, high = any_key(data, start, length)
        entry = shift_right(mix(low, high), table.shift) * ENTRY_SIZE
        while True:
            same_key = ((get(entries, entry + LOW) ^ low) | (get(entries, entry + HIGH) ^ high)) == 0
            if same_key and (
                high >= 0
                or same_bytes(data, start, table.data, table.offsets[entries[entry + INDEX]], length)
            ):
                break
            if get(entries, entry + HIGH) == 0:
                used = table.offsets[distinct]
                if distinct + 1 == len(table.offsets) or used + length + PADDING > len(table.data):
                    return piece, distinct
                for step in range(0, length, 16):
                    copy_bytes(table.data, used + step, data, start + step, 16)
                entries[entry + LOW], entries[entry + HIGH], entries[entry + INDEX] = low, high, distinct
                distinct += 1
                table.offsets[distinct] = used + length
                break
            entry = (entry + ENTRY_SIZE) & (len(entries) - 1)
        weight = get(weights, piece) if len(weights) else 1
        put(entries, entry + COUNT, get(entries, entry + COUNT) + weight)
    return total, distinct


@kernel
def _rehash(old_entries: np.ndarray, table: _TableArrays) -> None:
    entries = table.entries
    for old in range(0, len(old_entries), ENTRY_SIZE):
        if old_entries[old + HIGH]:
            entry = (
                shift_right(mix(old_entries[old + LOW], old_entries[old + HIGH]), table.shift) * ENTRY_SIZE
            )
            while entries[entry + HIGH]:
                entry = (entry + ENTRY_SIZE) & (len(entries) - 1)
            copy_bytes(entries, entry, old_entries, old, 32)


@kernel
def _collect_counts(entries: np.ndarray, counts: np.ndarray) -> None:
    for entry in range(0, len(entries), ENTRY_SIZE):
        if entries[entry + HIGH]:
            counts[entries[entry + INDEX]] = entries[entry + COUNT]
