"""Detection of switches and set points: sensors whose value is a discrete state rather than a measurement."""

import numpy as np

from worker.readings import BoolArray, Float64Array

MIN_SET_POINT_RUN_LENGTH = 20  # a sensor whose mean run of one value is longer than this is piecewise constant


def get_binary_mask(values: Float64Array) -> BoolArray:
    """Return whether each column of `values` (n, d) holds only 0, 1 and NaN. For shape (n,) the result is a scalar."""
    return np.asarray(((values == 0) | (values == 1) | np.isnan(values)).all(0))


def get_rare_switch_state_mask(values: Float64Array, max_fraction: float) -> BoolArray:
    """Return the rows of `values` (n, d) in which a binary sensor has a state rarer than `max_fraction`."""
    switches = values[:, get_binary_mask(values)]
    return np.asarray((np.abs(switches - np.nanmean(switches, 0)) > 1 - max_fraction).any(1))


def is_piecewise_constant(run_values: Float64Array, value_count: int) -> bool:
    """Return whether a sensor is a switch or a set point: it has long runs, or at most two distinct values.

    `run_values` holds the value of each run of equal values among the sensor's `value_count` non-missing values.
    """
    has_long_runs = len(run_values) < value_count / MIN_SET_POINT_RUN_LENGTH
    return has_long_runs or bool(((run_values == run_values.min()) | (run_values == run_values.max())).all())
