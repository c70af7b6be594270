"""Megatron reads a `.bin` of bare ids, and an `.idx` that cuts it into sequences and documents.

After its header, the index holds each sequence's length in tokens, each sequence's offset in bytes, and the
number of each document's first sequence, followed by the number of sequences. We write one sequence for each
document. Megatron's own script may write several, or none for an empty document.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bese.errors import InputError
from bese.formats.shard import MAX_SHARD_TOKENS, TOKEN_DTYPE, TokenFile, damaged_shard, read_file_start
from bese.formats.shard_formats.base import (
    INDEX_STEP,
    Cut,
    FoundShard,
    IndexedFormat,
    open_bare_ids,
    split_by_name,
)

HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
MAGIC, VERSION = b"MMIDIDX\0\0", 1
LENGTH, OFFSET = np.dtype("<i4"), np.dtype("<i8")
WIDE_DTYPE = np.dtype("<i4")
TYPE_CODES: dict[np.dtype, int] = {TOKEN_DTYPE: 8, WIDE_DTYPE: 4}
FIRST_WIDE_VOCAB_SIZE = 65_500  # Megatron's own threshold


class MegatronFormat(IndexedFormat):
    name = "megatron"
    cut = Cut.NOWHERE
    own_names = re.compile(r"[^/]+_(train|val)\.(bin|idx)")
    index_header_bytes = HEADER.size

    def id_type(self, vocab_size: int) -> np.dtype:
        return TOKEN_DTYPE if vocab_size < FIRST_WIDE_VOCAB_SIZE else WIDE_DTYPE

    def shard_name(self, prefix: str, split: str, number: int) -> str:
        return f"{prefix}_{split}.bin"

    def index_name(self, shard: str) -> str:
        return f"{shard.removesuffix('.bin')}.idx"

    def index_entries(self, offsets: np.ndarray) -> np.ndarray:
        lengths = np.diff(offsets)
        if lengths.max() > MAX_SHARD_TOKENS:
            raise InputError(f"a document has over {MAX_SHARD_TOKENS:,} tokens, Megatron's limit. Cut it up.")
        return lengths.astype(LENGTH)

    def finish_index(self, index: BinaryIO, size: int, dtype: np.dtype) -> None:
        documents, place = size // LENGTH.itemsize, 0
        index.write(HEADER.pack(MAGIC, VERSION, TYPE_CODES[dtype], documents, documents + 1))
        for first in range(0, documents, INDEX_STEP):
            index.seek(HEADER.size + first * LENGTH.itemsize)
            lengths = np.frombuffer(index.read(min(INDEX_STEP, documents - first) * LENGTH.itemsize), LENGTH)
            ends = place + np.cumsum(lengths, dtype=np.int64)
            index.seek(HEADER.size + size + first * OFFSET.itemsize)
            index.write(((ends - lengths) * dtype.itemsize).astype(OFFSET).data)
            place = int(ends[-1])
        for first in range(0, documents + 1, INDEX_STEP):
            index.write(np.arange(first, min(first + INDEX_STEP, documents + 1), dtype=OFFSET).data)

    def find_shards(self, folder: Path) -> list[FoundShard]:
        names = [path.name for path in folder.glob("*.bin") if path.with_suffix(".idx").exists()]
        return [FoundShard(name, self._split_of(name)) for name in names]

    def open(self, path: Path) -> TokenFile:
        return open_bare_ids(path, _read_header(path.with_suffix(".idx"))[0])

    def read_document_ends(self, shard: TokenFile) -> Iterator[np.ndarray]:
        path = shard.path.with_suffix(".idx")
        _, sequences, documents = _read_header(path)
        offsets_start = HEADER.size + sequences * LENGTH.itemsize
        _check_sequences(path, shard, sequences)
        numbers = np.memmap(path, OFFSET, "r", offsets_start + sequences * OFFSET.itemsize, (documents + 1,))
        for first in range(0, documents, INDEX_STEP):
            part = np.array(numbers[first : first + INDEX_STEP + 1])
            if numbers[0] != 0 or part.min() < 0 or part.max() > sequences or (np.diff(part) < 0).any():
                raise damaged_shard(path, "its documents name sequences that it lacks, or are out of order")
            count = min(part[-1] + 1, sequences) - part[0]
            starts = np.fromfile(path, OFFSET, count, offset=offsets_start + part[0] * OFFSET.itemsize)
            yield np.append(starts // shard.dtype.itemsize, shard.tokens)[part[1:] - part[0]]

    def _split_of(self, name: str) -> str:
        own = self.own_names.fullmatch(name)
        return own[1] if own else split_by_name(name)


def _read_header(path: Path) -> tuple[np.dtype, int, int]:
    """Return the type of the ids, and the numbers of sequences and documents."""
    header, size = read_file_start(path, HEADER.size)
    magic, version, code, sequences, boundaries = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
    if (magic, version) != (MAGIC, VERSION):
        raise damaged_shard(path, "it does not begin as a Megatron index of version 1")
    dtype = next((dtype for dtype, known in TYPE_CODES.items() if known == code), None)
    if dtype is None:
        raise InputError(f"{path}: its ids have type code {code}. Write them as uint16 (8) or int32 (4).")
    expected = HEADER.size + sequences * LENGTH.itemsize + (sequences + boundaries) * OFFSET.itemsize
    if size != expected or not boundaries:
        raise damaged_shard(path, f"its header promises {expected:,} bytes, but it has {size:,}")
    return dtype, sequences, boundaries - 1


def _check_sequences(path: Path, shard: TokenFile, sequences: int) -> None:
    """Megatron reads by length and offset, so the sequences must lie end to end and fill the shard."""
    place, offsets_start = 0, HEADER.size + sequences * LENGTH.itemsize
    for first in range(0, sequences, INDEX_STEP):
        count = min(INDEX_STEP, sequences - first)
        lengths = np.fromfile(path, LENGTH, count, offset=HEADER.size + first * LENGTH.itemsize)
        offsets = np.fromfile(path, OFFSET, count, offset=offsets_start + first * OFFSET.itemsize)
        ends = place + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or not np.array_equal(offsets, (ends - lengths) * shard.dtype.itemsize):
            raise damaged_shard(path, "its lengths and offsets disagree")
        place = int(ends[-1])
    if place != shard.tokens:
        raise damaged_shard(path, f"it covers {place:,} tokens, but {shard.path.name} has {shard.tokens:,}")
