"""Robust per-cluster covariances. Mahalanobis distance detects a row that violates a correlation between columns."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import BoolArray, Float64Array, IndexArray, Int64Array
from detectors.folof.fuzzy_c_means import split_by_partition
from detectors.folof.statistics import compute_quantile, compute_trimmed_mean

TRIMMING_ITERATIONS = 2
TRIM_FACTOR = 2.5  # the trimmed fraction, as a multiple of the outlier fraction
MIN_RETAINED_FRACTION = 0.5  # of each cluster, so that a high-variance cluster is not trimmed entirely
PRIOR_ROWS_PER_DIMENSION = 2  # the weight of the pooled covariance in each cluster's estimate
RIDGE_FRACTION = 1e-3  # a column that the others predict exactly keeps this fraction of its variance
MAX_IMPUTATION_ITERATIONS = 30


class ClusterCovariances(NamedTuple):
    """The c clusters of p partitions, concatenated. Cluster labels refer to the first partition."""

    centres: Float64Array  # (c, d)
    whitening_matrices: Float64Array  # (c, d, d) the inverse Cholesky factors of the covariances
    cluster_counts: Int64Array  # (p,)
    mean_squared_distances: Float64Array  # (p,) the trimmed mean of the squared Mahalanobis distances

    def compute_dof(self, points: Float64Array) -> tuple[Float64Array, IndexArray]:
        """Return DOF / AvgDOF (n,) of `points` (n, d), averaged over the partitions, and their cluster labels (n,).

        A compact group of outliers can inflate a covariance in one partition, but rarely in all of them.
        """
        squared_distances = _compute_squared_mahalanobis(self.centres, self.whitening_matrices, points)
        blocks = split_by_partition(squared_distances, self.cluster_counts)
        dof = (1 / self.mean_squared_distances) @ [block.min(axis=0) for block in blocks] / len(blocks)
        return dof, blocks[0].argmin(axis=0)

    def compute_residuals(self, points: Float64Array, cluster_labels: IndexArray) -> Float64Array:
        """Return each value's standardized residual (n, d), conditional on the other values in its row."""
        residuals = np.empty_like(points)
        for cluster in range(self.cluster_counts[0]):
            rows = np.flatnonzero(cluster_labels == cluster)
            whitening = self.whitening_matrices[cluster]
            unit_columns = whitening / np.linalg.norm(whitening, axis=0)
            residuals[rows] = (points[rows] - self.centres[cluster]) @ whitening.T @ unit_columns
        return residuals

    def impute(self, points: Float64Array) -> Float64Array:
        """Return a copy of `points` (n, d) with each NaN replaced by its conditional mean in the nearest cluster."""
        is_missing = np.isnan(points)
        imputed = points.copy()
        min_distances = np.full(len(points), np.inf)
        for centre, whitening in zip(self.centres[: self.cluster_counts[0]], self.whitening_matrices, strict=False):
            precision = whitening.T @ whitening
            offsets = _minimize_mahalanobis(np.where(is_missing, 0, points - centre), is_missing, precision)
            squared_distances = np.square(offsets @ whitening.T).sum(axis=1)
            np.copyto(imputed, centre + offsets, where=is_missing & (squared_distances < min_distances)[:, None])
            min_distances = np.minimum(min_distances, squared_distances)
        return imputed


def fit_covariances(
    points: Float64Array,
    partitions: list[IndexArray],
    initial_dof: Float64Array,
    outlier_fraction: float,
    resolutions: Float64Array,
) -> tuple[ClusterCovariances, Float64Array]:
    """Return the covariances of `points` (n, d), and each point's leave-one-out DOF / AvgDOF (n,).

    Args:
        partitions: The cluster labels (n,) of each partition.
        initial_dof: Outlier scores (n,). The first iteration trims the highest.
        outlier_fraction: The largest expected fraction of outliers.
        resolutions: Each column's quantization step (d,), which sets a lower bound on its variance.
    """
    trim_fraction = min(TRIM_FACTOR * outlier_fraction, 0.5)
    fits = [_fit_partition(points, labels, initial_dof, trim_fraction, resolutions) for labels in partitions]
    centres, whitening_matrices, squared_distances = zip(*fits, strict=True)
    trimmed_means = [compute_trimmed_mean(distances, outlier_fraction) for distances in squared_distances]
    # Without a lower bound, near-constant columns would reduce the mean and inflate every DOF.
    mean_squared_distances = np.maximum(trimmed_means, len(resolutions) / 2)
    covariances = ClusterCovariances(
        centres=np.concatenate(centres),
        whitening_matrices=np.concatenate(whitening_matrices),
        cluster_counts=np.array([*map(len, centres)]),
        mean_squared_distances=mean_squared_distances,
    )
    return covariances, (1 / mean_squared_distances) @ squared_distances / len(squared_distances)


