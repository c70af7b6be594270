"""Undo a file's compression and encoding, so that each reader gets a stream of UTF-8.

A binary file is told by its first bytes, so that no error blames it on its encoding.
"""

import bz2
import codecs
import contextlib
import functools
import io
import lzma
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from zlib_ng import gzip_ng

from bese.corpus.chunks import CHUNK_BYTES, REMOTE_CHUNK_BYTES
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.suffixes import COMPRESSED_SUFFIXES, suffix_of
from bese.errors import InputError
from bese.formats.files import text_encoding
from bese.formats.shard import SHARD_MAGIC
from bese.storage.stored_file import StoredFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 1 << 16
MAX_NUL_SHARE = 0.05
MAX_COMPRESSIONS = 3  # one inside the other, as when a server gzips a .gz file
CODECS = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # The second is a skippable frame.
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"  # The second is the end of an empty stream.
    rb"|(?P<lz4>\x04\x22\x4d\x18)"
)
COMPRESSED_BLOCK_BYTES = 1 << 17
TABLE_FORMATS = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"FEA1\0\0\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
# Before Arrow 0.15 a stream had no signature. It began with a length and a FlatBuffers table.
OLD_ARROW_STREAM = re.compile(rb"(?s)..\0\0[\x08-\x20]\0\0\0(\0\0){0,3}[\x08-\x0e]\0[^\0]\0")
UNPACK, CONVERT = "Unpack it, and give the folder", "Save it as text, JSONL, CSV or Parquet"
DECOMPRESS = "Decompress it, or use gzip, zstd, xz, bzip2 or lz4"
UNREAD_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"7z\xbc\xaf\x27\x1c": f"a 7z archive. {UNPACK}",
    b"Rar!\x1a\x07": f"a RAR archive. {UNPACK}",
    b"\xff\x06\0\0sNaPpY": f"compressed with Snappy. {DECOMPRESS}",
    b"\x5d\0\0": f"compressed with the old lzma format. {DECOMPRESS}",
    b"\x02\x21\x4c\x18": f"compressed with the old lz4 format. {DECOMPRESS}",
    b"LZIP\x01": f"compressed with lzip. {DECOMPRESS}",
    b"\x1f\x9d": f"compressed with Unix compress. {DECOMPRESS}",
    b"\xd0\xcf\x11\xe0": f"an Office document. {CONVERT}",
    b"%PDF-": f"a PDF. {CONVERT}",
    b"{\\rtf": f"rich text. {CONVERT}",
    b"SQLite format 3\0": f"an SQLite database. {CONVERT}",
    b"Obj\x01": f"an Avro file. {CONVERT}",
    b"\x89HDF\r\n": f"an HDF5 file. {CONVERT}",
    b"\x93NUMPY": f"a NumPy array. {CONVERT}",
    b"\x80\x04\x95": f"a Python pickle. {CONVERT}",
    b"\x80\x05\x95": f"a Python pickle. {CONVERT}",
    b"\x89PNG\r\n": "a picture. Give a file of text",
    b"\xff\xd8\xff": "a picture. Give a file of text",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    SHARD_MAGIC.to_bytes(4, "little"): "a shard. Give its folder, on a local disk",
}
CONTROL_BYTE = rb"[\x00-\x08\x0e-\x19\x1c-\x1f]"
JSON_RECORD = rb'(?m)^[\[ \t]*\{\s*"[^"\n]*" ?:'


class DecodedFile:
    """This class wraps an open file. `head` holds the start of its text, which may show the format."""

    def __init__(self, file: StoredFile, stream: BinaryIO, options: ReadOptions) -> None:
        self.file, self._stream, self._reported, encoding = file, stream, 0, options.encoding
        self._allows_nuls = options.legacy or "\0" in options.separator
        self._stored = _PeekedStream(stream, REMOTE_CHUNK_BYTES if file.remote and file.seekable else 0)
        self._plain = self._decompress(encoding == BINARY)
        start = self._plain.head
        self.table_format, self._encoding = None, "utf-8"
        if encoding != BINARY:
            self.table_format = find_table_format(start)
            if not self.table_format:
                self._encoding = text_encoding(start, encoding)
                refuse_unread_format(file.name, start)
            if not self.table_format and self._encoding == "utf-8":
                refuse_binary(file.name, start, was_compressed=self._plain is not self._stored)
        # If there is nothing to undo, workers can read ranges of the stored file directly.
        self.is_stored_plain = self._plain is self._stored and self._encoding in ("utf-8", "utf-8-sig")
        self.head = start.decode(self._encoding, "ignore").encode()

    def blocks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Yield the content. A file in UTF-8 is passed on unchecked, with any BOM, for JSONL's own parser."""
        blocks = iter(lambda: self._plain.read(size), b"")
        return blocks if self._encoding in ("utf-8", "utf-8-sig") else self._transcode(blocks)

    def text_blocks(self) -> Iterator[bytes]:
        """Yield the content as valid UTF-8, without a BOM."""
        size = blanks = 0
        for block in self._transcode(iter(lambda: self._plain.read(CHUNK_BYTES), b"")):
            size += len(block)
            if b"\0" in block and not self._allows_nuls:
                # In UTF-16, every other byte of Latin, Greek, Cyrillic, Hebrew or Arabic is one of these.
                blanks += len(block) - len(block.translate(None, bytes(range(7))))
                if blanks > max(size * MAX_NUL_SHARE, 1):
                    raise InputError(
                        f"{self.file.name}: it is full of NUL bytes, so it is damaged, or has no BOM and "
                        "needs --encoding utf-16-le, utf-16-be or utf-32-le. --encoding binary keeps them."
                    )
            yield block

    @property
    def plain_stream(self) -> Any:
        return self._plain

    @contextlib.contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """Open the content for a format with an index. A stream that cannot seek is first copied to disk."""
        if self.is_stored_plain and self.file.seekable:
            yield self._stream
            return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self.blocks())
            yield copy

    def take_progress(self) -> int:
        """Return the number of stored bytes that were read since the last call."""
        advance, self._reported = self._stored.position - self._reported, self._stored.position
        return advance

    def _decompress(self, any_bytes: bool) -> "_PeekedStream":
        plain, named_compressed = self._stored, suffix_of(self.file.name) in COMPRESSED_SUFFIXES
        if named_compressed and not find_codec(plain.head) and len(plain.head) < 4:
            raise InputError(f"{self.file.name}: it is empty or cut short. Copy it again.")
        layers = MAX_COMPRESSIONS
        if any_bytes:  # Raw bytes may begin like a compressed file by chance, so only the suffix counts.
            layers = 1 if named_compressed else 0
        for _ in range(layers):
            if not (codec := find_codec(plain.head)):
                break
            plain = _PeekedStream(decompress(plain, codec))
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


