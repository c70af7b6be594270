"""Decide which shard of a split each token goes to. Each shard's index and sidecar grow along with it."""

from dataclasses import dataclass

import numpy as np

from bese.exporter.appending import Appender, GrowingFile, move_end
from bese.exporter.folder import ExportFolder
from bese.formats.shard import HEADER_BYTES, TOKEN_DTYPE
from bese.formats.shard_formats.base import Cut, IndexedFormat
from bese.shards.manifest import ShardEntry, SplitEntry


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
