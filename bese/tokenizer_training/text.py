"""The text that a tokenizer learns from: the corpus less its validation documents, sampled if too large.

The sample is the segments whose hashes are smallest. So it is even over the corpus, and depends on neither
the order of the documents nor the threads.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from bese.corpus.hashing import OverlapCounter, hash_documents
from bese.corpus.reading import Corpus, CorpusPass
from bese.corpus.workers import Workers
from bese.errors import InputError
from bese.tokenizer_training.settings import Settings
from bese.tokenizers.added_tokens import AddedToken, TokenMatcher
from bese.tokenizers.provenance import KEPT_HASHES, DocumentSet, Provenance
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.threads import ObjectPool, Result

BUCKET_BITS = 16
SEGMENTS_IN_A_SAMPLE = 256  # at the least
SHORTEST_SEGMENT, LONGEST_SEGMENT = 16, 1 << 16

logger = logging.getLogger(__name__)


class Collector(Protocol):
    def add(self, batch: Batch) -> None:
        """Take in a batch, whose memory is reused afterwards. Many threads call this at once."""


AnyCollector = TypeVar("AnyCollector", bound=Collector)


class TextCollector:
    """It keeps a copy of the text, for a trainer that needs all of it at once."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []

    def add(self, batch: Batch) -> None:
        self.batches.append(batch.copy())


class _Survey(NamedTuple):
    hashes: np.ndarray  # of the documents
    smallest: np.ndarray  # of those
    buckets: np.ndarray  # of the segments
    lengths: np.ndarray  # of the segments


class TrainingText:
    provenance: Provenance

    def __init__(
        self, corpus: Corpus, settings: Settings, val_docs: int, max_bytes: int | None, workers: Workers
    ) -> None:
        self.max_bytes, self.workers = max_bytes, workers
        self._corpus, self._val_docs = corpus, val_docs
        self._transforms, self._scratches = TRANSFORMS[settings.transform], ObjectPool(Scratch)
        specials = [AddedToken(text, 0) for text in settings.special_tokens]
        self._specials = TokenMatcher(specials) if specials else None
        corpus.allow_second_pass()

    def collect(self, make: Callable[[], AnyCollector], default_max_bytes: int) -> AnyCollector:
        limit = self.max_bytes or default_max_bytes
        segment = int(np.clip(limit // SEGMENTS_IN_A_SAMPLE, min(SHORTEST_SEGMENT, limit), LONGEST_SEGMENT))
        collectors = [make()]  # emptied once the corpus proves too large
        bucket_bytes, trained = np.zeros(1 << BUCKET_BITS, np.int64), DocumentSet()
        smallest, total = np.zeros(0, np.uint64), 0

        def survey_and_collect(batch: Batch) -> _Survey:
            for collector in collectors[:]:
                self._feed(collector, batch)
            return _survey(batch, segment)

        for survey in self._map(survey_and_collect, "reading"):
            trained += DocumentSet.of(survey.hashes)
            self._copies.mark_seen(survey.hashes)
            smallest = np.union1d(smallest, survey.smallest)[:KEPT_HASHES]
            np.add.at(bucket_bytes, survey.buckets, survey.lengths)
            total += int(survey.lengths.sum())
            if total > limit:
                collectors.clear()
        if total == 0:
            cause = "its documents are all validation. Lower --val-docs, or cut a text with --txt-documents"
            raise InputError(
                f"the corpus has nothing to train on: {cause if self._held_out.documents else 'it is empty'}."
            )
        self.provenance = Provenance(trained, self._held_out, tuple(smallest.tolist()), self._copies.seen)
        if collectors:
            return collectors[0]
        collector = make()
        logger.info(
            f"training on an even sample of up to {limit:,} of the {total:,} bytes; --max-bytes sets this"
        )
        for _ in self.workers.map(
            functools.partial(self._feed, collector), self._sample(bucket_bytes, limit, segment)
        ):
            pass
        return collector

    def _feed(self, collector: Collector, batch: Batch) -> None:
        """Give the collector what a model would see: the transformed text between the special tokens."""
        with self._scratches.borrow() as scratch:
            if self._specials and (stretches := self._specials.cut(batch, scratch)):
                batch = stretches.texts
            for transform in self._transforms:
                batch = transform.apply(batch, scratch)
            collector.add(batch)

    def _sample(self, bucket_bytes: np.ndarray, limit: int, segment: int) -> Iterator[Batch]:
        whole_buckets = int(np.searchsorted(np.cumsum(bucket_bytes), limit, "right"))
        room = limit - int(bucket_bytes[:whole_buckets].sum())
        if room < limit / 2:  # otherwise one segment recurs so often that some of its copies must be taken
            room = 0
        for batch, buckets in self._map(functools.partial(_select, whole_buckets, segment), "sampling"):
            lengths = np.diff(batch.offsets)
            extra = np.cumsum(lengths * (buckets == whole_buckets))
            yield _take(batch, (buckets < whole_buckets) | (extra <= room))
            room -= int(extra[-1]) if len(extra) else 0

    def _map(self, work: Callable[[Batch], Result], label: str) -> Iterator[Result]:
        with self._corpus.start_pass(self.workers, label) as reading:
            if rest := self._hold_out(reading):
                yield work(rest)
            yield from (result for _, result in reading.map(work))

    def _hold_out(self, reading: CorpusPass) -> Batch | None:
        """Read past the validation documents. Return what follows them in the last batch."""
        self._held_out, not_empty, rest = DocumentSet(), [np.zeros(0, np.uint64)], None
        for _, batch in reading.map(Batch.copy) if self._val_docs else ():
            held = batch.section(0, min(batch.texts, self._val_docs - self._held_out.documents))
            hashes = hash_documents(held)
            self._held_out += DocumentSet.of(hashes)
            not_empty.append(hashes[np.diff(held.offsets) > 0])
            if self._held_out.documents == self._val_docs:
                rest = batch.section(held.texts, batch.texts)
                break
        self._copies = OverlapCounter(np.concatenate(not_empty))
        return rest


def _survey(batch: Batch, segment: int) -> _Survey:
    hashes, segments = hash_documents(batch), _cut(batch, segment)
    smallest = np.unique(hashes[np.diff(batch.offsets) > 0])[:KEPT_HASHES]
    buckets = _buckets(hashes if segments is batch else hash_documents(segments))
    return _Survey(hashes, smallest, buckets, np.diff(segments.offsets))


def _select(last_bucket: int, segment: int, batch: Batch) -> tuple[Batch, np.ndarray]:
    segments = _cut(batch, segment)
    buckets = _buckets(hash_documents(segments))
    return _take(segments, buckets <= last_bucket), buckets[buckets <= last_bucket]


def _buckets(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - BUCKET_BITS)).astype(np.int64)


def _cut(batch: Batch, size: int) -> Batch:
    """Return the same bytes, with long documents cut between characters into segments of about `size`."""
    long = np.flatnonzero(np.diff(batch.offsets) > size)
    if len(long) == 0:
        return batch
    cuts = np.concatenate(
        [np.arange(batch.offsets[text] + size, batch.offsets[text + 1], size) for text in long]
    )
    for _ in range(min(3, size - 1)):
        cuts -= batch.data[cuts] >> 6 == 0b10
    return Batch(batch.data, np.sort(np.concatenate([batch.offsets, cuts])))


def _take(batch: Batch, wanted: np.ndarray) -> Batch:
    lengths = np.diff(batch.offsets)
    data = batch.data[: batch.size][np.repeat(wanted, lengths)]
    return Batch(np.pad(data, (0, PADDING)), np.concatenate([[0], np.cumsum(lengths[wanted])]))
