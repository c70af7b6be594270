"""Read the shards of the challenge and of llm.c: a header of 256 little-endian int32, and then the ids.

The header holds a magic number, a version and the token count. The first two say how wide the ids are.
train_gpt.py reads shards through this module. Other trainers' formats are in `shard_formats`.
"""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bese.errors import InputError

SHARD_MAGIC = 20240520
HEADER_BYTES = 1024
TOKEN_DTYPE = np.dtype("<u2")
WIDE_TOKEN_DTYPE = np.dtype("<u4")
HEADER_STARTS: dict[np.dtype, tuple[int, int]] = {
    TOKEN_DTYPE: (SHARD_MAGIC, 1),
    WIDE_TOKEN_DTYPE: (20240801, 7),
}
MAX_VOCAB_SIZE = 2**16  # for uint16 ids
MAX_SHARD_TOKENS = 2**31 - 1
DEFAULT_SHARD_TOKENS = 100_000_000
DEFAULT_PREFIX = "fineweb"
UNFINISHED_SUFFIX = ".partial"
SPLITS = ("val", "train")  # in corpus order

# Byte sidecars (`fineweb_val_bytes_000000.bin`) match the challenge's glob, but not this pattern.
SHARD_NAME = re.compile(r"(?P<prefix>[^/]+)_(?P<split>train|val)_(?P<number>\d+)\.bin")


@dataclass(frozen=True)
class TokenFile:
    """This says where a file's ids lie, and how wide they are."""

    path: Path
    offset: int  # in bytes
    dtype: np.dtype
    tokens: int


def shard_name(prefix: str, split: str, number: int) -> str:
    return f"{prefix}_{split}_{number:06d}.bin"


def sidecar_of(shard: Path) -> Path:
    """Return where the challenge's entrants keep a byte count for each of the shard's tokens."""
    return shard.with_name("_bytes_".join(shard.name.rsplit("_", 1)))


def shard_header(tokens: int, dtype: np.dtype = TOKEN_DTYPE) -> bytes:
    return struct.pack("<3i", *HEADER_STARTS[dtype], tokens).ljust(HEADER_BYTES, b"\0")


def find_shards(folder: Path, split: str) -> list[Path]:
    """List a split's token shards in order."""
    names = (SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())
    wanted = [name for name in names if name and name["split"] == split]
    wanted.sort(key=lambda name: (name["prefix"], int(name["number"])))
    return [folder / name.string for name in wanted]


def damaged_shard(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: damaged shard: {cause}. Copy or export it again.")


def read_file_start(path: Path, length: int) -> tuple[bytes, int]:
    """Return the first bytes of a shard or of its index, and the file's size."""
    try:
        with path.open("rb") as stream:
            return stream.read(length), os.fstat(stream.fileno()).st_size
    except OSError as error:
        raise InputError(
            f"{path}: cannot read the shard: {error.strerror}. Copy or export it again."
        ) from None


def open_shard(path: Path) -> TokenFile:
    """Read a shard's header, and check it against the file's size."""
    header, size = read_file_start(path, HEADER_BYTES)
    if len(header) < HEADER_BYTES:
        raise damaged_shard(path, f"its {size} bytes are fewer than a header's {HEADER_BYTES}")
    magic, version, tokens = struct.unpack_from("<3i", header)
    dtype = next((dtype for dtype, start in HEADER_STARTS.items() if start == (magic, version)), None)
    if dtype is None:
        raise damaged_shard(path, f"its header starts {magic}, {version} instead of {SHARD_MAGIC}, 1")
    expected = HEADER_BYTES + tokens * dtype.itemsize
    if size != expected:
        raise damaged_shard(
            path, f"its header promises {tokens:,} tokens ({expected:,} bytes), but it has {size:,} bytes"
        )
    return TokenFile(path, HEADER_BYTES, dtype, tokens)


def count_shard_tokens(path: Path) -> int:
    return open_shard(path).tokens


def map_shard(path: Path) -> np.ndarray:
    """Return a shard's tokens as a read-only array that is paged in on demand."""
    shard = open_shard(path)
    if shard.tokens == 0:
        return np.empty(0, shard.dtype)
    return np.memmap(path, shard.dtype, mode="r", offset=shard.offset, shape=(shard.tokens,))
