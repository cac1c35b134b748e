"""The joint score of all sensors: a weighted sum of statistics of the current and recent residuals."""

import numpy as np

from detectors.jit.decorators import inline_kernel
from detectors.jit.simd import FLOAT64_LANES, broadcast, make_prefix_mask, masked_load, masked_store
from worker.monitoring.model.linear_algebra import (
    compute_dot_product,
    impute_conditional_mean,
    multiply_vector_matrix,
)
from worker.monitoring.model.score_parameters import (
    AVERAGED_COMPONENT_COUNT,
    BOUNDED_INCDGOF,
    CURRENT,
    INNOVATION,
    INNOVATION_NORM,
    MAX_MEAN_Z_SCORE,
    MAX_Z_SCORE,
    MEAN_RESIDUAL_NORM,
    MOVING_AVERAGE,
    RAW_INCDGOF,
    ScoreParameters,
)
from worker.monitoring.scoring.detector_parameters import Workspace
from worker.monitoring.scoring.watermark import RESET, SAME_INTERVAL, SKIPPED_INTERVALS
from worker.readings import BoolArray, Float64Array

# The moving average is a finite impulse response filter, so a fault has no effect this many readings after it ends.
WINDOW_LENGTH = 10
PREVIOUS_RESIDUAL_ROW = WINDOW_LENGTH


def create_window(monitored_count: int) -> Float64Array:
    """Return an empty window, shape (WINDOW_LENGTH + 1, m + AVERAGED_COMPONENT_COUNT).

    Row 0 is the newest. A row holds a residual, then the averaged components minus their medians. Residuals are in
    sensor units, so that they stay valid under a new model. PREVIOUS_RESIDUAL_ROW is the input of the AR(1) prediction.
    """
    window = np.zeros((WINDOW_LENGTH + 1, monitored_count + AVERAGED_COMPONENT_COUNT))
    window[PREVIOUS_RESIDUAL_ROW] = np.nan
    return window


@inline_kernel
def compute_joint_score(
    parameters: ScoreParameters,
    scale: Float64Array,
    window: Float64Array,
    continuity: int,
    missing_mask: BoolArray,
    residuals: Float64Array,
    components: Float64Array,
    workspace: Workspace,
    is_weighted: bool,
) -> tuple[float, int]:
    """Advance `window` over one reading, and return its raw joint score and the sensor with the greatest z-score.

    `scale[:m]` converts a residual to sensor units. On entry, `residuals[CURRENT]` (m,) holds the reading's residual,
    and `components` its NEIGHBOUR_DISTANCE and RAW_INCDGOF. On return, both arrays are complete, with missing values
    imputed, and `workspace.weighted_residuals` holds each variant times its precision matrix. With `is_weighted`, it
    already does on entry: training computes those products for all rows at once.
    """
    monitored_count = len(parameters.autocorrelation)
    precision = parameters.precision
    medians = parameters.component_medians
    weighted = workspace.weighted_residuals
    window_row = workspace.window_row
    undefined_mask = workspace.mask
    residual = residuals[CURRENT]
    mean_residual = residuals[MOVING_AVERAGE]
    innovation = residuals[INNOVATION]
    has_missing = False
    for sensor in range(monitored_count):
        has_missing |= missing_mask[sensor]
    if has_missing:
        impute_conditional_mean(residual, missing_mask, precision[CURRENT], workspace.matrix)

    innovation_z_score = 0.0
    innovation_sensor = -1
    components[INNOVATION_NORM] = medians[INNOVATION_NORM]
    undefined_count = _compute_innovation(
        parameters, scale, window[PREVIOUS_RESIDUAL_ROW], residual, missing_mask, innovation, undefined_mask
    )
    if undefined_count < monitored_count:
        impute_conditional_mean(innovation, undefined_mask, precision[INNOVATION], workspace.matrix)
        if not is_weighted:
            multiply_vector_matrix(innovation, precision[INNOVATION], weighted[INNOVATION])
        components[INNOVATION_NORM] = _compute_norm(innovation, weighted[INNOVATION])
        innovation_z_score, innovation_sensor = find_max_z_score(
            weighted[INNOVATION], precision[INNOVATION], undefined_mask
        )
    components[BOUNDED_INCDGOF] = components[RAW_INCDGOF] / (1 + components[RAW_INCDGOF])

    for sensor in range(monitored_count):
        window_row[sensor] = residual[sensor] * scale[sensor]
    for component in range(AVERAGED_COMPONENT_COUNT):
        window_row[monitored_count + component] = components[component] - medians[component]
    _update_moving_average(window, window_row, continuity)
    for sensor in range(monitored_count):
        mean_residual[sensor] = window_row[sensor] / scale[sensor]
    for component in range(AVERAGED_COMPONENT_COUNT):
        components[component] = window_row[monitored_count + component] + medians[component]
    if has_missing:
        impute_conditional_mean(mean_residual, missing_mask, precision[MOVING_AVERAGE], workspace.matrix)

    if not is_weighted:
        multiply_vector_matrix(mean_residual, precision[MOVING_AVERAGE], weighted[MOVING_AVERAGE])
        multiply_vector_matrix(residual, precision[CURRENT], weighted[CURRENT])
    components[MEAN_RESIDUAL_NORM] = _compute_norm(mean_residual, weighted[MOVING_AVERAGE])
    mean_z_score, mean_sensor = find_max_z_score(weighted[MOVING_AVERAGE], precision[MOVING_AVERAGE], missing_mask)
    current_z_score, current_sensor = find_max_z_score(weighted[CURRENT], precision[CURRENT], missing_mask)
    components[MAX_MEAN_Z_SCORE] = mean_z_score
    components[MAX_Z_SCORE] = current_z_score
    if innovation_z_score > max(current_z_score, mean_z_score):
        top_sensor = innovation_sensor
    else:
        top_sensor = current_sensor if current_z_score > mean_z_score else mean_sensor

    return combine_components(parameters, components), top_sensor


