"""What the kernels of the case transforms share. Only ASCII letters have a case here."""

import numpy as np

from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import bytes_between, get
from bpe_fast.jit import helper

LOWER = 0x20  # the bit that tells a small letter from its capital


@helper
def is_capital(byte: int) -> bool:
    return (byte >= 65) & (byte <= 90)


@helper
def is_small(byte: int) -> bool:
    return (byte >= 97) & (byte <= 122)


@helper
def capitals_from(data: np.ndarray, at: int) -> int:
    """Return a mask of the capitals among the next 64 bytes."""
    return bytes_between(data, at, 65, 90)


@helper
def starts_word(data: np.ndarray, start: int, at: int) -> bool:
    return at == start or not is_small(get(data, at - 1) | LOWER)


@helper
def capitals_under_one_marker(data: np.ndarray, start: int, at: int, stop: int) -> int:
    """Return the length of the word at a capital if all of it is capitals, and otherwise 1."""
    end = at + 1
    if starts_word(data, start, at):
        while end < stop and is_capital(get(data, end)):
            end += 1
    return 1 if end < stop and is_small(get(data, end)) else end - at


def empty_like(batch: Batch) -> Batch:
    return Batch(np.empty(batch.size + PADDING, np.uint8), np.zeros_like(batch.offsets))
