"""Read a corpus file from a web server, in one transfer from its start.

A server need not say when a file changes, so each block's checksum is kept. Every later reading of the block,
after a dropped connection or in another pass, must give the same one.
"""

import contextlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import fsspec
from zlib_ng import zlib_ng

from bese.errors import InputError
from bese.storage.download import Download, HttpVersion
from bese.storage.stored_file import StoredFile, name_of

BLOCK_BYTES = 1 << 20


@dataclass
class ReadHistory:
    """This class remembers what earlier readings of one file have seen."""

    version: HttpVersion
    checksums: dict[int, int] = field(default_factory=dict)  # by block number
    resumed_without_tag: bool = False  # The server named no version, so the parts may not match.
    has_failed: bool = False  # Asking the server again would only delay the error.


@dataclass(frozen=True)
class WebFile(StoredFile):
    history: ReadHistory = field(compare=False)

    seekable = False
    remote = True

    @classmethod
    def at(cls, url: str) -> "WebFile":
        name = name_of(url)
        version = Download(url, name).ask_version()
        return cls(name, url, version.size, version, ReadHistory(version))

    def confirm_unchanged(self, listings: dict[str, Any]) -> None:
        """If the file may have been overwritten during the transfer, download it again and compare."""
        history = self.history
        if not history.checksums or history.has_failed:
            return
        version = history.version
        if version.tag:
            with contextlib.suppress(InputError):  # A signed URL may have expired, which changes no byte.
                version = Download(self.address, self.name).ask_version(attempts=1)
        if version != history.version or history.resumed_without_tag:
            with contextlib.closing(self._blocks()) as blocks:
                for _ in itertools.islice(blocks, len(history.checksums)):
                    pass  # `_blocks` raises at the first checksum that differs.
            history.version, history.resumed_without_tag = version, False

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with contextlib.closing(self._blocks()) as blocks:
            yield io.BufferedReader(_BlockReader(blocks))

    def _blocks(self) -> Generator[bytes, None, None]:
        """Yield each block once, after checking it against earlier readings."""
        yielded = 0
        try:
            with contextlib.closing(self._numbered_blocks()) as blocks:
                for number, block in blocks:
                    checksum = zlib_ng.crc32(block)
                    if self.history.checksums.setdefault(number, checksum) != checksum:
                        raise self.changed_error()
                    if number == yielded:
                        yielded += 1
                        yield block
        except InputError:
            self.history.has_failed = True
            raise

    def _numbered_blocks(self) -> Generator[tuple[int, bytes], None, None]:
        """Yield the blocks, of which the last is short or empty. The numbers restart if the transfer does."""
        number, pending, version = 0, bytearray(), None
        with contextlib.closing(Download(self.address, self.name).pieces(size=self.size)) as pieces:
            for piece in pieces:
                if piece.offset == 0:
                    number, pending, version = 0, bytearray(), piece.version
                elif version and any(a and b and a != b for a, b in zip(piece.version, version, strict=True)):
                    raise self.changed_error()
                elif piece.is_range and not (version and version.tag and piece.version.tag):
                    self.history.resumed_without_tag = True
                pending += piece.content
                while len(pending) >= BLOCK_BYTES:
                    yield number, bytes(pending[:BLOCK_BYTES])
                    del pending[:BLOCK_BYTES]
                    number += 1
        yield number, bytes(pending)


@dataclass(frozen=True)
class WebArchiveMember(StoredFile):
    """This file lies inside another, as in `zip://a.jsonl::https://host/b.zip`, which is copied to disk."""

    archive: WebFile

    seekable = False
    remote = True

    def confirm_unchanged(self, listings: dict[str, Any]) -> None:
        self.archive.confirm_unchanged(listings)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with tempfile.NamedTemporaryFile() as copy:
            with self.archive.open() as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
            filesystem, path = fsspec.url_to_fs(
                f"{self.address.removesuffix(self.archive.address)}file://{copy.name}"
            )
            with filesystem.open(path, "rb") as member:
                yield member


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = blocks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)