def _fit_partition(
    points: Float64Array, labels: IndexArray, scores: Float64Array, trim_fraction: float, resolutions: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return one partition's centres and whitening matrices, and each point's minimum squared distance (n,).

    So that outliers do not inflate a covariance, each iteration excludes `trim_fraction` of the points: first by
    `scores`, then by the distances from the previous iteration.
    """
    for _ in range(TRIMMING_ITERATIONS):
        cluster_rows = [np.flatnonzero(labels == cluster) for cluster in range(labels.max() + 1)]
        cutoff = compute_quantile(scores, 1 - trim_fraction)
        retained_rows = [
            rows[scores[rows] <= max(cutoff, compute_quantile(scores[rows], MIN_RETAINED_FRACTION))]
            for rows in cluster_rows
            if len(rows)
        ]
        clusters = [points[rows] for rows in retained_rows]
        centres, whitening_matrices, member_weights = _estimate_gaussians(clusters, resolutions)
        squared_distances = _compute_squared_mahalanobis(centres, whitening_matrices, points)
        for distances, rows, weight in zip(squared_distances, retained_rows, member_weights, strict=True):
            distances[rows] /= np.maximum(1 - weight * distances[rows], 1e-9)  # leave-one-out, by Sherman-Morrison
        labels = squared_distances.argmin(axis=0)
        scores = squared_distances.min(axis=0)
    return centres, whitening_matrices, scores


def _compute_squared_mahalanobis(
    centres: Float64Array, whitening_matrices: Float64Array, points: Float64Array
) -> Float64Array:
    """Return the squared Mahalanobis distances (c, n) from `centres` (c, d) to `points` (n, d)."""
    squared_distances = np.empty((len(centres), len(points)))
    columns = np.ascontiguousarray(points.T)
    for distances, centre, whitening in zip(squared_distances, centres, whitening_matrices, strict=True):
        whitened = whitening @ columns
        whitened -= (whitening @ centre)[:, None]
        np.einsum("dn,dn->n", whitened, whitened, out=distances)
    return squared_distances


def _estimate_gaussians(
    clusters: list[Float64Array], resolutions: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the centres, the whitening matrices, and the weight (c,) of one member in its cluster's covariance."""
    sizes = np.array([len(members) for members in clusters])
    dimension_count = len(resolutions)
    centres = np.array([np.ones(len(members)) @ members for members in clusters]) / sizes[:, None]
    centred_clusters = [members - centre for members, centre in zip(clusters, centres, strict=True)]
    scatters = np.array([centred.T @ centred for centred in centred_clusters])
    # The pooled covariance is rescaled to each cluster's trace, so a high-variance cluster cannot inflate the others.
    traces = np.trace(scatters, axis1=1, axis2=2)
    prior_row_count = PRIOR_ROWS_PER_DIMENSION * dimension_count
    pooled_weights = prior_row_count * traces / sizes / max(traces.sum(), 1e-300)
    effective_sizes = sizes + prior_row_count
    covariances = (scatters + pooled_weights[:, None, None] * scatters.sum(axis=0)) / effective_sizes[:, None, None]
    variances = np.einsum("cdd->cd", covariances)  # a writable view of the diagonals
    variances += (RIDGE_FRACTION + (dimension_count / sizes.sum()) ** 2) * variances + resolutions**2 / 4 + 1e-12
    # The rows of the factor are normalized first, because inversion fails if their scales differ by many orders.
    deviations = np.sqrt(variances)
    whitening_matrices = np.linalg.inv(np.linalg.cholesky(covariances) / deviations[:, :, None]) / deviations[:, None]
    return centres, whitening_matrices, (1 + pooled_weights) / effective_sizes


def _minimize_mahalanobis(offsets: Float64Array, is_free: BoolArray, precision: Float64Array) -> Float64Array:
    """Minimize each row's distance over the free entries of `offsets` (n, d), by preconditioned conjugate gradients."""
    diagonal = np.diag(precision)
    residual = -(offsets @ precision) * is_free
    direction = np.zeros_like(offsets)
    previous_squared_norm = np.ones((len(offsets), 1))
    for _ in range(min(int(is_free.sum(axis=1).max(initial=0)), MAX_IMPUTATION_ITERATIONS)):
        squared_norm = (residual**2 / diagonal).sum(axis=1, keepdims=True)
        direction = residual / diagonal + squared_norm / previous_squared_norm * direction
        hessian_product = direction @ precision * is_free
        step_size = squared_norm / ((direction * hessian_product).sum(axis=1, keepdims=True) + 1e-300)
        offsets = offsets + step_size * direction
        residual = residual - step_size * hessian_product
        previous_squared_norm = squared_norm + 1e-300
    return offsets
