"""For each pair of tokens: how often it occurs, where, and which pair is the commonest.

A pair's occurrences all appear at one moment, when the later of its tokens is made. So its positions are
one sorted list that is written once, and its count can only fall. Positions and heap entries that have gone
stale are skipped when met. Pairs that start out rarer than a floor are not recorded at all.
"""

import itertools
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import aligned_zeros
from bpe_fast.intrinsics import get, prefetch, put, shift_right, wrapping_multiply
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import GOLDEN
from bpe_fast.threads import share_work
from bpe_fast.training.cells import Cells, pair_starts_at

KEY, COUNT, FIRST, LENGTH = range(4)  # a record's columns; LENGTH is 0 in an empty one
RECORDS, HEAP_SIZE, POOL_USED = range(3)  # the index's sizes
LOOK_AHEAD = 24


class PairIndex(NamedTuple):
    records: np.ndarray  # int64 [slots, 4], open addressing, at most half full
    shift: int  # turns a hash into a slot
    heap: np.ndarray  # int64 [slots / 2, 2]: KEY, and a COUNT that may be too high; the best comes first
    pool: np.ndarray  # uint32; a pair's positions are `pool[FIRST : FIRST + LENGTH]`
    sizes: np.ndarray  # int64 [3]
    floor: int


@helper
def pair_key(left: int, right: int) -> int:
    """Keys sort as (left, right) does, which settles ties."""
    return left << 32 | right


@helper
def find_slot(index: PairIndex, key: int) -> int:
    """Return the slot of the pair's record, or the empty slot where it belongs."""
    slot = shift_right(wrapping_multiply(key, GOLDEN), index.shift)
    while index.records[slot, LENGTH] and index.records[slot, KEY] != key:
        slot = (slot + 1) & (len(index.records) - 1)
    return slot


@helper
def _ranks_before(count: int, key: int, other_count: int, other_key: int) -> bool:
    return (count > other_count) | ((count == other_count) & (key < other_key))


@helper
def add_pair(index: PairIndex, key: int, count: int, first: int, length: int) -> None:
    records, heap, slot = index.records, index.heap, find_slot(index, key)
    records[slot, KEY], records[slot, COUNT] = key, count
    records[slot, FIRST], records[slot, LENGTH] = first, length
    node = index.sizes[HEAP_SIZE]
    index.sizes[RECORDS] += 1
    index.sizes[HEAP_SIZE] += 1
    while node and _ranks_before(count, key, heap[(node - 1) >> 1, COUNT], heap[(node - 1) >> 1, KEY]):
        parent = (node - 1) >> 1
        heap[node, KEY], heap[node, COUNT] = heap[parent, KEY], heap[parent, COUNT]
        node = parent
    heap[node, KEY], heap[node, COUNT] = key, count


@helper
def best_slot(index: PairIndex) -> int:
    """Return the slot of the commonest pair, or -1 if no recorded pair reaches the floor."""
    heap = index.heap
    while index.sizes[HEAP_SIZE]:
        key = heap[0, KEY]
        slot = find_slot(index, key)
        count = index.records[slot, COUNT]
        if count == heap[0, COUNT]:
            return slot
        if count < index.floor:
            index.sizes[HEAP_SIZE] -= 1
            key, count = heap[index.sizes[HEAP_SIZE], KEY], heap[index.sizes[HEAP_SIZE], COUNT]
        node, size = 0, index.sizes[HEAP_SIZE]
        while 2 * node + 1 < size:
            child = 2 * node + 1
            other = min(child + 1, size - 1)
            child += _ranks_before(heap[other, COUNT], heap[other, KEY], heap[child, COUNT], heap[child, KEY])
            if not _ranks_before(heap[child, COUNT], heap[child, KEY], count, key):
                break
            heap[node, KEY], heap[node, COUNT] = heap[child, KEY], heap[child, COUNT]
            node = child
        heap[node, KEY], heap[node, COUNT] = key, count
    return -1


def index_symbol_pairs(cells: Cells, symbols: int, base_size: int, rarity: float, threads: int) -> PairIndex:
    """Index freshly spelled cells. The floor is `rarity` times the number of pairs."""
    bounds = list(itertools.pairwise(np.linspace(0, len(cells.ids) - 1, threads + 1).astype(int).tolist()))
    tallies = np.zeros((threads, base_size**2, 2), np.int64)
    parts = range(threads)
    share_work(lambda part: _tally(cells, *bounds[part], base_size, tallies[part]), parts, threads)
    counts, lengths = tallies.sum(axis=0).T
    floor = max(1, int(counts.sum(dtype=float) * rarity))

    firsts = np.cumsum(lengths) - lengths
    cursors = firsts + np.cumsum(tallies[:, :, 1], axis=0) - tallies[:, :, 1]
    pool = _empty_pool(symbols)
    share_work(lambda part: _list(cells, *bounds[part], base_size, cursors[part], pool), parts, threads)
    lefts, rights = np.divmod(np.arange(base_size**2), base_size)
    records = np.column_stack([lefts << 32 | rights, counts, firsts, lengths])
    return _build(records[counts >= floor], 0, pool, int(lengths.sum()), floor)


def index_token_pairs(cells: Cells, symbols: int, rarity: float) -> PairIndex:
    """Do the same for cells of so many distinct symbols that their pairs must be counted in a hash table."""
    pool, position = _empty_pool(symbols), 0
    counted = _build(np.zeros((0, 4), np.int64), 1024, pool, 0, 1)
    while (position := _count_pairs(counted, cells, position)) < len(cells.ids) - 1:
        counted = with_more_slots(counted, room=0)
    floor = max(1, int(counted.records[:, COUNT].sum(dtype=float) * rarity))
    records = counted.records[counted.records[:, COUNT] >= floor]
    records[:, FIRST] = np.cumsum(records[:, LENGTH])
    index = _build(records, 0, pool, int(records[:, LENGTH].sum()), floor)
    _list_pairs(index, cells)
    return index


