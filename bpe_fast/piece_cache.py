"""Encoding by looking pieces up: nearly every word of a text has been seen before.

A piece too long for the cache is cut wherever no merge joins two neighbouring symbols, which changes no
result. That brings most of Chinese, or of a text with no split, down to fragments that do fit.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch, aligned_zeros
from bpe_fast.intrinsics import copy_bytes, folded_multiply, get, item_size, prefetch, put
from bpe_fast.jit import helper, kernel
from bpe_fast.merger import LANES, Bench, Rules, load_lane, merge_lanes, merge_piece, write_lane
from bpe_fast.piece_keys import GOLDEN, SHORT_PIECE, short_key
from bpe_fast.spelling import LONGEST_CODE

LINE_BITS = 18  # 16 MB for each thread
ENTRY = 4  # words: two of key, then two of ids. A line holds two entries.
BLOCK = 512
SALT = 0x2545F4914F6CDD1D
SLACK = 8  # ids that a hit may write past its own

Key = tuple[int, int, int]


class Cache(NamedTuple):
    """Ids are kept in 16 bytes of the output's type, whose last element is their number."""

    words: np.ndarray  # int64 [lines * 2 * ENTRY]
    ids: np.ndarray  # the same memory, in the type of the output
    joinable: np.ndarray  # uint8 [256 * 256]: can a token span these two bytes?
    keys: np.ndarray  # int64 [BLOCK * 3]: two words and a line for each piece of the block
    misses: np.ndarray  # int64 [BLOCK]: the block's pieces that are not in the cache
    found: np.ndarray  # the 16 bytes of each piece of the block; no ids if it must take the slow way


def make_cache(joinable: np.ndarray, dtype: np.dtype) -> Cache:
    words = aligned_zeros(2 * ENTRY << LINE_BITS)
    keys = np.empty(3 * BLOCK, np.int64)
    misses = np.empty(BLOCK, np.int64)
    return Cache(
        words,
        words.view(dtype),
        joinable.ravel().view(np.uint8),
        keys,
        misses,
        aligned_zeros(2 * BLOCK).view(dtype),
    )


@helper
def _key(data: np.ndarray, start: int, length: int) -> Key:
    """A piece's two words and its line. All long pieces get one key, which is never stored."""
    low, high = short_key(data, start, min(length, SHORT_PIECE + 1))
    return low, high, folded_multiply(low ^ SALT, high ^ GOLDEN) & ((1 << LINE_BITS) - 1) * 2 * ENTRY


@helper
def _holds(words: np.ndarray, entry: int, low: int, high: int) -> bool:
    return (get(words, entry) ^ low) | (get(words, entry + 1) ^ high) == 0


