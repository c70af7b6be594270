"""Encoded documents, in order, become shards.

This thread only decides where tokens go. Others write and checksum them, and one more keeps the journal.
"""

import dataclasses
import hashlib
import os
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from zlib_ng import zlib_ng

from bese.corpus.reading import Corpus
from bese.errors import InputError
from bese.exporter.encoding import EncodedDocuments
from bese.exporter.folder import ExportFolder
from bese.exporter.plan import Plan
from bese.formats.manifest import Manifest, ShardEntry, SplitEntry
from bese.formats.shard import HEADER_BYTES, TOKEN_DTYPE, shard_name

CHECKPOINT_SECONDS = 0.5
MOST_WRITERS = 4


@dataclasses.dataclass
class _Split:
    documents: int
    tokens: int
    source_bytes: int
    checksums: list[int]  # of each shard's finished writes


class Writer:
    def __init__(self, folder: ExportFolder, plan: Plan, corpus: Corpus, threads: int) -> None:
        self.digest = hashlib.sha256()
        self._folder, self._plan, self._corpus = folder, plan, corpus
        self._writers = min(threads, MOST_WRITERS)
        self._pool = ThreadPoolExecutor(self._writers + 1)
        self._writes: deque[tuple[list[int], int, int, Future[int]]] = deque()  # checksums, shard, bytes
        self._unsynced: set[Path] = set()
        self._checkpoint: Future[None] | None = None
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        self._whole_corpus = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, earlier: Manifest | None) -> None:
        manifest = earlier or self._plan.empty_manifest
        self._folder.rewind_to(manifest)
        self._unknowns = manifest.unknown_tokens
        self._splits = {
            name: _Split(
                split.documents, split.tokens, split.source_bytes, [shard.crc32 for shard in split.shards]
            )
            for name, split in manifest.splits.items()
        }

    def add(self, encoded: EncodedDocuments) -> bool:
        """Returns False once the token budget is spent."""
        stop = documents = len(encoded.hashes)
        first_train = min(self._plan.val_docs - self._splits["val"].documents, documents)
        if self._plan.max_tokens:
            room = self._plan.max_tokens - self._splits["train"].tokens
            stop = int(np.searchsorted(encoded.offsets, encoded.offsets[first_train] + room, "right")) - 1
        self._append("val", encoded, 0, first_train)
        self._append("train", encoded, first_train, stop)
        self.digest.update(encoded.hashes[:stop].data)
        self._unknowns += int(np.searchsorted(encoded.unknowns, encoded.offsets[stop]))
        if time.monotonic() >= self._checkpoint_due and (not self._checkpoint or self._checkpoint.done()):
            self._start_checkpoint()
        self._whole_corpus = stop == documents
        return self._whole_corpus

    def finish(self) -> Manifest:
        if self._whole_corpus and not any(split.documents for split in self._splits.values()):
            raise InputError("the corpus has no documents, so there is nothing to export. Check its files.")
        manifest = self._snapshot()
        if self._checkpoint:
            self._checkpoint.result()
        # Reading runs ahead of a token budget, so the count would depend on the threads.
        manifest = dataclasses.replace(manifest, skipped_records=self._corpus.skipped * self._whole_corpus)
        self._folder.finish(manifest)
        return manifest

    def _append(self, name: str, encoded: EncodedDocuments, first: int, stop: int) -> None:
        split, ids = self._splits[name], encoded.ids[encoded.offsets[first] : encoded.offsets[stop]]
        split.documents += stop - first
        split.source_bytes += int(encoded.source_offsets[stop] - encoded.source_offsets[first])
        while len(ids):
            shard, filled = divmod(split.tokens, self._plan.shard_tokens)
            part, ids = ids[: self._plan.shard_tokens - filled], ids[self._plan.shard_tokens - filled :]
            path = self._folder.unfinished(shard_name(self._plan.prefix, name, shard))
            split.checksums += [0] * (filled == 0)
            split.tokens += len(part)
            self._unsynced.add(path)
            write = self._pool.submit(_write, path, HEADER_BYTES + filled * TOKEN_DTYPE.itemsize, part)
            self._writes.append((split.checksums, shard, part.nbytes, write))
            self._await_writes(leave=2 * self._writers)

    def _await_writes(self, leave: int) -> None:
        while len(self._writes) > leave:
            checksums, shard, size, write = self._writes.popleft()
            checksums[shard] = zlib_ng.crc32_combine(checksums[shard], write.result(), size)

    def _start_checkpoint(self) -> None:
        if self._checkpoint:
            self._checkpoint.result()  # raises what it met
        manifest, paths, self._unsynced = self._snapshot(), self._unsynced, set()

        def checkpoint() -> None:
            for path in paths:
                with path.open("rb") as stream:
                    os.fsync(stream.fileno())
            self._folder.write_journal(manifest)

        self._checkpoint = self._pool.submit(checkpoint)
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS

    def _snapshot(self) -> Manifest:
        self._await_writes(leave=0)
        plan, splits = self._plan, {}
        for name, split in self._splits.items():
            shards = [
                ShardEntry(
                    shard_name(plan.prefix, name, shard),
                    min(split.tokens - shard * plan.shard_tokens, plan.shard_tokens),
                    checksum,
                )
                for shard, checksum in enumerate(split.checksums)
            ]
            splits[name] = SplitEntry(split.documents, split.tokens, split.source_bytes, shards)
        lossless = plan.tokenizer.lossless or (plan.tokenizer.loses_only_unknowns and not self._unknowns)
        return dataclasses.replace(
            plan.empty_manifest,
            tokenizer=dataclasses.replace(plan.empty_manifest.tokenizer, lossless=lossless),
            reader=self._corpus.options.to_record(),
            splits=splits,
            lossy_source=self._corpus.lossy_source,
            source_digest=self.digest.hexdigest(),
            unknown_tokens=self._unknowns,
            whole_corpus=self._whole_corpus,
        )


def _write(path: Path, offset: int, tokens: np.ndarray) -> int:
    """Returns the tokens' CRC-32."""
    try:
        with os.fdopen(
            os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb"
        ) as stream:  # a mode alone would truncate
            stream.seek(offset)
            stream.write(tokens.data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    return zlib_ng.crc32(tokens.data)
