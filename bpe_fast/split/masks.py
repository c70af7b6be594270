"""What all split kernels share. They work on 64 bytes at a time, with no regular expression.

`classify` turns the bytes into masks with one bit for each byte: is it part of a letter, a number, white
space? Whether a piece starts at a byte depends on little but its neighbours' classes, so a kernel finds
nearly all starts with shifts and ANDs. The rare rules that look further visit their bits one by one.
`list_pieces` turns the starts into offsets.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from bpe_fast.batch import Batch, Scratch
from bpe_fast.intrinsics import (
    BYTE,
    INT32,
    WORD,
    address_of,
    bytes_between,
    count_bits,
    get,
    intrinsic,
    load_word,
    lowest_bit,
    put,
    shift_right,
    without_lowest_bit,
    wrapping_add,
)
from bpe_fast.jit import helper, kernel
from bpe_fast.split.unicode_classes import LOWER, NUMBER, UPPER, WHITE, character_classes
from bpe_fast.utf8 import decode_character

# Each block of 64 bytes has a row of masks. Columns 1 to 6 are the classes of unicode_classes.py.
EDGE = 0  # a text starts here, or the last one has just ended; no rule looks across an edge
TRAIL = 7  # this is not the first byte of its character
START = 8  # a piece starts here
COLUMNS = 9

# Each byte of word i holds the position of one set bit of i, lowest first.
BIT_POSITIONS = np.array(
    [sum(bit << 8 * rank for rank, bit in enumerate(b for b in range(8) if i >> b & 1)) for i in range(256)]
)


def classify(batch: Batch, scratch: Scratch) -> np.ndarray:
    """Return a row of masks for each block and a spare row, with no START set."""
    masks = scratch.array("masks", (batch.size // 64 + 2) * COLUMNS, np.int64)
    _classify(batch.data, batch.offsets, class_table(), masks)
    return masks


def list_pieces(batch: Batch, masks: np.ndarray, scratch: Scratch) -> Batch:
    offsets = scratch.array("piece offsets", batch.size + 9, np.int64)
    return Batch(batch.data, offsets[: _list_starts(masks, batch.size, BIT_POSITIONS, offsets)])


@functools.cache
def class_table() -> np.ndarray:
    return np.frombuffer(character_classes(), np.uint8)


@helper
def row_of(at: int) -> int:
    return (at >> 6) * COLUMNS


@helper
def bit(masks: np.ndarray, column: int, at: int) -> int:
    return (get(masks, row_of(at) + column) >> (at & 63)) & 1


@helper
def set_bit(masks: np.ndarray, column: int, at: int, value: int) -> None:
    cell = row_of(at) + column
    put(masks, cell, get(masks, cell) & ~(1 << (at & 63)) | value << (at & 63))


@helper
def add_bits(masks: np.ndarray, cell: int, bits: int) -> None:
    put(masks, cell, get(masks, cell) | bits)


@helper
def after(mask: int, previous_mask: int) -> int:
    """Return the bytes that follow a byte of `mask`. The previous block's mask decides the first."""
    return mask << 1 | shift_right(previous_mask, 63)


@helper
def ahead(masks: np.ndarray, column: int, at: int) -> int:
    """Return the 64 bits of a column from byte `at` on."""
    cell = row_of(at) + column
    return shift_right(get(masks, cell), at & 63) | get(masks, cell + COLUMNS) << 1 << (63 - (at & 63))


@helper
def extend(seeds: int, run: int, previous_result: int) -> int:
    """Return the bits of `run` from each seed to the end of its run. An addition carries them there."""
    seeds = (seeds | shift_right(previous_result, 63)) & run
    return seeds | run & ~wrapping_add(run, seeds)


@helper
def character_start(masks: np.ndarray, at: int) -> int:
    while bit(masks, TRAIL, at):
        at -= 1
    return at


@helper
def start_at_last_whites(masks: np.ndarray, at: int, candidates: int) -> None:
    """Start a piece at the last white character before a visible one in the same text."""
    row = row_of(at)
    last_bytes = candidates & ~(ahead(masks, WHITE, at + 1) | ahead(masks, EDGE, at + 1))
    add_bits(masks, row + START, last_bytes & ~get(masks, row + TRAIL))
    last_bytes &= get(masks, row + TRAIL)
    while last_bytes:
        set_bit(masks, START, character_start(masks, at + lowest_bit(last_bytes)), 1)
        last_bytes = without_lowest_bit(last_bytes)


