"""The challenge's shard: 256 little-endian int32 (magic, version, token count, zeros), then uint16 tokens."""

import os
import re
import struct
from pathlib import Path

import numpy as np

from bese.errors import InputError

SHARD_MAGIC = 20240520
SHARD_VERSION = 1
HEADER_BYTES = 1024
TOKEN_DTYPE = np.dtype("<u2")
MAX_VOCAB_SIZE = 2**16
MAX_SHARD_TOKENS = 2**31 - 1
DEFAULT_SHARD_TOKENS = 100_000_000
DEFAULT_PREFIX = "fineweb"
UNFINISHED_SUFFIX = ".partial"
SPLITS = ("val", "train")  # in corpus order

# Byte sidecars (`fineweb_val_bytes_000000.bin`) match the challenge's glob, but not this.
SHARD_NAME = re.compile(r"(?P<prefix>.+)_(?P<split>train|val)_(?P<number>\d+)\.bin")


def shard_name(prefix: str, split: str, number: int) -> str:
    return f"{prefix}_{split}_{number:06d}.bin"


def sidecar_of(shard: Path) -> Path:
    """Where some entrants keep a byte count for each of the shard's tokens."""
    return shard.with_name("_bytes_".join(shard.name.rsplit("_", 1)))


def shard_header(tokens: int) -> bytes:
    return struct.pack("<3i", SHARD_MAGIC, SHARD_VERSION, tokens).ljust(HEADER_BYTES, b"\0")


def holds_shards(folder: Path) -> bool:
    paths = folder.iterdir() if folder.is_dir() else []
    return any(SHARD_NAME.fullmatch(path.name.removesuffix(UNFINISHED_SUFFIX)) for path in paths)


def find_shards(folder: Path, split: str, prefix: str | None = None) -> list[Path]:
    """List a split's token shards in order. With no `prefix`, those of any prefix."""
    names = (SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())
    wanted = [name for name in names if name and name["split"] == split and prefix in (None, name["prefix"])]
    wanted.sort(key=lambda name: (name["prefix"], int(name["number"])))
    return [folder / name.string for name in wanted]


def count_shard_tokens(path: Path) -> int:
    """Return the number of tokens in a shard, after checking its header against its size."""
    try:
        with path.open("rb") as stream:
            header, size = stream.read(HEADER_BYTES), os.fstat(stream.fileno()).st_size
    except OSError as error:
        raise InputError(
            f"{path}: cannot read the shard: {error.strerror}. Copy or export it again."
        ) from None
    if len(header) < HEADER_BYTES:
        cause = f"its {size} bytes are fewer than a header's {HEADER_BYTES}"
    else:
        magic, version, tokens = struct.unpack_from("<3i", header)
        expected = HEADER_BYTES + tokens * TOKEN_DTYPE.itemsize
        if (magic, version) != (SHARD_MAGIC, SHARD_VERSION):
            cause = f"its header starts {magic}, {version} instead of {SHARD_MAGIC}, {SHARD_VERSION}"
        elif size != expected:
            cause = f"its header promises {tokens:,} tokens ({expected:,} bytes), but it has {size:,} bytes"
        else:
            return tokens
    raise InputError(f"{path}: damaged shard: {cause}. Copy or export it again.")


def map_shard(path: Path) -> np.ndarray:
    """Return a shard's tokens as a read-only array that is paged in on demand."""
    tokens = count_shard_tokens(path)
    if tokens == 0:
        return np.empty(0, TOKEN_DTYPE)
    return np.memmap(path, TOKEN_DTYPE, mode="r", offset=HEADER_BYTES, shape=(tokens,))
