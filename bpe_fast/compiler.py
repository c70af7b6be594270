"""Numba's compiler, with less repeated work, since a new user waits for it. Only compiling imports this.

Numba optimizes each function three times and turns it into machine code. It then does all that again in each
caller. Here a callee stays as LLVM code, and only the kernel that Python calls is optimized, as a whole.
"""

import gc
from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _CalleeLibrary(_KernelLibrary):
    """This code is only ever linked into its callers, so it has no address and no environment."""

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


class Compiler(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        generator, collects = self.state.targetctx.codegen(), gc.isenabled()
        is_callee = self.state.flags.no_cpython_wrapper
        self.state.library = (_CalleeLibrary if is_callee else _KernelLibrary)(generator, function.__name__)
        self.state.library.enable_object_caching()
        # Numba's own functions, such as `min`, are callees too. Its lock keeps other threads out meanwhile.
        usual, generator._library_class = generator._library_class, _CalleeLibrary
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            generator._library_class = usual
            if collects:
                gc.enable()
