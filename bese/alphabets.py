"""An alphabet says how each of the 256 bytes is written in the symbols that BPE merges.

There are four: raw bytes, the two published BESE alphabets, and a lossless one. BESE is Omer Bese's design
(openai/parameter-golf, pull requests 973 and 1666). A common letter has a symbol of its own. A rarer one
takes two: the symbol of its group of letters, then its position in the group.

Tokenizer files name their alphabet, so no table here may ever change.
"""

import itertools
import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bese.formats.published_bese import CONTROL_IDS, GROUP_POSITIONS
from bpe_fast import Spelling
from bpe_fast.threads import lazy

Code = tuple[int, ...]
FIRST_SYMBOL = len(CONTROL_IDS)
MARKS = b" .,\n?'"  # each of these has a symbol of its own
CATCH_ALL = 0  # in the tables below, this byte stands for all bytes that have no code of their own
CAPITAL = 16  # in `bese-lossless`, this group symbol before a letter's code makes it a capital

# These are the bytes that `bese` loses, commonest first in 7.5 MB of C4, Common Crawl and RedPajama pages.
BY_FREQUENCY = bytes.fromhex(
    "80e22d99293a28222fc2a09c9d213be5935b5d942425e35f5ce626e7a2c3a6813d98e8b8ba827ce4bd2b3e83bce93cad8cd07bef7d"
    "2aa984908bbbafb0b5a7959ace8da1bf9f97d7b7ae8fb98e2391aca388a4a8be86409eb1899bb3b4d1b287a58a85cfb6e00992aaab"
    "965eecc4eb7ef0c5ede1d8cac9ead960ccc8c7d6db"
)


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


def _raw_bytes() -> Alphabet:
    codes = tuple((FIRST_SYMBOL + byte,) for byte in range(256))
    readings: dict[Code, bytes] = {code: bytes([byte]) for byte, code in enumerate(codes)}
    return Alphabet("bytes", Spelling(codes, FIRST_SYMBOL + 256), readings)


def folding_alphabet(name: str, singles: str, groups: Sequence[str]) -> Alphabet:
    """Build a published BESE. It lowers capitals, and has one code for both quotes and one for the rest."""
    symbols = itertools.count(FIRST_SYMBOL)
    own_codes: dict[int, Code] = {letter: (next(symbols),) for letter in singles.encode()}
    group_symbols = {next(symbols): group for group in groups}
    positions = [next(symbols) for _ in range(GROUP_POSITIONS)]
    for symbol, group in group_symbols.items():
        own_codes |= {letter: (symbol, positions[place]) for place, letter in enumerate(group.encode())}
    own_codes |= {byte: (next(symbols),) for byte in (*MARKS, CATCH_ALL, *string.digits.encode())}

    folded = bytes(range(256)).lower().replace(b'"', b"'")
    codes = tuple(own_codes.get(byte, own_codes[CATCH_ALL]) for byte in folded)
    readings = {code: bytes([byte]) for byte, code in own_codes.items()} | {own_codes[CATCH_ALL]: b"?"}
    labels = {symbol: f"⟨{group}⟩" for symbol, group in group_symbols.items()}
    labels |= {symbol: f"⟨{place}⟩" for place, symbol in enumerate(positions, 1)}
    return Alphabet(name, Spelling(codes, next(symbols)), readings, labels)


def _keep_every_byte(lossy: Alphabet) -> Alphabet:
    """Give each byte that `lossy` loses one of the codes that it leaves unused."""
    codes = {byte: code for byte, code in enumerate(lossy.spelling.codes) if lossy.kept_bytes[byte] == byte}
    codes |= {ord(letter.upper()): (CAPITAL, *codes[ord(letter)]) for letter in string.ascii_lowercase}
    symbols = range(FIRST_SYMBOL, lossy.spelling.size)
    openers = [symbol for symbol in symbols if not lossy.symbol_bytes[symbol]]
    closers = [symbol for symbol in symbols if symbol not in openers]
    # Short codes come first. A position symbol alone is not used, since a token may cut a letter before it.
    candidates = [lossy.spelling.codes[CATCH_ALL]]
    candidates += [*itertools.product(openers, closers), *itertools.product(openers, openers, closers)]
    taken = set(codes.values())
    unused = [code for code in candidates if code not in taken]
    uncoded = [byte for byte in dict.fromkeys([*BY_FREQUENCY, *range(256)]) if byte not in codes]
    codes.update(zip(uncoded, unused, strict=False))
    spelling = Spelling(tuple(codes[byte] for byte in range(256)), lossy.spelling.size)
    readings = {code: bytes([byte]) for byte, code in codes.items()}
    return Alphabet("bese-lossless", spelling, readings, lossy.labels)


_BESE = folding_alphabet("bese", "etaoinsr", ("jmfg", "cqky", "zulv", "bxhw", "dp"))
_BESE40 = folding_alphabet("bese40", "etaoinsrhdl", ("ufbz", "cwvj", "mykx", "gpq"))
ALPHABETS = {alphabet.name: alphabet for alphabet in (_raw_bytes(), _BESE, _BESE40, _keep_every_byte(_BESE))}
