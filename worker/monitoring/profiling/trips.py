"""Detection of trips: stops of an output that its driver does not explain, such as a turbine's in good wind."""

from typing import NamedTuple

import numpy as np

from worker.monitoring.profiling.runs import find_true_runs
from worker.readings import BoolArray, Float64Array

MIN_ROW_COUNT = 200  # with the output running
MAX_OUTPUT_COUNT = 32  # candidates that are examined
BIN_COUNT = 20
# Fractions of the output's full level.
REST_FRACTION = 0.03
CUT_IN_FRACTION = 0.15  # the driver's curve must fall below this, so that a weak driver explains a stop
DEMAND_FRACTION = 0.25  # a stop is unexplained where the curve exceeds this

MIN_PARTIAL_OUTPUT_FRACTION = (
    0.05  # of the running readings, just above the cut-in; a machine that is switched has none
)
MIN_EXPLAINED_VARIANCE = 0.7
MAX_LAG_CORRELATION = 0.3
MIN_TRIP_ROW_COUNT = 3
MAX_TRIP_FRACTION = 0.25  # of the readings with demand; if the output stands for more, that is normal operation


class DrivenOutput(NamedTuple):
    """An output that comes to rest when its driver is weak."""

    column: int
    driver_column: int
    rest_mask: BoolArray  # (n,): the output is at rest
    unexplained_fraction: float  # of the readings with demand, in which the output is at rest
    trips: list[slice]  # empty if `unexplained_fraction` exceeds MAX_TRIP_FRACTION


def find_driven_output(values: Float64Array) -> DrivenOutput | None:
    """Return the driven output of `values` (n, d) with the most unexplained stops, or None if there is none."""
    if len(values) < MIN_ROW_COUNT:
        return None
    filled = np.nan_to_num(values)
    full_levels = np.quantile(filled, 0.99, axis=0)
    rest_mask = np.abs(values) <= REST_FRACTION * full_levels
    is_candidate = (full_levels > 0) & (rest_mask.sum(0) >= MIN_TRIP_ROW_COUNT)
    # Values accumulate at a level of rest, whereas a temperature merely passes through zero.
    for low, high, max_ratio in ((-np.inf, -REST_FRACTION, 0.05), (REST_FRACTION, 2 * REST_FRACTION, 1.0)):
        fractions = values / np.maximum(full_levels, 1e-100)
        is_candidate &= ((fractions > low) & (fractions < high)).sum(0) <= max_ratio * rest_mask.sum(0)
    outputs = [
        output
        for column in np.flatnonzero(is_candidate)[:MAX_OUTPUT_COUNT].tolist()
        if (output := _fit_output(values, column, values[:, column] / full_levels[column], rest_mask))
    ]
    return max(outputs, key=lambda output: output.unexplained_fraction, default=None)


def _fit_output(values: Float64Array, column: int, output: Float64Array, rest_mask: BoolArray) -> DrivenOutput | None:
    """Find the driver of `output` (n,), which is `column` of `values` as a fraction of its full level."""
    running_mask = output > REST_FRACTION
    partial_count = np.count_nonzero((output > CUT_IN_FRACTION) & (output < 2 * CUT_IN_FRACTION))
    if running_mask.sum() < MIN_ROW_COUNT or partial_count < MIN_PARTIAL_OUTPUT_FRACTION * running_mask.sum():
        return None
    running = values[running_mask]
    centred = np.nan_to_num(running - np.nansum(running, 0) / np.maximum(np.isfinite(running).sum(0), 1))
    correlations = centred[:, column] @ centred / (np.linalg.norm(centred, axis=0) + 1e-300)
    correlations /= correlations[column]
    correlations[column] = 0
    outputs = []
    for driver_column in np.argsort(-correlations)[:8].tolist():
        driver = values[:, driver_column]
        fit_mask = running_mask & ~np.isnan(driver)
        if correlations[driver_column] < 0.7 or fit_mask.sum() < MIN_ROW_COUNT:
            continue
        bins = np.array_split(np.flatnonzero(fit_mask)[np.argsort(driver[fit_mask])], BIN_COUNT)
        bin_drivers = np.array([np.median(driver[rows]) for rows in bins])
        bin_outputs = np.array([np.median(output[rows]) for rows in bins])
        expected = np.interp(driver, bin_drivers, bin_outputs)
        explained_variance = 1 - np.var((output - expected)[fit_mask]) / np.var(output[fit_mask])
        if explained_variance < MIN_EXPLAINED_VARIANCE or bin_outputs[0] > CUT_IN_FRACTION:
            continue
        if _is_lagging(driver, output - expected):
            continue
        demand_mask = expected > DEMAND_FRACTION
        is_at_rest = rest_mask[:, column]
        stops = [rows for rows in find_true_runs(is_at_rest) if demand_mask[rows].sum() >= MIN_TRIP_ROW_COUNT]
        # A sensor that stops whenever the output does is another output.
        if stops or rest_mask[is_at_rest, driver_column].mean() < 0.5:
            fraction = float(sum(demand_mask[rows].sum() for rows in stops) / max(demand_mask.sum(), 1))
            is_driven = driver > bin_drivers[1]
            trips = [_trim_to_driver(rows, is_driven) for rows in stops if fraction <= MAX_TRIP_FRACTION]
            outputs.append(DrivenOutput(column, driver_column, is_at_rest, fraction, trips))
    return max(outputs, key=lambda candidate: candidate.unexplained_fraction, default=None)


def _is_lagging(driver: Float64Array, residuals: Float64Array) -> bool:
    """Return whether `driver` moves to cancel the output's `residuals`, as a temperature that the output heats does."""
    pairs = np.array([np.diff(driver), residuals[:-1] + residuals[1:]])
    pairs = pairs[:, ~np.isnan(pairs).any(0)]
    return bool(pairs[0] @ pairs[1] > MAX_LAG_CORRELATION * np.linalg.norm(pairs, axis=1).prod())


def _trim_to_driver(rows: slice, is_driven: BoolArray) -> slice:
    """Return `rows` from the first to the last of them under `is_driven` (n,), or all of them if there is none."""
    driven_rows = np.flatnonzero(is_driven[rows])
    return slice(rows.start + driven_rows[0], rows.start + driven_rows[-1] + 1) if len(driven_rows) else rows
