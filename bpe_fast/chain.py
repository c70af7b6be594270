"""A chain runs several kernels in one call from Python, on arrays that were fixed beforehand.

For a sentence, the Python between the kernels takes many times as long as they do. So a chain lists the
kernels' addresses and arguments once. A tiny kernel then calls the same machine code that batches use.

A chain keeps the GIL from start to end. So threads can share it, and a fork never finds it half run.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from bpe_fast import python_objects
from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import FAILED
from bpe_fast.jit import Kernel
from bpe_fast.model import id_dtype

LOWEST, HIGHEST = FAILED + 1, 2**63 - 1


class CannotChain(Exception):
    """Some stage needs Python between its kernels."""


class Chain:
    """A chain reads one object, appends calls on batches of one text, and returns another object.

    >>> from bpe_fast import Encoder, Model
    >>> chain = Chain()
    >>> ids, offsets = Encoder(Model([(97, 97)])).chain(chain, chain.read_text(one_text(8)))
    >>> encode = chain.return_ids(ids, offsets, 257)
    >>> encode("aab"), encode("far too long")
    ([256, 98], None)
    """

    def __init__(self) -> None:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise CannotChain
        self._slot = np.array([0, id(None)], np.int64)
        self._steps: list[int] = []
        self._kept: list[Any] = []  # The steps hold only the addresses of these.

    def add(self, function: Any, *arguments: Any, low: int = LOWEST, high: int = HIGHEST) -> None:
        """Append a call of a kernel. The chain stops there if its result is below `low` or above `high`."""
        self._steps += [function.address_for(*arguments), id(arguments), low, high]
        self._kept.append(arguments)

    def read_text(self, batch: Batch) -> Batch:
        self.add(python_objects.read_text, self._slot, python_objects.TYPES, batch, low=True)
        return batch

    def read_ids(self, is_allowed: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        ids, offsets = np.zeros(most, id_dtype(len(is_allowed))), np.zeros(2, np.int64)
        self.add(
            python_objects.read_ids, self._slot, python_objects.TYPES, is_allowed, ids, offsets, low=True
        )
        return ids, offsets

    def return_ids(self, ids: np.ndarray, offsets: np.ndarray, id_count: int) -> Callable[[Any], Any]:
        self._kept.append(numbers := list(range(id_count)))
        addresses = np.fromiter(map(id, numbers), np.int64, id_count)
        self.add(python_objects.make_list, self._slot, addresses, ids, offsets, low=True)
        return self._as_function()

    def return_text(self, batch: Batch, as_str: bool) -> Callable[[Any], Any]:
        errors = python_objects.REPLACE if as_str else python_objects.REPLACE[:0]
        self.add(python_objects.make_text, self._slot, batch, errors, low=True)
        return self._as_function()

    def _as_function(self) -> Callable[[Any], Any]:
        """Return a function that runs the calls. It returns None if one of them stops the chain."""
        fixed = np.array(self._steps, np.int64), self._slot
        run = cast(Kernel, python_objects.run_steps).variant_for(*fixed, object())
        function: Any = functools.partial(run, *fixed)
        function.kept = self._kept
        return function


def one_text(room: int) -> Batch:
    return Batch(np.zeros(room + PADDING, np.uint8), np.zeros(2, np.int64))
