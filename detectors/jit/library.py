"""Numba code libraries that run LLVM's expensive stages once for each kernel, instead of once for each function."""

from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary


class KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Unlike the base class, skip declarations: building a pipeline for one costs as much as running it."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)


class InlineKernelLibrary(KernelLibrary):
    """Provides IR for linking into kernels, and no machine code."""

    def _optimize_final_module(self) -> None:
        for function in self.get_defined_functions():
            if function.linkage == llvm.Linkage.external:
                function.linkage = llvm.Linkage.linkonce_odr
        self._shared_module = self._final_module.clone()
        # This leaves only the global variable in which Numba stores the function's environment.
        manager = llvm.create_new_module_pass_manager()
        manager.add_global_dead_code_eliminate_pass()
        manager.run(self._final_module, self._codegen._pass_builder())
