"""Standardization of a history, and the selection and fitting of its reference rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detectors.incdgof.reference import Reference, fit_reference
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.projection import Projection
from worker.monitoring.profiling.scaling import compute_covariance, fit_scaling, fit_whitening
from worker.monitoring.profiling.sensors import estimate_noise_floor
from worker.monitoring.profiling.trends import estimate_trend_variance
from worker.monitoring.training.bulk_search import project_in_bulk
from worker.monitoring.training.calibration import MONTH
from worker.monitoring.training.history import TrainingHistory
from worker.readings import BoolArray, Float64Array, IndexArray

# Bounds on the maximum trend variance, which is greater for a shorter history: less of the trend has been observed.
TREND_VARIANCE_BOUNDS = (3, 50)
IMPUTATION_ITERATION_COUNT = 8


class SearchSpace(NamedTuple):
    """A projection, and the reference rows under it."""

    projection: Projection
    reference: Reference


@dataclass(frozen=True, kw_only=True)
class ScaledHistory:
    """A standardized history."""

    projection: Projection  # with identity whitening
    values: Float64Array  # (n, m): standardized, without context effects, and with missing values imputed
    trend_variance: Float64Array  # (m,)
    noise_floor: Float64Array  # (m,): the variance below which a sensor's differences are not meaningful
    reference_rows: IndexArray
    config: TrainingConfig

    def fit_search_space(self, row_mask: BoolArray) -> SearchSpace:
        """Fit the whitening and the reference to the rows under `row_mask` (n,)."""
        projection = self.projection
        if self.config.method == "default":
            covariance = compute_covariance(self.values[row_mask]) + np.diag(self.trend_variance + self.noise_floor)
            projection = fit_whitening(projection, covariance)
        values = self.values[self.reference_rows[row_mask[self.reference_rows]]]
        k = min(self.config.k, max(len(self.reference_rows) // 5, 2))
        row_hashes = (values @ np.sqrt(np.arange(2, values.shape[1] + 2))).round(9)
        if len(np.unique(row_hashes)) < 4 * k:
            # The reference drops duplicates, which would leave too few rows, so the quantized values are dithered.
            dither_std = np.sqrt(np.maximum(self.noise_floor, 1e-4))
            values = values + np.random.default_rng(0).normal(size=values.shape) * dither_std
        return SearchSpace(projection, fit_reference(values @ projection.whitening, k))


def scale_history(history: TrainingHistory, config: TrainingConfig) -> ScaledHistory:
    """Standardize `history`, and select at most `config.reference_rows` of its rows for the reference."""
    projection, scaled = _standardize_values(history)
    set_point_mask = np.array([sensor.role == "set point" for sensor in history.profile.sensors])
    noise_floor = estimate_noise_floor(history.values, projection, set_point_mask)
    trusted_mask = history.trusted_mask
    trend_variance = np.zeros(history.monitored_count)
    row_weights = np.ones(len(scaled))
    if config.method == "default":
        duration = history.time_range.last - history.time_range.start
        max_trend_variance = np.clip((MONTH / duration) ** 0.5, *TREND_VARIANCE_BOUNDS)
        trend_values = scaled[~trusted_mask] if trusted_mask.mean() < 0.2 else scaled
        trend_variance = estimate_trend_variance(trend_values, max_trend_variance)
        # Half of the weight is proportional to the squared Mahalanobis distance, so that rare modes and transitions
        # between modes have neighbours.
        covariance = compute_covariance(scaled) + np.diag(trend_variance + noise_floor)
        points = scaled @ fit_whitening(projection, covariance).whitening
        squared_distances = np.einsum("ij,ij->i", points, points) + 1e-9
        row_weights += np.minimum(squared_distances / squared_distances.mean(), 100)
    if trusted_mask.any():
        row_weights[trusted_mask] *= max(1, row_weights.sum() / 8 / row_weights[trusted_mask].sum())
    return ScaledHistory(
        projection=projection._replace(neighbour_weight=1 / (1 + trend_variance)),
        values=scaled,
        trend_variance=trend_variance,
        noise_floor=noise_floor,
        reference_rows=_sample_systematically(row_weights, config.reference_rows),
        config=config,
    )


def _standardize_values(history: TrainingHistory) -> tuple[Projection, Float64Array]:
    """Return the scaling of `history` and its scaled rows (n, m), with missing values imputed iteratively."""
    missing_mask = np.isnan(history.values)
    projection = fit_scaling(history.values, history.monitored_count, history.times)
    scaled = project_in_bulk(projection, history.values, missing_mask)
    for _ in range(IMPUTATION_ITERATION_COUNT if missing_mask.any() else 0):
        precision = fit_whitening(projection, compute_covariance(scaled)).precision
        scaled = project_in_bulk(projection._replace(precision=precision), history.values, missing_mask)
    return projection, scaled


def _sample_systematically(weights: Float64Array, max_count: int) -> IndexArray:
    """Return at most `max_count` ascending indices, evenly spaced in cumulative weight."""
    if len(weights) <= max_count:
        return np.arange(len(weights))
    cumulative_weights = np.cumsum(weights)
    positions = (np.arange(max_count) + 0.5) * cumulative_weights[-1] / max_count
    return np.unique(np.searchsorted(cumulative_weights, positions))
