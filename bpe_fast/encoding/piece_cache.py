"""Encoding by looking pieces up: nearly every word of a text has been seen before.

An entry of the cache holds a short piece with a few ids. Other pieces are kept in a slower store. A new long
piece is first cut into fragments, which brings most of Chinese down to characters that the cache does hold.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch, aligned_zeros
from bpe_fast.encoding.fragments import may_cut_before
from bpe_fast.encoding.merge_table import MergeTable
from bpe_fast.encoding.merger import (
    LANE_SYMBOLS,
    LANES,
    MergeWorkspace,
    has_room,
    merge_lanes,
    merge_piece,
    open_lane,
    spell,
    write_lane,
)
from bpe_fast.encoding.packed_ids import count_ids, pack_ids, unpack_ids
from bpe_fast.encoding.piece_store import ENTRIES, PieceStore, add_piece, empty_store, recall
from bpe_fast.intrinsics import (
    as_variable,
    copy_bytes,
    folded_multiply,
    get,
    prefetch,
    put,
    same_16_bytes,
)
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import GOLDEN, SHORT_PIECE, short_key
from bpe_fast.spelling import LONGEST_CODE

ENTRY = 4  # words: two of key, then two of ids. A line holds two entries.
BLOCK = 512
SALT = 0x2545F4914F6CDD1D
SLACK = 16  # ids that a lookup may write past its own
LONGEST_STORED = 256  # bytes; longer pieces seldom recur
FRAGMENT = 1 << 61  # marks the key of a fragment where its ids may differ from a whole piece's

Key = tuple[int, int, int]


class PieceCache(NamedTuple):
    """Ids are kept as `packed_ids` says. A piece with too many has an entry with none."""

    words: np.ndarray  # int64 [lines * 2 * ENTRY]
    store: PieceStore  # the pieces that are too long, or have too many ids
    whole_pieces: PieceStore  # the model's
    cuts: np.ndarray  # `fragments.cut_table`
    keys: np.ndarray  # int64 [BLOCK * 3]: two words and a line for each piece of the block
    misses: np.ndarray  # int64 [BLOCK]: the block's pieces that are not in the cache
    found: np.ndarray  # int64 [BLOCK * 2]: the packed ids of each piece of the block


def make_cache(size: int, whole_pieces: PieceStore, cuts: np.ndarray) -> PieceCache:
    """Return an empty cache of `size` bytes, a power of two. Its store takes up to half as much again."""
    words, store = aligned_zeros(size // 8), empty_store(size // 256 - 1, size // 4)
    block = np.empty(3 * BLOCK, np.int64), np.empty(BLOCK, np.int64), aligned_zeros(2 * BLOCK)
    return PieceCache(words, store, whole_pieces, cuts, *block)


def enlarged(cache: PieceCache, size: int) -> PieceCache:
    """Return a larger cache with the same short pieces. A line goes to every place that it could have."""
    larger = make_cache(size, cache.whole_pieces, cache.cuts)
    larger.words.reshape(-1, len(cache.words))[:] = cache.words
    return larger


@helper
def _key(cache: PieceCache, data: np.ndarray, start: int, length: int) -> Key:
    """Return a piece's two words and its line. All long pieces get one key, which is never stored."""
    low, high = short_key(data, start, min(length, SHORT_PIECE + 1))
    return low, high, folded_multiply(low ^ SALT, high ^ GOLDEN) & len(cache.words) - 2 * ENTRY


@helper
def _holds(words: np.ndarray, entry: int, low: int, high: int) -> bool:
    return (get(words, entry) ^ low) | (get(words, entry + 1) ^ high) == 0


@helper
def _find(cache: PieceCache, key: Key) -> tuple[int, bool]:
    """Return where the piece's ids would be in `cache.words`, and whether they are. It takes no branch."""
    (low, high, entry), words = key, cache.words
    entry += ENTRY * (not _holds(words, entry, low, high))
    return entry + 2, _holds(words, entry, low, high)


@helper
def _remember(cache: PieceCache, key: Key, out: np.ndarray, at: int, count: int) -> None:
    """Put a short piece in its line's first entry. The older of the line's two pieces is lost."""
    (low, high, entry), words = key, cache.words
    copy_bytes(words, entry + ENTRY, words, entry, 32)
    words[entry], words[entry + 1] = low, high
    pack_ids(words, entry + 2, out, at, count)


