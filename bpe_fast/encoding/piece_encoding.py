"""These kernels encode pieces through the cache, since nearly every word of a text has been seen before.

Pieces go through three steps, a group at a time: look them all up, merge those that are new, and copy the
ids out. Each step is a short loop with few branches, so the processor overlaps its waits for memory.

A *large* piece is one that is too long for a cache entry, or has too many ids. It takes a slower path. A new
one is cut into fragments, which brings most of Chinese down to characters that the cache does hold.
"""

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.encoding.fragments import may_cut_before
from bpe_fast.encoding.merge_long import merge_piece
from bpe_fast.encoding.merge_short import merge_lanes, open_lane, write_lane
from bpe_fast.encoding.merge_table import MergeTable
from bpe_fast.encoding.merge_workspace import LANE_SYMBOLS, LANES, MergeWorkspace, has_room, load_symbols
from bpe_fast.encoding.packed_ids import count_ids, pack_ids, unpack_ids
from bpe_fast.encoding.piece_cache import (
    ENTRY_SIZE,
    GROUP_SIZE,
    IDS,
    Key,
    PieceCache,
    add_entry,
    cache_key,
    find_entry,
)
from bpe_fast.encoding.piece_store import USED_ENTRIES, add_piece, copy_ids
from bpe_fast.intrinsics import copy_bytes, get, prefetch, put, same_16_bytes
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import SHORT_PIECE
from bpe_fast.spelling import LONGEST_CODE

SPARE_IDS = 16  # ids are copied in whole vectors, so a copy may write this many past its end
LONGEST_STORED = 256  # a piece of more bytes seldom recurs, so its ids are not kept
# In a model with whole pieces, the same bytes may have other ids as a fragment. This bit sets its key apart.
FRAGMENT_BIT = 1 << 61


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
    """Write each text's ids to `out`, after `bos` unless that is -1, and return their number.

    If `work` is too small for some fragment, return minus the number of symbols that it must hold.
    `out` needs room for every symbol and BOS, and SPARE_IDS more.
    """
    data, offsets = pieces
    piece = written = 0
    for text in range(len(text_offsets) - 1):
        out_offsets[text] = written
        put(out, written, bos)
        written += bos >= 0
        next_text_piece = piece
        if len(text_offsets) > 2:
            next_text_piece = _piece_at(offsets, piece, text_offsets[text + 1])
        while get(offsets, next_text_piece) < text_offsets[text + 1]:  # a chain has stale offsets after these
            next_text_piece += 1
        for first in range(piece, next_text_piece, GROUP_SIZE):
            index, size = 0, min(GROUP_SIZE, next_text_piece - first)
            misses = _look_up_group(cache, pieces, first, size)
            _merge_misses(table, work, cache, pieces, first, misses, out[written:])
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
        piece = next_text_piece
    out_offsets[-1] = written
    return written


@helper
def _piece_at(offsets: np.ndarray, piece: int, position: int) -> int:
    """Return the last piece, from `piece` on, that starts no later than `position`, by galloping search."""
    step = 1
    while piece + step < len(offsets) and get(offsets, piece + step) <= position:
        step *= 2
    while step:
        if piece + step < len(offsets) and get(offsets, piece + step) <= position:
            piece += step
        step >>= 1
    return piece


@helper
def _look_up_group(cache: PieceCache, pieces: Batch, first: int, size: int) -> int:
    """Fill the cache's `keys`, `found` and `misses` for `size` pieces. Return the number of misses.

    The first loop asks for each piece's line, so that it has arrived when the second loop reads it.
    """
    for index in range(size):
        start = get(pieces.offsets, first + index)
        low, high, line = cache_key(cache, pieces.data, start, get(pieces.offsets, first + index + 1) - start)
        prefetch(cache.entries, line)
        put(cache.keys, 3 * index, low)
        put(cache.keys, 3 * index + 1, high)
        put(cache.keys, 3 * index + 2, line)
    misses = 0
    for index in range(size):
        entry = get(cache.keys, 3 * index + 2)  # this is `find_entry`, with keys that are compared in memory
        entry += ENTRY_SIZE * (not same_16_bytes(cache.entries, entry, cache.keys, 3 * index))
        copy_bytes(cache.found, 2 * index, cache.entries, entry + IDS, 16)
        put(cache.misses, misses, index)  # the next piece overwrites this, unless it is a miss
        misses += not same_16_bytes(cache.entries, entry, cache.keys, 3 * index)
    return misses


