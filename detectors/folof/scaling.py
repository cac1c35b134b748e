"""Per-column standardization and resolution estimation."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import Float64Array
from detectors.constant_columns import MIN_DIFFERENCE, ROUNDING_TOLERANCE, get_constant_scale

FENCE_FACTOR = 30  # values are winsorized this many interdecile ranges out, and dropped at its square
TYPICAL_RANGE = 6  # the range of a roughly Gaussian column, in standard deviations
MIN_RESOLUTION = 1e-12  # in standard deviations; keeps densities finite
MAX_Z_SCORE = 1e50  # a score is cubic in the z-score, and must stay finite


class ColumnScaler(NamedTuple):
    means: Float64Array  # (d,)
    scales: Float64Array  # (d,)
    resolutions: Float64Array  # (d,) the smallest difference between distinct values, in units of `scales`

    def transform(self, points: Float64Array) -> Float64Array:
        """Return the z-scores of `points` (n, d), clipped to MAX_Z_SCORE."""
        z_scores: Float64Array = points - self.means
        with np.errstate(over="ignore"):
            z_scores /= self.scales
        return np.clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE, out=z_scores)


def fit_scaler(points: Float64Array, robust: bool, resolutions: Float64Array | None = None) -> ColumnScaler:
    """Fit a scaler to `points` (n, d), with known `resolutions` (d,) in input units or else estimated ones.

    The scale is the standard deviation. If `robust`, it is the geometric mean of that and a sixth of the range, so
    that a sparse column does not dominate the others. Outlying values are then winsorized first, and extreme ones
    such as a sentinel of 1e12 are dropped. A constant column is scaled by its resolution or `get_constant_scale`.
    """
    column_statistics = np.array([_fit_column(np.sort(column), robust) for column in points.T])
    means, scales, estimated_resolutions = column_statistics.T.copy()
    scales = np.where(scales > 0, scales, get_constant_scale(means) if resolutions is None else resolutions)
    if resolutions is None:
        return ColumnScaler(means, scales, estimated_resolutions)
    return ColumnScaler(means, scales, np.minimum(resolutions, MAX_Z_SCORE * scales) / scales)


def _fit_column(sorted_values: Float64Array, robust: bool) -> tuple[float, float, float]:
    """Return the mean, scale and resolution of one column. The scale is 0 if the column is constant."""
    differences = sorted_values[1:] - sorted_values[:-1]
    is_significant = differences > np.maximum(ROUNDING_TOLERANCE * np.abs(sorted_values[1:]), MIN_DIFFERENCE)
    resolution = differences.min(where=is_significant, initial=np.inf)
    if resolution == np.inf:
        return sorted_values[0], 0.0, 1.0
    decile_index = len(sorted_values) // 10
    low = sorted_values[decile_index]
    high = sorted_values[-1 - decile_index]
    if robust and high - low >= resolution:
        margin = FENCE_FACTOR * (high - low)
        start, stop = np.searchsorted(sorted_values, [low - FENCE_FACTOR * margin, high + FENCE_FACTOR * margin])
        sorted_values = sorted_values[start:stop].clip(low - margin, high + margin)
    mean = sorted_values.mean()
    max_deviation = max(sorted_values[-1] - mean, mean - sorted_values[0])
    deviations = (sorted_values - mean) / max_deviation  # normalized so that the squares cannot overflow or underflow
    scale = max_deviation * np.sqrt(deviations @ deviations / len(deviations))
    if robust:
        scale *= np.sqrt((sorted_values[-1] - sorted_values[0]) / scale / TYPICAL_RANGE)
    return mean, scale, max(resolution / scale, MIN_RESOLUTION)
