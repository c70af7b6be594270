"""A `Layout` says how one folder stores its tokens: the format, the id type, the marks and any sidecars."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bese.errors import InputError
from bese.formats.byte_table import ByteTable
from bese.formats.shard import HEADER_BYTES
from bese.formats.shard_formats import SHARD_FORMATS, ShardFormat
from bese.formats.shard_formats.base import IndexedFormat
from bese.shards.manifest import ORIGINS_HEADER_BYTES, LayoutEntry, Manifest, ShardEntry

Documents = tuple[np.ndarray, np.ndarray]  # document i is `ids[offsets[i]:offsets[i + 1]]`


@dataclass(frozen=True)
class Marks:
    """Marks are the ids that open and close each document, BOS and EOS. They stand for no text."""

    bos: int | None = None
    eos: int | None = None

    @property
    def ids(self) -> list[int]:
        return [mark for mark in (self.bos, self.eos) if mark is not None]

    def as_zeros(self) -> "Marks":
        """Return the same marks with 0 for their ids, to lay out byte counts as the tokens are laid out."""
        return Marks(None if self.bos is None else 0, None if self.eos is None else 0)

    def replace_bos(self, ids: np.ndarray, offsets: np.ndarray) -> Documents:
        """Take documents that each open with BOS, as a tokenizer writes them, and give them these marks.

        >>> Marks(eos=2).replace_bos(np.array([1, 7, 8, 1]), np.array([0, 3, 4]))
        (array([7, 8, 2, 2]), array([0, 3, 4]))
        """
        if self.eos is None:
            return ids, offsets
        if self.bos is not None:
            return np.insert(ids, offsets[1:], self.eos), offsets + np.arange(len(offsets))
        shifted = np.roll(ids, -1)
        shifted[offsets[1:] - 1] = self.eos
        return shifted, offsets

    def strip(self, ids: np.ndarray, offsets: np.ndarray) -> Documents:
        """Remove the marks from the documents that have them. A foreign mark may decode to text.

        >>> Marks(1, 2).strip(np.array([1, 7, 2, 8, 2]), np.array([0, 3, 5]))
        (array([7, 8]), array([0, 1, 2]))
        """
        keep, removed = np.ones(len(ids), bool), np.zeros(len(offsets), np.int64)
        for mark, places in (self.bos, offsets[:-1]), (self.eos, offsets[1:] - 1):
            if mark is not None:
                documents = np.flatnonzero(np.diff(offsets) > removed[1:])
                documents = documents[ids[places[documents]] == mark]
                keep[places[documents]] = False
                removed[documents + 1] += 1
        return ids[keep], offsets - np.cumsum(removed)

    def adapt_table(self, table: ByteTable, tokenizers_bos: int) -> ByteTable:
        """Return the table in which EOS, like BOS, counts no bytes."""
        if self.eos is None or self.eos >= table.vocab_size:
            return table
        adapted = ByteTable(
            table.base_bytes.copy(), table.has_leading_space.copy(), table.is_boundary_token.copy()
        )
        adapted.base_bytes[self.eos], adapted.has_leading_space[self.eos] = 0, False
        # Where EOS comes right before a document, it decides as BOS would whether a first space counts.
        adapted.is_boundary_token[self.eos] = self.bos is not None or table.is_boundary_token[tokenizers_bos]
        return adapted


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
