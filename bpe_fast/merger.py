"""Applying the merges to one piece, in order, in time linear in its length.

The piece lies in cells as in training (see `cells`). Each adjacent pair that some merge joins waits under
that merge's token, and the lowest token goes first. A merge only creates pairs for later merges.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import aligned_zeros
from bpe_fast.intrinsics import (
    as_variable,
    get,
    highest_bit,
    lowest_bit,
    prefetch,
    put,
    shift_right,
    smallest_of_32,
    without_lowest_bit,
    wrapping_multiply,
)
from bpe_fast.jit import helper, kernel
from bpe_fast.model import ID_BITS, MAX_TOKENS, Model
from bpe_fast.piece_keys import GOLDEN
from bpe_fast.spelling import ROW

NO_TOKEN = MAX_TOKENS  # also the id of the cells before and after the piece
FEW_SYMBOLS = 30  # up to here, scanning all pairs for the lowest is quicker than keeping queues
LANES, LANE = 64, 32  # short pieces that are merged side by side, and the cells of each
MAX_SYMBOLS = 2**29  # queue nodes are numbered in int32


class Rules(NamedTuple):
    codes: np.ndarray  # Spelling.table
    table: np.ndarray  # int64 [slots]: left, right and token in one word, or -1; open addressing
    shift: int  # turns a hash into a slot
    parts: np.ndarray  # int64 [2 * merges]: left and right
    base_size: int
    lengths: np.ndarray  # int32 [tokens], in symbols
    ids: np.ndarray  # [tokens]: what to write for each token


class Bench(NamedTuple):
    """One thread's working memory. Between pieces, every queue is empty."""

    cells: np.ndarray  # int32 [symbols + 4]
    waiting: np.ndarray  # int32 [LANES * LANE]: `token << 5 | position` at each position of a lane
    starts: np.ndarray  # int64 [LANES]: a bit for each cell of a lane where a token starts
    active: np.ndarray  # int64 [LANES]: the lanes that may have a merge left
    questions: np.ndarray  # int64 [LANES * LANE]: left, right and cell in one word
    nodes: np.ndarray  # int32 [2 * 3 * symbols]: a position and the next node of its queue
    queues: np.ndarray  # int32 [2 * tokens]: first and last node; the last is 0 if there is none
    busy: np.ndarray  # int64: a bit for each queue with nodes
    busy_words: np.ndarray  # int64: a bit for each word of `busy` that is not 0


def make_rules(model: Model, dtype: np.dtype) -> Rules:
    bits = (3 * len(model.merges) + 16).bit_length()
    lengths = np.minimum(model.totals(1), MAX_SYMBOLS).astype(np.int32)
    table, parts, spelling = aligned_zeros(1 << bits), model.merges.ravel(), model.spelling
    table[:] = -1
    rules = Rules(spelling.table, table, 64 - bits, parts, spelling.size, lengths, model.ids.astype(dtype))
    _fill_table(rules)
    return rules


