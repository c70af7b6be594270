"""Encoding by looking pieces up: nearly every word of a text has been seen before.

A piece too long for the cache is cut wherever no merge joins two neighbouring symbols, which changes no
result. That brings most of Chinese, or of a text with no split, down to fragments that do fit.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch, aligned_zeros
from bpe_fast.intrinsics import copy_bytes, get, item_size, prefetch, put, shift_right
from bpe_fast.jit import helper, kernel
from bpe_fast.merger import Bench, Rules, merge_piece
from bpe_fast.model import Model
from bpe_fast.piece_keys import SHORT_PIECE, mix, short_key
from bpe_fast.spelling import LONGEST_CODE

LINE_BITS = 17  # 8 MB for each thread
ENTRY = 4  # words: two of key, then two of ids whose last element is their number. A line holds two entries.
LOOK_AHEAD = 16
SLACK = 8  # ids that a hit may write past its own


class Cache(NamedTuple):
    words: np.ndarray  # int64 [lines * 2 * ENTRY]
    ids: np.ndarray  # the same memory, in the type of the output
    joinable: np.ndarray  # uint8 [256 * 256]: can a token span these two bytes?


def joinable_bytes(model: Model) -> np.ndarray:
    codes = model.spelling.codes
    joinable = np.zeros((256, 256), np.uint8)
    lasts, firsts = [code[-1] for code in codes], [code[0] for code in codes]
    joinable[: len(codes), : len(codes)] = model.joinable_symbols()[np.ix_(lasts, firsts)]
    return joinable.ravel()


def make_cache(joinable: np.ndarray, dtype: np.dtype) -> Cache:
    words = aligned_zeros(2 * ENTRY << LINE_BITS)
    return Cache(words, words.view(dtype), joinable)


@helper
def _line(low: int, high: int) -> int:
    return shift_right(mix(low, high), 64 - LINE_BITS) * 2 * ENTRY


@helper
def _copy_if_cached(cache: Cache, data: np.ndarray, start: int, length: int, out: np.ndarray, at: int) -> int:
    """Copy a short piece's ids to `out[at:]` and return their number, or return -1."""
    low, high = short_key(data, start, length)
    entry, words = _line(low, high), cache.words
    entry += ENTRY * ((get(words, entry) ^ low) | (get(words, entry + 1) ^ high) != 0)
    if (get(words, entry) ^ low) | (get(words, entry + 1) ^ high):
        return -1
    copy_bytes(out, at, words, entry + 2, 16)
    return get(cache.ids, (entry + ENTRY) * (8 // item_size(out)) - 1)


@helper
def _remember(cache: Cache, data: np.ndarray, start: int, length: int, out: np.ndarray, at: int, count: int) -> None:
    """The newcomer takes the line's first entry, and the older of the two is lost."""
    if count < 16 // item_size(out):
        low, high = short_key(data, start, length)
        entry, words = _line(low, high), cache.words
        copy_bytes(words, entry + ENTRY, words, entry, 32)
        words[entry], words[entry + 1] = low, high
        copy_bytes(words, entry + 2, out, at, 16)
        put(cache.ids, (entry + ENTRY) * (8 // item_size(out)) - 1, count)


@kernel
def _encode_by_fragments(
    rules: Rules, bench: Bench, cache: Cache, data: np.ndarray, start: int, stop: int, out: np.ndarray, written: int
) -> int:
    """Returns the new `written`, or minus the length of a fragment that the bench cannot hold."""
    while start < stop:
        end = start + 1
        while end < stop and get(cache.joinable, get(data, end - 1) << 8 | get(data, end)):
            end += 1
        length = end - start
        count = _copy_if_cached(cache, data, start, length, out, written) if length <= SHORT_PIECE else -1
        if count < 0:
            if length * LONGEST_CODE + 4 > len(bench.cells):
                return -length
            count = merge_piece(rules, bench, data, start, end, out, written) - written
            if length <= SHORT_PIECE:
                _remember(cache, data, start, length, out, written, count)
        start, written = end, written + count
    return written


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

    `out` needs room for every symbol and BOS, and SLACK more.
    """
    data, offsets = pieces
    piece, total, written = 0, len(offsets) - 1, 0
    for text in range(len(text_offsets) - 1):
        out_offsets[text] = written
        put(out, written, bos)
        written += bos >= 0
        start, text_end = text_offsets[text], text_offsets[text + 1]
        while start < text_end:
            coming = min(piece + LOOK_AHEAD, total - 1)
            low, high = short_key(data, get(offsets, coming), get(offsets, coming + 1) - get(offsets, coming))
            prefetch(cache.words, _line(low, high))
            piece += 1
            stop = get(offsets, piece)
            length = stop - start
            count = _copy_if_cached(cache, data, start, length, out, written) if length <= SHORT_PIECE else -1
            if count < 0:
                count = _encode_by_fragments(rules, bench, cache, data, start, stop, out, written) - written
                if count < 0:
                    return count + written
                if length <= SHORT_PIECE and _copy_if_cached(cache, data, start, length, out, written) < 0:
                    _remember(cache, data, start, length, out, written, count)
            start, written = stop, written + count
    out_offsets[-1] = written
    return written