@helper
def contraction_length(data: np.ndarray, masks: np.ndarray, at: int, any_case: bool) -> int:
    """Return how many bytes from `at` on spell s, d, m, t, ll, ve or re within one text, or 0."""
    written = load_word(data, at) & 0xFFFF
    two = written | 0x2020 if any_case else written
    one = two & 0xFF
    is_short = (one == ord("s")) | (one == ord("d")) | (one == ord("m")) | (one == ord("t"))
    is_long_s = any_case & (written == 0xBFC5)  # the capital of U+017F is S
    length = is_short + 2 * ((two == 0x6C6C) | (two == 0x6576) | (two == 0x6572) | is_long_s)
    return length if lowest_bit(ahead(masks, EDGE, at)) >= length else 0


@helper
def cut_contractions(data: np.ndarray, size: int, masks: np.ndarray, any_case: bool) -> None:
    """An apostrophe that starts a piece takes a following contraction, and nothing more."""
    for block in range(0, size, 64):
        apostrophes = bytes_between(data, block, 39, 39) & get(masks, row_of(block) + START)
        while apostrophes:
            at = block + lowest_bit(apostrophes) + 1
            apostrophes = without_lowest_bit(apostrophes)
            length = contraction_length(data, masks, at, any_case) if at < size else 0
            if length:
                set_bit(masks, START, at, 0)
                set_bit(masks, START, at + length, 1)


@kernel
def _classify(data: np.ndarray, offsets: np.ndarray, classes: np.ndarray, masks: np.ndarray) -> None:
    size = offsets[-1]
    for cell in range((size // 64 + 2) * COLUMNS):
        put(masks, cell, 0)
    for offset in offsets:
        set_bit(masks, EDGE, offset, 1)
    for at in range(0, size, 64):
        row = row_of(at)
        add_bits(masks, row + LOWER, bytes_between(data, at, 97, 122))
        add_bits(masks, row + UPPER, bytes_between(data, at, 65, 90))
        add_bits(masks, row + NUMBER, bytes_between(data, at, 48, 57))
        add_bits(masks, row + WHITE, bytes_between(data, at, 9, 13) | bytes_between(data, at, 32, 32))
        leads = bytes_between(data, at, 0xC2, 0xF4)
        while leads:
            lead = lowest_bit(leads)
            leads = without_lowest_bit(leads)
            if at + lead >= size:
                break
            point, length = decode_character(load_word(data, at + lead))
            span = (1 << length) - 1
            if ahead(masks, EDGE, at + lead) & span > 1:  # the end of its text cuts it off
                continue
            _add_span(masks, row + TRAIL, lead, span - 1)
            if get(classes, point):
                _add_span(masks, row + get(classes, point), lead, span)


@helper
def _add_span(masks: np.ndarray, cell: int, first: int, span: int) -> None:
    add_bits(masks, cell, span << first)
    if first > 60:
        put(masks, cell + COLUMNS, span >> (64 - first))


@intrinsic
def _store_eight_sums(_: Any, array: Any, index: Any, word: Any, base: Any) -> Any:
    """Store `base` plus each byte of `word` in the eight int64 from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = ir.VectorType(WORD, 8)
        first = builder.insert_element(words(ir.Undefined), args[3], INT32(0))
        bases = builder.shuffle_vector(first, first, ir.VectorType(INT32, 8)(None))
        sums = builder.add(builder.zext(builder.bitcast(args[2], ir.VectorType(BYTE, 8)), words), bases)
        address = address_of(context, builder, array, args[0], args[1], 64)
        builder.store(sums, builder.bitcast(address, words.as_pointer()), align=8)

    return types.void(array, types.int64, types.int64, types.int64), generate


@kernel
def _list_starts(masks: np.ndarray, size: int, positions: np.ndarray, offsets: np.ndarray) -> int:
    """Write the START bits below `size`, then `size`, to `offsets`. Return how many that is.

    Each step writes eight offsets, needed or not, because a mispredicted branch would cost more.
    """
    count = 0
    for at in range(0, size, 64):
        starts = get(masks, row_of(at) + START)
        if size - at < 64:
            starts &= ~(-1 << (size - at))
        for step in range(0, 64, 8):
            eight = starts >> step & 0xFF
            _store_eight_sums(offsets, count, get(positions, eight), at + step)
            count += count_bits(eight)
    offsets[count] = size
    return count + 1
