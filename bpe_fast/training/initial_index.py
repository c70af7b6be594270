"""This module builds the pair index for the first merge: it counts all pairs, then lists their positions."""

import itertools

import numpy as np

from bpe_fast.intrinsics import get, prefetch, put
from bpe_fast.jit import kernel
from bpe_fast.threads import run_on_threads
from bpe_fast.training.cells import Cells
from bpe_fast.training.pair_index import (
    COUNT,
    FIRST,
    KEY,
    LENGTH,
    USED_RECORDS,
    PairIndex,
    find_slot,
    make_index,
    pair_key,
    with_more_slots,
)


def index_symbol_pairs(
    cells: Cells, symbols: int, base_size: int, min_share: float, threads: int
) -> PairIndex:
    """Return the index of cells that hold symbols. It records the pairs that have `min_share` of all pairs.

    There are few symbols, so a counting sort does it. Each thread takes one part of the cells.
    """
    bounds = list(itertools.pairwise(np.linspace(0, len(cells.ids) - 1, threads + 1).astype(int).tolist()))
    tallies = np.zeros((threads, base_size**2, 2), np.int64)

    def count_part(part: int) -> None:
        _count_symbol_pairs(cells, *bounds[part], base_size, tallies[part])

    run_on_threads(count_part, range(threads), threads)
    counts, lengths = tallies.sum(axis=0).T
    min_count = max(1, int(counts.sum(dtype=float) * min_share))

    firsts = np.cumsum(lengths) - lengths
    cursors = firsts + np.cumsum(tallies[:, :, 1], axis=0) - tallies[:, :, 1]
    positions = _empty_positions(symbols)

    def list_part(part: int) -> None:
        _list_symbol_pairs(cells, *bounds[part], base_size, cursors[part], positions)

    run_on_threads(list_part, range(threads), threads)
    lefts, rights = np.divmod(np.arange(base_size**2), base_size)
    records = np.column_stack([lefts << 32 | rights, counts, firsts, lengths])
    return make_index(records[counts >= min_count], 0, positions, int(lengths.sum()), min_count)


def index_token_pairs(cells: Cells, symbols: int, min_share: float) -> PairIndex:
    """Return the index of cells that hold a model's tokens. Their many pairs are counted in a hash table."""
    positions, position = _empty_positions(symbols), 0
    counted = make_index(np.zeros((0, 4), np.int64), 1024, positions, 0, 1)
    while (position := _count_token_pairs(counted, cells, position)) < len(cells.ids) - 1:
        counted = with_more_slots(counted, room=0)
    min_count = max(1, int(counted.records[:, COUNT].sum(dtype=float) * min_share))
    records = counted.records[counted.records[:, COUNT] >= min_count]
    records[:, FIRST] = np.cumsum(records[:, LENGTH])
    index = make_index(records, 0, positions, int(records[:, LENGTH].sum()), min_count)
    _list_token_pairs(index, cells)
    return index


def _empty_positions(symbols: int) -> np.ndarray:
    """Return room for all lists.

    Live positions never outnumber the symbols, and one merge adds at most two thirds as many.
    """
    return np.empty(symbols + symbols * 2 // 3 + 4, np.uint32)


@kernel
def _count_symbol_pairs(cells: Cells, start: int, stop: int, base_size: int, tally: np.ndarray) -> None:
    """Add each pair's weight and number of positions to `tally[left * base_size + right]`."""
    for position in range(start, stop):
        left, right = get(cells.ids, position), get(cells.ids, position + 1)
        if max(left, right) < base_size:
            tally[left * base_size + right, 0] += get(cells.weights, position >> cells.shift)
            tally[left * base_size + right, 1] += 1


@kernel
def _list_symbol_pairs(
    cells: Cells, start: int, stop: int, base_size: int, cursors: np.ndarray, positions: np.ndarray
) -> None:
    """Append each position to its pair's list, which goes on at `cursors[left * base_size + right]`."""
    for position in range(start, stop):
        left, right = get(cells.ids, position), get(cells.ids, position + 1)
        if max(left, right) < base_size:
            cursor = get(cursors, left * base_size + right)
            put(positions, cursor, position)
            prefetch(positions, cursor + 16)
            put(cursors, left * base_size + right, cursor + 1)


@kernel
def _count_token_pairs(index: PairIndex, cells: Cells, start: int) -> int:
    """Count from `start` on, until the table is half full. Return the next position."""
    for position in range(start, len(cells.ids) - 1):
        left, right = get(cells.ids, position), get(cells.ids, position + 1)
        if max(left, right) < cells.separator:
            if index.sizes[USED_RECORDS] == len(index.heap):
                return position
            slot = find_slot(index, pair_key(left, right))
            index.sizes[USED_RECORDS] += index.records[slot, LENGTH] == 0
            index.records[slot, KEY] = pair_key(left, right)
            index.records[slot, COUNT] += get(cells.weights, position >> cells.shift)
            index.records[slot, LENGTH] += 1
    return len(cells.ids) - 1


@kernel
def _list_token_pairs(index: PairIndex, cells: Cells) -> None:
    """Fill each list from its end, to which FIRST points when this begins."""
    for position in range(len(cells.ids) - 2, -1, -1):
        slot = find_slot(index, pair_key(get(cells.ids, position), get(cells.ids, position + 1)))
        if index.records[slot, LENGTH]:
            index.records[slot, FIRST] -= 1
            put(index.positions, index.records[slot, FIRST], position)
