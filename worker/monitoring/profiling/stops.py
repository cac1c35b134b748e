"""Inference of an asset's off state: the sensors that come to rest together, and how long a stop and a start take.

Unscored time hides faults, so every test here errs towards finding no off state. The stops are then learnt as a mode.
"""

import numpy as np

from worker.monitoring.profiling.runs import find_true_runs
from worker.monitoring.profiling.scaling import RIDGE, compute_covariance
from worker.monitoring.scoring.off_state import MIN_STARTUP_READING_COUNT
from worker.readings import BoolArray, Float64Array, IndexArray

MIN_STOP_ROW_COUNT = 6  # of the typical stop; shorter pauses are steps of a cycle
MIN_RUNNING_ROW_COUNT = 100
# Fractions of a sensor's full level.
REST_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.3)  # the candidate upper ends of the rest level
GAP_WIDTH = 0.1
MAX_REST_SPREAD = 0.06

MAX_GAP_FRACTION = 0.05  # of the rows on the smaller side of the gap above the rest level
MIN_JACCARD_INDEX = 0.8  # of the rows in which two sensors are at rest
MIN_REST_SENSOR_FRACTION = 0.2  # of the varying sensors
MAX_STARTUP_FRACTION = 0.25  # of the typical run
MAX_STOPPING_ROW_COUNT = 10
MAX_RUNNING_LOW_SPREAD = 10  # the ratio of a sensor's median to its `running_low`


def infer_rest_limits(values: Float64Array, is_eligible: BoolArray, is_analogue: BoolArray) -> Float64Array:
    """Return the rest limit (d,) of each column of `values` (n, d) that defines the off state, and NaN for the others.

    Only columns under `is_eligible` (d,) can have one. At least two of them must be under `is_analogue` (d,).
    """
    no_limits = np.full(values.shape[1], np.nan)
    limits = np.where(is_eligible, [_find_rest_limit(column) for column in np.ascontiguousarray(values.T)], np.nan)
    candidates = np.flatnonzero(~np.isnan(limits))
    if len(candidates) < 2:
        return no_limits
    rest_mask = np.abs(values[:, candidates]) <= limits[candidates]
    rest_indicators = rest_mask.astype(float)
    intersections = rest_indicators.T @ rest_indicators
    unions = intersections.diagonal()[:, None] + intersections.diagonal() - intersections
    is_together = intersections >= MIN_JACCARD_INDEX * unions
    group_mask = is_together[(is_together & is_analogue[candidates]).sum(1).argmax()]
    group = candidates[group_mask]
    off_mask = rest_mask[:, group_mask].all(1)
    running_mask = (np.abs(values[:, group]) > limits[group]).all(1)
    stop_lengths = [rows.stop - rows.start for rows in find_true_runs(off_mask)]
    if is_analogue[group].sum() < 2 or running_mask.sum() < MIN_RUNNING_ROW_COUNT or not stop_lengths:
        return no_limits
    if np.median(np.repeat(stop_lengths, stop_lengths)) < MIN_STOP_ROW_COUNT:
        return no_limits

    is_varying = (np.fmin.reduce(values) < np.fmax.reduce(values)) & is_eligible
    off_medians = _compute_quantiles(values[off_mask], 0.5)
    # What rises during the stop, such as a standby pump's flow, shows that part of the asset is still running.
    rising_count = np.count_nonzero(is_varying & (off_medians > _compute_quantiles(values[running_mask], 0.9)))
    if len(group) < MIN_REST_SENSOR_FRACTION * is_varying.sum() or 2 * rising_count >= len(group):
        return no_limits
    # If every sensor rests, nothing cools down or follows the weather, and the stop is as predictable as any mode.
    if len(group) == is_varying.sum():
        return no_limits
    no_limits[group] = limits[group]
    return no_limits


def count_stopping_rows(values: Float64Array, rest_limits: Float64Array) -> int:
    """Return the number of readings in which most sensors are at rest but not all, before nearly every stop."""
    rest_counts, present_counts = _count_resting_sensors(values, rest_limits)
    is_off = rest_counts == present_counts
    delays = [
        int(is_off[rows].argmax()) for rows in find_true_runs(2 * rest_counts > present_counts) if is_off[rows].any()
    ]
    return min(int(np.quantile(delays or [0], 0.95)) + 1, MAX_STOPPING_ROW_COUNT)


