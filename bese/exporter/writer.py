"""Write encoded documents into shards, in order, and keep the journal that a restart resumes from.

This thread only decides where tokens go. Others write and checksum them, and one more writes the journal.
"""

import dataclasses
import hashlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from bese.corpus.reading import Corpus
from bese.errors import InputError
from bese.exporter.appending import Appender
from bese.exporter.encoding import EncodedDocuments
from bese.exporter.folder import ExportFolder
from bese.exporter.split_writer import SplitWriter
from bese.formats.manifest import Manifest
from bese.tokenizers.loss import Loss

CHECKPOINT_SECONDS = 0.5
MAX_WRITERS = 4


class Writer:
    def __init__(self, folder: ExportFolder, corpus: Corpus, threads: int) -> None:
        self.digest = hashlib.sha256()
        self._folder, self._plan, self._corpus = folder, folder.plan, corpus
        writers = min(threads, MAX_WRITERS)
        self._pool = ThreadPoolExecutor(writers + 1)
        self._appender = Appender(self._pool, most_pending=2 * writers)
        self._checkpoint: Future[None] | None = None
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        self.within_budget = True  # This turns False at the first document that passes --max-tokens.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, earlier: Manifest | None) -> None:
        manifest = earlier or self._plan.empty_manifest
        self._folder.rewind_to(manifest)
        self._unknowns, self._dropped = manifest.unknown_tokens, manifest.dropped_bytes or 0
        self._val, self._train = (
            SplitWriter(name, manifest.splits[name], self._folder, self._appender)
            for name in ("val", "train")
        )

    @property
    def validation_documents(self) -> int:
        return self._val.documents

    def add(self, encoded: EncodedDocuments, sidecar_counts: np.ndarray | None = None) -> None:
        stop = documents = len(encoded.hashes)
        first_train = min(self._plan.val_docs - self._val.documents, documents)
        if self._plan.max_tokens:
            room = self._plan.max_tokens - self._train.tokens
            stop = int(np.searchsorted(encoded.offsets, encoded.offsets[first_train] + room, "right")) - 1
        self._val.append(encoded, 0, first_train, sidecar_counts)
        self._train.append(encoded, first_train, stop)
        self.digest.update(encoded.hashes[:stop].data)
        self._unknowns += int(encoded.unknown_offsets[stop])
        self._dropped += int(encoded.dropped_offsets[stop])
        if time.monotonic() >= self._checkpoint_due and (not self._checkpoint or self._checkpoint.done()):
            self._start_checkpoint()
        self.within_budget = stop == documents

    def finish(self) -> Manifest:
        if self.within_budget and not (self._val.documents or self._train.documents):
            raise InputError("the corpus has no documents, so there is nothing to export. Check its files.")
        manifest = self._snapshot()
        if self._checkpoint:
            self._checkpoint.result()
        if self.within_budget:  # Reading runs past a token budget, so that count would depend on the threads.
            manifest = dataclasses.replace(manifest, skipped_records=self._corpus.skipped)
        self._folder.finish(manifest)
        return manifest

    def _start_checkpoint(self) -> None:
        if self._checkpoint:
            self._checkpoint.result()  # This raises the last checkpoint's error, if it had one.
        manifest, paths = self._snapshot(), self._appender.take_touched()

        def checkpoint() -> None:
            for path in paths:
                with path.open("rb") as stream:
                    os.fsync(stream.fileno())
            self._folder.write_journal(manifest)

        self._checkpoint = self._pool.submit(checkpoint)
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS

    def _snapshot(self) -> Manifest:
        self._appender.wait()
        tokenizer, empty = self._plan.tokenizer, self._plan.empty_manifest
        loses_only_what_we_count = tokenizer.loss in Loss.UNKNOWN_BYTES | Loss.MISSING_BYTES
        lossless = loses_only_what_we_count and not (self._unknowns or self._dropped)
        return dataclasses.replace(
            empty,
            tokenizer=dataclasses.replace(empty.tokenizer, lossless=lossless),
            reader=self._corpus.options.to_record(),
            splits={"val": self._val.to_entry(), "train": self._train.to_entry()},
            lossy_source=self._corpus.lossy_source,
            source_digest=self.digest.hexdigest(),
            unknown_tokens=self._unknowns,
            whole_corpus=self.within_budget,
            dropped_bytes=self._dropped or None,
        )
