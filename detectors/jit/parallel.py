"""Row-parallel execution of kernels. Kernels release the GIL, so threads are sufficient."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

MIN_ROWS_PER_THREAD = 256
MAX_CHUNK_ROWS = 16384  # Python handles Ctrl-C only between kernel calls


def run_in_chunks(
    function: Callable[..., None],
    row_arrays: Sequence[NDArray[Any]],
    shared_arguments: Sequence[Any],
    n_jobs: int | None,
) -> None:
    """Call `function(*row_arrays, *shared_arguments)` on consecutive row slices of `row_arrays`.

    `n_jobs` is the maximum thread count: None means 1, and -1 means one per core.
    """
    row_count = len(row_arrays[0])
    if row_count < 2 * MIN_ROWS_PER_THREAD:
        function(*row_arrays, *shared_arguments)
        return
    thread_count = n_jobs or 1
    if thread_count < 0:
        thread_count += 1 + (os.cpu_count() or 1)
    thread_count = max(1, min(thread_count, row_count // MIN_ROWS_PER_THREAD))
    chunk_size = min(1 + row_count // thread_count, MAX_CHUNK_ROWS)

    def run_chunk(start: int) -> None:
        function(*(array[start : start + chunk_size] for array in row_arrays), *shared_arguments)

    with ThreadPoolExecutor(thread_count) as pool:
        map_function = map if thread_count == 1 else pool.map
        list(map_function(run_chunk, range(0, row_count, chunk_size)))
