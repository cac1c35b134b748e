"""Puts an asset's readings in time order before the step, within a bound that follows the disorder it has shown.

A reading that follows the previous one by about a sample interval is released at once. One that leaves a hole waits
until the hole fills or the bound passes. Readings are processed strictly in sequence, so the order in which they are
released does not depend on batch boundaries or restarts. Sorted input, as in a backtest, keeps its order.
"""

import sys
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Int64Array
from detectors.jit.decorators import inline_kernel, kernel
from worker.readings import (
    HOUR,
    MIN_TIMESTAMP,
    MINUTE,
    SECOND,
    BoolArray,
    Readings,
    TimestampArray,
    concatenate_readings,
)

DEFAULT_MIN_BOUND = 6 * SECOND  # the bound before an asset has shown any disorder
MAX_BOUND = MINUTE  # a reading that is further from the others belongs to a backfill, an outage or a wrong clock
MAX_BOUND_INTERVAL_COUNT = 3  # raises MAX_BOUND for a slow asset
DISORDER_MEMORY = HOUR
MAX_UNFILLED_HOLE_COUNT = 3  # from this count, holes are normal for the asset and do not predict a late reading
HOLE_MEMORY_READING_COUNT = 1000  # this many readings without a hole reset that count
CONFIRMATION_READING_COUNT = 3  # consecutive readings that establish a new position in time
MAX_PENDING_BYTES = 64_000  # the pending readings are written with the asset's state

# The field order is stored; the names are not.
PROGRESS_DTYPE = np.dtype(
    [
        ("released_time", "i8"),  # the greatest time released since the last jump
        ("newest_time", "i8"),  # the greatest time received since then
        ("hole_end", "i8"),  # the time released after the last unfilled hole; an older reading may be new
        ("lateness", "i8"),  # the most that a reading has trailed `newest_time`, or 0
        ("disorder_time", "i8"),  # `newest_time` when a reading last trailed it
        ("unfilled_hole_count", "i4"),
        ("contiguous_count", "i4"),  # readings released since the last unfilled hole
        ("distant_count", "i4"),  # consecutive readings more than the maximum bound before `newest_time`
        ("is_starting", "i4"),  # nothing has been released since the last jump
    ]
)
INITIAL_PROGRESS = np.array([(MIN_TIMESTAMP, MIN_TIMESTAMP, MIN_TIMESTAMP, 0, 0, 0, 0, 0, 1)], PROGRESS_DTYPE).tobytes()


