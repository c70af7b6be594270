"""These helpers show where and how two texts differ."""

import re
import unicodedata

import numpy as np

EXCERPT_BEFORE, EXCERPT_AFTER = 20, 30  # the bytes shown around the first difference
# This matches white space, and what SentencePiece's usual normalization drops or turns into a space.
BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u200b-\u200f\u2581\ufeff\ufffd]*")


def first_difference(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of what both arrays begin with."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def blank_bytes_at_ends(text: bytes) -> int:
    characters = text.decode(errors="surrogateescape")
    ends = (BLANKS.match(side) for side in (characters, characters[::-1]))
    return sum(len(blanks[0].encode()) for blanks in ends if blanks)


def fold_case(text: bytes) -> str:
    return unicodedata.normalize("NFKC", text.decode(errors="replace")).casefold()


def excerpt(text: bytes, offset: int) -> str:
    return text[max(offset - EXCERPT_BEFORE, 0) : offset + EXCERPT_AFTER].decode(errors="backslashreplace")
