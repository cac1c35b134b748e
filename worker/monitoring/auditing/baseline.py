"""The baseline of an audit: a fitted FOLOF, and the score that a clean window stays below.

`values` are (rows, sensors), in sensor units and time order.
"""

import math
from typing import NamedTuple

import numpy as np

from detectors import FOLOF
from detectors.folof.blocks import BLOCK_ROW_COUNT, split_into_blocks
from detectors.folof.covariances import fit_covariances
from detectors.folof.lof import compute_univariate_lof
from detectors.folof.scaling import fit_scaler
from detectors.folof.statistics import compute_quantile
from worker.monitoring.auditing.dof_distribution import (
    DofDistribution,
    compute_chi_squared_quantile,
    fit_dof_distribution,
)
from worker.monitoring.auditing.load_curves import fit_load_curves
from worker.monitoring.auditing.residuals import compute_residuals, impute_missing
from worker.monitoring.auditing.shifts import fit_healthy_bounds
from worker.monitoring.auditing.suppression import SuppressionRules
from worker.monitoring.profiling.scaling import CONSTANT_SENSOR_SCALE, fit_scaling
from worker.monitoring.profiling.trends import estimate_trend_variance
from worker.readings import BoolArray, Float64Array

WINDOWS_PER_FALSE_FINDING = 500
SAMPLE_ROW_COUNT = 2048
PRUNING_THRESHOLD = 2.0  # T: rows with a lower DOF cannot be findings, so their LOF is not computed
EXTREME_ROW_COUNT = 32
FOLD_COUNT = 4
TIME_BLOCK_COUNT = 8  # contiguous blocks of rows, assigned to the folds in rotation
MAX_HOLDOUT_RATIO = 3  # of held-out to in-sample DOF; a higher ratio indicates a mode that occurred only once

# Without a model, a cluster is an operating mode if it has both minimums, or else the sufficient fraction.
MIN_MODE_FRACTION = 0.05
MIN_MODE_ROW_COUNT = 40
SUFFICIENT_MODE_FRACTION = 0.15
MIN_HEALTHY_MODE_FRACTION = 0.005  # with a model
MAX_NOISE_DEVIATION = 20  # standard deviations; without a model, a longer tail is attributed to faults


class AuditBaseline(NamedTuple):
    detector: FOLOF
    dof_distribution: DofDistribution
    extreme_residuals: Float64Array  # (rows, sensors): of the healthy rows with the highest DOF, scaled to a DOF of 1
    suppression_rules: SuppressionRules
    healthy_bounds: Float64Array  # (2, sensors): nearly all healthy residuals lie between these

    def estimate_size(self) -> int:
        """Return the approximate size in bytes of a baseline from `fit_healthy_baseline`."""
        array_bytes = self.detector.covariances_.whitening_matrices.nbytes + self.suppression_rules.rare_points.nbytes
        return array_bytes + 4000 * self.dof_distribution.sensor_count

    def compute_threshold(self, row_count: int) -> float:
        """Return the score that one in WINDOWS_PER_FALSE_FINDING clean windows of `row_count` rows exceeds."""
        dof = self.dof_distribution.compute_quantile(WINDOWS_PER_FALSE_FINDING * row_count)
        factors = compute_univariate_lof(self.detector.residual_lof_, self.extreme_residuals * math.sqrt(dof))[0]
        return dof * max(compute_quantile(factors @ self.detector.weights_, 0.75), 1)

    def is_in_load_range(self, values: Float64Array) -> BoolArray:
        """Return whether each row's load is one that the healthy rows cover."""
        return self.suppression_rules.load_curves[0].is_in_observed_range(self.detector.scaler_.transform(values))

    def is_suppressed(self, values: Float64Array, is_sustained: BoolArray) -> BoolArray:
        """Return whether each row is healthy regardless of its score."""
        points = self.detector.scaler_.transform(values)
        noise_radius = compute_chi_squared_quantile(values.shape[1], WINDOWS_PER_FALSE_FINDING * BLOCK_ROW_COUNT) ** 0.5
        return np.concatenate(
            [
                self.suppression_rules.match_points(
                    points[rows], is_sustained[rows], self.detector.covariances_, noise_radius
                )
                for rows in split_into_blocks(np.arange(len(points)))
            ]
        )


def fit_window_baseline(values: Float64Array) -> AuditBaseline:
    """Fit a baseline to the audited window itself. Most rows must be healthy, and no column all NaN."""
    imputed = _interpolate_missing(values)
    min_mode_fraction = min(max(MIN_MODE_FRACTION, MIN_MODE_ROW_COUNT / len(values)), SUFFICIENT_MODE_FRACTION)
    is_complete = ~np.isnan(values).any(axis=1)
    has_enough_complete_rows = is_complete.sum() >= max(MIN_MODE_ROW_COUNT, 5 * values.shape[1])
    detector = _create_detector(min_mode_fraction, _estimate_resolutions(imputed))
    detector.fit(imputed[is_complete] if has_enough_complete_rows else imputed)
    if not is_complete.all():
        imputed = _impute_with_noise(detector, values)
        detector.fit(imputed)
    baseline = _calibrate_baseline(detector, imputed)
    distribution = baseline.dof_distribution.limit_tail(MAX_NOISE_DEVIATION, WINDOWS_PER_FALSE_FINDING * len(values))
    return baseline._replace(dof_distribution=distribution)


