"""datatrove's format, which nanotron reads, has a folder of `.ds` files of bare ids for each split.

Beside each, `.ds.index` holds where each document ends, in tokens, and `.ds.metadata` holds three lines: the
tokenizer's name with the bytes of an id, the token count, and that count for people.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bese.formats.shard import (
    MAX_VOCAB_SIZE,
    TOKEN_DTYPE,
    WIDE_TOKEN_DTYPE,
    TokenFile,
    damaged_shard,
    read_file_start,
)
from bese.formats.shard_formats.base import (
    INDEX_STEP,
    Cut,
    FoundShard,
    IndexedFormat,
    open_bare_ids,
    split_by_name,
)

END = np.dtype("<u8")


class DatatroveFormat(IndexedFormat):
    name = "datatrove"
    cut = Cut.BETWEEN_DOCUMENTS
    own_names = re.compile(r"(train|val)/[^/]+\.ds(\.index|\.metadata)?")

    def id_type(self, vocab_size: int) -> np.dtype:
        return TOKEN_DTYPE if vocab_size <= MAX_VOCAB_SIZE else WIDE_TOKEN_DTYPE

    def shard_name(self, prefix: str, split: str, number: int) -> str:
        return f"{split}/{prefix}_{number:06d}.ds"

    def index_name(self, shard: str) -> str:
        return f"{shard}.index"

    def index_entries(self, offsets: np.ndarray) -> np.ndarray:
        return offsets[1:].astype(END)

    def metadata_name(self, shard: str) -> str:
        return f"{shard}.metadata"

    def metadata(self, tokens: int, dtype: np.dtype, tokenizer_name: str) -> bytes:
        return f"{tokenizer_name}|{dtype.itemsize}\n{tokens}\n{metric_tokens(tokens)}".encode()

    def find_shards(self, folder: Path) -> list[FoundShard]:
        names = [path.relative_to(folder) for pattern in ("*.ds", "*/*.ds") for path in folder.glob(pattern)]
        return [FoundShard(name.as_posix(), split_by_name(name.parts[0])) for name in names]

    def open(self, path: Path) -> TokenFile:
        """The index gives the token count, and so the width. datatrove often writes no metadata."""
        index = Path(self.index_name(str(path)))
        documents = open_bare_ids(index, END).tokens
        tokens = int(np.fromfile(index, END, offset=(documents - 1) * END.itemsize)[0]) if documents else 0
        _, size = read_file_start(path, 0)
        for dtype in TOKEN_DTYPE, WIDE_TOKEN_DTYPE:
            if size == tokens * dtype.itemsize:
                return TokenFile(path, 0, dtype, tokens)
        raise damaged_shard(path, f"its index promises {tokens:,} tokens, but it has {size:,} bytes")

    def read_document_ends(self, shard: TokenFile) -> Iterator[np.ndarray]:
        with Path(self.index_name(str(shard.path))).open("rb") as index:
            while len(ends := np.fromfile(index, END, INDEX_STEP)):
                yield ends.astype(np.int64)


def metric_tokens(tokens: int) -> str:
    """Write a count with three digits and a metric prefix.

    >>> metric_tokens(1_500_000), metric_tokens(42), metric_tokens(999_999)
    ('1.50 MT', '42.0 T', '1.00 MT')
    """
    exponent = int(f"{tokens:.2e}".partition("e")[2])  # This is the exponent after rounding to three digits.
    thousands, places = divmod(exponent, 3)
    return f"{tokens / 1000**thousands:.{2 - places}f} {['', *'kMGTPE'][thousands]}T"
