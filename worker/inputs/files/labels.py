"""Fault labels, and their extraction from a column that labels each row."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

from worker.inputs.files.cell_codes import encode_cells, normalize_flag
from worker.inputs.files.column_names import to_name_key
from worker.inputs.files.external_sort import ExternalSorter, KeyArray
from worker.inputs.values import parse_number
from worker.readings import TimestampArray

_HEALTHY_WORDS = ("", "normal", "ok", "good", "healthy", "none", "null", "nan", "na", "nofault", "nofailure", "inlier")
# A spreadsheet's error values, and a historian's states for a value that it lacks.
_ERROR_CELL = re.compile(
    r"#(ref|value|div/0|n/a|name|num|null|spill|calc|bezug|wert|nv|zahl|#*)[!?]?|err:\d+"
    r"|bad input|calc failed|i/o timeout|no data|comm fail|pt created|scan off|not connect|intf shut",
    re.IGNORECASE,
)


class FaultLabel(NamedTuple):
    """A known fault. Both timestamps are inclusive."""

    first_time: int
    last_time: int
    description: str = ""


class RowLabelCollector:
    """Collects per-row labels in any order, and merges consecutive faulty rows into intervals."""

    def __init__(self) -> None:
        self._sorter = ExternalSorter()
        self.missing_count = 0

    def add_rows(self, asset_keys: KeyArray, times: TimestampArray, cells: pl.Series) -> None:
        """A row with an error cell is skipped, so it neither starts nor ends a fault."""
        fault_flags = encode_cells(cells.cast(pl.String).fill_null(""), _encode_label)
        is_labelled = fault_flags >= 0
        self.missing_count += int((~is_labelled).sum())
        self._sorter.add_rows(asset_keys[is_labelled], times[is_labelled], fault_flags[is_labelled, None].astype(float))

    def build_labels(self, asset_key: int) -> list[FaultLabel] | None:
        """Return the asset's faults in time order, or None if no rows were added for it."""
        labels: list[FaultLabel] = []
        is_fault_open = None
        for times, fault_flags in self._sorter.iter_chunks(asset_key):
            edges = np.flatnonzero(np.diff(fault_flags[:, 0], prepend=0, append=0))
            for start_row, end_row in edges.reshape(-1, 2).tolist():
                first_time = labels.pop().first_time if is_fault_open and start_row == 0 else int(times[start_row])
                labels.append(FaultLabel(first_time, int(times[end_row - 1])))
            is_fault_open = bool(fault_flags[-1, 0])
        return None if is_fault_open is None else labels


def _encode_label(cell: str) -> int:
    return -1 if _ERROR_CELL.fullmatch(cell.strip()) else is_faulty(cell)


def is_faulty(cell: str) -> bool:
    """Whether `cell` is a positive number, or a word other than the healthy ones."""
    value = parse_number(normalize_flag(cell))
    return to_name_key(cell) not in _HEALTHY_WORDS if np.isnan(value) else value > 0