class _PeekedStream(io.RawIOBase):
    """This stream shows its first bytes as `head` and still returns them from `read`, even for a pipe.

    `read_ahead` turns a decompressor's many small reads into few requests to a store.
    """

    def __init__(self, stream: Any, read_ahead: int = 0) -> None:
        self.position, self.head, self.last_read = 0, b"", b""
        while len(self.head) < HEAD_BYTES and (more := stream.read(HEAD_BYTES - len(self.head))):
            self.head += more
        self._stream, self._read_ahead, self._buffer = stream, read_ahead, io.BytesIO(self.head)
        self._has_ended = len(self.head) < HEAD_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def read(self, size: int = -1) -> bytes:
        block = self._buffer.read(size)
        missing = size - len(block)
        if missing and not self._has_ended:
            self._buffer = io.BytesIO(self._stream.read(max(missing, self._read_ahead)))
            block += self._buffer.read(missing)
        self.position, self.last_read = self.position + len(block), block
        return block


def find_codec(start: bytes) -> str | None:
    found = CODECS.match(start)
    return found.lastgroup if found else None


def decompress(stream: Any, codec: str) -> Any:
    """Return a stream of the plain bytes. It raises if the input is cut short or followed by other bytes."""
    if codec == "gzip":
        return gzip_ng.open(stream)
    if codec == "bz2":
        return _JoinedStreams(stream, bz2.BZ2Decompressor)
    if codec == "xz":
        return _JoinedStreams(stream, lzma.LZMADecompressor)
    if codec == "zstd":
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long` needs more than the default.
        options: dict[int, int] = {window: window.bounds()[1]}
        return _JoinedStreams(stream, functools.partial(zstd.ZstdDecompressor, options=options))
    import pyarrow  # It takes a while to import.

    return pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, "r"), codec)


class _JoinedStreams:
    """Read one compressed stream after another. `lzma.open` would stop in silence at padding or damage."""

    def __init__(self, stream: Any, new_decompressor: Callable[[], Any]) -> None:
        self._stream, self._new_decompressor = stream, new_decompressor
        self._decompressor = new_decompressor()

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            stored = b""
            if self._decompressor.eof:
                stored = self._start_of_next_stream()
                if not stored:
                    break
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                stored = self._stream.read(COMPRESSED_BLOCK_BYTES)
                if not stored:
                    raise EOFError("the compressed stream is cut short")
            parts.append(self._decompressor.decompress(stored, size))
            size -= len(parts[-1])
        return b"".join(parts)

    def _start_of_next_stream(self) -> bytes:
        """Skip the zeros that may pad a stream. Return nothing at the end of the file."""
        start = self._decompressor.unused_data.lstrip(b"\0")
        while not start and (stored := self._stream.read(COMPRESSED_BLOCK_BYTES)):
            start = stored.lstrip(b"\0")
        return start


def find_table_format(start: bytes) -> str | None:
    return "arrow" if OLD_ARROW_STREAM.match(start) else _look_up(start, TABLE_FORMATS)


def refuse_unread_format(name: str, start: bytes) -> None:
    if start[257:262] == b"ustar" and b"\0" in start[:100]:
        raise InputError(f"{name}: it is a tar archive. {UNPACK}.")
    if description := _look_up(start, UNREAD_FORMATS):
        raise InputError(f"{name}: it is {description}.")


def refuse_binary(name: str, start: bytes, was_compressed: bool) -> None:
    """Refuse what is not UTF-8 and is no text in another encoding either."""
    if _is_utf8(start) or re.search(JSON_RECORD, start):  # JSONL reports each bad line by itself.
        return
    suffix = suffix_of(name)
    if suffix in (*COMPRESSED_SUFFIXES, ".parquet", ".arrow", ".feather") and not was_compressed:
        raise InputError(f"{name}: it does not begin as a {suffix} file does. Copy it again.")
    if re.search(CONTROL_BYTE, start):
        raise InputError(
            f"{name}: it is a binary file, in no format that bese reads. {CONVERT}. --encoding binary takes "
            "any bytes, and --encoding utf-16-le takes text that Windows saved without a BOM."
        )


def _look_up(start: bytes, table: dict[bytes, str]) -> str | None:
    if not start.startswith(tuple(table)):  # This one call is quicker, which counts for many small files.
        return None
    return next(value for signature, value in table.items() if start.startswith(signature))


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)  # The last character may be cut off.
    except UnicodeError:
        return False
    return True
