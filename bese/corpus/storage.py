"""One file of a corpus, wherever it is stored."""

import contextlib
import io
import os
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

from bese.errors import InputError


@dataclass(frozen=True)
class StoredFile:
    """The version of a file that was there when the corpus was listed. No other version can be read."""

    name: str  # as messages show it
    address: str  # an absolute path or a URL
    size: int | None

    seekable: ClassVar[bool] = True
    one_shot: ClassVar[bool] = False  # A pipe can be read only once.
    remote: ClassVar[bool] = False

    @property
    def identity(self) -> Hashable:
        """Two names with the same identity lead to one file."""
        return self.address

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Any failure while the file is open, in any library, becomes an error that names the file."""
        try:
            with self._open() as stream:
                yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"{self.name}: cannot read it: {cause_of(error)}. If it is damaged or cut short, copy it "
                "again."
            ) from None

    def confirm_unchanged(self, read_by_cluster: bool) -> None:
        """After a pass, look for a change that the reads themselves could not have shown."""

    def changed_error(self, what: str = "changed") -> InputError:
        return InputError(
            f"{self.name}: it {what} while it was being read. Run the command again when nothing is "
            "changing it."
        )

    def _open(self) -> AbstractContextManager[Any]:
        raise NotImplementedError


class SeekableReader(io.RawIOBase):
    """A stream that keeps its own position. A subclass supplies `readinto`."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position


def cause_of(error: BaseException) -> str:
    """Return a library's message as part of a sentence."""
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__ or error  # fsspec reports every HTTP failure as a missing file.
    if isinstance(error, FileNotFoundError):
        return "no such file"
    cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
    return cause.rstrip(".")