@helper
def _find(cache: Cache, key: Key) -> tuple[int, bool]:
    """Where the piece's ids would be in `cache.ids`, and whether they are. It takes no branch."""
    (low, high, entry), words = key, cache.words
    entry += ENTRY * (not _holds(words, entry, low, high))
    return (entry + 2) * (8 // item_size(cache.ids)), _holds(words, entry, low, high)


@helper
def _slots(ids: np.ndarray) -> int:
    return 16 // item_size(ids)


@helper
def _remember(cache: Cache, key: Key, out: np.ndarray, at: int, count: int) -> None:
    """The newcomer takes the line's first entry, and the older of the two is lost."""
    (low, high, entry), words = key, cache.words
    if count < _slots(out) and high >> 56 <= SHORT_PIECE:
        copy_bytes(words, entry + ENTRY, words, entry, 32)
        words[entry], words[entry + 1] = low, high
        copy_bytes(words, entry + 2, out, at, 16)
        put(cache.ids, (entry + ENTRY) * (8 // item_size(out)) - 1, count)


@kernel
def _encode_by_fragments(
    rules: Rules,
    bench: Bench,
    cache: Cache,
    data: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
    written: int,
) -> int:
    """The slow way. Returns the new `written`, or minus the length of a fragment too long for the bench."""
    while start < stop:
        end = start + 1
        while end < stop and get(cache.joinable, get(data, end - 1) << 8 | get(data, end)):
            end += 1
        key = _key(data, start, end - start)
        place, is_cached = _find(cache, key)
        if is_cached:
            copy_bytes(out, written, cache.ids, place, 16)
            count = get(cache.ids, place + _slots(out) - 1)
        elif (end - start) * LONGEST_CODE + 4 > len(bench.cells):
            return start - end
        else:
            count = merge_piece(rules, bench, data, start, end, out, written) - written
            _remember(cache, key, out, written, count)
        start, written = end, written + count
    return written


@helper
def _prepared_key(cache: Cache, index: int) -> Key:
    return get(cache.keys, 3 * index), get(cache.keys, 3 * index + 1), get(cache.keys, 3 * index + 2)


@helper
def _look_up(cache: Cache, pieces: Batch, first: int, size: int) -> int:
    """Fill `found`, and return the number of misses. The first loop has the lines fetched for the second."""
    for index in range(size):
        start = get(pieces.offsets, first + index)
        low, high, line = _key(pieces.data, start, get(pieces.offsets, first + index + 1) - start)
        prefetch(cache.words, line)
        put(cache.keys, 3 * index, low)
        put(cache.keys, 3 * index + 1, high)
        put(cache.keys, 3 * index + 2, line)
    misses = 0
    for index in range(size):
        place, is_cached = _find(cache, _prepared_key(cache, index))
        copy_bytes(cache.found, index * _slots(cache.found), cache.ids, place, 16)
        put(cache.misses, misses, index)
        misses += not is_cached
    return misses


@kernel
def _fill_misses(
    rules: Rules, bench: Bench, cache: Cache, pieces: Batch, first: int, misses: int, spare: np.ndarray
) -> None:
    """Encode the block's short new pieces together, which is quicker than one by one."""
    lanes, slots = 0, _slots(spare)
    for miss in range(misses):
        index = get(cache.misses, miss)
        put(cache.found, (index + 1) * slots - 1, 0)
        start, stop = get(pieces.offsets, first + index), get(pieces.offsets, first + index + 1)
        if 0 < stop - start <= SHORT_PIECE and load_lane(rules, bench, lanes, pieces.data, start, stop):
            put(cache.misses, lanes, index)
            lanes += 1
        if lanes == LANES or miss == misses - 1:
            merge_lanes(rules, bench, lanes)
            for lane in range(lanes):
                index, count = get(cache.misses, lane), write_lane(rules, bench, lane, spare, 0)
                copy_bytes(cache.found, index * slots, spare, 0, 16)
                put(cache.found, (index + 1) * slots - 1, count if count < slots else 0)
                if not _find(cache, _prepared_key(cache, index))[1]:  # it may be in the block twice
                    _remember(cache, _prepared_key(cache, index), spare, 0, count)
            lanes = 0


@helper
def _copy_found(found: np.ndarray, index: int, size: int, out: np.ndarray, written: int) -> tuple[int, int]:
    """Stops at a piece that must take the slow way. Returns `index` and `written`, advanced."""
    while index < size:
        count = get(found, (index + 1) * _slots(found) - 1)
        if count == 0:
            break
        copy_bytes(out, written, found, index * _slots(found), 16)
        index, written = index + 1, written + count
    return index, written


@helper
def _piece_at(offsets: np.ndarray, piece: int, position: int) -> int:
    """The last piece, from `piece` on, that starts no later than `position`."""
    step = 1
    while piece + step < len(offsets) and get(offsets, piece + step) <= position:
        step *= 2
    while step:
        if piece + step < len(offsets) and get(offsets, piece + step) <= position:
            piece += step
        step >>= 1
    return piece


@kernel
def encode_pieces(
    rules: Rules,
    bench: Bench,
    cache: Cache,
    pieces: Batch,
    text_offsets: np.ndarray,
    bos: int,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> int:
    """Encode each text, after `bos` unless that is -1. Returns as `_encode_by_fragments` does.

    Pieces go a BLOCK at a time: look them up, encode those that are new, and copy their ids.
    `out` needs room for every symbol and BOS, and SLACK more.
    """
    data, offsets = pieces
    piece = written = 0
    for text in range(len(text_offsets) - 1):
        out_offsets[text] = written
        put(out, written, bos)
        written += bos >= 0
        last = _piece_at(offsets, piece, text_offsets[text + 1])
        for first in range(piece, last, BLOCK):
            index, size = 0, min(BLOCK, last - first)
            _fill_misses(
                rules, bench, cache, pieces, first, _look_up(cache, pieces, first, size), out[written:]
            )
            while True:
                index, written = _copy_found(cache.found, index, size, out, written)
                if index == size:
                    break
                start, stop = get(offsets, first + index), get(offsets, first + index + 1)
                index = index + 1
                written = _encode_by_fragments(rules, bench, cache, data, start, stop, out, written)
                if written < 0:
                    return written
        piece = last
    out_offsets[-1] = written
    return written
