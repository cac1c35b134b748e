"""The score of one reading: the higher of the joint score and the sensor tests, and its grade below the threshold."""

import math

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel
from worker.monitoring.model.linear_algebra import multiply_vector_matrix
from worker.monitoring.model.score_parameters import (
    CURRENT,
    MOVING_AVERAGE,
    NEIGHBOUR_DISTANCE,
    RAW_INCDGOF,
)
from worker.monitoring.model.sensor_thresholds import JUMP, NOISE, UPPER
from worker.monitoring.scoring.baseline import is_offset_present
from worker.monitoring.scoring.detector_arrays import JOINT, Detections, DetectorInput
from worker.monitoring.scoring.detector_parameters import DetectorParameters, Workspace
from worker.monitoring.scoring.detector_state import RECENT_VALUE_COUNT
from worker.monitoring.scoring.features import DIST_K_COLUMN, GAIN_COLUMN, INCDGOF_COLUMN
from worker.monitoring.scoring.joint_score import combine_components, compute_joint_score, find_max_z_score
from worker.monitoring.scoring.sensor_tests import run_sensor_tests
from worker.monitoring.scoring.watermark import RESET, SAME_INTERVAL
from worker.readings import Float64Array

RELATIVE_COMPENSATION_ERROR = 0.12
GAIN_TIME_CONSTANT = 32.0  # readings
DISTANCE_TIME_CONSTANT = 20.0  # readings
# Bounds on dist_k relative to its median.
MIN_DISTANCE = 0.05
MAX_GRADED_DISTANCE = 100.0
ACTIVITY_TIME_CONSTANT = 60.0  # readings
ACTIVITY_EXPONENT = 1.5
# Activity is in units of a sensor's healthy noise peak, plus a floor in standard deviations.
ACTIVITY_NOISE_FLOOR = 0.05
MIN_ACTIVITY = 0.02
TYPICAL_ACTIVITY = 0.3
MAX_SENSOR_ACTIVITY = 3.0
MAX_LINEAR_GRADE = 0.7  # higher grades are compressed so that they stay below 1


@inline_kernel
def score_reading(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    window: Float64Array,
    readings: DetectorInput,
    row: int,
    elapsed: float,
    detections: Detections,
    workspace: Workspace,
) -> tuple[bool, bool, bool]:
    """Write the higher of the joint score and the sensor tests' to `detections`, with what explains it.

    Returns whether the compensated reading was scored, whether a sensor test alarms, and whether it is a duplicate.
    Leaves in `workspace.vectors[3]` the part of the residual that was not scored.
    """
    missing_mask = readings.missing_mask[row]
    omitted_mask = workspace.omitted_mask
    features = readings.features[row]
    compensated_features = readings.compensated_features[row]
    distance = features[DIST_K_COLUMN] / features[GAIN_COLUMN]
    is_present = is_offset_present(
        state, distance, compensated_features[DIST_K_COLUMN] / compensated_features[GAIN_COLUMN]
    )
    features = compensated_features if is_present else features
    gain = detections.gains[row] = features[GAIN_COLUMN]
    state["excess_gain"] += (gain - 1 - state["excess_gain"]) / GAIN_TIME_CONSTANT
    residuals = detections.residuals[row]
    for sensor in range(residuals.shape[1]):
        residuals[CURRENT, sensor] = features[sensor]
        omitted_mask[sensor] = missing_mask[sensor]
    scaled_values = workspace.vectors[0]
    multiply_vector_matrix(readings.points[row], parameters.inverse_whitening, scaled_values)
    for sensor, sensor_state in enumerate(sensor_states):
        omitted_mask[sensor] |= sensor_state["is_excluded"] and is_present
        detections.baselines[row, sensor] = sensor_state["baseline"]
        detections.compensations[row, sensor] = sensor_state["compensation"] * is_present
        residuals[CURRENT, sensor] -= sensor_state["baseline"] / parameters.scale[sensor]
        scaled_values[sensor] -= detections.compensations[row, sensor] / parameters.scale[sensor]

    _discount_compensation_error(parameters, sensor_states, is_present, gain, residuals[CURRENT], workspace.vectors[3])

    components = detections.components[row]
    components[NEIGHBOUR_DISTANCE] = features[DIST_K_COLUMN]
    components[RAW_INCDGOF] = features[INCDGOF_COLUMN]
    continuity = readings.continuity[row]
    raw_score, top_sensor = compute_joint_score(
        parameters.joint, parameters.scale, window, continuity, omitted_mask, residuals, components, workspace, False
    )
    state["joint_peak"] = max(state["joint_peak"], raw_score / parameters.joint_threshold)
    score = raw_score / parameters.joint_threshold / (1 + state["joint_excess"])
    test_score, test_sensor, test, is_duplicate = run_sensor_tests(
        parameters,
        sensor_states,
        scaled_values,
        missing_mask,
        continuity,
        elapsed,
        state["tier"] > 0,
        detections.value_scores[row],
        workspace,
    )
    is_joint = score >= test_score
    detections.scores[row] = score if is_joint else test_score
    detections.top_sensors[row] = top_sensor if is_joint else test_sensor
    detections.tests[row] = JOINT if is_joint else test
    if not is_joint and test == JUMP:
        detections.jump_sizes[row] = (
            sensor_states[test_sensor]["recent_values"][0] - sensor_states[test_sensor]["anchor"]
        )
    return is_present, test_score > 1, is_duplicate


