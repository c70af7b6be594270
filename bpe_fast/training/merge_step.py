"""These kernels make one merge of training, at a cost in proportion to its occurrences.

Merging `a b` into `X` turns each `p a b q` into `p X q`. So `p a` and `b q` lose an occurrence, and the new
pairs `p X` and `X q` gain one. The work has three phases:

1. `replace_pair` rewrites the cells, and tallies the neighbours `p` and `q`.
2. `update_counts` moves those tallies from the old pairs to the new ones, and reserves the new pairs' lists.
3. `list_new_pairs` fills those lists.

Before them, `plan_parts` cuts a long list into parts, so that threads can share the first and the last phase.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.intrinsics import get, prefetch, put
from bpe_fast.jit import kernel
from bpe_fast.training.cells import Cells, pair_starts_at
from bpe_fast.training.pair_index import (
    COUNT,
    FIRST,
    LENGTH,
    LOOK_AHEAD,
    USED_POSITIONS,
    PairIndex,
    add_pair,
    find_slot,
    pair_key,
    pair_of,
)

# A tally holds a neighbour's count, its number of positions, and where its new pair's list goes on.
WEIGHT, POSITIONS, CURSOR = range(3)
# A part holds a range of `index.positions`, and its number of distinct neighbours.
BEGIN, END, SEEN = range(3)


class StepWorkspace(NamedTuple):
    """A neighbour is numbered `2 * id` on the left of the new token, and `2 * id + 1` on its right."""

    parts: np.ndarray  # int64 [parts, 3]
    tallies: np.ndarray  # int64 [parts, neighbours, 3]; WEIGHT and POSITIONS are zero between merges
    seen: np.ndarray  # int64 [parts, neighbours + 1]: the distinct neighbours
    neighbour_ids: np.ndarray  # [2 * longest list]: the ids on the left and right of each occurrence


def make_step_workspace(cells: Cells, index: PairIndex, parts: int) -> StepWorkspace:
    neighbours = 2 * (cells.separator + 1)
    return StepWorkspace(
        np.zeros((parts, 3), np.int64),
        np.zeros((parts, neighbours, 3), np.int64),
        np.zeros((parts, neighbours + 1), np.int64),
        np.empty(2 * index.records[:, LENGTH].max(), cells.ids.dtype),  # no later list is longer
    )


@kernel
def plan_parts(
    cells: Cells, index: PairIndex, work: StepWorkspace, slot: int, token: int, parts: int
) -> None:
    """Note the new token's length, and cut the pair's list into `parts` of about equal size.

    A cut lies only between occurrences that are too far apart to read each other's cells.
    """
    left, right = pair_of(index, slot)
    cells.lengths[token] = cells.lengths[left] + cells.lengths[right]
    first, length, positions = index.records[slot, FIRST], index.records[slot, LENGTH], index.positions
    cut, reach = first, 2 * cells.lengths[token]
    for part in range(parts):
        work.parts[part, BEGIN] = cut
        cut = max(cut, first + 1, first + length * (part + 1) // parts)
        while cut < first + length and get(positions, cut) - get(positions, cut - 1) <= reach:
            cut += 1
        work.parts[part, END] = cut


@kernel
def replace_pair(
    cells: Cells, index: PairIndex, work: StepWorkspace, slot: int, token: int, part: int
) -> None:
    """Replace the pair at each of the part's positions where it still starts. Shrink the part to those."""
    left, right = pair_of(index, slot)
    ids, positions, tally, seen = cells.ids, index.positions, work.tallies[part], work.seen[part]
    left_length, length, first = cells.lengths[left], cells.lengths[token], index.records[slot, FIRST]
    kept, end, distinct = work.parts[part, BEGIN], work.parts[part, END], 0
    for entry in range(kept, end):
        upcoming = get(positions, min(entry + LOOK_AHEAD, end - 1))
        prefetch(ids, upcoming)
        prefetch(cells.weights, upcoming >> cells.shift)
        position = get(positions, entry)
        if not pair_starts_at(cells, position, left, right, left_length):
            continue
        put(ids, position, token)
        put(ids, position + left_length, token)
        put(ids, position + length - 1, token)
        before, after = get(ids, position - 1), get(ids, position + length)
        if after == left and get(ids, position + length + left_length) == right:
            after = cells.separator  # that occurrence is next, and will find this one on its left
        put(positions, kept, position)
        put(work.neighbour_ids, 2 * (kept - first), before)
        put(work.neighbour_ids, 2 * (kept - first) + 1, after)
        kept += 1
        weight = get(cells.weights, position >> cells.shift)
        for neighbour in (2 * before, 2 * after + 1):
            put(seen, distinct, neighbour)
            distinct += tally[neighbour, POSITIONS] == 0
            tally[neighbour, WEIGHT] += weight
            tally[neighbour, POSITIONS] += 1
    work.parts[part, END], work.parts[part, SEEN] = kept, distinct


@kernel
def update_counts(
    cells: Cells, index: PairIndex, work: StepWorkspace, slot: int, token: int, parts: int
) -> None:
    """Empty the tallies into the index. Each CURSOR becomes the start of a new list, or -1 for no list."""
    left, right = pair_of(index, slot)
    tallies = work.tallies
    for first_part in range(parts):
        for neighbour in work.seen[first_part, : work.parts[first_part, SEEN]]:
            weight, other = 0, neighbour >> 1
            for part in range(first_part, parts):
                weight += tallies[part, neighbour, WEIGHT]
            if weight == 0:  # an earlier part saw it too
                continue
            listed = weight >= index.min_count and other != cells.separator
            first = cursor = index.sizes[USED_POSITIONS]
            for part in range(first_part, parts):
                tallies[part, neighbour, CURSOR] = cursor if listed else -1
                cursor += tallies[part, neighbour, POSITIONS]
                tallies[part, neighbour, WEIGHT] = tallies[part, neighbour, POSITIONS] = 0
            if neighbour & 1:  # it is on the right
                lost, gained = pair_key(right, other), pair_key(token, other)
            else:  # if it is the new token itself, the old pair began with that token's right half
                lost, gained = pair_key(right if other == token else other, left), pair_key(other, token)
            lost_slot = find_slot(index, lost)
            if index.records[lost_slot, LENGTH]:
                index.records[lost_slot, COUNT] -= weight
            if listed:
                add_pair(index, gained, weight, first, cursor - first)
                index.sizes[USED_POSITIONS] = cursor
    index.records[slot, COUNT] = 0


@kernel
def list_new_pairs(cells: Cells, index: PairIndex, work: StepWorkspace, slot: int, part: int) -> None:
    """Add each of the part's occurrences to the lists of the two new pairs that it belongs to."""
    positions, tally, first = index.positions, work.tallies[part], index.records[slot, FIRST]
    for entry in range(work.parts[part, BEGIN], work.parts[part, END]):
        position = get(positions, entry)
        before = get(work.neighbour_ids, 2 * (entry - first))
        after = get(work.neighbour_ids, 2 * (entry - first) + 1)
        before_start = position - get(cells.lengths, before)
        for neighbour, start in ((2 * before, before_start), (2 * after + 1, position)):
            cursor = tally[neighbour, CURSOR]
            if cursor >= 0:
                put(positions, cursor, start)
                tally[neighbour, CURSOR] = cursor + 1
