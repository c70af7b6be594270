"""This module runs each split as a plain regular expression. The kernels must give exactly these pieces."""

import functools
import re

from bpe_fast.split.table import SPLITS
from bpe_fast.split.unicode_classes import CASELESS, LOWER, MARK, NUMBER, UPPER, WHITE, character_classes

CLASSES = {
    r"\p{L}": [LOWER, UPPER, CASELESS],
    r"\p{Ll}": [LOWER],
    r"\p{Lu}\p{Lt}": [UPPER],
    r"\p{Lm}\p{Lo}": [CASELESS],
    r"\p{M}": [MARK],
    r"\p{N}": [NUMBER],
    r"\s": [WHITE],
}
NAMED_CLASS = "|".join(map(re.escape, CLASSES))


def split(text: bytes, name: str) -> list[bytes]:
    """Cut a text into the pieces that no merge may cross. A byte that is not UTF-8 is punctuation.

    >>> split(b"It's 2024", "gpt2")
    [b'It', b"'s", b' 2024']
    """
    pieces = _compile(name).findall(text.decode(errors="surrogateescape"))
    return [piece.encode(errors="surrogateescape") for piece in pieces]


@functools.cache
def _compile(name: str) -> re.Pattern[str]:
    """Compile a split's pattern. Python's `re` has no Unicode classes, so each is written out as ranges."""

    def write_out(match: re.Match[str]) -> str:
        bracketed = match[0] if match[0].startswith("[") else f"[{match[0]}]"
        return re.sub(NAMED_CLASS, lambda named: _ranges(named[0]), bracketed)

    pattern = SPLITS[name].pattern.replace(r"\S", r"[^\s]").replace(r"\z", r"\Z")
    return re.compile(re.sub(rf"\[.*?\]|{NAMED_CLASS}", write_out, pattern))


def _ranges(name: str) -> str:
    runs = re.finditer(b"[%s]+" % bytes(CLASSES[name]), character_classes())
    return "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in runs)
