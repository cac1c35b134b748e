"""The fitted clustering, and the Euclidean DOF by which Algorithm 1 prunes rows."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import BoolArray, Float64Array, IndexArray, Int64Array
from detectors.folof.fuzzy_c_means import (
    compute_cost,
    compute_objective_terms,
    compute_squared_distances,
    find_elbow,
    find_small_clusters,
    fit_centres,
    split_by_partition,
)
from detectors.folof.statistics import compute_trimmed_mean

MIN_MEAN_SQUARED_DISTANCE = 1e-3  # applies when nearly all rows are identical


class FuzzyClustering(NamedTuple):
    """The partition at the elbow, and the large clusters of all p partitions on the elbow curve."""

    m: float
    costs: Float64Array  # (p,) Eq. 7
    elbow_index: int  # into `costs`
    centres: Float64Array  # (c, d)
    is_small: BoolArray  # (c,)
    mean_dof: float  # AvgDOF
    large_centres: Float64Array  # concatenated over the partitions
    large_cluster_counts: Int64Array  # (p,)
    mean_squared_distances: Float64Array  # (p,) the trimmed mean, to the nearest large centre

    def assign_clusters(self, points: Float64Array) -> IndexArray:
        """Return the index (n,) of the centre nearest to each of `points` (n, d)."""
        return np.asarray(compute_squared_distances(self.centres, points).argmin(axis=0))

    def assign_large_clusters(self, points: Float64Array) -> list[IndexArray]:
        """Return the nearest large cluster (n,) in the elbow, coarsest and finest partitions, without duplicates."""
        centres = split_by_partition(self.large_centres, self.large_cluster_counts)
        partition_indices = dict.fromkeys([self.elbow_index, 0, len(centres) - 1])
        return [compute_squared_distances(centres[index], points).argmin(axis=0) for index in partition_indices]

    def compute_paper_dof(self, points: Float64Array) -> Float64Array:
        """Return DOF / AvgDOF (n,) as the paper defines it."""
        return compute_objective_terms(compute_squared_distances(self.centres, points), self.m) / self.mean_dof

    def compute_robust_dof(self, points: Float64Array) -> Float64Array:
        """Return DOF / AvgDOF (n,) from the nearest large cluster, averaged over the partitions.

        This is robust to a group of outliers that attracts its own centre, and to an ambiguous elbow.
        """
        squared_distances = compute_squared_distances(self.large_centres, points)
        blocks = split_by_partition(squared_distances, self.large_cluster_counts)
        return np.asarray((1 / self.mean_squared_distances) @ [block.min(axis=0) for block in blocks] / len(blocks))


def fit_clustering(
    points: Float64Array, cluster_counts: range, m: float, min_fraction: float, rng: np.random.Generator
) -> FuzzyClustering:
    """Partition `points` (n, d) once for each of `cluster_counts`. See `find_small_clusters` for `min_fraction`."""
    centres = fit_centres(points, cluster_counts, m, rng)
    distance_blocks = split_by_partition(compute_squared_distances(centres, points), cluster_counts)
    costs = np.array([compute_cost(block, m) for block in distance_blocks])
    elbow_index = find_elbow(costs)
    large_masks = [~find_small_clusters(block, min_fraction) for block in distance_blocks]
    mean_squared_distances = [
        compute_trimmed_mean(block[is_large].min(axis=0), min_fraction)
        for block, is_large in zip(distance_blocks, large_masks, strict=True)
    ]
    return FuzzyClustering(
        m=m,
        costs=costs,
        elbow_index=elbow_index,
        centres=split_by_partition(centres, cluster_counts)[elbow_index],
        is_small=~large_masks[elbow_index],
        mean_dof=float(compute_objective_terms(distance_blocks[elbow_index], m).mean()),
        large_centres=centres[np.concatenate(large_masks)],
        large_cluster_counts=np.array([is_large.sum() for is_large in large_masks]),
        mean_squared_distances=np.maximum(mean_squared_distances, MIN_MEAN_SQUARED_DISTANCE),
    )
