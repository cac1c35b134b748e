"""Arrays that start on a cache line, so that no SIMD vector spans two lines."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import allocating_inline_kernel

CACHE_LINE_BYTES = 64


def copy_aligned(array: NDArray[Any]) -> NDArray[Any]:
    """Return a writable, aligned copy of `array` in C order."""
    buffer = np.empty(array.nbytes + CACHE_LINE_BYTES, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)
    copy[...] = array
    return copy


@allocating_inline_kernel
def slice_aligned(buffer: Any) -> Any:
    """Return the 1-D `buffer` from its first cache line boundary. Allocate CACHE_LINE_BYTES of padding for this."""
    return buffer[np.int64(-buffer.ctypes.data & (CACHE_LINE_BYTES - 1)) // buffer.itemsize :]
