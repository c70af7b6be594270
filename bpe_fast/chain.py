"""A chain runs several kernels in one call from Python, on arrays that were fixed beforehand.

To call a kernel, Numba first works out the type of each array in its arguments. For a sentence, that takes
many times as long as the work. So a chain writes the kernels' addresses and arguments into one array of
words, once. A tiny kernel then reads them from there, and calls the same machine code that batches use.

A chain keeps the GIL from start to end. So threads can share it, and a fork never finds it half run.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from numba import extending, types
from numba.core import cgutils

from bpe_fast import python_objects
from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import WORD, intrinsic
from bpe_fast.jit import kernel
from bpe_fast.model import id_dtype

LOWEST, HIGHEST = -(2**63), 2**63 - 1


class _Object(types.Opaque):
    """Numba passes a Python object of this type in and out as it is."""


OBJECT = _Object("object")
extending.register_model(_Object)(extending.models.OpaqueModel)
extending.unbox(_Object)(lambda kind, given, context: extending.NativeValue(given))
extending.box(_Object)(lambda kind, result, context: result)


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
        self._slot = np.zeros(1, np.int64)
        self._signatures: list[Any] = []
        self._words: list[int] = []
        self._kept: list[Any] = []  # The words hold only the addresses of these.

    def add(self, function: Any, *arguments: Any, low: int = LOWEST, high: int = HIGHEST) -> None:
        """Append a call of a kernel. The chain stops there if its result is below `low` or above `high`."""
        kinds = tuple(map(numba.typeof, arguments))
        function.compile(kinds)
        compiled = function.overloads[kinds]
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        self._signatures.append(compiled.signature)
        self._words += [address, low, high, *_as_words(arguments)]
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
        words = np.array([self._slot.ctypes.data, *self._words], np.int64)
        function: Any = functools.partial(_compile(tuple(self._signatures)), words.ctypes.data)
        function.kept = words, self._kept
        return function


def one_text(room: int) -> Batch:
    return Batch(np.zeros(room + PADDING, np.uint8), np.zeros(2, np.int64))


def _as_words(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _as_words(item)
    elif isinstance(value, np.ndarray):
        yield from (value.ctypes.data, *value.shape, *value.strides)
    else:
        yield int(value)


def _from_words(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    """Emit the code that undoes `_as_words`."""
    if isinstance(kind, types.BaseTuple):
        items: Any = kind
        return context.make_tuple(
            builder, kind, [_from_words(context, builder, item, words) for item in items]
        )
    if not isinstance(kind, types.Array):
        return context.cast(builder, next(words), types.int64, kind)
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(next(words), array.data.type)
    shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=kind.dtype.bitwidth // 8, meminfo=None
    )
    return array._getvalue()


@functools.cache
def _compile(signatures: tuple[Any, ...]) -> Callable[[int, Any], Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, convention = builder.inttoptr(args[0], WORD.as_pointer()), context.call_conv
        words = (builder.load(cgutils.gep(builder, start, index)) for index in range(HIGHEST))
        slot = builder.inttoptr(next(words), args[1].type.as_pointer())
        builder.store(args[1], slot)
        for callee in signatures:
            returns, kinds = callee.return_type, callee.args
            function = builder.inttoptr(
                next(words), convention.get_function_type(returns, kinds).as_pointer()
            )
            low, high = next(words), next(words)
            arguments = [_from_words(context, builder, kind, words) for kind in kinds]
            status, result = convention.call_function(builder, function, returns, kinds, arguments)
            with cgutils.if_unlikely(builder, status.is_error):  # Only a bounds check can fail.
                convention.return_status_propagate(builder, status)
            if returns != types.none:
                result = context.cast(builder, result, returns, types.int64)
                outside = builder.or_(
                    builder.icmp_signed("<", result, low), builder.icmp_signed(">", result, high)
                )
                with cgutils.if_unlikely(builder, outside):
                    convention.return_value(builder, context.get_python_api(builder).make_none())
        return builder.load(slot)

    call_all = intrinsic(lambda _, address, given: (OBJECT(types.int64, OBJECT), generate))

    def run(address: int, given: Any) -> Any:
        return call_all(address, given)

    run.__qualname__ = "run_" + hashlib.sha256(repr(signatures).encode()).hexdigest()[:16]  # for the cache
    compiled: Any = kernel(run, releases_gil=False)
    return compiled.compile((types.int64, OBJECT))  # This entry point skips the choice of an overload.
