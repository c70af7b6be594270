"""The decorators `@kernel` and `@helper` say how every Numba function here is compiled and cached."""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy.ma  # noqa: F401 (Numba would import it in the first call, while other threads wait)
from llvmlite import binding
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from bpe_fast.intrinsics import CHECKS_BOUNDS

Function = TypeVar("Function", bound=Callable[..., Any])

logger = logging.getLogger(__name__)
before_compiling: list[Callable[[], None]] = []  # Each is called once, when a kernel is not in the cache.

# A fork waits until no other thread compiles or loads a kernel, since the child would never get these locks.
for _lock in binding.ffi.lib._lock._lock, global_compiler_lock._lock:  # the last is taken first
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(function: Function, releases_gil: bool = True) -> Function:
    """Compile on first use, and keep the machine code on disk.

    Kernels release the GIL, so plain Python threads run them in parallel. They cannot allocate: without
    Numba's runtime, arrays are passed without reference counting, which would dominate the hot loops.
    """
    compiled = _dispatcher(function, nogil=releases_gil)
    compiled.as_callee = _Callee(function)
    compiled._compilation_chain_init_hook = lambda: None  # the hook would import every Numba extension
    with contextlib.suppress(RuntimeError):  # Numba raises this if there is nowhere to write a cache
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a small function that only kernels call. LLVM copies it into each caller."""
    return cast(Function, _Callee(function, forceinline=True))


class _Callee:
    """This is a function as kernels call it. Numba learns of it only when one of those is compiled."""

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._dispatcher = functools.cache(lambda: _dispatcher(function, no_cpython_wrapper=True, **options))

    def __call__(self, *arguments: Any) -> Any:
        """From Python, it runs as plain Python, which works if it uses no intrinsic."""
        return self._function(*arguments)

    @property
    def _numba_type_(self) -> Any:
        return numba.types.Dispatcher(self._dispatcher())


class _Dispatcher(CPUDispatcher):
    as_callee: Any = None  # other kernels call this form of a kernel
    _cache: Any

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile a callee once for all callers. Numba would compile it again for each literal argument."""
        plain = {name: numba.types.unliteral(kind) for name, kind in kws.items()}
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), plain)

    def compile(self, sig: Any) -> Any:
        if not isinstance(self._cache, _KernelCache):
            return super().compile(sig)
        with global_compiler_lock, self._cache.turn_to_compile(tuple(sig), self.targetctx):
            return super().compile(sig)

    @property
    def _numba_type_(self) -> Any:
        return self.as_callee._numba_type_ if self.as_callee else super()._numba_type_


def _dispatcher(function: Callable[..., Any], **options: bool) -> Any:
    shared = {"nopython": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
    return _Dispatcher(function, targetoptions=shared | options, pipeline_class=cast(Any, _compiler))


def _compiler(*arguments: Any) -> Any:
    from bpe_fast.compiler import Compiler  # A process that finds every kernel on disk never needs it.

    return Compiler(*arguments)


class _MachineCodeSerializer(CompileResultCacheImpl):
    """This class stores a kernel so that it loads in a third of the time, which counts on a small corpus.

    Numba parses a kernel's bitcode to learn the names in it, and imports each module that it drew on. So we
    store bitcode with nothing but the names. A kernel that makes no Python object needs no module.
    """

    def reduce(self, result: Any) -> Any:
        (name, kind, (code, _bitcode)), *rest, _modules = super().reduce(result)
        module = result.library._get_module_for_linking()
        defined = (
            value for value in (*module.functions, *module.global_variables) if not value.is_declaration
        )
        names = binding.parse_assembly("".join(f'@"{value.name}" = global i8 0\n' for value in defined))
        return (name, kind, (code, names.as_bitcode())), *rest, ()


class _KernelCache(FunctionCache):
    """This cache keeps each compiled kernel in one file, named by a hash of all that the code depends on.

    Numba's own cache misses an edit to a callee's file. It also writes its index before the code, so after a
    failed write the index points to older code.
    """

    _impl_class = _MachineCodeSerializer

    @contextlib.contextmanager
    def turn_to_compile(self, sig: Any, target_context: Any) -> Iterator[None]:
        """Wait while another process compiles this kernel, since it is then in the cache."""
        with contextlib.ExitStack() as stack:
            if not self._file(sig, target_context.codegen()).exists():
                while before_compiling:
                    before_compiling.pop()()
                with contextlib.suppress(OSError):  # Without a lock, both compile it.
                    name = f"{self._py_func.__module__}.{self._py_func.__qualname__}.lock"
                    fcntl.flock(stack.enter_context(Path(self.cache_path, name).open("a")), fcntl.LOCK_EX)
            yield

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own method first imports its whole compiler, which cached code does not need.
        try:
            payload = pickle.loads(self._file(sig, target_context.codegen()).read_bytes())
            return self._impl.rebuild(target_context, payload)
        except Exception:  # a damaged file fails in any way that unpickling can
            _announce_compilation()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        file = self._file(sig, data.codegen)
        name, sources, _ = file.stem.rsplit("-", 2)
        unfinished = file.with_suffix(f".{os.getpid()}.tmp")
        with contextlib.suppress(OSError):  # if the disk is full, the next run compiles again
            file.parent.mkdir(parents=True, exist_ok=True)
            for other in file.parent.glob(f"{name}-*.nbc"):
                if sources not in other.name:
                    other.unlink()
            try:
                unfinished.write_bytes(serialize.dumps(self._impl.reduce(data)))
                unfinished.replace(file)
            finally:
                unfinished.unlink(missing_ok=True)

    def _file(self, sig: Any, codegen: Any) -> Path:
        sources = _digest_sources(self._py_func.__module__)
        variant = _digest(str(sig), codegen.magic_tuple(), CHECKS_BOUNDS)
        name = f"{self._py_func.__module__}.{self._py_func.__qualname__}.{sys.implementation.cache_tag}"
        return Path(self.cache_path) / f"{name}-{sources}-{variant}.nbc"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def _digest_sources(name: str) -> str:
    """Hash a module and those of ours that it draws on, with the numbers that Numba freezes into the code."""
    packages, modules, parts = {"bpe_fast", name.partition(".")[0]}, [name], []
    for module in modules:  # the list grows
        digest, origins = _read_module(module)
        parts.append(digest)
        modules += [new for new in origins if new.partition(".")[0] in packages and new not in modules]
    return _digest(numba.__version__, parts)


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """Return a module's hash, and the modules that its functions and classes come from."""
    values = vars(sys.modules[name])
    numbers = [(key, value) for key, value in values.items() if type(value) is int]
    origins = {getattr(value, "__module__", None) or name for value in values.values() if callable(value)}
    return _digest(hashlib.sha256(Path(values["__file__"]).read_bytes()).digest(), numbers), sorted(origins)


@functools.cache
def _announce_compilation() -> None:
    logger.info("compiling for this machine; later runs skip this")
