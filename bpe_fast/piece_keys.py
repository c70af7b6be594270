"""A piece of up to 15 bytes is its own key: two words, with the length in the last byte."""

import numpy as np

from bpe_fast.intrinsics import load_word, shift_right, wrapping_multiply
from bpe_fast.jit import helper

SHORT_PIECE = 15
GOLDEN = -0x61C8864680B583EB  # 2**64 / golden ratio: multiplying by it moves entropy into the high bits
_BYTE_MASKS = np.array(
    [[(1 << 8 * min(max(length - skip, 0), 8)) - 1 for skip in (0, 8)] for length in range(16)], np.uint64
).view(np.int64)


@helper
def short_key(data: np.ndarray, start: int, length: int) -> tuple[int, int]:
    low = load_word(data, start) & _BYTE_MASKS[length & 15, 0]
    high = load_word(data, start + 8) & _BYTE_MASKS[length & 15, 1]
    return low, high | length << 56


@helper
def mix(low: int, high: int) -> int:
    """A hash of two words. Use its high bits."""
    first = wrapping_multiply(low, GOLDEN)
    return wrapping_multiply(first ^ shift_right(first, 32) ^ high, GOLDEN)
