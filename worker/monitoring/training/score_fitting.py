"""Fitting of the score parameters to out-of-fold features."""

from collections.abc import Mapping

import numpy as np

from worker.monitoring.model.score_parameters import (
    AVERAGED_COMPONENT_COUNT,
    COMPONENTS,
    INNOVATION,
    MAX_MEAN_Z_SCORE,
    MAX_Z_SCORE,
    MEAN_RESIDUAL_NORM,
    RESIDUAL_VARIANT_COUNT,
    ScoreParameters,
)
from worker.monitoring.scoring.alarm import compute_trigger_scores
from worker.monitoring.scoring.detector_arrays import DetectorInput
from worker.monitoring.scoring.features import DIST_K_COLUMN, INCDGOF_COLUMN
from worker.monitoring.training.calibration import fit_peak_distribution
from worker.monitoring.training.cross_validation import FOLD_COUNT, OutOfFoldResult
from worker.monitoring.training.joint_components import (
    JointInput,
    compute_components,
    compute_raw_scores,
    compute_residual_variants,
)
from worker.monitoring.training.scaled_history import ScaledHistory
from worker.readings import BoolArray, Float64Array

# By training method, the weight of each component after division by its healthy 90th percentile.
COMPONENT_WEIGHTS: Mapping[str, Mapping[str, float]] = frozendict(
    default=frozendict(
        innovation_norm=2.0,
        mean_residual_norm=1.0,
        max_mean_z_score=1.0,
        neighbour_distance=0.5,
        bounded_incdgof=0.1,
        max_z_score=1.0,
    ),
    paper=frozendict(incdgof=1.0),
)
MIN_COMPONENT_SCALES = np.array([0.5, 0.1, 0.1, 0.5, 0.5, 1.0, 4.0])  # lower bounds of those percentiles, by component
SHRINKAGE = 0.003  # the minimum relative inflation of each variance, so that no relation between sensors is exact
MIN_VARIANCE = 3e-4
NEGLIGIBLE_SHIFT = 2.5  # standard deviations of the averaged residual


def fit_score_parameters(
    out_of_fold: OutOfFoldResult, scaled_history: ScaledHistory, method: str, fit_mask: BoolArray | None = None
) -> tuple[ScoreParameters, Float64Array]:
    """Fit the rows under `fit_mask` (n,), by default all, with the COMPONENT_WEIGHTS of `method`.

    Returns the parameters, and the raw score (n,) of every row under covariances fitted without its fold.
    """
    row_count, monitored_count = scaled_history.values.shape
    fit_mask = np.ones(row_count, np.bool_) if fit_mask is None else fit_mask
    initial_parameters = _fit_initial_parameters(out_of_fold.features[:, :monitored_count], fit_mask)

    def fit_precision(scatter: Float64Array, scatter_row_count: int) -> Float64Array:
        covariances = scatter / max(scatter_row_count, 1)
        variances = np.einsum("vss->vs", covariances)  # a writable view of the diagonals
        shrinkage = SHRINKAGE + (monitored_count / row_count) ** 2
        variances += shrinkage * variances + scaled_history.noise_floor + MIN_VARIANCE
        variances[:INNOVATION] += scaled_history.trend_variance
        return np.asarray(np.linalg.inv(covariances), float)

    # 1. Accumulate the scatter matrix of each residual variant, by fold.
    fold_masks = [out_of_fold.folds == fold for fold in range(FOLD_COUNT)]
    stride = row_count // 8192 + 1
    fold_inputs = [
        JointInput(out_of_fold.features[mask], out_of_fold.missing_mask[mask], out_of_fold.continuity[mask])
        for mask in fold_masks
    ]
    fold_scatters = []
    innovation_samples = []
    for fold_mask, fold_input in zip(fold_masks, fold_inputs, strict=True):
        residuals = compute_residual_variants(initial_parameters, fold_input)[:, fit_mask[fold_mask]]
        fold_scatters.append(residuals.transpose(0, 2, 1) @ residuals)
        innovation_samples.append(residuals[INNOVATION, ::stride].copy())
    total_scatter = np.sum(fold_scatters, axis=0)
    precision = fit_precision(total_scatter, int(fit_mask.sum()))

    # 2. Estimate the medians of the averaged components.
    sample_rows = np.flatnonzero(fit_mask)[::stride]
    innovations = np.vstack(innovation_samples)
    norms = np.sqrt(np.abs(np.einsum("ij,ij->i", innovations @ precision[INNOVATION], innovations)))
    median_norm = np.median(norms[norms > 0]) if norms.any() else 0.0
    dist_k, incdgof = np.median(out_of_fold.features[sample_rows][:, [DIST_K_COLUMN, INCDGOF_COLUMN]], axis=0)
    parameters = initial_parameters._replace(component_medians=np.array([median_norm, dist_k, incdgof / (1 + incdgof)]))

    # 3. Compute each fold's components under the covariances of the other folds.
    components = np.empty((row_count, len(COMPONENTS)))
    for fold_mask, fold_input, fold_scatter in zip(fold_masks, fold_inputs, fold_scatters, strict=True):
        fold_precision = fit_precision(total_scatter - fold_scatter, (fit_mask & ~fold_mask).sum())
        components[fold_mask] = compute_components(parameters._replace(precision=fold_precision), fold_input)

    # 4. Normalize the weights.
    component_scales = np.maximum(np.quantile(components[sample_rows], 0.9, 0), MIN_COMPONENT_SCALES)
    weights = np.array([COMPONENT_WEIGHTS[method].get(name, 0) for name in COMPONENTS]) / component_scales
    weighted_sums = components[:, :MAX_Z_SCORE] @ weights[:MAX_Z_SCORE]
    max_z_scores = components[:, MAX_Z_SCORE]
    if weights[MAX_Z_SCORE] and weighted_sums.any():
        # With this weight, `max_z_score` crosses the threshold as rarely as the weighted sum raises an episode.
        sum_threshold, z_score_threshold = (
            fit_peak_distribution(series[fit_mask], out_of_fold.sample_interval).get_threshold(1)
            for series in (compute_trigger_scores(weighted_sums), max_z_scores)
        )
        weights[MAX_Z_SCORE] = sum_threshold / max(z_score_threshold, MIN_COMPONENT_SCALES[MAX_Z_SCORE])
    return parameters._replace(precision=precision, weights=weights), compute_raw_scores(components, weights)


