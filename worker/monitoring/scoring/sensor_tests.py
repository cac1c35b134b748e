"""Tests of each sensor against thresholds of its own, so that one erratic sensor cannot mask the others."""

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel
from worker.monitoring.model.linear_algebra import multiply_vector_matrix
from worker.monitoring.model.score_parameters import CURRENT, MOVING_AVERAGE
from worker.monitoring.model.sensor_thresholds import (
    JUMP,
    LOWER,
    MEDIUM_MEAN,
    NOISE,
    RANGE,
    SHIFT,
    STEP,
    UPPER,
)
from worker.monitoring.scoring.attribution import find_cause
from worker.monitoring.scoring.detector_parameters import DetectorParameters, Workspace
from worker.monitoring.scoring.detector_state import RECENT_CHANGE_COUNT, RECENT_DEVIATION_COUNT, RECENT_VALUE_COUNT
from worker.monitoring.scoring.envelopes import is_notable, score_statistic
from worker.monitoring.scoring.joint_score import WINDOW_LENGTH
from worker.monitoring.scoring.watermark import SAME_INTERVAL
from worker.readings import BoolArray, Float64Array

PERSISTENCE = 3  # the readings that must all be beyond the threshold of the range test or the jump test
STEP_PERSISTENCE = 8  # the step test compares this many readings with the rest of the recent values
MIN_JUMP_RESIDUAL = 0.05  # as a fraction of the jump
MIN_RECOVERED_RESIDUAL = 0.1  # as a fraction of the jump
MIN_UNEXPLAINED_FRACTION = 0.7  # of a jump, for it to count in full
MEAN_TIME_CONSTANTS = (16.0, 64.0)  # of MEDIUM_MEAN and LONG_MEAN, in sample intervals
VALUE_TIME_CONSTANT = 256.0  # readings
# The neighbours absorb much of an offset within the sensor's range, so the shift test adds part of its own change.
# The weight is the residual's standard deviation up to this, so that a well-predicted sensor keeps its sensitivity.
MAX_OWN_CHANGE_WEIGHT = 0.25
MAX_AGREEMENT_WEIGHT = 2.0  # in standard deviations of the sensor
MAX_MEAN_INNOVATION = 3.0  # in standard deviations of the sensor, so that a spike barely moves a mean


@inline_kernel
def run_sensor_tests(
    parameters: DetectorParameters,
    sensor_states: NDArray[np.void],
    scaled_values: Float64Array,
    missing_mask: BoolArray,
    continuity: int,
    elapsed: float,
    is_in_alarm: bool,
    value_scores: Float64Array,
    workspace: Workspace,
) -> tuple[float, int, int, bool]:
    """Advance `sensor_states` over one reading, after `compute_joint_score` has filled `workspace`.

    Writes to `value_scores` (m,) each sensor's highest score in the tests of its own values.
    Returns the highest score of any test, the sensor that caused it, the test, and whether the reading is a duplicate.
    """
    # A source that repeats its last reading adds no evidence: a mean would mistake the noise for an offset.
    is_duplicate = True
    for sensor, state in enumerate(sensor_states):
        state["missing_run"] = min(state["missing_run"] + 1, PERSISTENCE) if missing_mask[sensor] else 0
        if state["missing_run"] == PERSISTENCE:
            state["value_count"] = 0
        if not missing_mask[sensor]:
            value = scaled_values[sensor] * parameters.scale[sensor] + parameters.centre[sensor]
            is_duplicate &= value == state["recent_values"][0]
            _push_value(state, value, continuity)
            change = _get_own_change(parameters, state, sensor)
            max_change = MAX_MEAN_INNOVATION * parameters.scale[sensor]
            state["value_mean"] += (
                0.0 if is_in_alarm else min(max(change, -max_change), max_change) / VALUE_TIME_CONSTANT
            )
    _record_unexplained_changes(parameters, sensor_states, missing_mask, workspace)
    weight = 0.0 if is_duplicate else min(elapsed, 1.0)
    value_score = mean_score = 0.0
    value_sensor = mean_sensor = 0
    value_test = mean_test = RANGE
    for sensor in range(len(sensor_states)):
        state = sensor_states[sensor]
        value_scores[sensor] = 0.0
        if missing_mask[sensor]:
            workspace.statistics[:, sensor] = 0.0
            continue
        value_scores[sensor], test = _test_values(parameters, state, sensor)
        if value_scores[sensor] > value_score:
            value_score = value_scores[sensor]
            value_sensor = sensor
            value_test = test
        score, test = _test_residual(parameters, state, sensor, weight, is_in_alarm, workspace)
        # A jump that leaves no residual has gone to a level that the model expects, so it is not remembered.
        if state["jump_size"] and workspace.statistics[SHIFT, sensor] / state["jump_size"] < MIN_JUMP_RESIDUAL:
            state["jump_size"] = 0.0
        if score > mean_score:
            mean_score = score
            mean_sensor = sensor
            mean_test = test
    # A sensor's own values are direct evidence, whereas a residual also responds to faults in other sensors.
    if value_score >= mean_score or value_score > max(1.0, mean_score / 2):
        return max(value_score, mean_score), value_sensor, value_test, is_duplicate
    # Of sensors that disagree with each other, the likelier cause is one whose own values have moved that way.
    weights = workspace.statistics[RANGE]
    for sensor, state in enumerate(sensor_states):
        change = _get_own_change(parameters, state, sensor)
        agreement = change * np.sign(workspace.statistics[mean_test, sensor]) / parameters.scale[sensor]
        weights[sensor] = value_scores[sensor] + min(max(agreement, 0.0), MAX_AGREEMENT_WEIGHT)
    cause = find_cause(parameters, workspace.statistics[mean_test], mean_sensor, weights)
    return mean_score, cause, mean_test, is_duplicate


