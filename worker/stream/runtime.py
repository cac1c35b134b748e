"""Tunes the interpreter for batches that allocate tens of thousands of objects and then free them all."""

import ctypes
import gc
import platform
import sys

# mallopt parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


def tune_interpreter() -> None:
    """Set process-wide garbage collector, thread switch and allocator options. Call it once, after the imports."""
    gc.freeze()
    gc.set_threshold(200_000)  # A collection during a batch would double the batch's cost.
    sys.setswitchinterval(0.0005)  # The scorer releases the GIL in each kernel, and must regain it from the recorder.
    if platform.libc_ver()[0] == "glibc":
        # Retain freed memory, which the next batch would otherwise have to page-fault in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_TOP_PAD, 64 << 20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
