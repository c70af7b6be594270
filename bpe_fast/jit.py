"""The decorators `@kernel` and `@helper` say how every Numba function here is compiled and cached.

Importing Numba takes longer than many jobs do. So compiler.py turns each kernel into machine code that Python
can call by itself, and a process that finds this code on disk never imports Numba.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numpy as np
from llvmlite import binding

Function = TypeVar("Function", bound=Callable[..., Any])

METH_VARARGS = 1
DIGEST_BYTES = 32  # A cached file begins with its hash, since damaged machine code would crash.

logger = logging.getLogger(__name__)
before_compiling: list[Callable[[], None]] = []  # Each is called once, when a kernel is not in the cache.

# A fork waits until no other thread compiles or loads a kernel, since the child would never get these locks.
_loading = threading.RLock()
for _lock in binding.ffi.lib._lock._lock, _loading:  # the last is taken first
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk.

    A kernel takes arrays, numbers and tuples of those. It releases the GIL, so plain Python threads run
    kernels in parallel. It cannot allocate: without Numba's runtime, arrays are passed without reference
    counting, which would dominate the hot loops.
    """
    return cast(Function, Kernel(function))


def helper(function: Function) -> Function:
    """Compile a small function that only kernels call. LLVM copies it into each caller."""
    return cast(Function, _Callee(function, "callee_type", forceinline=True))


def intrinsic(function: Callable[..., Any]) -> Any:
    """Declare an operation that emits its own instructions. See intrinsics.py."""
    return _Callee(function, "intrinsic_type")


class Deferred:
    """This stands for a module, which it imports when one of its names is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module), name)


compiler: Any = Deferred("bpe_fast.compiler")


class _Callee:
    """This is a function as kernels call it. Numba learns of it only when one of those is compiled."""

    def __init__(self, function: Callable[..., Any], declare: str, **options: bool) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._declare = functools.cache(lambda: getattr(compiler, declare)(function, **options))

    def __call__(self, *arguments: Any) -> Any:
        """From Python, it runs as plain Python, which works if it uses no intrinsic."""
        return self.function(*arguments)

    @property
    def _numba_type_(self) -> Any:
        return self._declare()


class Kernel(_Callee):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, "callee_type")
        self._variants: list[Callable[..., Any]] = []

    def __call__(self, *arguments: Any) -> Any:
        for variant in self._variants:
            if (result := variant(*arguments)) is not NotImplemented:
                return result
        self._variants.append(variant := self.variant_for(*arguments))
        return variant(*arguments)

    def variant_for(self, *arguments: Any) -> Callable[..., Any]:
        """Return a built-in function for arguments like these. For others it returns NotImplemented."""
        classes = tuple(map(type, _walk(arguments)))
        return _new_builtin(_method_at(self.address_for(*arguments)), classes, None)

    def address_for(self, *arguments: Any) -> int:
        """Return the address of the entry that compiler.py describes."""
        with _loading:
            settings = sorted(pair for pair in os.environ.items() if _changes_code(pair[0]))
            variant = _digest(list(map(_describe, _walk(arguments))), settings, _machine())
            module = self.function.__module__
            stem = f"{module}.{self.function.__qualname__}.{sys.implementation.cache_tag}"
            name = f"{stem}-{_digest_sources(module)}-{variant}.nbc"
            if name not in _addresses:
                folders = _cache_folders(Path(self.function.__code__.co_filename).parent)
                code = _read_code(folders, name) or _compile(self, arguments, folders, name)
                _engine().add_object_file(binding.ObjectFileRef.from_data(code))
                _engine().finalize_object()
                _addresses[name] = _engine().get_function_address(name)
            return _addresses[name]


def _walk(value: Any) -> Iterator[Any]:
    yield value
    for item in value if isinstance(value, tuple) else ():
        yield from _walk(item)


def _describe(value: Any) -> object:
    """Return all that the machine code assumes about an argument."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.dtype.num, value.ndim, value.flags.c_contiguous, value.flags.writeable
    if isinstance(value, tuple):
        return type(value).__name__, getattr(value, "_fields", len(value))
    return type(value.item() if isinstance(value, np.generic) else value).__name__


# ---- Loading ----

_addresses: dict[str, int] = {}
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _method_at(address: int) -> Any:
    """Return a PyMethodDef."""
    name = ctypes.cast(_forever(b"kernel"), ctypes.c_void_p)
    return _forever((ctypes.c_void_p * 4)(name, address, METH_VARARGS, None))


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return _forever(binding.create_mcjit_compiler(binding.parse_assembly(""), machine))


def _forever(value: Any) -> Any:
    """Keep an object even while Python exits, since built-in functions point into it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


# ---- The cache keeps each variant in one file, named by a hash of all that its code depends on. ----


def _cache_folders(source: Path) -> list[Path]:
    """Return where Numba would cache this folder's code. The first that can be written to is used."""
    own = f"{source.name}_{_digest(str(source))}"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, own)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path may raise.)
    return [source / "__pycache__", Path(home, "numba", own)]


def _read_code(folders: list[Path], name: str) -> bytes | None:
    for folder in folders:
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            if content[:DIGEST_BYTES] == hashlib.sha256(content[DIGEST_BYTES:]).digest():
                return content[DIGEST_BYTES:]
    return None


def _compile(function: Kernel, arguments: tuple[Any, ...], folders: list[Path], name: str) -> bytes:
    """Compile and store a variant. If another process is doing so, wait and take its code."""
    _announce_compilation()
    while before_compiling:
        before_compiling.pop()()
    stem, sources, _ = name.rsplit("-", 2)
    with contextlib.ExitStack() as stack:
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((folder / f"{stem}.lock").open("a"))
                with contextlib.suppress(OSError):  # Without a lock, both compile it.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                break
        if code := _read_code(folders, name):
            return code
        code = compiler.compile_kernel(function._numba_type_.dispatcher, arguments, name)
        with contextlib.suppress(OSError):  # If nothing can be written, the next run compiles again.
            for other in folder.glob(f"{stem}-*.nbc"):
                if sources not in other.name:
                    other.unlink()
            (folder / name).write_bytes(hashlib.sha256(code).digest() + code)
        return code


def _changes_code(variable: str) -> bool:
    return variable.startswith("NUMBA_") and variable not in ("NUMBA_CACHE_DIR", "NUMBA_NUM_THREADS")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def _machine() -> str:
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return _digest(binding.get_process_triple(), processor, sys.abiflags, llvmlite.__version__)


@functools.cache
def _digest_sources(name: str) -> str:
    """Hash a module and those of ours that it draws on, with the numbers that Numba freezes into the code.

    Numba's own cache would miss an edit to a callee's file.
    """
    packages, modules, parts = {"bpe_fast", name.partition(".")[0]}, [name], []
    for module in modules:  # the list grows
        digest, origins = _read_module(module)
        parts.append(digest)
        modules += [new for new in origins if new.partition(".")[0] in packages and new not in modules]
    return _digest(_digest_file(Path(__file__).with_name("compiler.py")), parts)


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """Return a module's hash, and the modules that its functions and classes come from."""
    values = vars(sys.modules[name])
    numbers = [(key, value) for key, value in values.items() if type(value) is int]
    origins = {getattr(value, "__module__", None) or name for value in values.values() if callable(value)}
    return _digest(_digest_file(Path(values["__file__"])), numbers), sorted(origins)


@functools.cache
def _digest_file(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


@functools.cache
def _announce_compilation() -> None:
    logger.info("compiling for this machine; later runs skip this")
