"""Encoding without a split, as one table lookup for each byte: building the table.

A sequence of tokens is the encoding of its text exactly when each token encodes to itself and each two
neighbours encode to those same two; call such neighbours compatible. So every prefix of a text has one last
token. A state holds that token and the partly matched tokens that were compatible with the last token before
their start. On the next symbol exactly one of those, or a new one-symbol token, completes. Walking forward
notes the state after each symbol, and walking back by token lengths reads off the encoding.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast import reference
from bpe_fast.model import Model

MAX_MERGES = 1024  # more would take longer to build than they save
MAX_BITS = 2**14  # the symbols of all tokens together
MAX_STATES = 2**14
TEXT_START = 2**16 - 1  # the id of state 0
NEW_TEXT = 256  # read like a byte, before each text; it leads to state 0
STATE_SHIFT = 48


class Automaton(NamedTuple):
    """One move reads a whole byte, which may be several symbols.

    It is one word: the state after each symbol in 16 bits, and at the top the last state again. A byte's
    column is where its moves start, chosen so that its two lowest bits are the byte's number of symbols.
    """

    columns: np.ndarray  # int64 [NEW_TEXT + 1]; bytes with one code share a column
    moves: np.ndarray  # int64, at column + state
    last_ids: np.ndarray  # uint16 [states]
    last_lengths: np.ndarray  # uint16 [states], in symbols
    longest: int  # of those
    joinable: np.ndarray  # bool [NEW_TEXT + 1, NEW_TEXT + 1]: can a token span these two bytes?


def tokens_that_fit(model: Model) -> int:
    """Return how many of the model's first tokens to build an automaton for."""
    within_bits = int(
        np.searchsorted(np.cumsum(model.totals(1)[: MAX_MERGES + model.spelling.size]), MAX_BITS)
    )
    return max(within_bits, model.spelling.size)


def bytes_that_repay_building(model: Model) -> float:
    """Return roughly the text that the piece cache encodes in the time of `build_automaton`."""
    if model.ids.max() >= TEXT_START:
        return float("inf")
    return model.size * model.spelling.size * (4 + int(model.totals(1).sum()) / 800)


def build_automaton(model: Model) -> Automaton | None:
    """Return None if there are too many states.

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
        *_moves_by_byte(np.array(rows, np.int64).T, model.spelling.codes),
        np.array([TEXT_START, *model.ids[last_tokens]], np.uint16),
        np.array([1, *(len(spellings[token]) for token in last_tokens)], np.uint16),
        max(map(len, spellings)),
        np.pad(model.joinable_bytes, (0, 1)),
    )


def _moves_by_byte(
    by_symbol: np.ndarray, codes: tuple[tuple[int, ...], ...]
) -> tuple[np.ndarray, np.ndarray]:
    """`by_symbol[symbol, state]` is the next state. Its last row is for NEW_TEXT."""
    new_text, state_count = (len(by_symbol) - 1,), by_symbol.shape[1]
    byte_codes = [*codes, *[new_text] * (NEW_TEXT + 1 - len(codes))]
    stride = (state_count // 4 + 2) * 4
    columns = {code: number * stride + len(code) for number, code in enumerate(dict.fromkeys(byte_codes))}
    moves = np.zeros(len(columns) * stride, np.int64)
    for code, column in columns.items():
        state, own_moves = np.arange(state_count), moves[column : column + state_count]
        for place, symbol in enumerate(code):
            state = by_symbol[symbol, state]
            own_moves |= state << 16 * place
        own_moves |= state << STATE_SHIFT
    return np.array([columns[code] for code in byte_codes], np.int64), moves


def _compatible_tokens(merges: list[tuple[int, int]], bits: list[int]) -> tuple[int, list[int]]:
    """Return the set of tokens that encode to themselves, and for each token those that may follow it.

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
