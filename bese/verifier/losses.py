"""Count what a lossy tokenizer throws away, and estimate its worth in bits.

Both compare the source with its *shadow*: for each source byte, the byte that was kept for it, or GAP.
"""

import math

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import get, load_word, shift_right
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import mix

LOSS_KINDS = ("case", "punctuation", "non_ascii", "newlines", "spaces")
GAP = 0xFF  # in no UTF-8
SAMPLE_BYTES = 1_000_000
WIDEST_CHANGE = 24  # bytes on both sides together
ORDERS, TABLE_BITS, SYMBOLS = 4, 20, 512


def count_losses(source: Batch, kept: Batch, keeps_positions: bool) -> np.ndarray:
    """Count, for each document, how many bytes of each kind do not come back."""
    losses = np.empty((source.texts, len(LOSS_KINDS)), np.int64)
    _count(source, _shadow(source, kept, keeps_positions), losses)
    return losses


def estimate_lost_bits(source: Batch, kept: Batch, keeps_positions: bool) -> float:
    """Return the size of a code that would restore the source from the kept text."""
    shadow = _shadow(source, kept, keeps_positions)[: source.size]
    is_kept = shadow != GAP
    symbols = (
        source.data[: source.size] | (~is_kept).astype(np.int16) << 8
    )  # so the code also says where the gaps are
    coming = np.pad(shadow[is_kept], (0, 8))
    return _code_length(symbols, coming, np.zeros((1 << TABLE_BITS, 2), np.int32))


def _shadow(source: Batch, kept: Batch, keeps_positions: bool) -> np.ndarray:
    if keeps_positions:
        return kept.data
    shadow = np.full(source.size, GAP, np.uint8)
    _align(source, kept, shadow)
    return shadow


@kernel
def _count(source: Batch, shadow: np.ndarray, losses: np.ndarray) -> None:
    for text in range(len(losses)):
        lost = letters = high = newlines = spaces = 0
        for at in range(source.offsets[text], source.offsets[text + 1]):  # no branch, so it is vectorized
            byte = get(source.data, at)
            differs = byte != get(shadow, at)
            lost += differs
            letters += differs & (byte | 0x20 >= 0x61) & (byte | 0x20 <= 0x7A)
            high += differs & (byte >= 0x80)
            newlines += differs & ((byte == 0x0A) | (byte == 0x0D))
            spaces += differs & ((byte == 0x20) | (byte == 0x09))
        losses[text, 0], losses[text, 1] = letters, lost - letters - high - newlines - spaces
        losses[text, 2], losses[text, 3], losses[text, 4] = high, newlines, spaces


@kernel
def _align(source: Batch, kept: Batch, shadow: np.ndarray) -> None:
    """Walk both texts. Where they part, take the shortest change after which they agree again."""
    for text in range(len(source.offsets) - 1):
        at, stop = source.offsets[text], source.offsets[text + 1]
        kept_at, kept_stop = kept.offsets[text], kept.offsets[text + 1]
        while at < stop and kept_at < kept_stop:
            byte, kept_byte = get(source.data, at), get(kept.data, kept_at)
            if _alike(byte, kept_byte):
                taken, given = 1, 1
            elif byte <= 0x20:
                taken, given = 1, 0
            else:
                taken, given = _shortest_change(source.data[at:stop], kept.data[kept_at:kept_stop])
            for step in range(min(taken, given)):
                shadow[at + step] = kept.data[kept_at + step]
            at, kept_at = at + taken, kept_at + given


@helper
def _alike(first: int, second: int) -> bool:
    return first == second or (first <= 0x20 and second <= 0x20)


@helper
def _shortest_change(source: np.ndarray, kept: np.ndarray) -> tuple[int, int]:
    for width in range(1, WIDEST_CHANGE):
        for taken in range(min(width, len(source)), max(width - len(kept), 0) - 1, -1):
            given = width - taken
            agree = min(2, len(source) - taken) == min(2, len(kept) - given)
            for step in range(min(2, len(source) - taken) if agree else 0):
                agree &= _alike(source[taken + step], kept[given + step])
            if agree:
                return taken, given
    return _character_length(source), _character_length(kept)


@helper
def _character_length(text: np.ndarray) -> int:
    length = 1
    while length < len(text) and text[length] >> 6 == 0b10:
        length += 1
    return length


@kernel
def _code_length(symbols: np.ndarray, coming: np.ndarray, counts: np.ndarray) -> float:
    """Code each symbol, then learn it. Contexts of growing length are blended as Witten and Bell proposed.

    They are the next kept byte; that with the last source byte; with the last three; and, but inside a
    word, with the next four kept bytes. Past letters show only their case. `counts` is hashed: it holds a
    context's total and distinct symbols, or one symbol's count.
    """
    bits, history, kept = 0.0, 0, 0
    for symbol in symbols:
        inside_word = history & 0x1FF == 0x61
        ahead = 0 if inside_word else load_word(coming, kept) & 0xFFFFFFFF
        chance = 1 / SYMBOLS
        for order in range(ORDERS - inside_word):
            seen = history & (0, 0x1FF, 0x7FFFFFF, 0x7FFFFFF)[order]
            context = mix(seen << 2 | order, ahead if order == 3 else get(coming, kept))
            row = shift_right(context, 64 - TABLE_BITS)
            entry = shift_right(mix(context, symbol), 64 - TABLE_BITS)
            total, distinct = counts[row, 0], counts[row, 1]
            if distinct:
                chance = (min(counts[entry, 0], total) + distinct * chance) / (total + distinct)
            counts[row, 1] += counts[entry, 0] == 0
            counts[row, 0] += 1
            counts[entry, 0] += 1
        bits -= math.log2(chance)
        is_letter = 0x61 <= symbol | 0x20 <= 0x7A
        history = (history << 9 | (symbol & 0x60 | 1 if is_letter else symbol)) & 0x7FFFFFF
        kept += symbol < 256
    return bits
