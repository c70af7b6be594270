"""These kernels run the automaton. They walk forward and note each symbol's state, then back token by token.

Each lookup must wait for the one before. So a section of text is cut, where no token can span the cut, into
lanes whose walks take turns. Lane i reads `text[cuts[i]:cuts[i + 1]]`, and writes its states from
`_first_state(cuts, i)` on.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.encoding.automaton import NEW_TEXT, STATE_SHIFT, Automaton
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, lowest_bit, put, shift_right, store_word
from bpe_fast.jit import helper, kernel
from bpe_fast.spelling import LONGEST_CODE

LANES = 8
STEPS_PER_TURN = 4  # `_columns_of_turn` is written out for this number
LANE_GAP = 8  # a move writes four states, needed or not, so the lanes' states lie this far apart
SECTION_BYTES = 1 << 16  # the states of so many bytes stay in a core's cache
IDS_PER_COPY = 32  # one copy moves 64 bytes
EVEN_BITS = 0x5555555555555555


class _WalkBuffers(NamedTuple):
    text: np.ndarray  # uint16: a section's bytes, with NEW_TEXT before each text
    states: np.ndarray  # uint16: the state after each symbol
    ids: np.ndarray  # uint16, laid out as `states`: lane i's ids run from `firsts[i]` to `ends[i]`
    cuts: np.ndarray  # int64 [LANES + 1], as are the rest: where each lane starts in `text`
    ends: np.ndarray  # the place of each lane's last state
    cursors: np.ndarray  # each lane's state while it walks forward, and its place while it walks back
    firsts: np.ndarray  # the place of each lane's first id so far, since ids are found from last to first


def run_automaton(
    automaton: Automaton, batch: Batch, bos: int, scratch: Scratch
) -> tuple[np.ndarray, np.ndarray]:
    """Encode each text, after `bos` unless that is -1. Return ids, which live in `scratch`, and offsets."""
    size = int(np.diff(batch.offsets).max(initial=0)) + SECTION_BYTES
    symbols = LONGEST_CODE * size + LANES * LANE_GAP + IDS_PER_COPY
    buffers = _WalkBuffers(
        scratch.array("text", size, np.uint16),
        scratch.array("states", symbols, np.uint16),
        scratch.array("lane ids", symbols, np.uint16),
        *np.empty((4, LANES + 1), np.int64),
    )
    ids = scratch.array("ids", LONGEST_CODE * batch.size + batch.texts + IDS_PER_COPY, np.uint16)
    offsets = np.empty_like(batch.offsets)
    _encode(automaton, batch, bos, buffers, ids, offsets)
    return ids[: offsets[-1]], offsets


@kernel
def _encode(
    automaton: Automaton, batch: Batch, bos: int, buffers: _WalkBuffers, ids: np.ndarray, offsets: np.ndarray
) -> None:
    """Fill `ids` and `offsets`, a section of whole texts at a time."""
    taken = finished = 0  # so many texts have been read, and so many have their offset
    written = 0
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
            finished, written = _append_lane(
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
def _step_forward(automaton: Automaton, buffers: _WalkBuffers, lane: int, columns: tuple[int, ...]) -> None:
    """Move a lane over the bytes that have these columns, and note the state after each symbol."""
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
    """Cut the section into lanes. Walk them in turns as far as the shortest goes, then finish each alone."""
    cuts, shortest = buffers.cuts, size
    cuts[0] = 0
    for lane in range(LANES):
        cut = max(cuts[lane], size * (lane + 1) // LANES)
        while 0 < cut < size and automaton.joinable[buffers.text[cut - 1], buffers.text[cut]]:
            cut += 1
        cuts[lane + 1], buffers.ends[lane], buffers.cursors[lane] = cut, _first_state(cuts, lane), 0
        shortest = min(shortest, cut - cuts[lane])
    together = shortest - shortest % STEPS_PER_TURN
    for step in range(0, together, STEPS_PER_TURN):
        for lane in range(LANES):
            _step_forward(
                automaton, buffers, lane, _columns_of_turn(automaton, buffers, get(cuts, lane) + step)
            )
    for lane in range(LANES):
        for at in range(cuts[lane] + together, cuts[lane + 1]):
            _step_forward(automaton, buffers, lane, (_column(automaton, buffers, at),))


@helper
def _step_back(automaton: Automaton, buffers: _WalkBuffers, lane: int, steps: int) -> None:
    """Move a lane back over `steps` tokens, and put their ids in front of those that it has."""
    at, first = get(buffers.cursors, lane), get(buffers.firsts, lane)
    for step in range(steps):
        state = get(buffers.states, at)
        put(buffers.ids, first - step - 1, get(automaton.last_ids, state))
        at -= get(automaton.last_lengths, state)
    put(buffers.cursors, lane, at)
    put(buffers.firsts, lane, first - steps)


@helper
def _walk_back(automaton: Automaton, buffers: _WalkBuffers) -> None:
    """Walk the lanes back in turns until one is near its start, then finish each alone."""
    for lane in range(LANES):
        buffers.cursors[lane] = buffers.firsts[lane] = buffers.ends[lane]
    rounds = 1
    while rounds:
        nearest = buffers.cursors[0]
        for lane in range(LANES):
            nearest = min(nearest, buffers.cursors[lane] - _first_state(buffers.cuts, lane))
        # No lane can pass its first state within so many rounds, so they need no test for that.
        rounds = nearest // (STEPS_PER_TURN * automaton.longest)
        for _ in range(rounds):
            for lane in range(LANES):
                _step_back(automaton, buffers, lane, STEPS_PER_TURN)
    for lane in range(LANES):
        while buffers.cursors[lane] > _first_state(buffers.cuts, lane):
            _step_back(automaton, buffers, lane, 1)


@helper
def _append_lane(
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
        full_bytes = bytes_between(source, at, 0xFF, 0xFF)
        text_starts = full_bytes & (full_bytes >> 1) & EVEN_BITS  # TEXT_START is two bytes of 0xFF
        ordinary_ids = min(lowest_bit(text_starts) >> 1, stop - at)
        at, written = at + ordinary_ids, written + ordinary_ids
        if ordinary_ids < IDS_PER_COPY and at < stop:
            offsets[text] = written
            put(ids, written, bos)
            at, written, text = at + 1, written + (bos >= 0), text + 1
    return text, written
