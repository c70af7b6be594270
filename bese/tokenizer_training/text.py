"""A tokenizer learns from the training documents that are no leaks, or from a sample of those."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from bese.corpus.hashing import hash_documents
from bese.corpus.selection import Splits
from bese.corpus.workers import Workers
from bese.display import count_of
from bese.errors import InputError
from bese.tokenizer_training.sampling import Sampler, select_texts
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
    leaks: int
    smallest_hashes: np.ndarray  # of the documents that are neither empty nor leaks
    segment_buckets: np.ndarray
    segment_lengths: np.ndarray


class TrainingText:
    """This class feeds the training text to a collector. After that, `provenance` says what was read."""

    provenance: Provenance

    def __init__(self, splits: Splits, settings: Settings, max_bytes: int | None, workers: Workers) -> None:
        self.max_bytes, self.workers, self._splits = max_bytes, workers, splits
        self._find_leaks = splits.leak_finder()
        self._transforms, self._scratches = TRANSFORMS[settings.transform], ObjectPool(Scratch)
        specials = [AddedToken(text, 0) for text in settings.special_tokens]
        self._specials = TokenMatcher(specials) if specials else None
        self._base = settings.base
        self._announced: set[str] = set()  # Merges across words read the same text again.
        for source in splits.sources:
            source.allow_second_pass()

    def collect(self, make: Callable[[], AnyCollector], default_max_bytes: int) -> AnyCollector:
        """Return a collector from `make` that has been given the text, or a sample if there is too much."""
        limit, weights = self.max_bytes or default_max_bytes, self._splits.selection.weights
        # With weights, each source is sampled by itself. Otherwise they share one sampler.
        samplers = (
            [Sampler(limit) for _ in weights] if weights else [Sampler(limit)] * len(self._splits.sources)
        )
        collector = self._collect_all(None if weights else make(), samplers)
        if collector is not None:
            return collector
        total = sum(sampler.total_bytes for sampler in set(samplers))
        if weights:
            limit = self._divide(limit, samplers, weights)
            self._announce(f"training on {limit:,} of the {total:,} bytes, sampled by weight")
        else:
            self._announce(
                f"training on an even sample of up to {limit:,} of the {total:,} bytes; --max-bytes sets this"
            )
        collector = make()
        found = self._map(
            lambda number, batch: samplers[number].find_candidates(self._without_leaks(batch)[0]), "sampling"
        )
        sample = (
            batch
            for sampler, group in itertools.groupby(found, lambda pair: samplers[pair[0]])
            for batch in sampler.choose(candidates for _, candidates in group)
        )
        for _ in self.workers.map(functools.partial(self._feed, collector), sample):
            pass
        return collector

    def _divide(self, limit: int, samplers: list[Sampler], weights: list[float]) -> int:
        """Give each sampler its share of the largest sample that every source can fill. Return its size."""
        for source, sampler, weight in zip(self._splits.sources, samplers, weights, strict=True):
            if weight and not sampler.total_bytes:
                raise InputError(f"{source.name}: it has no training text to fill its share. Leave it out.")
            limit = min(limit, round(sampler.total_bytes / weight)) if weight else limit
        for sampler, weight in zip(samplers, weights, strict=True):
            sampler.limit, sampler.fills_limit = math.ceil(limit * weight), True
        return limit

    def _collect_all(self, collector: AnyCollector | None, samplers: list[Sampler]) -> AnyCollector | None:
        """Read all the text, and count it in the samplers. Return the collector, unless it is too much."""

        def collect_and_summarize(number: int, batch: Batch) -> _BatchSummary:
            hashes = hash_documents(batch)
            kept, is_kept = self._without_leaks(batch)
            if (current := collector) is not None:  # the main thread may drop `collector` at any time
                self._feed(current, kept)
            smallest = np.unique(hashes[is_kept & (np.diff(batch.offsets) > 0)])[:KEPT_HASHES]
            return _BatchSummary(
                hashes, batch.texts - kept.texts, smallest, *samplers[number].measure(kept, hashes[is_kept])
            )

        trained, leaks, smallest_hashes = DocumentSet(), 0, np.zeros(0, np.uint64)
        for number, summary in self._map(collect_and_summarize, "reading"):
            trained, leaks = trained + DocumentSet.of(summary.document_hashes), leaks + summary.leaks
            smallest_hashes = np.union1d(smallest_hashes, summary.smallest_hashes)[:KEPT_HASHES]
            samplers[number].count(summary.segment_buckets, summary.segment_lengths)
            if samplers[number].total_bytes > samplers[number].limit:
                collector = None
        validation, parts = self._splits.validation, self._splits.validation_parts
        if not any(sampler.total_bytes for sampler in samplers):
            cause = (
                "its documents are all validation, or copies of it. Lower --val-docs, or cut a text with "
                "--txt-documents"
            )
            raise InputError(
                f"the corpus has nothing to train on: {cause if validation.size else 'it is empty'}."
            )
        if leaks:
            self._announce(f"left out {count_of(leaks, 'training document')} that would leak validation text")
        self.provenance = Provenance(
            trained,
            DocumentSet.of(hash_documents(validation)),
            tuple(smallest_hashes.tolist()),
            held_out_parts=tuple(
                DocumentSet.of(hash_documents(part)) for part in parts if 0 < part.texts < validation.texts
            ),
        )
        return collector

    def _without_leaks(self, batch: Batch) -> tuple[Batch, np.ndarray]:
        is_kept = ~self._find_leaks(batch)
        return batch if is_kept.all() else select_texts(batch, is_kept), is_kept

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            logger.info(message)

    def _feed(self, collector: Collector, batch: Batch) -> None:
        """Give the collector what a model would see: the transformed text between the special tokens."""
        with self._scratches.borrow() as scratch:
            if self._base:
                batch = self._base.before_split(batch, scratch)
            if self._specials and (stretches := self._specials.cut(batch, scratch)):
                batch = stretches.texts
            for transform in self._transforms:
                batch = transform.apply(batch, scratch)
            collector.add(batch)

    def _map(self, work: Callable[[int, Batch], Result], label: str) -> Iterator[tuple[int, Result]]:
        """Read the training documents once. Yield each batch's source, and the result of `work` on it."""
        splits = self._splits
        with splits.corpus.start_pass(self.workers, label) as reading:
            for number, weight in enumerate(splits.selection.weights or [1] * len(splits.sources)):
                with contextlib.closing(splits.training_chunks(number, self.workers.chunk_bytes)) as chunks:
                    own = reading.beside(chunks if weight else iter(()), self.workers)
                    yield from ((number, result) for _, result in own.map(functools.partial(work, number)))
