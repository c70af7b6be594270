"""A file's content as a stream of UTF-8, whatever its compression and encoding."""

import codecs
import contextlib
import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from bese.corpus.chunks import CHUNK_BYTES, REMOTE_CHUNK_BYTES
from bese.corpus.compression import COMPRESSED_SUFFIXES, decompress, find_codec
from bese.corpus.options import BINARY
from bese.corpus.storage import StoredFile
from bese.errors import InputError
from bese.formats.files import text_encoding
from bese.formats.shard import SHARD_MAGIC

HEAD_BYTES = 1 << 16
MOST_COMPRESSIONS = 3  # one inside the other, as when a server gzips a .gz file
TABLE_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"FEA1\0\0\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
UNPACK, CONVERT = "Unpack it, and give the folder", "Save it as text, JSONL, CSV or Parquet"
DECOMPRESS = "Decompress it, or use gzip, zstd, xz, bzip2 or lz4"
UNREAD_FORMATS = [
    (re.compile(signature, re.DOTALL), message)
    for signature, message in {
        rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
        rb"(?=.{0,99}\0).{257}ustar": f"a tar archive. {UNPACK}",
        rb"7z\xbc\xaf\x27\x1c": f"a 7z archive. {UNPACK}",
        rb"Rar!\x1a\x07": f"a RAR archive. {UNPACK}",
        rb"\xff\x06\0\0sNaPpY": f"compressed with Snappy. {DECOMPRESS}",
        rb"\x5d\0\0..\xff{8}": f"compressed with the old lzma format. {DECOMPRESS}",
        rb"\x02\x21\x4c\x18": f"compressed with the old lz4 format. {DECOMPRESS}",
        rb"LZIP\x01": f"compressed with lzip. {DECOMPRESS}",
        rb"\x1f\x9d": f"compressed with Unix compress. {DECOMPRESS}",
        rb"\xd0\xcf\x11\xe0": f"an Office document. {CONVERT}",
        rb"%PDF-": f"a PDF. {CONVERT}",
        rb"\{\\rtf": f"rich text. {CONVERT}",
        rb"SQLite format 3\0": f"an SQLite database. {CONVERT}",
        rb"Obj\x01": f"an Avro file. {CONVERT}",
        rb"\x89HDF\r\n": f"an HDF5 file. {CONVERT}",
        rb"\x93NUMPY": f"a NumPy array. {CONVERT}",
        rb"\x80[\x02-\x05]": f"a Python pickle. {CONVERT}",
        rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a.{0,8}\0": "a picture. Give a file of text",
        rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
        re.escape(SHARD_MAGIC.to_bytes(4, "little")): "a shard. Give its folder, on a local disk",
    }.items()
]
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
JSON_RECORD = re.compile(rb'^(\xef\xbb\xbf)?[\[ \t]*\{\s*"[^"\n]*" ?:', re.MULTILINE)


