"""Count what a lossy tokenizer throws away, and estimate its worth in bits.

Both start by aligning the texts: for each source byte, `aligned` holds the byte that was kept for it, or GAP.
"""

import math

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import get, load_word, shift_right
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import mix

LOSS_KINDS = ("case", "punctuation", "non_ascii", "newlines", "spaces")
GAP = 0xFF  # UTF-8 never uses this byte.
SAMPLE_BYTES = 1_000_000
MAX_EDIT_BYTES = 24  # in both texts together
ORDERS, TABLE_BITS, SYMBOLS = 4, 20, 512


def count_losses(source: Batch, kept: Batch, keeps_positions: bool) -> np.ndarray:
    """Count, for each document, how many bytes of each kind do not come back."""
    losses = np.empty((source.texts, len(LOSS_KINDS)), np.int64)
    _count_by_kind(source, _align_with_source(source, kept, keeps_positions), losses)
    return losses


def estimate_lost_bits(source: Batch, kept: Batch, keeps_positions: bool) -> float:
    """Return the size of a code that would restore the source from the kept text."""
    aligned = _align_with_source(source, kept, keeps_positions)[: source.size]
    is_kept = aligned != GAP
    # A dropped byte is a symbol from 256 up, so that the code also says where the gaps are.
    symbols = source.data[: source.size] + 256 * (~is_kept).astype(np.int16)
    kept_text = np.pad(aligned[is_kept], (0, 8))
    learned = _code_length(symbols, kept_text, np.zeros((1 << TABLE_BITS, 2), np.int32))
    # That code pays to learn that nearly every byte stays. Where few change, a list of them is shorter.
    changed, size = int((aligned != source.data[: source.size]).sum()), source.size
    places = (math.lgamma(size + 1) - math.lgamma(changed + 1) - math.lgamma(size - changed + 1)) / math.log(
        2
    )
    return min(learned, places + changed * math.log2(SYMBOLS) + 2 * math.log2(changed + 1))


def _align_with_source(source: Batch, kept: Batch, keeps_positions: bool) -> np.ndarray:
    if keeps_positions:
        return kept.data
    aligned = np.full(source.size, GAP, np.uint8)
    _align(source, kept, aligned)
    return aligned


@kernel
def _count_by_kind(source: Batch, aligned: np.ndarray, losses: np.ndarray) -> None:
    for text in range(len(losses)):
        lost = letters = non_ascii = newlines = spaces = 0
        # This loop has no branch, so that the compiler can vectorize it.
        for at in range(source.offsets[text], source.offsets[text + 1]):
            byte = get(source.data, at)
            differs = byte != get(aligned, at)
            lost += differs
            is_letter = (byte | 0x20 >= 0x61) & (byte | 0x20 <= 0x7A)
            letters += is_letter & (byte ^ 0x20 == get(aligned, at))
            takes_accent = is_letter & (get(aligned, at) >= 0x80) & (get(aligned, at) != GAP)
            non_ascii += differs & ((byte >= 0x80) | takes_accent)
            newlines += differs & ((byte == 0x0A) | (byte == 0x0D))
            spaces += differs & ((byte == 0x20) | (byte == 0x09))
        losses[text, 0], losses[text, 1] = letters, lost - letters - non_ascii - newlines - spaces
        losses[text, 2], losses[text, 3], losses[text, 4] = non_ascii, newlines, spaces


@kernel
def _align(source: Batch, kept: Batch, aligned: np.ndarray) -> None:
    """Walk both texts. Where they differ, skip the shortest edit after which they agree again."""
    for text in range(len(source.offsets) - 1):
        at, stop = source.offsets[text], source.offsets[text + 1]
        kept_at, kept_stop = kept.offsets[text], kept.offsets[text + 1]
        while at < stop and kept_at < kept_stop:
            byte, kept_byte = get(source.data, at), get(kept.data, kept_at)
            if _alike(byte, kept_byte):
                source_step, kept_step = 1, 1
            elif byte <= 0x20:
                source_step, kept_step = 1, 0
            else:
                source_step, kept_step = _shortest_edit(source.data[at:stop], kept.data[kept_at:kept_stop])
            for step in range(min(source_step, kept_step)):
                aligned[at + step] = kept.data[kept_at + step]
            at, kept_at = at + source_step, kept_at + kept_step


@helper
def _alike(first: int, second: int) -> bool:
    return first == second or (first <= 0x20 and second <= 0x20)


@helper
def _shortest_edit(source: np.ndarray, kept: np.ndarray) -> tuple[int, int]:
    """Return how many bytes to skip in each text, so that their next two bytes agree."""
    for width in range(1, MAX_EDIT_BYTES):
        for source_step in range(min(width, len(source)), max(width - len(kept), 0) - 1, -1):
            kept_step = width - source_step
            agree = min(2, len(source) - source_step) == min(2, len(kept) - kept_step)
            for step in range(min(2, len(source) - source_step) if agree else 0):
                agree &= _alike(source[source_step + step], kept[kept_step + step])
            if agree:
                return source_step, kept_step
    return _character_length(source), _character_length(kept)


@helper
def _character_length(text: np.ndarray) -> int:
    length = 1
    while length < len(text) and text[length] >> 6 == 0b10:
        length += 1
    return length


@kernel
def _code_length(symbols: np.ndarray, kept_text: np.ndarray, counts: np.ndarray) -> float:
    """Code each symbol, then learn it. Contexts of growing length are blended as Witten and Bell proposed.

    The first context is the next kept byte. The second adds the last source byte, and the third the last
    three. Outside a word, a fourth adds the next four kept bytes. `history` holds the last three symbols in
    9 bits each, with every letter written as "a" or "A". `counts` is a hash table: a row holds a context's
    total and its number of distinct symbols, or the count of one symbol in one context.
    """
    bits, history, kept = 0.0, 0, 0
    for symbol in symbols:
        inside_word = history & 0x1FF == 0x61
        ahead = 0 if inside_word else load_word(kept_text, kept) & 0xFFFFFFFF
        probability = 1 / SYMBOLS
        for order in range(ORDERS - inside_word):
            seen = history & (0, 0x1FF, 0x7FFFFFF, 0x7FFFFFF)[order]
            context = mix(seen << 2 | order, ahead if order == 3 else get(kept_text, kept))
            row = shift_right(context, 64 - TABLE_BITS)
            entry = shift_right(mix(context, symbol), 64 - TABLE_BITS)
            total, distinct = counts[row, 0], counts[row, 1]
            if distinct:
                probability = (min(counts[entry, 0], total) + distinct * probability) / (total + distinct)
            counts[row, 1] += counts[entry, 0] == 0
            counts[row, 0] += 1
            counts[entry, 0] += 1
        bits -= math.log2(probability)
        is_letter = 0x61 <= symbol | 0x20 <= 0x7A
        history = (history << 9 | (symbol & 0x60 | 1 if is_letter else symbol)) & 0x7FFFFFF
        kept += symbol < 256
    return bits
