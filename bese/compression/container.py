"""A compressed file has a header, the range coder's 32-bit words, and a CRC-32 of all that."""

import hashlib
import struct
import zlib
from typing import NamedTuple

import numpy as np

from bese.errors import InputError
from bese.gpt.config import EVAL_MODES

MAGIC, VERSION = b"BESZ", 2
# After the magic and the version come the fields of `FileHeader`. Version 1 lacks the last two.
LAYOUTS = {1: struct.Struct("<4sBIQ8s8s"), 2: struct.Struct("<4sBIQ8s8sBB")}
CHECKSUM = struct.Struct("<I")
OVERHEAD_BYTES = LAYOUTS[VERSION].size + CHECKSUM.size
MAX_TOKENS_IN_A_WORD = 2**22  # The coder leaves every other id a little probability, so no token is free.


class FileHeader(NamedTuple):
    version: int
    stride: int
    tokens: int
    model_digest: bytes
    text_digest: bytes
    mode: int = 0  # This is a position in EVAL_MODES.
    segments: int = 1


def short_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def join_file(header: FileHeader, words: np.ndarray) -> bytes:
    content = LAYOUTS[VERSION].pack(MAGIC, *header) + words.astype("<u4").tobytes()
    return content + CHECKSUM.pack(zlib.crc32(content))


def split_file(content: bytes, name: str) -> tuple[FileHeader, np.ndarray]:
    """Return the header and the words of a file of any version. `name` is for the error messages."""
    if not content.startswith(MAGIC):
        raise InputError(f"{name}: `bese compress` did not write it. Give a file that it wrote.")
    body = content[: -CHECKSUM.size]
    if len(body) <= len(MAGIC) or content[len(body) :] != CHECKSUM.pack(zlib.crc32(body)):
        raise InputError(f"{name}: it is damaged or cut short: its checksum is wrong. Copy it again.")
    version = body[len(MAGIC)]
    if version not in LAYOUTS:
        raise InputError(
            f"{name}: it has format version {version}, and this bese reads up to {VERSION}. Upgrade bese."
        )
    words = body[LAYOUTS[version].size :]
    if len(body) < LAYOUTS[version].size or len(words) % 4:
        raise InputError(f"{name}: it is damaged: its length is impossible. Copy it again.")
    header = FileHeader(*LAYOUTS[version].unpack_from(body)[1:])
    if header.mode >= len(EVAL_MODES) or not header.segments:
        raise InputError(f"{name}: it is damaged: its header is impossible. Copy it again.")
    if header.tokens > MAX_TOKENS_IN_A_WORD * (len(words) // 4):
        raise InputError(
            f"{name}: it is damaged: it is too short for {header.tokens:,} tokens. Copy it again."
        )
    return header, np.frombuffer(words, "<u4").astype(np.uint32)
