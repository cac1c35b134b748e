"""Numba's nopython pipeline, with LLVM's runtime loop unrolling disabled and a log record for each compiled kernel.

The kernels' loops are short or explicitly vectorized. Unrolling them spills registers and slows compilation.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

from detectors.jit.library import InlineKernelLibrary, KernelLibrary

logger = logging.getLogger("detectors.jit")


class KernelLower(Lower):  # type: ignore[misc]
    def post_lower(self) -> None:
        super().post_lower()
        hint = self.module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        loop_id = self.module.add_metadata([hint])
        loop_id.operands = (loop_id, hint)  # a loop ID must refer to itself
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch | ir.ConditionalBranch):  # LLVM reads it from back edges only
                block.terminator.set_metadata("llvm.loop", loop_id)


@register_pass(mutates_CFG=True, analysis_only=False)
class KernelLowering(NativeLowering):  # type: ignore[misc]
    _name = "detectors_kernel_lowering"
    lowering_class = KernelLower

    def run_pass(self, state: Any) -> Any:
        library_class = InlineKernelLibrary if state.flags.forceinline else KernelLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().run_pass(state)


class KernelCompiler(CompilerBase):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        """Numba calls this only if the disk cache has no entry for the function."""
        if not self.state.flags.forceinline:
            logger.info("compiling %s", function.__name__.lstrip("_"))
        with _suspend_garbage_collection():
            return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (KernelLowering if compiler_pass is NativeLowering else compiler_pass, description)
            for compiler_pass, description in manager.passes
        ]
        manager.finalize()
        return [manager]


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Compilation creates millions of live objects, and scanning them repeatedly would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
