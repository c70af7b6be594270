"""A tokenizer learns from the corpus without its validation documents, or from a sample of that."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from bese.corpus.hashing import OverlapCounter, hash_documents
from bese.corpus.reading import Corpus, CorpusPass
from bese.corpus.workers import Workers
from bese.errors import InputError
from bese.tokenizer_training.sampling import Sampler
from bese.tokenizer_training.settings import Settings
from bese.tokenizers.added_tokens import AddedToken, TokenMatcher
from bese.tokenizers.provenance import KEPT_HASHES, DocumentSet, Provenance
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.batch import Batch, Scratch
from bpe_fast.threads import ObjectPool, Result

logger = logging.getLogger(__name__)


class Collector(Protocol):
    def add(self, batch: Batch) -> None:
        """Take in a batch, whose memory is reused afterwards. Many threads call this at once."""


AnyCollector = TypeVar("AnyCollector", bound=Collector)


class TextCollector:
    """This collector keeps a copy of the text, for a trainer that needs all of it at once."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []

    def add(self, batch: Batch) -> None:
        self.batches.append(batch.copy())


class _BatchSummary(NamedTuple):
    document_hashes: np.ndarray
    smallest_hashes: np.ndarray  # of the documents that are not empty
    segment_buckets: np.ndarray
    segment_lengths: np.ndarray


class TrainingText:
    """This class feeds the training text to a collector. After that, `provenance` says what was read."""

    provenance: Provenance

    def __init__(
        self, corpus: Corpus, settings: Settings, val_docs: int, max_bytes: int | None, workers: Workers
    ) -> None:
        self.max_bytes, self.workers = max_bytes, workers
        self._corpus, self._val_docs = corpus, val_docs
        self._transforms, self._scratches = TRANSFORMS[settings.transform], ObjectPool(Scratch)
        specials = [AddedToken(text, 0) for text in settings.special_tokens]
        self._specials = TokenMatcher(specials) if specials else None
        self._announced_limit = 0
        for source in corpus.sources:
            source.allow_second_pass()

    def collect(self, make: Callable[[], AnyCollector], default_max_bytes: int) -> AnyCollector:
        """Return a collector from `make` that has been given the text, or a sample if there is too much."""
        sampler = Sampler(self.max_bytes or default_max_bytes)
        collector = self._collect_all(make, sampler)
        if collector is not None:
            return collector
        if sampler.limit != self._announced_limit:  # merges across words read the same sample again
            self._announced_limit = sampler.limit
            logger.info(
                f"training on an even sample of up to {sampler.limit:,} of the {sampler.total_bytes:,} "
                "bytes; --max-bytes sets this"
            )
        collector = make()
        sample = sampler.choose(self._map(sampler.find_candidates, "sampling"))
        for _ in self.workers.map(functools.partial(self._feed, collector), sample):
            pass
        return collector

    def _collect_all(self, make: Callable[[], AnyCollector], sampler: Sampler) -> AnyCollector | None:
        """Read all the text, and count it in `sampler`. Return its collector, or None if it is too much."""
        collector: AnyCollector | None = make()

        def collect_and_summarize(batch: Batch) -> _BatchSummary:
            if (current := collector) is not None:  # the main thread may drop `collector` at any time
                self._feed(current, batch)
            hashes = hash_documents(batch)
            smallest = np.unique(hashes[np.diff(batch.offsets) > 0])[:KEPT_HASHES]
            return _BatchSummary(hashes, smallest, *sampler.measure(batch, hashes))

        trained, smallest_hashes = DocumentSet(), np.zeros(0, np.uint64)
        for summary in self._map(collect_and_summarize, "reading"):
            trained += DocumentSet.of(summary.document_hashes)
            self._copies.mark_seen(summary.document_hashes)
            smallest_hashes = np.union1d(smallest_hashes, summary.smallest_hashes)[:KEPT_HASHES]
            sampler.count(summary.segment_buckets, summary.segment_lengths)
            if sampler.total_bytes > sampler.limit:
                collector = None
        if sampler.total_bytes == 0:
            cause = "its documents are all validation. Lower --val-docs, or cut a text with --txt-documents"
            raise InputError(
                f"the corpus has nothing to train on: {cause if self._held_out.documents else 'it is empty'}."
            )
        self.provenance = Provenance(
            trained, self._held_out, tuple(smallest_hashes.tolist()), self._copies.seen
        )
        return collector

    def _feed(self, collector: Collector, batch: Batch) -> None:
        """Give the collector what a model would see: the transformed text between the special tokens."""
        with self._scratches.borrow() as scratch:
            if self._specials and (stretches := self._specials.cut(batch, scratch)):
                batch = stretches.texts
            for transform in self._transforms:
                batch = transform.apply(batch, scratch)
            collector.add(batch)

    def _map(self, work: Callable[[Batch], Result], label: str) -> Iterator[Result]:
        """Read the corpus once, and yield the result of `work` on each batch of training documents."""
        with self._corpus.start_pass(self.workers, label) as reading:
            if rest := self._hold_out(reading):
                yield work(rest)
            yield from (result for _, result in reading.map(work))

    def _hold_out(self, reading: CorpusPass) -> Batch | None:
        """Read past the validation documents. Return what follows them in the last batch."""
        self._held_out = DocumentSet()
        held_hashes = [np.zeros(0, np.uint64)]  # of the documents that are not empty
        rest = None
        if self._val_docs:
            for _, batch in reading.map(Batch.copy):
                held = batch.section(0, min(batch.texts, self._val_docs - self._held_out.documents))
                hashes = hash_documents(held)
                self._held_out += DocumentSet.of(hashes)
                held_hashes.append(hashes[np.diff(held.offsets) > 0])
                if self._held_out.documents == self._val_docs:
                    rest = batch.section(held.texts, batch.texts)
                    break
        self._copies = OverlapCounter(np.concatenate(held_hashes))
        return rest
