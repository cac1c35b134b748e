"""Interpretation of categorical cells: asset names, tags, quality flags and labels."""

import unicodedata
from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray


def encode_cells(cells: pl.Series, get_code: Callable[[str], int]) -> NDArray[np.int64]:
    """Return each cell's integer code. Calls `get_code` once per distinct cell, in order of first appearance."""
    distinct_cells = cells.unique(maintain_order=True)
    codes = np.array(list(map(get_code, distinct_cells)), np.int64)
    if len(distinct_cells) < 2:
        return codes.repeat(len(cells))
    return cells.replace_strict(distinct_cells, pl.Series(codes)).to_numpy()


def normalize_flag(cell: str) -> str:
    """Convert a quality flag or label to the form that `worker.inputs.values` parses."""
    return unicodedata.normalize("NFKC", cell).replace(",", ".")
