"""Append arrays to files on a few threads, and keep each file's checksum."""

import dataclasses
import itertools
import os
from collections import deque
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from bese.formats.files import atomic_writer
from bese.shards.manifest import CompanionEntry

BLOCK_BYTES = 1 << 20


@dataclasses.dataclass
class GrowingFile:
    name: str  # its name once the export is finished
    path: Path  # its path until then
    offset: int  # the room that is left for a header
    size: int = 0  # This includes the writes that are still under way.
    crc32: int = 0  # This covers only the writes that are done.

    def to_entry(self) -> CompanionEntry | None:
        return CompanionEntry(self.name, self.size, self.crc32) if self.size else None


class Appender:
    def __init__(self, pool: Executor, most_pending: int) -> None:
        self._pool, self._most_pending = pool, most_pending
        self._pending: deque[tuple[GrowingFile, int, Future[int]]] = deque()
        self._touched: set[Path] = set()

    def append(self, file: GrowingFile, values: np.ndarray) -> None:
        write = self._pool.submit(write_at, file.path, file.offset + file.size, values)
        self._pending.append((file, values.nbytes, write))
        file.size += values.nbytes
        self._touched.add(file.path)
        self.wait(leave=self._most_pending)

    def wait(self, leave: int = 0) -> None:
        """Wait until at most `leave` writes are under way, and add the finished ones to their checksums."""
        while len(self._pending) > leave:
            file, size, write = self._pending.popleft()
            file.crc32 = zlib_ng.crc32_combine(file.crc32, write.result(), size)

    def take_touched(self) -> set[Path]:
        """Return the files that were written to since the last call."""
        touched, self._touched = self._touched, set()
        return touched


def write_at(path: Path, offset: int, values: np.ndarray) -> int:
    """Write the values, and return their CRC-32."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)  # open(path, "wb") would truncate it.
        with os.fdopen(descriptor, "wb") as stream:
            stream.seek(offset)
            stream.write(values.data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    return zlib_ng.crc32(values.data)


def move_end(first: GrowingFile, second: GrowingFile, size: int) -> None:
    """Move the first file's last bytes to the start of the second, which is short.

    They stay in the first file too, beyond its `size`, so the journal holds until it is written again.
    """
    rest = np.fromfile(second.path, np.uint8, offset=second.offset)
    first.size, first.crc32, second.size, second.crc32 = first.size - size, 0, second.size + size, 0
    with first.path.open("rb") as source, atomic_writer(second.path) as target:
        source.seek(first.offset)
        for done in range(0, first.size, BLOCK_BYTES):
            first.crc32 = zlib_ng.crc32(source.read(min(first.size - done, BLOCK_BYTES)), first.crc32)
        target.seek(second.offset)
        for block in itertools.chain(iter(lambda: source.read(BLOCK_BYTES), b""), [rest.tobytes()]):
            target.write(block)
            second.crc32 = zlib_ng.crc32(block, second.crc32)
