"""The gpt2 and cl100k splits, 64 bytes at a time and with no regular expression.

One pass turns the bytes into masks with one bit for each byte: is it part of a letter, a number, white
space? Whether a piece starts at a byte depends on little but its neighbours' classes, so a second pass
finds nearly all starts with shifts and ANDs. The rare rules that look further visit their bits one by one.
"""

import functools

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.intrinsics import (
    bytes_between,
    count_bits,
    get,
    load_word,
    lowest_bit,
    put,
    shift_right,
    without_lowest_bit,
    wrapping_add,
)
from bpe_fast.jit import helper, kernel
from bpe_fast.split.unicode_classes import LETTER, NUMBER, WHITE, character_classes

# Each block of 64 bytes has a row of masks. Columns 1 to 3 are LETTER, NUMBER and WHITE.
EDGE = 0  # a text starts here, or the last one has just ended
TRAIL = 4  # not the first byte of its character
START = 5  # a piece starts here
COLUMNS = 6


def cut(batch: Batch, split: str, scratch: Scratch) -> Batch:
    size = batch.size
    masks = scratch.array("masks", (size // 64 + 2) * COLUMNS, np.int64)
    _classify(batch.data, batch.offsets, _classes(), masks)
    (_mark_gpt2_starts if split == "gpt2" else _mark_cl100k_starts)(batch.data, size, masks)
    offsets = scratch.array("piece offsets", size + 17, np.int64)
    return Batch(batch.data, offsets[: _list_starts(masks, size, offsets)])


@functools.cache
def _classes() -> np.ndarray:
    return np.frombuffer(character_classes(), np.uint8)


@helper
def _bit(masks: np.ndarray, column: int, at: int) -> int:
    return (get(masks, (at >> 6) * COLUMNS + column) >> (at & 63)) & 1


@helper
def _set_bit(masks: np.ndarray, column: int, at: int, value: int) -> None:
    cell = (at >> 6) * COLUMNS + column
    put(masks, cell, get(masks, cell) & ~(1 << (at & 63)) | value << (at & 63))


@helper
def _after(mask: int, previous_mask: int) -> int:
    """The bytes that follow a byte of `mask`."""
    return mask << 1 | shift_right(previous_mask, 63)


@helper
def _ahead(masks: np.ndarray, column: int, at: int) -> int:
    """The 64 bits of a column from byte `at` on."""
    cell = (at >> 6) * COLUMNS + column
    return shift_right(get(masks, cell), at & 63) | get(masks, cell + COLUMNS) << 1 << (63 - (at & 63))


@helper
def _decode_character(word: int) -> tuple[int, int]:
    """The code point and length of the multi-byte character that `word` starts with; (0, 1) if none."""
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


@kernel
def _classify(data: np.ndarray, offsets: np.ndarray, classes: np.ndarray, masks: np.ndarray) -> None:
    """Fill every column but START. `masks` has a row for each block, and a spare one."""
    size = offsets[-1]
    for cell in range((size // 64 + 2) * COLUMNS):
        put(masks, cell, 0)
    for offset in offsets:
        _set_bit(masks, EDGE, offset, 1)
    for at in range(0, size, 64):
        row = (at >> 6) * COLUMNS
        masks[row + LETTER] |= bytes_between(data, at, 65, 90) | bytes_between(data, at, 97, 122)
        masks[row + NUMBER] |= bytes_between(data, at, 48, 57)
        masks[row + WHITE] |= bytes_between(data, at, 9, 13) | bytes_between(data, at, 32, 32)
        leads = bytes_between(data, at, 0xC2, 0xF4)
        while leads:
            bit = lowest_bit(leads)
            leads = without_lowest_bit(leads)
            if at + bit >= size:
                break
            point, length = _decode_character(load_word(data, at + bit))
            span = (1 << length) - 1
            if _ahead(masks, EDGE, at + bit) & span > 1:  # cut off by the end of its text
                continue
            _mark(masks, row + TRAIL, bit, span - 1)
            if get(classes, point):
                _mark(masks, row + get(classes, point), bit, span)


@helper
def _mark(masks: np.ndarray, cell: int, bit: int, span: int) -> None:
    put(masks, cell, get(masks, cell) | span << bit)
    if bit > 60:
        put(masks, cell + COLUMNS, span >> (64 - bit))


@helper
def _start_at_last_whites(masks: np.ndarray, at: int, candidates: int) -> None:
    """A piece starts at the last white character before a visible one in the same text."""
    row = (at >> 6) * COLUMNS
    last_bytes = candidates & ~(_ahead(masks, WHITE, at + 1) | _ahead(masks, EDGE, at + 1))
    masks[row + START] |= last_bytes & ~masks[row + TRAIL]
    last_bytes &= masks[row + TRAIL]
    while last_bytes:
        first = at + lowest_bit(last_bytes)
        last_bytes = without_lowest_bit(last_bytes)
        while _bit(masks, TRAIL, first):
            first -= 1
        _set_bit(masks, START, first, 1)


@helper
def _cut_contractions(data: np.ndarray, size: int, masks: np.ndarray, any_case: bool) -> None:
    """An apostrophe that starts a piece takes a following s, d, m, t, ll, ve or re, and no more."""
    for block in range(0, size, 64):
        apostrophes = bytes_between(data, block, 39, 39) & masks[(block >> 6) * COLUMNS + START]
        while apostrophes:
            at = block + lowest_bit(apostrophes) + 1
            apostrophes = without_lowest_bit(apostrophes)
            if at >= size:
                break
            written = load_word(data, at) & 0xFFFF
            two = written | 0x2020 if any_case else written
            one = two & 0xFF
            if one == 115 or one == 100 or one == 109 or one == 116:
                length = 1
            elif two == 0x6C6C or two == 0x6576 or two == 0x6572 or (any_case and written == 0xBFC5):
                length = 2  # the last is U+017F, the long s, whose capital is S
            else:
                continue
            if lowest_bit(_ahead(masks, EDGE, at)) >= length:
                _set_bit(masks, START, at, 0)
                _set_bit(masks, START, at + length, 1)


@kernel
def _mark_gpt2_starts(data: np.ndarray, size: int, masks: np.ndarray) -> None:
    """Fill START: a piece starts where the class changes, but a space joins what follows it."""
    letter = number = white = space = 0
    for at in range(0, size, 64):
        row = (at >> 6) * COLUMNS
        old_letter, old_number, old_white, old_space = letter, number, white, space
        letter, number, white = masks[row + LETTER], masks[row + NUMBER], masks[row + WHITE]
        space = bytes_between(data, at, 32, 32)
        change = letter ^ _after(letter, old_letter) | number ^ _after(number, old_number)
        change |= white ^ _after(white, old_white)
        masks[row + START] = masks[row + EDGE] | change & ~_after(space, old_space)
        _start_at_last_whites(masks, at, white)
    _cut_contractions(data, size, masks, False)


@helper
def _extend(seeds: int, run: int) -> int:
    """The bits of `run` from each seed, a run's first bit, to the end of that run."""
    return run & ~wrapping_add(run, seeds & run)


@kernel
def _mark_cl100k_starts(data: np.ndarray, size: int, masks: np.ndarray) -> None:
    """Fill START. Any one character but a newline joins a word, and punctuation keeps its newlines."""
    letter = number = space = newline = other = kept = loose = prefix = 0
    for at in range(0, size, 64):
        row = (at >> 6) * COLUMNS
        old_letter, old_number, old_space, old_newline = letter, number, space, newline
        old_other, old_kept, old_loose, old_prefix = other, kept, loose, prefix
        letter, number, white = masks[row + LETTER], masks[row + NUMBER], masks[row + WHITE]
        edge, trail = masks[row + EDGE], masks[row + TRAIL]
        space = bytes_between(data, at, 32, 32)
        newline = bytes_between(data, at, 10, 10) | bytes_between(data, at, 13, 13)
        other = ~(letter | number | white)
        kept = _extend(_after(other, old_other) | shift_right(old_kept, 63), newline & ~edge)
        loose = white & ~kept

        other_starts = other & (edge | ~_after(other | space, old_other | old_space))
        prefix = other_starts | _extend(_after(other_starts, old_prefix), trail) | white & ~newline
        starts = edge | other_starts | letter & ~_after(letter | prefix, old_letter | old_prefix)
        starts |= number & ~_after(number, old_number) | loose & ~_after(loose, old_loose)
        masks[row + START] |= starts
        _start_at_last_whites(masks, at, white & ~newline)
        _start_after_last_newlines(data, masks, at, white & ~newline & _after(newline, old_newline), size)
        _group_digits(masks, at, number & starts, size)
    _cut_contractions(data, size, masks, True)


@helper
def _start_after_last_newlines(data: np.ndarray, masks: np.ndarray, at: int, indents: int, size: int) -> None:
    """White space is cut after its last newline, unless it runs to the end of the text."""
    while indents:
        first = end = at + lowest_bit(indents)
        indents = without_lowest_bit(indents)
        while end < size and _bit(masks, WHITE, end) > _bit(masks, EDGE, end):
            if data[end] == 10 or data[end] == 13:
                break
            end += 1
        if end < size and not _bit(masks, WHITE, end) | _bit(masks, EDGE, end):
            _set_bit(masks, START, first, 1)


@helper
def _group_digits(masks: np.ndarray, at: int, numbers: int, size: int) -> None:
    """Start a piece at every third character of each number."""
    while numbers:
        position = at + lowest_bit(numbers) + 1
        numbers = without_lowest_bit(numbers)
        characters = 1
        while position < size and _bit(masks, NUMBER, position) > _bit(masks, EDGE, position):
            if not _bit(masks, TRAIL, position):
                if characters % 3 == 0:
                    _set_bit(masks, START, position, 1)
                characters += 1
            position += 1


@kernel
def _list_starts(masks: np.ndarray, size: int, offsets: np.ndarray) -> int:
    """Write the START bits below `size`, then `size`, to `offsets`. Returns how many that is."""
    count = 0
    for at in range(0, size, 64):
        starts = masks[(at >> 6) * COLUMNS + START]
        if size - at < 64:
            starts &= ~(-1 << (size - at))
        cursor, count = count, count + count_bits(starts)
        while cursor < count:  # sixteen at a time, needed or not: a mispredicted branch costs more
            for step in range(16):
                put(offsets, cursor + step, at + lowest_bit(starts))
                starts = without_lowest_bit(starts)
            cursor += 16
    offsets[count] = size
    return count + 1
