"""Each character has a class: a kind of letter, a combining mark, a number, white space or anything else.

The classes are frozen at Unicode 16, as in tiktoken and Hugging Face, so a tokenizer means the same on
every Python.
"""

import functools
from pathlib import Path

OTHER, LOWER, UPPER, CASELESS, MARK, NUMBER, WHITE = range(7)
CODE_POINTS = 0x110000
UNICODE_16 = Path(__file__).with_name("unicode16.txt")


@functools.cache
def character_classes() -> bytes:
    """Return the class of each code point."""
    meanings = {"L": LOWER, "U": UPPER, "X": CASELESS, "M": MARK, "N": NUMBER, "F": NUMBER, "W": WHITE}
    return read_classes(UNICODE_16, meanings)


def read_classes(path: Path, meanings: dict[str, int]) -> bytes:
    """Return a byte for each code point: what its letter in the file means, or 0 for any other letter."""
    lines = path.read_text().splitlines()
    runs = [word for line in lines if not line.startswith("#") for word in line.split()]
    starts = [int(run[1:], 16) for run in runs]
    ends = [*starts[1:], CODE_POINTS]
    return b"".join(
        bytes([meanings.get(run[0], 0)]) * (end - start)
        for run, start, end in zip(runs, starts, ends, strict=True)
    )
