"""Read files and pipes on this machine.

After each read of a file, we check its size and times. The system updates those before it changes
a byte, so a read that passes this check has returned bytes of the listed version.
"""

import contextlib
import dataclasses
import io
import os
import stat
import sys
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bese.corpus.storage.stored_file import PassEnd, StoredFile
from bese.errors import InputError

STDIN = "-"
THIS_HOST = os.uname().nodename


class LocalVersion(NamedTuple):
    size: int
    modified: int  # A program can set this time back.
    touched: int  # The system sets this time at every write, rename, link and change of permissions.
    inode: tuple[int, int]
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, status: os.stat_result) -> "LocalVersion":
        inode = status.st_dev, status.st_ino
        attributes = status.st_mode, status.st_nlink, status.st_uid, status.st_gid
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, inode, attributes)


class SharedDescriptor:
    """Threads share this open file. It is closed when the last reference to it is gone."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe put in its place must not block.
        weakref.finalize(self, os.close, self.number)


@dataclass(frozen=True)
class LocalFile(StoredFile):
    version: LocalVersion
    host: str = THIS_HOST
    descriptor: SharedDescriptor | None = field(default=None, compare=False)

    @property
    def identity(self) -> Hashable:
        return self.version

    def kept_open(self) -> "LocalFile":
        """Return this file held open, so that it stays readable if it is moved, replaced or removed."""
        return dataclasses.replace(self, descriptor=self._open_descriptor())

    def check_version(self, status: os.stat_result) -> None:
        listed = self.version
        if (status.st_size, status.st_mtime_ns, status.st_ctime_ns) == listed[:3]:
            return
        now = LocalVersion.of(status)
        if self.host != THIS_HOST:  # A cluster's worker may have its own copy, with other times.
            unchanged = now.size == listed.size
        elif (now.size, now.modified, now.inode) != (listed.size, listed.modified, listed.inode):
            unchanged = False
        else:  # Only `touched` differs. Unless a chmod, link or move explains that, a write reset the time.
            unchanged = now.attributes != listed.attributes or self._moved()
        if not unchanged:
            raise self.changed_error()

    def confirm_unchanged(self, end: PassEnd) -> None:
        if end.read_by_cluster:  # Workers on other hosts could check only the size.
            with contextlib.suppress(FileNotFoundError):
                self.check_version(Path(self.address).stat())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"descriptor": None}  # Its number means nothing in another process.

    def _open(self) -> AbstractContextManager[Any]:
        return _CheckedReader(self, self.descriptor or self._open_descriptor())

    def _open_descriptor(self) -> SharedDescriptor:
        try:
            return SharedDescriptor(self.address)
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
            return LocalVersion.of(Path(self.address).stat()).inode != self.version.inode
        except OSError:
            return True


class _CheckedReader(io.RawIOBase):
    """This reader keeps its own position, since other threads read through the same descriptor."""

    def __init__(self, file: LocalFile, descriptor: SharedDescriptor) -> None:
        self._file, self._descriptor, self._position = file, descriptor, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.version.size}
        self._position = origins[whence] + offset
        return self._position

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

    def _open(self) -> AbstractContextManager[Any]:
        return Path(self.address).open("rb")


def _stdin_version() -> tuple[int, int] | None:
    """Return the size and time of the file that the shell has attached, or None for a pipe."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (OSError, ValueError, AttributeError):  # A program has closed or replaced it.
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


@dataclass(frozen=True)
class Stdin(Pipe):
    name: str = "stdin"
    address: str = STDIN
    size: int | None = None
    version: tuple[int, int] | None = field(default_factory=_stdin_version)

    def confirm_unchanged(self, end: PassEnd) -> None:
        if _stdin_version() != self.version:
            raise self.changed_error()

    def _open(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext(sys.stdin.buffer)


def local_file(path: Path) -> LocalFile | Pipe:
    """Return the file with the version that it has now."""
    try:
        status = path.stat()
    except OSError as error:
        raise _unreadable(str(path), error) from None
    address = str(path) if path.is_absolute() else f"{os.getcwd()}/{path}"  # noqa: PTH109 (Path is slower.)
    if not stat.S_ISREG(status.st_mode):
        return Pipe(str(path), address, None)
    return LocalFile(str(path), address, status.st_size, LocalVersion.of(status))


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name}: cannot read it: {error.strerror}. Mend or remove it.")
