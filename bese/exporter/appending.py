"""Append arrays to files on a few threads, and keep each file's checksum."""

import dataclasses
import os
from collections import deque
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng


@dataclasses.dataclass
class GrowingFile:
    name: str  # its name once the export is finished
    path: Path  # its path until then
    offset: int  # the room that is left for a header
    size: int = 0  # This includes the writes that are still under way.
    crc32: int = 0  # This covers only the writes that are done.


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
