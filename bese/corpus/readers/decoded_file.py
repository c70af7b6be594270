"""Undo a file's compression and encoding, so that each reader gets a stream of UTF-8."""

import codecs
import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from bese.corpus.chunks import CHUNK_BYTES, REMOTE_CHUNK_BYTES
from bese.corpus.options import BINARY
from bese.corpus.readers.binary_formats import find_table_format, refuse_binary, refuse_unread_format
from bese.corpus.readers.decompress import decompress, find_codec
from bese.corpus.storage.stored_file import StoredFile
from bese.corpus.suffixes import COMPRESSED_SUFFIXES, suffix_of
from bese.errors import InputError
from bese.formats.files import text_encoding

HEAD_BYTES = 1 << 16
MAX_COMPRESSIONS = 3  # one inside the other, as when a server gzips a .gz file


class DecodedFile:
    """This class wraps an open file. `head` holds the start of its text, which may show the format."""

    def __init__(self, file: StoredFile, stream: BinaryIO, encoding: str) -> None:
        self.file, self._stream, self._reported = file, stream, 0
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
        return self._transcode(iter(lambda: self._plain.read(CHUNK_BYTES), b""))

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

    def read(self, size: int = -1) -> bytes:
        block = self._buffer.read(size)
        missing = size - len(block)
        if missing and not self._has_ended:
            self._buffer = io.BytesIO(self._stream.read(max(missing, self._read_ahead)))
            block += self._buffer.read(missing)
        self.position, self.last_read = self.position + len(block), block
        return block
