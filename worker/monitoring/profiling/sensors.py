"""Per-sensor statistics of a history: range, run lengths, resolution, noise floor and error codes."""

import numpy as np

from worker.monitoring.model.projection import Projection
from worker.monitoring.model.sensor_statistics import SensorStatistics
from worker.monitoring.profiling.switches import get_binary_mask, is_piecewise_constant
from worker.readings import BoolArray, Float64Array, IndexArray

MAX_ABS_VALUE = 1e100  # sums of squares of larger values overflow
MAX_SAMPLE_SIZE = 4096
ERROR_CODE_DISTANCE = 30  # in multiples of the range from the 5th to the 95th percentile
RELATIVE_ACCURACY = 5e-4  # no sensor is assumed to be more accurate than this fraction of its value,
MAX_INACCURACY_VARIANCE = 0.05  # unless that error would exceed this fraction of its variance


def fit_sensor_statistics(values: Float64Array, limits: Float64Array, monitored_count: int) -> SensorStatistics:
    """Fit healthy `values` (n, m + c) with the lower and upper `limits` (m + c, 2). Context is never stuck."""
    statistics = SensorStatistics(*np.zeros((len(SensorStatistics._fields), values.shape[1])))
    statistics.lower_limit[:], statistics.upper_limit[:] = limits.T
    for sensor, column in enumerate(np.ascontiguousarray(values.T)):
        present_mask = ~np.isnan(column)
        present_values = column[present_mask]
        observed_min = present_values.min()
        observed_max = present_values.max()
        differences = np.abs(np.diff(present_values))
        run_starts = np.flatnonzero(np.r_[True, differences > 0, True])
        run_lengths = np.diff(run_starts)
        run_values = present_values[run_starts[:-1]]
        is_boundary_run = (run_values == observed_min) | (run_values == observed_max)
        missing_run_lengths = np.diff(np.flatnonzero(np.r_[True, present_mask, True])) - 1
        if sensor >= monitored_count or is_piecewise_constant(run_values, len(present_values)):
            max_constant_run = np.inf
        else:
            max_constant_run = _compute_robust_max(run_lengths[~is_boundary_run])

        statistics.observed_min[sensor] = observed_min
        statistics.observed_max[sensor] = observed_max
        statistics.max_constant_run[sensor] = max_constant_run
        statistics.max_boundary_run[sensor] = np.inf if run_lengths[is_boundary_run].max() > 1 else max_constant_run
        statistics.max_missing_run[sensor] = _compute_robust_max(missing_run_lengths)
        # The median ignores changes of mode, and 1.2 converts it to the mean for Gaussian noise.
        statistics.typical_difference[sensor] = 1.2 * np.median(differences[:: len(differences) // MAX_SAMPLE_SIZE + 1])
        statistics.resolution[sensor] = differences[differences > 0].min(initial=observed_max - observed_min)
    return statistics


def _compute_robust_max(run_lengths: IndexArray) -> int:
    """Return the third greatest length, since the history may contain one or two failures of the sensor."""
    return int(np.sort(run_lengths)[-min(3, len(run_lengths))])


def estimate_noise_floor(values: Float64Array, projection: Projection, exact_mask: BoolArray) -> Float64Array:
    """Return the variance (m,) of rounding error and inaccuracy in `values` (n, m + c), in scaled units.

    It is 1 for a constant sensor. A binary sensor, or one under `exact_mask` (m + c,), has no rounding error.
    """
    monitored_count = len(projection.whitening)
    inaccuracy = RELATIVE_ACCURACY * np.abs(projection.centre / projection.scale)
    noise_floor = np.minimum(inaccuracy, MAX_INACCURACY_VARIANCE**0.5)[:monitored_count] ** 2
    for sensor, column in enumerate(values.T[:monitored_count]):
        levels = np.unique(np.r_[column[:: len(column) // MAX_SAMPLE_SIZE + 1], np.nanmin(column), np.nanmax(column)])
        levels = levels[~np.isnan(levels)]
        if np.ptp(levels) <= 1e-9 * projection.scale[sensor]:
            noise_floor[sensor] = 1
        elif not (exact_mask[sensor] or get_binary_mask(levels)):
            noise_floor[sensor] += (np.diff(levels).min() / projection.scale[sensor]) ** 2 / 12
    return np.asarray(noise_floor)


def find_error_codes(values: Float64Array) -> Float64Array:
    """Return each sensor's low and high error code, such as -9999, shape (2, d), with NaN where there is none.

    An error code is the minimum or maximum of a column of `values` (n, d). It occurs at least three times, is far from
    the column's other values, and usually occurs while no other sensor is outlying.
    """
    sample = np.sort(values[:: len(values) // MAX_SAMPLE_SIZE + 1], axis=0)
    percentile_rows = np.outer([0.05, 0.95], np.isfinite(sample).sum(0)).astype(np.intp)
    low, high = np.take_along_axis(sample, percentile_rows, axis=0).clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)
    margin = ERROR_CODE_DISTANCE * (high - low)
    lower_fence = low - margin
    upper_fence = high + margin
    codes = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    codes[~(np.isfinite(codes) & (margin > 0) & [codes[0] < lower_fence, codes[1] > upper_fence])] = np.nan
    for side, column in np.argwhere(~np.isnan(codes)):
        rows = values[values[:, column] == codes[side, column]]
        if len(rows) < 3 or np.median(((rows < lower_fence) | (rows > upper_fence)).sum(1)) > 1:
            codes[side, column] = np.nan
    return codes
