"""Detection of sensor faults, as distinct from process faults: stuck, missing or impossible values, or a wrong unit."""

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import UInt8Array
from detectors.jit.decorators import inline_kernel, kernel
from worker.monitoring.messages import NORMAL, OUTCOMES
from worker.monitoring.model.sensor_statistics import SensorStatistics
from worker.monitoring.scoring.recurrence import continue_fault, end_fault, has_cleared, start_fault
from worker.monitoring.scoring.units import CONFIRMATION_READING_COUNT, update_unit_conversion
from worker.monitoring.scoring.watermark import RESET, SAME_INTERVAL
from worker.readings import BoolArray, Float64Array, TimestampArray

TOO_FEW_VALUES = OUTCOMES.index("too few values")

# Fault codes, which are stored in the sensor state. RECOVERED occurs only as a transition.
# NO_VALUES is MISSING in every sensor at once, which is a fault of the input and not of a sensor.
OK, STUCK, MISSING, IMPOSSIBLE, UNIT_MISMATCH, RECOVERED, NO_VALUES = range(7)

MIN_DROPOUT_READING_COUNT = 10  # consecutive missing values before a dropout is reported
RECOVERY_READING_COUNT = 10  # valid values before a reported fault clears
FULL_SCALE = 100.0
# Multiples of a sensor's longest healthy run.
DROPOUT_REPORT_FACTOR = 3
STUCK_EXCLUSION_FACTOR = 3
STUCK_REPORT_FACTOR = 10

# The field order is stored; the names are not. `mean_difference` and the last three fields belong to units.py.
SENSOR_STATE_DTYPE = np.dtype(
    [
        ("last_value", "f8"),
        ("min_difference", "f8"),  # the smallest nonzero difference between consecutive values so far
        ("mean_difference", "f8"),  # accumulated while a conversion awaits confirmation
        ("constant_run", "i8"),  # consecutive readings equal to `last_value`
        ("missing_run", "i8"),
        ("valid_run", "i1"),
        ("reported_fault", "i1"),
        ("confirmation_count", "i1"),
        ("conversion_index", "i1"),
        ("is_jump", "?"),  # the conversion was suspected between consecutive readings
    ]
)


def create_sensor_states(sensor_count: int) -> NDArray[np.void]:
    """Return the initial states, shape (sensor_count,)."""
    states = np.zeros(sensor_count, SENSOR_STATE_DTYPE)
    states["last_value"] = np.nan
    states["min_difference"] = np.inf
    return states


@kernel
def detect_sensor_faults(
    sensor_states: NDArray[np.void],
    recurrence_states: NDArray[np.void],
    statistics: SensorStatistics,
    quiet_period: float,
    times: TimestampArray,
    values: Float64Array,
    ignored_mask: BoolArray,
    monitored_count: int,
    outcomes: UInt8Array,
    continuity: UInt8Array,
) -> tuple[BoolArray, BoolArray, UInt8Array]:
    """Advance both states (m + c,) in place over `values` (n, m + c), skipping sensors under `ignored_mask`.

    A recurring fault is reported again only after `quiet_period` microseconds without it, or if it lasts longer.

    Sets `outcomes` (n,) to TOO_FEW_VALUES where fewer than half of the monitored sensors are usable. Sets
    `continuity` (n,) to RESET where a unit mismatch is confirmed, since the preceding values were in the wrong unit.

    Returns:
        missing_mask (n, m + c): Values that must be imputed.
        inhibited_mask (n,): Rows that must not raise an episode, because a conversion awaits confirmation.
        transitions (n, m + c): The fault code where a fault is reported, RECOVERED where it clears, otherwise OK.
    """
    row_count, sensor_count = values.shape
    missing_mask = np.empty((row_count, sensor_count), np.bool_)
    transitions = np.empty((row_count, sensor_count), np.uint8)
    inhibited_mask = np.empty(row_count, np.bool_)
    faults = np.empty(sensor_count, np.uint8)
    for row in range(row_count):
        valid_count = 0
        stuck_count = 0
        checked_count = 0
        row_continuity = continuity[row]
        inhibited_mask[row] = False
        is_empty = sensor_count > 1
        for sensor in range(sensor_count):
            is_empty &= np.isnan(values[row, sensor])
        for sensor in range(sensor_count):
            fault = OK
            transition = OK
            if outcomes[row] == NORMAL and not ignored_mask[sensor]:
                state = sensor_states[sensor]
                recurrence = recurrence_states[sensor]
                value = values[row, sensor]
                fault, is_reportable = _classify_value(state, statistics, sensor, value, row_continuity)
                if is_empty:
                    fault = NO_VALUES
                elif fault == OK and has_cleared(recurrence, STUCK) and value == recurrence["stuck_value"]:
                    # A sensor that returns to its failure value would otherwise be a process fault for some readings.
                    is_observed = statistics.observed_min[sensor] <= value <= statistics.observed_max[sensor]
                    fault = OK if is_observed else STUCK
                if fault != OK or state["reported_fault"] != OK:
                    transition = _update_report(state, recurrence, fault, is_reportable, times[row], quiet_period)
                inhibited_mask[row] |= state["conversion_index"] != 0 and not state["is_jump"] and fault == OK
                if transition == UNIT_MISMATCH:
                    continuity[row] = RESET
                if sensor < monitored_count:
                    valid_count += fault == OK
                    stuck_count += fault == STUCK
                    checked_count += 1
            faults[sensor] = fault
            transitions[row, sensor] = transition
        # When most sensors are stuck, the source is repeating its last record, and no better values exist.
        is_source_stale = 2 * valid_count < checked_count
        if outcomes[row] == NORMAL and (2 * (valid_count + stuck_count) < checked_count or not checked_count):
            outcomes[row] = TOO_FEW_VALUES
        for sensor in range(sensor_count):
            is_faulty = faults[sensor] != OK and not (is_source_stale and faults[sensor] == STUCK)
            missing_mask[row, sensor] = (ignored_mask[sensor] or is_faulty) and outcomes[row] == NORMAL
    return missing_mask, inhibited_mask, transitions


