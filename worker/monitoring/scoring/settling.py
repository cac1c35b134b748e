"""Settling: a deviation that has lasted and stopped growing is allowed for, and continues as drift.

The time in alarm is divided into periods, and the mean deviation of each is compared with that of the one before. Once
it has stopped growing, a steady offset is compensated or an erratic sensor excluded, and a few short periods refine
that. The thresholds are then widened over whatever remains.
"""

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel
from worker.monitoring.model.sensor_thresholds import RANGE, SHIFT, TEST_COUNT
from worker.monitoring.scoring.attribution import compute_conditional_offsets, convert_to_offset, find_cause
from worker.monitoring.scoring.detector_parameters import DetectorParameters, Workspace
from worker.monitoring.scoring.drift import renew_instability
from worker.monitoring.scoring.envelopes import (
    cap_peaks,
    get_peak_level,
    widen_joint_threshold,
    widen_sensor_thresholds,
)
from worker.readings import Float64Array

REFINEMENT_DURATION = 16.0  # sample intervals
MAX_REFINEMENT_COUNT = 4
OVERSHOOT_DAMPING = 0.6  # of a refinement that reverses the previous one, which shows that the gain is too high
MAX_COMPENSATED_SENSORS = 3  # an upset of more sensors is not an offset
MIN_COMPENSATED_SHIFT = 0.7  # of the detectable offset
MAX_STEADY_VARIATION = 0.4  # the standard deviation of a steady offset, as a fraction of its mean, beyond its noise
MIN_ERRATIC_LEVEL = 1.0  # in margins above the trained peak
MIN_GROWING_SIZE = 2.0  # in detectable offsets
MIN_RELATIVE_GROWTH = 0.1  # from one period to the next

UNSETTLED, REFINING, SETTLED = range(3)


@inline_kernel
def restart_deviation(state: np.void, sensor_states: NDArray[np.void]) -> None:
    state["deviation_duration"] = state["refinement_count"] = 0
    state["has_undone_compensation"] = False
    _start_period(state, sensor_states)


@inline_kernel
def record_deviating_reading(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    deviations: Float64Array,
    weight: float,
    elapsed: float,
    workspace: Workspace,
) -> int:
    """Advance over a reading in alarm. Returns REFINING if a compensation has changed, SETTLED or UNSETTLED.

    `deviations` is as for `update_baseline`. `weight` is 0 for a reading that does not show the deviation.
    """
    time_scales = parameters.time_scales
    state["deviation_duration"] += elapsed
    state["period_weight"] += weight
    for sensor, sensor_state in enumerate(sensor_states):
        sensor_state["period_sum"] += deviations[sensor] * weight
        sensor_state["period_square_sum"] += deviations[sensor] ** 2 * weight
    # Periods lengthen with the deviation, so that a steady ramp keeps a measurable growth.
    period_duration = min(max(state["period_start"] / 3, time_scales.settling / 2), time_scales.trend)
    is_refining = state["refinement_count"] > 0
    duration = state["deviation_duration"] - state["period_start"]
    if duration < (REFINEMENT_DURATION if is_refining else period_duration) or not (weight or is_refining):
        return UNSETTLED
    if state["refinement_count"] == 1 and state["period_weight"] < REFINEMENT_DURATION / 4:
        # The deviation has just ended, or an offset does not explain it. If it lasts, it settles without one.
        _undo_compensation(sensor_states)
        state["refinement_count"] = 0
        state["has_undone_compensation"] = True
        _start_period(state, sensor_states)
        return REFINING

    _mark_varying_sensors(parameters, state, sensor_states)
    is_growing = _measure_growth(parameters, state, sensor_states, workspace)
    steady_count = _find_steady_offsets(parameters, state, sensor_states, workspace)
    is_first_period = state["period_start"] == 0
    _start_period(state, sensor_states)
    if not is_refining and (is_first_period or is_growing):
        cap_peaks(state, sensor_states)  # the onset is no part of what settles
        return UNSETTLED
    is_steady = _can_compensate(state, steady_count)
    can_refine = state["refinement_count"] < MAX_REFINEMENT_COUNT
    if can_refine and is_steady:
        _compensate(parameters, state, sensor_states, workspace)
    elif not (can_refine and _exclude_erratic_sensors(parameters, sensor_states)):
        _settle(parameters, state, sensor_states)
        return SETTLED
    state["refinement_count"] += 1
    # Peaks that the compensation changes are measured again.
    state["joint_peak"] = 0.0
    for sensor_state in sensor_states:
        for test in range(0 if is_steady and sensor_state["compensation"] else SHIFT, TEST_COUNT):
            sensor_state["peaks"][test, :] = 0.0
        _restart_filters(sensor_state)
    return REFINING


