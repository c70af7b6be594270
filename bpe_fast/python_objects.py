"""These kernels run, begin and end a chain. They read and make Python's own objects through its C API.

`slot[0]` holds the address of the chain's argument, and at the end that of its result. `slot[1]` is None's.
A step returns False for anything unusual. None lets Python code run, so no other thread can enter the chain.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import FAILED, WORD, cgutils, get, put, types
from bpe_fast.jit import helper, intrinsic, kernel

# Kernels take these addresses as arguments, since they differ from process to process.
TYPES = id(str), id(bytes), id(list), id(int)
STR, BYTES, LIST, INT = range(4)
REPLACE = np.frombuffer(bytearray(b"replace\0"), np.uint8)


@intrinsic
def _call(_: Any, name: Any, arguments: Any) -> Any:
    """Call the C function of that name. Its arguments and its result are all words."""
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in values]
        kind = ir.FunctionType(WORD, [WORD] * len(words))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name.literal_value), words)

    return types.int64(name, arguments), generate


@intrinsic
def _type_of(_: Any, address: Any) -> Any:
    """Return the address of an object's type, which is its second word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(cgutils.gep(builder, builder.inttoptr(args[0], WORD.as_pointer()), 1))

    return types.int64(types.int64), generate


@intrinsic
def _call_entry(_: Any, address: Any, arguments: Any) -> Any:
    """Call a kernel as compiler.py says that a chain does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = builder.inttoptr(args[0], ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
        return builder.call(entry, [WORD(0), args[1]])

    return types.int64(types.int64, types.int64), generate


@kernel
def run_steps(steps: np.ndarray, slot: np.ndarray, given: Any) -> Any:
    """Return the result, or None. A step is an entry, its arguments, and the range of results that go on."""
    slot[0] = given
    for at in range(0, len(steps), 4):
        result = _call_entry(get(steps, at), get(steps, at + 1))
        if not get(steps, at + 2) <= result <= get(steps, at + 3):
            return 0 if result == FAILED else _call("Py_NewRef", (slot[1],))
    return slot[0]


@helper
def _give_up() -> bool:
    _call("PyErr_Clear", ())
    return False


@kernel
def read_text(slot: np.ndarray, kinds: tuple[int, ...], out: Batch) -> bool:
    """Copy a str or a bytes to a batch of one text."""
    text, room = slot[0], len(out.data) - PADDING
    if _type_of(text) == kinds[STR] and _call("PyUnicode_GetLength", (text,)) <= room:
        data = _call("PyUnicode_AsUTF8AndSize", (text, out.offsets[1:].ctypes.data))
    elif _type_of(text) == kinds[BYTES]:
        data, out.offsets[1] = _call("PyBytes_AsString", (text,)), _call("PyBytes_Size", (text,))
    else:
        return False
    if data == 0 or out.offsets[1] > room:
        return _give_up()
    _call("memcpy", (out.data.ctypes.data, data, out.offsets[1]))
    return True


@kernel
def read_ids(
    slot: np.ndarray, kinds: tuple[int, ...], is_allowed: np.ndarray, ids: np.ndarray, offsets: np.ndarray
) -> bool:
    """Copy a list of ints to `ids`, if each is allowed."""
    if _type_of(slot[0]) != kinds[LIST]:
        return False
    offsets[1] = _call("PyList_Size", (slot[0],))
    if offsets[1] > len(ids):
        return False
    for at in range(offsets[1]):
        item = _call("PyList_GetItem", (slot[0], at))
        token = _call("PyLong_AsSsize_t", (item,)) if _type_of(item) == kinds[INT] else -1
        if token < 0 or token >= len(is_allowed) or not get(is_allowed, token):
            return _give_up()
        put(ids, at, token)
    return True


@kernel
def make_list(slot: np.ndarray, numbers: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> bool:
    """Make a list of the ids. `numbers` has the address of an int for each, which all lists share."""
    collects = _call("PyGC_Disable", ()) & 1  # In Python 3.11 a new list may start a collection.
    slot[0] = _call("PyList_New", (offsets[1],))
    if collects:
        _call("PyGC_Enable", ())
    if slot[0] == 0:
        return _give_up()
    for at in range(offsets[1]):
        _call("Py_IncRef", (get(numbers, get(ids, at)),))
    for at in range(offsets[1]):  # By now the processor has fetched all the ints side by side.
        _call("PyList_SetItem", (slot[0], at, get(numbers, get(ids, at))))
    return True


@kernel
def make_text(slot: np.ndarray, text: Batch, errors: np.ndarray) -> bool:
    """Make a str with `errors` as its handler's name, or a bytes if that is empty."""
    if len(errors):
        slot[0] = _call("PyUnicode_DecodeUTF8", (text.data.ctypes.data, text.offsets[1], errors.ctypes.data))
    else:
        slot[0] = _call("PyBytes_FromStringAndSize", (text.data.ctypes.data, text.offsets[1]))
    return slot[0] != 0 or _give_up()
