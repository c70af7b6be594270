"""These kernels merge one piece of any length, in time n log n. merge_workspace.py describes the cells.

A long piece gets a tree above its keys, in which each node holds the lowest rank of its 32 children. Walking
down from the top finds the next merge. A merge changes three keys, and only the nodes above them are updated.
"""

import numpy as np

from bpe_fast.encoding.merge_short import merge_lanes, open_lane, write_lane
from bpe_fast.encoding.merge_table import NO_TOKEN, MergeTable, length_of, merged_token, pair_key, rank_of
from bpe_fast.encoding.merge_workspace import LANE_SYMBOLS, NO_MERGE, MergeWorkspace, load_symbols
from bpe_fast.intrinsics import get, put, smallest_of_32
from bpe_fast.jit import helper, kernel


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
    """Encode `data[start:stop]` to `out[written:]`, and return the new `written`. `work` must have room."""
    symbols = load_symbols(table, work, 0, data, start, stop)
    if symbols > LANE_SYMBOLS:
        return merge_long_piece(table, work, symbols, out, written)
    open_lane(work, 0, symbols)
    merge_lanes(table, work, 1)
    return write_lane(table, work, 0, out, written)


@kernel
def merge_long_piece(
    table: MergeTable, work: MergeWorkspace, symbols: int, out: np.ndarray, written: int
) -> int:
    """Merge the symbols from the second cell on, write their ids to `out`, and return the new `written`.

    Each token stands in its first and its last cell, so both its neighbours are one read away.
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
    """Give `cell` the key of the pair of tokens `left` and `right`."""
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
    """Update the nodes above a changed key, up to the first one that stays the same."""
    for level in range(top):
        lowest = smallest_of_32(work.keys, get(work.levels, level) + (node & ~31))
        node >>= 5
        place, key = get(work.levels, level + 1) + node, lowest & ~31 | node & 31
        if get(work.keys, place) == key:
            break
        put(work.keys, place, key)
