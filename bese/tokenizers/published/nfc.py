"""`to_nfc` puts a batch into Unicode's normal form C. Nearly all text is in that form already.

A kernel finds the few spans that NFC may change, and `unicodedata` normalizes only those. The spans hold
only characters of Unicode 9, the version with which Hugging Face's library trained the published models.
Unicode never changes how an assigned character is normalized, so every Python gives the same result.
"""

import functools
import itertools
import unicodedata
from pathlib import Path

import numpy as np

from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, lowest_bit, put
from bpe_fast.jit import helper, kernel
from bpe_fast.split.unicode_classes import read_classes
from bpe_fast.utf8 import character_at, character_before

INERT, BASE, MARK, CHANGING = range(4)
FIRST_LEAD = 0xCC  # U+0300 starts with this byte, and NFC moves or changes no character before it.
SEPARATOR = 0  # This character is INERT, so no span holds it.
LONG_SPAN = 256  # bytes


def to_nfc(batch: Batch, scratch: Scratch) -> Batch:
    """Return the batch in NFC. Bytes that are not UTF-8 stay as they are.

    >>> to_nfc(Batch.of([b"caf", b"e\\xcc\\x81\\xff"]), Scratch()).to_list()
    [b'caf', b'\\xc3\\xa9\\xff']
    """
    spans = scratch.array("nfc spans", batch.size + 2, np.int64)
    gathered = scratch.array("nfc gathered", 2 * batch.size + PADDING, np.uint8)
    count, size, longest = _gather_spans(batch, _classes(), spans, gathered)
    before = gathered[:size].tobytes()
    text = _sort_marks(before) if longest > LONG_SPAN else before.decode()
    after = unicodedata.normalize("NFC", text).encode()
    if after == before:
        return batch
    result = Batch(np.empty(batch.size + len(after) - size + PADDING, np.uint8), np.zeros_like(batch.offsets))
    _replace_spans(batch, spans[: 2 * count], Batch.of([after]).data, result)
    return result


@functools.cache
def _classes() -> np.ndarray:
    meanings = {"O": INERT, "B": BASE, "M": MARK, "C": CHANGING}
    return np.frombuffer(read_classes(Path(__file__).with_name("nfc9.txt"), meanings), np.uint8)


def _sort_marks(spans: bytes) -> str:
    """Decompose the text and put its marks in order. `unicodedata` takes quadratic time to order them."""
    decomposed = "".join(unicodedata.normalize("NFD", character) for character in spans.decode())
    runs = itertools.groupby(decomposed, lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


@helper
def _copy(target: np.ndarray, written: int, source: np.ndarray, start: int, stop: int) -> int:
    for step in range(0, stop - start, 32):
        copy_bytes(target, written + step, source, start + step, 32)
    return written + stop - start


@kernel
def _gather_spans(
    batch: Batch, classes: np.ndarray, spans: np.ndarray, gathered: np.ndarray
) -> tuple[int, int, int]:
    """A span is a run of MARK and CHANGING characters with the BASE before it, but not a MARK that is alone.

    Write each span's start and stop to `spans`, and its bytes and a SEPARATOR to `gathered`. Return the
    number of spans, the size of `gathered` and the length of the longest span.
    """
    data, offsets = batch
    count = written = longest = 0
    for text in range(len(offsets) - 1):
        at, stop = offsets[text], offsets[text + 1]
        while at < stop:
            if get(data, at) < FIRST_LEAD:
                at += lowest_bit(bytes_between(data, at, FIRST_LEAD, 0xF4))
                continue
            first, weight = at, 0  # The weight sums the classes, so it exceeds MARK unless a MARK is alone.
            point, length = character_at(data, at, stop)
            while get(classes, point) >= MARK:
                at, weight = at + length, weight + get(classes, point)
                point, length = character_at(data, at, stop) if at < stop else (0, 0)
            if weight:
                base, size = character_before(data, offsets[text], first) if first > offsets[text] else (0, 0)
                if get(classes, base) == BASE:
                    first, weight = first - size, weight + BASE  # It may decompose into marks of its own.
            if weight > MARK:
                put(spans, 2 * count, first)
                put(spans, 2 * count + 1, at)
                written = _copy(gathered, written, data, first, at) + 1
                put(gathered, written - 1, SEPARATOR)
                count, longest = count + 1, max(longest, at - first)
            at += length
    return count, written, longest


@kernel
def _replace_spans(batch: Batch, spans: np.ndarray, replacements: np.ndarray, result: Batch) -> None:
    span = read = written = 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while span < len(spans) and get(spans, span) < stop:
            written, end = _copy(result.data, written, batch.data, at, get(spans, span)), read
            while get(replacements, end) != SEPARATOR:
                end += 1
            written = _copy(result.data, written, replacements, read, end)
            at, read, span = get(spans, span + 1), end + 1, span + 2
        written = result.offsets[text + 1] = _copy(result.data, written, batch.data, at, stop)
