"""Detection of sustained shifts that are too small to show in a single row.

`residuals` are (rows, sensors), in standard deviations and time order. A segment is SEGMENT_LENGTH consecutive rows.
`healthy_bounds` (2, sensors) are the residuals that HEALTHY_TAIL_FRACTION of the healthy rows lie below and above.
"""

from collections.abc import Sequence

import numpy as np

from worker.monitoring.auditing.levels import Level, compute_sensor_novelty, remove_noise
from worker.readings import Float64Array

SEGMENT_LENGTH = 8
HEALTHY_TAIL_FRACTION = 0.002
GAUSSIAN_BOUND = 2.88  # the quantile of a standard normal distribution at 1 - HEALTHY_TAIL_FRACTION
MIN_SHIFT_LIMIT = 3.0  # standard deviations
HEALTHY_SHIFT_MARGIN = 1.4
# In standard deviations of a sensor's segment medians, by the window's row count: more rows reach further by chance.
NOISE_LIMIT_ROW_COUNTS = (500, 2000)
NOISE_LIMIT_FACTORS = (4.5, 7.0)
GAUSSIAN_MEDIAN_DIFFERENCE = 0.954  # the median of |x - y| for independent standard normal x and y
NOISE_SAMPLE_ROW_COUNT = 512


def fit_healthy_bounds(residuals: Float64Array) -> Float64Array:
    """Return the `healthy_bounds` of the healthy rows' `residuals`."""
    return np.quantile(residuals, [HEALTHY_TAIL_FRACTION, 1 - HEALTHY_TAIL_FRACTION], axis=0)


def compute_shift_factors(
    residuals: Float64Array, healthy_bounds: Float64Array, levels: Sequence[Level]
) -> Float64Array:
    """Return each value's factor (rows, sensors): above 1 if it contributes to a segment median beyond its limit."""
    medians = _compute_segment_medians(residuals)
    if not (np.abs(medians) > MIN_SHIFT_LIMIT).any():
        return np.zeros(residuals.shape)
    # A model's healthy rows are subsampled in time, so only the window shows which part of their spread is white
    # noise, which a median removes.
    white_noise_std = _estimate_noise_std(residuals, lag=1)
    low, high = HEALTHY_SHIFT_MARGIN * remove_noise(healthy_bounds, GAUSSIAN_BOUND * white_noise_std)
    # The lag is long enough for slow noise, yet few differences span the start of a fault.
    noise_std = _estimate_noise_std(medians, lag=len(medians) // 8 + 1)
    noise_limits = np.interp(len(residuals), NOISE_LIMIT_ROW_COUNTS, NOISE_LIMIT_FACTORS) * noise_std
    min_limits = np.maximum(noise_limits, MIN_SHIFT_LIMIT)
    segment_factors = np.minimum(
        np.abs(medians) / np.maximum(np.where(medians > 0, high, low), min_limits),
        compute_sensor_novelty(levels, medians, min_limits, white_noise_std),
    )
    segments = np.minimum(np.arange(len(residuals)) // SEGMENT_LENGTH, len(medians) - 1)
    aligned_residuals = residuals * np.sign(medians)[segments]
    # The small term breaks ties, so that the row with the largest residual is the one that is explained.
    factors = segment_factors[segments] * (1 + 1e-9 * np.log1p(np.abs(residuals)))
    return np.where(2 * aligned_residuals > np.abs(medians)[segments], factors, 0)


def _estimate_noise_std(series: Float64Array, lag: int) -> Float64Array:
    """Return a robust standard deviation (sensors,) of `series` (rows, sensors), from its differences at `lag`."""
    if len(series) <= lag:
        return np.zeros(series.shape[1])
    step = len(series) // NOISE_SAMPLE_ROW_COUNT + 1
    differences = np.abs(series[lag::step] - series[:-lag:step])
    return np.asarray(np.median(differences, axis=0) / GAUSSIAN_MEDIAN_DIFFERENCE)


def _compute_segment_medians(residuals: Float64Array) -> Float64Array:
    """Return the medians (segments, sensors) of the complete segments. Sorting is five times faster than np.median."""
    segment_count = len(residuals) // SEGMENT_LENGTH
    segments = residuals[: segment_count * SEGMENT_LENGTH].T.reshape(residuals.shape[1], segment_count, SEGMENT_LENGTH)
    sorted_segments = np.sort(segments)
    middle = SEGMENT_LENGTH // 2
    return np.asarray(sorted_segments[:, :, middle - 1] + sorted_segments[:, :, middle]).T / 2
