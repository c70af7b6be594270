"""Check UTF-8, 64 bytes at a time."""

import numpy as np

from bpe_fast.intrinsics import bytes_between, lowest_bit, shift_right
from bpe_fast.jit import kernel


@kernel
def valid_utf8_until(data: np.ndarray, start: int, stop: int) -> int:
    """Return where the first byte that breaks UTF-8 is, or `stop`. 64 readable bytes must follow `stop`.

    Text is valid when its continuation bytes are exactly those that its lead bytes call for, and no lead
    begins an overlong form, a surrogate or a number past U+10FFFF.
    """
    called_for = 0  # by the leads at the end of the block before
    for at in range(start, stop, 64):
        inside = -1 if stop - at >= 64 else (1 << stop - at) - 1
        high = bytes_between(data, at, 0x80, 0xFF) & inside
        if high | called_for == 0:
            continue
        continuations = bytes_between(data, at, 0x80, 0xBF) & inside
        two = bytes_between(data, at, 0xC2, 0xF4) & inside
        three = bytes_between(data, at, 0xE0, 0xF4) & inside
        four = bytes_between(data, at, 0xF0, 0xF4) & inside
        below_90, below_a0 = bytes_between(data, at + 1, 0, 0x8F), bytes_between(data, at + 1, 0, 0x9F)
        wrong = (
            bytes_between(data, at, 0xE0, 0xE0) & below_a0 | bytes_between(data, at, 0xED, 0xED) & ~below_a0
        )
        wrong |= (
            bytes_between(data, at, 0xF0, 0xF0) & below_90 | bytes_between(data, at, 0xF4, 0xF4) & ~below_90
        )
        wrong = wrong & inside | high & ~(continuations | two)
        wrong |= continuations ^ (called_for | two << 1 | three << 2 | four << 3)
        if wrong:
            return min(at + lowest_bit(wrong), stop - 1)
        called_for = shift_right(two, 63) | shift_right(three, 62) | shift_right(four, 61)
    return stop - 1 if called_for else stop
