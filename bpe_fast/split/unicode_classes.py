"""The class of each character: a kind of letter, a combining mark, a number, white space or anything else.

The classes are frozen at Unicode 16, as in tiktoken and Hugging Face, so a tokenizer means the same on
every Python.
"""

import functools
from pathlib import Path

OTHER, LOWER, UPPER, CASELESS, MARK, NUMBER, WHITE = range(7)
CLASS_LETTERS = "OLUXMNW"  # how unicode16.txt names them
CODE_POINTS = 0x110000


@functools.cache
def character_classes() -> bytes:
    """Return the class of each code point."""
    lines = Path(__file__).with_name("unicode16.txt").read_text().splitlines()
    runs = [word for line in lines if not line.startswith("#") for word in line.split()]
    starts = [int(run[1:], 16) for run in runs]
    ends = [*starts[1:], CODE_POINTS]
    return b"".join(
        bytes([CLASS_LETTERS.index(run[0])]) * (end - start)
        for run, start, end in zip(runs, starts, ends, strict=True)
    )