@kernel
def _merge_misses(
    table: MergeTable,
    work: MergeWorkspace,
    cache: PieceCache,
    pieces: Batch,
    first: int,
    misses: int,
    spare: np.ndarray,
) -> None:
    """Encode the group's short new pieces side by side, and leave the others with no ids in `found`.

    The front of `cache.misses`, which has been read by then, is reused for the piece of each lane.
    """
    data, lanes = pieces.data, 0
    has_whole_pieces = cache.whole_pieces.used[USED_ENTRIES] > 0
    for miss in range(misses):
        index = get(cache.misses, miss)
        put(cache.found, 2 * index + 1, 0)
        start, stop = get(pieces.offsets, first + index), get(pieces.offsets, first + index + 1)
        if 0 < stop - start <= SHORT_PIECE:
            symbols = load_symbols(table, work, lanes, data, start, stop)
            if has_whole_pieces and copy_ids(cache.whole_pieces, data, start, stop - start, spare, 0) > 0:
                _record_ids(cache, index, spare, 1)
            elif symbols <= LANE_SYMBOLS:
                open_lane(work, lanes, symbols)
                put(cache.misses, lanes, index)
                lanes += 1
        if lanes == LANES or miss == misses - 1:
            merge_lanes(table, work, lanes)
            for lane in range(lanes):
                _record_ids(cache, get(cache.misses, lane), spare, write_lane(table, work, lane, spare, 0))
            lanes = 0


@helper
def _record_ids(cache: PieceCache, index: int, ids: np.ndarray, count: int) -> None:
    """Record the ids of the group's new piece, in `found` and in the cache."""
    pack_ids(cache.found, 2 * index, ids, 0, count)
    _, is_cached = find_entry(cache, _group_key(cache, index))  # the piece may be in the group twice
    if not is_cached:
        add_entry(cache, _group_key(cache, index), ids, 0, count)


@helper
def _group_key(cache: PieceCache, index: int) -> Key:
    return get(cache.keys, 3 * index), get(cache.keys, 3 * index + 1), get(cache.keys, 3 * index + 2)


@helper
def _copy_found(found: np.ndarray, index: int, size: int, out: np.ndarray, written: int) -> tuple[int, int]:
    """Copy ids to `out` until a piece has none in `found`. Return the new `index` and `written`."""
    while index < size:
        count = count_ids(found, 2 * index)
        if count == 0:
            break
        unpack_ids(out, written, found, 2 * index)
        index, written = index + 1, written + count
    return index, written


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
    """Write the ids of `data[start:stop]` to `out[written:]`, from a store or fragment by fragment.

    Return the new `written`, or minus the symbols of a fragment that `work` has no room for.
    """
    length, first_id = stop - start, written
    fragment_bit = FRAGMENT_BIT if cache.whole_pieces.used[USED_ENTRIES] else 0
    count = copy_ids(cache.large_pieces, data, start, length, out, written) if length <= LONGEST_STORED else 0
    if fragment_bit and not count:
        count = copy_ids(cache.whole_pieces, data, start, length, out, written)
    if count:
        return written + count
    while start < stop:
        end = start + 1
        while end < stop and not may_cut_before(cache.cuts, data, end):
            end += 1
        low, high, line = cache_key(cache, data, start, end - start)
        key = low, high | fragment_bit, line
        place, is_cached = find_entry(cache, key)
        count = count_ids(cache.entries, place) if is_cached else 0
        if count:
            unpack_ids(out, written, cache.entries, place)
        elif not has_room(work, (end - start) * LONGEST_CODE):
            return -(end - start) * LONGEST_CODE
        else:
            count = merge_piece(table, work, data, start, end, out, written) - written
            if end - start <= SHORT_PIECE and not is_cached:
                add_entry(cache, key, out, written, count)
        start, written = end, written + count
    if length <= LONGEST_STORED:
        add_piece(cache.large_pieces, data, stop - length, length, out, first_id, written - first_id)
    return written
