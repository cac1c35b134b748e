"""Sensor data types shared by all layers. Timestamps are microseconds since the Unix epoch, in UTC."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type TimestampArray = NDArray[np.int64]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]

# Plain assignments, not `type` statements: msgspec and typing.get_args must see the Literal itself.
Role = Literal["measurement", "switch", "set point", "counter", "angle", "context", "duplicate"]  # of a sensor
Direction = Literal["both", "high", "low"]  # of a sensor's harmful deviations

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MIN_TIMESTAMP = -(2**62)  # less than any valid timestamp
MAX_TIMESTAMP = 2**62  # greater than any valid timestamp
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


class TimeRange(msgspec.Struct, frozen=True, order=True):
    """The half-open interval of timestamps `start <= timestamp < end`. Both ends are unbounded by default."""

    start: int = MIN_TIMESTAMP
    end: int = MAX_TIMESTAMP

    @classmethod
    def from_inclusive(cls, first: int, last: int) -> Self:
        """Return the range that contains both `first` and `last`."""
        return cls(int(first), int(last) + 1)

    @classmethod
    def from_optional(cls, start: int | None, end: int | None) -> Self:
        """Return the half-open range from `start` to `end`, where None is unbounded."""
        return cls(MIN_TIMESTAMP if start is None else start, MAX_TIMESTAMP if end is None else end)

    @property
    def last(self) -> int:
        """The greatest timestamp in the range."""
        return self.end - 1

    @property
    def duration(self) -> int:
        """`end - start`, in microseconds."""
        return self.end - self.start

    @property
    def is_empty(self) -> bool:
        return self.end <= self.start

    def __contains__(self, timestamp: int) -> bool:
        return self.start <= timestamp < self.end

    def compute_mask(self, times: TimestampArray) -> BoolArray:
        """Return whether each of `times` is in the range."""
        return (times >= self.start) & (times < self.end)

    def find_slice(self, sorted_times: TimestampArray) -> slice:
        """Return the slice of the ascending `sorted_times` that is in the range."""
        return slice(*np.searchsorted(sorted_times, (self.start, self.end)).tolist())

    def intersect(self, other: TimeRange) -> TimeRange:
        """Return the timestamps in both ranges. The result is empty if they are disjoint."""
        return TimeRange(max(self.start, other.start), min(self.end, other.end))

    def overlaps(self, other: TimeRange) -> bool:
        return not self.intersect(other).is_empty


class Readings(msgspec.Struct, frozen=True, eq=False):
    """Rows of one asset: `times` (rows,) and C-ordered `values` (rows, sensors), with NaN for a missing value."""

    asset: str
    sensors: tuple[str, ...]
    times: TimestampArray
    values: Float64Array

    def __len__(self) -> int:
        return len(self.times)

    def select_rows(self, selector: slice | NDArray[Any]) -> Readings:
        """Return the rows at a slice (as a view), or at an index array or Boolean mask (as a copy)."""
        return Readings(self.asset, self.sensors, self.times[selector], self.values[selector])

    def select_range(self, time_range: TimeRange) -> Readings:
        """Return a view of the rows in `time_range`. `times` must be ascending."""
        return self.select_rows(time_range.find_slice(self.times))

    def select_columns(self, sensors: tuple[str, ...]) -> Float64Array:
        """Return the values of `sensors`, shape (rows, len(sensors)), with NaN for a sensor that is absent.

        A name without an exact match is matched case-insensitively.
        """
        if sensors == self.sensors:
            return self.values
        exact_columns = {name: column for column, name in enumerate(self.sensors)}
        # A column that is requested by its exact name must not also match another name.
        requested = set(sensors)
        casefolded_columns = {
            name.casefold(): column for name, column in exact_columns.items() if name not in requested
        }
        source_columns = np.array(
            [exact_columns.get(name, casefolded_columns.get(name.casefold(), -1)) for name in sensors], np.intp
        )
        is_present = source_columns >= 0
        values = np.full((len(self), len(sensors)), np.nan)
        values[:, is_present] = self.values[:, source_columns[is_present]]
        return values


class Samples(msgspec.Struct, frozen=True, eq=False):
    """Single-sensor samples of one asset, not yet assembled into rows.

    `values[i]` is the value of `sensors[columns[i]]` at `times[i]`, or NaN if it is missing or of bad quality.
    """

    asset: str
    sensors: tuple[str, ...]
    times: TimestampArray
    columns: NDArray[np.int32]
    values: Float64Array


def concatenate_readings(chunks: Sequence[Readings]) -> Readings:
    """Concatenate the rows of one asset's `chunks`, over the union of their sensors. `chunks` must not be empty."""
    sensors = tuple(dict.fromkeys(name for chunk in chunks for name in chunk.sensors))
    times = np.concatenate([chunk.times for chunk in chunks])
    values = np.concatenate([chunk.select_columns(sensors) for chunk in chunks])
    return Readings(chunks[0].asset, sensors, times, values)


def compute_range_mask(times: TimestampArray, time_ranges: Iterable[TimeRange]) -> BoolArray:
    """Return whether each of `times` is in any of `time_ranges`. Ascending `times` use binary search."""
    mask = np.zeros(len(times), bool)
    is_ascending = (times[1:] >= times[:-1]).all()
    for time_range in time_ranges:
        mask[time_range.find_slice(times) if is_ascending else time_range.compute_mask(times)] = True
    return mask


def find_blocks(row_offsets: NDArray[np.int64], row_mask: BoolArray) -> set[int]:
    """Return the indices of the blocks that have a row under `row_mask`. Block i starts at `row_offsets[i]`."""
    return set((np.searchsorted(row_offsets, np.flatnonzero(row_mask), "right") - 1).tolist())


def to_datetime(timestamp: int) -> datetime:
    return EPOCH + int(timestamp) * MICROSECOND


def to_timestamp(aware_datetime: datetime) -> int:
    return (aware_datetime - EPOCH) // MICROSECOND


def get_current_timestamp() -> int:
    """Return the wall-clock time."""
    return to_timestamp(datetime.now(UTC))