def _empty_pool(symbols: int) -> np.ndarray:
    """Live positions never outnumber the symbols, and one merge adds at most two thirds as many."""
    return np.empty(symbols + symbols * 2 // 3 + 4, np.uint32)


@kernel
def _count_pairs(index: PairIndex, cells: Cells, start: int) -> int:
    """Count from `start` on, until the table is half full. Return the next position."""
    for position in range(start, len(cells.ids) - 1):
        left, right = get(cells.ids, position), get(cells.ids, position + 1)
        if max(left, right) < cells.separator:
            if index.sizes[RECORDS] == len(index.heap):
                return position
            slot = find_slot(index, pair_key(left, right))
            index.sizes[RECORDS] += index.records[slot, LENGTH] == 0
            index.records[slot, KEY] = pair_key(left, right)
            index.records[slot, COUNT] += get(cells.weights, position >> cells.shift)
            index.records[slot, LENGTH] += 1
    return len(cells.ids) - 1


@kernel
def _list_pairs(index: PairIndex, cells: Cells) -> None:
    """Fill each list from its end, to which FIRST points when this begins."""
    for position in range(len(cells.ids) - 2, -1, -1):
        slot = find_slot(index, pair_key(get(cells.ids, position), get(cells.ids, position + 1)))
        if index.records[slot, LENGTH]:
            index.records[slot, FIRST] -= 1
            put(index.pool, index.records[slot, FIRST], position)


@kernel
def needs_slots(index: PairIndex, slot: int, token: int) -> bool:
    """Return whether merging this pair into `token` may make more new pairs than there is room for."""
    return index.sizes[RECORDS] + 2 * min(index.records[slot, LENGTH], token + 1) > len(index.heap)


@kernel
def needs_pool(index: PairIndex, slot: int) -> bool:
    return index.sizes[POOL_USED] + min(2 * index.records[slot, LENGTH], len(index.pool) * 2 // 5) > len(
        index.pool
    )


def with_more_slots(index: PairIndex, room: int) -> PairIndex:
    live = index.records[index.records[:, COUNT] >= index.floor]
    return _build(live, room, index.pool, index.sizes[POOL_USED], index.floor)


def _build(records: np.ndarray, room: int, pool: np.ndarray, pool_used: int, floor: int) -> PairIndex:
    bits = (4 * len(records) + 2 * room + 16).bit_length()
    table, heap = aligned_zeros(4 << bits).reshape(-1, 4), np.empty((1 << bits - 1, 2), np.int64)
    index = PairIndex(table, 64 - bits, heap, pool, np.array([0, 0, pool_used], np.int64), floor)
    _add_pairs(index, np.ascontiguousarray(records))
    return index


def drop_stale_positions(index: PairIndex, cells: Cells, threads: int) -> None:
    """Make room in the pool."""
    slots = np.flatnonzero(index.records[:, COUNT] >= index.floor)
    slots = slots[np.argsort(index.records[slots, FIRST])]
    work = np.cumsum(index.records[slots, LENGTH])
    shares = np.split(slots, np.searchsorted(work, np.linspace(0, work[-1], 4 * threads)[1:-1]))
    share_work(lambda share: _filter_lists(index, cells, share), shares, threads)
    _close_gaps(index, slots)


@kernel
def _tally(cells: Cells, start: int, stop: int, base_size: int, tally: np.ndarray) -> None:
    """Add each pair's weight and number of positions to `tally[left * base_size + right]`."""
    for position in range(start, stop):
        left, right = get(cells.ids, position), get(cells.ids, position + 1)
        if max(left, right) < base_size:
            tally[left * base_size + right, 0] += get(cells.weights, position >> cells.shift)
            tally[left * base_size + right, 1] += 1


@kernel
def _list(cells: Cells, start: int, stop: int, base_size: int, cursors: np.ndarray, pool: np.ndarray) -> None:
    for position in range(start, stop):
        left, right = get(cells.ids, position), get(cells.ids, position + 1)
        if max(left, right) < base_size:
            cursor = get(cursors, left * base_size + right)
            put(pool, cursor, position)
            prefetch(pool, cursor + 16)
            put(cursors, left * base_size + right, cursor + 1)


@kernel
def _add_pairs(index: PairIndex, records: np.ndarray) -> None:
    for row in range(len(records)):
        add_pair(index, records[row, KEY], records[row, COUNT], records[row, FIRST], records[row, LENGTH])


@kernel
def _filter_lists(index: PairIndex, cells: Cells, slots: np.ndarray) -> None:
    records, pool = index.records, index.pool
    for slot in slots:
        left, right = records[slot, KEY] >> 32, records[slot, KEY] & 0xFFFFFFFF
        kept = first = records[slot, FIRST]
        stop, left_length = first + records[slot, LENGTH], cells.lengths[left]
        for entry in range(first, stop):
            prefetch(cells.ids, get(pool, min(entry + LOOK_AHEAD, stop - 1)))
            position = get(pool, entry)
            put(pool, kept, position)
            kept += pair_starts_at(cells, position, left, right, left_length)
        records[slot, LENGTH] = kept - first


@kernel
def _close_gaps(index: PairIndex, slots: np.ndarray) -> None:
    """Move the lists of `slots`, which are in pool order, to the front of the pool."""
    used = 0
    for slot in slots:
        first, length = index.records[slot, FIRST], index.records[slot, LENGTH]
        for step in range(length):
            put(index.pool, used + step, get(index.pool, first + step))
        index.records[slot, FIRST] = used
        used += length
    index.sizes[POOL_USED] = used
