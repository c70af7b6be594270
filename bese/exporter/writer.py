"""Write encoded documents into shards, in order, and keep the journal that a restart resumes from.

This thread only decides where tokens go. Others write and checksum them, and one more writes the journal.
"""

import dataclasses
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from bese.corpus.selection import Splits
from bese.exporter.appending import Appender, GrowingFile, move_end
from bese.exporter.encoding import Documents, EncodedDocuments
from bese.exporter.folder import ORIGINS_STEP, ExportFolder, sync
from bese.exporter.mixing import Mixer
from bese.exporter.shuffling import Shuffler
from bese.exporter.sidecar import fit_counts
from bese.formats.shard import HEADER_BYTES, TOKEN_DTYPE
from bese.formats.shard_formats.base import Cut, IndexedFormat
from bese.shards.manifest import (
    ORIGIN_BITS,
    ORIGINS_HEADER_BYTES,
    ORIGINS_NAME,
    SPILL_NAME,
    CompanionEntry,
    Dropped,
    Manifest,
    ShardEntry,
    SplitEntry,
)
from bese.tokenizers.loss import Loss

CHECKPOINT_SECONDS = 0.5
MAX_WRITERS = 4


@dataclass(frozen=True)
class GrowingShard:
    tokens: GrowingFile
    index: GrowingFile | None
    sidecar: GrowingFile | None


class SplitWriter:
    def __init__(self, name: str, earlier: SplitEntry, folder: ExportFolder, appender: Appender) -> None:
        self._name, self._folder, self._appender = name, folder, appender
        self._plan, self._layout = folder.plan, folder.plan.layout
        self.documents, self.tokens = earlier.documents, earlier.tokens
        self._shards: list[GrowingShard] = []
        for entry in earlier.shards:
            parts = {part.file: part for part in self._layout.parts(entry)}
            shard = self._begin_shard()
            for file in filter(None, (shard.tokens, shard.index, shard.sidecar)):
                file.size, file.crc32 = parts[file.name].size, parts[file.name].crc32

    def append(self, ids: np.ndarray, offsets: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Add documents. `counts` has the sidecar's entry for each id."""
        at, end = int(offsets[0]), int(offsets[-1])
        while at < end:
            if not self._shards or self._end_of_room(offsets, at) == at:
                self._begin_shard()
            cut = self._end_of_room(offsets, at)
            shard, shard_format = self._shards[-1], self._layout.format
            if shard.index and isinstance(shard_format, IndexedFormat):
                inside = offsets[np.searchsorted(offsets, at) : np.searchsorted(offsets, cut) + 1]
                entries = shard_format.index_entries(inside - at + self._tokens_in(shard))
                self._appender.append(shard.index, entries)
            if shard.sidecar and counts is not None:
                self._appender.append(shard.sidecar, counts[at:cut])
            self._appender.append(shard.tokens, ids[at:cut])
            at = cut
        self.documents += len(offsets) - 1
        self.tokens += end - int(offsets[0])

    def even_out_tail(self) -> None:
        """If the last shard is too short for its trainer, share the last two shards' tokens evenly."""
        shortest = min(self._layout.format.usual_batch, self._plan.shard_tokens // 2)
        if len(self._shards) < 2 or self._tokens_in(self._shards[-1]) >= shortest:
            return
        before, last = self._shards[-2:]
        moved = (self._tokens_in(before) - self._tokens_in(last)) // 2
        move_end(before.tokens, last.tokens, moved * self._layout.dtype.itemsize)
        if before.sidecar and last.sidecar:
            move_end(before.sidecar, last.sidecar, moved * TOKEN_DTYPE.itemsize)

    def to_entry(self, source_bytes: int) -> SplitEntry:
        """Return the split's entry for the manifest. The appender must have no writes under way."""
        shards = [
            ShardEntry(
                shard.tokens.name,
                self._tokens_in(shard),
                shard.tokens.crc32,
                shard.index.to_entry() if shard.index else None,
                shard.sidecar.to_entry() if shard.sidecar else None,
                self._layout.format.metadata_name(shard.tokens.name),
            )
            for shard in self._shards
        ]
        return SplitEntry(self.documents, self.tokens, source_bytes, shards)

    def _tokens_in(self, shard: GrowingShard) -> int:
        return shard.tokens.size // self._layout.dtype.itemsize

    def _end_of_room(self, offsets: np.ndarray, at: int) -> int:
        """Return how far the last shard can take the documents' tokens, from `at` on."""
        filled, end = self._tokens_in(self._shards[-1]), int(offsets[-1])
        limit = at + max(self._plan.shard_tokens - filled, 0)
        if self._layout.format.cut is Cut.NOWHERE or limit >= end:
            return end
        if self._layout.format.cut is Cut.ANYWHERE:
            return limit
        fitting = int(np.searchsorted(offsets, limit, "right")) - 1
        is_too_long = offsets[fitting] == at and not filled  # Such a document gets a shard of its own.
        return int(offsets[fitting + 1 if is_too_long else fitting])

    def _begin_shard(self) -> GrowingShard:
        shard_format = self._layout.format
        name = shard_format.shard_name(self._plan.prefix, self._name, len(self._shards))
        self._folder.unfinished(name).parent.mkdir(exist_ok=True)
        index = sidecar = None
        if isinstance(shard_format, IndexedFormat):
            index = self._new_file(shard_format.index_name(name), shard_format.index_header_bytes)
        if self._layout.has_sidecars and self._name == "val":
            sidecar = self._new_file(shard_format.sidecar_name(name), HEADER_BYTES)
        self._shards.append(GrowingShard(self._new_file(name, shard_format.header_bytes), index, sidecar))
        return self._shards[-1]

    def _new_file(self, name: str, header_bytes: int) -> GrowingFile:
        return GrowingFile(name, self._folder.unfinished(name), header_bytes)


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