@inline_kernel
def _classify_value(
    state: np.void, statistics: SensorStatistics, sensor: int, value: float, continuity: int
) -> tuple[int, bool]:
    """Update `state`, and return the fault code of `value` and whether the fault has lasted long enough to report."""
    run_increment = continuity != SAME_INTERVAL
    if continuity == RESET:
        state["last_value"] = np.nan
    if np.isnan(value):
        state["missing_run"] += run_increment
        dropout_length = max(MIN_DROPOUT_READING_COUNT, DROPOUT_REPORT_FACTOR * statistics.max_missing_run[sensor])
        return MISSING, state["missing_run"] >= dropout_length
    state["missing_run"] = 0
    if np.isinf(value):
        return IMPOSSIBLE, True
    observed_min = statistics.observed_min[sensor]
    observed_max = statistics.observed_max[sensor]
    typical_difference = statistics.typical_difference[sensor]
    has_conversion = update_unit_conversion(state, value, observed_min, observed_max, typical_difference)
    state["constant_run"] = state["constant_run"] + run_increment if value == state["last_value"] else 1
    if 0 < abs(value - state["last_value"]) < state["min_difference"]:
        state["min_difference"] = abs(value - state["last_value"])
    state["last_value"] = value
    if has_conversion and state["confirmation_count"] == CONFIRMATION_READING_COUNT:
        return UNIT_MISMATCH, True
    if not statistics.lower_limit[sensor] <= value <= statistics.upper_limit[sensor]:
        return IMPOSSIBLE, not has_conversion
    trained_difference = max(typical_difference, statistics.resolution[sensor])
    if 2 * trained_difference < state["min_difference"] <= observed_max - observed_min:
        return OK, False  # the values are rounded more coarsely than in the history, so repeats are expected
    if value == FULL_SCALE and 0.9 * FULL_SCALE < observed_max <= FULL_SCALE:
        return OK, False  # a percentage has saturated, which is for the score to judge
    is_interior = observed_min < value < observed_max
    max_healthy_run = statistics.max_constant_run[sensor] if is_interior else statistics.max_boundary_run[sensor]
    fault = STUCK if state["constant_run"] > STUCK_EXCLUSION_FACTOR * max_healthy_run else OK
    return fault, state["constant_run"] > STUCK_REPORT_FACTOR * max_healthy_run


@inline_kernel
def _update_report(
    state: np.void, recurrence: np.void, fault: int, is_reportable: bool, time: int, quiet_period: float
) -> int:
    """Return the fault code to report now, RECOVERED if the reported fault clears, and otherwise OK."""
    reported_fault = int(state["reported_fault"])
    # When values return for other sensors but not for this one, the input's fault ends and its own can begin.
    if fault != OK and (reported_fault != NO_VALUES or fault == NO_VALUES):
        state["valid_run"] = 0
        if reported_fault != OK:
            return reported_fault if continue_fault(recurrence, time) else OK
        if not is_reportable:
            return OK
        state["reported_fault"] = fault
        if fault == STUCK:
            recurrence["stuck_value"] = state["last_value"]
        return fault if start_fault(recurrence, fault, time, quiet_period) or fault == UNIT_MISMATCH else OK
    if reported_fault != STUCK or state["constant_run"] == 1:
        state["valid_run"] += 1
        if state["valid_run"] == RECOVERY_READING_COUNT:
            state["reported_fault"] = OK
            end_fault(recurrence, reported_fault, time)
            return RECOVERED
    return OK