@inline_kernel
def _push_value(state: np.void, value: float, continuity: int) -> None:
    values = state["recent_values"]
    if continuity != SAME_INTERVAL or not state["value_count"]:
        state["value_count"] = min(state["value_count"] + 1, RECENT_VALUE_COUNT)
        for age in range(RECENT_VALUE_COUNT - 1, 0, -1):
            values[age] = values[age - 1]
        for age in range(RECENT_CHANGE_COUNT - 1, 0, -1):
            state["unexplained_changes"][age] = state["unexplained_changes"][age - 1]
    values[0] = value


@inline_kernel
def _get_own_change(parameters: DetectorParameters, state: np.void, sensor: int) -> float:
    """Return the latest value less the slow average of the sensor's values."""
    return float(state["recent_values"][0] - parameters.centre[sensor] - state["value_mean"])


@inline_kernel
def _get_extremes(values: Float64Array, start: int, stop: int) -> tuple[float, float]:
    low = high = values[start]
    for index in range(start + 1, stop):
        low = min(low, values[index])
        high = max(high, values[index])
    return low, high


@inline_kernel
def _test_values(parameters: DetectorParameters, state: np.void, sensor: int) -> tuple[float, int]:
    """Return the highest score among the range, jump, step and noise tests, and that test."""
    if state["value_count"] < PERSISTENCE:
        return 0.0, RANGE
    values = state["recent_values"]
    low, high = _get_extremes(values, 0, PERSISTENCE)
    centre = parameters.centre[sensor]
    upper_score = score_statistic(parameters, state, sensor, RANGE, UPPER, low - centre)
    lower_score = score_statistic(parameters, state, sensor, RANGE, LOWER, centre - high)
    range_score = max(upper_score, lower_score)
    jump_score = _follow_jump(state, low, high)
    noise_score = 0.0
    if state["value_count"] >= 2 * PERSISTENCE:
        oldest_start = state["value_count"] - PERSISTENCE
        jump_score = max(jump_score, _test_jump(parameters, state, sensor, JUMP, PERSISTENCE, oldest_start))
    if state["value_count"] == RECENT_VALUE_COUNT:
        jump_score = max(jump_score, _test_jump(parameters, state, sensor, STEP, STEP_PERSISTENCE, STEP_PERSISTENCE))
        noise_score = score_statistic(
            parameters, state, sensor, NOISE, UPPER, _measure_noise(state, parameters.scale[sensor])
        )
    score = max(range_score, jump_score, noise_score)
    return score, RANGE if score == range_score else JUMP if score == jump_score else NOISE


@inline_kernel
def _test_jump(
    parameters: DetectorParameters, state: np.void, sensor: int, test: int, after_stop: int, before_start: int
) -> float:
    """Score the gap between the ranges of the recent values `[:after_stop]` and `[before_start:]`.

    A gap that alarms is remembered until it is undone.
    """
    after_low, after_high = _get_extremes(state["recent_values"], 0, after_stop)
    before_low, before_high = _get_extremes(state["recent_values"], before_start, state["value_count"])
    sign = 1.0 if after_low - before_high > before_low - after_high else -1.0
    side = UPPER if sign > 0 else LOWER
    gap = max(after_low - before_high, before_low - after_high)
    # The end of a fault is also a jump. It must neither count as another fault nor widen a threshold.
    if state["trigger_age"] > RECENT_VALUE_COUNT or not is_notable(parameters, state, sensor, test, side, gap):
        return 0.0
    unexplained_change = 0.0
    for age in range(after_stop - 1, before_start):
        unexplained_change += state["unexplained_changes"][age] * parameters.scale[sensor]
    unexplained_gap = min(gap, max(sign * unexplained_change, 0.0))
    previous_peak = state["peaks"][test, side]
    score = score_statistic(parameters, state, sensor, test, side, unexplained_gap)
    is_recovery = sign * state["means"][0] < -MIN_RECOVERED_RESIDUAL * gap
    if is_recovery and score > 0:
        state["peaks"][test, side] = previous_peak
    if is_recovery or unexplained_gap <= 0:
        return 0.0
    if score > 1 and not state["jump_size"]:
        state["anchor"] = before_high if sign > 0 else before_low
        state["jump_size"] = sign * gap
        state["jump_score"] = score
    return score


