"""A split cuts a text into the pieces that no merge may cross.

Read table.py first: it defines each split by a regular expression, which reference.py runs. masks.py explains
how the kernels find the same pieces with bit masks, and gpt2.py is the simplest of them. pattern.py runs a
user's own pattern.

Importing this package needs only the standard library. A kernel is imported and compiled when its split is
first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bpe_fast.split.table import SPLITS

if TYPE_CHECKING:
    from bpe_fast.batch import Batch, Scratch
    from bpe_fast.chain import Chain

__all__ = ["REGEX", "SPLITS", "PatternError", "chain_split", "check_split", "split_batch"]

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
    if SPLITS[split].kernel is None:
        return batch
    calls, offsets = _calls(batch, batch.size, split, scratch)
    for kernel, *arguments in calls:
        count = kernel(*arguments)
    return batch._replace(offsets=offsets[:count])


def chain_split(chain: "Chain", batch: "Batch", split: str) -> "Batch":
    """Append the split's kernels to a chain. The offsets after that of the text's end mean nothing."""
    from bpe_fast.batch import Scratch
    from bpe_fast.chain import CannotChain

    if split.startswith(REGEX):
        raise CannotChain
    if SPLITS[split].kernel is None:
        return batch
    calls, offsets = _calls(batch, len(batch.data), split, Scratch())
    for call in calls:
        chain.add(*call)
    return batch._replace(offsets=offsets)


def _calls(batch: "Batch", size: int, split: str, scratch: "Scratch") -> tuple[list[Any], Any]:
    """Return each kernel with its arguments, and the array in which the last one lists the pieces."""
    from bpe_fast.split.masks import split_calls

    marking_calls = importlib.import_module(f"{__name__}.{SPLITS[split].kernel}").marking_calls
    return split_calls(
        batch, size, scratch, lambda masks: marking_calls(batch, masks, **SPLITS[split].options)
    )
