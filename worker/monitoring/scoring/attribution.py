"""Conditional residuals, and which sensor causes one: a fault in one sensor also moves those that it predicts."""

import numpy as np

from detectors.jit.decorators import inline_kernel
from worker.monitoring.model.linear_algebra import multiply_vector_matrix
from worker.monitoring.model.score_parameters import CURRENT
from worker.monitoring.scoring.detector_parameters import DetectorParameters
from worker.readings import Float64Array

MIN_EXPLAINED_FRACTION = 0.3
MAX_ABSORBING_RESIDUAL = 3.0  # in standard deviations of the conditional residual


@inline_kernel
def compute_conditional_offsets(parameters: DetectorParameters, scaled: Float64Array, offsets: Float64Array) -> None:
    """Write to `offsets` (m,), in sensor units, each of the `scaled` residuals (m,) less what the others imply."""
    precision = parameters.joint.precision[CURRENT]
    multiply_vector_matrix(scaled, precision, offsets)
    for sensor in range(len(offsets)):
        offsets[sensor] *= parameters.scale[sensor] / precision[sensor, sensor]


def estimate_offset(residual: float, response: float, residual_std: float) -> float:
    """Return the offset in a sensor's values that gives it the conditional `residual`.

    The neighbours absorb all but `response` of an offset, until it leaves the range of the reference.
    """
    absorbing_residual = MAX_ABSORBING_RESIDUAL * residual_std
    return residual + min(max(residual, -absorbing_residual), absorbing_residual) * (1 / response - 1)


_estimate_offset = inline_kernel(estimate_offset)


@inline_kernel
def convert_to_offset(parameters: DetectorParameters, state: np.void, sensor: int, residual: float) -> float:
    """Return `estimate_offset` of a residual that includes the recent gain."""
    residual_std = parameters.scale[sensor] / np.sqrt(parameters.joint.precision[CURRENT, sensor, sensor])
    offset = _estimate_offset(residual, parameters.thresholds.responses[sensor], residual_std)
    return float(offset / (1 + state["excess_gain"]))


@inline_kernel
def find_cause(parameters: DetectorParameters, offsets: Float64Array, affected: int, weights: Float64Array) -> int:
    """Return the sensor that best explains the conditional residual of `affected`, which may be that sensor itself.

    `offsets` (m,) are conditional residuals in sensor units. Among the sensors whose correction would remove most of
    that residual, the result has the greatest z-score times `1 + weights`.
    """
    precision = parameters.joint.precision[CURRENT]
    affected_offset = offsets[affected] / parameters.scale[affected]
    cause = affected
    max_test_statistic = 0.0
    for sensor in range(len(offsets)):
        offset = offsets[sensor] / parameters.scale[sensor]
        explained_offset = offset * precision[affected, sensor] / precision[affected, affected]
        test_statistic = offset * offset * precision[sensor, sensor] * (1 + weights[sensor]) ** 2
        if explained_offset / affected_offset > MIN_EXPLAINED_FRACTION and test_statistic > max_test_statistic:
            cause = sensor
            max_test_statistic = test_statistic
    return cause