@kernel
def _encode_large_piece(
    table: MergeTable,
    work: MergeWorkspace,
    cache: PieceCache,
    data: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
    written: int,
) -> int:
    """Return the new `written`, or minus the symbols of a fragment that `work` has no room for."""
    length, first, mark = stop - start, written, FRAGMENT if cache.whole_pieces.used[ENTRIES] else 0
    count = recall(cache.store, data, start, length, out, written) if length <= LONGEST_STORED else 0
    if mark and not count:
        count = recall(cache.whole_pieces, data, start, length, out, written)
    if count:
        return written + count
    while start < stop:
        end = start + 1
        while end < stop and not may_cut_before(cache.cuts, data, end):
            end += 1
        low, high, line = _key(cache, data, start, end - start)
        place, is_cached = _find(cache, (low, high | mark, line))
        count = count_ids(cache.words, place) if is_cached else 0
        if count:
            unpack_ids(out, written, cache.words, place)
        elif not has_room(work, (end - start) * LONGEST_CODE):
            return (start - end) * LONGEST_CODE
        else:
            count = merge_piece(table, work, data, start, end, out, written) - written
            if end - start <= SHORT_PIECE and not is_cached:
                _remember(cache, (low, high | mark, line), out, written, count)
        start, written = end, written + count
    if length <= LONGEST_STORED:
        add_piece(cache.store, data, stop - length, length, out, first, written - first)
    return written


@helper
def _prepared_key(cache: PieceCache, index: int) -> Key:
    return get(cache.keys, 3 * index), get(cache.keys, 3 * index + 1), get(cache.keys, 3 * index + 2)


@helper
def _look_up(cache: PieceCache, pieces: Batch, first: int, size: int) -> int:
    """Fill `found`, and return the number of misses. The first loop has the lines fetched for the second."""
    for index in range(size):
        start = get(pieces.offsets, first + index)
        low, high, line = _key(cache, pieces.data, start, get(pieces.offsets, first + index + 1) - start)
        prefetch(cache.words, line)
        put(cache.keys, 3 * index, low)
        put(cache.keys, 3 * index + 1, high)
        put(cache.keys, 3 * index + 2, line)
    misses = 0
    for index in range(size):
        entry = get(cache.keys, 3 * index + 2)  # this is `_find`, with keys that are compared in memory
        entry += ENTRY * (not same_16_bytes(cache.words, entry, cache.keys, 3 * index))
        copy_bytes(cache.found, 2 * index, cache.words, entry + 2, 16)
        put(cache.misses, misses, index)
        misses += not same_16_bytes(cache.words, entry, cache.keys, 3 * index)
    return misses


@helper
def _note_ids(cache: PieceCache, index: int, ids: np.ndarray, count: int) -> None:
    """Record the ids of the block's new piece, in `found` and in the cache."""
    pack_ids(cache.found, 2 * index, ids, 0, count)
    if not _find(cache, _prepared_key(cache, index))[1]:  # it may be in the block twice
        _remember(cache, _prepared_key(cache, index), ids, 0, count)


@kernel
def _fill_misses(
    table: MergeTable,
    work: MergeWorkspace,
    cache: PieceCache,
    pieces: Batch,
    first: int,
    misses: int,
    spare: np.ndarray,
) -> None:
    """Encode the block's short new pieces together, which is quicker than one by one."""
    data, lanes, has_whole_pieces = pieces.data, as_variable(0), cache.whole_pieces.used[ENTRIES] > 0
    for miss in range(misses):
        index = get(cache.misses, miss)
        put(cache.found, 2 * index + 1, 0)
        start, stop = get(pieces.offsets, first + index), get(pieces.offsets, first + index + 1)
        if 0 < stop - start <= SHORT_PIECE:
            symbols = spell(table, work, lanes, data, start, stop)
            if has_whole_pieces and recall(cache.whole_pieces, data, start, stop - start, spare, 0) > 0:
                _note_ids(cache, index, spare, 1)
            elif symbols <= LANE_SYMBOLS:
                open_lane(work, lanes, symbols)
                put(cache.misses, lanes, index)
                lanes += 1
        if lanes == LANES or miss == misses - 1:
            merge_lanes(table, work, lanes)
            for lane in range(lanes):
                _note_ids(cache, get(cache.misses, lane), spare, write_lane(table, work, lane, spare, 0))
            lanes = 0


@helper
def _copy_found(found: np.ndarray, index: int, size: int, out: np.ndarray, written: int) -> tuple[int, int]:
    """Copy up to a piece whose ids are not in `found`. Return `index` and `written`, advanced."""
    while index < size:
        count = count_ids(found, 2 * index)
        if count == 0:
            break
        unpack_ids(out, written, found, 2 * index)
        index, written = index + 1, written + count
    return index, written


@helper
def _piece_at(offsets: np.ndarray, piece: int, position: int) -> int:
    """Return the last piece, from `piece` on, that starts no later than `position`."""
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
    table: MergeTable,
    work: MergeWorkspace,
    cache: PieceCache,
    pieces: Batch,
    text_offsets: np.ndarray,
    bos: int,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> int:
    """Encode each text, after `bos` unless that is -1. Return what `_encode_large_piece` does.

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
            misses = _look_up(cache, pieces, first, size)
            _fill_misses(table, work, cache, pieces, first, misses, out[written:])
            while True:
                index, written = _copy_found(cache.found, index, size, out, written)
                if index == size:
                    break
                start, stop = get(offsets, first + index), get(offsets, first + index + 1)
                index = index + 1
                if start < stop:
                    written = _encode_large_piece(table, work, cache, data, start, stop, out, written)
                if written < 0:
                    return written
        piece = last
    out_offsets[-1] = written
    return written