def count_startup_rows(values: Float64Array, rest_limits: Float64Array) -> int:
    """Return the number of readings after a start until the typical Mahalanobis distance is that of steady running."""
    rest_counts, present_counts = _count_resting_sensors(values, rest_limits)
    row_mask = present_counts > 0
    values = values[row_mask]
    runs = find_true_runs((rest_counts < present_counts)[row_mask])
    runs = [rows for rows in runs if rows.stop - rows.start >= MIN_STOP_ROW_COUNT]
    starts = [rows for rows in runs if rows.start > 0]
    if not starts:
        return MIN_STARTUP_READING_COUNT
    max_row_count = int(MAX_STARTUP_FRACTION * np.median([rows.stop - rows.start for rows in runs]))
    steady_rows = np.concatenate([np.arange((rows.start + rows.stop) // 2, rows.stop - 1) for rows in runs])
    centred = np.nan_to_num(values - _compute_quantiles(values[steady_rows], 0.5))
    std = centred[steady_rows].std(0)
    scaled = centred[:, std > 0] / std[std > 0]
    precision = np.linalg.inv(compute_covariance(scaled[steady_rows]) + RIDGE * np.eye(scaled.shape[1]))
    distances = np.einsum("ij,ij->i", scaled @ precision, scaled)
    steady_distance = np.quantile(distances[steady_rows], 0.8)
    for offset in range(MIN_STARTUP_READING_COUNT, max_row_count):
        rows_at_offset = [rows.start + offset for rows in starts if rows.start + offset < rows.stop]
        if not rows_at_offset or np.median(distances[rows_at_offset]) <= steady_distance:
            return offset
    return max(max_row_count, MIN_STARTUP_READING_COUNT)


def find_running_lows(values: Float64Array) -> Float64Array:
    """Return the low level (d,) of each column of `values` (n, d) that stays well above zero, or else NaN."""
    lows = _compute_quantiles(values, 0.001)
    return np.where((lows > 0) & (MAX_RUNNING_LOW_SPREAD * lows > _compute_quantiles(values, 0.5)), lows, np.nan)


def _find_rest_limit(column: Float64Array) -> float:
    """Return a limit between a level near zero and the running values, or NaN unless a gap separates the two."""
    values = np.sort(column[~np.isnan(column)])
    if len(values) < MIN_RUNNING_ROW_COUNT + MIN_STOP_ROW_COUNT:
        return np.nan
    full_level = values[-max(MIN_RUNNING_ROW_COUNT // 2, len(values) // 50)]
    if full_level <= 0 or values[len(values) // 1000] < -GAP_WIDTH * full_level:
        return np.nan
    for fraction in REST_FRACTIONS:
        gap_start, gap_end = np.searchsorted(values, full_level * np.array([fraction, fraction + GAP_WIDTH]))
        smaller_side_count = min(gap_start, len(values) - gap_end)
        if smaller_side_count >= MIN_STOP_ROW_COUNT and gap_end - gap_start <= MAX_GAP_FRACTION * smaller_side_count:
            # A temperature that cools to the weather has no level of rest, and would miss its limit in summer.
            if np.ptp(np.quantile(values[:gap_start], [0.1, 0.9])) > MAX_REST_SPREAD * full_level:
                return np.nan
            midpoint = (values[gap_start // 2] + np.quantile(values[gap_end:], 0.05)) / 2
            return float(max(midpoint, fraction * full_level))
    return np.nan


def _count_resting_sensors(values: Float64Array, rest_limits: Float64Array) -> tuple[IndexArray, IndexArray]:
    """Return the number (n,) of rest sensors that are at rest, and the number that have a value."""
    return (np.abs(values) <= rest_limits).sum(1), (~np.isnan(values + rest_limits)).sum(1)


def _compute_quantiles(values: Float64Array, quantile: float) -> Float64Array:
    """Return the lower `quantile` (d,) of each column of `values` (n, d), ignoring NaN. An empty column gives NaN."""
    sorted_values = np.sort(values, axis=0)
    rows = (quantile * np.maximum((~np.isnan(values)).sum(0) - 1, 0)).astype(np.intp)
    return np.asarray(sorted_values[rows, np.arange(values.shape[1])])
