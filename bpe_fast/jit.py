"""The decorators `@kernel` and `@helper` say how every Numba function here is compiled and cached."""

import contextlib
import functools
import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy.ma  # noqa: F401 (Numba would import it in the first call, while other threads wait)
from llvmlite import binding
from numba.core.caching import CompileResultCacheImpl, FunctionCache

from bpe_fast.intrinsics import CHECKS_BOUNDS

Function = TypeVar("Function", bound=Callable[..., Any])

njit: Any = numba.njit  # its declared type lacks the options used here
logger = logging.getLogger(__name__)


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk.

    Kernels release the GIL, so plain Python threads run them in parallel. They cannot allocate: without
    Numba's runtime, arrays are passed without reference counting, which would dominate the hot loops.
    """
    compiled = njit(nogil=True, _nrt=False, error_model="numpy", no_cfunc_wrapper=True)(function)
    compiled._compilation_chain_init_hook = lambda: None  # the hook would import every Numba extension
    with contextlib.suppress(RuntimeError):  # Numba raises this if there is nowhere to write a cache
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a small function that only kernels call. LLVM copies it into each caller."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, njit(_nrt=False, error_model="numpy", **options)(function))


class _LazyBitcodeSerializer(CompileResultCacheImpl):
    """This class stores a kernel so that it loads in a third of the time, which counts on a small corpus.

    Numba parses a kernel's bitcode to learn the names in it, and imports each module that it drew on. Only
    linking it into a new caller needs the bitcode, and a kernel that makes no Python object needs no module.
    """

    def reduce(self, result: Any) -> Any:
        (name, kind, (code, bitcode)), *rest, _modules = super().reduce(result)
        module = result.library._get_module_for_linking()
        defined = (
            value for value in (*module.functions, *module.global_variables) if not value.is_declaration
        )
        names = binding.parse_assembly("".join(f'@"{value.name}" = global i8 0\n' for value in defined))
        return bitcode, ((name, kind, (code, names.as_bitcode())), *rest, ())

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        bitcode, reduced = payload
        result = super().rebuild(target_context, reduced)
        result.library._get_module_for_linking = functools.cache(lambda: binding.parse_bitcode(bitcode))
        return result


class _KernelCache(FunctionCache):
    """Unlike Numba's own cache, this one notices edits to a callee's file, and survives a damaged file."""

    _impl_class = _LazyBitcodeSerializer

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._folder = Path(inspect.getfile(function)).parent

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        sources = _digest_sources(Path(__file__).parent), _digest_sources(self._folder)
        return sig, codegen.magic_tuple(), sources, CHECKS_BOUNDS

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own method first imports its whole compiler, which cached code does not need.
        try:
            loaded = self._load_overload(sig, target_context)
        except Exception:  # a damaged file fails in any way that unpickling can
            loaded = None
            with contextlib.suppress(OSError):
                self.flush()
        if loaded is None:
            _announce_compilation()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # if the disk is full, the next run compiles again
            super().save_overload(sig, data)


@functools.cache
def _digest_sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


@functools.cache
def _announce_compilation() -> None:
    logger.info("compiling for this machine; later runs skip this")
