"""These helpers let a kernel read UTF-8 characters."""

import numpy as np

from bpe_fast.intrinsics import get, load_word
from bpe_fast.jit import helper


@helper
def decode_character(word: int) -> tuple[int, int]:
    """Return the code point and length of the multi-byte character that `word` starts with, or (0, 1)."""
    second, third = word >> 8 & 0x3F, word >> 16 & 0x3F
    if word & 0xC0E0 == 0x80C0:
        point = (word & 0x1F) << 6 | second
        return (point, 2) if point >= 0x80 else (0, 1)
    if word & 0xC0C0F0 == 0x8080E0:
        point = (word & 0x0F) << 12 | second << 6 | third
        return (point, 3) if point >= 0x800 and point >> 11 != 0xD800 >> 11 else (0, 1)
    if word & 0xC0C0C0F8 == 0x808080F0:
        point = (word & 0x07) << 18 | second << 12 | third << 6 | word >> 24 & 0x3F
        return (point, 4) if 0x10000 <= point < 0x110000 else (0, 1)
    return 0, 1


@helper
def character_at(data: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Return the code point and length of the character at `at`, or (0, 1) for a byte that is not UTF-8."""
    if get(data, at) < 0x80:
        return get(data, at), 1
    point, length = decode_character(load_word(data, at))
    return (point, length) if at + length <= stop else (0, 1)


@helper
def character_before(data: np.ndarray, start: int, at: int) -> tuple[int, int]:
    """Return the code point and length of the last character of `data[start:at]`, or (0, 1)."""
    first = at - 1
    while first > max(start, at - 4) and get(data, first) & 0xC0 == 0x80:
        first -= 1
    point, length = character_at(data, first, at)
    return (point, length) if first + length == at else (0, 1)
