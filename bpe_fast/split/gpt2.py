"""In GPT-2's split, a piece starts where the class of character changes, but a space joins what follows."""

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import bytes_between, get, put
from bpe_fast.jit import kernel
from bpe_fast.split.masks import (
    CONTINUATION,
    EDGE,
    SPACE,
    START,
    Call,
    add_bits,
    after,
    cut_contractions,
    row_of,
    start_at_last_white_character,
)
from bpe_fast.split.unicode_classes import CASELESS, LOWER, NUMBER, UPPER, WHITE


def marking_calls(batch: Batch, masks: np.ndarray, single_digits: bool = False) -> list[Call]:
    first = [(_isolate_digits, batch.offsets, masks)] if single_digits else []
    return [*first, (_mark_starts, *batch, masks)]


@kernel
def _isolate_digits(offsets: np.ndarray, masks: np.ndarray) -> None:
    """Put an EDGE on both sides of each digit, so that it is split as a text of its own."""
    number = 0
    for at in range(0, offsets[-1], 64):
        row = row_of(at)
        old_number, number = number, get(masks, row + NUMBER)
        add_bits(masks, row + EDGE, (number | after(number, old_number)) & ~get(masks, row + CONTINUATION))


@kernel
def _mark_starts(data: np.ndarray, offsets: np.ndarray, masks: np.ndarray) -> None:
    """Fill the START column. Each `old_` mask is the previous block's."""
    letter = number = white = space = 0
    size = offsets[-1]
    for at in range(0, size, 64):
        row = row_of(at)
        old_letter, old_number, old_white, old_space = letter, number, white, space
        letter = get(masks, row + LOWER) | get(masks, row + UPPER) | get(masks, row + CASELESS)
        number, white = get(masks, row + NUMBER), get(masks, row + WHITE)
        space = bytes_between(data, at, SPACE, SPACE)
        change = (letter ^ after(letter, old_letter)) | (number ^ after(number, old_number))
        change |= white ^ after(white, old_white)
        put(masks, row + START, get(masks, row + EDGE) | (change & ~after(space, old_space)))
        start_at_last_white_character(masks, at, white)
    cut_contractions(data, size, masks, False)
