"""Imputation and conditional residuals under a fitted FOLOF. `values` are (rows, sensors), in sensor units."""

import numpy as np

from detectors import FOLOF
from detectors.folof.blocks import split_into_blocks
from worker.readings import Float64Array


def impute_missing(detector: FOLOF, values: Float64Array) -> Float64Array:
    """Return a copy of `values` with each NaN replaced by its expectation given the rest of its row."""
    scaler = detector.scaler_
    imputed = values.copy()
    incomplete_rows = np.unique(np.flatnonzero(np.isnan(values)) // values.shape[1])
    for rows in split_into_blocks(incomplete_rows):
        expected = detector.covariances_.impute(scaler.transform(values[rows])) * scaler.scales + scaler.means
        imputed[rows] = np.where(np.isnan(values[rows]), expected, values[rows])
    return imputed


def compute_residuals(detector: FOLOF, values: Float64Array) -> Float64Array:
    """Return each value's deviation from its expectation given the rest of its row, in standard deviations."""
    points = detector.scaler_.transform(values)
    _, clusters = detector.covariances_.compute_dof(points)
    return detector.covariances_.compute_residuals(points, clusters)
