"""Row blocking, which keeps intermediate arrays in the CPU cache."""

from typing import Any

from numpy.typing import NDArray

BLOCK_ROW_COUNT = 8192


def split_into_blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Return consecutive views of `array` with at most BLOCK_ROW_COUNT rows each."""
    return [array[start : start + BLOCK_ROW_COUNT] for start in range(0, len(array), BLOCK_ROW_COUNT)]
