"""This module turns a kernel into machine code, with Numba and LLVM. Only compiling imports it.

The code has one entry, `entry(classes, arguments)`, which is a function of Python's C API. It checks that the
tuple of arguments is what it was compiled for, or else returns NotImplemented. `classes` has the class of
that tuple and of everything in it. With NULL for `classes`, the caller is a chain: the entry then checks
nothing, keeps the GIL, and returns its result as a plain integer.

Numba optimizes each function three times and turns it into machine code. It then does all that again in each
caller, while a new user waits. Here every function stays as LLVM code, and the whole is optimized once.
"""

import ctypes
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, from_dtype, types
from numba.core import cgutils, codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

from bpe_fast.intrinsics import BYTE, FAILED, INT32, WORD

# These are the places of fields in the C structures of objects, arrays and dtypes, in bytes.
HEAD = object.__basicsize__
CLASS, TUPLE_SIZE, TUPLE_ITEMS = HEAD - 8, HEAD, tuple.__basicsize__
DATA, NDIM, SHAPE, STRIDES, DTYPE, FLAGS = (HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
BYTE_ORDER, TYPE_NUMBER = HEAD + 10, HEAD + 12
CONTIGUOUS_AND_WRITABLE = 0x401
SCALARS = {bool: types.boolean, int: types.int64, float: types.float64, object: types.int64}

_kept: list[Any] = []  # Numba's types hold only weak references to these.


def callee_type(function: Callable[..., Any], **options: bool) -> Any:
    options |= {"nopython": True, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    _kept.append(_Dispatcher(function, {}, {"error_model": "numpy", **options}, _Compiler))
    return types.Dispatcher(_kept[-1])


def intrinsic_type(function: Callable[..., Any]) -> Any:
    _kept.append(extending.intrinsic(function))
    registry.cpu_target.typing_context.refresh()
    return registry.cpu_target.typing_context.resolve_value_type(_kept[-1])


@global_compiler_lock
def compile_kernel(dispatcher: Any, arguments: tuple[Any, ...], name: str) -> bytes:
    """Return an object file whose entry has that name."""
    kinds = tuple(map(_kind_of, arguments))
    dispatcher.compile(kinds)
    compiled = dispatcher.overloads[kinds]
    generator = compiled.target_context.codegen()
    library = _Library(generator, name)
    library.add_ir_module(_Entry(compiled, library.create_ir_module(name), name).emit(arguments))
    library.add_linking_library(compiled.library)
    library.finalize()
    module, (passes, builder) = library._final_module, generator._module_pass_manager()
    passes.run(module, builder)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "external" if value.name == name else "internal"
        elif not value.name.startswith("llvm.") and not hasattr(ctypes.pythonapi, value.name):
            raise TypeError(f"{name} needs {value.name}, which a process without Numba lacks")
    return generator._tm.emit_object(module)


def _kind_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        layout: Any = "C" if value.flags.c_contiguous else "A"
        return types.Array(from_dtype(value.dtype), value.ndim, layout, readonly=not value.flags.writeable)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types(list(map(_kind_of, value)), type(value))
    return SCALARS[type(value.item() if isinstance(value, np.generic) else value)]


class _Entry:
    """This class emits an entry. A kernel for a plain `object` gets and returns addresses, with the GIL."""

    def __init__(self, compiled: Any, module: Any, name: str) -> None:
        self._compiled, self._context = compiled, compiled.target_context
        pointer = self._context.get_value_type(types.pyobject)
        self._function = ir.Function(module, ir.FunctionType(pointer, [pointer, pointer]), name)
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self._python = self._context.get_python_api(self._builder)

    def emit(self, arguments: tuple[Any, ...]) -> Any:
        builder, python, context = self._builder, self._python, self._context
        (classes, given), signature = self._function.args, self._compiled.signature
        is_python, takes_object = cgutils.is_not_null(builder, classes), object in map(type, arguments)
        with builder.if_then(is_python):
            self._check(given, arguments, (self._item(classes, index) for index in itertools.count()))
        values = [self._unbox(self._item(given, index), value) for index, value in enumerate(arguments)]
        thread = cgutils.alloca_once(builder, python.voidptr)
        with builder.if_then(is_python):
            self._return_unless(cgutils.is_null(builder, python.err_occurred()), python.get_null_object)
            if not takes_object:
                builder.store(python.save_thread(), thread)
        callee = context.declare_function(builder.module, self._compiled.fndesc)
        status, result = context.call_conv.call_function(
            builder, callee, signature.return_type, signature.args, values
        )
        if not takes_object:
            with builder.if_then(is_python):
                python.restore_thread(builder.load(thread))
        with cgutils.if_unlikely(builder, status.is_error):
            python.err_set_string("PyExc_IndexError", "a kernel's index or step is out of bounds")
            builder.ret(builder.inttoptr(builder.select(is_python, WORD(0), WORD(FAILED)), given.type))
        if not takes_object:
            with builder.if_then(is_python):
                builder.ret(python.from_native_value(signature.return_type, result))
        is_number = isinstance(signature.return_type, types.Integer | types.Boolean)
        word = context.cast(builder, result, signature.return_type, types.int64) if is_number else WORD(0)
        builder.ret(builder.inttoptr(word, given.type))
        return builder.module

    def _check(self, given: Any, value: Any, classes: Iterator[Any]) -> None:
        def require(found: Any, expected: Any, relation: str = "==") -> None:
            self._return_unless(self._builder.icmp_unsigned(relation, found, expected), self._not_implemented)

        expected = next(classes)
        if type(value) is not object:
            require(self._field(given, CLASS), expected)
        if isinstance(value, np.ndarray):
            dtype, mask = self._field(given, DTYPE), CONTIGUOUS_AND_WRITABLE
            require(self._field(given, NDIM, INT32), INT32(value.ndim))
            flags = self._builder.and_(self._field(given, FLAGS, INT32), INT32(mask))
            require(flags, INT32(value.flags.num & mask))
            require(self._field(dtype, TYPE_NUMBER, INT32), INT32(value.dtype.num))
            require(self._field(dtype, BYTE_ORDER, BYTE), BYTE(ord(">")), "!=")
        elif isinstance(value, tuple):
            require(self._field(given, TUPLE_SIZE, WORD), WORD(len(value)))
            for index, item in enumerate(value):
                self._check(self._item(given, index), item, classes)

    def _unbox(self, given: Any, value: Any) -> Any:
        builder, python, context, kind = self._builder, self._python, self._context, _kind_of(value)
        if isinstance(value, np.ndarray):
            array = context.make_array(kind)(context, builder)
            shape, strides = (
                [self._field(self._field(given, place), 8 * axis, WORD) for axis in range(value.ndim)]
                for place in (SHAPE, STRIDES)
            )
            data = self._field(given, DATA, array.data.type)
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=value.itemsize, meminfo=None
            )
            return array._getvalue()
        if isinstance(value, tuple):
            items = [self._unbox(self._item(given, index), item) for index, item in enumerate(value)]
            return context.make_tuple(builder, kind, items)
        if type(value) is object:
            return builder.ptrtoint(given, WORD)
        if kind == types.boolean:
            return cgutils.is_not_null(builder, python.object_istrue(given))
        return python.long_as_longlong(given) if kind == types.int64 else python.float_as_double(given)

    def _field(self, address: Any, place: int, kind: Any = None) -> Any:
        kind = address.type if kind is None else kind
        start = self._builder.bitcast(address, BYTE.as_pointer())
        field = self._builder.gep(start, [WORD(place)])
        return self._builder.load(self._builder.bitcast(field, kind.as_pointer()))

    def _item(self, items: Any, index: int) -> Any:
        return self._field(items, TUPLE_ITEMS + 8 * index)

    def _return_unless(self, condition: Any, result: Callable[[], Any]) -> None:
        with self._builder.if_then(self._builder.not_(condition)):
            self._builder.ret(result())

    def _not_implemented(self) -> Any:
        self._python.incref(value := self._python.get_c_object("_Py_NotImplementedStruct"))
        return value


# ---- Numba's compiler, without its machine code ----


class _Dispatcher(registry.CPUDispatcher):
    def _compilation_chain_init_hook(self) -> None:
        """Numba's hook would import every extension that is installed."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile a callee once for all callers. Numba would compile it again for each literal argument."""
        plain = {name: types.unliteral(kind) for name, kind in kws.items()}
        return super().get_call_template(tuple(map(types.unliteral, args)), plain)


class _Library(codegen.JITCodeLibrary):
    """This code is only ever linked into its callers, so it has no address and no environment."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        builder = binding.create_pass_builder(self._codegen._tm, binding.PipelineTuningOptions(0))
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        return _WithoutEnvironments(self._codegen)


class _WithoutEnvironments:
    def __init__(self, real: Any) -> None:
        self._real = real

    def set_env(self, name: str, environment: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Compiler(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        generator, collects = self.state.targetctx.codegen(), gc.isenabled()
        self.state.library = _Library(generator, function.__name__)
        # Numba's own functions, such as `min`, are callees too. Its lock keeps other threads out meanwhile.
        usual, generator._library_class = generator._library_class, _Library
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            generator._library_class = usual
            if collects:
                gc.enable()
