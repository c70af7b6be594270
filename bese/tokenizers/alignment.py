"""This module finds the source bytes of each token, for transforms that a byte table cannot account for.

A transform records the origin of each byte that it writes, which is the place in its input that the byte came
from. The end of each text needs an origin too, so byte `at` of text number `text` has the place `at + text`.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from bese.errors import InputError
from bese.tokenizers.stages import Transform
from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import helper, kernel

NO_ORIGINS = np.empty(0, np.uint32)
MAX_PLACES = 2**32


class AlignedTransform(Transform):
    """This kind of transform can record the origin of each byte that it writes."""

    @abstractmethod
    def rewrite(self, batch: Batch, out: Batch, origins: np.ndarray) -> bool:
        """Fill `out`, and `origins` unless that is empty. Return False if `out.data` is too short."""

    def apply(self, batch: Batch, scratch: Scratch) -> Batch:
        return self.align(batch, scratch, with_origins=False)[0]

    def align(self, batch: Batch, scratch: Scratch, with_origins: bool = True) -> tuple[Batch, np.ndarray]:
        """Return the rewritten texts and their origins. Both live in `scratch`."""
        name, room = type(self).__name__, batch.size + batch.size // 2 + batch.texts + 4 * PADDING
        while True:
            out = Batch(scratch.array(name, room, np.uint8), np.zeros_like(batch.offsets))
            places = len(out.data) + out.texts
            origins = scratch.array(f"{name} origins", places, np.uint32) if with_origins else NO_ORIGINS
            if self.rewrite(batch, out, origins):
                return out, origins
            room = 2 * len(out.data)


def apply_with_origins(
    transforms: Sequence[Transform], batch: Batch, scratch: Scratch
) -> tuple[Batch, tuple[np.ndarray, ...]]:
    """Return the transformed texts, and each transform's origins, starting with the last transform's."""
    all_origins = []
    for stage in transforms:
        assert isinstance(stage, AlignedTransform)
        if batch.size + batch.texts >= MAX_PLACES:
            raise InputError(f"a transformed document is longer than {MAX_PLACES:,} bytes. Cut it up.")
        batch, origins = stage.align(batch, scratch)
        all_origins.append(origins)
    return batch, tuple(reversed(all_origins))


def source_lengths(
    texts: Batch, all_origins: tuple[np.ndarray, ...], token_lengths: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return each token's length in the source, given its length in the transformed `texts`.

    A token spans the source from the origin of its first byte to the origin of the next token's first byte.
    Each text's first token is BOS, which spans nothing.
    """
    if token_lengths.sum() != texts.size:  # The kernel would read outside the origins.
        raise AssertionError("the tokens do not cover the transformed texts")
    spans = np.empty(len(token_lengths), np.uint32)
    _measure(all_origins, token_lengths, offsets, spans)
    return spans


@helper
def has_room(out: Batch, size: int) -> bool:
    """Return whether `size` bytes fit, with room for a block to be copied after them."""
    return size + 2 * PADDING <= len(out.data)


@helper
def record_block_origins(origins: np.ndarray, place: int, origin: int) -> None:
    """Record that 64 bytes were copied unchanged. If fewer were, later records overwrite the rest."""
    if len(origins):
        for step in range(64):
            put(origins, place + step, origin + step)


@kernel
def _measure(
    alignments: tuple[np.ndarray, ...], lengths: np.ndarray, offsets: np.ndarray, spans: np.ndarray
) -> None:
    place = -1
    for text in range(len(offsets) - 1):
        place += 1  # This skips the place for the end of the previous text.
        start = _origin(alignments, place)
        spans[offsets[text]] = 0
        for at in range(offsets[text] + 1, offsets[text + 1]):
            place += get(lengths, at)
            end = _origin(alignments, place)
            put(spans, at, end - start)
            start = end


@helper
def _origin(alignments: tuple[np.ndarray, ...], place: int) -> int:
    for origins in alignments:
        place = get(origins, place)
    return place
