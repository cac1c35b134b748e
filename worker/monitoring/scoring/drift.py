"""Drift: which sensors have a lasting offset from the model, or keep exceeding their trained thresholds."""

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel
from worker.monitoring.model.linear_algebra import impute_conditional_mean
from worker.monitoring.model.score_parameters import CURRENT
from worker.monitoring.model.sensor_thresholds import RANGE, TEST_COUNT
from worker.monitoring.scoring.attribution import compute_conditional_offsets, convert_to_offset, find_cause
from worker.monitoring.scoring.baseline import BLOCK_DURATION
from worker.monitoring.scoring.detector_parameters import DetectorParameters, Workspace
from worker.monitoring.scoring.envelopes import LARGE_EXCESS, get_peak_level
from worker.readings import Float64Array

CLEARING_FRACTION = 0.5  # of its limit, under which an offset has gone
COMPENSATION_TOLERANCE = 0.25  # of the detectable offset: each change of a compensation costs a search
LARGE_DRIFT_FACTOR = 3.5  # an offset of this many limits is a process fault while it grows
ABSENCE_SETTLING_COUNT = 2.0  # settling times without their offsets that end the compensations
RISE_FACTOR = 1.15
MIN_RISE_COUNT = 3  # consecutive rises of an offset by RISE_FACTOR that make it growing
RISE_TIMEOUT_FACTOR = 2.5  # growth has ended once the next rise takes this many times as long as the last
MAX_RISE_DURATION = 8.0  # in time constants of the trend

# The rows of a drift summary (3, m). The score is 0 for a sensor that is not drifting, and otherwise above 1.
DRIFT_SCORE, DRIFT_OFFSET, DRIFT_TREND = range(3)


@inline_kernel
def update_drift(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    has_settled: bool,
    summary: Float64Array,
    workspace: Workspace,
) -> bool:
    """Update the drifting sensors after the baseline has changed, and fill `summary` (3, m).

    Returns whether the drift episode needs a review: the set of sensors has changed, or time has passed.
    """
    offsets = summary[DRIFT_OFFSET]
    was_drifting = state["drift_score"] > 0
    was_growing = state["growth_score"] > 1
    has_changed = has_settled and was_drifting
    # A sensor that is quiet only because its thresholds were widened has not recovered.
    deviating_state = sensor_states[state["deviating_sensor"]]
    if has_settled and (state["joint_excess"] > 0 or _exceeds_trained_threshold(deviating_state)):
        renew_instability(parameters, deviating_state)
    _measure_offsets(parameters, state, sensor_states, offsets, workspace)
    for _ in range(len(sensor_states)):
        sensor = _find_new_drift(parameters, sensor_states, offsets, has_settled, workspace)
        if sensor < 0:
            break
        sensor_states[sensor]["drift_limit"] = min(parameters.thresholds.drift_limits[sensor], abs(offsets[sensor]))
        _measure_offsets(parameters, state, sensor_states, offsets, workspace)
        has_changed = True

    scaled_trends = workspace.vectors[0]
    for sensor, sensor_state in enumerate(sensor_states):
        trend = sensor_state["baseline"] + sensor_state["compensation"] - sensor_state["lagged_offset"]
        scaled_trends[sensor] = trend / parameters.scale[sensor]
    compute_conditional_offsets(parameters, scaled_trends, summary[DRIFT_TREND])
    state["drift_score"] = state["growth_score"] = 0.0
    for sensor, sensor_state in enumerate(sensor_states):
        has_changed |= _end_drift_if_gone(parameters, state, sensor_state, offsets[sensor])
        score = (
            abs(offsets[sensor]) / parameters.thresholds.drift_limits[sensor] if sensor_state["drift_limit"] else 0.0
        )
        is_drifting = sensor_state["drift_limit"] > 0 or sensor_state["unstable_duration"] > 0
        summary[DRIFT_SCORE, sensor] = max(score, np.nextafter(1.0, 2.0)) if is_drifting else 0.0
        state["drift_score"] = max(state["drift_score"], summary[DRIFT_SCORE, sensor])
        growth_score = score / LARGE_DRIFT_FACTOR
        # With what the baseline has yet to absorb, its convergence on a step does not look like growth.
        lag = convert_to_offset(parameters, state, sensor, sensor_state["means"][-1])
        is_growing = _track_growth(parameters, sensor_state, abs(offsets[sensor] + lag), state["scored_duration"])
        if is_growing and growth_score > max(state["growth_score"], 1.0):
            state["growth_score"] = growth_score
            state["growth_sensor"] = sensor

    state["has_settled"] |= has_settled or (was_growing and state["growth_score"] <= 1 and state["tier"] > 0)
    is_drifting = state["drift_score"] > 0
    if was_drifting and not is_drifting:
        state["joint_excess"] = 0.0
    state["drift_review_duration"] += BLOCK_DURATION
    is_due = is_drifting and state["drift_review_duration"] >= parameters.time_scales.baseline / 2
    if has_changed or is_due or is_drifting != was_drifting:
        state["drift_review_duration"] = 0.0
        return True
    return False


