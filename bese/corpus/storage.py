"""One stored file, local or remote, and its content as a stream of UTF-8."""

import codecs
import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from bese.corpus.chunks import CHUNK_BYTES
from bese.corpus.options import BINARY
from bese.errors import InputError
from bese.formats.shard import SHARD_MAGIC

STDIN = "-"
SHARD_START = SHARD_MAGIC.to_bytes(4, "little")
HEAD_BYTES = 1 << 16
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNREAD_MAGICS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\xfd7zXZ\x00": "an xz archive",
    b"BZh91AY&SY": "a bzip2 archive",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"version https://git-lfs": "a Git LFS pointer to a file that was not downloaded",
}


@dataclass(frozen=True)
class StoredFile:
    name: str  # as messages show it
    address: str  # an absolute path, a URL, or STDIN
    size: int | None
    seekable: bool = True
    one_shot: bool = False  # a pipe

    @property
    def remote(self) -> bool:
        return "://" in self.address

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Any failure while the file is open, in any library, becomes an error that names it."""
        try:
            if self.address == STDIN:
                yield sys.stdin.buffer
            elif self.remote:
                import fsspec

                filesystem, path = fsspec.url_to_fs(self.address)
                with filesystem.open(path, "rb", block_size=CHUNK_BYTES if self.seekable else 0) as stream:
                    yield stream
            else:
                with Path(self.address).open("rb") as stream:
                    yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
            raise InputError(
                f"{self.name}: cannot read it: {cause.rstrip('.')}. If it is damaged or cut short, copy it "
                "again."
            ) from None


class Content:
    """A file's bytes with any compression undone, in UTF-8 and without a BOM. They are not validated."""

    def __init__(self, file: StoredFile, stream: BinaryIO, encoding: str) -> None:
        self.file, self._reported = file, 0
        self._stored = _Rewound(stream)
        binary = encoding == BINARY
        codec = _compression(self._stored.head)
        named_compressed = file.name.lower().endswith(COMPRESSED_SUFFIXES)
        if named_compressed and not codec and len(self._stored.head) < 4:
            raise InputError(f"{file.name}: it is empty or cut short. Copy it again.")
        if binary and not named_compressed:  # any bytes may begin like a compressed file
            codec = None
        self._plain = self._stored
        if codec:
            import pyarrow

            self._plain = _Rewound(
                pyarrow.CompressedInputStream(pyarrow.PythonFile(self._stored, "r"), codec)
            )
        head = self._plain.head
        self.is_parquet = head.startswith(b"PAR1\x15") and not binary
        self.bom_bytes = 3 if head.startswith(codecs.BOM_UTF8) and not binary else 0
        self._encoding = "utf-8" if binary or self.bom_bytes or self.is_parquet else self._choose(encoding)
        self.as_stored = not codec and self._encoding == "utf-8"
        self.head = head[self.bom_bytes :].decode(self._encoding, "ignore").encode()

    def blocks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        self._plain.read(self.bom_bytes)
        blocks = iter(lambda: self._plain.read(size), b"")
        return blocks if self._encoding == "utf-8" else self.transcode(blocks, self._encoding)

    def take_progress(self) -> int:
        """The stored bytes read since the last call."""
        advance, self._reported = self._stored.position - self._reported, self._stored.position
        return advance

    def transcode(self, blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        decoder, offset = codecs.getincrementaldecoder(encoding)(), self.bom_bytes
        try:
            for block in blocks:
                offset += len(block)
                yield decoder.decode(block).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeDecodeError as error:
            raise InputError(
                f"{self.file.name}: at offset {offset - len(error.object) + error.start} it is not "
                f"{encoding.upper()}. Name its encoding, as in --encoding cp1252; --encoding binary takes "
                "any bytes."
            ) from None

    def _choose(self, given: str) -> str:
        head = self._plain.head
        for magic, kind in UNREAD_MAGICS.items():
            if head.startswith(magic):
                raise InputError(
                    f"{self.file.name}: it is {kind}. Unpack or save it as text, JSONL or Parquet."
                )
        if head.startswith(SHARD_START):
            raise InputError(f"{self.file.name}: it is a shard. Give its folder, on a local disk.")
        if head[257:262] == b"ustar" and b"\0" in head[:100]:
            raise InputError(f"{self.file.name}: it is a tar archive. Unpack it, and give the folder.")
        marked = next((name for mark, name in BOMS.items() if head.startswith(mark)), None)
        # In UTF-16, the high byte of most alphabets' letters is a control code.
        lows = [len(half) - len(half.translate(None, bytes(range(9)))) for half in (head[::2], head[1::2])]
        every_other_is_low = len(head) >= 8 and max(lows) > 0.4 * len(head) > 8 * min(lows)
        if every_other_is_low and not marked and given == "utf-8":
            order = "be" if lows[0] > lows[1] else "le"
            raise InputError(
                f"{self.file.name}: it looks like UTF-16 with no BOM. Pass --encoding utf-16-{order}."
            )
        return marked or given


def _compression(head: bytes) -> str | None:
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    return "zstd" if head.startswith(b"\x28\xb5\x2f\xfd") or skippable_frame else None


class _Rewound(io.RawIOBase):
    """A stream whose start has been looked at, and is read again. Pipes cannot seek."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.position = stream, 0
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := stream.read(HEAD_BYTES - len(self.head))):
            self.head += more

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        block = self.head[self.position : self.position + size]
        if len(block) < size:
            block += self._stream.read(size - len(block))
        self.position += len(block)
        return block
