"""Detection of sensors whose level changes gradually throughout the history."""

import numpy as np

from worker.monitoring.profiling.scaling import RIDGE, compute_covariance
from worker.readings import Float64Array

SEGMENT_COUNT = 16
# The between-segment fractions of a sensor's variance at which its trend variance is 0 and is the maximum.
BETWEEN_SEGMENT_FRACTION_BOUNDS = (0.2, 0.75)
MODE_CHANGE_FRACTION = 0.8  # a step between consecutive segment means of this fraction of their range is not a trend


def estimate_trend_variance(scaled: Float64Array, max_variance: float = 10.0) -> Float64Array:
    """Return the additional variance (m,), up to `max_variance`, to allow for trends in `scaled` (n, m).

    A sensor has a trend only if both its value and its residual given the other sensors vary slowly.
    """
    if len(scaled) < 4 * SEGMENT_COUNT:
        return np.zeros(scaled.shape[1])
    covariance = compute_covariance(scaled)
    precision = np.linalg.inv(covariance + RIDGE * np.eye(len(covariance)))
    segment_means = np.array(
        [np.ones(len(segment)) @ segment / len(segment) for segment in np.array_split(scaled, SEGMENT_COUNT)]
    )
    between_segment_fraction = np.minimum(
        segment_means.var(0) / (covariance.diagonal() + 1e-9),
        (segment_means @ precision).var(0) / ((precision @ covariance @ precision).diagonal() + 1e-9),
    )
    is_gradual = np.abs(np.diff(segment_means, axis=0)).max(0) < MODE_CHANGE_FRACTION * np.ptp(segment_means, axis=0)
    trend_strength = np.interp(between_segment_fraction, BETWEEN_SEGMENT_FRACTION_BOUNDS, (0, 1))
    return np.asarray(max_variance * is_gradual * trend_strength**2)