def fit_healthy_baseline(values: Float64Array, rounding_units: Float64Array) -> AuditBaseline:
    """Fit a baseline to healthy rows without NaN, to audit readings that are rounded to `rounding_units` (sensors,)."""
    scaling = fit_scaling(values, values.shape[1])
    trend_allowance = 2 * scaling.scale * np.sqrt(estimate_trend_variance((values - scaling.centre) / scaling.scale))
    resolutions = np.hypot(np.maximum(_estimate_resolutions(values), rounding_units), trend_allowance)
    detector = _create_detector(MIN_HEALTHY_MODE_FRACTION, resolutions).fit(values)
    baseline = _calibrate_baseline(detector, values)
    is_rare = detector.decision_scores_ > baseline.compute_threshold(len(values))
    # The baseline is cached, and the detector's per-row results are most of its size.
    del detector.dimension_factors_, detector.dimension_densities_, detector.candidate_points_, detector.candidates_
    del detector.factors_, detector.dof_, detector.clusters_, detector.labels_, detector.decision_scores_
    return baseline._replace(
        suppression_rules=baseline.suppression_rules._replace(rare_points=detector.scaler_.transform(values[is_rare])),
        healthy_bounds=fit_healthy_bounds(compute_residuals(detector, values)),
    )


def _create_detector(min_mode_fraction: float, resolutions: Float64Array) -> FOLOF:
    # shape=1 uses only Mahalanobis distance: sensors are correlated, and Euclidean distance hides a broken correlation.
    return FOLOF(
        T=PRUNING_THRESHOLD, shape=1.0, small=min_mode_fraction, sample=SAMPLE_ROW_COUNT, resolution=resolutions
    )


def _calibrate_baseline(detector: FOLOF, values: Float64Array) -> AuditBaseline:
    """Build the baseline of a `detector` that was fitted to `values`, with no healthy bounds and no rare points."""
    sensor_count = values.shape[1]
    dof = _compute_held_out_dof(detector, values)
    # Coarsely quantized sensors leave no tail to extrapolate, so the median is at least that of Gaussian noise.
    min_median = compute_chi_squared_quantile(sensor_count, 2) / detector.covariances_.mean_squared_distances.mean()
    distribution = fit_dof_distribution(dof, sensor_count, min_median)
    healthy_rows = np.flatnonzero(dof <= distribution.compute_quantile(len(dof)))
    extreme_rows = healthy_rows[np.argsort(dof[healthy_rows])[-EXTREME_ROW_COUNT:]]
    extreme_scales = np.sqrt(np.maximum(detector.dof_[extreme_rows], 1))
    sampled_rows = healthy_rows[:: len(healthy_rows) // BLOCK_ROW_COUNT + 1]
    return AuditBaseline(
        detector=detector,
        dof_distribution=distribution,
        extreme_residuals=compute_residuals(detector, values[extreme_rows]) / extreme_scales[:, None],
        suppression_rules=SuppressionRules(
            np.zeros((0, sensor_count)), fit_load_curves(detector.scaler_.transform(values[sampled_rows]))
        ),
        healthy_bounds=np.zeros((2, sensor_count)),
    )


def _compute_held_out_dof(detector: FOLOF, values: Float64Array) -> Float64Array:
    """Return each row's DOF (rows,) by blocked cross-validation, since autocorrelation biases in-sample DOF low."""
    scaler = detector.scaler_
    dof = detector.dof_.copy()
    folds = np.arange(len(values)) * TIME_BLOCK_COUNT // len(values) % FOLD_COUNT
    sampled_rows = np.random.default_rng(0).permutation(len(values))[:SAMPLE_ROW_COUNT]
    sample = scaler.transform(values[sampled_rows])
    partitions = np.array(detector.clustering_.assign_large_clusters(sample))
    for fold in range(FOLD_COUNT):
        is_training = folds[sampled_rows] != fold
        initial_dof = detector.dof_[sampled_rows[is_training]]
        covariances, _ = fit_covariances(
            sample[is_training], list(partitions[:, is_training]), initial_dof, detector.small, scaler.resolutions
        )
        for rows in split_into_blocks(np.flatnonzero(folds == fold)):
            held_out_dof, _ = covariances.compute_dof(scaler.transform(values[rows]))
            dof[rows] = np.minimum(held_out_dof, MAX_HOLDOUT_RATIO * dof[rows])
    return dof


def _impute_with_noise(detector: FOLOF, values: Float64Array) -> Float64Array:
    """Impute stochastically. Noise-free imputation would shrink the covariances and make observed values outliers."""
    imputed = impute_missing(detector, values)
    conditional_std = detector.scaler_.scales / np.linalg.norm(detector.covariances_.whitening_matrices, axis=1)
    rows, sensors = np.nonzero(np.isnan(values))
    _, clusters = detector.covariances_.compute_dof(detector.scaler_.transform(imputed))
    noise = np.random.default_rng(0).normal(size=len(rows)).clip(-3, 3)
    imputed[rows, sensors] += conditional_std[clusters[rows], sensors] * noise
    return imputed


def _interpolate_missing(values: Float64Array) -> Float64Array:
    """Replace each NaN by linear interpolation within its column."""
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    rows = np.arange(len(values))
    columns = zip(values.T, ~is_missing.T, strict=True)
    return np.column_stack([np.interp(rows, rows[is_present], column[is_present]) for column, is_present in columns])


def _estimate_resolutions(values: Float64Array) -> Float64Array:
    """Return each sensor's quantization step (sensors,). A step above both 1 and a tenth of the level is a jump."""
    scaler = fit_scaler(values, robust=True)
    levels = np.abs(scaler.means)
    resolutions = np.minimum(scaler.resolutions * scaler.scales, np.maximum(levels / 10, 1))
    is_varying = np.ptp(values, axis=0) > 1e-12 * levels
    return np.where(is_varying, resolutions, 2 * CONSTANT_SENSOR_SCALE * np.maximum(levels, 1))
