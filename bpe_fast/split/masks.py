"""The split kernels share these helpers. They work on blocks of 64 bytes, with no regular expression.

`_classify_bytes` gives each block masks with one bit for each byte: is it part of a letter, a number, white
space? Whether a piece starts at a byte depends on little but its neighbours' classes, so a kernel finds
nearly all starts with shifts and ANDs. The rare rules that look further visit their bits one by one.
`_list_starts` turns the starts into offsets. For example, with the first byte's bit on the left:

    text                     to be 42
    letter                   11011000
    after(letter)            01101100
    letter & ~after(letter)  10010000   a run of letters starts at these bytes
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from bpe_fast.batch import Batch, Scratch
from bpe_fast.intrinsics import (
    BYTE,
    INT32,
    WORD,
    address_of,
    bytes_between,
    count_bits,
    get,
    load_word,
    lowest_bit,
    put,
    shift_right,
    types,
    without_lowest_bit,
    wrapping_add,
)
from bpe_fast.jit import helper, intrinsic, kernel
from bpe_fast.split.unicode_classes import LOWER, NUMBER, UPPER, WHITE, character_classes
from bpe_fast.utf8 import decode_character

# Each block of 64 bytes has a row of masks. Columns 1 to 6 are the classes of unicode_classes.py.
EDGE = 0  # a text starts here, or the last one has just ended; no rule looks across an edge
CONTINUATION = 7  # this byte continues a UTF-8 character
START = 8  # a piece starts here
COLUMNS = 9

SPACE, APOSTROPHE, SLASH, LINE_FEED, CARRIAGE_RETURN = b" '/\n\r"

# The bytes of element i are the positions of the set bits of i, lowest first.
BIT_POSITIONS = np.array(
    [int.from_bytes(bytes(bit for bit in range(8) if i >> bit & 1), "little") for i in range(256)]
)


Call = tuple[Any, ...]  # a kernel, then its arguments


def split_calls(
    batch: Batch, size: int, scratch: Scratch, marking_calls: Callable[[np.ndarray], list[Call]]
) -> tuple[list[Call], np.ndarray]:
    """Return the calls that split up to `size` bytes, and the offsets that the last one fills and counts."""
    masks = scratch.array("masks", (size // 64 + 2) * COLUMNS, np.int64)  # The last row is a spare one.
    offsets = scratch.array("piece offsets", size + 9, np.int64)
    first, last = (
        (_classify_bytes, *batch, class_table(), masks),
        (_list_starts, masks, batch.offsets, BIT_POSITIONS, offsets),
    )
    return [first, *marking_calls(masks), last], offsets


@functools.cache
def class_table() -> np.ndarray:
    return np.frombuffer(character_classes(), np.uint8)


@helper
def row_of(at: int) -> int:
    """Return where the masks of the block that holds byte `at` begin."""
    return (at >> 6) * COLUMNS


@helper
def bit(masks: np.ndarray, column: int, at: int) -> int:
    """Return the bit of byte `at` in a column."""
    return (get(masks, row_of(at) + column) >> (at & 63)) & 1


@helper
def set_bit(masks: np.ndarray, column: int, at: int, value: int) -> None:
    index = row_of(at) + column
    put(masks, index, get(masks, index) & ~(1 << (at & 63)) | value << (at & 63))


@helper
def add_bits(masks: np.ndarray, index: int, bits: int) -> None:
    put(masks, index, get(masks, index) | bits)


@helper
def after(mask: int, previous_mask: int) -> int:
    """Return the bytes that follow a byte of `mask`. The previous block's mask decides the first."""
    return mask << 1 | shift_right(previous_mask, 63)


@helper
def ahead(masks: np.ndarray, column: int, at: int) -> int:
    """Return the 64 bits of a column from byte `at` on."""
    index = row_of(at) + column
    from_next_block = get(masks, index + COLUMNS) << 1 << (63 - (at & 63))  # one shift by 64 is undefined
    return shift_right(get(masks, index), at & 63) | from_next_block


@helper
def extend(seeds: int, run: int, previous_result: int) -> int:
    """Return the bits of `run` from each seed to the end of the run of ones that holds it.

    Adding a seed to a run of ones carries through the run and clears it, which shows where it ends. A run
    that reached the end of `previous_result`, in the previous block, goes on in this one.
    """
    seeds = (seeds | shift_right(previous_result, 63)) & run
    return seeds | run & ~wrapping_add(run, seeds)


