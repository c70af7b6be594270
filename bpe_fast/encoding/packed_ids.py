"""A cache entry packs a few ids into 16 bytes: seven of 16 bits or five of 24, and their number last."""

from typing import Any

import numpy as np
from llvmlite import ir

from bpe_fast.intrinsics import (
    BYTE,
    INT32,
    address_of,
    get,
    item_size,
    load_from,
    put,
    shift_right,
    types,
)
from bpe_fast.jit import helper, intrinsic

ZERO = 32  # a shuffle takes this index from its second vector, which is all zeros


def _shuffled_copy(target: Any, source: Any, source_bytes: int, order: list[int]) -> Any:
    """Return an intrinsic's signature and code: load bytes, and store them in that order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(BYTE, source_bytes)
        loaded = load_from(context, builder, source, args[2], args[3], kind, source_bytes)
        indices = ir.VectorType(INT32, len(order))([min(index, source_bytes) for index in order])
        shuffled = builder.shuffle_vector(loaded, kind(None), indices)
        address = address_of(context, builder, target, args[0], args[1], len(order))
        builder.store(shuffled, builder.bitcast(address, shuffled.type.as_pointer()), align=1)

    return types.void(target, types.int64, source, types.int64), generate


@intrinsic
def _pack_without_count(_: Any, packed: Any, index: Any, ids: Any, at: Any) -> Any:
    """Copy ids to `packed[index : index + 2]`. A 32-bit id loses its top byte, which is zero."""
    if ids.dtype.bitwidth == 16:
        return _shuffled_copy(packed, ids, 16, list(range(16)))
    return _shuffled_copy(packed, ids, 32, [4 * (byte // 3) + byte % 3 for byte in range(16)])


@intrinsic
def unpack_ids(_: Any, ids: Any, at: Any, packed: Any, index: Any) -> Any:
    """Write the ids in `packed[index : index + 2]` to `ids[at:]`. Eight are written, needed or not."""
    if ids.dtype.bitwidth == 16:
        return _shuffled_copy(ids, packed, 16, list(range(16)))
    order = [ZERO if byte % 4 == 3 else byte - byte // 4 for byte in range(32)]
    return _shuffled_copy(ids, packed, 16, order)


@helper
def pack_ids(packed: np.ndarray, index: int, ids: np.ndarray, at: int, count: int) -> None:
    """Put `count` ids in `packed[index : index + 2]`. If they do not fit, their number is stored as 0."""
    _pack_without_count(packed, index, ids, at)
    stored = count if count <= (7 if item_size(ids) == 2 else 5) else 0
    put(packed, index + 1, (get(packed, index + 1) & ((1 << 56) - 1)) | (stored << 56))


@helper
def count_ids(packed: np.ndarray, index: int) -> int:
    return shift_right(get(packed, index + 1), 56)