class ReorderState(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One asset's progress and pending readings. It is stored as an array, so the field order must not change."""

    progress: bytes = INITIAL_PROGRESS
    sensors: tuple[str, ...] = ()
    times: bytes = b""  # int64, ascending
    values: bytes = b""  # float64, row-major

    @property
    def oldest_time(self) -> int | None:
        """The time of the first pending reading."""
        return int.from_bytes(self.times[:8], sys.byteorder, signed=True) if self.times else None


def reorder_readings(
    state: ReorderState,
    readings: Readings,
    sample_interval: int,
    min_bound: int = DEFAULT_MIN_BOUND,
    is_input_incomplete: bool = False,
) -> tuple[ReorderState, Readings]:
    """Return the new state and the readings to score now. One that is too late to reorder is released as it comes.

    With `is_input_incomplete`, the caller knows of undelivered readings, so a hole waits until the buffer is full.
    """
    pending_count = len(state.times) // 8
    if pending_count:
        readings = concatenate_readings([_get_pending_readings(state, readings.asset), readings])
    progress = np.frombuffer(bytearray(state.progress), PROGRESS_DTYPE)
    max_pending_count = MAX_PENDING_BYTES // (8 * (len(readings.sensors) + 1))
    order, released_count, is_unchanged = _order_rows(
        progress,
        readings.times.copy(),  # writable, so that the kernel is compiled once
        pending_count,
        sample_interval,
        min_bound,
        max_pending_count,
        is_input_incomplete,
    )
    if is_unchanged:
        return ReorderState(progress.tobytes()), readings
    pending = readings.select_rows(order[released_count:])
    used_columns = np.flatnonzero(~np.isnan(pending.values).all(axis=0))
    sensors = tuple(readings.sensors[column] for column in used_columns)
    state = ReorderState(
        progress.tobytes(), sensors, pending.times.tobytes(), pending.values[:, used_columns].tobytes()
    )
    return state, readings.select_rows(order[:released_count])


def advance_ordered_streams(
    states: Sequence[ReorderState], time_blocks: Sequence[TimestampArray], sample_intervals: Sequence[int]
) -> tuple[list[ReorderState], list[bool]]:
    """Return the states after `reorder_readings` with its defaults, and whether it releases each block unchanged.

    Where it does not, the state lacks the pending readings. None of `states` may have any. One kernel call does all.
    """
    progress = np.frombuffer(bytearray().join([state.progress for state in states]), PROGRESS_DTYPE)
    row_offsets = np.array([0, *map(len, time_blocks)]).cumsum()
    times = np.concatenate(time_blocks)
    is_unchanged = _order_blocks(progress, row_offsets, times, np.array(sample_intervals), 0, DEFAULT_MIN_BOUND, False)
    return list(map(ReorderState, progress.view(f"V{progress.itemsize}").tolist())), is_unchanged.tolist()


def flush_readings(state: ReorderState, asset: str, sample_interval: int) -> tuple[ReorderState, Readings]:
    """Return the new state and every pending reading, for an asset that has become idle."""
    progress = np.frombuffer(bytearray(state.progress), PROGRESS_DTYPE)
    pending = _get_pending_readings(state, asset)
    _mark_all_released(progress, pending.times, sample_interval)
    return ReorderState(progress.tobytes()), pending


def get_reorder_bound(state: ReorderState, min_bound: int = DEFAULT_MIN_BOUND) -> int:
    """Return how many microseconds a hole waits."""
    return max(min_bound, 2 * int(np.frombuffer(state.progress, PROGRESS_DTYPE)["lateness"][0]))


def _get_pending_readings(state: ReorderState, asset: str) -> Readings:
    times = np.frombuffer(state.times, np.int64).copy()
    values = np.frombuffer(state.values).reshape(len(times), len(state.sensors)).copy()
    return Readings(asset, state.sensors, times, values)


@kernel
def _order_blocks(
    progress: NDArray[np.void],
    row_offsets: Int64Array,
    times: TimestampArray,
    sample_intervals: Int64Array,
    pending_count: int,
    min_bound: int,
    is_input_incomplete: bool,
) -> BoolArray:
    """The last three are parameters because Numba would compile `_order_rows` again for literals."""
    is_unchanged = np.empty(len(progress), np.bool_)
    for index, interval in enumerate(sample_intervals):
        block = times[row_offsets[index] : row_offsets[index + 1]]
        arguments = (pending_count, interval, min_bound, len(block), is_input_incomplete)
        is_unchanged[index] = _order_rows(progress[index : index + 1], block, *arguments)[2]
    return is_unchanged


@kernel
def _order_rows(
    progress_array: NDArray[np.void],
    times: TimestampArray,
    pending_count: int,
    sample_interval: int,
    min_bound: int,
    max_pending_count: int,
    is_input_incomplete: bool,
) -> tuple[Int64Array, int, bool]:
    """Advance `progress_array` (1,) over `times` (n,), of which the first `pending_count` were already pending.

    Returns:
        order (n,): The released rows in order of release, and then the pending rows in time order.
        released_count: The number of released rows.
        is_unchanged: Whether every row is released, in its original order.
    """
    progress = progress_array[0]
    max_bound = max(MAX_BOUND, MAX_BOUND_INTERVAL_COUNT * sample_interval)
    order = np.arange(len(times))
    policy = (sample_interval, min_bound, max_pending_count, is_input_incomplete)
    released_count = _release_rows(progress, times, order[:pending_count], policy)
    is_sorted = True
    for row in range(pending_count, len(times)):
        time = times[row]
        lateness = progress["newest_time"] - time
        is_late = time <= progress["released_time"]
        is_distant = is_late and lateness > max_bound
        progress["distant_count"] = progress["distant_count"] + 1 if is_distant else 0
        is_forward_jump = -lateness > max_bound and (
            progress["newest_time"] == MIN_TIMESTAMP or not is_input_incomplete
        )
        if is_forward_jump or progress["distant_count"] >= CONFIRMATION_READING_COUNT:
            released_count = row
            _restart_at(progress, time, is_input_incomplete, max_bound)
            is_late = False
        elif 0 < lateness <= max_bound and (not is_late or time < progress["hole_end"]):
            # A late reading after the last hole is a duplicate. A backlog's disorder is not the asset's own.
            if not is_input_incomplete:
                progress["lateness"] = max(progress["lateness"], min(lateness, max_bound // 2))
                progress["disorder_time"] = progress["newest_time"]
        elif time - progress["disorder_time"] > max(DISORDER_MEMORY, 100 * sample_interval):
            progress["lateness"] = 0
        progress["newest_time"] = max(progress["newest_time"], time)

        index = row
        while index > released_count and (is_late or times[order[index - 1]] > time):
            order[index] = order[index - 1]
            index -= 1
        order[index] = row
        is_sorted &= index == row
        released_count += is_late
        released_count += _release_rows(progress, times, order[released_count : row + 1], policy)
    return order, released_count, is_sorted and released_count == len(times)


@kernel
def _mark_all_released(progress_array: NDArray[np.void], times: TimestampArray, sample_interval: int) -> None:
    for time in times:
        _mark_released(progress_array[0], time, sample_interval)


@inline_kernel
def _restart_at(progress: np.void, time: int, is_input_incomplete: bool, max_bound: int) -> None:
    """Forget the position in time, and expect the readings around `time`."""
    progress["released_time"] = MIN_TIMESTAMP if is_input_incomplete else time - max_bound - 1
    progress["newest_time"] = time
    progress["disorder_time"] = time
    progress["distant_count"] = 0
    progress["is_starting"] = 1


@inline_kernel
def _release_rows(
    progress: np.void, times: TimestampArray, pending_rows: Int64Array, policy: tuple[int, int, int, bool]
) -> int:
    """Mark the leading `pending_rows` that need not wait as released, and return their count."""
    sample_interval, min_bound, max_pending_count, is_input_incomplete = policy
    for count in range(len(pending_rows)):
        remaining_rows = pending_rows[count:]
        if len(remaining_rows) <= max_pending_count and _must_wait(
            progress, times, remaining_rows, sample_interval, min_bound, is_input_incomplete
        ):
            return count
        _mark_released(progress, times[remaining_rows[0]], sample_interval)
    return len(pending_rows)


@inline_kernel
def _must_wait(
    progress: np.void,
    times: TimestampArray,
    pending_rows: Int64Array,
    sample_interval: int,
    min_bound: int,
    is_input_incomplete: bool,
) -> bool:
    """Return whether an earlier reading may yet arrive than the first of `pending_rows`."""
    time = times[pending_rows[0]]
    is_contiguous = not progress["is_starting"] and _is_next(progress["released_time"], time, sample_interval)
    if is_input_incomplete:
        return not is_contiguous
    age = progress["newest_time"] - time
    bound = max(min_bound, 2 * progress["lateness"])
    if progress["unfilled_hole_count"] >= MAX_UNFILLED_HOLE_COUNT:
        return bool(progress["lateness"] > 0 and age < bound)
    if is_contiguous or age + sample_interval > bound:
        return False
    if progress["is_starting"] and progress["lateness"] == 0 and len(pending_rows) >= CONFIRMATION_READING_COUNT:
        return bool(2 * age > (2 * len(pending_rows) - 1) * sample_interval)  # A hole among them suggests disorder.
    return True


@inline_kernel
def _mark_released(progress: np.void, time: int, sample_interval: int) -> None:
    if progress["is_starting"]:
        progress["is_starting"] = 0
        progress["hole_end"] = time
    elif _is_next(progress["released_time"], time, sample_interval):
        progress["contiguous_count"] = min(progress["contiguous_count"] + 1, HOLE_MEMORY_READING_COUNT)
        if progress["contiguous_count"] == HOLE_MEMORY_READING_COUNT:
            progress["unfilled_hole_count"] = 0
    else:
        progress["hole_end"] = time
        progress["contiguous_count"] = 0
        progress["unfilled_hole_count"] = min(progress["unfilled_hole_count"] + 1, MAX_UNFILLED_HOLE_COUNT)
    progress["released_time"] = time


@inline_kernel
def _is_next(previous_time: int, time: int, sample_interval: int) -> bool:
    return time - previous_time <= sample_interval + sample_interval // 2
