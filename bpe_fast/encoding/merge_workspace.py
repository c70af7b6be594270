"""A piece is merged in this working memory, by the usual rule: join the adjacent pair of lowest rank, the
leftmost on a tie, until no pair has a merge. A merge's rank is its token, unless the model gives ranks.

The piece lies in cells, one for each symbol, between two cells of NO_TOKEN. A token stays in the cell of its
first symbol, so nothing moves. That cell has a key for the pair that starts there: `rank << 5 | cell % 32`.
The smallest of 32 keys thus names both the next merge and its cell, and one vector minimum finds it.

A short piece fits a *lane* of 32 cells (merge_short.py). A long one takes the whole workspace, and gets a
tree of minima above its keys (merge_long.py).
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.encoding.merge_table import MAX_SYMBOLS, NO_TOKEN, MergeTable
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import helper
from bpe_fast.spelling import CODE_ROW, LONGEST_CODE

LANES = 64  # so many short pieces are merged side by side
LANE_CELLS = 32
LANE_SYMBOLS = LANE_CELLS - 2
NO_MERGE = NO_TOKEN << 5  # the key of a cell where no pair can be joined
MAX_LEVELS = 8


class MergeWorkspace(NamedTuple):
    """One thread owns a workspace. It holds either lanes or one long piece."""

    cells: np.ndarray  # int32: a token stands in its first cell, and in a long piece also in its last
    keys: np.ndarray  # int32: one for each cell, then the levels of the tree
    levels: np.ndarray  # int64 [MAX_LEVELS]: where each level starts in `keys`
    merged: np.ndarray  # int32 [LANES * LANE_CELLS]: the token that the pair at a lane's cell would make
    starts: np.ndarray  # int64 [LANES]: a bit for each cell of a lane where a token or a NO_TOKEN starts
    active: np.ndarray  # int64 [LANES]: the lanes that may have a merge left
    lookups: np.ndarray  # int64 [LANES * LANE_CELLS]: the left token, right token and cell of a queued pair


def make_workspace(symbols: int = 0) -> MergeWorkspace:
    """Return a workspace for pieces of up to that many symbols. Pages that stay untouched cost nothing."""
    if symbols > MAX_SYMBOLS:
        raise ValueError(f"{symbols:,} symbols in a row have nowhere to be cut; the limit is {MAX_SYMBOLS:,}")
    cells = max(2 * symbols, 2 * LANES * LANE_CELLS)
    return MergeWorkspace(
        cells=np.empty(cells, np.int32),
        keys=np.empty(cells + cells // 16 + LANE_CELLS * MAX_LEVELS, np.int32),
        levels=np.empty(MAX_LEVELS, np.int64),
        merged=np.empty(LANES * LANE_CELLS, np.int32),
        starts=np.empty(LANES, np.int64),
        active=np.empty(LANES, np.int64),
        lookups=np.empty(LANES * LANE_CELLS, np.int64),
    )


@helper
def has_room(work: MergeWorkspace, symbols: int) -> bool:
    return symbols + 4 <= len(work.cells)


@helper
def load_symbols(
    table: MergeTable, work: MergeWorkspace, lane: int, data: np.ndarray, start: int, stop: int
) -> int:
    """Write the symbols of `data[start:stop]` from the lane's second cell on, and return their number."""
    end = first = lane * LANE_CELLS + 1
    for at in range(start, stop):
        row = get(data, at) * CODE_ROW
        for step in range(LONGEST_CODE):  # copying the whole row needs no branch on the code's length
            put(work.cells, end + step, get(table.codes, row + step))
        end += get(table.codes, row + LONGEST_CODE)
    return end - first
