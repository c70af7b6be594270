"""A `Batch` holds many texts in two arrays. A `Scratch` holds memory that is reused from batch to batch."""

import contextlib
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bpe_fast.intrinsics import get, put
from bpe_fast.jit import kernel

PADDING = 64  # kernels read whole blocks, so this many bytes of any value must follow the last text
BATCH_BYTES = 1 << 19  # this fits a core's cache, and is enough to hide the cost of a Python call
HUGE_PAGE = 1 << 21
LARGEST_SCRATCH = 1 << 22  # an array of more elements is not kept, since only a huge document needs it


class Batch(NamedTuple):
    """Text i is `data[offsets[i]:offsets[i + 1]]`.

    >>> Batch.of([b"to", b"", b"be"]).offsets.tolist()
    [0, 2, 2, 4]
    """

    data: np.ndarray  # uint8, writable, with PADDING bytes after the last text
    offsets: np.ndarray  # int64, starting at 0

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Batch":
        data = np.frombuffer(bytearray().join([*texts, bytes(PADDING)]), np.uint8)
        return cls(data, np.array([0, *itertools.accumulate(map(len, texts))], np.int64))

    @property
    def texts(self) -> int:
        """Return the number of texts."""
        return len(self.offsets) - 1

    @property
    def size(self) -> int:
        """Return the number of bytes in all texts."""
        return int(self.offsets[-1])

    def text(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def to_list(self) -> list[bytes]:
        content = self.data[: self.size].tobytes()
        return [content[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]

    def section(self, first: int, stop: int) -> "Batch":
        """Return texts `first` to `stop - 1`, without copying their bytes."""
        offsets = self.offsets[first : stop + 1]
        return Batch(self.data[offsets[0] : offsets[-1] + PADDING], offsets - offsets[0])

    def sections(self, size: int = BATCH_BYTES) -> Iterator["Batch"]:
        """Cut between texts into batches of about `size` bytes."""
        first = 0
        while first < self.texts:
            stop = min(int(np.searchsorted(self.offsets, self.offsets[first] + size)), self.texts)
            yield self.section(first, stop)
            first = stop

    def translate(self, table: bytes) -> "Batch":
        """Return the texts with each byte `b` replaced by `table[b]`."""
        data = np.empty(self.size + PADDING, np.uint8)
        _translate(self.data[: self.size], np.frombuffer(bytearray(table), np.uint8).reshape(256), data)
        return Batch(data, self.offsets)

    def copy(self) -> "Batch":
        return Batch(self.data[: self.size + PADDING].copy(), self.offsets.copy())


class Scratch:
    """A scratch keeps named arrays for reuse, since touching fresh memory costs more than most kernels do."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def array(self, name: str, size: int, dtype: Any) -> np.ndarray:
        """Return at least `size` elements of any value. They last until `name` is asked for again."""
        if size > LARGEST_SCRATCH:
            return np.empty(size, dtype)
        array = self._arrays.get(name)
        if array is None or len(array) < size or array.dtype != dtype:
            array = self._arrays[name] = np.empty(size + size // 4, dtype)
        return array


def aligned_zeros(length: int) -> np.ndarray:
    """Return int64 zeros for a hash table, aligned to cache lines, and if it is large to huge pages.

    A large table maps its own memory, so that all of it goes back to the system when the table is freed.
    """
    if 8 * length < HUGE_PAGE:
        array, alignment = np.zeros(length + 8, np.int64), 64
    else:
        memory, alignment = mmap.mmap(-1, 8 * length + HUGE_PAGE, mmap.MAP_PRIVATE), HUGE_PAGE
        with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
            memory.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(memory, np.int64)
    first_aligned = (-array.ctypes.data % alignment) // 8
    return array[first_aligned : first_aligned + length]


@kernel
def _translate(source: np.ndarray, table: np.ndarray, target: np.ndarray) -> None:
    for at in range(len(source)):
        put(target, at, get(table, get(source, at)))
