"""Fuzzy C-Means for several cluster counts at once, and the elbow rule that selects one (sections 3.2 and 4.1).

A partition is the clustering for one cluster count. `m` is the fuzziness exponent.
"""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np

from detectors.arrays import BoolArray, Float64Array

MAX_ITERATIONS = 100
TRIALS_PER_CENTRE = 6  # in greedy k-means++
MIN_SQUARED_DISTANCE = 1e-12  # avoids division by zero for a point that coincides with a centre


def choose_fuzziness(dimension_count: int) -> float:
    """Return an m of at most 2 and below d / (d - 2), above which all centres can converge to the mean."""
    return min(2.0, 1 + 2 / dimension_count)


def compute_squared_distances(centres: Float64Array, points: Float64Array) -> Float64Array:
    """Return the squared Euclidean distances (c, n) from `centres` (c, d) to `points` (n, d)."""
    squared_distances: Float64Array = (-2 * centres) @ points.T
    squared_distances += np.einsum("nd,nd->n", points, points)
    squared_distances += np.einsum("cd,cd->c", centres, centres)[:, None]
    return np.maximum(squared_distances, MIN_SQUARED_DISTANCE, out=squared_distances)


def compute_memberships(squared_distances: Float64Array, m: float) -> Float64Array:
    """Return the memberships (c, n) that minimize Eq. 13 for `squared_distances` (c, n)."""
    memberships: Float64Array = (squared_distances.min(axis=0) / squared_distances) ** (1 / (m - 1))
    memberships /= memberships.sum(axis=0)
    return memberships


def compute_objective_terms(squared_distances: Float64Array, m: float) -> Float64Array:
    """Return each point's term (n,) of Eq. 13. This is its DOF: the decrease in the objective if it is removed."""
    return np.asarray((compute_memberships(squared_distances, m) ** m * squared_distances).sum(axis=0))


def fit_centres(points: Float64Array, cluster_counts: range, m: float, rng: np.random.Generator) -> Float64Array:
    """Return the concatenated centres (sum of `cluster_counts`, d) of one partition of `points` (n, d) per count.

    Iteration stops when the objective decreases by less than its mean term per point.
    """
    initial_centres = _sample_initial_centres(points, max(cluster_counts), rng)
    centres = np.concatenate([initial_centres[:count] for count in cluster_counts])
    centre_partitions = np.repeat(np.arange(len(cluster_counts)), cluster_counts)
    partition_indicator = (centre_partitions == np.arange(len(cluster_counts))[:, None]).astype(np.float64)
    previous_objective = np.inf
    for _ in range(MAX_ITERATIONS):
        # All partitions are updated together, because NumPy's per-call overhead dominates on a small sample.
        squared_distances = compute_squared_distances(centres, points)
        min_distances = np.stack([block.min(axis=0) for block in split_by_partition(squared_distances, cluster_counts)])
        distance_ratios = np.divide(min_distances[centre_partitions], squared_distances, out=squared_distances)
        weights = distance_ratios ** (1 / (m - 1))
        weight_sums = partition_indicator @ weights
        normalizers = weight_sums**-m
        weights *= distance_ratios
        weights *= normalizers[centre_partitions]  # now the memberships to the power m
        weights += 1e-300  # the centre of an empty cluster moves to the mean
        np.divide(weights @ points, weights.sum(axis=1)[:, None], out=centres)
        objective = (min_distances * weight_sums * normalizers).sum()  # Eq. 13
        if previous_objective - objective <= objective / len(points):
            break
        previous_objective = objective
    return centres


def split_by_partition(array: Float64Array, cluster_counts: Iterable[int]) -> list[Float64Array]:
    """Split an array with one row per centre into one view per partition."""
    return [array[start:stop] for start, stop in pairwise(accumulate(cluster_counts, initial=0))]


def compute_cost(squared_distances: Float64Array, m: float) -> float:
    """Eq. 7 for one partition's `squared_distances` (c, n)."""
    weighted_distances = compute_memberships(squared_distances, m).max(axis=0) * squared_distances.min(axis=0)
    cluster_sums = np.bincount(squared_distances.argmin(axis=0), weighted_distances)
    return float(np.sqrt(cluster_sums).sum() / squared_distances.shape[1])


def find_elbow(costs: Float64Array) -> int:
    """Return the index of the largest second difference of `log(costs)`.

    On a linear scale the first index would nearly always be selected, because the costs are highest there.
    """
    return int(np.diff(np.log(costs), 2).argmax()) + 1 if len(costs) > 2 else 0


def find_small_clusters(squared_distances: Float64Array, min_fraction: float) -> BoolArray:
    """Return the mask (c,) of clusters that are below both `min_fraction` of the points and the mean cluster size."""
    cluster_count, point_count = squared_distances.shape
    sizes = np.bincount(squared_distances.argmin(axis=0), minlength=cluster_count)
    return np.asarray(sizes < point_count * min(min_fraction, 1 / cluster_count))


def _sample_initial_centres(points: Float64Array, centre_count: int, rng: np.random.Generator) -> Float64Array:
    """Sample points by greedy k-means++, so that each well-separated cluster gets a centre."""
    selected_rows = [int(rng.integers(len(points)))]
    min_distances = compute_squared_distances(points[selected_rows], points)[0]
    for uniform_samples in rng.random((centre_count - 1, TRIALS_PER_CENTRE)):
        cumulative_distances = np.cumsum(min_distances)
        trial_rows = np.searchsorted(cumulative_distances, uniform_samples * cumulative_distances[-1])
        trial_distances = np.minimum(min_distances, compute_squared_distances(points[trial_rows], points))
        best_trial = trial_distances.sum(axis=1).argmin()
        selected_rows.append(int(trial_rows[best_trial]))
        min_distances = trial_distances[best_trial]
    return points[selected_rows]
