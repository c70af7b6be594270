"""A split cuts a text into the pieces that no merge may cross.

Read table.py first: it defines each split by a regular expression, which reference.py runs. masks.py explains
how the kernels find the same pieces with bit masks, and gpt2.py is the simplest of them.

Importing this package needs only the standard library. A kernel is imported and compiled when its split is
first used.
"""

import importlib
from typing import TYPE_CHECKING

from bpe_fast.split.table import SPLITS

if TYPE_CHECKING:
    from bpe_fast.batch import Batch, Scratch

__all__ = ["SPLITS", "check_split", "split_batch"]


def check_split(split: str) -> None:
    """Also import its kernel now. A child that was forked during that import could never finish it."""
    if split not in SPLITS:
        raise ValueError(f"there is no split {split!r}; choose from {', '.join(SPLITS)}")
    if kernel := SPLITS[split].kernel:
        importlib.import_module(f"{__name__}.{kernel}")


def split_batch(batch: "Batch", split: str, scratch: "Scratch") -> "Batch":
    """Return the same bytes with an offset for each piece. The offsets live in `scratch`."""
    row = SPLITS[split]
    if row.kernel is None:
        return batch
    return importlib.import_module(f"{__name__}.{row.kernel}").cut(batch, scratch, **row.options)
