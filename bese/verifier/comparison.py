"""Compare the shards with the source in one pass. Only the validation text stays in memory.

If an export dropped or reordered documents, its origins say which source document each one claims to be. The
shards' rows then wait in a temporary file, and are compared in the source's order.
"""

import dataclasses
import functools
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

from bese.corpus.hashing import random_keys
from bese.corpus.reading import CorpusPass
from bese.corpus.selection import Splits, join_batches
from bese.corpus.workers import Workers
from bese.formats.files import read_file
from bese.progress import Advance
from bese.shards.manifest import ORIGIN_BITS, ORIGINS_HEADER_BYTES, Manifest, SourceEntry
from bese.verifier import unmarked
from bese.verifier.inputs import Inputs
from bese.verifier.leaks import ValidationText
from bese.verifier.shard_digests import SHARD_ROW, decode_block, digest_block
from bese.verifier.source import Source
from bese.verifier.source_digests import NORMALIZED, SOURCE
from bese.verifier.stats import SplitStats

MAX_COMPARED = 1 << 16  # documents at a time


class Comparison:
    """`run` fills the statistics `val` and `train`, and the other public attributes."""

    def __init__(
        self,
        inputs: Inputs,
        splits: Splits | None,
        reading: CorpusPass | None,
        workers: Workers,
        advance: Advance,
    ) -> None:
        self._workers, self._advance, self._keys = workers, advance, random_keys()
        self._manifest, self.origins = inputs.manifest, _read_origins(inputs) if splits else None
        self.source = None
        if splits and reading:
            self.source = Source(
                splits, reading, workers, inputs.splits["val"], self._keys, self.origins is not None
            )
        self.val = SplitStats("val", inputs.splits["val"], may_be_cut=False)
        self.train = SplitStats("train", inputs.splits["train"], may_be_cut=not inputs.manifest)
        # These identify each validation document by its text's hash or, with no tokenizer, by its length.
        self.val_in_shards, self.val_in_source = Column(), Column()
        self.val_stored_hashes = Column()  # the hashes that a tokenizer's file would hold
        # These count the validation documents that training leaks, by each side. None is unknown.
        self.leaks_in_shards: int | None = None
        self.leaks_in_source: int | None = None
        self.sources: list[SourceEntry] = []  # what each gave, by the origins
        self.left_out = 0  # the documents that were read and have no place in the shards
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
            self.source.start_training()
        if self.source and self._manifest and self.origins is not None:
            self._compare_by_origin(self.source, self._manifest, self.origins)
        else:
            for shard_rows in self._read_training_rows():
                self._compare(self.train, shard_rows)
            for source_rows in self._take_up_to_total(self.train):
                self.train.add_source(source_rows)
            self.corpus_has_more = bool(self.source and self.source.has_more())
        if self.source and self.source.validation_text:
            self.leaks_in_source = self.source.validation_text.count(self.train.leaked_by_source)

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

    def _read_training_rows(self) -> Iterator[np.ndarray]:
        """Yield the rows of the training shards, and meanwhile look for leaks in them."""
        val, text = self.val.split, None
        if val.tokenizer and val.has_documents and val.stream.tokens and self.train.split.stream.tokens:
            blocks = val.stream.blocks(self._workers.chunk_bytes // 2)
            text = ValidationText(
                join_batches(self._workers.map(functools.partial(decode_block, val), blocks))
            )
        # With no text, only copies of a document's very tokens can be found.
        hashes, copies = np.unique(self._val_token_hashes.to_array(), return_counts=True)
        is_seen = np.zeros(len(hashes), bool)
        for shard_rows in self._read_shard_rows(self.train, sys.maxsize, text):
            if not text and len(hashes):
                nearest = np.searchsorted(hashes, shard_rows["token_hash"]) % len(hashes)
                is_seen[nearest[hashes[nearest] == shard_rows["token_hash"]]] = True
            yield shard_rows
        if self.train.documents and self.val.has_documents:
            self.leaks_in_shards = (
                text.count(self.train.leaked_by_shards) if text else int(copies[is_seen].sum())
            )

    def _compare_by_origin(self, source: Source, manifest: Manifest, origins: np.ndarray) -> None:
        with tempfile.TemporaryFile() as spool:
            for rows in self._read_training_rows():
                spool.write(rows.tobytes())
            spool.flush()
            shard_rows = np.memmap(spool, SHARD_ROW, "r") if self.train.documents else np.zeros(0, SHARD_ROW)
        order = np.argsort(origins[: len(shard_rows)], kind="stable")
        wanted = origins[order]
        for number, claimed in enumerate(manifest.sources):
            source.start_source(number)
            first = (number << ORIGIN_BITS) + manifest.selection.heads[number]
            found = np.zeros(3, np.int64)  # documents, tokens and bytes
            for taken in source.take(round(claimed.read / (claimed.epochs or 1))):
                start, stop = np.searchsorted(wanted, [first, first + len(taken)]).tolist()
                self.left_out += len(taken) - len(np.unique(wanted[start:stop]))
                for at in range(start, stop, MAX_COMPARED):  # A short source may repeat any number of times.
                    part = slice(at, min(at + MAX_COMPARED, stop))
                    rows, source_rows = shard_rows[order[part]], source.pick(wanted[part] - first)
                    self.train.compare(rows, source_rows, source, order[part])
                    found += len(rows), rows["tokens"].sum(), source_rows["lengths"][:, SOURCE].sum()
                first += len(taken)
            documents, tokens, size = found.tolist()
            self.sources.append(
                dataclasses.replace(claimed, documents=documents, tokens=tokens, source_bytes=size)
            )
            self.corpus_has_more |= source.has_more()

    def _read_shard_rows(
        self, stats: SplitStats, max_documents: int, validation: ValidationText | None = None
    ) -> Iterator[np.ndarray]:
        """Add each block of a split to its statistics, and yield the rows of its documents."""
        work = functools.partial(digest_block, stats.split, self._keys, self.source is not None, validation)
        for digest in self._workers.map(work, stats.split.stream.blocks(self._workers.chunk_bytes // 2)):
            stats.add_block(digest)
            self._tokens_done += digest.tokens
            self._advance(self._tokens_done)
            if stats.split.has_documents:
                yield digest.rows
        if stats.split.unmarked and stats.split.tokenizer and self.source:
            yield from unmarked.locate_documents(stats, self.source, max_documents, self._keys)

    def _take_up_to_total(self, stats: SplitStats) -> Iterator[np.ndarray]:
        """For shards that show no documents, yield the source's rows until they reach the shards' count."""
        if self.source and stats.is_compared_by_total:
            while not unmarked.has_reached_total(stats) and self.source.has_more():
                yield from self.source.take(unmarked.documents_within_total(stats, self.source))

    def _compare(self, stats: SplitStats, shard_rows: np.ndarray) -> list[np.ndarray]:
        """Compare these documents with the source's next ones, and return the source's rows."""
        if not self.source:
            return []
        compared = []
        for source_rows in self.source.take(len(shard_rows)):
            stats.compare(
                shard_rows[: len(source_rows)],
                source_rows,
                self.source,
                stats.source_documents + np.arange(len(source_rows)),
            )
            shard_rows = shard_rows[len(source_rows) :]
            compared.append(source_rows)
        return compared


def _read_origins(inputs: Inputs) -> np.ndarray | None:
    entry = inputs.manifest and inputs.manifest.origins
    if not (entry and inputs.splits["train"].has_documents):
        return None
    content = read_file(inputs.folder.path / entry.file, "documents' origins")[ORIGINS_HEADER_BYTES:]
    return np.frombuffer(content, "<i8", len(content) // 8)


class Column:
    """This collects one number for each document, a block at a time."""

    def __init__(self) -> None:
        self._blocks = [np.zeros(0, np.uint64)]

    def extend(self, values: np.ndarray) -> None:
        self._blocks.append(values.astype(np.uint64))  # The copy lets the rest of the rows be freed.

    def to_array(self) -> np.ndarray:
        return np.concatenate(self._blocks)
