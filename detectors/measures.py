"""The papers' evaluation metrics. `labels` (n,) are true for an outlier, and higher `scores` (n,) are more anomalous.

`m` is the number of top-scoring rows that count as detected; the default is the number of outliers.
Among equal scores, normal rows rank first, so a tie never improves a metric.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.spatial.distance import cdist, pdist

from detectors.arrays import BoolArray, Float64Array, IndexArray

MAX_DISTANCES_IN_MEMORY = 4_000_000


class ClusterValidityIndices(NamedTuple):
    """Each index is higher for more compact and better separated clusters."""

    ch: float  # Calinski and Harabasz
    dunn: float
    i: float  # Maulik and Bandyopadhyay
    s: float  # the mean silhouette


class WilcoxonResult(NamedTuple):
    plus: float  # R+: the sum of the ranks where the first method's result is higher
    minus: float  # R-
    p: float  # two-sided


def precision(labels: ArrayLike, scores: ArrayLike, m: int | None = None) -> float:
    """Return the fraction of the detected rows that are outliers."""
    return float(_select_top_labels(labels, scores, m).mean())


def noise_factor(labels: ArrayLike, scores: ArrayLike, m: int | None = None) -> float:
    """Return the fraction of the detected rows that are normal."""
    return 1 - precision(labels, scores, m)


def recall(labels: ArrayLike, scores: ArrayLike, m: int | None = None) -> float:
    """Return the fraction of the outliers that are detected."""
    return float(_select_top_labels(labels, scores, m).sum() / _validate_labels(labels).sum())


def rank_power(labels: ArrayLike, scores: ArrayLike, m: int | None = None) -> float:
    """Return 1 if the detected outliers rank first, less the lower they rank, and 0 if none is detected."""
    ranks = np.flatnonzero(_select_top_labels(labels, scores, m)) + 1
    return float(len(ranks) * (len(ranks) + 1) / (2 * ranks.sum())) if len(ranks) else 0.0


def auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the area under the ROC curve: the probability that an outlier outscores a normal row. Ties count half."""
    is_outlier = _validate_labels(labels)
    values = _validate_scores(scores, len(is_outlier))
    if is_outlier.all():
        raise ValueError(f"labels must include a normal row, got {len(is_outlier)} outliers only")
    u_statistic = stats.mannwhitneyu(values[is_outlier], values[~is_outlier], method="asymptotic").statistic
    return float(u_statistic / is_outlier.sum() / (~is_outlier).sum())


def pruning_accuracy(labels: ArrayLike, candidates: ArrayLike) -> float:
    """Return the fraction of the outliers that are among `candidates`, given as row indices or a mask."""
    is_outlier = _validate_labels(labels)
    candidate_rows = np.asarray(candidates)
    return float(is_outlier[candidate_rows].sum() / is_outlier.sum()) if candidate_rows.size else 0.0


def wilcoxon(first: ArrayLike, second: ArrayLike) -> WilcoxonResult:
    """Run the signed-rank test on two methods' results for the same data sets. Zero differences are dropped."""
    differences = np.subtract(first, second, dtype=np.float64)
    differences = differences[differences != 0]
    if not len(differences):
        return WilcoxonResult(0.0, 0.0, 1.0)
    ranks = stats.rankdata(np.abs(differences))
    return WilcoxonResult(
        plus=float(ranks[differences > 0].sum()),
        minus=float(ranks[differences < 0].sum()),
        p=float(stats.wilcoxon(differences).pvalue),
    )


def indices(X: ArrayLike, clusters: ArrayLike) -> ClusterValidityIndices:
    """Return the validity indices of the rows of X (n, d) with the labels `clusters` (n,). Takes O(n²) time."""
    points = np.asarray(X, np.float64)
    _, labels, sizes = np.unique(np.asarray(clusters), return_inverse=True, return_counts=True)
    if points.ndim != 2 or labels.shape != points.shape[:1]:
        raise ValueError(f"X and clusters must have shapes (n, d) and (n,), got {points.shape} and {labels.shape}")
    row_count = len(points)
    cluster_count = len(sizes)
    if not 1 < cluster_count < row_count:
        raise ValueError(f"clusters must have between 2 and {row_count - 1} distinct labels, got {cluster_count}")
    mean_weights = (labels[:, None] == np.arange(cluster_count)) / sizes
    centres = mean_weights.T @ points
    centre_distances = np.linalg.norm(points - centres[labels], axis=1)
    global_distances = np.linalg.norm(points - points.mean(axis=0), axis=1)
    min_separation, max_diameter, mean_distances = _summarize_pairwise_distances(points, labels, mean_weights)
    intra_distances = mean_distances[np.arange(row_count), labels] * sizes[labels] / np.maximum(sizes[labels] - 1, 1)
    inter_distances = np.where(mean_weights > 0, np.inf, mean_distances).min(axis=1)
    with np.errstate(divide="ignore"):  # clusters of identical rows give infinite indices
        variance_ratio = global_distances @ global_distances / (centre_distances @ centre_distances) - 1
        silhouettes = (inter_distances - intra_distances) / np.maximum(intra_distances, inter_distances)
        return ClusterValidityIndices(
            ch=float(variance_ratio * (row_count - cluster_count) / (cluster_count - 1)),
            dunn=float(np.divide(min_separation, max_diameter)),
            i=float((global_distances.sum() / centre_distances.sum() * pdist(centres).max() / cluster_count) ** 2),
            s=float(np.where(sizes[labels] > 1, silhouettes, 0).mean()),
        )


def _summarize_pairwise_distances(
    points: Float64Array, labels: IndexArray, mean_weights: Float64Array
) -> tuple[float, float, Float64Array]:
    """Return the minimum inter-cluster distance, the maximum intra-cluster one, and row-to-cluster means (n, c)."""
    min_separation = np.inf
    max_diameter = 0.0
    mean_distances = []
    chunk_size = max(MAX_DISTANCES_IN_MEMORY // len(points), 1)
    for start in range(0, len(points), chunk_size):
        distances = cdist(points[start : start + chunk_size], points)
        is_same_cluster = labels[start : start + chunk_size, None] == labels
        min_separation = distances.min(where=~is_same_cluster, initial=min_separation)
        max_diameter = distances.max(where=is_same_cluster, initial=max_diameter)
        mean_distances.append(distances @ mean_weights)
    return min_separation, max_diameter, np.concatenate(mean_distances)


def _validate_labels(labels: ArrayLike) -> BoolArray:
    values = np.asarray(labels)
    if values.ndim != 1 or not np.isin(values, (0, 1)).all() or not values.any():
        raise ValueError(f"labels must be a 1-D array of 0 and 1 with at least one 1 (outlier), got {values}")
    return values.astype(np.bool_)


def _validate_scores(scores: ArrayLike, label_count: int) -> Float64Array:
    values = np.asarray(scores, np.float64)
    if values.shape != (label_count,):
        raise ValueError(f"scores must have shape ({label_count},) to match labels, got {values.shape}")
    if np.isnan(values).any():
        raise ValueError(f"scores must not contain NaN, got one at index {np.isnan(values).argmax()}")
    return values


def _select_top_labels(labels: ArrayLike, scores: ArrayLike, m: int | None) -> BoolArray:
    """Return the labels (m,) of the top-scoring rows, in descending order of score."""
    is_outlier = _validate_labels(labels)
    values = _validate_scores(scores, len(is_outlier))
    if m is not None and not 1 <= m <= len(values):
        raise ValueError(f"m must be between 1 and {len(values)}, got {m!r}")
    return is_outlier[np.lexsort((is_outlier, -values))[: m or is_outlier.sum()]]