class Content:
    """An open file with any compression undone. `head` is the start of its text, to tell the format by."""

    def __init__(self, file: StoredFile, stream: BinaryIO, encoding: str) -> None:
        self.file, self._stream, self._reported = file, stream, 0
        self._stored = _Rewound(stream, REMOTE_CHUNK_BYTES if file.remote and file.seekable else 0)
        self._plain = self._decompress(encoding == BINARY)
        start = self._plain.head
        self.table_format, self._encoding = None, "utf-8"
        if encoding != BINARY:
            tables = (name for signature, name in TABLE_SIGNATURES.items() if start.startswith(signature))
            self.table_format = next(tables, None)
            if not self.table_format:
                self._encoding = text_encoding(start, encoding)
                self._refuse_binary(start)
        # Ranges of the stored file can then be read directly.
        self.as_stored = self._plain is self._stored and self._encoding in ("utf-8", "utf-8-sig")
        self.head = start.decode(self._encoding, "ignore").encode()

    def blocks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Yield the content. A file in UTF-8 is passed on unchecked, with any BOM, for JSONL's own parser."""
        blocks = iter(lambda: self._plain.read(size), b"")
        return blocks if self._encoding in ("utf-8", "utf-8-sig") else self._transcode(blocks)

    def text_blocks(self) -> Iterator[bytes]:
        """Yield the content as valid UTF-8, without a BOM."""
        return self._transcode(iter(lambda: self._plain.read(CHUNK_BYTES), b""))

    @property
    def plain_stream(self) -> Any:
        return self._plain

    @contextlib.contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """For formats whose index is at the end. A stream that cannot seek is copied to a temporary file."""
        if self.as_stored and self.file.seekable:
            yield self._stream
            return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self.blocks())
            yield copy

    def take_progress(self) -> int:
        """Return the number of stored bytes that were read since the last call."""
        advance, self._reported = self._stored.position - self._reported, self._stored.position
        return advance

    def _decompress(self, any_bytes: bool) -> "_Rewound":
        plain, named_compressed = self._stored, plain_name(self.file.name).endswith(COMPRESSED_SUFFIXES)
        if named_compressed and not find_codec(plain.head) and len(plain.head) < 4:
            raise InputError(f"{self.file.name}: it is empty or cut short. Copy it again.")
        # Any bytes may begin like a compressed file, so for those only the name says that they are one.
        for _ in range(int(named_compressed) if any_bytes else MOST_COMPRESSIONS):
            if codec := find_codec(plain.head):
                plain = _Rewound(decompress(plain, codec))
        return plain

    def _transcode(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        decoder, offset = codecs.getincrementaldecoder(self._encoding)(), 0
        try:
            for block in blocks:
                offset += len(block)
                yield decoder.decode(block).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            place = ""
            if isinstance(error, UnicodeDecodeError):
                place = f"at offset {offset - len(error.object) + error.start} "
            raise InputError(
                f"{self.file.name}: {place}it is not {self._encoding.removesuffix('-sig').upper()}. Name its "
                "encoding, as in --encoding cp1252 or utf-16-le; --encoding binary takes any bytes."
            ) from None

    def _refuse_binary(self, start: bytes) -> None:
        name = self.file.name
        for signature, message in UNREAD_FORMATS:
            if signature.match(start):
                raise InputError(f"{name}: it is {message}.")
        if self._encoding != "utf-8" or _is_utf8(start) or JSON_RECORD.search(start):
            return
        suffix = PurePosixPath(plain_name(name)).suffix
        promises_binary = suffix in (*COMPRESSED_SUFFIXES, ".parquet", ".arrow", ".feather")
        if promises_binary and self._plain is self._stored:
            raise InputError(f"{name}: it does not begin as a {suffix} file does. Copy it again.")
        if CONTROL_BYTE.search(start):
            raise InputError(
                f"{name}: it is a binary file, in no format that bese reads. {CONVERT}. --encoding binary "
                "takes any bytes, and --encoding utf-16-le takes text that Windows saved without a BOM."
            )


def plain_name(name: str) -> str:
    """Return a file's name in lower case. Of a URL, return the path, and of a chain of URLs, the first."""
    found = re.search(r"(?i)https?://[^?#]*|\w+://.*?(?=::|\?|$)", name)
    return (found[0] if found else name).lower()


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)  # The last character may be cut off.
    except UnicodeError:
        return False
    return True


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were looked at, and are read again. Pipes cannot seek back."""

    def __init__(self, stream: Any, read_ahead: int = 0) -> None:
        self.position, self.head, self.last_read = 0, b"", b""
        while len(self.head) < HEAD_BYTES and (more := stream.read(HEAD_BYTES - len(self.head))):
            self.head += more
        self._stream = io.BufferedReader(stream, read_ahead) if read_ahead else stream

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        block = self.head[self.position : self.position + size]
        if len(block) < size and len(self.head) == HEAD_BYTES:
            block += self._stream.read(size - len(block))
        self.position, self.last_read = self.position + len(block), block
        return block
