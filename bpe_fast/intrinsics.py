"""Kernels call these machine operations, which Numba lacks. They are portable LLVM, for x86-64 and Arm.

To read a kernel, the docstrings here are enough. Each function returns its signature and a function that
emits its instructions, and callers leave out its first argument. A "word" here is 64 bits.

An index counts the array's own elements and is never negative. NUMBA_BOUNDSCHECK=1 checks these indices too.
"""

from typing import Any

from llvmlite import ir

from bpe_fast.jit import Deferred, intrinsic

types: Any = Deferred("numba.core.types")
cgutils: Any = Deferred("numba.core.cgutils")
config: Any = Deferred("numba.core.config")

FAILED = -(2**63)  # A chain gets this result from a kernel that raised an exception.
BYTE, INT32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BLOCK = ir.VectorType(BYTE, 64)


def address_of(context: Any, builder: Any, array_type: Any, array: Any, index: Any, size: int) -> Any:
    """Return the address of `array[index]`, from where `size` bytes will be touched."""
    view = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK and size:
        last = builder.add(index, WORD((size - 1) // (array_type.dtype.bitwidth // 8)))
        for end in (index, last):
            cgutils.do_boundscheck(context, builder, end, view.nitems)
    return builder.gep(view.data, [index])


def load_from(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, kind: Any, size: int
) -> Any:
    """Emit an unaligned load of `size` bytes from `array[index]` on, as the LLVM type `kind`."""
    address = address_of(context, builder, array_type, array, index, size)
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


@intrinsic
def get(_: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` of an integer array as an int64, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(address_of(context, builder, array, args[0], args[1], 1))
        return context.cast(builder, value, array.dtype, types.int64)

    return types.int64(array, types.int64), generate


@intrinsic
def put(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set `array[index] = value`, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address_of(context, builder, array, args[0], args[1], 1))

    return types.void(array, types.int64, array.dtype), generate


@intrinsic
def load_word(_: Any, array: Any, index: Any) -> Any:
    """Return the eight bytes from `array[index]` on, as a little-endian int64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return load_from(context, builder, array, args[0], args[1], WORD, 8)

    return types.int64(array, types.int64), generate


@intrinsic
def store_word(_: Any, array: Any, index: Any, word: Any) -> Any:
    """Write the eight bytes of `word` from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = address_of(context, builder, array, args[0], args[1], 8)
        builder.store(args[2], builder.bitcast(address, WORD.as_pointer()), align=1)

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def copy_bytes(_: Any, target: Any, at: Any, source: Any, start: Any, size: Any) -> Any:
    """Copy `size` bytes, a constant, from `source[start]` to `target[at]` with one load and one store."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(BYTE, size.literal_value)
        value = load_from(context, builder, source, args[2], args[3], kind, size.literal_value)
        address = address_of(context, builder, target, args[0], args[1], size.literal_value)
        builder.store(value, builder.bitcast(address, kind.as_pointer()), align=1)

    return types.void(target, types.int64, source, types.int64, size), generate


@intrinsic
def bytes_between(_: Any, array: Any, index: Any, low: Any, high: Any) -> Any:
    """Return a mask of the 64 bytes from `array[index]` on: bit i is set if low <= byte i <= high."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def repeated(byte: Any) -> Any:
            first = builder.insert_element(BLOCK(ir.Undefined), byte, INT32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(INT32, 64)(None))

        block = load_from(context, builder, array, args[0], args[1], BLOCK, 64)
        above_low, width = builder.sub(block, repeated(args[2])), repeated(builder.sub(args[3], args[2]))
        return builder.bitcast(builder.icmp_unsigned("<=", above_low, width), WORD)

    return types.int64(array, types.int64, types.uint8, types.uint8), generate


@intrinsic
def same_16_bytes(_: Any, first: Any, first_at: Any, second: Any, second_at: Any) -> Any:
    """Compare the 16 bytes from `first[first_at]` on with those from `second[second_at]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, mask = ir.VectorType(BYTE, 16), ir.IntType(16)
        left = load_from(context, builder, first, args[0], args[1], kind, 16)
        right = load_from(context, builder, second, args[2], args[3], kind, 16)
        differences = builder.bitcast(builder.icmp_unsigned("!=", left, right), mask)
        return builder.icmp_unsigned("==", differences, mask(0))

    return types.boolean(first, types.int64, second, types.int64), generate


@intrinsic
def smallest_of_32(_: Any, array: Any, index: Any) -> Any:
    """Return the minimum of the 32 int32 from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(INT32, 32)
        reduce = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(INT32, [kind]), "llvm.vector.reduce.smin.v32i32"
        )
        values = load_from(context, builder, array, args[0], args[1], kind, 128)
        return builder.sext(builder.call(reduce, [values]), WORD)

    return types.int64(array, types.int64), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring `array[index]` into the cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(address_of(context, builder, array, args[0], args[1], 0), BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_nearest_cache, as_data = INT32(0), INT32(3), INT32(1)
        builder.call(function, [address, for_reading, into_nearest_cache, as_data])

    return types.void(array, types.int64), generate


@intrinsic
def shift_right(_: Any, word: Any, bits: Any) -> Any:
    """Shift right as if `word` were unsigned. Kernels avoid uint64: Numba adds it to an int64 as a float."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.lshr(*args)


@intrinsic
def wrapping_add(_: Any, first: Any, second: Any) -> Any:
    """Return a sum that may overflow. Numba lets LLVM assume that `+` never does."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.add(*args)


@intrinsic
def wrapping_multiply(_: Any, first: Any, second: Any) -> Any:
    """Return the low 64 bits of a product."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.mul(*args)


@intrinsic
def folded_multiply(_: Any, first: Any, second: Any) -> Any:
    """Return the two halves of the unsigned 128-bit product, XORed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide) for factor in args))
        return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), WORD)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def highest_bit(_: Any, word: Any) -> Any:
    """Return the position of the highest set bit, or -1 if there is none."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(WORD(63), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.int64), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """Return the number of set bits."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def without_lowest_bit(_: Any, word: Any) -> Any:
    """Return `word` with its lowest set bit cleared."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.and_(args[0], builder.sub(args[0], WORD(1)))

    return types.int64(types.int64), generate


@intrinsic
def item_size(_: Any, array: Any) -> Any:
    """Return `array.itemsize` as a constant that the compiler knows."""
    return types.int64(array), lambda *_: WORD(array.dtype.bitwidth // 8)
