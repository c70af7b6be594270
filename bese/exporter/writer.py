"""Write encoded documents into shards, in order, and keep the journal that a restart resumes from.

This thread only decides where tokens go. Others write and checksum them, and one more writes the journal.
"""

import dataclasses
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from bese.corpus.selection import Splits
from bese.exporter.appending import Appender, GrowingFile
from bese.exporter.encoding import Documents, EncodedDocuments
from bese.exporter.folder import ORIGINS_STEP, ExportFolder, sync
from bese.exporter.mixing import Mixer
from bese.exporter.shuffling import Shuffler
from bese.exporter.sidecar import fit_counts
from bese.exporter.split_writer import SplitWriter
from bese.shards.manifest import (
    ORIGIN_BITS,
    ORIGINS_HEADER_BYTES,
    ORIGINS_NAME,
    SPILL_NAME,
    CompanionEntry,
    Dropped,
    Manifest,
)
from bese.tokenizers.loss import Loss

CHECKPOINT_SECONDS = 0.5
MAX_WRITERS = 4


class Writer:
    def __init__(
        self, folder: ExportFolder, splits: Splits, mixer: Mixer, threads: int, start: Manifest
    ) -> None:
        self._folder, self._plan, self._splits, self._mixer = folder, folder.plan, splits, mixer
        folder.rewind_to(start)
        writers = min(threads, MAX_WRITERS)
        self._pool = ThreadPoolExecutor(writers + 1)
        self._appender = Appender(self._pool, most_pending=2 * writers)
        self._checkpoint: Future[None] | None = None
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        self.val, self.train = (
            SplitWriter(name, start.splits[name], folder, self._appender) for name in ("val", "train")
        )
        self._val_bytes = start.splits["val"].source_bytes
        self._origins = self._continue(start.origins, ORIGINS_NAME, ORIGINS_HEADER_BYTES)
        self._shuffler = None
        if (seed := splits.selection.shuffle) is not None:
            spill = self._continue(start.spill, SPILL_NAME, 0)
            self._shuffler = Shuffler(seed, self._plan.layout.dtype, spill, self._appender)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    @property
    def has_shuffled(self) -> bool:
        return self._shuffler is not None and self.train.documents > 0

    def add_validation(self, encoded: EncodedDocuments) -> None:
        counts = encoded.source_lengths
        if counts is not None:
            counts = fit_counts(counts, encoded.offsets, self._plan.layout.marks, self.val.documents)
        self.val.append(encoded.ids, encoded.offsets, counts)
        self._val_bytes += int(encoded.source_bytes.sum())
        self._mixer.readers[0].digest.update(encoded.hashes.data)
        self._mixer.count_losses(encoded, slice(None))
        self._checkpoint_if_due()

    def add(self, documents: Documents) -> None:
        """Take the training documents that the mixer has just yielded."""
        if self._shuffler:
            self._shuffler.add(documents)
        else:
            self._write(documents)
        self._checkpoint_if_due()

    def origins(self) -> Iterator[np.ndarray]:
        """Yield the origins of all the training documents so far, in any order."""
        self._appender.wait()
        yield from self._folder.read_origins(self._origins.size)
        yield from self._shuffler.origins() if self._shuffler else ()

    def missing_space(self) -> int:
        """Return how many more bytes the disk needs for a shuffle's shards. Save what has been done."""
        if not self._shuffler:
            return 0
        self._start_checkpoint().result()
        sources = self._mixer.sources
        tokens = sum(source.tokens for source in sources) - self.train.tokens
        documents = sum(source.documents for source in sources) - self.train.documents
        needed = self._plan.layout.dtype.itemsize * tokens + 8 * documents
        return max(needed - shutil.disk_usage(self._folder.path).free, 0)

    def finish(self) -> Manifest:
        for documents in self._shuffler.shuffled(self.train.documents) if self._shuffler else ():
            self._write(documents)
            self._checkpoint_if_due()
        self._appender.wait()
        if self._checkpoint:
            self._checkpoint.result()
        for split in self.val, self.train:
            split.even_out_tail()
        manifest = dataclasses.replace(self._snapshot(), spill=None)
        if manifest.whole_corpus:  # Otherwise reading ran ahead, so this count would depend on the threads.
            skipped = self._splits.corpus.skipped + self._splits.skipped
            manifest = dataclasses.replace(manifest, skipped_records=skipped)
        self._folder.finish(manifest)
        return manifest

    def _continue(self, entry: CompanionEntry | None, name: str, header_bytes: int) -> GrowingFile:
        size, crc32 = (entry.size, entry.crc32) if entry else (0, 0)
        return GrowingFile(name, self._folder.unfinished(name), header_bytes, size, crc32)

    def _write(self, documents: Documents) -> None:
        selection = self._splits.selection
        if selection.weights or self._shuffler or self._mixer.dropped != Dropped():
            if not self._origins.size:
                self._write_plain_origins(self.train.documents)
            if len(documents.origins):
                self._appender.append(self._origins, documents.origins)
        self.train.append(documents.ids, documents.offsets)

    def _write_plain_origins(self, documents: int) -> None:
        """Write the origins of the documents before the first that was dropped, which needed none so far."""
        for number, source in enumerate(self._mixer.sources):
            first, count = (
                (number << ORIGIN_BITS) + self._splits.selection.heads[number],
                min(source.read, documents),
            )
            for start in range(0, count, ORIGINS_STEP):
                self._appender.append(
                    self._origins, first + np.arange(start, min(start + ORIGINS_STEP, count))
                )
            documents -= count

    def _checkpoint_if_due(self) -> None:
        is_due = time.monotonic() >= self._checkpoint_due and (
            not self._checkpoint or self._checkpoint.done()
        )
        if is_due and (not self._shuffler or self._shuffler.can_spill):
            self._start_checkpoint()

    def _start_checkpoint(self) -> Future[None]:
        if self._checkpoint:
            self._checkpoint.result()  # This raises the last checkpoint's error, if it had one.
        if self._shuffler:
            self._shuffler.spill()
        manifest, paths = self._snapshot(), self._appender.take_touched()

        def checkpoint() -> None:
            sync(paths)
            self._folder.write_journal(manifest)

        self._checkpoint = self._pool.submit(checkpoint)
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        return self._checkpoint

    def _snapshot(self) -> Manifest:
        self._appender.wait()
        mixer, corpus, empty = self._mixer, self._splits.corpus, self._plan.empty_manifest
        loses_only_what_we_count = self._plan.tokenizer.loss in Loss.UNKNOWN_BYTES | Loss.MISSING_BYTES
        lossless = loses_only_what_we_count and not (mixer.unknown_tokens or mixer.dropped_bytes)
        sources = mixer.sources
        train_bytes = sum(source.source_bytes for source in sources)
        return dataclasses.replace(
            empty,
            tokenizer=dataclasses.replace(empty.tokenizer, lossless=lossless),
            reader=corpus.options.to_record(),
            splits={"val": self.val.to_entry(self._val_bytes), "train": self.train.to_entry(train_bytes)},
            sources=sources,
            dropped=mixer.dropped,
            lossy_source=self._splits.lossy_source,
            source_digest=mixer.source_digest,
            unknown_tokens=mixer.unknown_tokens,
            whole_corpus=all(source.epochs == 1 for source in sources),
            dropped_bytes=mixer.dropped_bytes or None,
            origins=self._origins.to_entry(),
            spill=self._shuffler.file.to_entry() if self._shuffler else None,
        )
