"""These kernels run GPT-4o's split and Tekken's. They add four rules to those of cl100k.py.

A combining mark is a letter, unless it lies inside punctuation. A word is cut where a capital follows a
lower-case letter. A word keeps its contraction. Punctuation keeps slashes among the newlines that follow it.
"""

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import bytes_between, get, lowest_bit, without_lowest_bit
from bpe_fast.jit import helper, kernel
from bpe_fast.split.cl100k import mark_starts
from bpe_fast.split.masks import (
    APOSTROPHE,
    CARRIAGE_RETURN,
    EDGE,
    LINE_FEED,
    SLASH,
    SPACE,
    START,
    Call,
    add_bits,
    after,
    bit,
    character_start,
    contraction_length,
    extend,
    row_of,
    set_bit,
)
from bpe_fast.split.unicode_classes import CASELESS, LOWER, MARK, NUMBER, UPPER, WHITE


def marking_calls(batch: Batch, masks: np.ndarray, digits: int, contractions: bool) -> list[Call]:
    keeps_final_white, marks_are_letters, keeps_slashes = False, True, True
    options = digits, keeps_final_white, marks_are_letters, keeps_slashes
    return [(_prepare_words, *batch, masks, contractions), (mark_starts, *batch, masks, *options)]


@kernel
def _prepare_words(data: np.ndarray, offsets: np.ndarray, masks: np.ndarray, contractions: bool) -> None:
    """Mark the starts inside words, and change the masks so that cl100k.py finds the other starts.

    `lowered` runs from a lower-case letter to the next capital, which starts a piece. `capitals` are those
    that follow a caseless letter: they start a piece if they end the word.
    """
    letter = caseless = lowered = capitals = carried_over = 0
    size = offsets[-1]
    for at in range(0, size + 1, 64):
        row = row_of(at)
        old_letter, old_caseless, old_lowered, old_capitals = letter, caseless, lowered, capitals
        lower, upper = get(masks, row + LOWER), get(masks, row + UPPER)
        if get(masks, row + MARK):
            _leave_marks_to_punctuation(data, size, masks, at, old_letter)
        caseless = get(masks, row + CASELESS) | get(masks, row + MARK)
        letter = lower | upper | caseless
        apostrophes = bytes_between(data, at, APOSTROPHE, APOSTROPHE) if contractions else 0
        apostrophes &= after(letter, old_letter)
        joined, carried_over = _join_contractions(data, size, masks, at, apostrophes, carried_over)

        inside = ~get(masks, row + EDGE)
        lowered = lower | extend(after(lower, old_lowered), (lower | caseless) & inside, 0)
        add_bits(masks, row + START, upper & after(lowered, old_lowered) & ~joined)
        capitals = extend(after(caseless, old_caseless), upper & inside, old_capitals)
        _start_at_final_capitals(masks, size, at, after(capitals, old_capitals) & ~(letter & inside))
        add_bits(masks, row + CASELESS, joined)


@helper
def _join_contractions(
    data: np.ndarray, size: int, masks: np.ndarray, at: int, apostrophes: int, joined: int
) -> tuple[int, int]:
    """Return the bytes of contractions in this block and in the next. An EDGE after each ends its word."""
    in_next_block = 0
    while apostrophes:
        first = lowest_bit(apostrophes)
        apostrophes = without_lowest_bit(apostrophes)
        if at + first + 1 >= size or bit(masks, EDGE, at + first):
            continue
        length = contraction_length(data, masks, at + first + 1, True)
        if length:
            set_bit(masks, EDGE, at + first + 1 + length, 1)
            span = (2 << length) - 1
            joined, in_next_block = joined | span << first, span >> 1 >> (63 - first)
    return joined, in_next_block


@helper
def _start_at_final_capitals(masks: np.ndarray, size: int, at: int, ends: int) -> None:
    """Start a piece at each run of capitals that ends just before a bit of `ends`."""
    while ends:
        first = at + lowest_bit(ends)
        ends = without_lowest_bit(ends)
        if first > size:
            break
        while bit(masks, UPPER, first - 1):
            first -= 1
        set_bit(masks, START, first, 1)


@kernel
def _leave_marks_to_punctuation(
    data: np.ndarray, size: int, masks: np.ndarray, at: int, old_letter: int
) -> None:
    """Clear the MARK bits of each run of marks that starts in this block, inside a punctuation piece."""
    row = row_of(at)
    mark = get(masks, row + MARK)
    letter = mark | get(masks, row + LOWER) | get(masks, row + UPPER) | get(masks, row + CASELESS)
    firsts = mark & ~after(letter, old_letter) & ~get(masks, row + EDGE)
    while firsts:
        position = at + lowest_bit(firsts)
        firsts = without_lowest_bit(firsts)
        previous = character_start(masks, position - 1)
        # One punctuation character at the start of a piece is the prefix of a word that the marks begin.
        if position >= size or bit(masks, EDGE, previous) or not _is_punctuation(data, masks, previous):
            continue
        if get(data, previous - 1) == SPACE or _is_punctuation(data, masks, previous - 1):
            while bit(masks, MARK, position) and not bit(masks, EDGE, position):
                set_bit(masks, MARK, position, 0)
                position += 1


@helper
def _is_other(masks: np.ndarray, at: int) -> bool:
    letter = bit(masks, LOWER, at) | bit(masks, UPPER, at) | bit(masks, CASELESS, at) | bit(masks, MARK, at)
    return not (letter | bit(masks, NUMBER, at) | bit(masks, WHITE, at))


@helper
def _is_punctuation(data: np.ndarray, masks: np.ndarray, at: int) -> bool:
    """Return whether this is punctuation. A slash among the newlines that punctuation keeps is not."""
    if get(data, at) != SLASH:
        return _is_other(masks, at)
    while not bit(masks, EDGE, at):
        is_newline = get(data, at) == LINE_FEED or get(data, at) == CARRIAGE_RETURN
        if is_newline and _is_other(masks, at - 1):
            return False
        if not is_newline and get(data, at) != SLASH:
            break
        at -= 1
    return True
