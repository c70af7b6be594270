"""A shard format defines its files' names, the width of its ids, and any header, index or metadata.

Every format keeps its ids as one flat array, after a header that may be empty. Some also keep an index of
the documents. The exporter only appends to both, so that a restart can cut them back to a known size. The
parts that depend on the totals, such as headers, are written at the end.
"""

import enum
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from bese.formats.shard import MAX_VOCAB_SIZE, TOKEN_DTYPE, TokenFile, damaged_shard, read_file_start

INDEX_STEP = 1 << 18  # An index is read and finished this many entries at a time.
VALIDATION_WORD = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)


class Cut(enum.Enum):
    """A format's cut says where one shard may end and the next begin."""

    ANYWHERE = enum.auto()
    BETWEEN_DOCUMENTS = enum.auto()
    NOWHERE = enum.auto()


class FoundShard(NamedTuple):
    name: str  # relative to the folder
    split: str
    prefix: str = ""  # Shards with different prefixes belong to different datasets.
    number: int | None = None


class ShardFormat(ABC):
    name: str
    cut: Cut
    own_names: re.Pattern[str]  # It matches every file that the format writes, apart from sidecars.
    opens_with_bos = False  # Otherwise EOS closes each document.
    header_bytes = 0
    index_header_bytes = 0
    usual_batch = 0  # Its trainer takes this many tokens from one shard at a time, if it never joins shards.

    def id_type(self, vocab_size: int) -> np.dtype | None:
        """Return how ids of this vocabulary are stored, or None if the format cannot hold them."""
        return TOKEN_DTYPE if vocab_size <= MAX_VOCAB_SIZE else None

    @abstractmethod
    def shard_name(self, prefix: str, split: str, number: int) -> str: ...

    def sidecar_name(self, shard: str) -> str:
        """Name the file with a byte count for each token, so that no trainer takes it for a shard."""
        return f"{shard}.bytes"

    def header(self, tokens: int, dtype: np.dtype) -> bytes:
        return b""

    def metadata_name(self, shard: str) -> str | None:
        """Name the small file that describes a shard, if the format has one."""
        return None

    def metadata(self, tokens: int, dtype: np.dtype, tokenizer_name: str) -> bytes:
        return b""

    @abstractmethod
    def find_shards(self, folder: Path) -> list[FoundShard]:
        """List the token files that this format's trainer would read, whoever wrote them."""

    def recognizes(self, path: Path) -> bool:
        """Return whether the file is in this format. Only formats that share file names override this."""
        return True

    def open(self, path: Path) -> TokenFile:
        """Check a token file's header and size, and return where its ids lie."""
        return open_bare_ids(path, TOKEN_DTYPE)


class IndexedFormat(ShardFormat):
    """Such a format records where each document ends. No document runs on into another shard."""

    @abstractmethod
    def index_name(self, shard: str) -> str: ...

    @abstractmethod
    def index_entries(self, offsets: np.ndarray) -> np.ndarray:
        """Return what to append to the index for the documents at these places in the shard."""

    def finish_index(self, index: BinaryIO, size: int, dtype: np.dtype) -> None:
        """Write what stands before and after the `size` bytes of entries."""

    @abstractmethod
    def read_document_ends(self, shard: TokenFile) -> Iterator[np.ndarray]:
        """Yield the index, part by part, as the place in the shard at which each document ends."""

    def document_ends(self, shard: TokenFile) -> Iterator[np.ndarray]:
        """Yield what `read_document_ends` does, but refuse an index that does not fit the shard."""
        index, last = Path(self.index_name(str(shard.path))), 0
        for ends in self.read_document_ends(shard):
            if ends.min() < last or ends.max() > shard.tokens or (np.diff(ends) < 0).any():
                raise damaged_shard(index, f"its documents are out of order or lie outside {shard.path.name}")
            last = int(ends[-1])
            yield ends
        if last != shard.tokens:
            raise damaged_shard(
                index, f"it covers {last:,} of the {shard.tokens:,} tokens of {shard.path.name}"
            )


def open_bare_ids(path: Path, dtype: np.dtype) -> TokenFile:
    _, size = read_file_start(path, 0)
    if size % dtype.itemsize:
        raise damaged_shard(path, f"its {size:,} bytes are not a whole number of {dtype.name} ids")
    return TokenFile(path, 0, dtype, size // dtype.itemsize)


def split_by_name(name: str) -> str:
    """Return "val" if the name has a word for validation, and "train" otherwise."""
    return "val" if VALIDATION_WORD.search(name) else "train"
