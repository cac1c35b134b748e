"""Conversion of raw values to the model's inputs: the rate of a counter, an unwrapped angle, a held switch."""

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import UInt8Array
from detectors.jit.decorators import inline_kernel, kernel
from worker.monitoring.messages import NORMAL
from worker.monitoring.model.profile import ConversionTable
from worker.monitoring.scoring.watermark import RESET
from worker.readings import HOUR, Float64Array, TimestampArray

RATE_DIGITS = 5  # significant digits: the rounding error of a difference grows with the counter, and is not a signal
CIRCLE_TOLERANCE = 0.01  # the fraction of a turn by which a valid angle may be outside its circle

# The field order is stored; the names are not. All zeros is the initial state.
CONVERSION_STATE_DTYPE = np.dtype(
    [
        ("last_value", "f8"),
        ("last_time", "i8"),
        ("has_value", "?"),
        ("has_decreased", "?"),  # the counter's last value was below the one before it
    ]
)


@kernel
def convert_values(
    states: NDArray[np.void],
    table: ConversionTable,
    times: TimestampArray,
    values: Float64Array,
    outcomes: UInt8Array,
    continuity: UInt8Array,
) -> None:
    """Convert the NORMAL rows of `values` (n, m + c) in place, and advance `states` (m + c,).

    A raw value outside its limits becomes infinite, which is an impossible value.
    """
    held_count = table.is_held.sum()
    for row in range(len(values)):
        if outcomes[row] != NORMAL:
            continue
        present_count = 0
        for value in values[row]:
            present_count += not np.isnan(value)
        for index, column in enumerate(table.columns):
            present_count -= table.is_held[index] and not np.isnan(values[row, column])
        # A row that only logs a change of state has no measurement to score.
        should_hold = present_count > 0 or held_count == values.shape[1]
        for index, column in enumerate(table.columns):
            state = states[column]
            value = values[row, column]
            if continuity[row] == RESET and table.is_counter[index]:
                state["has_value"] = False  # the mean rate over a gap is unrelated to the other sensors' values
            if np.isnan(value):
                if table.is_held[index] and state["has_value"] and should_hold:
                    values[row, column] = state["last_value"]
            elif np.isinf(value) or value < table.raw_low[index] or value > table.raw_high[index]:
                values[row, column] = np.inf
            elif table.is_counter[index]:
                values[row, column] = _update_rate(state, value, times[row])
            elif table.is_held[index]:
                state["last_value"] = value
                state["has_value"] = True
            else:
                values[row, column] = _unwrap_angle(table, index, values[row])


@inline_kernel
def _update_rate(state: np.void, value: float, time: int) -> float:
    """Return the counter's increase an hour, or NaN at a rollover or a reset.

    The rate after a decrease is NaN too, because the low value may have been a glitch.
    """
    increase = value - state["last_value"]
    is_valid = state["has_value"] and not state["has_decreased"] and increase >= 0 and time > state["last_time"]
    rate = increase * HOUR / (time - state["last_time"]) if is_valid else np.nan
    state["has_decreased"] = state["has_value"] and increase < 0
    state["last_value"] = value
    state["last_time"] = time
    state["has_value"] = True
    if not 1e-100 < rate < 1e100:
        return rate
    factor = 10.0 ** (RATE_DIGITS - 1 - np.floor(np.log10(rate)))
    return float(np.rint(rate * factor) / factor)


@inline_kernel
def _unwrap_angle(table: ConversionTable, index: int, row_values: Float64Array) -> float:
    """Return the angle at `index` of `table`, moved by whole turns. Its leader must already be unwrapped."""
    value = float(row_values[table.columns[index]])
    period = float(table.circle_period[index])
    centre = float(table.circle_centre[index])
    turns_from_start = (value - table.circle_start[index]) / period
    # A value outside the circle is moved a turn further out, where no valid angle can be unwrapped to.
    if turns_from_start > 1 + CIRCLE_TOLERANCE:
        return value + period
    if turns_from_start < -CIRCLE_TOLERANCE:
        return value - period
    leader_index = table.leader_indices[index]
    if leader_index >= 0:
        leader_value = row_values[table.columns[leader_index]]
        leader_centre = table.circle_centre[leader_index]
        centre += leader_value if abs(leader_value - leader_centre) <= period / 2 else leader_centre
    return float(value - period * np.floor((value - centre) / period + 0.5))
