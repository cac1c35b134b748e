"""The multivariate reachability density, which is reported but not used in scores."""

import numpy as np
lazy from scipy.spatial import KDTree

from detectors.arrays import Float64Array


def compute_joint_densities(points: Float64Array, k: int, min_distance: float) -> Float64Array:
    """Eq. 2 over all dimensions: return the density (n,) of each of `points` (n, d) among the others."""
    k = min(k, len(points) - 1)
    if k < 1:
        return np.full(len(points), 1 / min_distance)
    distances, neighbours = KDTree(points).query(points, range(2, k + 2))
    k_distances = np.maximum(distances[:, -1], min_distance)
    return np.asarray(1 / np.maximum(distances, k_distances[neighbours]).mean(axis=1))
