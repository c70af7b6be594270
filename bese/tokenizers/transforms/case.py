"""Our case transform writes text in lowercase with markers. It is reversible on any bytes.

`C` makes the next letter a capital, and `U` the whole next word. A marker goes before the word's space, so
"The" and "the" share the token " the". The text has no other capitals left, so nothing needs escaping.

>>> from bpe_fast.batch import Scratch
>>> TRANSFORM.apply(Batch.of([b"The BBC's iPlayer"]), Scratch()).to_list()
[b"CtheU bbc's iCplayer"]
"""

import numpy as np

from bese.tokenizers.capitals import (
    LOWER,
    capital_mask,
    capital_run_length,
    empty_like,
    is_lowercase,
)
from bese.tokenizers.stages import Transform
from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.chain import Chain, one_text
from bpe_fast.intrinsics import copy_bytes, get, lowest_bit, put
from bpe_fast.jit import kernel

CAPITAL, UPPER, SPACE = b"CU "


class CaseTransform(Transform):
    name = "case"
    markers = (chr(CAPITAL), chr(UPPER))

    def apply(self, batch: Batch, scratch: Scratch) -> Batch:
        out = Batch(
            scratch.array(self.name, 2 * batch.size + PADDING, np.uint8), np.zeros_like(batch.offsets)
        )
        _mark_capitals(batch, out)
        return out

    def invert(self, batch: Batch) -> Batch:
        out = empty_like(batch)
        _restore_capitals(batch, out)
        return out

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        out = one_text(2 * len(batch.data))
        chain.add(_mark_capitals, batch, out)
        return out

    def chain_inverse(self, chain: Chain, batch: Batch) -> Batch:
        out = one_text(len(batch.data))
        chain.add(_restore_capitals, batch, out)
        return out


TRANSFORM = CaseTransform()


@kernel
def _mark_capitals(batch: Batch, out: Batch) -> None:
    """Copy each text to `out` in blocks, and stop at each capital to write a marker and lower it."""
    data, size = batch.data, 0
    for text in range(len(batch.offsets) - 1):
        start = at = batch.offsets[text]
        stop = batch.offsets[text + 1]
        while at < stop:
            plain = min(lowest_bit(capital_mask(data, at)), stop - at)
            copy_bytes(out.data, size, data, at, 64)
            at, size = at + plain, size + plain
            if plain == 64 or at == stop:
                continue
            length = capital_run_length(data, start, at, stop)
            after_space = at > start and get(data, at - 1) == SPACE
            # After a space, the marker takes the space's place, and the space moves one byte on.
            put(out.data, size, SPACE)
            put(out.data, size - after_space, UPPER if length > 1 else CAPITAL)
            for step in range(length):
                put(out.data, size + 1 + step, get(data, at + step) | LOWER)
            at, size = at + length, size + 1 + length
        out.offsets[text + 1] = size


@kernel
def _restore_capitals(batch: Batch, out: Batch) -> None:
    """Undo `_mark_capitals`. A marker that no word follows is left out."""
    data, size = batch.data, 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while at < stop:
            plain = min(lowest_bit(capital_mask(data, at)), stop - at)
            copy_bytes(out.data, size, data, at, 64)
            at, size = at + plain, size + plain
            if plain == 64 or at == stop:
                continue
            marker, at = get(data, at), at + 1
            if marker != CAPITAL and marker != UPPER:  # Only a model's sample can hold another capital.
                size += 1
                put(out.data, size - 1, marker)
                continue
            if at < stop and get(data, at) == SPACE:
                put(out.data, size, SPACE)
                at, size = at + 1, size + 1
            end = stop if marker == UPPER else min(at + 1, stop)
            while at < end and is_lowercase(get(data, at)):
                put(out.data, size, get(data, at) ^ LOWER)
                at, size = at + 1, size + 1
        out.offsets[text + 1] = size
