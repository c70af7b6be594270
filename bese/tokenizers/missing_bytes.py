"""Some published vocabularies have no token for a few bytes. Their library drops those, and so must we."""

import functools

import numpy as np

from bpe_fast.batch import PADDING, Batch
from bpe_fast.chain import Chain
from bpe_fast.intrinsics import bytes_between, count_bits
from bpe_fast.jit import kernel


def count_bytes(batch: Batch, values: bytes) -> int:
    """Return how many bytes of the texts are among `values`."""
    return _count(*batch, _ranges(values)) if values else 0


def stop_at_bytes(chain: Chain, batch: Batch, values: bytes) -> None:
    """Make the chain stop at a text that holds any of `values`."""
    if values:
        chain.add(_count, *batch, _ranges(values), high=0)


def drop_bytes(batch: Batch, values: bytes) -> Batch:
    """Return the texts without the bytes that are among `values`.

    >>> drop_bytes(Batch.of([b"a-b", b"-", b"c"]), b"-").to_list()
    [b'ab', b'', b'c']
    """
    if count_bytes(batch, values) == 0:
        return batch
    is_dropped = np.isin(np.arange(256), list(values))[batch.data[: batch.size]]
    data = np.pad(batch.data[: batch.size][~is_dropped], (0, PADDING))
    return Batch(data, batch.offsets - np.searchsorted(np.flatnonzero(is_dropped), batch.offsets))


@functools.cache
def _ranges(values: bytes) -> np.ndarray:
    """Return the first and last value of each run of consecutive byte values."""
    firsts = [value for value in sorted(values) if value == 0 or value - 1 not in values]
    lasts = [value for value in sorted(values) if value == 255 or value + 1 not in values]
    return np.array([*zip(firsts, lasts, strict=True)], np.uint8)


@kernel
def _count(data: np.ndarray, offsets: np.ndarray, ranges: np.ndarray) -> int:
    count, size = 0, offsets[-1]
    for at in range(0, size, 64):
        found = 0
        for row in range(len(ranges)):
            found |= bytes_between(data, at, ranges[row, 0], ranges[row, 1])
        count += count_bits(found if size - at >= 64 else found & ~(-1 << (size - at)))
    return count
