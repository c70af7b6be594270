"""Files and pipes on this machine.

Each read of a file is followed by a look at its size and times. The system updates those before it changes
a byte, so a read that passes this check has returned bytes of the listed version.
"""

import contextlib
import dataclasses
import os
import stat
import sys
import weakref
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bese.corpus.storage import SeekableReader, StoredFile
from bese.errors import InputError

STDIN = "-"
THIS_HOST = os.uname().nodename


class Version(NamedTuple):
    size: int
    modified: int  # A program can set this time back.
    touched: int  # The system sets this time at every write, rename, link and change of permissions.
    inode: tuple[int, int]
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        inode = status.st_dev, status.st_ino
        attributes = status.st_mode, status.st_nlink, status.st_uid, status.st_gid
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, inode, attributes)


class Descriptor:
    """An open file that threads share. It is closed when the last of them lets go of it."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe put in its place must not block.
        weakref.finalize(self, os.close, self.number)


@dataclass(frozen=True)
class LocalFile(StoredFile):
    version: Version
    host: str = THIS_HOST
    descriptor: Descriptor | None = field(default=None, compare=False)

    @property
    def identity(self) -> Hashable:
        return self.version

    def kept_open(self) -> "LocalFile":
        """Return this file held open, so that it stays readable if it is moved, replaced or removed."""
        return dataclasses.replace(self, descriptor=self._open_descriptor())

    def check_version(self, status: os.stat_result) -> None:
        now, listed = Version.of(status), self.version
        if self.host != THIS_HOST:  # A cluster's worker may have its own copy, with other times.
            unchanged = now.size == listed.size
        elif (now.size, now.modified) != (listed.size, listed.modified):
            unchanged = False
        elif now.touched != listed.touched:
            unchanged = now.inode == listed.inode and (now.attributes != listed.attributes or self._moved())
        else:
            unchanged = True
        if not unchanged:
            raise self.changed_error()

    def confirm_unchanged(self, read_by_cluster: bool) -> None:
        if read_by_cluster:  # Workers on other hosts could check only the size.
            with contextlib.suppress(FileNotFoundError):
                self.check_version(Path(self.address).stat())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"descriptor": None}  # Its number means nothing in another process.

    def _open(self) -> AbstractContextManager[Any]:
        return _CheckedReader(self, self.descriptor or self._open_descriptor())

    def _open_descriptor(self) -> Descriptor:
        try:
            return Descriptor(self.address)
        except OSError as error:
            if self.host != THIS_HOST:
                raise InputError(
                    f"{self.address}: the worker on {THIS_HOST} cannot read it: {error.strerror}. Give every "
                    "worker the corpus at this path."
                ) from None
            if isinstance(error, FileNotFoundError):
                raise self.changed_error("was moved or removed") from None
            raise _unreadable(self.name, error) from None

    def _moved(self) -> bool:
        try:
            return Version.of(Path(self.address).stat()).inode != self.version.inode
        except OSError:
            return True


class _CheckedReader(SeekableReader):
    def __init__(self, file: LocalFile, descriptor: Descriptor) -> None:
        super().__init__(file.version.size)
        self._file, self._descriptor = file, descriptor

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        block = os.pread(self._descriptor.number, size, self._position)
        self._finish_read(len(block))
        return block

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor.number, [buffer], self._position)
        self._finish_read(count)
        return count

    def close(self) -> None:
        vars(self).pop("_descriptor", None)
        super().close()

    def _finish_read(self, count: int) -> None:
        self._position += count
        self._file.check_version(os.fstat(self._descriptor.number))


@dataclass(frozen=True)
class Pipe(StoredFile):
    seekable = False
    one_shot = True

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        if self.address == STDIN:
            yield sys.stdin.buffer
        else:
            with Path(self.address).open("rb") as stream:
                yield stream


def local_file(path: Path) -> LocalFile | Pipe:
    """Note the version that the file has now."""
    try:
        status = path.stat()
    except OSError as error:
        raise _unreadable(str(path), error) from None
    if not stat.S_ISREG(status.st_mode):
        return Pipe(str(path), str(path.absolute()), None)
    return LocalFile(str(path), str(path.absolute()), status.st_size, Version.of(status))


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name}: cannot read it: {error.strerror}. Mend or remove it.")
