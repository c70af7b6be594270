"""The kernels of both case transforms use these helpers. Only ASCII letters have a case here."""

import numpy as np

from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import bytes_between, get
from bpe_fast.jit import helper

LOWER = 0x20  # This bit is set in a lowercase letter, and clear in its capital.


@helper
def is_capital(byte: int) -> bool:
    return (byte >= ord("A")) & (byte <= ord("Z"))


@helper
def is_lowercase(byte: int) -> bool:
    return (byte >= ord("a")) & (byte <= ord("z"))


@helper
def capital_mask(data: np.ndarray, at: int) -> int:
    """Return a mask of the capitals among the next 64 bytes."""
    return bytes_between(data, at, ord("A"), ord("Z"))


@helper
def starts_word(data: np.ndarray, start: int, at: int) -> bool:
    return at == start or not is_lowercase(get(data, at - 1) | LOWER)


@helper
def capital_run_length(data: np.ndarray, start: int, at: int, stop: int) -> int:
    """Return the word's length if the capital at `at` starts a word of only capitals, and otherwise 1."""
    end = at + 1
    if starts_word(data, start, at):
        while end < stop and is_capital(get(data, end)):
            end += 1
    return 1 if end < stop and is_lowercase(get(data, end)) else end - at


def empty_like(batch: Batch) -> Batch:
    return Batch(np.empty(batch.size + PADDING, np.uint8), np.zeros_like(batch.offsets))
