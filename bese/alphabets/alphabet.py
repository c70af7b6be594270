"""An alphabet is a table that gives each of the 256 bytes a short code of symbols."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bpe_fast import Spelling
from bpe_fast.threads import lazy

Code = tuple[int, ...]


@dataclass(frozen=True)
class Alphabet:
    """A code is any number of opening symbols, then one closing symbol.

    So a token stands for as many bytes as it has closing symbols, wherever it cuts a code.
    """

    name: str
    spelling: Spelling
    readings: dict[Code, bytes]  # the byte that each code decodes to
    labels: dict[int, str] = field(default_factory=dict)  # how to show symbols that are not a whole code

    @lazy
    def kept_bytes(self) -> bytes:
        """Return the byte that each input byte decodes to."""
        return b"".join(self.readings[code] for code in self.spelling.codes)

    @property
    def lossless(self) -> bool:
        return self.kept_bytes == bytes(range(256))

    @property
    def symbol_bytes(self) -> list[int]:
        """Return the bytes that each symbol counts for: 1 if it closes a code, and otherwise 0."""
        closing = {code[-1] for code in self.spelling.codes}
        return [int(symbol in closing) for symbol in range(self.spelling.size)]

    def with_markers(self, markers: bytes) -> "Alphabet":
        """Return the alphabet with a symbol of its own for each marker, so that a byte table can skip it."""
        codes, readings, size = list(self.spelling.codes), dict(self.readings), self.spelling.size
        for marker in markers:
            if len(codes[marker]) > 1:
                del readings[codes[marker]]
                codes[marker] = (size,)
                readings[codes[marker]] = bytes([marker])
                size += 1
        return replace(self, spelling=Spelling(tuple(codes), size), readings=readings)

    def describe(self, symbols: Sequence[int]) -> str:
        """Return symbols as text. Parts of a code show their labels, and parts of a character their bytes."""
        text, at = b"", 0
        while at < len(symbols):
            codes = (tuple(symbols[at : at + length]) for length in range(1, self.spelling.longest + 1))
            code = next((code for code in codes if code in self.readings), None)
            text += self.readings[code] if code else self.labels.get(symbols[at], "").encode()
            at += len(code) if code else 1
        return text.decode(errors="backslashreplace")
