"""Applying the merges to a piece: join the adjacent pair of lowest rank, leftmost first, until none is left.

A piece lies in cells, one for each symbol, between two cells of NO_TOKEN. Each cell where a token starts has
a key, `rank << 5 | cell % 32`, for the pair that starts there. So one vector minimum finds the next merge
among 32 cells. A short piece fits a lane of 32 cells. A long one gets a tree of such minima above its keys.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.encoding.merge_table import (
    MAX_SYMBOLS,
    NO_TOKEN,
    MergeTable,
    home_slot,
    length_of,
    merged_token,
    pair_key,
    rank_of,
)
from bpe_fast.intrinsics import (
    as_variable,
    get,
    highest_bit,
    lowest_bit,
    prefetch,
    put,
    smallest_of_32,
    without_lowest_bit,
)
from bpe_fast.jit import helper, kernel
from bpe_fast.model import ID_BITS
from bpe_fast.spelling import ROW

LANES, LANE = 64, 32  # short pieces that are merged side by side, and the cells of each
LANE_SYMBOLS = LANE - 2
NO_MERGE = NO_TOKEN << 5  # the key of a cell where no pair can be joined
MAX_LEVELS = 8


class MergeWorkspace(NamedTuple):
    """The working memory of one thread. Lanes and long pieces take turns in it."""

    cells: np.ndarray  # int32: a token stands in its first cell, and in a long piece also in its last
    keys: np.ndarray  # int32: one for each cell, then the levels of the tree
    levels: np.ndarray  # int64 [MAX_LEVELS]: where each level starts in `keys`
    made: np.ndarray  # int32 [LANES * LANE]: the token that the pair at a lane's cell would make
    starts: np.ndarray  # int64 [LANES]: a bit for each cell of a lane where a token starts
    active: np.ndarray  # int64 [LANES]: the lanes that may have a merge left
    lookups: np.ndarray  # int64 [LANES * LANE]: left, right and cell in one word


def make_workspace(symbols: int = 0) -> MergeWorkspace:
    """Return a workspace for pieces of up to that many symbols. Pages that stay untouched cost nothing."""
    if symbols > MAX_SYMBOLS:
        raise ValueError(f"{symbols:,} symbols in a row have nowhere to be cut; the limit is {MAX_SYMBOLS:,}")
    cells = max(2 * symbols, 2 * LANES * LANE)
    return MergeWorkspace(
        np.empty(cells, np.int32),
        np.empty(cells + cells // 16 + LANE * MAX_LEVELS, np.int32),
        np.empty(MAX_LEVELS, np.int64),
        np.empty(LANES * LANE, np.int32),
        np.empty(LANES, np.int64),
        np.empty(LANES, np.int64),
        np.empty(LANES * LANE, np.int64),
    )


@helper
def has_room(work: MergeWorkspace, symbols: int) -> bool:
    return symbols + 4 <= len(work.cells)


@kernel
def merge_piece(
    table: MergeTable,
    work: MergeWorkspace,
    data: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
    written: int,
) -> int:
    """Encode `data[start:stop]`, which must have room, to `out[written:]`. Return the new `written`."""
    symbols = spell(table, work, 0, data, start, stop)
    if symbols > LANE_SYMBOLS:
        return merge_long_piece(table, work, symbols, out, written)
    open_lane(work, 0, symbols)
    merge_lanes(table, work, as_variable(1))
    return write_lane(table, work, 0, out, written)


@helper
def spell(table: MergeTable, work: MergeWorkspace, lane: int, data: np.ndarray, start: int, stop: int) -> int:
    """Write the symbols of `data[start:stop]` from the lane's second cell on, and return their number."""
    end = first = lane * LANE + 1
    for at in range(start, stop):
        row = get(data, at) * ROW
        for step in range(3):
            put(work.cells, end + step, get(table.codes, row + step))
        end += get(table.codes, row + 3)
    return end - first


@helper
def open_lane(work: MergeWorkspace, lane: int, symbols: int) -> None:
    """Prepare a lane whose cells from the second on hold at most LANE_SYMBOLS symbols."""
    first = lane * LANE
    put(work.cells, first, NO_TOKEN)
    put(work.cells, first + symbols + 1, NO_TOKEN)
    put(work.starts, lane, (4 << symbols) - 1)
    put(work.active, lane, lane)
    for position in range(LANE):
        put(work.keys, first + position, NO_MERGE)


@helper
def _queue_lookup(table: MergeTable, work: MergeWorkspace, count: int, cell: int, pair: int) -> int:
    """Note that the pair at `cell` is to be looked up, and have its slot fetched meanwhile."""
    prefetch(table.slots, home_slot(table, pair))
    put(work.lookups, count, pair << ID_BITS | cell)
    return count + 1


