"""Which source bytes each token stands for, behind transforms that no byte table can undo.

Byte `at` of a batch is at place `at + text`, which leaves one place for the end of each text. A transform
notes for each place of its output the origin: the place in its input that the byte came from.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from bese.errors import InputError
from bese.tokenizers.stages import TokenModel, Transform
from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import helper, kernel

NO_ORIGINS = np.empty(0, np.uint32)
MAX_PLACES = 2**32
SECTION_BYTES = 1 << 17  # so that the origins stay in a core's cache


class AlignedTransform(Transform):
    """A transform that can note its origins."""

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


def source_spans(
    transforms: Sequence[Transform],
    model: TokenModel,
    batch: Batch,
    ids: np.ndarray,
    offsets: np.ndarray,
    scratch: Scratch,
) -> np.ndarray:
    """Return the source bytes of each id, where each text's ids start with BOS.

    A token spans the source from the origin of its first byte to that of the next token's.
    """
    spans, first = np.empty(len(ids), np.uint32), 0
    for texts in batch.sections(SECTION_BYTES):
        starts, alignments = offsets[first : first + texts.texts + 1], []
        first += texts.texts
        for stage in transforms:
            assert isinstance(stage, AlignedTransform)
            if texts.size + texts.texts >= MAX_PLACES:
                raise InputError(f"a transformed document passes {MAX_PLACES:,} bytes. Cut it up.")
            texts, origins = stage.align(texts, scratch)
            alignments.append(origins)
        lengths = model.token_lengths(texts, ids[starts[0] : starts[-1]])
        if lengths.sum() != texts.size:
            raise ValueError("these ids are not those of these texts")
        _measure(tuple(reversed(alignments)), lengths, starts - starts[0], spans[starts[0] :])
    return spans


@helper
def has_room(out: Batch, size: int) -> bool:
    """Return whether `size` bytes fit, with room for a block to be copied after them."""
    return size + 2 * PADDING <= len(out.data)


@helper
def note_copied_block(origins: np.ndarray, place: int, origin: int) -> None:
    """Note that 64 bytes were copied as they are. Later notes overwrite those that were not wanted."""
    if len(origins):
        for step in range(64):
            put(origins, place + step, origin + step)


@kernel
def _measure(
    alignments: tuple[np.ndarray, ...], lengths: np.ndarray, offsets: np.ndarray, spans: np.ndarray
) -> None:
    place = -1
    for text in range(len(offsets) - 1):
        place += 1  # the end of the text before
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
