"""Regression of the monitored sensors on context sensors such as ambient temperature.

A coefficient fitted in winter is extrapolated to summer, so a spurious one is costly. A load that correlates with the
time of day gives every sensor a spurious coefficient, and thermal lag attenuates a true one. Therefore coefficients are
fitted within modes, kept only for effects that the other sensors do not share, and corrected from daily means.
"""

import numpy as np

from worker.monitoring.model.projection import CONTEXT_DEGREE
from worker.monitoring.profiling.modes import assign_modes
from worker.readings import DAY, BoolArray, Float64Array, TimestampArray

MIN_T_STATISTIC = 3.5
MIN_SHARED_EFFECT_NORM = 4.0  # an effect that all sensors share is kept if its Mahalanobis norm exceeds this


def expand_polynomial(context: Float64Array) -> Float64Array:
    """Return the powers 1 to CONTEXT_DEGREE of `context` (n, c), shape (n, CONTEXT_DEGREE × c)."""
    return np.hstack([context**power for power in range(1, CONTEXT_DEGREE + 1)])


def fit_context_effects(context: Float64Array, monitored: Float64Array, times: TimestampArray) -> Float64Array:
    """Return the coefficients (CONTEXT_DEGREE × c, m) of the z-scores `monitored` (n, m) on `context` (n, c)."""
    row_count, context_count = context.shape
    monitored_count = monitored.shape[1]
    regressors = expand_polynomial(context)
    regressors = regressors - regressors.mean(0)
    targets = monitored - monitored.mean(0)
    modes = assign_modes(targets - context @ np.linalg.lstsq(regressors[:, :context_count], targets)[0])
    for mode in np.unique(modes):
        mode_mask = modes == mode
        regressors[mode_mask] -= regressors[mode_mask].mean(0)
        targets[mode_mask] -= targets[mode_mask].mean(0)

    gram = regressors.T @ regressors / row_count + 1e-6 * np.eye(regressors.shape[1])
    cross_covariance = regressors.T @ targets / row_count
    coefficients = np.linalg.solve(gram, cross_covariance)
    residual_covariance = (
        targets.T @ targets / row_count - cross_covariance.T @ coefficients + 1e-6 * np.eye(monitored_count)
    )
    min_effects = MIN_T_STATISTIC * np.sqrt(np.linalg.inv(gram[:context_count, :context_count]).diagonal() / row_count)
    for context_index in np.argsort(np.abs(coefficients[:context_count]).sum(1)):
        # Each power is orthogonalized against the lower ones, and only sensors with a linear effect can have it.
        terms = slice(context_index, None, context_count)
        min_effect = min_effects[context_index]
        coefficients[terms] = 0
        orthogonalizer = np.linalg.inv(np.linalg.cholesky(gram[terms, terms]))
        linear_effect, *nonlinear_effects = orthogonalizer @ (cross_covariance - gram @ coefficients)[terms]
        linear_effect = _select_effect(linear_effect, residual_covariance, min_effect, np.ones(monitored_count, bool))
        nonlinear_effects = [
            _select_effect(effect, residual_covariance, min_effect, linear_effect != 0) for effect in nonlinear_effects
        ]
        coefficients[terms] = orthogonalizer.T @ [linear_effect, *nonlinear_effects]
    residuals = targets - regressors @ coefficients
    coefficients[:context_count] += _fit_daily_effects(regressors[:, :context_count], residuals, times)
    return np.asarray(coefficients)


def _select_effect(
    effect: Float64Array, residual_covariance: Float64Array, min_effect: float, eligible_mask: BoolArray
) -> Float64Array:
    """Refit `effect` (m,) on a forward selection of the sensors under `eligible_mask`, with 0 for the others.

    A sensor is selected if its effect exceeds `min_effect` conditional standard deviations.
    """
    selected_mask = np.zeros(len(effect), np.bool_)
    precision = np.linalg.inv(residual_covariance)
    marginal_std = np.sqrt(residual_covariance.diagonal())
    weighted_effect = precision @ effect
    remaining_precision = precision.copy()
    while not selected_mask.all():
        conditional_std = 1 / np.sqrt(np.maximum(remaining_precision.diagonal(), 1e-12))
        # A shared effect leaks into each conditional residual, because the other sensors measure it with noise.
        leakage = np.abs(effect) / marginal_std * np.minimum(2 * conditional_std / marginal_std, 0.7)
        effect_sizes = np.abs(weighted_effect) * conditional_std * (eligible_mask & ~selected_mask)
        effect_sizes = effect_sizes * (effect_sizes > np.maximum(min_effect, leakage))
        if not effect_sizes.any():
            break
        sensor = effect_sizes.argmax()
        selected_mask[sensor] = True
        direction = remaining_precision[sensor] / remaining_precision[sensor, sensor]
        weighted_effect = weighted_effect - direction * weighted_effect[sensor]
        remaining_precision = remaining_precision - np.outer(direction, remaining_precision[sensor])
    selected_effect = np.zeros(len(effect))
    selected_effect[selected_mask] = np.linalg.solve(
        precision[np.ix_(selected_mask, selected_mask)], precision[selected_mask] @ effect
    )
    shared_effect = effect - selected_effect
    if eligible_mask.all() and shared_effect @ precision @ shared_effect > MIN_SHARED_EFFECT_NORM**2:
        return effect
    return selected_effect


def _fit_daily_effects(context: Float64Array, residuals: Float64Array, times: TimestampArray) -> Float64Array:
    """Return the significant slopes (c, m) of the daily means of `residuals` (n, m) on those of `context` (n, c)."""
    context_count = context.shape[1]
    day_starts = np.flatnonzero(np.diff((times - times[0]) // DAY, prepend=-1))
    day_row_counts = np.diff(day_starts, append=len(times))
    is_complete_day = day_row_counts > 0.8 * np.median(day_row_counts)
    degrees_of_freedom = is_complete_day.sum() - context_count - 1
    if degrees_of_freedom < 5:
        return np.zeros((context_count, residuals.shape[1]))

    def compute_centred_daily_means(columns: Float64Array) -> Float64Array:
        daily_means = (np.add.reduceat(columns, day_starts) / day_row_counts[:, None])[is_complete_day]
        return np.asarray(daily_means - daily_means.mean(0))

    principal_axes = np.linalg.eigh(residuals.T @ residuals).eigenvectors
    regressors = compute_centred_daily_means(context)
    targets = compute_centred_daily_means(residuals @ principal_axes)
    inverse_gram = np.linalg.inv(regressors.T @ regressors + 1e-9 * np.eye(context_count))
    slopes = inverse_gram @ regressors.T @ targets
    errors = targets - regressors @ slopes
    squared_error = (errors**2).sum(0)
    # Days are not independent, so the variance is inflated as for AR(1) errors.
    autocorrelation = np.clip((errors[1:] * errors[:-1]).sum(0) / (squared_error + 1e-30), 0, 0.9)
    error_variance = squared_error / degrees_of_freedom * (1 + autocorrelation) / (1 - autocorrelation)
    slope_variances = np.outer(inverse_gram.diagonal(), error_variance)
    return np.asarray((slopes * (slopes**2 > MIN_T_STATISTIC**2 * slope_variances)) @ principal_axes.T)
