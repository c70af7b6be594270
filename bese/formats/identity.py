"""Identify a tokenizer, a shard or a dataset by its content, so that it may be moved or copied.

The manifest stores each small file's SHA-256 and the CRC-32 of each shard's tokens. A restarted export,
`verify` and training all check a folder against those. A dataset's fingerprint joins them into one string,
which checkpoints and runs store.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from bese.formats.files import read_file

CRC32_POLYNOMIAL = 0xEDB88320  # bit-reversed, so the highest bit stands for x^0
CRC32_ONE = 1 << 31


def file_sha256(path: Path) -> str:
    return hashlib.sha256(read_file(path, "file")).hexdigest()


def same_data(first: str, second: str) -> bool:
    """Return True if two fingerprints name the same dataset.

    The part after the dash covers every token. Older runs stored only the part before it, which leaves out
    most training tokens, so they are compared by that part.

    >>> same_data("a1-b2", "a1-b2"), same_data("a1", "a1-b2"), same_data("a1-b2", "a1-c3")
    (True, True, False)
    """
    part = 1 if "-" in first and "-" in second else 0
    return first.split("-")[part] == second.split("-")[part]


def join_checksums(parts: Iterable[tuple[int, int]]) -> int:
    """Given each part's CRC-32 and size in bytes, return the CRC-32 of the parts laid end to end.

    Appending n bytes multiplies a CRC by x^(8n). The standard library has no call for that.

    >>> from zlib import crc32
    >>> join_checksums([(crc32(b"sha"), 3), (crc32(b"rd"), 2)]) == crc32(b"shard")
    True
    """
    joined = 0
    for checksum, size in parts:
        power = CRC32_ONE >> 8
        while size:
            if size & 1:
                joined = _multiply_polynomials(joined, power)
            power, size = _multiply_polynomials(power, power), size >> 1
        joined ^= checksum
    return joined


def _multiply_polynomials(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & (CRC32_ONE >> degree):
            product ^= right
        right = (right >> 1) ^ (CRC32_POLYNOMIAL if right & 1 else 0)
    return product
