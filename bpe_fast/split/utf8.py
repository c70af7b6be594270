"""Reading UTF-8 in kernels."""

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