@kernel
def merge_lanes(table: MergeTable, work: MergeWorkspace, lanes: int) -> None:
    """Merge the open lanes. A merge waits for the lookups of the last, so a round makes one in every lane."""
    cells, keys, count = work.cells, work.keys, 0
    for lane in range(lanes):
        for cell in range(lane * LANE + 1, lane * LANE + highest_bit(work.starts[lane]) - 1):
            count = _queue_lookup(table, work, count, cell, pair_key(get(cells, cell), get(cells, cell + 1)))
    while count:
        for lookup in work.lookups[:count]:
            token = merged_token(table, lookup >> ID_BITS)
            put(work.made, lookup & NO_TOKEN, token)
            put(keys, lookup & NO_TOKEN, rank_of(table, token) << 5 | lookup & 31)
        count = unfinished = 0
        for lane in work.active[:lanes]:
            first, starts = lane * LANE, get(work.starts, lane)
            best = smallest_of_32(keys, first)
            if best >= NO_MERGE:
                continue
            position = best & 31
            token, right = get(work.made, first + position), lowest_bit(starts & -2 << position)
            starts ^= 1 << right
            before = first + highest_bit(starts & ~(-1 << position))
            after = first + lowest_bit(starts & -2 << position)
            put(cells, first + position, token)
            put(keys, first + right, NO_MERGE)
            count = _queue_lookup(table, work, count, before, pair_key(get(cells, before), token))
            count = _queue_lookup(table, work, count, first + position, pair_key(token, get(cells, after)))
            put(work.starts, lane, starts)
            put(work.active, unfinished, lane)
            unfinished += 1
        lanes = unfinished


@helper
def write_lane(table: MergeTable, work: MergeWorkspace, lane: int, out: np.ndarray, written: int) -> int:
    starts = work.starts[lane] ^ (1 | 1 << highest_bit(work.starts[lane]))
    while starts:
        put(out, written, get(table.ids, get(work.cells, lane * LANE + lowest_bit(starts))))
        starts, written = without_lowest_bit(starts), written + 1
    return written


@kernel
def merge_long_piece(
    table: MergeTable, work: MergeWorkspace, symbols: int, out: np.ndarray, written: int
) -> int:
    """Merge the symbols that stand from the second cell on, in time n log n. Return the new `written`.

    A node of the tree holds the lowest rank of its 32 children. Walking down from the top finds the merge.
    """
    cells, keys = work.cells, work.keys
    cells[0] = cells[symbols + 1] = NO_TOKEN
    for cell in range(symbols + 1):
        _set_key(table, work, cell, get(cells, cell), get(cells, cell + 1))
    top = _build_tree(work, symbols + 1)
    while smallest_of_32(keys, get(work.levels, top)) < NO_MERGE:
        cell = 0
        for level in range(top, -1, -1):
            cell = cell << 5 | smallest_of_32(keys, get(work.levels, level) + (cell << 5)) & 31
        right = cell + length_of(table, get(cells, cell))
        token = merged_token(table, pair_key(get(cells, cell), get(cells, right)))
        before, after = cell - length_of(table, get(cells, cell - 1)), cell + length_of(table, token)
        put(cells, cell, token)
        put(cells, after - 1, token)
        put(keys, right, NO_MERGE)
        _set_key(table, work, before, get(cells, before), token)
        _set_key(table, work, cell, token, get(cells, after))
        _update_tree(work, top, cell)
        for neighbour in (before, right):
            if neighbour >> 5 != cell >> 5:
                _update_tree(work, top, neighbour)
    cell = 1
    while cell <= symbols:
        put(out, written, get(table.ids, get(cells, cell)))
        cell, written = cell + length_of(table, get(cells, cell)), written + 1
    return written


@helper
def _set_key(table: MergeTable, work: MergeWorkspace, cell: int, left: int, right: int) -> None:
    put(work.keys, cell, rank_of(table, merged_token(table, pair_key(left, right))) << 5 | cell & 31)


@helper
def _build_tree(work: MergeWorkspace, size: int) -> int:
    """Add levels above the first `size` keys until one has at most 32 nodes. Return that level."""
    level = first = 0
    while True:
        work.levels[level], parents = first, (size + 31) >> 5
        for node in range(size, parents << 5):
            put(work.keys, first + node, NO_MERGE)
        if parents == 1:
            return level
        for parent in range(parents):
            lowest = smallest_of_32(work.keys, first + (parent << 5))
            put(work.keys, first + (parents << 5) + parent, lowest & ~31 | parent & 31)
        level, first, size = level + 1, first + (parents << 5), parents


@helper
def _update_tree(work: MergeWorkspace, top: int, node: int) -> None:
    for level in range(top):
        lowest = smallest_of_32(work.keys, get(work.levels, level) + (node & ~31))
        node >>= 5
        place, key = get(work.levels, level + 1) + node, lowest & ~31 | node & 31
        if get(work.keys, place) == key:
            break
        put(work.keys, place, key)
