"""The Numba decorators for all compiled functions."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from filelock import FileLock
from numba import njit
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import is_jitted, register_jitable

from detectors.jit.cache import compute_source_digest, delete_stale_cache_files
from detectors.jit.pipeline import KernelCompiler

LOCK_TIMEOUT_SECONDS = 30  # the other process may be stopped
COMMON_OPTIONS = frozendict(error_model="numpy", no_cfunc_wrapper=True, pipeline_class=KernelCompiler)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call. It releases the GIL, divides by zero as NumPy does, and is cached on disk.

    The cache is in the first writable directory of NUMBA_CACHE_DIR, the source's `__pycache__` and the user's cache
    directory. If none is writable, each process compiles the kernel.
    """
    # Numba invalidates its cache only when the kernel's own file changes, which misses an edit to a callee in another
    # file. It names cache files by __qualname__, so a digest in that name covers the imported modules too.
    source_digest = compute_source_digest(function.__module__)
    function.__qualname__ += f".{source_digest}"
    # A kernel that is first called by an inline kernel would inherit `forceinline` and `_nrt`, and get no machine code.
    options = {"nogil": True, "forceinline": False, "_nrt": True, **COMMON_OPTIONS}
    try:
        dispatcher = njit(function, cache=True, **options)
    except RuntimeError:  # no cache directory is writable
        return cast(F, njit(function, **options))
    if is_jitted(dispatcher):  # false under NUMBA_DISABLE_JIT
        module_name = function.__module__.rpartition(".")[2]
        cache_directory = Path(dispatcher.stats.cache_path)
        kernel_name = f"{module_name}.{function.__name__}"
        delete_stale_cache_files(cache_directory, kernel_name, source_digest)
        dispatcher.compile = partial(_compile_exclusively, dispatcher.compile, cache_directory / f"{kernel_name}.lock")
    return cast(F, dispatcher)


def _compile_exclusively(compile_or_load: Callable[[Any], Any], lock_path: Path, signature: Any) -> Any:
    """Wait for any other process that is compiling the kernel, so that its result is loaded from the cache."""
    # Numba's lock is taken first, because a thread that holds it may need this kernel for its own.
    with global_compiler_lock, ExitStack() as stack:
        with suppress(OSError):  # including a timeout; without the lock, the work is merely repeated
            stack.enter_context(FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS))
        return compile_or_load(signature)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` into the kernels that call it, without reference counting, so it cannot allocate arrays."""
    return _register_inline(function, can_allocate=False)


def allocating_inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` into the kernels that call it. It may allocate arrays."""
    return _register_inline(function, can_allocate=True)


def _register_inline[F: Callable[..., Any]](function: F, can_allocate: bool) -> F:
    # Unlike njit, register_jitable does not compile a separate version for each literal argument.
    # `_nrt` is its documented option for disabling allocation.
    return cast(F, register_jitable(_nrt=can_allocate, forceinline=True, **COMMON_OPTIONS)(function))
