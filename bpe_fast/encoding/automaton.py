"""This module builds an automaton that encodes a text with no split, by one table lookup for each byte.

Call two tokens compatible if their joined text encodes to those same two tokens. A sequence of tokens is the
encoding of its text exactly when each token encodes to itself and all neighbours are compatible. It follows
that an encoding without its last token is the encoding of the shorter text. So it is enough to know the last
token of each prefix of the text: walking back from the end, by the lengths of those tokens, reads off all.

A state holds the last token of the prefix so far. It also holds the candidates for later last tokens: each
token that is partly matched, and is compatible with the last token before its start. On the next symbol,
exactly one candidate is complete, and it is the new last token. automaton_walk.py runs the automaton.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast import reference
from bpe_fast.model import Model

MAX_MERGES = 1024  # more would take longer to build than they save
MAX_TOTAL_SYMBOLS = 2**14  # in all tokens together; a set of candidates has a bit for each
MAX_STATES = 2**14
TEXT_START = 2**16 - 1  # state 0 has this in the place of a last token's id
NEW_TEXT = 256  # this is read like a byte before each text, and leads to state 0
STATE_SHIFT = 48


class Automaton(NamedTuple):
    """One move reads a whole byte, which may be several symbols.

    A move is one int64. It holds the state after each symbol in 16 bits, and the last state again from
    STATE_SHIFT on. A byte's column is where its moves start. It is chosen so that its two lowest bits are the
    byte's number of symbols.
    """

    columns: np.ndarray  # int64 [NEW_TEXT + 1]; bytes with one code share a column
    moves: np.ndarray  # int64, at column + state
    last_ids: np.ndarray  # uint16 [states]
    last_lengths: np.ndarray  # uint16 [states], in symbols
    longest: int  # the most symbols in any token
    joinable: np.ndarray  # bool [NEW_TEXT + 1, NEW_TEXT + 1]: can a token span these two bytes?


def tokens_that_fit(model: Model) -> int:
    """Return how many of the model's first tokens to build an automaton for."""
    lengths = model.totals(1)[: MAX_MERGES + model.spelling.size]
    fitting = int(np.searchsorted(np.cumsum(lengths), MAX_TOTAL_SYMBOLS))
    return max(fitting, model.spelling.size)


def bytes_that_repay_building(model: Model) -> float:
    """Return about how many bytes the piece cache encodes in the time that `build_automaton` takes."""
    if model.ids.max() >= TEXT_START:
        return float("inf")
    return model.size * model.spelling.size * (4 + int(model.totals(1).sum()) / 800)


def build_automaton(model: Model) -> Automaton | None:
    """Return the model's automaton, or None if it has too many states.

    A set of candidates is a Python integer with a bit for each symbol of each token. A set bit says that this
    symbol is expected next. So an AND keeps the candidates that match a symbol, and a shift advances them.
    """
    base_size, merges = model.spelling.size, [(left, right) for left, right in model.merges.tolist()]
    spellings = reference.vocab(merges, base_size)
    first_bits = []  # for each token, the bit of its first symbol
    token_ending_at = {}  # each token, by the `bit_length` of its last symbol's bit
    bits_of_symbol = [0] * base_size  # for each symbol, all the bits that stand for it
    bit = 1
    for token, spelling in enumerate(spellings):
        first_bits.append(bit)
        for symbol in spelling:
            bits_of_symbol[symbol] |= bit
            bit <<= 1
        token_ending_at[bit.bit_length() - 1] = token
    last_bits = (sum(first_bits) | bit) >> 1
    reachable, may_follow = _compatible_tokens(merges, first_bits)

    # This is a breadth-first search: the loop appends to the list that it walks.
    states = [(reachable, -1)]  # the candidates and the last token
    state_numbers: dict[int, int] = {}
    rows = []
    for expected, _ in states:
        row = []
        for symbol_bits in bits_of_symbol:
            matched = expected & symbol_bits
            if matched not in state_numbers:
                state_numbers[matched] = len(states)
                complete = matched & last_bits
                token = token_ending_at[complete.bit_length()]
                states.append(((matched ^ complete) << 1 | may_follow[token], token))
            row.append(state_numbers[matched])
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
    """Return an Automaton's `columns` and `moves`.

    `by_symbol[symbol, state]` is the next state. Its last row is for NEW_TEXT.
    """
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

    A set of tokens is the sum of their `bits`. Two tokens clash if some merge would join the end of the first
    to the start of the second, before either part had been merged within its own token.
    """
    base_size = len(bits) - len(merges)
    starting_with = list(bits)
    starting_with_right_half = {}  # for each merge, the tokens that start so when it is that merge's turn
    for token in reversed(range(base_size, len(bits))):
        left, right = merges[token - base_size]
        starting_with[left] |= starting_with[token]
        starting_with_right_half[token] = starting_with[right]

    clashes, reachable = [0] * base_size, sum(bits[:base_size])
    for token, (left, right) in enumerate(merges, base_size):
        if reachable & bits[left] and reachable & bits[right] and not clashes[left] & bits[right]:
            reachable |= bits[token]
        clashes.append(clashes[right])
        clashes[left] |= starting_with_right_half[token]
    return reachable, [reachable & ~clash for clash in clashes]