def select_detector_input(
    out_of_fold: OutOfFoldResult, scaled_history: ScaledHistory, rows: BoolArray | slice
) -> DetectorInput:
    """Return `rows` of the history for `DetectorParameters.create_uncalibrated`, one sample interval apart."""
    features = out_of_fold.features[rows]
    return DetectorInput(
        times=np.zeros(len(features), np.int64),
        points=scaled_history.values[rows],
        features=features,
        compensated_features=features,
        missing_mask=out_of_fold.missing_mask[rows],
        continuity=out_of_fold.continuity[rows],
        outcomes=np.zeros(len(features), np.uint8),
        inhibited_mask=np.zeros(len(features), np.bool_),
    )


def _fit_initial_parameters(residuals: Float64Array, fit_mask: BoolArray) -> ScoreParameters:
    """Return parameters that suffice to impute missing values and compute the variants of `residuals` (n, m)."""
    residuals = residuals * fit_mask[:, None]
    row_count = fit_mask.sum()
    sum_of_squares = np.einsum("ij,ij->j", residuals, residuals) + 1e-12
    covariance = (residuals.T @ residuals + np.diag(SHRINKAGE * sum_of_squares)) / row_count
    precision = np.linalg.inv(covariance + MIN_VARIANCE * np.eye(len(covariance)))
    return ScoreParameters(
        precision=np.tile(precision, (RESIDUAL_VARIANT_COUNT, 1, 1)),
        autocorrelation=np.einsum("ij,ij->j", residuals[1:], residuals[:-1]) / sum_of_squares,
        residual_std=np.sqrt(sum_of_squares / row_count),
        component_medians=np.zeros(AVERAGED_COMPONENT_COUNT),
        weights=np.zeros(len(COMPONENTS)),
    )


def compute_min_margin(parameters: ScoreParameters, scaled_history: ScaledHistory) -> float:
    """Return the raw score that a sustained NEGLIGIBLE_SHIFT adds. Tied scores have no tail to give such a margin."""
    shift_weight = parameters.weights[[MEAN_RESIDUAL_NORM, MAX_MEAN_Z_SCORE]].sum()
    return float(NEGLIGIBLE_SHIFT * shift_weight / np.sqrt(1 + scaled_history.trend_variance.min()))
