"""Fitting of a projection: standardization, context effects and whitening."""

import numpy as np

from worker.monitoring.model.projection import Projection
from worker.monitoring.profiling.context import expand_polynomial, fit_context_effects
from worker.readings import Float64Array, TimestampArray

RIDGE = 0.01  # added to the variances of standardized values before they are inverted
CONSTANT_SENSOR_SCALE = 0.005  # the scale of a constant sensor, as a fraction of max(abs(value), 1)
CONTEXT_BOUND_MARGIN = 0.5  # standard deviations beyond the observed range within which the polynomial is used


def fit_scaling(values: Float64Array, monitored_count: int, times: TimestampArray | None = None) -> Projection:
    """Return a projection of `values` (n, m + c) with identity whitening. `times` (n,) is required if c > 0."""
    if np.isnan(values).any():
        centre = np.nanmean(values, 0)
        std = np.nanstd(values, 0)
    else:
        centre = values.mean(0)
        std = values.std(0)
    is_constant = std <= 1e-10 * np.abs(centre)
    scale = np.where(is_constant, CONSTANT_SENSOR_SCALE * np.maximum(np.abs(centre), 1), std)
    coefficients = np.zeros((0, monitored_count))
    bounds = np.zeros((2, 0))
    if monitored_count < len(centre):
        assert times is not None
        # Only complete rows are used, unless they are under a fifth of the history.
        row_mask = ~np.isnan(values).any(1)
        row_mask |= row_mask.mean() < 0.2
        z_scores = np.nan_to_num((values[row_mask] - centre) / scale) * ~is_constant
        monitored, context = np.hsplit(z_scores, [monitored_count])
        coefficients = fit_context_effects(context, monitored, times[row_mask])
        residuals = monitored - expand_polynomial(context) @ coefficients
        residual_std = np.where(is_constant[:monitored_count], 1, np.maximum(residuals.std(0), 1e-3))
        centre[:monitored_count] += residuals.mean(0) * scale[:monitored_count]
        scale[:monitored_count] *= residual_std
        coefficients = coefficients / residual_std
        bounds = np.array([context.min(0) - CONTEXT_BOUND_MARGIN, context.max(0) + CONTEXT_BOUND_MARGIN])
    identity = np.eye(monitored_count)
    return Projection(
        centre=centre,
        scale=scale,
        context_coefficients=coefficients,
        context_bounds=bounds,
        whitening=identity,
        inverse_whitening=identity,
        precision=identity,
        neighbour_weight=np.ones(monitored_count),
    )


def compute_covariance(scaled: Float64Array) -> Float64Array:
    """Return the population covariance (m, m) of the standardized values `scaled` (n, m)."""
    mean = np.ones(len(scaled)) @ scaled / len(scaled)
    return np.asarray(scaled.T @ scaled / len(scaled) - np.outer(mean, mean))


def fit_whitening(projection: Projection, covariance: Float64Array) -> Projection:
    """Return `projection` with the ridge-regularized PCA whitening of `covariance` (m, m)."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    axis_std = np.sqrt(np.maximum(eigenvalues, 0) + RIDGE)
    whitening = np.ascontiguousarray(eigenvectors / axis_std)
    return projection._replace(
        whitening=whitening,
        inverse_whitening=np.ascontiguousarray((eigenvectors * axis_std).T),
        precision=whitening @ whitening.T,
    )