@inline_kernel
def renew_instability(parameters: DetectorParameters, sensor_state: np.void) -> None:
    """Keep the sensor in drift for a time. An excluded one is tested less, so it must stay calm for longer."""
    time_scales = parameters.time_scales
    sensor_state["unstable_duration"] = max(time_scales.settling, time_scales.trend / 2 * sensor_state["is_excluded"])


@inline_kernel
def _track_growth(parameters: DetectorParameters, sensor_state: np.void, offset: float, time: float) -> bool:
    """Return whether the magnitude `offset` keeps rising. Each rise sets the next one's timeout, so any rate counts."""
    time_scales = parameters.time_scales
    if not sensor_state["drift_limit"]:
        sensor_state["record_offset"] = sensor_state["rise_count"] = 0
    elif offset > RISE_FACTOR * sensor_state["record_offset"]:
        duration = time - sensor_state["record_time"]
        is_consecutive = duration < MAX_RISE_DURATION * time_scales.trend
        sensor_state["rise_count"] = sensor_state["rise_count"] + 1 if is_consecutive else 1
        sensor_state["growth_end_time"] = time + max(RISE_TIMEOUT_FACTOR * duration, time_scales.settling)
        sensor_state["record_offset"] = offset
        sensor_state["record_time"] = time
    if sensor_state["rise_count"] >= MIN_RISE_COUNT and time > sensor_state["growth_end_time"]:
        sensor_state["rise_count"] = 1
    return bool(sensor_state["rise_count"] >= MIN_RISE_COUNT)


@inline_kernel
def _exceeds_trained_threshold(sensor_state: np.void) -> bool:
    """The range counts only for an excluded sensor, since the level of any other is measured as an offset."""
    return get_peak_level(sensor_state, RANGE if sensor_state["is_excluded"] else RANGE + 1, TEST_COUNT) > 1


@inline_kernel
def _measure_offsets(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    offsets: Float64Array,
    workspace: Workspace,
) -> None:
    """Write each sensor's offset to `offsets` (m,), conditional on the sensors that are not drifting.

    An offset between 0 and the accepted one counts as none.
    """
    scaled = workspace.vectors[0]
    for sensor, sensor_state in enumerate(sensor_states):
        scaled[sensor] = sensor_state["baseline"] / parameters.scale[sensor]
        workspace.mask[sensor] = sensor_state["drift_limit"] > 0
    impute_conditional_mean(scaled, workspace.mask, parameters.joint.precision[CURRENT], workspace.matrix)
    compute_conditional_offsets(parameters, scaled, offsets)
    for sensor, sensor_state in enumerate(sensor_states):
        if workspace.mask[sensor]:
            offsets[sensor] = sensor_state["baseline"] - scaled[sensor] * parameters.scale[sensor]
        offset = convert_to_offset(parameters, state, sensor, offsets[sensor]) + sensor_state["compensation"]
        accepted_offset = sensor_state["accepted_offset"]
        offsets[sensor] = offset - min(max(offset, min(accepted_offset, 0.0)), max(accepted_offset, 0.0))


