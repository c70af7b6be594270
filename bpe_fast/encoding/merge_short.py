"""These kernels merge many short pieces side by side. merge_workspace.py describes the lanes and cells.

Within one piece, each merge must wait for the table lookups of the one before. So a round makes one merge in
every lane and queues the new pairs, and then does all their lookups. The waits for memory overlap.

To use the lanes, load each one's symbols and call `open_lane`, then `merge_lanes` once, then `write_lane`.
"""

import numpy as np

from bpe_fast.encoding.merge_table import NO_TOKEN, MergeTable, home_slot, merged_token, pair_key, rank_of
from bpe_fast.encoding.merge_workspace import LANE_CELLS, NO_MERGE, MergeWorkspace
from bpe_fast.intrinsics import (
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

CELL_MASK = (1 << ID_BITS) - 1  # the low bits of a queued lookup are its cell


@helper
def open_lane(work: MergeWorkspace, lane: int, symbols: int) -> None:
    """Prepare a lane whose cells from the second on hold at most LANE_SYMBOLS symbols."""
    first = lane * LANE_CELLS
    put(work.cells, first, NO_TOKEN)
    put(work.cells, first + symbols + 1, NO_TOKEN)
    put(work.starts, lane, (1 << (symbols + 2)) - 1)
    put(work.active, lane, lane)
    for position in range(LANE_CELLS):
        put(work.keys, first + position, NO_MERGE)


@helper
def _queue_lookup(
    table: MergeTable, work: MergeWorkspace, queued: int, cell: int, left: int, right: int
) -> int:
    """Queue the lookup of the pair at `cell`, and start to fetch its slot. Return the queue's new length.

    A pair with one of the lane's two ends needs none. It is overwritten, which takes no branch.
    """
    pair, is_inside = pair_key(left, right), max(left, right) != NO_TOKEN
    prefetch(table.slots, home_slot(table, pair) * is_inside)
    put(work.keys, cell, NO_MERGE)
    put(work.lookups, queued, pair << ID_BITS | cell)
    return queued + is_inside


@helper
def _set_pair(table: MergeTable, work: MergeWorkspace, cell: int, token: int) -> None:
    put(work.merged, cell, token)
    put(work.keys, cell, rank_of(table, token) << 5 | cell & 31)


@kernel
def merge_lanes(table: MergeTable, work: MergeWorkspace, lanes: int) -> None:
    """Merge the first `lanes` lanes. Between rounds, only the keys of the queued pairs are out of date."""
    cells, keys, queued = work.cells, work.keys, 0
    for lane in range(lanes):
        for cell in range(lane * LANE_CELLS + 1, lane * LANE_CELLS + highest_bit(work.starts[lane]) - 1):
            left, right = get(cells, cell), get(cells, cell + 1)
            if len(table.symbol_pairs):
                _set_pair(table, work, cell, get(table.symbol_pairs, left << 8 | right))
            else:
                queued = _queue_lookup(table, work, queued, cell, left, right)
    while lanes:
        for lookup in work.lookups[:queued]:
            _set_pair(table, work, lookup & CELL_MASK, merged_token(table, lookup >> ID_BITS))
        queued = unfinished = 0
        for lane in work.active[:lanes]:
            first, starts = lane * LANE_CELLS, get(work.starts, lane)
            best = smallest_of_32(keys, first)
            if best >= NO_MERGE:
                continue
            left = best & 31
            token, right = get(work.merged, first + left), _next_start(starts, left)
            starts ^= 1 << right
            before = first + _previous_start(starts, left)
            after = first + _next_start(starts, left)
            put(cells, first + left, token)
            put(keys, first + right, NO_MERGE)
            queued = _queue_lookup(table, work, queued, before, get(cells, before), token)
            queued = _queue_lookup(table, work, queued, first + left, token, get(cells, after))
            prefetch(table.ids, token)
            put(work.starts, lane, starts)
            put(work.active, unfinished, lane)
            unfinished += 1
        lanes = unfinished


@helper
def _next_start(starts: int, position: int) -> int:
    """Return the first set bit above `position`."""
    return lowest_bit(starts & (-2 << position))


@helper
def _previous_start(starts: int, position: int) -> int:
    """Return the last set bit below `position`."""
    return highest_bit(starts & ~(-1 << position))


@helper
def write_lane(table: MergeTable, work: MergeWorkspace, lane: int, out: np.ndarray, written: int) -> int:
    """Write the ids of a merged lane to `out[written:]`, and return the new `written`."""
    both_ends = 1 | 1 << highest_bit(work.starts[lane])  # these two cells hold NO_TOKEN
    starts = work.starts[lane] ^ both_ends
    while starts:
        put(out, written, get(table.ids, get(work.cells, lane * LANE_CELLS + lowest_bit(starts))))
        starts, written = without_lowest_bit(starts), written + 1
    return written
