"""Encoding without a split, as one table lookup for each symbol.

A sequence of tokens is the encoding of its text exactly when each token encodes to itself and each two
neighbours encode to those same two; call such neighbours compatible. So every prefix of a text has one last
token. A state holds that token and the partly matched tokens that were compatible with the last token before
their start. On the next symbol exactly one of those, or a new one-symbol token, completes. Walking forward
notes the state after each symbol, and walking back by token lengths reads off the encoding.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast import reference
from bpe_fast.batch import Batch, Scratch
from bpe_fast.intrinsics import copy_bytes, get, put
from bpe_fast.jit import kernel
from bpe_fast.model import Model
from bpe_fast.spelling import ROW

MAX_BITS = 2**15  # the symbols of all tokens together
MAX_STATES = 2**14
NO_ID = 2**16 - 1  # stands before each text where no BOS is wanted
LANES = 8  # independent walks in one loop, which hide each other's wait for memory


class Automaton(NamedTuple):
    """State 0 is the start. One more symbol than the spelling has starts a text, and leads there."""

    codes: np.ndarray  # Spelling.table
    moves: np.ndarray  # uint16 [symbols + 1, states], flat
    last_ids: np.ndarray  # uint16 [states]
    last_lengths: np.ndarray  # uint16 [states]
    joinable: np.ndarray  # bool [symbols + 1, symbols + 1]


def bytes_that_repay_building(model: Model) -> float:
    """Roughly the text that the piece cache encodes in the time of `build_automaton`."""
    bits = int(model.totals(1).sum())
    if bits > MAX_BITS or model.ids.max() >= NO_ID:
        return float("inf")
    return model.size * model.spelling.size * (16 + bits / 200)


def build_automaton(model: Model) -> Automaton | None:
    """Returns None if there are too many states.

    A set of partly matched tokens is an integer with a bit for each symbol of each token, so one shift
    advances them all.
    """
    base_size, merges = model.spelling.size, [(left, right) for left, right in model.merges.tolist()]
    spellings = reference.vocab(merges, base_size)
    first_bits, token_ending_at, bits_of_symbol, bit = [], {}, [0] * base_size, 1
    for token, spelling in enumerate(spellings):
        first_bits.append(bit)
        for symbol in spelling:
            bits_of_symbol[symbol] |= bit
            bit <<= 1
        token_ending_at[bit.bit_length() - 1] = token
    last_bits = (sum(first_bits) | bit) >> 1
    possible, may_follow = _compatible_tokens(merges, first_bits)

    states, numbers, rows = [(possible, -1)], {}, []
    for expected, _ in states:  # grows as it is walked
        row = []
        for symbol_bits in bits_of_symbol:
            matched = expected & symbol_bits
            if matched not in numbers:
                numbers[matched] = len(states)
                complete = matched & last_bits
                token = token_ending_at[complete.bit_length()]
                states.append(((matched ^ complete) << 1 | may_follow[token], token))
            row.append(numbers[matched])
        rows.append([*row, 0])
        if len(states) > MAX_STATES:
            return None

    last_tokens = [token for _, token in states[1:]]
    return Automaton(
        model.spelling.table,
        np.array(rows, np.uint16).T.ravel(),
        np.array([NO_ID, *model.ids[last_tokens]], np.uint16),
        np.array([1, *(len(spellings[token]) for token in last_tokens)], np.uint16),
        np.pad(model.joinable_symbols(), (0, 1)),
    )


def _compatible_tokens(merges: list[tuple[int, int]], bits: list[int]) -> tuple[int, list[int]]:
    """The set of tokens that encode to themselves, and for each token the set of those that may follow it.

    Two tokens clash if some merge would join the end of the first to the start of the second before either
    had been used up within its own token.
    """
    base_size = len(bits) - len(merges)
    starting_with = list(bits)
    robbed_by = {}  # for each merge: the tokens whose start is its right half when its turn comes
    for token in reversed(range(base_size, len(bits))):
        left, right = merges[token - base_size]
        starting_with[left] |= starting_with[token]
        robbed_by[token] = starting_with[right]

    clashes, possible = [0] * base_size, sum(bits[:base_size])
    for token, (left, right) in enumerate(merges, base_size):
        if possible & bits[left] and possible & bits[right] and not clashes[left] & bits[right]:
            possible |= bits[token]
        clashes.append(clashes[right])
        clashes[left] |= robbed_by[token]
    return possible, [possible & ~clash for clash in clashes]


def run_automaton(automaton: Automaton, batch: Batch, bos: int, scratch: Scratch) -> tuple[np.ndarray, np.ndarray]:
    """Encode each text after `bos`, an id that no text produces. Returns ids and offsets."""
    symbols = scratch.array("symbols", 3 * batch.size + batch.texts + ROW, np.uint16)
    size = _spell(automaton.codes, batch, len(automaton.joinable) - 1, symbols)
    states, lanes = scratch.array("states", size + 1, np.uint16), np.empty((3, LANES + 1), np.int64)
    last_ids = automaton.last_ids.copy()
    last_ids[0] = bos
    _walk(automaton._replace(last_ids=last_ids), symbols[:size], states, lanes[0], lanes[1], lanes[2])
    ids = np.concatenate([symbols[lanes[2, lane] : lanes[0, lane + 1]] for lane in range(LANES)])
    return ids, np.append(np.flatnonzero(ids == bos), len(ids))


@kernel
def _spell(codes: np.ndarray, batch: Batch, text_start: int, symbols: np.ndarray) -> int:
    size = 0
    for text in range(len(batch.offsets) - 1):
        put(symbols, size, text_start)
        size += 1
        for at in range(batch.offsets[text], batch.offsets[text + 1]):
            row = get(batch.data, at) * ROW
            copy_bytes(symbols, size, codes, row, 8)
            size += get(codes, row + 3)
    return size


@kernel
def _walk(
    automaton: Automaton,
    symbols: np.ndarray,
    states: np.ndarray,
    cuts: np.ndarray,
    cursors: np.ndarray,
    firsts: np.ndarray,
) -> None:
    """Encode in place. Lane i covers `symbols[cuts[i]:cuts[i + 1]]`, and its ids end up from `firsts[i]` on.

    `states[at]` is the state before `symbols[at]`. Lanes are cut where no token can span.
    """
    size, state_count = len(symbols), len(automaton.last_ids)
    cuts[0], shortest = 0, size
    for lane in range(LANES):
        cut = max(cuts[lane], size * (lane + 1) // LANES)
        while 0 < cut < size and automaton.joinable[symbols[cut - 1], symbols[cut]]:
            cut += 1
        cuts[lane + 1] = cursors[lane] = firsts[lane] = cut
        shortest = min(shortest, cut - cuts[lane])
        states[cuts[lane]] = 0

    for step in range(shortest):
        for lane in range(LANES):
            at = get(cuts, lane) + step
            put(states, at + 1, get(automaton.moves, get(symbols, at) * state_count + get(states, at)))
    for lane in range(LANES):
        for at in range(cuts[lane] + shortest, cuts[lane + 1]):
            put(states, at + 1, get(automaton.moves, get(symbols, at) * state_count + get(states, at)))

    walking = True
    while walking:
        walking = False
        for lane in range(LANES):
            at = get(cursors, lane)
            if at > get(cuts, lane):
                state, first = get(states, at), get(firsts, lane) - 1
                put(symbols, first, get(automaton.last_ids, state))
                put(cursors, lane, at - get(automaton.last_lengths, state))
                put(firsts, lane, first)
                walking = True
