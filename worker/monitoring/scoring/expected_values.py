"""The value that each sensor is expected to have, given the other sensors in the same reading."""

from collections.abc import Container

import numpy as np

from detectors.incdgof.reference import compute_measures
from worker.monitoring.model import Model
from worker.monitoring.model.preprocessing import get_within_limits_mask
from worker.monitoring.model.projection import Projection, impute_missing_values, project_all_rows
from worker.monitoring.model.score_parameters import CURRENT
from worker.monitoring.scoring.features import compute_features
from worker.monitoring.scoring.ranking import (
    MIN_CONTRIBUTOR_Z_SCORE,
    build_suspect_mask,
    compute_conditional_residuals,
    rank_sensors,
)
from worker.readings import BoolArray, Float64Array, Readings

CHUNK_ROW_COUNT = 4096


def compute_expected_values(model: Model, readings: Readings, suspect_sensors: Container[str] = ()) -> Float64Array:
    """Return each sensor's expected value given the other sensors in the same reading, shape (n, m + c).

    A sensor's own value has a small influence, through the choice of neighbours, unless it is a significant outlier
    or is in `suspect_sensors`. A row in which over half of the monitored values are missing is NaN.
    """
    expected_values = np.array(readings.select_columns(model.sensors))
    is_suspect = np.array([name in suspect_sensors and name not in model.context_sensors for name in model.sensors])
    is_suspect &= 2 * is_suspect.sum() <= model.monitored_count
    for start in range(0, len(expected_values), CHUNK_ROW_COUNT):
        values = expected_values[start : start + CHUNK_ROW_COUNT]
        missing_mask = ~(np.isfinite(values) & get_within_limits_mask(model, values))
        residuals = compute_residuals(model, values, missing_mask)
        ranking = rank_sensors(model.score_parameters.precision[CURRENT], residuals, missing_mask)
        is_outlier = ranking.z_scores >= MIN_CONTRIBUTOR_Z_SCORE
        suspect_mask = build_suspect_mask(missing_mask, ranking.sensor_indices, is_outlier) | is_suspect
        values[:] = reconstruct_values(model, values, missing_mask, suspect_mask)
        values[2 * missing_mask[:, : model.monitored_count].sum(1) > model.monitored_count] = np.nan
    return expected_values


def reconstruct_values(
    model: Model, values: Float64Array, missing_mask: BoolArray, suspect_mask: BoolArray
) -> Float64Array:
    """Return the expected values (n, m + c). Suspect values are imputed first, since they select wrong neighbours."""
    monitored_count = model.monitored_count
    precision = model.score_parameters.precision[CURRENT]
    scale = model.projection.scale[:monitored_count]
    imputed_mask = missing_mask | suspect_mask
    missing_context_mask = missing_mask & (np.arange(len(model.sensors)) >= monitored_count)
    values = impute_missing_values(model.projection, np.where(imputed_mask, np.nan, values))
    for _ in range(2):
        residuals = compute_residuals(model, values, missing_context_mask)
        imputed_residuals = _impute_residuals(residuals, imputed_mask[:, :monitored_count], precision)
        values[:, :monitored_count] += (imputed_residuals - residuals) * scale
    residuals = compute_residuals(model, values, missing_context_mask)
    values[:, :monitored_count] -= compute_conditional_residuals(residuals, precision) * scale
    # The linear correction can overshoot what the sensor has ever read. Only context justifies an extrapolation.
    statistics = model.sensor_statistics
    bounds = (statistics.observed_min, statistics.observed_max)
    lower_bounds, upper_bounds = (statistics.lower_limit, statistics.upper_limit) if model.context_sensors else bounds
    values = np.clip(values, lower_bounds, upper_bounds)
    return np.where(missing_context_mask, np.nan, values)


def compute_residuals(model: Model, values: Float64Array, missing_mask: BoolArray) -> Float64Array:
    """Return the residuals (n, m) from the neighbours' mean, without gain or neighbour weights."""
    points = project_all_rows(model.projection, values, missing_mask)
    features = compute_features(
        points,
        compute_measures(model.reference, points),
        model.reference.points,
        model.projection.inverse_whitening,
        np.ones(model.monitored_count),
        0.0,
    )
    return features[:, : model.monitored_count]


def _impute_residuals(residuals: Float64Array, imputed_mask: BoolArray, precision: Float64Array) -> Float64Array:
    """Return `residuals` (n, m) with the entries under `imputed_mask` replaced by their conditional means."""
    monitored_count = len(precision)
    identity = np.eye(monitored_count)
    projection = Projection(
        centre=np.zeros(monitored_count),
        scale=np.ones(monitored_count),
        context_coefficients=identity[:0],
        context_bounds=np.zeros((2, 0)),
        whitening=identity,
        inverse_whitening=identity,
        precision=precision,
        neighbour_weight=np.ones(monitored_count),
    )
    return project_all_rows(projection, residuals.copy(), imputed_mask.copy())