@inline_kernel
def record_stopped_reading(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    elapsed: float,
    workspace: Workspace,
) -> int:
    """Advance over a reading in alarm with the asset off. Only a steady offset waits for the restart to settle."""
    state["deviation_duration"] += elapsed
    state["period_start"] += elapsed * (state["period_start"] > 0)
    if state["deviation_duration"] < parameters.time_scales.settling or state["refinement_count"]:
        return UNSETTLED
    if state["period_weight"] < REFINEMENT_DURATION / 2 and state["period_start"] > 0:
        steady_count = state["steady_count"]
    else:
        _mark_varying_sensors(parameters, state, sensor_states)
        steady_count = _find_steady_offsets(parameters, state, sensor_states, workspace)
    if _can_compensate(state, steady_count):
        return UNSETTLED
    _exclude_erratic_sensors(parameters, sensor_states)
    _settle(parameters, state, sensor_states)
    return SETTLED


@inline_kernel
def _can_compensate(state: np.void, steady_count: int) -> bool:
    return 0 < steady_count <= MAX_COMPENSATED_SENSORS and not state["has_undone_compensation"]


@inline_kernel
def _start_period(state: np.void, sensor_states: NDArray[np.void]) -> None:
    state["period_start"] = state["deviation_duration"]
    state["period_weight"] = 0.0
    for sensor_state in sensor_states:
        sensor_state["period_sum"] = sensor_state["period_square_sum"] = 0.0


@inline_kernel
def _mark_varying_sensors(parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void]) -> None:
    """Mark the sensors whose deviation in the period is no steady offset. Those that cannot drift never have one."""
    weight = max(state["period_weight"], 1.0)
    for sensor, sensor_state in enumerate(sensor_states):
        mean = sensor_state["period_sum"] / weight
        variance = sensor_state["period_square_sum"] / weight - mean**2
        noise = (
            parameters.joint.residual_std[sensor] * parameters.scale[sensor] / parameters.thresholds.responses[sensor]
        )
        sensor_state["is_varying"] = variance > (MAX_STEADY_VARIATION * mean) ** 2 + 2 * noise**2
        sensor_state["is_varying"] |= parameters.thresholds.drift_limits[sensor] == np.inf


@inline_kernel
def _measure_growth(
    parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void], workspace: Workspace
) -> bool:
    """Return whether a large conditional offset has grown significantly since the previous period."""
    scaled_means, offsets = workspace.vectors[0], workspace.vectors[1]
    for sensor, sensor_state in enumerate(sensor_states):
        scaled_means[sensor] = sensor_state["period_sum"] / max(state["period_weight"], 1.0) / parameters.scale[sensor]
    compute_conditional_offsets(parameters, scaled_means, offsets)
    is_growing = False
    for sensor, sensor_state in enumerate(sensor_states):
        is_large = abs(offsets[sensor]) > MIN_GROWING_SIZE * parameters.detectable_offsets[sensor]
        growth = 1 - sensor_state["previous_period_offset"] / offsets[sensor]
        is_growing |= is_large and growth > MIN_RELATIVE_GROWTH
        if is_large and state["period_start"] and not state["refinement_count"]:
            sensor_state["is_varying"] |= abs(growth) > 2 * MAX_STEADY_VARIATION
        sensor_state["previous_period_offset"] = offsets[sensor]
    return is_growing


