"""Read files and pipes on this machine.

A file's version is its inode, its size and its times. The system moves the time of the last change before it
writes a byte, and no program can set that time back.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bese.errors import InputError
from bese.storage.stored_file import StoredFile

STDIN = "-"
THIS_HOST = os.uname().nodename


@dataclass(frozen=True)
class LocalFile(StoredFile):
    host: str = THIS_HOST

    @property
    def identity(self) -> Hashable:
        return self.version

    def current_version(self, listings: dict[str, Any]) -> Hashable:
        try:
            status = os.stat(self.address)  # noqa: PTH116 (Path is slower.)
        except OSError:
            return None
        # A cluster's worker may have its own copy, with other times. The client checks those.
        return self.version if self.host != THIS_HOST and status.st_size == self.size else _version_of(status)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """Check the version after each use too, since that is cheap and ends a doomed pass early."""
        try:
            descriptor = os.open(self.address, os.O_RDONLY | os.O_NONBLOCK)  # A pipe may be in its place.
        except OSError as error:
            if self.host != THIS_HOST:
                raise InputError(
                    f"{self.address}: the worker on {THIS_HOST} cannot read it: {error.strerror}. Give every "
                    "worker the corpus at this path."
                ) from None
            self.confirm_unchanged({})
            raise _unreadable(self.name, error) from None
        with os.fdopen(descriptor, "rb", buffering=0) as stream:
            try:
                yield stream
            except Exception:  # A change looks like damage.
                self.confirm_unchanged({})
                raise
        self.confirm_unchanged({})


@dataclass(frozen=True)
class Pipe(StoredFile):
    seekable = False
    one_shot = True

    def _open(self) -> AbstractContextManager[Any]:
        return Path(self.address).open("rb")


def _stdin_version() -> Hashable:
    """Return the version of the file that the shell has attached, or None for a pipe."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (OSError, ValueError, AttributeError):  # A program has closed or replaced it.
        return None
    return _version_of(status) if stat.S_ISREG(status.st_mode) else None


@dataclass(frozen=True)
class Stdin(Pipe):
    name: str = "stdin"
    address: str = STDIN
    size: int | None = None
    version: Hashable = field(default_factory=_stdin_version)

    def current_version(self, listings: dict[str, Any]) -> Hashable:
        return _stdin_version()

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
        return Pipe(str(path), address, None, None)
    return LocalFile(str(path), address, status.st_size, _version_of(status))


def _version_of(status: os.stat_result) -> Hashable:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name}: cannot read it: {error.strerror}. Mend or remove it.")
