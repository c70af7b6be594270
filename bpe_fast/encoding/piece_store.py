"""A piece store maps pieces of any length to any number of ids. It is slower than the piece cache."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import PADDING, Batch, aligned_zeros
from bpe_fast.intrinsics import copy_bytes, get, item_size, put, shift_right
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import any_key, mix, same_bytes

# An entry holds a piece's key, its place in `contents`, and its number of ids. HIGH is 0 in an empty one.
LOW, HIGH, PLACE, COUNT = range(4)
ENTRY_SIZE = 4
USED_ENTRIES, USED_BYTES = range(2)


class PieceStore(NamedTuple):
    entries: np.ndarray  # int64 [slots * ENTRY_SIZE], open addressing, at most half full
    shift: int  # turns a hash into a slot
    contents: np.ndarray  # uint8: from an entry's PLACE on, the piece's bytes and then its ids
    used: np.ndarray  # int64 [2]: USED_ENTRIES and USED_BYTES


def empty_store(pieces: int, content_bytes: int) -> PieceStore:
    """Return a store with room for that many pieces, whose bytes and ids take `content_bytes` in all."""
    bits = (2 * pieces + 1).bit_length()
    contents = np.empty(content_bytes + PADDING, np.uint8)
    return PieceStore(aligned_zeros(ENTRY_SIZE << bits), 64 - bits, contents, np.zeros(2, np.int64))


def make_store(ids_by_piece: Mapping[bytes, int], dtype: np.dtype) -> PieceStore:
    pieces = Batch.of(list(ids_by_piece))
    store = empty_store(pieces.texts, pieces.size + pieces.texts * dtype.itemsize)
    if ids_by_piece:
        _add_all(store, pieces, np.pad(np.array(list(ids_by_piece.values()), dtype), (0, PADDING)))
    return store


@helper
def _find_entry(store: PieceStore, data: np.ndarray, start: int, length: int) -> int:
    """Return the piece's entry, or the empty one where it belongs."""
    entries = store.entries
    low, high = any_key(data, start, length)
    entry = shift_right(mix(low, high), store.shift) * ENTRY_SIZE
    while get(entries, entry + HIGH):
        same_key = ((get(entries, entry + LOW) ^ low) | (get(entries, entry + HIGH) ^ high)) == 0
        if same_key and (
            high >= 0 or same_bytes(data, start, store.contents, get(entries, entry + PLACE), length)
        ):
            break
        entry = (entry + ENTRY_SIZE) & (len(entries) - 1)
    return entry


@helper
def copy_ids(store: PieceStore, data: np.ndarray, start: int, length: int, out: np.ndarray, at: int) -> int:
    """Copy the piece's ids to `out[at:]` and return their number, which is 0 if the piece is not there."""
    entry = _find_entry(store, data, start, length)
    if get(store.entries, entry + HIGH) == 0:
        return 0
    place, count = get(store.entries, entry + PLACE) + length, get(store.entries, entry + COUNT)
    for step in range(0, count, 32 // item_size(out)):
        copy_bytes(out, at + step, store.contents, place + step * item_size(out), 32)
    return count


@helper
def add_piece(
    store: PieceStore, data: np.ndarray, start: int, length: int, ids: np.ndarray, at: int, count: int
) -> None:
    """Add a piece that is not there and would fit an empty store. A full store forgets everything first."""
    entries, used, size = store.entries, store.used, length + count * item_size(ids)
    is_half_full = 2 * ENTRY_SIZE * used[USED_ENTRIES] >= len(entries)
    if is_half_full or used[USED_BYTES] + size + PADDING > len(store.contents):
        for index in range(len(entries)):
            put(entries, index, 0)
        used[USED_ENTRIES] = used[USED_BYTES] = 0
    entry, place = _find_entry(store, data, start, length), used[USED_BYTES]
    entries[entry + LOW], entries[entry + HIGH] = any_key(data, start, length)
    entries[entry + PLACE], entries[entry + COUNT] = place, count
    for step in range(0, length, 32):
        copy_bytes(store.contents, place + step, data, start + step, 32)
    for step in range(0, count, 32 // item_size(ids)):
        copy_bytes(store.contents, place + length + step * item_size(ids), ids, at + step, 32)
    used[USED_ENTRIES], used[USED_BYTES] = used[USED_ENTRIES] + 1, place + size


@kernel
def _add_all(store: PieceStore, pieces: Batch, ids: np.ndarray) -> None:
    data, offsets = pieces
    for piece in range(len(offsets) - 1):
        add_piece(store, data, offsets[piece], offsets[piece + 1] - offsets[piece], ids, piece, 1)
