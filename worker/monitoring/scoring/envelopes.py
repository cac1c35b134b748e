"""Live widening of thresholds: a history rarely holds every healthy extreme, so later ones are remembered for a time.

Statistics are measured in margins above the trained peak, so the trained threshold is at 1. A sensor's `excess` is the
level that replaces the trained peak. It follows `peaks` with a delay, and decays.
"""

import math

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel
from worker.monitoring.model.sensor_thresholds import RANGE, TEST_COUNT
from worker.monitoring.scoring.detector_parameters import DetectorParameters

# A statistic that has passed its trained peak is likely to go further, so its margin grows with the excess.
MARGIN_GROWTH = 1.0
RANGE_MARGIN_GROWTH = 3.0
MAX_GROWING_EXCESS = 0.75
# By test, from readings without an alarm. A range may follow a season without limit, since drift watches the level.
MAX_LEARNT_EXCESSES = (np.inf, 0.5, 0.5, 1.5, 1.5, 1.5, 1.5)
LARGE_EXCESS = 3.0
MAX_REPORTED_EXCESS = 0.85  # from an episode that has cleared
# Of a threshold over the peak of a deviation that has settled.
SENSOR_HEADROOM = 1.2
JOINT_HEADROOM = 1.4
LARGE_EXCESS_EXPONENT = 0.95  # at each update, so that even an absurd value that was in a deviation is soon forgotten


@inline_kernel
def is_notable(
    parameters: DetectorParameters, state: np.void, sensor: int, test: int, side: int, statistic: float
) -> bool:
    """Return whether `score_statistic` would record `statistic` or score it above 0."""
    margin = parameters.thresholds.margins[sensor, test, side] * parameters.margin_factor
    min_level = min(state["peaks"][test, side], state["excess"][test, side])
    return bool(statistic > parameters.thresholds.peaks[sensor, test, side] + min_level * margin)


@inline_kernel
def score_statistic(
    parameters: DetectorParameters, state: np.void, sensor: int, test: int, side: int, statistic: float
) -> float:
    """Record `statistic` in the sensor's `state`, and return its score: 0 at the healthy peak, 1 at the threshold."""
    if not is_notable(parameters, state, sensor, test, side, statistic):
        return 0.0
    margin = parameters.thresholds.margins[sensor, test, side] * parameters.margin_factor
    level = (statistic - parameters.thresholds.peaks[sensor, test, side]) / margin
    state["peaks"][test, side] = max(state["peaks"][test, side], level)
    excess = state["excess"][test, side]
    if test == RANGE:
        margin_growth = RANGE_MARGIN_GROWTH * min(excess, MAX_GROWING_EXCESS)
    else:
        margin_growth = max(MARGIN_GROWTH * min(excess, MAX_GROWING_EXCESS), excess / 2)
    score = (level - excess) / (1 + margin_growth)
    # The threshold is about twice as far from a typical value as from the peak, so the score grows at half the rate.
    return float(min(score, (1 + score) / 2))


@inline_kernel
def update_envelopes(
    parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void], elapsed: float
) -> None:
    """Advance by `elapsed` sample intervals without an alarm."""
    time_scales = parameters.time_scales
    state["learning_duration"] += elapsed
    if state["learning_duration"] < time_scales.learning_delay:
        return
    decay = math.exp(-state["learning_duration"] / time_scales.forgetting)
    joint_decay = math.exp(-state["learning_duration"] / time_scales.trend)
    sustained_excess = JOINT_HEADROOM * state["joint_peak"] - 1 if state["joint_excess"] else 0.0
    state["joint_excess"] = max(_limit_excess(state["joint_excess"]) * joint_decay, sustained_excess)
    state["joint_peak"] = state["learning_duration"] = 0.0
    for sensor_state in sensor_states:
        for test in range(TEST_COUNT):
            for side in range(2):
                excess = sensor_state["excess"][test, side]
                learnt_excess = min(sensor_state["held_peaks"][test, side], max(excess, MAX_LEARNT_EXCESSES[test]))
                # An excluded sensor is already reported, and must not page again after a quiet period.
                retained_excess = excess if sensor_state["is_excluded"] else _limit_excess(excess) * decay
                sensor_state["excess"][test, side] = max(retained_excess, learnt_excess)
                sensor_state["held_peaks"][test, side] = sensor_state["peaks"][test, side]
                sensor_state["peaks"][test, side] = 0.0


@inline_kernel
def _limit_excess(excess: float) -> float:
    if excess <= LARGE_EXCESS:
        return excess
    return float(LARGE_EXCESS * (excess / LARGE_EXCESS) ** LARGE_EXCESS_EXPONENT)


@inline_kernel
def get_peak_level(sensor_state: np.void, first_test: int, stop_test: int) -> float:
    """Return the highest level of these tests since the last update. Above 1, a trained threshold was exceeded."""
    level = 0.0
    for test in range(first_test, stop_test):
        level = max(level, sensor_state["peaks"][test, 0], sensor_state["peaks"][test, 1])
    return level


@inline_kernel
def widen_joint_threshold(state: np.void) -> None:
    """Raise the joint threshold above the peak since the last update, if that was anomalous."""
    if state["joint_peak"] > 1:
        state["joint_excess"] = max(state["joint_excess"], JOINT_HEADROOM * state["joint_peak"] - 1)


@inline_kernel
def widen_sensor_thresholds(sensor_state: np.void) -> None:
    """Raise each of the sensor's thresholds above its peak since the last update."""
    for test in range(TEST_COUNT):
        for side in range(2):
            peak = sensor_state["peaks"][test, side]
            sensor_state["excess"][test, side] = max(sensor_state["excess"][test, side], SENSOR_HEADROOM * peak)


@inline_kernel
def learn_reported_peaks(state: np.void, sensor_states: NDArray[np.void]) -> None:
    """Apply the peaks of an episode that has cleared.

    They count in full for a sensor that is already excluded as erratic. For any other they are capped, so that a
    marginal excursion stops paging and a large one pages every time.
    """
    if sensor_states[state["deviating_sensor"]]["unstable_duration"]:
        widen_joint_threshold(state)
    for sensor_state in sensor_states:
        if sensor_state["is_excluded"] and sensor_state["unstable_duration"]:
            widen_sensor_thresholds(sensor_state)
    cap_peaks(state, sensor_states)


@inline_kernel
def cap_peaks(state: np.void, sensor_states: NDArray[np.void]) -> None:
    """Limit the recorded peaks, so that they cannot widen a threshold over the anomaly that caused them."""
    state["joint_peak"] = min(state["joint_peak"], (1 + state["joint_excess"]) / JOINT_HEADROOM)
    for sensor_state in sensor_states:
        for test in range(TEST_COUNT):
            for side in range(2):
                max_peak = max(sensor_state["excess"][test, side], MAX_REPORTED_EXCESS)
                sensor_state["held_peaks"][test, side] = min(sensor_state["held_peaks"][test, side], max_peak)
                sensor_state["peaks"][test, side] = min(sensor_state["peaks"][test, side], max_peak)
