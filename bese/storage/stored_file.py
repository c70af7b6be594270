"""`StoredFile` is the base class for one file of a corpus, wherever it is stored."""

import contextlib
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar

from bese.errors import InputError, without_secrets


@dataclass(frozen=True)
class StoredFile:
    """This class names a file as it was when the corpus was listed. If the file changes, the pass fails."""

    name: str  # as messages show it
    address: str = field(repr=False)  # an absolute path, or a URL with any password
    size: int | None
    version: Hashable  # what its store changes with its content, such as a time or an ETag

    seekable: ClassVar[bool] = True
    one_shot: ClassVar[bool] = False  # A pipe can be read only once.
    remote: ClassVar[bool] = False

    @property
    def identity(self) -> Hashable:
        """Two names with the same identity lead to one file."""
        return self.address

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file. Any library's failure inside the block becomes an error that names the file."""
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

    def confirm_unchanged(self, listings: dict[str, Any]) -> None:
        """Raise unless the file still has its listed version. Every pass over a corpus ends with this."""
        if (now := self.current_version(listings)) != self.version:
            raise self.changed_error("was moved or removed" if now is None else "changed")

    def current_version(self, listings: dict[str, Any]) -> Hashable:
        """Ask the file's store. Files share `listings`, so that one request serves a whole folder."""
        return self.version

    def changed_error(self, what: str = "changed") -> InputError:
        return InputError(
            f"{self.name}: it {what} while it was being read. Run the command again when nothing is "
            "changing it."
        )

    def _open(self) -> AbstractContextManager[Any]:
        raise NotImplementedError


def name_of(url: str) -> str:
    """Return a URL as messages and manifests show it, without its login and its query."""
    return without_secrets(url.replace(" ", "\0")).replace("\0", " ")  # In a message, a space ends a URL.


def cause_of(error: BaseException) -> str:
    """Return a library's message as part of a sentence."""
    if isinstance(error, FileNotFoundError):
        return "no such file"
    cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
    return cause.rstrip(".")
