"""This module applies a model's late merges to the tokens that its early merges left.

Merges apply in order, so encoding can stop after any of them and go on by another method. The early merges
are those that stay within words, or those that fit the automaton. Their tokens are cut into short windows,
between two tokens that no late merge can join. Each window is then merged as a piece would be.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.encoding.merge_long import merge_long_piece
from bpe_fast.encoding.merge_short import merge_lanes, open_lane, write_lane
from bpe_fast.encoding.merge_table import MergeTable, make_table, pair_key
from bpe_fast.encoding.merge_workspace import LANE_CELLS, LANE_SYMBOLS, LANES, MergeWorkspace, has_room
from bpe_fast.intrinsics import get, put, shift_right, wrapping_multiply
from bpe_fast.jit import helper, kernel
from bpe_fast.model import Model
from bpe_fast.piece_keys import GOLDEN


class LateMerges(NamedTuple):
    table: MergeTable
    joinable: np.ndarray  # uint8, by a hash of two early tokens: 0 if no late merge can join them
    shift: int  # turns a hash into an index


def make_late_merges(model: Model, first_token: int, dtype: np.dtype) -> LateMerges:
    """Return the tables for the merges that make `first_token` and all later tokens."""
    merges = model.merges[first_token - model.spelling.size :]
    bits = (16 * len(merges) + 16).bit_length()
    late = LateMerges(make_table(model, dtype, first_token), np.zeros(1 << bits, np.uint8), 64 - bits)
    _mark_joinable(late, merges, np.repeat(np.arange(model.size), 2).reshape(-1, 2))
    return late


@helper
def _joinable_index(late: LateMerges, left: int, right: int) -> int:
    return shift_right(wrapping_multiply(pair_key(left, right), GOLDEN), late.shift)


@helper
def _joinable_before(late: LateMerges, tokens: np.ndarray, at: int) -> int:
    return get(late.joinable, _joinable_index(late, get(tokens, at - 1), get(tokens, at)))


@kernel
def _mark_joinable(late: LateMerges, merges: np.ndarray, ends: np.ndarray) -> None:
    """Mark the two early tokens that meet in each merge. `ends[token]` becomes its first and last one."""
    for merge in range(len(merges)):
        token, left, right = len(ends) - len(merges) + merge, merges[merge, 0], merges[merge, 1]
        ends[token, 0], ends[token, 1] = ends[left, 0], ends[right, 1]
        late.joinable[_joinable_index(late, ends[left, 1], ends[right, 0])] = 1


@helper
def _window_end(late: LateMerges, tokens: np.ndarray, start: int, stop: int) -> int:
    """Return the last cut that leaves a window short enough for a lane, or else the first one after that."""
    end = min(start + LANE_SYMBOLS, stop)
    while start < end < stop and _joinable_before(late, tokens, end):
        end -= 1
    if end == start:
        end += LANE_SYMBOLS
        while end < stop and _joinable_before(late, tokens, end):
            end += 1
    return end


@helper
def _load_tokens(work: MergeWorkspace, lane: int, tokens: np.ndarray, start: int, stop: int) -> None:
    for step in range(stop - start):
        put(work.cells, lane * LANE_CELLS + 1 + step, get(tokens, start + step))


@kernel
def apply_late_merges(
    late: LateMerges,
    work: MergeWorkspace,
    tokens: np.ndarray,
    offsets: np.ndarray,
    bos: int,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> int:
    """Write each text's ids, after `bos` unless that is -1.

    Return their number, or minus the length of a window that `work` has no room for.
    """
    written = 0
    for text in range(len(offsets) - 1):
        out_offsets[text] = written
        put(out, written, bos)
        written += bos >= 0
        start, stop, lanes = offsets[text], offsets[text + 1], 0
        while start < stop:
            end = _window_end(late, tokens, start, stop)
            is_long = end - start > LANE_SYMBOLS
            if not is_long:
                _load_tokens(work, lanes, tokens, start, end)
                open_lane(work, lanes, end - start)
                lanes += 1
            if is_long or lanes == LANES or end == stop:
                merge_lanes(late.table, work, lanes)
                for lane in range(lanes):
                    written = write_lane(late.table, work, lane, out, written)
                lanes = 0
            if is_long:
                if not has_room(work, end - start):
                    return -(end - start)
                _load_tokens(work, 0, tokens, start, end)
                written = merge_long_piece(late.table, work, end - start, out, written)
            start = end
    out_offsets[-1] = written
    return written