@inline_kernel
def combine_components(parameters: ScoreParameters, components: Float64Array) -> float:
    """Return the raw joint score of one reading's `components`."""
    weighted_sum = 0.0
    for component in range(MAX_Z_SCORE):
        weighted_sum += parameters.weights[component] * components[component]
    return float(max(weighted_sum, parameters.weights[MAX_Z_SCORE] * components[MAX_Z_SCORE]))


@inline_kernel
def discard_stale_rows(window: Float64Array, continuity: int) -> None:
    """Clear the whole window on RESET, and only the previous residual on SKIPPED_INTERVALS."""
    first_row = 0 if continuity == RESET else WINDOW_LENGTH if continuity == SKIPPED_INTERVALS else WINDOW_LENGTH + 1
    for row in range(first_row, WINDOW_LENGTH + 1):
        for column in range(window.shape[1]):
            window[row, column] = np.nan if row == PREVIOUS_RESIDUAL_ROW else 0.0


@inline_kernel
def _update_moving_average(window: Float64Array, window_row: Float64Array, continuity: int) -> None:
    """Push `window_row` into `window`, and overwrite it with the linearly weighted moving average.

    A SAME_INTERVAL reading replaces row 0 instead of shifting the rows.
    """
    column_count = len(window_row)
    monitored_count = column_count - AVERAGED_COMPONENT_COUNT
    is_duplicate = True
    for sensor in range(monitored_count):
        is_duplicate &= window_row[sensor] == window[0, sensor]
    for sensor in range(monitored_count if is_duplicate else 0):
        window[0, sensor] = 0.0  # a duplicated noise sample is not evidence of a shift
    for start in range(0, column_count, FLOAT64_LANES):
        lane_mask = make_prefix_mask(column_count - start)
        value = masked_load(window_row, start, lane_mask)
        total = broadcast(0.0)
        for age in range(WINDOW_LENGTH):
            total = total + float(WINDOW_LENGTH - age) * value
            older_value = masked_load(window, (age + (continuity == SAME_INTERVAL)) * column_count + start, lane_mask)
            masked_store(window, age * column_count + start, lane_mask, value)
            value = older_value
        masked_store(window_row, start, lane_mask, total * (2 / (WINDOW_LENGTH * (WINDOW_LENGTH + 1))))


@inline_kernel
def _compute_innovation(
    parameters: ScoreParameters,
    scale: Float64Array,
    previous_residual: Float64Array,
    residual: Float64Array,
    missing_mask: BoolArray,
    innovation: Float64Array,
    undefined_mask: BoolArray,
) -> int:
    """Write the AR(1) prediction error of `residual` to `innovation`, and return the number of undefined entries.

    `undefined_mask` is set where either residual is missing. `previous_residual` is overwritten with `residual`.
    """
    undefined_count = 0
    for sensor in range(len(residual)):
        error = residual[sensor] - parameters.autocorrelation[sensor] * previous_residual[sensor] / scale[sensor]
        undefined_mask[sensor] = missing_mask[sensor] | np.isnan(error)
        # A return to the expected value has a large prediction error, but is not anomalous.
        max_error = abs(residual[sensor]) + parameters.residual_std[sensor]
        innovation[sensor] = error if abs(error) <= max_error else residual[sensor]
        innovation[sensor] = 0.0 if undefined_mask[sensor] else innovation[sensor]
        previous_residual[sensor] = np.nan if missing_mask[sensor] else residual[sensor] * scale[sensor]
        undefined_count += undefined_mask[sensor]
    return undefined_count


@inline_kernel
def _compute_norm(residual: Float64Array, weighted_residual: Float64Array) -> float:
    """Return the Mahalanobis norm of `residual`, given its product with the precision matrix."""
    return float(np.sqrt(abs(compute_dot_product(residual, weighted_residual))))


@inline_kernel
def find_max_z_score(
    weighted_residual: Float64Array, precision: Float64Array, missing_mask: BoolArray
) -> tuple[float, int]:
    """Return the greatest absolute z-score of a sensor conditional on the others, and that sensor's index."""
    max_square = -1.0
    top_sensor = -1
    for sensor in range(len(precision)):
        weighted = weighted_residual[sensor]
        square = -1.0 if missing_mask[sensor] else weighted * weighted / precision[sensor, sensor]
        top_sensor = sensor if square > max_square else top_sensor
        max_square = max(square, max_square)
    return np.sqrt(max(max_square, 0.0)), top_sensor
