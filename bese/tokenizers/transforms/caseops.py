"""CaseOps is the case transform of the challenge's records (openai/parameter-golf, pull request 1729).

Each word of ASCII letters is lowered. A word of two or more capitals gets U+E002 in front. In any other word,
a capital gets U+E001 if it is the first letter, and U+E003 if not. A marker in the text itself gets U+E004.

>>> from bpe_fast.batch import Scratch
>>> ascii(TRANSFORM.apply(Batch.of([b"My BBC iPod"]), Scratch()).text(0).decode())
"'\\\\ue001my \\\\ue002bbc i\\\\ue003pod'"
"""

import numpy as np

from bese.formats.byte_table import CASEOPS_MARKERS
from bese.tokenizers.alignment import NO_ORIGINS, AlignedTransform, has_room, record_block_origins
from bese.tokenizers.capitals import (
    LOWER,
    capital_mask,
    capital_run_length,
    empty_like,
    is_lowercase,
    starts_word,
)
from bpe_fast.batch import Batch
from bpe_fast.chain import Chain, one_text
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, load_word, lowest_bit, put, store_word
from bpe_fast.jit import helper, kernel

TITLE, ALL_CAPITALS, NEXT_CAPITAL, ESCAPE = (
    int.from_bytes(text.encode(), "little") for text in CASEOPS_MARKERS
)
MARKER_BYTES, FIRST_BYTE = 3, TITLE & 0xFF


class CaseOps(AlignedTransform):
    name = "caseops"
    markers = CASEOPS_MARKERS
    table_counts_source = False  # A marker stands for three bytes after an escape, and otherwise for none.

    def rewrite(self, batch: Batch, out: Batch, origins: np.ndarray) -> bool:
        return _mark_capitals(batch, out, origins)

    def invert(self, batch: Batch) -> Batch:
        out = empty_like(batch)
        _restore_capitals(batch, out)
        return out

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        out = one_text(2 * len(batch.data))
        chain.add(_mark_capitals, batch, out, NO_ORIGINS, low=True)
        return out

    def chain_inverse(self, chain: Chain, batch: Batch) -> Batch:
        out = one_text(len(batch.data))
        chain.add(_restore_capitals, batch, out)
        return out


TRANSFORM = CaseOps()


@helper
def _marker_at(data: np.ndarray, at: int, stop: int) -> int:
    """Return the marker that starts at a byte, or 0."""
    found = load_word(data, at) & 0xFFFFFF
    is_marker = found & 0xFFFF == TITLE & 0xFFFF and TITLE <= found <= ESCAPE
    return found if is_marker and at + MARKER_BYTES <= stop else 0


@kernel
def _mark_capitals(batch: Batch, out: Batch, origins: np.ndarray) -> bool:
    """Write the marked texts and their origins. Return False if `out` is too short.

    A marker's origin is the byte after it, so the marker stands for no source byte.
    """
    data, size = batch.data, 0
    for text in range(len(batch.offsets) - 1):
        start = at = batch.offsets[text]
        stop = batch.offsets[text + 1]
        while at < stop:
            if not has_room(out, size):
                return False
            special = capital_mask(data, at) | bytes_between(data, at, FIRST_BYTE, FIRST_BYTE)
            length, marker = min(lowest_bit(special), stop - at), 0
            copy_bytes(out.data, size, data, at, 64)
            record_block_origins(origins, size + text, at + text)
            at, size = at + length, size + length
            if length == 64 or at == stop:
                continue
            if get(data, at) == FIRST_BYTE:
                length, lower, marker = 1, 0, ESCAPE if _marker_at(data, at, stop) else 0
            else:
                length, lower = capital_run_length(data, start, at, stop), LOWER
                if length > 1:
                    marker = ALL_CAPITALS
                else:
                    marker = TITLE if starts_word(data, start, at) else NEXT_CAPITAL
            if not has_room(out, size + length):
                return False
            store_word(out.data, size, marker)
            inserted = MARKER_BYTES if marker else 0
            for step in range(length):
                put(out.data, size + inserted + step, get(data, at + step) | lower)
            if len(origins):
                for step in range(inserted + length):
                    put(origins, size + text + step, at + text + max(step - inserted, 0))
            at, size = at + length, size + inserted + length
        out.offsets[text + 1] = size
        if len(origins):
            origins[size + text] = stop + text
    return True


@kernel
def _restore_capitals(batch: Batch, out: Batch) -> None:
    """Undo `_mark_capitals`. A marker that has nothing to act on is left out."""
    data, size = batch.data, 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while at < stop:
            plain = min(lowest_bit(bytes_between(data, at, FIRST_BYTE, FIRST_BYTE)), stop - at)
            marker = _marker_at(data, at, stop)
            if not marker:
                copy_bytes(out.data, size, data, at, 64)
                at, size = at + max(plain, 1), size + max(plain, 1)
                continue
            at += MARKER_BYTES
            if marker != ESCAPE:
                end = stop if marker == ALL_CAPITALS else min(at + 1, stop)
                while at < end and is_lowercase(get(data, at)):
                    put(out.data, size, get(data, at) ^ LOWER)
                    at, size = at + 1, size + 1
            elif _marker_at(data, at, stop):
                store_word(out.data, size, _marker_at(data, at, stop))
                at, size = at + MARKER_BYTES, size + MARKER_BYTES
        out.offsets[text + 1] = size
