"""The off and start-up periods of an asset: declared, learnt from the history, or unlike anything in it."""

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import UInt8Array
from detectors.jit.decorators import inline_kernel, kernel
from worker.monitoring.messages import NORMAL, OUTCOMES
from worker.monitoring.model.off_parameters import OffParameters
from worker.monitoring.model.preprocessing import is_in_off_range
from worker.monitoring.scoring.watermark import OFF, RESET
from worker.readings import HOUR, Float64Array, TimestampArray

STARTING_UP = OUTCOMES.index("starting up")

# An unseen stop is one that the history never had.
COLLAPSE_FRACTION = 0.25  # of a sensor's `running_low`, below which it has collapsed
UNSEEN_STOP_READING_COUNT = 6  # consecutive readings that confirm an unseen stop
# The start-up after an unseen stop is at most as long as the stop, and as the greater of these.
MAX_STARTUP_DURATION = 6 * HOUR
MAX_STARTUP_READING_COUNT = 36
MIN_STARTUP_READING_COUNT = 2

# The field order is stored; the names are not. All zeros is the initial state.
OFF_STATE_DTYPE = np.dtype(
    [
        ("stop_time", "i8"),  # when the present or last stop began
        ("start_time", "i8"),  # when it ended
        ("startup_end", "i8"),
        ("stop_reading_count", "i4"),  # consecutive readings in which most rest sensors are at rest, or collapsed
        ("collapsed_count", "i4"),  # the number of collapsed sensors that keeps an unseen stop off
        ("is_off", "?"),
        ("awaits_start", "?"),  # the asset has been off, and most rest sensors are still at rest
        ("was_unscored", "?"),
    ],
    align=True,
)

_is_in_off_range = inline_kernel(is_in_off_range)

# Each kernel advances `off_state` (1,) in place over the NORMAL rows. It sets `outcomes` (n,) to OFF or STARTING_UP,
# and `continuity` (n,) to RESET in the first scored row after those.


@kernel
def mark_declared_stops(
    off_state: NDArray[np.void],
    off_parameters: OffParameters,
    times: TimestampArray,
    off_values: Float64Array,
    outcomes: UInt8Array,
    continuity: UInt8Array,
) -> None:
    """Mark the rows in which the off sensor's `off_values` (n,) meet the off condition."""
    state = off_state[0]
    for row in range(len(times)):
        if outcomes[row] == NORMAL:
            if not np.isnan(off_values[row]):
                _set_off(
                    state, _is_in_off_range(off_parameters, off_values[row]), times[row], off_parameters.grace_period
                )
            _mark_row(state, state["is_off"], row, times, outcomes, continuity)


@kernel
def mark_learnt_stops(
    off_state: NDArray[np.void],
    rest_limits: Float64Array,
    stopping_duration: int,
    startup_duration: int,
    times: TimestampArray,
    values: Float64Array,
    outcomes: UInt8Array,
    continuity: UInt8Array,
) -> None:
    """Mark the rows of `values` (n, m + c) in which every sensor with one of `rest_limits` (m + c,) is at rest.

    For `stopping_duration` after most of them come to rest, the asset is off while the others run down. A sensor that
    leaves rest alone is allowed as long. The start-up begins when half of them have left rest.
    """
    state = off_state[0]
    for row in range(len(times)):
        if outcomes[row] != NORMAL:
            continue
        time = times[row]
        rest_count = 0
        present_count = 0
        for sensor, rest_limit in enumerate(rest_limits):
            present_count += not np.isnan(rest_limit) and np.isfinite(values[row, sensor])
            rest_count += abs(values[row, sensor]) <= rest_limit
        # A single sensor cannot start an off period, but can keep one or end it.
        if present_count >= 2 or (present_count and state["is_off"]):
            is_stopping = 2 * rest_count > present_count
            if is_stopping and not state["stop_reading_count"]:
                state["stop_time"] = time
            state["stop_reading_count"] = is_stopping
            _set_off(state, rest_count == present_count, time, stopping_duration)
            state["awaits_start"] |= state["is_off"]
            if state["awaits_start"] and not is_stopping:
                state["awaits_start"] = False
                state["start_time"] = time
                state["startup_end"] = time + startup_duration
        is_running_down = state["stop_reading_count"] > 0 and 0 <= time - state["stop_time"] < stopping_duration
        _mark_row(state, state["is_off"] or is_running_down, row, times, outcomes, continuity)


@kernel
def mark_unseen_stops(
    off_state: NDArray[np.void],
    running_lows: Float64Array,
    off_parameters: OffParameters,
    times: TimestampArray,
    values: Float64Array,
    outcomes: UInt8Array,
    continuity: UInt8Array,
) -> None:
    """Mark the rows of `values` (n, m + c) in which several sensors have collapsed from `running_lows` towards zero.

    The start-up lasts half as long again as the sensors take to regain their `running_lows` (m + c,).
    """
    state = off_state[0]
    min_startup = max(off_parameters.grace_period, MIN_STARTUP_READING_COUNT * off_parameters.sample_interval)
    max_startup = max(MAX_STARTUP_DURATION, MAX_STARTUP_READING_COUNT * off_parameters.sample_interval)
    for row in range(len(times)):
        if outcomes[row] != NORMAL:
            continue
        time = times[row]
        present_count = 0
        low_count = 0
        collapsed_count = 0
        for sensor, running_low in enumerate(running_lows):
            value = values[row, sensor]
            present_count += not np.isnan(running_low) and np.isfinite(value)
            low_count += value < running_low
            collapsed_count += abs(value) < COLLAPSE_FRACTION * running_low
        if present_count >= 2 and not state["is_off"]:
            # A dry-running pump loses only flow and pressure, so two sensors suffice only if most others fall too.
            required_count = max(2, min((present_count + 1) // 2, max(3, (present_count + 3) // 4)))
            is_stopped = collapsed_count >= (2 if 3 * low_count > 2 * present_count else required_count)
            state["stop_reading_count"] = state["stop_reading_count"] + 1 if is_stopped else 0
            if state["stop_reading_count"] >= UNSEEN_STOP_READING_COUNT:
                state["is_off"] = True
                state["stop_time"] = time
                state["stop_reading_count"] = 0
                state["collapsed_count"] = min(collapsed_count, required_count)
        elif present_count >= 2:
            _set_off(state, collapsed_count >= min(state["collapsed_count"], present_count), time, min_startup)
        if low_count and state["start_time"] <= time < state["startup_end"]:
            elapsed = time - state["start_time"]
            stop_duration = state["start_time"] - state["stop_time"]
            duration = min(elapsed + max(elapsed // 2, min_startup), stop_duration, max_startup)
            state["startup_end"] = max(state["startup_end"], state["start_time"] + duration)
        _mark_row(state, state["is_off"], row, times, outcomes, continuity)


@inline_kernel
def _set_off(state: np.void, is_off: bool, time: int, startup_duration: int) -> None:
    if state["is_off"] and not is_off:
        state["start_time"] = time
        state["startup_end"] = time + startup_duration
    state["is_off"] = is_off


@inline_kernel
def _mark_row(
    state: np.void, is_off: bool, row: int, times: TimestampArray, outcomes: UInt8Array, continuity: UInt8Array
) -> None:
    if is_off or state["start_time"] <= times[row] < state["startup_end"]:
        outcomes[row] = OFF if is_off else STARTING_UP
        state["was_unscored"] = True
    elif state["was_unscored"]:
        continuity[row] = RESET
        state["was_unscored"] = False