@helper
def character_start(masks: np.ndarray, at: int) -> int:
    """Return where the character that holds byte `at` starts."""
    while bit(masks, CONTINUATION, at):
        at -= 1
    return at


@helper
def start_at_last_white_character(masks: np.ndarray, at: int, candidates: int) -> None:
    """Start a piece at the last white character before a visible one in the same text."""
    row = row_of(at)
    last_bytes = candidates & ~(ahead(masks, WHITE, at + 1) | ahead(masks, EDGE, at + 1))
    add_bits(masks, row + START, last_bytes & ~get(masks, row + CONTINUATION))
    last_bytes &= get(masks, row + CONTINUATION)
    while last_bytes:
        set_bit(masks, START, character_start(masks, at + lowest_bit(last_bytes)), 1)
        last_bytes = without_lowest_bit(last_bytes)


@helper
def contraction_length(data: np.ndarray, masks: np.ndarray, at: int, any_case: bool) -> int:
    """Return how many bytes from `at` on spell s, d, m, t, ll, ve or re within one text, or 0."""
    exact = load_word(data, at) & 0xFFFF
    two = exact | 0x2020 if any_case else exact  # bit 0x20 makes an ASCII letter lower case
    one = two & 0xFF
    is_short = (one == ord("s")) | (one == ord("d")) | (one == ord("m")) | (one == ord("t"))
    is_long = (two == 0x6C6C) | (two == 0x6576) | (two == 0x6572)  # ll, ve and re, little-endian
    is_long_s = any_case & (exact == 0xBFC5)  # U+017F counts as an s, since its capital is S
    length = is_short + 2 * (is_long | is_long_s)
    return length if lowest_bit(ahead(masks, EDGE, at)) >= length else 0


@helper
def cut_contractions(data: np.ndarray, size: int, masks: np.ndarray, any_case: bool) -> None:
    """Where an apostrophe starts a piece and a contraction follows, make the two one piece."""
    for block in range(0, size, 64):
        apostrophes = bytes_between(data, block, APOSTROPHE, APOSTROPHE) & get(masks, row_of(block) + START)
        while apostrophes:
            at = block + lowest_bit(apostrophes) + 1
            apostrophes = without_lowest_bit(apostrophes)
            length = contraction_length(data, masks, at, any_case) if at < size else 0
            if length:
                set_bit(masks, START, at, 0)
                set_bit(masks, START, at + length, 1)


@kernel
def _classify_bytes(data: np.ndarray, offsets: np.ndarray, classes: np.ndarray, masks: np.ndarray) -> None:
    """Fill the masks. ASCII is classified 64 bytes at once, and each other character by `classes`."""
    size = offsets[-1]
    for index in range((size // 64 + 2) * COLUMNS):
        put(masks, index, 0)
    for offset in offsets:
        set_bit(masks, EDGE, offset, 1)
    for at in range(0, size, 64):
        row = row_of(at)
        add_bits(masks, row + LOWER, bytes_between(data, at, ord("a"), ord("z")))
        add_bits(masks, row + UPPER, bytes_between(data, at, ord("A"), ord("Z")))
        add_bits(masks, row + NUMBER, bytes_between(data, at, ord("0"), ord("9")))
        controls = bytes_between(data, at, ord("\t"), CARRIAGE_RETURN)
        add_bits(masks, row + WHITE, controls | bytes_between(data, at, SPACE, SPACE))
        leads = bytes_between(data, at, 0xC2, 0xF4)  # these bytes start the longer characters
        while leads:
            lead = lowest_bit(leads)
            leads = without_lowest_bit(leads)
            if at + lead >= size:
                break
            point, length = decode_character(load_word(data, at + lead))
            span = (1 << length) - 1
            if ahead(masks, EDGE, at + lead) & span > 1:  # the end of its text cuts it off
                continue
            _add_span(masks, row + CONTINUATION, lead, span - 1)
            if get(classes, point):
                _add_span(masks, row + get(classes, point), lead, span)


@helper
def _add_span(masks: np.ndarray, index: int, first: int, span: int) -> None:
    """Set a character's bits from bit `first` on. They may reach into the next block."""
    add_bits(masks, index, span << first)
    if first > 60:
        put(masks, index + COLUMNS, span >> (64 - first))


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
def _list_starts(masks: np.ndarray, texts: np.ndarray, positions: np.ndarray, offsets: np.ndarray) -> int:
    """Write the texts' START bits, then their end, to `offsets`. Return how many that is.

    Each step writes eight offsets, needed or not, because a mispredicted branch would cost more.
    """
    count, size = 0, texts[-1]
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
