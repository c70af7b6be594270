"""Compare the shards with the source in one pass. Only the validation documents' hashes stay in memory."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from bese.corpus.hashing import OverlapCounter, random_keys
from bese.corpus.reading import CorpusPass
from bese.corpus.workers import Workers
from bese.progress import Advance
from bese.verifier import unmarked
from bese.verifier.inputs import Inputs
from bese.verifier.shard_digests import digest_block
from bese.verifier.source import Source
from bese.verifier.source_digests import NORMALIZED
from bese.verifier.tally import Tally


class Comparison:
    """`run` fills the tallies `val` and `train`, and the other public attributes."""

    def __init__(
        self, inputs: Inputs, reading: CorpusPass | None, workers: Workers, advance: Advance
    ) -> None:
        self._workers, self._advance, self._keys = workers, advance, random_keys()
        self.source = Source(reading, inputs.splits["val"], self._keys) if reading else None
        self.val = Tally("val", inputs.splits["val"], may_be_cut=False)
        self.train = Tally("train", inputs.splits["train"], may_be_cut=not inputs.manifest)
        # These identify each validation document by its text's hash or, with no tokenizer, by its length.
        self.val_in_shards, self.val_in_source = Column(), Column()
        self.val_stored_hashes = Column()  # the hashes that a tokenizer's file would hold
        self.validation_in_training = 0  # documents
        self.corpus_has_more = False  # The corpus has documents beyond those of the shards.
        self._val_token_hashes = Column()
        self._tokens_done = 0

    def run(self, val_docs: int | None) -> None:
        """Compare both splits. If `val_docs` is None, the validation set is as long as its shards are."""
        self._compare_validation(sys.maxsize if val_docs is None else val_docs)
        if self.source:
            if val_docs is None:
                rest = self._take_up_to_total(self.val)
            else:
                rest = self.source.take(val_docs - self.val.source_documents)
            for source_rows in rest:
                self.val.add_source(source_rows)
                self._remember_validation_source(source_rows)
            self.source.start_digests(fingerprints=False)
        self._compare_training()
        for source_rows in self._take_up_to_total(self.train):
            self.train.add_source(source_rows)
        self.corpus_has_more = bool(self.source and self.source.has_more())

    def _compare_validation(self, val_docs: int) -> None:
        marks = len(self.val.split.stream.marks.ids)
        for shard_rows in self._read_shard_rows(self.val, val_docs):
            is_empty = shard_rows["tokens"] <= marks  # An empty document cannot leak into training.
            self._val_token_hashes.extend(shard_rows["token_hash"][~is_empty])
            self.val_in_shards.extend(shard_rows["hash" if self.val.split.tokenizer else "counted"])
            for source_rows in self._compare(self.val, shard_rows[: val_docs - self.val.source_documents]):
                self._remember_validation_source(source_rows)

    def _remember_validation_source(self, source_rows: np.ndarray) -> None:
        column = "hashes" if self.val.split.tokenizer else "lengths"
        self.val_in_source.extend(source_rows[column][:, NORMALIZED])
        self.val_stored_hashes.extend(source_rows["stored_hash"])

    def _compare_training(self) -> None:
        overlap = OverlapCounter(self._val_token_hashes.to_array())
        for shard_rows in self._read_shard_rows(self.train, sys.maxsize):
            overlap.mark_seen(shard_rows["token_hash"])
            self._compare(self.train, shard_rows)
        self.validation_in_training = overlap.seen

    def _read_shard_rows(self, tally: Tally, max_documents: int) -> Iterator[np.ndarray]:
        """Add each block of a split to its tally, and yield the rows of its documents."""
        work = functools.partial(digest_block, tally.split, self._keys, self.source is not None)
        for digest in self._workers.map(work, tally.split.stream.blocks(self._workers.chunk_bytes // 2)):
            tally.add_block(digest)
            self._tokens_done += digest.tokens
            self._advance(self._tokens_done)
            if tally.split.has_documents:
                yield digest.rows
        if tally.split.unmarked and tally.split.tokenizer and self.source:
            yield from unmarked.locate_documents(tally, self.source, max_documents, self._keys)

    def _take_up_to_total(self, tally: Tally) -> Iterator[np.ndarray]:
        """For shards that show no documents, yield the source's rows until they reach the shards' count."""
        if self.source and tally.is_compared_by_total:
            while not unmarked.has_reached_total(tally) and self.source.has_more():
                yield from self.source.take(unmarked.documents_within_total(tally, self.source))

    def _compare(self, tally: Tally, shard_rows: np.ndarray) -> list[np.ndarray]:
        """Compare these documents with the source's next ones, and return the source's rows."""
        if not self.source:
            return []
        compared = []
        for source_rows in self.source.take(len(shard_rows)):
            tally.compare(shard_rows[: len(source_rows)], source_rows, self.source)
            shard_rows = shard_rows[len(source_rows) :]
            compared.append(source_rows)
        return compared


class Column:
    """This collects one number for each document, a block at a time."""

    def __init__(self) -> None:
        self._blocks = [np.zeros(0, np.uint64)]

    def extend(self, values: np.ndarray) -> None:
        self._blocks.append(values.astype(np.uint64))  # The copy lets the rest of the rows be freed.

    def to_array(self) -> np.ndarray:
        return np.concatenate(self._blocks)
