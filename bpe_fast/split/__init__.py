"""Splits cut a text into the pieces that no merge may cross. Read table.py first.

Importing this package needs only the standard library. Numba is imported when a batch is first split.
"""

import importlib
from typing import TYPE_CHECKING

from bpe_fast.split.table import SPLITS

if TYPE_CHECKING:
    from bpe_fast.batch import Batch, Scratch

__all__ = ["SPLITS", "check_split", "split_batch"]


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise ValueError(f"there is no split {split!r}; choose from {', '.join(SPLITS)}")


def split_batch(batch: "Batch", split: str, scratch: "Scratch") -> "Batch":
    """Return the same bytes with an offset for each piece. The offsets live in `scratch`."""
    if SPLITS[split].kernel is None:
        return batch
    return importlib.import_module(f"{__name__}.kernels").cut(batch, SPLITS[split].kernel, scratch)