@inline_kernel
def update_compensations(
    parameters: DetectorParameters, state: np.void, sensor_states: NDArray[np.void], workspace: Workspace
) -> bool:
    """Move what has accumulated in a drifting sensor's baseline to its compensation. Returns whether any changed."""
    if state["absence_duration"] > ABSENCE_SETTLING_COUNT * parameters.time_scales.settling:
        state["absence_duration"] = state["distance_advantage"] = 0.0
        for sensor_state in sensor_states:
            sensor_state["lagged_offset"] -= sensor_state["compensation"]
            sensor_state["compensation"] = sensor_state["accepted_offset"] = 0.0
        return True
    scaled, offsets = workspace.vectors[0], workspace.vectors[1]
    for sensor, sensor_state in enumerate(sensor_states):
        scaled[sensor] = sensor_state["baseline"] / parameters.scale[sensor]
    compute_conditional_offsets(parameters, scaled, offsets)
    for sensor, sensor_state in enumerate(sensor_states):
        tolerance = COMPENSATION_TOLERANCE * parameters.detectable_offsets[sensor]
        compensation = sensor_state["compensation"]
        if sensor_state["is_excluded"] and not sensor_state["unstable_duration"]:
            sensor_state["is_excluded"] = False
            return True
        # One sensor changes at a time, since each change moves the conditional offsets of the others.
        if sensor_state["drift_limit"] or abs(compensation) > parameters.detectable_offsets[sensor]:
            if abs(offsets[sensor]) > tolerance:
                sensor_state["compensation"] += convert_to_offset(parameters, state, sensor, offsets[sensor])
                sensor_state["baseline"] -= offsets[sensor]
                return True
        elif compensation:
            sensor_state["compensation"] = 0.0
            sensor_state["baseline"] += compensation * parameters.thresholds.responses[sensor]
            return True
    return False


@inline_kernel
def _find_new_drift(
    parameters: DetectorParameters,
    sensor_states: NDArray[np.void],
    offsets: Float64Array,
    has_settled: bool,
    workspace: Workspace,
) -> int:
    """Return the sensor that causes the greatest offset beyond a limit among those not yet drifting, or -1."""
    candidate_offsets = workspace.vectors[1]
    weights = workspace.vectors[2]
    affected = -1
    max_score = 1.0
    for sensor, sensor_state in enumerate(sensor_states):
        limit = parameters.thresholds.drift_limits[sensor]
        is_candidate = not sensor_state["drift_limit"] and limit < np.inf
        candidate_offsets[sensor] = offsets[sensor] * is_candidate
        weights[sensor] = sensor_state["trigger_age"] > 0
        # An offset that has paged must not vanish because it is just under the limit.
        if has_settled and sensor_state["trigger_age"] > 0 and sensor_state["compensation"]:
            limit *= CLEARING_FRACTION
        score = abs(candidate_offsets[sensor]) / limit
        if score > max_score:
            affected = sensor
            max_score = score
    return find_cause(parameters, candidate_offsets, affected, weights) if affected >= 0 else -1


@inline_kernel
def _end_drift_if_gone(parameters: DetectorParameters, state: np.void, sensor_state: np.void, offset: float) -> bool:
    """Return whether the sensor has stopped drifting. Its thresholds then narrow, so that a recurrence pages again."""
    if not (sensor_state["drift_limit"] or sensor_state["unstable_duration"]):
        return False
    if abs(offset) < CLEARING_FRACTION * sensor_state["drift_limit"]:
        sensor_state["drift_limit"] = 0.0
    if sensor_state["unstable_duration"]:
        sensor_state["unstable_duration"] = max(sensor_state["unstable_duration"] - BLOCK_DURATION, 0.0)
        if _exceeds_trained_threshold(sensor_state) or state["joint_peak"] > 1:
            renew_instability(parameters, sensor_state)
    if sensor_state["drift_limit"] or sensor_state["unstable_duration"]:
        return False
    for test in range(TEST_COUNT):
        for side in range(2):
            max_excess = max(sensor_state["held_peaks"][test, side], sensor_state["peaks"][test, side], LARGE_EXCESS)
            sensor_state["excess"][test, side] = min(sensor_state["excess"][test, side], max_excess)
    return True
