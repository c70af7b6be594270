"""A `Layout` says how one folder stores its tokens: the format, the id type, the marks and any sidecars."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bese.errors import InputError
from bese.formats.manifest import ORIGINS_HEADER_BYTES, LayoutEntry, Manifest, ShardEntry
from bese.formats.marks import Marks
from bese.formats.shard import HEADER_BYTES
from bese.formats.shard_formats import SHARD_FORMATS, ShardFormat
from bese.formats.shard_formats.base import IndexedFormat


class ChecksummedRange(NamedTuple):
    """The manifest holds a checksum of these bytes, which follow the file's header."""

    file: str
    offset: int
    size: int
    crc32: int


@dataclass(frozen=True)
class Layout:
    format: ShardFormat
    dtype: np.dtype
    marks: Marks
    has_sidecars: bool  # for the validation shards

    @classmethod
    def of(cls, manifest: Manifest) -> "Layout":
        entry = manifest.layout or LayoutEntry()
        shard_format = SHARD_FORMATS.get(entry.shard_format)
        dtype = shard_format.id_type(manifest.tokenizer.vocab_size) if shard_format else None
        if shard_format is None or dtype is None or dtype.name != entry.id_type:
            raise InputError(
                f"the manifest names {entry.shard_format} shards of {entry.id_type} ids for a vocabulary of "
                f"{manifest.tokenizer.vocab_size:,}, which this release does not write. Export them again."
            )
        bos = manifest.tokenizer.bos_id if shard_format.opens_with_bos else None
        return cls(shard_format, dtype, Marks(bos, entry.eos_id), entry.sidecars)

    def to_entry(self) -> LayoutEntry | None:
        """Return None for the challenge's plain layout, which a manifest leaves out."""
        entry = LayoutEntry(self.format.name, self.dtype.name, self.marks.eos, self.has_sidecars)
        return None if entry == LayoutEntry() else entry

    def file_names(self, prefix: str, split: str, number: int) -> list[str]:
        """Name a shard, and then its index, sidecar and metadata file, as far as it has them."""
        shard = self.format.shard_name(prefix, split, number)
        index = self.format.index_name(shard) if isinstance(self.format, IndexedFormat) else None
        sidecar = self.format.sidecar_name(shard) if self.has_sidecars and split == "val" else None
        return [name for name in (shard, index, sidecar, self.format.metadata_name(shard)) if name]

    def parts(self, shard: ShardEntry) -> list[ChecksummedRange]:
        """Return the range of the shard's tokens, and then those of any index and sidecar."""
        size = shard.tokens * self.dtype.itemsize
        parts = [ChecksummedRange(shard.file, self.format.header_bytes, size, shard.crc32)]
        for entry, offset in (shard.index, self.format.index_header_bytes), (shard.sidecar, HEADER_BYTES):
            if entry:
                parts.append(ChecksummedRange(entry.file, offset, entry.size, entry.crc32))
        return parts

    def all_parts(self, manifest: Manifest) -> list[ChecksummedRange]:
        parts = [part for shard in manifest.all_shards() for part in self.parts(shard)]
        return parts + loose_parts(manifest)


def loose_parts(manifest: Manifest) -> list[ChecksummedRange]:
    """Return the ranges of the files that belong to no one shard."""
    files = (manifest.origins, ORIGINS_HEADER_BYTES), (manifest.spill, 0)
    return [ChecksummedRange(entry.file, offset, entry.size, entry.crc32) for entry, offset in files if entry]
