"""The hash tables of pieces all use these keys. A key is two int64, called `low` and `high`.

A piece of up to 15 bytes is its own key, with its length in the last byte. A longer piece's key is a hash and
the length, so a table must compare its bytes too. Only a long piece has a negative `high`.
"""

import numpy as np

from bpe_fast.intrinsics import load_word, shift_right, wrapping_multiply
from bpe_fast.jit import helper

SHORT_PIECE = 15
LONG = -1 << 56  # these bits are set in the `high` of a long piece
GOLDEN = -0x61C8864680B583EB  # 2**64 / golden ratio: multiplying by it moves entropy into the high bits
# For each length of a short piece, these masks keep its bytes in `low` and in `high`.
_BYTE_MASKS = np.array(
    [[(1 << 8 * min(max(length - skip, 0), 8)) - 1 for skip in (0, 8)] for length in range(16)], np.uint64
).view(np.int64)


@helper
def short_key(data: np.ndarray, start: int, length: int) -> tuple[int, int]:
    """Return the key of a short piece. Reading 16 bytes and masking the excess needs no branch."""
    low = load_word(data, start) & _BYTE_MASKS[length & 15, 0]
    high = load_word(data, start + 8) & _BYTE_MASKS[length & 15, 1]
    return low, high | length << 56


@helper
def mix(low: int, high: int) -> int:
    """Return a hash of two int64. Use its high bits."""
    first = wrapping_multiply(low, GOLDEN)
    return wrapping_multiply(first ^ shift_right(first, 32) ^ high, GOLDEN)


@helper
def long_key(data: np.ndarray, start: int, length: int) -> tuple[int, int]:
    digest = load_word(data, start + length - 8)
    for at in range(start, start + length - 8, 8):
        digest = mix(digest, load_word(data, at))
    return digest, LONG | length


@helper
def any_key(data: np.ndarray, start: int, length: int) -> tuple[int, int]:
    return short_key(data, start, length) if length <= SHORT_PIECE else long_key(data, start, length)


@helper
def same_bytes(first: np.ndarray, first_at: int, second: np.ndarray, second_at: int, length: int) -> bool:
    """Return whether two pieces of that length, which is at least 8, are equal."""
    difference = load_word(first, first_at + length - 8) ^ load_word(second, second_at + length - 8)
    for step in range(0, length - 8, 8):
        difference |= load_word(first, first_at + step) ^ load_word(second, second_at + step)
    return difference == 0
