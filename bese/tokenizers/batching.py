"""These helpers turn a caller's texts into batches, and join the batches' ids into one array."""

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bese.errors import InputError
from bese.tokenizers.specials import Encoded
from bpe_fast import Batch
from bpe_fast.batch import BATCH_BYTES


class IdCollector:
    """An IdCollector joins numbered parts in order, although threads finish them in any order.

    A part is usually copied by the thread that made it, while it is still in that core's cache. Only its
    place is found under the lock, since the first touch of fresh memory is slow.
    """

    def __init__(self, expected_ids: int, dtype: Any) -> None:
        self._ids = np.empty(expected_ids, dtype)  # Pages that stay untouched cost nothing.
        self._offsets = [np.zeros(1, np.int64)]
        self._size = self._next_part = 0
        self._waiting: dict[int, Encoded] = {}
        self._overflow: list[tuple[int, np.ndarray]] = []  # the parts that did not fit, with their places
        self._lock = threading.Lock()

    def add(self, number: int, part: Encoded) -> None:
        placed: list[tuple[int, np.ndarray]] = []
        with self._lock:
            self._waiting[number] = part
            while self._next_part in self._waiting:
                ids, offsets = self._waiting.pop(self._next_part)
                self._offsets.append(self._size + offsets[1:])
                (placed if self._size + len(ids) <= len(self._ids) else self._overflow).append(
                    (self._size, ids)
                )
                self._size, self._next_part = self._size + len(ids), self._next_part + 1
        self._copy(placed)

    def finish(self) -> Encoded:
        self._ids.resize(self._size, refcheck=False)
        self._copy(self._overflow)
        return self._ids, np.concatenate(self._offsets)

    def _copy(self, parts: list[tuple[int, np.ndarray]]) -> None:
        for start, ids in parts:
            self._ids[start : start + len(ids)] = ids


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, because fresh pages for each group would slow encoding down.

    Once it has freed a block of some size, glibc keeps up to twice that much instead of returning it.
    """
    np.empty(6 * BATCH_BYTES, np.uint8)


def as_bytes(text: object) -> bytes:
    if isinstance(text, str):
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text has a lone surrogate at character {error.start}, which is not Unicode. Pass bytes."
            ) from None
    if isinstance(text, bytes | bytearray | memoryview):
        return bytes(text)
    raise InputError(f"a text must be str or bytes, not {type(text).__name__}.")


def as_ids(ids: object, vocab_size: int) -> np.ndarray:
    """Return a caller's ids as int64. Raise InputError for one that is not in the vocabulary."""
    array = None
    if isinstance(ids, Iterable):
        with contextlib.suppress(ValueError):  # NumPy refuses lists of unequal lengths.
            array = np.asarray(ids if isinstance(ids, Sequence | np.ndarray) else list(ids))
    if array is None or array.ndim != 1:
        raise InputError(f"ids is {ids!r:.40}. Give one flat list of ids.")
    if array.size and not (array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < vocab_size):
        wrong = next((item for item in array.tolist() if item not in range(vocab_size)), array[0])
        raise InputError(f"{wrong} is no id of this tokenizer. Give ids from 0 to {vocab_size - 1}.")
    return array.astype(np.int64)


def as_batch(texts: list[Any]) -> Batch:
    try:  # This avoids a Python call for each text, because other threads are waiting for the GIL.
        return Batch.of(list(map(str.encode, texts)))
    except (TypeError, UnicodeEncodeError):
        return Batch.of(list(map(as_bytes, texts)))


def group_texts(texts: list[str | bytes]) -> tuple[list[list[str | bytes]], int]:
    """Return groups of about BATCH_BYTES, and about how long all the texts are together."""
    ends = np.cumsum(np.fromiter(map(operator.length_hint, texts), np.int64, len(texts)) + 1)
    cuts = [0, *(np.flatnonzero(np.diff(ends // BATCH_BYTES)) + 1).tolist(), len(texts)]
    return [texts[first:stop] for first, stop in itertools.pairwise(cuts)], int(ends.max(initial=0))
