"""Recognise a compressed stream by its first bytes, and decompress it.

Every reader here raises on a stream that is cut short or followed by other bytes.
"""

import re
import sys
from typing import Any

SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # The second is a skippable frame.
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"  # The second is the end of an empty stream.
    rb"|(?P<lz4>\x04\x22\x4d\x18)"
)
XZ_INPUT_BYTES = 1 << 16


def find_codec(start: bytes) -> str | None:
    found = SIGNATURES.match(start)
    return found.lastgroup if found else None


def decompress(stream: Any, codec: str) -> Any:
    """Return a stream of the plain bytes. Each library is imported only when a file needs it."""
    if codec == "xz":
        return _XzReader(stream)
    if codec == "zstd":  # pyarrow cannot open the windows of `zstd --long=28` and above.
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        window = zstd.DecompressionParameter.window_log_max
        return zstd.open(stream, options={window: window.bounds()[1]})
    import pyarrow

    return pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, "r"), codec)


class _XzReader:
    """Read joined xz streams. `lzma.open` would stop silently at padding or damage between two of them."""

    def __init__(self, stream: Any) -> None:
        import lzma

        self._stream, self._new_decompressor = stream, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)
        self._decompressor = self._new_decompressor()

    def read(self, size: int) -> bytes:
        plain = bytearray()
        while len(plain) < size:
            stored = b""
            if self._decompressor.eof:
                stored = self._start_of_next_stream()
                if not stored:
                    break
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                stored = self._stream.read(XZ_INPUT_BYTES)
                if not stored:
                    raise EOFError("the compressed stream is cut short")
            plain += self._decompressor.decompress(stored, size - len(plain))
        return bytes(plain)

    def _start_of_next_stream(self) -> bytes:
        """Skip the zeros that may pad a stream. Return nothing at the end of the file."""
        start = self._decompressor.unused_data.lstrip(b"\0")
        while not start and (stored := self._stream.read(XZ_INPUT_BYTES)):
            start = stored.lstrip(b"\0")
        return start