def make_bench(rules: Rules, symbols: int) -> Bench:
    tokens = len(rules.ids)
    return Bench(
        np.empty(symbols + 4, np.int32),
        np.empty(LANES * LANE, np.int32),
        np.empty(LANES, np.int64),
        np.empty(LANES, np.int64),
        np.empty(LANES * LANE, np.int64),
        np.empty(6 * symbols + 4, np.int32),
        np.zeros(2 * tokens, np.int32),
        np.zeros(tokens // 64 + 1, np.int64),
        np.zeros(tokens // 64**2 + 1, np.int64),
    )


@helper
def _home_slot(rules: Rules, pair: int) -> int:
    return shift_right(wrapping_multiply(pair, GOLDEN), rules.shift)


@helper
def _find_slot(rules: Rules, pair: int) -> int:
    slot = _home_slot(rules, pair)
    while (
        get(rules.table, slot) >> ID_BITS ^ pair > 0
    ):  # neither this pair nor empty, in one predictable test
        slot = (slot + 1) & (len(rules.table) - 1)
    return slot


@helper
def _merged(rules: Rules, pair: int) -> int:
    """The token that the pair makes, or NO_TOKEN."""
    return get(rules.table, _find_slot(rules, pair)) & NO_TOKEN


@helper
def _pair(left: int, right: int) -> int:
    return left << ID_BITS | right


@kernel
def _fill_table(rules: Rules) -> None:
    for merge in range(len(rules.parts) // 2):
        pair = _pair(rules.parts[2 * merge], rules.parts[2 * merge + 1])
        slot = _find_slot(rules, pair)
        if rules.table[slot] < 0:  # a repeated merge finds nothing left to join
            rules.table[slot] = pair << ID_BITS | rules.base_size + merge


@helper
def _spell(rules: Rules, cells: np.ndarray, first: int, data: np.ndarray, start: int, stop: int) -> int:
    """Lay the piece out after `cells[first]`, between two NO_TOKEN. Returns the second's distance from it."""
    end = first + 1
    for at in range(start, stop):
        row = get(data, at) * ROW
        for step in range(3):
            put(cells, end + step, get(rules.codes, row + step))
        end += get(rules.codes, row + 3)
    cells[first] = cells[end] = NO_TOKEN
    return end - first


@kernel
def merge_piece(
    rules: Rules, bench: Bench, data: np.ndarray, start: int, stop: int, out: np.ndarray, written: int
) -> int:
    """Encode `data[start:stop]`, which must fit the bench, to `out[written:]`. Returns the new `written`."""
    if stop - start <= FEW_SYMBOLS and load_lane(rules, bench, 0, data, start, stop):
        merge_lanes(rules, bench, as_variable(1))
        return write_lane(rules, bench, 0, out, written)
    cells, position = bench.cells, 1
    end = _spell(rules, cells, 0, data, start, stop)
    _merge_by_queues(rules, bench, end)
    while position < end:
        put(out, written, get(rules.ids, get(cells, position)))
        written += 1
        position += get(rules.lengths, get(cells, position))
    return written


@helper
def load_lane(rules: Rules, bench: Bench, lane: int, data: np.ndarray, start: int, stop: int) -> bool:
    """Take a piece of at most FEW_SYMBOLS bytes. Returns False if it has more symbols than that."""
    cells, first = bench.cells, lane * LANE
    end = _spell(rules, cells, first, data, start, stop)
    if end - 1 > FEW_SYMBOLS:
        return False
    bench.starts[lane], bench.active[lane] = (2 << end) - 1, lane
    for position in range(LANE):
        put(bench.waiting, first + position, NO_TOKEN << 5)
    return True


@helper
def _ask(rules: Rules, bench: Bench, asked: int, cell: int, left: int, right: int) -> int:
    """Note that the pair at `cell` is to be looked up, and have its slot fetched meanwhile."""
    prefetch(rules.table, _home_slot(rules, _pair(left, right)))
    put(bench.questions, asked, _pair(left, right) << ID_BITS | cell)
    return asked + 1


@kernel
def merge_lanes(rules: Rules, bench: Bench, lanes: int) -> None:
    """A merge needs the lookups of the last one, in a large table. So a round makes one in every lane."""
    cells, waiting, asked = bench.cells, bench.waiting, 0
    for lane in range(lanes):
        for cell in range(lane * LANE + 1, lane * LANE + highest_bit(bench.starts[lane]) - 1):
            asked = _ask(rules, bench, asked, cell, get(cells, cell), get(cells, cell + 1))
    while asked:
        for question in bench.questions[:asked]:
            put(waiting, question & NO_TOKEN, _merged(rules, question >> ID_BITS) << 5 | question & 31)
        asked = unfinished = 0
        for lane in bench.active[:lanes]:
            first, starts = lane * LANE, get(bench.starts, lane)
            best = smallest_of_32(waiting, first)
            token, position = best >> 5, best & 31
            if token == NO_TOKEN:
                continue
            right = lowest_bit(starts & -2 << position)
            starts ^= 1 << right
            before, after = highest_bit(starts & ~(-1 << position)), lowest_bit(starts & -2 << position)
            put(cells, first + position, token)
            put(waiting, first + right, NO_TOKEN << 5)
            asked = _ask(rules, bench, asked, first + before, get(cells, first + before), token)
            asked = _ask(rules, bench, asked, first + position, token, get(cells, first + after))
            put(bench.starts, lane, starts)
            put(bench.active, unfinished, lane)
            unfinished += 1
        lanes = unfinished


@helper
def write_lane(rules: Rules, bench: Bench, lane: int, out: np.ndarray, written: int) -> int:
    starts = bench.starts[lane] ^ (1 | 1 << highest_bit(bench.starts[lane]))
    while starts:
        put(out, written, get(rules.ids, get(bench.cells, lane * LANE + lowest_bit(starts))))
        starts, written = without_lowest_bit(starts), written + 1
    return written


@helper
def _join(rules: Rules, cells: np.ndarray, position: int, token: int) -> tuple[int, int, int]:
    """Write the token. Returns where its left neighbour starts, and what it makes with each neighbour."""
    after = position + get(rules.lengths, token)
    put(cells, position + get(rules.lengths, get(cells, position)), token)
    put(cells, position, token)
    put(cells, after - 1, token)
    neighbour = get(cells, position - 1)
    before = position - get(rules.lengths, min(neighbour, len(rules.lengths) - 1))
    return (
        max(before, 0),
        _merged(rules, _pair(neighbour, token)),
        _merged(rules, _pair(token, get(cells, after))),
    )


@helper
def _enqueue(bench: Bench, node: int, position: int, token: int) -> int:
    """Queue `position` under `token` in `node`, and return the next free node."""
    if token == NO_TOKEN:
        return node
    put(bench.nodes, node, position)
    put(bench.nodes, node + 1, 0)
    last = get(bench.queues, 2 * token + 1)
    if last:
        put(bench.nodes, last + 1, node)
    else:
        put(bench.queues, 2 * token, node)
        bench.busy[token >> 6] |= 1 << (token & 63)
        bench.busy_words[token >> 12] |= 1 << (token >> 6 & 63)
    put(bench.queues, 2 * token + 1, node)
    return node + 2


@helper
def _merge_by_queues(rules: Rules, bench: Bench, end: int) -> None:
    """One merge fills a queue from left to right, so `aaa` joins its first two symbols, as it must."""
    cells, free = bench.cells, 2
    for position in range(1, end - 1):
        free = _enqueue(
            bench, free, position, _merged(rules, _pair(get(cells, position), get(cells, position + 1)))
        )
    for group in range(len(bench.busy_words)):
        while bench.busy_words[group]:
            word = group << 6 | lowest_bit(bench.busy_words[group])
            token = word << 6 | lowest_bit(bench.busy[word])
            left = rules.parts[2 * (token - rules.base_size)]
            right = rules.parts[2 * (token - rules.base_size) + 1]
            node = get(bench.queues, 2 * token)
            while node:
                position, node = get(bench.nodes, node), get(bench.nodes, node + 1)
                if get(cells, position) == left and get(cells, position + get(rules.lengths, left)) == right:
                    before, on_left, on_right = _join(rules, cells, position, token)
                    free = _enqueue(bench, _enqueue(bench, free, before, on_left), position, on_right)
            put(bench.queues, 2 * token + 1, 0)
            bench.busy[word] ^= 1 << (token & 63)
            if bench.busy[word] == 0:
                bench.busy_words[group] ^= 1 << (word & 63)
