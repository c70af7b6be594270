"""Running the automaton: forward over the bytes, noting each symbol's state, then back by token lengths.

Each lookup waits for the one before. So a section of text is cut, where no token can span, into lanes whose
walks take turns. Lane i reads `text[cuts[i]:cuts[i + 1]]` and owns the states from `_first_state(cuts, i)`
on.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.encoding.automaton import NEW_TEXT, STATE_SHIFT, Automaton
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, lowest_bit, put, shift_right, store_word
from bpe_fast.jit import helper, kernel
from bpe_fast.spelling import LONGEST_CODE

LANES = 8
STEPS = 4  # that a lane takes in its turn; see `_columns_of_turn`
LANE_GAP = 8  # a move writes four states, needed or not
SECTION_BYTES = 1 << 16  # so that the states stay in a core's cache
COPIED = 32  # ids in 64 bytes
EVEN_BITS = 0x5555555555555555


class _WalkBuffers(NamedTuple):
    text: np.ndarray  # uint16: a section's bytes, with NEW_TEXT before each text
    states: np.ndarray  # uint16: the state after each symbol
    ids: np.ndarray  # uint16, laid out as `states`: lane i's ids run from `firsts[i]` to `ends[i]`
    cuts: np.ndarray  # this and the rest: int64 [LANES + 1]
    ends: np.ndarray  # the place of each lane's last state
    cursors: np.ndarray
    firsts: np.ndarray


def run_automaton(
    automaton: Automaton, batch: Batch, bos: int, scratch: Scratch
) -> tuple[np.ndarray, np.ndarray]:
    """Encode each text, after `bos` unless that is -1. Return ids, which live in `scratch`, and offsets."""
    size = int(np.diff(batch.offsets).max(initial=0)) + SECTION_BYTES
    spelled = LONGEST_CODE * size + LANES * LANE_GAP + COPIED
    arrays = (
        scratch.array(name, length, np.uint16)
        for name, length in (("text", size), ("states", spelled), ("lane ids", spelled))
    )
    ids = scratch.array("ids", LONGEST_CODE * batch.size + batch.texts + COPIED, np.uint16)
    offsets = np.empty_like(batch.offsets)
    _encode(automaton, batch, bos, _WalkBuffers(*arrays, *np.empty((4, LANES + 1), np.int64)), ids, offsets)
    return ids[: offsets[-1]], offsets


@kernel
def _encode(
    automaton: Automaton, batch: Batch, bos: int, buffers: _WalkBuffers, ids: np.ndarray, offsets: np.ndarray
) -> None:
    taken = finished = written = 0  # texts, texts, ids
    while taken < len(offsets) - 1:
        size = 0
        while size < SECTION_BYTES and taken < len(offsets) - 1:
            start, length = batch.offsets[taken], batch.offsets[taken + 1] - batch.offsets[taken]
            put(buffers.text, size, NEW_TEXT)
            for step in range(length):
                put(buffers.text, size + 1 + step, get(batch.data, start + step))
            size, taken = size + 1 + length, taken + 1
        _walk_forward(automaton, buffers, size)
        _walk_back(automaton, buffers)
        for lane in range(LANES):
            finished, written = _gather(
                buffers.ids, buffers.firsts[lane], buffers.ends[lane], bos, ids, written, offsets, finished
            )
    offsets[-1] = written


@helper
def _first_state(cuts: np.ndarray, lane: int) -> int:
    return LONGEST_CODE * cuts[lane] + LANE_GAP * lane


@helper
def _column(automaton: Automaton, buffers: _WalkBuffers, at: int) -> int:
    return get(automaton.columns, get(buffers.text, at))


@helper
def _columns_of_turn(automaton: Automaton, buffers: _WalkBuffers, at: int) -> tuple[int, ...]:
    """Read all four at once, since on some processors a load waits for the address of each earlier store."""
    return (
        _column(automaton, buffers, at),
        _column(automaton, buffers, at + 1),
        _column(automaton, buffers, at + 2),
        _column(automaton, buffers, at + 3),
    )


@helper
def _advance(automaton: Automaton, buffers: _WalkBuffers, lane: int, columns: tuple[int, ...]) -> None:
    end = get(buffers.ends, lane)
    state = get(buffers.cursors, lane)
    for column in columns:
        move = get(automaton.moves, column + state)
        store_word(buffers.states, end + 1, move)
        end, state = end + (column & 3), shift_right(move, STATE_SHIFT)
    put(buffers.ends, lane, end)
    put(buffers.cursors, lane, state)


@helper
def _walk_forward(automaton: Automaton, buffers: _WalkBuffers, size: int) -> None:
    cuts, shortest = buffers.cuts, size
    cuts[0] = 0
    for lane in range(LANES):
        cut = max(cuts[lane], size * (lane + 1) // LANES)
        while 0 < cut < size and automaton.joinable[buffers.text[cut - 1], buffers.text[cut]]:
            cut += 1
        cuts[lane + 1], buffers.ends[lane], buffers.cursors[lane] = cut, _first_state(cuts, lane), 0
        shortest = min(shortest, cut - cuts[lane])
    together = shortest - shortest % STEPS
    for step in range(0, together, STEPS):
        for lane in range(LANES):
            _advance(automaton, buffers, lane, _columns_of_turn(automaton, buffers, get(cuts, lane) + step))
    for lane in range(LANES):
        for at in range(cuts[lane] + together, cuts[lane + 1]):
            _advance(automaton, buffers, lane, (_column(automaton, buffers, at),))


@helper
def _retreat(automaton: Automaton, buffers: _WalkBuffers, lane: int, steps: int) -> None:
    at, first = get(buffers.cursors, lane), get(buffers.firsts, lane)
    for step in range(steps):
        state = get(buffers.states, at)
        put(buffers.ids, first - step - 1, get(automaton.last_ids, state))
        at -= get(automaton.last_lengths, state)
    put(buffers.cursors, lane, at)
    put(buffers.firsts, lane, first - steps)


@helper
def _walk_back(automaton: Automaton, buffers: _WalkBuffers) -> None:
    for lane in range(LANES):
        buffers.cursors[lane] = buffers.firsts[lane] = buffers.ends[lane]
    rounds = 1
    while rounds:
        nearest = buffers.cursors[0]
        for lane in range(LANES):
            nearest = min(nearest, buffers.cursors[lane] - _first_state(buffers.cuts, lane))
        rounds = nearest // (STEPS * automaton.longest)  # no lane can reach its first state within so many
        for _ in range(rounds):
            for lane in range(LANES):
                _retreat(automaton, buffers, lane, STEPS)
    for lane in range(LANES):
        while buffers.cursors[lane] > _first_state(buffers.cuts, lane):
            _retreat(automaton, buffers, lane, 1)


@helper
def _gather(
    source: np.ndarray,
    at: int,
    stop: int,
    bos: int,
    ids: np.ndarray,
    written: int,
    offsets: np.ndarray,
    text: int,
) -> tuple[int, int]:
    """Append `source[at:stop]` to `ids`, noting where texts start. Return the new `text` and `written`."""
    while at < stop:
        copy_bytes(ids, written, source, at, 64)
        marks = bytes_between(source, at, 0xFF, 0xFF)
        plain = min(lowest_bit(marks & marks >> 1 & EVEN_BITS) >> 1, stop - at)  # ids before a TEXT_START
        at, written = at + plain, written + plain
        if plain < COPIED and at < stop:
            offsets[text] = written
            put(ids, written, bos)
            at, written, text = at + 1, written + (bos >= 0), text + 1
    return text, written
