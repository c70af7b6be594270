"""The challenge's format has numbered shards of uint16 ids with a header. BOS opens each document."""

from pathlib import Path

import numpy as np

from bese.formats.shard import (
    HEADER_BYTES,
    SHARD_NAME,
    TOKEN_DTYPE,
    TokenFile,
    open_shard,
    shard_header,
    shard_name,
    sidecar_of,
)
from bese.formats.shard_formats.base import Cut, FoundShard, ShardFormat


class GolfFormat(ShardFormat):
    name = "golf"
    cut = Cut.ANYWHERE
    own_names = SHARD_NAME
    opens_with_bos = True
    header_bytes = HEADER_BYTES

    def shard_name(self, prefix: str, split: str, number: int) -> str:
        return shard_name(prefix, split, number)

    def sidecar_name(self, shard: str) -> str:
        return str(sidecar_of(Path(shard)))

    def header(self, tokens: int, dtype: np.dtype) -> bytes:
        return shard_header(tokens, dtype)

    def find_shards(self, folder: Path) -> list[FoundShard]:
        names = filter(None, (SHARD_NAME.fullmatch(path.name) for path in folder.iterdir()))
        return [FoundShard(name.string, name["split"], name["prefix"], int(name["number"])) for name in names]

    def recognizes(self, path: Path) -> bool:
        return self.open(path).dtype == TOKEN_DTYPE

    def open(self, path: Path) -> TokenFile:
        return open_shard(path)
