"""The pair index knows how often each pair of tokens occurs, where, and which pair is the commonest.

A pair's occurrences all appear at one moment, when the later of its two tokens is made. So its positions are
one sorted list that is written once, and its count can only fall. Later merges destroy some occurrences, but
the lists and the heap are not corrected then: a stale position or count is noticed when it is next read.

A pair that starts out rarer than `min_count` is not recorded at all, which saves most of the bookkeeping.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import aligned_zeros
from bpe_fast.intrinsics import get, prefetch, put, shift_right, wrapping_multiply
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import GOLDEN
from bpe_fast.threads import run_on_threads
from bpe_fast.training.cells import Cells, pair_starts_at

# A record holds a pair's key and count, and the place and length of its list. LENGTH is 0 in an empty one.
KEY, COUNT, FIRST, LENGTH = range(4)
USED_RECORDS, HEAP_SIZE, USED_POSITIONS = range(3)
LOOK_AHEAD = 24  # a loop over a list fetches the cells of the position this far ahead


class PairIndex(NamedTuple):
    records: np.ndarray  # int64 [slots, 4], open addressing, at most half full
    shift: int  # turns a hash into a slot
    heap: np.ndarray  # int64 [slots / 2, 2]: KEY, and a COUNT that may be too high; the best comes first
    positions: np.ndarray  # uint32: all the lists; a pair's is `positions[FIRST : FIRST + LENGTH]`
    sizes: np.ndarray  # int64 [3]: USED_RECORDS, HEAP_SIZE and USED_POSITIONS
    min_count: int


@helper
def pair_key(left: int, right: int) -> int:
    """Return the pair as one number. Keys sort as (left, right) does, which settles ties."""
    return left << 32 | right


@helper
def pair_of(index: PairIndex, slot: int) -> tuple[int, int]:
    """Return the left and right token of the record in `slot`."""
    return index.records[slot, KEY] >> 32, index.records[slot, KEY] & 0xFFFFFFFF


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
    """Record a new pair, and sift it up the heap."""
    records, heap, slot = index.records, index.heap, find_slot(index, key)
    records[slot, KEY], records[slot, COUNT] = key, count
    records[slot, FIRST], records[slot, LENGTH] = first, length
    node = index.sizes[HEAP_SIZE]
    index.sizes[USED_RECORDS] += 1
    index.sizes[HEAP_SIZE] += 1
    while node and _ranks_before(count, key, heap[(node - 1) >> 1, COUNT], heap[(node - 1) >> 1, KEY]):
        parent = (node - 1) >> 1
        heap[node, KEY], heap[node, COUNT] = heap[parent, KEY], heap[parent, COUNT]
        node = parent
    heap[node, KEY], heap[node, COUNT] = key, count


@helper
def best_slot(index: PairIndex) -> int:
    """Return the slot of the commonest pair, or -1 if no recorded pair reaches `min_count`.

    Counts only fall. So if the count at the top of the heap is still right, that pair is the commonest.
    Otherwise the pair is sifted down with its true count, or dropped if it has become too rare.
    """
    heap = index.heap
    while index.sizes[HEAP_SIZE]:
        key = heap[0, KEY]
        slot = find_slot(index, key)
        count = index.records[slot, COUNT]
        if count == heap[0, COUNT]:
            return slot
        if count < index.min_count:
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


@kernel
def needs_slots(index: PairIndex, slot: int, token: int) -> bool:
    """Return whether merging this pair into `token` may make more new pairs than there is room for."""
    return index.sizes[USED_RECORDS] + 2 * min(index.records[slot, LENGTH], token + 1) > len(index.heap)


@kernel
def needs_positions(index: PairIndex, slot: int) -> bool:
    """Return whether merging this pair may list more new positions than there is room for.

    Each occurrence makes two new pairs, but one merge never lists more than two fifths of `positions`.
    """
    most_new = min(2 * index.records[slot, LENGTH], len(index.positions) * 2 // 5)
    return index.sizes[USED_POSITIONS] + most_new > len(index.positions)


def with_more_slots(index: PairIndex, room: int) -> PairIndex:
    """Return the index without the pairs that have become too rare, and with `room` for more pairs."""
    live = index.records[index.records[:, COUNT] >= index.min_count]
    return make_index(live, room, index.positions, index.sizes[USED_POSITIONS], index.min_count)


def make_index(
    records: np.ndarray, room: int, positions: np.ndarray, used_positions: int, min_count: int
) -> PairIndex:
    """Return an index of these records, with room for as many again and `room` more."""
    bits = (4 * len(records) + 2 * room + 16).bit_length()
    table, heap = aligned_zeros(4 << bits).reshape(-1, 4), np.empty((1 << bits - 1, 2), np.int64)
    index = PairIndex(
        table, 64 - bits, heap, positions, np.array([0, 0, used_positions], np.int64), min_count
    )
    _add_pairs(index, np.ascontiguousarray(records))
    return index


def drop_stale_positions(index: PairIndex, cells: Cells, threads: int) -> None:
    """Make room in `index.positions`, by dropping the occurrences that merges have destroyed."""
    slots = np.flatnonzero(index.records[:, COUNT] >= index.min_count)
    slots = slots[np.argsort(index.records[slots, FIRST])]
    ends = np.cumsum(index.records[slots, LENGTH])
    shares = np.split(slots, np.searchsorted(ends, np.linspace(0, ends[-1], 4 * threads)[1:-1]))
    run_on_threads(lambda share: _filter_lists(index, cells, share), shares, threads)
    _close_gaps(index, slots)


@kernel
def _add_pairs(index: PairIndex, records: np.ndarray) -> None:
    for row in range(len(records)):
        add_pair(index, records[row, KEY], records[row, COUNT], records[row, FIRST], records[row, LENGTH])


@kernel
def _filter_lists(index: PairIndex, cells: Cells, slots: np.ndarray) -> None:
    """Shrink the list of each of `slots` to the positions where its pair still starts."""
    records, positions = index.records, index.positions
    for slot in slots:
        left, right = pair_of(index, slot)
        kept = first = records[slot, FIRST]
        stop, left_length = first + records[slot, LENGTH], cells.lengths[left]
        for entry in range(first, stop):
            prefetch(cells.ids, get(positions, min(entry + LOOK_AHEAD, stop - 1)))
            position = get(positions, entry)
            put(positions, kept, position)
            kept += pair_starts_at(cells, position, left, right, left_length)
        records[slot, LENGTH] = kept - first


@kernel
def _close_gaps(index: PairIndex, slots: np.ndarray) -> None:
    """Move the lists of `slots`, which are sorted by FIRST, to the front of `index.positions`."""
    used = 0
    for slot in slots:
        first, length = index.records[slot, FIRST], index.records[slot, LENGTH]
        for step in range(length):
            put(index.positions, used + step, get(index.positions, first + step))
        index.records[slot, FIRST] = used
        used += length
    index.sizes[USED_POSITIONS] = used
