"""Keys and filters for the audit windows by which the `windows` and `blocks` tables are indexed."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, Table

from worker.monitoring.auditing.windows import MIN_READINGS_BY_WINDOW_LENGTH
from worker.readings import TimeRange


class WindowKey(NamedTuple):
    """The primary key of `windows`: an asset and the half-open range from `started` to `ended`."""

    asset: str
    started: int
    ended: int


def build_overlap_filter(table: Table, asset: str, time_range: TimeRange) -> ColumnElement[bool]:
    """Match the rows of `blocks` or `windows` whose window overlaps `time_range`, using only index range scans."""
    # SQLite would bind a NumPy integer as a BLOB, and silently match nothing.
    first_time = int(time_range.start)
    last_time = int(time_range.last)
    aligned_starts = [first_time // length * length for length in MIN_READINGS_BY_WINDOW_LENGTH]
    contains_start = table.c.started.in_(aligned_starts) & (table.c.ended > first_time)
    starts_in_range = table.c.started.between(first_time, last_time)
    return ((table.c.asset == asset) & starts_in_range) | ((table.c.asset == asset) & contains_start)