@inline_kernel
def _follow_jump(state: np.void, low: float, high: float) -> float:
    """Return the score of what remains of a remembered jump, given the range of the latest values."""
    if not state["jump_size"]:
        return 0.0
    remaining_fraction = ((high if state["jump_size"] > 0 else low) - state["anchor"]) / state["jump_size"]
    if remaining_fraction > 0.5:
        return float(state["jump_score"] * min(remaining_fraction, 1.0))
    state["jump_size"] = 0.0
    state["value_count"] = PERSISTENCE  # the return is not another jump
    return 0.0


@inline_kernel
def _record_unexplained_changes(
    parameters: DetectorParameters, sensor_states: NDArray[np.void], missing_mask: BoolArray, workspace: Workspace
) -> None:
    """Record a bound on each sensor's own part of its latest change.

    Sensors that change together, as in a change of mode or load, explain each other.
    """
    if not len(sensor_states):
        return
    changes, weighted_changes = workspace.vectors[1], workspace.vectors[2]
    for sensor, state in enumerate(sensor_states):
        change = (state["recent_values"][0] - state["recent_values"][1]) / parameters.scale[sensor]
        changes[sensor] = change if state["value_count"] > 1 and not missing_mask[sensor] else 0.0
    multiply_vector_matrix(changes, parameters.value_precision, weighted_changes)
    for sensor, state in enumerate(sensor_states):
        if not missing_mask[sensor]:
            change = weighted_changes[sensor] / parameters.value_precision[sensor, sensor]
            state["unexplained_changes"][0] = change / MIN_UNEXPLAINED_FRACTION


@inline_kernel
def _measure_noise(state: np.void, scale: float) -> float:
    """Return the third largest of the latest changes, which one spike or step does not affect."""
    values = state["recent_values"]
    first = second = third = 0.0
    for age in range(RECENT_CHANGE_COUNT):
        change = min(abs(values[age] - values[age + 1]), abs(state["unexplained_changes"][age]) * scale)
        third = max(third, min(second, change))
        second = max(second, min(first, change))
        first = max(first, change)
    return third


@inline_kernel
def _test_residual(
    parameters: DetectorParameters, state: np.void, sensor: int, elapsed: float, is_in_alarm: bool, workspace: Workspace
) -> tuple[float, int]:
    """Return the highest score among the shift test and the means of the conditional residual, and that test."""
    precision = parameters.joint.precision
    scale = parameters.scale[sensor]
    weighted = workspace.weighted_residuals
    residual = weighted[CURRENT, sensor] / precision[CURRENT, sensor, sensor] * scale
    short_mean = weighted[MOVING_AVERAGE, sensor] / precision[MOVING_AVERAGE, sensor, sensor] * scale
    own_change_weight = min(1 / np.sqrt(precision[CURRENT, sensor, sensor]), MAX_OWN_CHANGE_WEIGHT)
    deviation = residual + own_change_weight * _get_own_change(parameters, state, sensor)
    shift = _update_shift(state, deviation / scale if elapsed else 0.0) * scale
    max_score = _score_signed(parameters, state, sensor, SHIFT, shift)
    max_test = SHIFT
    workspace.statistics[SHIFT, sensor] = short_mean
    max_innovation = MAX_MEAN_INNOVATION * scale
    for index, time_constant in enumerate(MEAN_TIME_CONSTANTS):
        test = MEDIUM_MEAN + index
        mean = state["means"][index]
        mean += min(max(residual - mean, -max_innovation), max_innovation) * elapsed / time_constant
        score = _score_signed(parameters, state, sensor, test, mean)
        # A long mean would outlast the fault that raised the alarm, so it is dropped once the short one has returned.
        if score > 1 and is_in_alarm and state["value_count"] >= WINDOW_LENGTH:
            trained_peak = parameters.thresholds.peaks[sensor, test, UPPER if mean > 0 else LOWER]
            if short_mean * np.sign(mean) < min(max(trained_peak, 0.0), abs(mean) / 2) or short_mean / mean < 0.25:
                mean = score = 0.0
        state["means"][index] = workspace.statistics[test, sensor] = mean
        if score > max_score:
            max_score = score
            max_test = test
    return max_score, max_test


@inline_kernel
def _update_shift(state: np.void, deviation: float) -> float:
    """Push `deviation`, and return the recent deviation that is nearest to 0, or 0 if their signs differ.

    Unlike a mean, this ignores spikes, so its healthy peak is low even if the residual has heavy tails.
    """
    deviations = state["recent_deviations"]
    for age in range(RECENT_DEVIATION_COUNT - 1, 0, -1):
        deviations[age] = deviations[age - 1]
    deviations[0] = deviation
    low, high = _get_extremes(deviations, 0, RECENT_DEVIATION_COUNT)
    return max(low, 0.0) + min(high, 0.0) if state["value_count"] >= RECENT_DEVIATION_COUNT else 0.0


@inline_kernel
def _score_signed(parameters: DetectorParameters, state: np.void, sensor: int, test: int, statistic: float) -> float:
    return score_statistic(parameters, state, sensor, test, UPPER if statistic > 0 else LOWER, abs(statistic))
