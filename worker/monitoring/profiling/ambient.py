"""Detection of the sensors that measure the weather: a smooth daily cycle on a level that varies from day to day."""

import numpy as np

from worker.readings import DAY, HOUR, Float64Array, TimestampArray

MIN_DAY_COUNT = 7
MAX_SAMPLE_INTERVAL = 3 * HOUR
# Of the deviations from the 24-hour moving mean. A sinusoid has -1 and 1.
MAX_HALF_DAY_AUTOCORRELATION = -0.75
MIN_FULL_DAY_AUTOCORRELATION = 0.6
MAX_WITHIN_DAY_FRACTION = 0.75  # of the variance
MIN_RELATED_CORRELATION = 0.5
MIN_LEAD_EVIDENCE = 0.02  # the fraction of a sensor's changes that another sensor's earlier value must explain


def find_ambient_columns(values: Float64Array, times: TimestampArray, sample_interval: int) -> list[int]:
    """Return the columns of `values` (n, d) that look like weather and follow no other column.

    An ambient sensor raises no drift, so a temperature that merely follows the weather must not be taken for one.
    """
    if len(times) * sample_interval < MIN_DAY_COUNT * DAY or sample_interval > MAX_SAMPLE_INTERVAL:
        return []
    centred = np.nan_to_num(values - np.nanmean(values, 0))
    scaled = centred / (centred.std(0) + 1e-300)
    sums = np.vstack([np.zeros(scaled.shape[1]), scaled.cumsum(0)])
    first_rows, end_rows = np.searchsorted(times, [times - DAY // 2, times + DAY // 2])
    within_day = scaled - (sums[end_rows] - sums[first_rows]) / (end_rows - first_rows)[:, None]
    half_day_autocorrelations = _compute_autocorrelations(within_day, times, DAY // 2, sample_interval)
    is_weather = half_day_autocorrelations <= MAX_HALF_DAY_AUTOCORRELATION
    is_weather &= _compute_autocorrelations(within_day, times, DAY, sample_interval) >= MIN_FULL_DAY_AUTOCORRELATION
    is_weather &= within_day.var(0) <= MAX_WITHIN_DAY_FRACTION

    ambient_columns: list[int] = []
    claimed_mask = np.zeros(len(is_weather), np.bool_)
    for column in sorted(np.flatnonzero(is_weather).tolist(), key=lambda column: half_day_autocorrelations[column]):
        correlations = scaled[:, column] @ scaled / len(scaled)
        correlations[column] = 0
        related_mask = np.abs(correlations) >= MIN_RELATED_CORRELATION
        if not claimed_mask[column] and not _is_effect(scaled, column, correlations):
            ambient_columns.append(column)
            claimed_mask |= related_mask
    return sorted(ambient_columns)


def _compute_autocorrelations(centred: Float64Array, times: TimestampArray, lag: int, tolerance: int) -> Float64Array:
    """Return the autocorrelation (d,) of `centred` (n, d) at `lag` microseconds, or 0 if few rows have that lag."""
    later_rows = np.searchsorted(times, times + lag).clip(max=len(times) - 1)
    pair_mask = np.abs(times[later_rows] - times - lag) <= tolerance
    if pair_mask.mean() < 0.25:
        return np.zeros(centred.shape[1])
    earlier = centred[pair_mask]
    later = centred[later_rows[pair_mask]]
    return np.asarray((earlier * later).sum(0) / np.sqrt((earlier**2).sum(0) * (later**2).sum(0) + 1e-300))


def _is_effect(scaled: Float64Array, column: int, correlations: Float64Array) -> bool:
    """Return whether `column` of `scaled` (n, d) lags behind another column, or is the sum of two others' effects."""
    target = scaled[:, column]
    others = [other for other in np.argsort(-np.abs(correlations))[:8].tolist() if other != column]
    for other in others:
        if abs(correlations[other]) >= MIN_RELATED_CORRELATION:
            asymmetry = _measure_lead(scaled[:, other], target) - _measure_lead(target, scaled[:, other])
            if asymmetry > MIN_LEAD_EVIDENCE and _measure_lag(scaled[:, other], target) > 0:
                return True
    for other in others[1:]:
        pair = [others[0], other]
        coefficients = np.linalg.lstsq(scaled[:, pair], target)[0]
        unexplained = np.var(target - scaled[:, pair] @ coefficients)
        if (coefficients > 0.2).all() and unexplained < 0.4 * (1 - correlations[others[0]] ** 2):
            return True
    return False


def _measure_lead(leader: Float64Array, follower: Float64Array) -> float:
    """Return the squared partial correlation of `follower` with the previous `leader`, given its own previous value."""
    precision = np.linalg.inv(np.cov([follower[1:], leader[:-1], follower[:-1]]) + 1e-9 * np.eye(3))
    return float(precision[0, 1] ** 2 / (precision[0, 0] * precision[1, 1]))


def _measure_lag(leader: Float64Array, follower: Float64Array) -> float:
    """Return a value that is positive if `follower` lags behind `leader`, from their cross-correlation at lag ±1."""
    return float(np.sign(leader @ follower) * (leader[:-1] @ follower[1:] - leader[1:] @ follower[:-1]))
