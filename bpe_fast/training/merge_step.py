"""One merge of training, at a cost in proportion to its occurrences.

A merge has three phases. `replace_pair` rewrites the cells and tallies the new token's neighbours.
`update_counts` moves those tallies from the old pairs to the new ones, and reserves the new lists.
`list_new_pairs` fills the lists. A long list is cut into parts, and threads share the first and last phase.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.intrinsics import get, prefetch, put
from bpe_fast.jit import helper, kernel
from bpe_fast.training.cells import Cells, pair_starts_at
from bpe_fast.training.pair_index import (
    COUNT,
    FIRST,
    KEY,
    LENGTH,
    LOOK_AHEAD,
    POOL_USED,
    PairIndex,
    add_pair,
    find_slot,
    pair_key,
)

WEIGHT, POSITIONS, CURSOR = range(3)  # a tally's columns
BEGIN, END, SEEN = range(3)  # a part's columns


class Workspace(NamedTuple):
    """A neighbour is numbered `2 * id` on the left of the new token, and `2 * id + 1` on its right."""

    parts: np.ndarray  # int64 [parts, 3]: a range of the pool, and how many distinct neighbours it has
    tallies: np.ndarray  # int64 [parts, neighbours, 3]; WEIGHT and POSITIONS are zero between merges
    seen: np.ndarray  # int64 [parts, neighbours + 1]: the distinct neighbours
    beside: np.ndarray  # [2 * longest list]: the ids on the left and right of each occurrence


def make_workspace(cells: Cells, index: PairIndex, parts: int) -> Workspace:
    neighbours = 2 * (cells.separator + 1)
    return Workspace(
        np.zeros((parts, 3), np.int64),
        np.zeros((parts, neighbours, 3), np.int64),
        np.zeros((parts, neighbours + 1), np.int64),
        np.empty(2 * index.records[:, LENGTH].max(), cells.ids.dtype),  # no later list is longer
    )


@helper
def pair_in(index: PairIndex, slot: int) -> tuple[int, int]:
    return index.records[slot, KEY] >> 32, index.records[slot, KEY] & 0xFFFFFFFF


@kernel
def plan_parts(cells: Cells, index: PairIndex, work: Workspace, slot: int, token: int, parts: int) -> None:
    """Cut the pair's list where two occurrences are too far apart to read each other's cells."""
    left, right = pair_in(index, slot)
    cells.lengths[token] = cells.lengths[left] + cells.lengths[right]
    first, length, pool = index.records[slot, FIRST], index.records[slot, LENGTH], index.pool
    cut = first
    for part in range(parts):
        work.parts[part, BEGIN] = cut
        cut = max(cut, first + 1, first + length * (part + 1) // parts)
        while cut < first + length and get(pool, cut) - get(pool, cut - 1) <= 2 * cells.lengths[token]:
            cut += 1
        work.parts[part, END] = cut


@kernel
def replace_pair(cells: Cells, index: PairIndex, work: Workspace, slot: int, token: int, part: int) -> None:
    """Merge the part's live occurrences, and shrink the part to them."""
    left, right = pair_in(index, slot)
    ids, pool, tally, seen = cells.ids, index.pool, work.tallies[part], work.seen[part]
    left_length, length, first = cells.lengths[left], cells.lengths[token], index.records[slot, FIRST]
    kept, end, distinct = work.parts[part, BEGIN], work.parts[part, END], 0
    for entry in range(kept, end):
        coming = get(pool, min(entry + LOOK_AHEAD, end - 1))
        prefetch(ids, coming)
        prefetch(cells.weights, coming >> cells.shift)
        position = get(pool, entry)
        if not pair_starts_at(cells, position, left, right, left_length):
            continue
        put(ids, position, token)
        put(ids, position + left_length, token)
        put(ids, position + length - 1, token)
        before, after = get(ids, position - 1), get(ids, position + length)
        if after == left and get(ids, position + length + left_length) == right:
            after = cells.separator  # that occurrence is next, and will find this one on its left
        put(pool, kept, position)
        put(work.beside, 2 * (kept - first), before)
        put(work.beside, 2 * (kept - first) + 1, after)
        kept += 1
        weight = get(cells.weights, position >> cells.shift)
        for neighbour in (2 * before, 2 * after + 1):
            put(seen, distinct, neighbour)
            distinct += tally[neighbour, POSITIONS] == 0
            tally[neighbour, WEIGHT] += weight
            tally[neighbour, POSITIONS] += 1
    work.parts[part, END], work.parts[part, SEEN] = kept, distinct


@kernel
def update_counts(cells: Cells, index: PairIndex, work: Workspace, slot: int, token: int, parts: int) -> None:
    """Empty the tallies into the index. Each CURSOR becomes a place in the pool, or -1 for no list."""
    left, right = pair_in(index, slot)
    tallies = work.tallies
    for first_part in range(parts):
        for neighbour in work.seen[first_part, : work.parts[first_part, SEEN]]:
            weight, other = 0, neighbour >> 1
            for part in range(first_part, parts):
                weight += tallies[part, neighbour, WEIGHT]
            if weight == 0:  # an earlier part saw it too
                continue
            listed = weight >= index.floor and other != cells.separator
            first = cursor = index.sizes[POOL_USED]
            for part in range(first_part, parts):
                tallies[part, neighbour, CURSOR] = cursor if listed else -1
                cursor += tallies[part, neighbour, POSITIONS]
                tallies[part, neighbour, WEIGHT] = tallies[part, neighbour, POSITIONS] = 0
            if neighbour & 1:
                lost, gained = pair_key(right, other), pair_key(token, other)
            else:
                lost, gained = pair_key(right if other == token else other, left), pair_key(other, token)
            lost_slot = find_slot(index, lost)
            if index.records[lost_slot, LENGTH]:
                index.records[lost_slot, COUNT] -= weight
            if listed:
                add_pair(index, gained, weight, first, cursor - first)
                index.sizes[POOL_USED] = cursor
    index.records[slot, COUNT] = 0


@kernel
def list_new_pairs(cells: Cells, index: PairIndex, work: Workspace, slot: int, part: int) -> None:
    pool, tally, first = index.pool, work.tallies[part], index.records[slot, FIRST]
    for entry in range(work.parts[part, BEGIN], work.parts[part, END]):
        position = get(pool, entry)
        before, after = get(work.beside, 2 * (entry - first)), get(work.beside, 2 * (entry - first) + 1)
        for neighbour, start in (
            (2 * before, position - get(cells.lengths, before)),
            (2 * after + 1, position),
        ):
            cursor = tally[neighbour, CURSOR]
            if cursor >= 0:
                put(pool, cursor, start)
                tally[neighbour, CURSOR] = cursor + 1
