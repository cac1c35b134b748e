"""Measurement of each sensor's drift between two sets of healthy rows, conditional on the other sensors.

It is independent of the score, which tolerates some slow changes by design.
"""

import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from worker.monitoring.model import Model
from worker.monitoring.model.preprocessing import remove_context_effects
from worker.monitoring.scoring.preparation import preprocess_readings
from worker.readings import BoolArray, Float64Array, Readings

MAX_ROW_COUNT = 1000
MIN_ROW_COUNT = 50  # in each of two sets that are compared
REGRESSION_NEIGHBOUR_COUNT = 10
MAX_BIN_COUNT = 6
# The rank of the neighbour that assigns a row to a set. It is above 1 because a labelled episode ends with a few rows
# of the old modes.
CLASSIFICATION_NEIGHBOUR_RANK = 8


def measure_model_drift(
    previous_model: Model, model: Model, normal_readings: Readings | None = None
) -> dict[str, float]:
    """Return the drift of each monitored sensor of `previous_model`, as `measure_drift` defines it.

    Rows of `model` that resemble `normal_readings`, which an operator labelled normal, are compared with those instead.
    """
    healthy_readings = Readings("", model.sensors, np.arange(len(model.healthy_values)), model.healthy_values)
    old_values = _preprocess_values(previous_model, previous_model.healthy_values)
    new_values = _preprocess_values(previous_model, healthy_readings.select_columns(previous_model.sensors))
    normal_values = old_values[:0]
    if normal_readings:
        normal_inputs, running_mask = preprocess_readings(previous_model, normal_readings)
        normal_values = _preprocess_values(previous_model, normal_inputs[running_mask])
    normal_mask = np.zeros(len(new_values), np.bool_)
    if len(normal_values) > CLASSIFICATION_NEIGHBOUR_RANK:
        normal_mask = _classify_as_normal(new_values, normal_values, old_values)
    pairs = [(old_values, new_values[~normal_mask]), (normal_values, new_values[normal_mask])]
    pairs = [pair for pair in pairs if min(map(len, pair)) >= MIN_ROW_COUNT] or [(old_values, new_values)]
    drifts = np.max([measure_drift(*pair) for pair in pairs], axis=0)
    return dict(zip(previous_model.sensors, drifts.tolist(), strict=False))


def measure_drift(old_values: Float64Array, new_values: Float64Array) -> Float64Array:
    """Return each sensor's drift (d,), in standard deviations of its prediction error in `old_values`.

    Both arrays have d columns, and `old_values` must be in time order. A sensor is predicted by nearest-neighbour
    regression on the other sensors. Errors are compared within bins of the prediction, so that wear in one mode is not
    averaged out, and a different mix of modes is not drift.
    """
    resolution = np.array([np.diff(np.unique(column)).min(initial=np.inf) for column in old_values.T])
    is_constant = np.isinf(resolution)
    centre = old_values.mean(axis=0)
    scale = np.where(is_constant, np.maximum(1e-3 * np.abs(old_values[0]), 1e-9), old_values.std(axis=0))
    min_std = np.where(is_constant, 1, resolution / scale)
    old_points = (subsample_rows(old_values, MAX_ROW_COUNT) - centre) / scale
    new_points = (subsample_rows(new_values, MAX_ROW_COUNT) - centre) / scale
    points = np.concatenate([old_points, new_points])
    old_count = len(old_points)

    squared_distances = (points**2).sum(axis=1)[:, None] + (old_points**2).sum(axis=1) - 2 * points @ old_points.T
    # Neighbours in time are excluded, because autocorrelation would understate the error of the old rows.
    old_rows = np.arange(old_count)
    squared_distances[:old_count][np.abs(old_rows[:, None] - old_rows) <= old_count // 100] = np.inf
    # Ties are broken at random, so that they do not favour the first rows.
    squared_distances += 1e-9 * np.random.default_rng(0).random(squared_distances.shape)

    k = min(REGRESSION_NEIGHBOUR_COUNT, old_count // 2)
    drifts = np.empty(old_values.shape[1])
    for sensor in range(len(drifts)):
        distances_without_sensor = squared_distances - (points[:, sensor, None] - old_points[:, sensor]) ** 2
        predictions = old_points[np.argpartition(distances_without_sensor, k - 1)[:, :k], sensor].mean(axis=1)
        errors = points[:, sensor] - predictions
        drifts[sensor] = _compute_max_bin_drift(predictions, errors, old_count, min_std[sensor])
    return drifts


def subsample_rows[T: np.generic](values: NDArray[T], max_count: int) -> NDArray[T]:
    """Return at most `max_count` evenly spaced rows of `values`."""
    return values[np.linspace(0, len(values) - 1, min(max_count, len(values)), dtype=np.intp)]


def _compute_max_bin_drift(predictions: Float64Array, errors: Float64Array, old_count: int, min_std: float) -> float:
    """Return the greatest drift of `errors`, over all rows and over each quantile bin of `predictions`.

    The first `old_count` rows are the old ones. Drift combines the change in mean and the increase in deviation.
    """
    bin_count = max(1, min(MAX_BIN_COUNT, old_count // 100))
    bins = np.searchsorted(np.quantile(predictions[:old_count], np.arange(1, bin_count) / bin_count), predictions)
    old_errors, new_errors = np.split(errors, [old_count])
    old_bins, new_bins = np.split(bins, [old_count])
    bin_pairs = [(old_errors[old_bins == index], new_errors[new_bins == index]) for index in range(bin_count)]
    pairs = [(old_errors, new_errors), *(pair for pair in bin_pairs if min(map(len, pair)) >= MIN_ROW_COUNT)]
    return max(
        float(np.hypot(new.mean() - old.mean(), max(0, new.std() - old.std())) / max(old.std(), min_std))
        for old, new in pairs
    )


def _preprocess_values(model: Model, values: Float64Array) -> Float64Array:
    """Return the finite rows of `values` (n, m + c) without context effects, with m columns."""
    return remove_context_effects(model, values[np.isfinite(values).all(axis=1)])


def _classify_as_normal(values: Float64Array, normal_values: Float64Array, old_values: Float64Array) -> BoolArray:
    """Return whether each row of `values` is distinctly nearer to `normal_values` than to `old_values`."""
    scale = np.maximum(old_values.std(axis=0), 1e-9)
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(old_values / scale, rowvar=False)))
    whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + 1e-4) / scale[:, None]

    def compute_distances(reference_values: Float64Array) -> Float64Array:
        tree = KDTree(subsample_rows(reference_values, MAX_ROW_COUNT) @ whitening)
        distances, _ = tree.query(values @ whitening, [CLASSIFICATION_NEIGHBOUR_RANK])
        return np.ravel(distances)

    return compute_distances(normal_values) < 0.8 * compute_distances(old_values)