@inline_kernel
def _find_steady_offsets(
    parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void], workspace: Workspace
) -> int:
    """Find the steady offsets that explain the period's mean, by greedy selection, and return how many there are.

    Leaves them in `workspace.vectors[2]`, as conditional residuals. The count is 0 if the largest one is not steady.
    """
    scaled_means, offsets, steady_offsets = workspace.vectors[0], workspace.vectors[1], workspace.vectors[2]
    weights = workspace.statistics[0]
    weight = max(state["period_weight"], 1.0)
    for sensor, sensor_state in enumerate(sensor_states):
        scaled_means[sensor] = sensor_state["period_sum"] / weight / parameters.scale[sensor]
        weights[sensor] = 3.0 if sensor_state["compensation"] else sensor_state["trigger_age"] > 0
        weights[sensor] *= not sensor_state["is_excluded"]
        steady_offsets[sensor] = 0.0
    state["steady_count"] = 0
    for _ in range(2 * MAX_COMPENSATED_SENSORS):
        compute_conditional_offsets(parameters, scaled_means, offsets)
        affected = -1
        max_size = MIN_COMPENSATED_SHIFT
        for sensor in range(len(sensor_states)):
            size = weights[sensor] * abs(offsets[sensor]) / parameters.detectable_offsets[sensor]
            if size > max_size:
                affected = sensor
                max_size = size
        if affected < 0:
            break
        cause = find_cause(parameters, offsets, affected, weights)
        if sensor_states[cause]["is_varying"]:
            break
        state["steady_count"] += steady_offsets[cause] == 0
        steady_offsets[cause] += offsets[cause]
        scaled_means[cause] -= offsets[cause] / parameters.scale[cause]
    return int(state["steady_count"])


@inline_kernel
def _compensate(
    parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void], workspace: Workspace
) -> None:
    """Add the offsets that `_find_steady_offsets` has found to the compensations."""
    for sensor, sensor_state in enumerate(sensor_states):
        # A return towards the model reduces the baseline. Compensating it would move the reading away again.
        residual = workspace.vectors[2, sensor]
        recovery = min(max(residual, min(-sensor_state["baseline"], 0.0)), max(-sensor_state["baseline"], 0.0))
        sensor_state["baseline"] += recovery
        offset = convert_to_offset(parameters, state, sensor, residual - recovery)
        if state["refinement_count"] and offset * sensor_state["compensation_step"] < 0:
            offset *= OVERSHOOT_DAMPING
        sensor_state["compensation"] += offset
        sensor_state["compensation_step"] = offset
        sensor_state["lagged_offset"] += 0.0 if sensor_state["rise_count"] else offset  # a first step is no trend


@inline_kernel
def _undo_compensation(sensor_states: NDArray[np.void]) -> None:
    for sensor_state in sensor_states:
        sensor_state["compensation"] -= sensor_state["compensation_step"]
        sensor_state["lagged_offset"] -= 0.0 if sensor_state["rise_count"] else sensor_state["compensation_step"]
        sensor_state["compensation_step"] = 0.0


@inline_kernel
def _exclude_erratic_sensors(parameters: DetectorParameters, sensor_states: NDArray[np.void]) -> bool:
    """Exclude the sensors that vary far beyond their history from the joint score. Return whether one was added."""
    free_count = len(sensor_states) // 2
    for sensor_state in sensor_states:
        free_count -= sensor_state["is_excluded"]
    has_changed = False
    for sensor_state in sensor_states:
        sensor_state["compensation_step"] = 0.0
        is_erratic = sensor_state["is_varying"] and get_peak_level(sensor_state, RANGE, SHIFT) > MIN_ERRATIC_LEVEL
        if free_count > 0 and is_erratic and sensor_state["trigger_age"] > 0 and not sensor_state["is_excluded"]:
            sensor_state["is_excluded"] = has_changed = True
            renew_instability(parameters, sensor_state)
            free_count -= 1
    return has_changed


@inline_kernel
def _settle(parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void]) -> None:
    widen_joint_threshold(state)
    for sensor_state in sensor_states:
        widen_sensor_thresholds(sensor_state)
        _restart_filters(sensor_state)
    state["learning_duration"] = 0.0
    restart_deviation(state, sensor_states)


@inline_kernel
def _restart_filters(sensor_state: np.void) -> None:
    sensor_state["means"][:] = 0.0
    sensor_state["jump_size"] = sensor_state["value_count"] = 0
