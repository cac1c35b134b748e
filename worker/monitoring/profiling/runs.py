"""Run-length encoding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.readings import BoolArray, IndexArray


def find_value_runs(values: NDArray[Any]) -> tuple[IndexArray, IndexArray]:
    """Return the first index and the length of each run of equal `values` (n,)."""
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])
    return starts, np.diff(starts, append=len(values))


def find_true_runs(mask: BoolArray) -> list[slice]:
    """Return the runs of True in `mask` (n,)."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False])).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
