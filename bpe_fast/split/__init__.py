"""A split cuts a text into the pieces that no merge may cross.

Read table.py first: it defines each split by a regular expression, which reference.py runs. masks.py explains
how the kernels find the same pieces with bit masks, and gpt2.py is the simplest of them. pattern.py runs a
user's own pattern.

Importing this package needs only the standard library. A kernel is imported and compiled when its split is
first used.
"""

import importlib
from typing import TYPE_CHECKING

from bpe_fast.split.table import SPLITS

if TYPE_CHECKING:
    from bpe_fast.batch import Batch, Scratch

__all__ = ["REGEX", "SPLITS", "PatternError", "check_split", "split_batch"]

REGEX = "regex:"


class PatternError(ValueError):
    """A user's pattern fails on some text, as by taking far longer than one pass over it should."""


def check_split(split: str) -> None:
    """Also import its kernel now. A child that was forked during that import could never finish it."""
    if isinstance(split, str) and split.startswith(REGEX):
        importlib.import_module(f"{__name__}.pattern").compile_pattern(split.removeprefix(REGEX))
    elif not isinstance(split, str) or split not in SPLITS:
        raise ValueError(
            f"there is no split {split!r:.60}; choose from {', '.join(SPLITS)} or {REGEX}PATTERN"
        )
    elif kernel := SPLITS[split].kernel:
        importlib.import_module(f"{__name__}.{kernel}")


def split_batch(batch: "Batch", split: str, scratch: "Scratch") -> "Batch":
    """Return the same bytes with an offset for each piece. The offsets live in `scratch`."""
    if split.startswith(REGEX):
        return importlib.import_module(f"{__name__}.pattern").cut(batch, split.removeprefix(REGEX))
    row = SPLITS[split]
    if row.kernel is None:
        return batch
    return importlib.import_module(f"{__name__}.{row.kernel}").cut(batch, scratch, **row.options)