@inline_kernel
def _discount_compensation_error(
    parameters: DetectorParameters,
    sensor_states: NDArray[np.void],
    is_present: bool,
    gain: float,
    residual: Float64Array,
    discounts: Float64Array,
) -> None:
    """Move from `residual` (m,) to `discounts` (m,) what an offset that varies with the load could account for."""
    precision = parameters.joint.precision[CURRENT]
    for sensor, sensor_state in enumerate(sensor_states):
        discounts[sensor] = 0.0
        if is_present and sensor_state["compensation"]:
            weighted_residual = 0.0
            for other in range(len(residual)):
                weighted_residual += precision[sensor, other] * residual[other]
            tolerance = (
                RELATIVE_COMPENSATION_ERROR * abs(sensor_state["compensation"]) / parameters.scale[sensor] * gain
            )
            discounts[sensor] = min(max(weighted_residual / precision[sensor, sensor], -tolerance), tolerance)
            residual[sensor] -= discounts[sensor]


@inline_kernel
def find_most_deviating_sensor(
    parameters: DetectorParameters,
    sensor_states: NDArray[np.void],
    readings: DetectorInput,
    row: int,
    detections: Detections,
    workspace: Workspace,
) -> int:
    """Return the sensor that deviates most from the model, counting the offsets that the alarm allows for."""
    deviations, weighted_deviations = workspace.vectors[0], workspace.vectors[1]
    for sensor, sensor_state in enumerate(sensor_states):
        offset = detections.baselines[row, sensor] + detections.compensations[row, sensor]
        deviations[sensor] = detections.residuals[row, MOVING_AVERAGE, sensor] + offset / parameters.scale[sensor]
        if sensor_state["is_excluded"] and not readings.missing_mask[row, sensor]:
            deviations[sensor] = readings.features[row, sensor]
    precision = parameters.joint.precision[MOVING_AVERAGE]
    multiply_vector_matrix(deviations, precision, weighted_deviations)
    return find_max_z_score(weighted_deviations, precision, readings.missing_mask[row])[1]


@inline_kernel
def grade_score(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    score: float,
    features: Float64Array,
    components: Float64Array,
    continuity: int,
) -> float:
    """Return the published score. Up to 1 it grades how unusual the asset is, including what is allowed for.

    The alarm's own score is a poor grade there: it is the maximum of many tests, and blind to a settled deviation.
    """
    median_distance = max(parameters.joint.component_medians[NEIGHBOUR_DISTANCE], MIN_DISTANCE)
    log_distance = math.log(min(max(features[DIST_K_COLUMN] / median_distance, MIN_DISTANCE), MAX_GRADED_DISTANCE))
    if continuity == RESET:
        state["mean_log_distance"] = state["mean_log_activity"] = 0.0
    if continuity != SAME_INTERVAL:
        state["mean_log_distance"] += (log_distance - state["mean_log_distance"]) / DISTANCE_TIME_CONSTANT
        log_activity = math.log(_measure_activity(parameters, sensor_states))
        state["mean_log_activity"] += (log_activity - state["mean_log_activity"]) / ACTIVITY_TIME_CONSTANT
    if score > 1:
        return score
    joint_score = combine_components(parameters.joint, components) / parameters.joint_threshold
    slow_factor = math.exp(state["mean_log_distance"] + ACTIVITY_EXPONENT * state["mean_log_activity"])
    grade = math.sqrt(joint_score * parameters.median_score * slow_factor)
    if grade > MAX_LINEAR_GRADE:
        grade = 1 - (1 - MAX_LINEAR_GRADE) * MAX_LINEAR_GRADE / grade
    return max(grade, score**8)


@inline_kernel
def _measure_activity(parameters: DetectorParameters, sensor_states: NDArray[np.void]) -> float:
    """Return the mean distance of the sensors from their preceding values, relative to TYPICAL_ACTIVITY.

    Each sensor's term is clipped, so this responds to an upset of many sensors and not to one erratic sensor.
    """
    total_activity = 0.0
    sensor_count = 0
    for sensor, sensor_state in enumerate(sensor_states):
        if sensor_state["value_count"] == RECENT_VALUE_COUNT:
            values = sensor_state["recent_values"]
            change = 0.0
            for age in range(1, RECENT_VALUE_COUNT):
                change += values[0] - values[age]
            noise = parameters.thresholds.peaks[sensor, NOISE, UPPER] + ACTIVITY_NOISE_FLOOR * parameters.scale[sensor]
            total_activity += min(abs(change) / (RECENT_VALUE_COUNT - 1) / noise, MAX_SENSOR_ACTIVITY)
            sensor_count += 1
    return (total_activity / sensor_count + MIN_ACTIVITY) / TYPICAL_ACTIVITY if sensor_count else 1.0
