"""In GPT-2's split, a piece starts where the class of character changes, but a space joins what follows."""

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.intrinsics import bytes_between, get, put
from bpe_fast.jit import kernel
from bpe_fast.split.masks import (
    CONTINUATION,
    EDGE,
    SPACE,
    START,
    add_bits,
    after,
    classify,
    cut_contractions,
    list_pieces,
    row_of,
    start_at_last_white_character,
)
from bpe_fast.split.unicode_classes import CASELESS, LOWER, NUMBER, UPPER, WHITE


def cut(batch: Batch, scratch: Scratch, single_digits: bool = False) -> Batch:
    masks = classify(batch, scratch)
    if single_digits:
        _isolate_digits(batch.size, masks)
    _mark_starts(batch.data, batch.size, masks)
    return list_pieces(batch, masks, scratch)


@kernel
def _isolate_digits(size: int, masks: np.ndarray) -> None:
    """Put an EDGE on both sides of each digit, so that it is split as a text of its own."""
    number = 0
    for at in range(0, size, 64):
        row = row_of(at)
        old_number, number = number, get(masks, row + NUMBER)
        add_bits(masks, row + EDGE, (number | after(number, old_number)) & ~get(masks, row + CONTINUATION))


@kernel
def _mark_starts(data: np.ndarray, size: int, masks: np.ndarray) -> None:
    """Fill the START column. Each `old_` mask is the previous block's."""
    letter = number = white = space = 0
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
