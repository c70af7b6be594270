"""These kernels run GPT-4's split and its variants.

Any one character but a newline joins the word after it. Numbers are cut into short groups. Punctuation
keeps the newlines that follow it, and other white space is cut after its last newline.
"""

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import bytes_between, get, lowest_bit, without_lowest_bit
from bpe_fast.jit import helper, kernel
from bpe_fast.split.masks import (
    CARRIAGE_RETURN,
    CONTINUATION,
    EDGE,
    LINE_FEED,
    SLASH,
    SPACE,
    START,
    Call,
    add_bits,
    after,
    ahead,
    bit,
    cut_contractions,
    extend,
    row_of,
    set_bit,
    start_at_last_white_character,
)
from bpe_fast.split.unicode_classes import CASELESS, LOWER, MARK, NUMBER, UPPER, WHITE


def marking_calls(
    batch: Batch,
    masks: np.ndarray,
    digits: int,
    keeps_final_white: bool = False,
    marks_are_letters: bool = False,
) -> list[Call]:
    """Numbers are cut after every `digits` characters.

    With `keeps_final_white`, the white space at the end of a text is one piece.
    """
    options = digits, keeps_final_white, marks_are_letters, False
    return [(mark_starts, *batch, masks, *options), (_cut_contractions, *batch, masks)]


@kernel
def mark_starts(
    data: np.ndarray,
    offsets: np.ndarray,
    masks: np.ndarray,
    digits: int,
    keeps_final_white: bool,
    marks_are_letters: bool,
    keeps_slashes: bool,
) -> None:
    """Add the starts to the START column. Each `old_` mask is the previous block's.

    The masks mark these bytes:

    other   punctuation, and whatever else is not a letter, a number or white space
    kept    the newlines (and slashes) that stay with the punctuation before them
    loose   the white space that is not kept
    blank   the white space that is not a newline
    prefix  a character that joins the word after it, if a word follows
    indent  the blanks that follow a loose newline
    """
    letter = number = space = other = kept = loose = loose_newline = prefix = indent = 0
    size = offsets[-1]
    for at in range(0, size + 1, 64):  # the end of the last text is included, since it can clear a start
        row = row_of(at)
        old_letter, old_number, old_space, old_other = letter, number, space, other
        old_loose, old_loose_newline, old_prefix, old_indent = loose, loose_newline, prefix, indent
        letter = get(masks, row + LOWER) | get(masks, row + UPPER) | get(masks, row + CASELESS)
        letter |= get(masks, row + MARK) if marks_are_letters else 0
        number, white = get(masks, row + NUMBER), get(masks, row + WHITE)
        edge, continuation = get(masks, row + EDGE), get(masks, row + CONTINUATION)
        space = bytes_between(data, at, SPACE, SPACE)
        newline = bytes_between(data, at, LINE_FEED, LINE_FEED)
        newline |= bytes_between(data, at, CARRIAGE_RETURN, CARRIAGE_RETURN)
        slash = bytes_between(data, at, SLASH, SLASH) if keeps_slashes else 0
        other = ~(letter | number | white)
        kept = extend(newline & after(other, old_other), (newline | slash) & ~edge, kept)
        other &= ~kept
        loose, loose_newline, blank = white & ~kept, newline & ~kept, white & ~newline

        other_starts = other & (edge | ~after(other | space, old_other | old_space))
        prefix = other_starts | extend(after(other_starts, old_prefix), continuation, 0) | blank
        starts = edge | other_starts | letter & ~after(letter | prefix, old_letter | old_prefix)
        starts |= loose & ~after(loose, old_loose)
        number_starts = number & (edge | ~after(number, old_number))
        indent_starts = blank & after(loose_newline, old_loose_newline)
        add_bits(masks, row + START, starts | number_starts | indent_starts)
        start_at_last_white_character(masks, at, blank)

        # White space is cut only after its last newline, so an indent before another newline starts no piece.
        indent = extend(indent_starts, blank & ~edge, old_indent)
        uncut_ends = newline & ~edge | (edge if keeps_final_white else 0)
        _clear_indent_starts(data, size, masks, at, after(indent, old_indent) & uncut_ends)
        if digits == 1:
            add_bits(masks, row + START, number & ~continuation)
        else:
            long_numbers = number_starts & ahead(masks, NUMBER, at + 1) & ahead(masks, NUMBER, at + digits)
            _group_digits(masks, size, at, long_numbers, digits)


@helper
def _clear_indent_starts(data: np.ndarray, size: int, masks: np.ndarray, at: int, ends: int) -> None:
    """Clear the START of each indent that ends just before a bit of `ends`."""
    while ends:
        first = at + lowest_bit(ends)
        ends = without_lowest_bit(ends)
        if first > size:
            break
        while get(data, first - 1) != LINE_FEED and get(data, first - 1) != CARRIAGE_RETURN:
            first -= 1
        set_bit(masks, START, first, 0)


@helper
def _group_digits(masks: np.ndarray, size: int, at: int, numbers: int, digits: int) -> None:
    """Start a piece after every `digits` characters of each number."""
    while numbers:
        position = at + lowest_bit(numbers) + 1
        numbers = without_lowest_bit(numbers)
        characters = 1
        while position < size and bit(masks, NUMBER, position) and not bit(masks, EDGE, position):
            if not bit(masks, CONTINUATION, position):
                if characters == digits:
                    set_bit(masks, START, position, 1)
                    characters = 0
                characters += 1
            position += 1


@kernel
def _cut_contractions(data: np.ndarray, offsets: np.ndarray, masks: np.ndarray) -> None:
    cut_contractions(data, offsets[-1], masks, True)
