"""A corpus that is too large is sampled: the sample is the segments of text whose hashes are smallest.

So it is even over the corpus, and depends on neither the order of the documents nor the threads. A first pass
adds up the bytes in each bucket of hashes. That shows how many buckets fit, and a second pass takes those.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from bese.corpus.hashing import hash_documents
from bpe_fast.batch import PADDING, Batch

BUCKET_BITS = 16
MIN_SEGMENTS = 256  # segments are made short enough that a sample has this many
SHORTEST_SEGMENT, LONGEST_SEGMENT = 16, 1 << 16

Candidates = tuple[Batch, np.ndarray]  # segments, and the bucket of each


class Sampler:
    """A sampler picks at most `limit` bytes. `measure` and `find_candidates` may run on any thread."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.fills_limit = False  # If True, the sample is as large as can be, and may depend on the order.
        self.total_bytes = 0
        shortest = min(SHORTEST_SEGMENT, limit)
        self._segment_bytes = int(np.clip(limit // MIN_SEGMENTS, shortest, LONGEST_SEGMENT))
        self._bucket_bytes = np.zeros(1 << BUCKET_BITS, np.int64)

    def measure(self, batch: Batch, document_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the bucket and the length of each segment of a batch, for `count`."""
        segments = _cut_into_segments(batch, self._segment_bytes)
        hashes = document_hashes if segments is batch else hash_documents(segments)
        return _buckets_of(hashes), np.diff(segments.offsets)

    def count(self, buckets: np.ndarray, lengths: np.ndarray) -> None:
        np.add.at(self._bucket_bytes, buckets, lengths)
        self.total_bytes += int(lengths.sum())

    def find_candidates(self, batch: Batch) -> Candidates:
        """Return the segments of the buckets that fit and of the next one. The whole corpus is counted."""
        segments = _cut_into_segments(batch, self._segment_bytes)
        buckets = _buckets_of(hash_documents(segments))
        wanted = buckets <= self._buckets_that_fit()
        return select_texts(segments, wanted), buckets[wanted]

    def choose(self, candidates: Iterable[Candidates]) -> Iterator[Batch]:
        """Yield the sample, given the candidates of each batch."""
        next_bucket = self._buckets_that_fit()
        room = self.limit - int(self._bucket_bytes[:next_bucket].sum())
        # The next bucket is left out, unless that leaves half the sample empty. Then one segment recurs so
        # often that some of its copies must be taken.
        if room < self.limit / 2 and not self.fills_limit:
            room = 0
        for segments, buckets in candidates:
            extra_bytes = np.cumsum(np.diff(segments.offsets) * (buckets == next_bucket))
            yield select_texts(segments, (buckets < next_bucket) | (extra_bytes <= room))
            room -= int(extra_bytes[-1]) if len(extra_bytes) else 0

    def _buckets_that_fit(self) -> int:
        return int(np.searchsorted(np.cumsum(self._bucket_bytes), self.limit, "right"))


def _buckets_of(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - BUCKET_BITS)).astype(np.int64)


def _cut_into_segments(batch: Batch, size: int) -> Batch:
    """Return the same bytes, with long documents cut between characters into segments of about `size`."""
    long_texts = np.flatnonzero(np.diff(batch.offsets) > size)
    if len(long_texts) == 0:
        return batch
    cuts = np.concatenate(
        [np.arange(batch.offsets[text] + size, batch.offsets[text + 1], size) for text in long_texts]
    )
    for _ in range(min(3, size - 1)):
        is_inside_character = batch.data[cuts] >> 6 == 0b10
        cuts[is_inside_character] -= 1
    return Batch(batch.data, np.sort(np.concatenate([batch.offsets, cuts])))


def select_texts(batch: Batch, wanted: np.ndarray) -> Batch:
    lengths = np.diff(batch.offsets)
    data = batch.data[: batch.size][np.repeat(wanted, lengths)]
    return Batch(np.pad(data, (0, PADDING)), np.concatenate([[0], np.cumsum(lengths[wanted])]))
