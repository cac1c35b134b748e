"""The Local Outlier Factor of each dimension separately, computed on sorted values (Eq. 1 to 3)."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import Float64Array, Int64Array
from detectors.jit.decorators import kernel

TIE_RATIO = 1 + 1e-9  # scaling introduces rounding differences between equal distances


class UnivariateLof(NamedTuple):
    """The sorted distinct values of each of d dimensions, concatenated, and their LOF statistics."""

    offsets: Int64Array  # (d + 1,) the start of each dimension
    values: Float64Array
    counts: Int64Array
    k_distances: Float64Array
    densities: Float64Array
    min_distances: Float64Array  # (d,) the minimum reachability distance; keeps the density of ties finite
    k: int


def fit_univariate_lof(points: Float64Array, k: int, min_distances: Float64Array) -> UnivariateLof:
    """Fit each column of `points` (n, d) with k neighbours."""
    sorted_columns = np.sort(points.T, axis=1)
    is_distinct = np.ones(sorted_columns.shape, np.bool_)
    is_distinct[:, 1:] = sorted_columns[:, 1:] > sorted_columns[:, :-1]
    offsets = np.concatenate([[0], np.cumsum(is_distinct.sum(axis=1))])
    values = sorted_columns[is_distinct]
    counts = np.diff(np.flatnonzero(is_distinct), append=is_distinct.size)
    lof = UnivariateLof(offsets, values, counts, np.zeros(len(values)), np.zeros(len(values)), min_distances, k)
    dimensions = np.repeat(np.arange(len(min_distances)), np.diff(offsets))
    # The densities depend on the k-distances, so this takes two passes.
    lof = lof._replace(k_distances=_query_neighbourhoods(lof, dimensions, values, exclude_self=True)[0])
    return lof._replace(densities=_query_neighbourhoods(lof, dimensions, values, exclude_self=True)[1])


def compute_univariate_lof(lof: UnivariateLof, points: Float64Array, exclude_self: bool = False) -> Float64Array:
    """Return the outlier factor and reachability density (2, n, d) of each value of `points` (n, d).

    Set `exclude_self` if the points were passed to `fit_univariate_lof`, so that none is its own neighbour.
    """
    dimensions = np.repeat(np.arange(points.shape[1]), len(points))
    _, densities, neighbour_densities = _query_neighbourhoods(lof, dimensions, points.T.flatten(), exclude_self)
    factors = neighbour_densities / densities  # Eq. 3
    return np.stack([factors, densities]).reshape(2, *points.T.shape).transpose(0, 2, 1)


def _query_neighbourhoods(
    lof: UnivariateLof, dimensions: Int64Array, queries: Float64Array, exclude_self: bool
) -> Float64Array:
    """Return the k-distance, density and mean neighbour density (3, n) of each query in its dimension."""
    results = np.empty((3, len(queries)))
    _scan_neighbourhoods(*lof, dimensions, queries, int(exclude_self), results)
    return results


@kernel
def _scan_neighbourhoods(
    offsets: Int64Array,
    values: Float64Array,
    counts: Int64Array,
    k_distances: Float64Array,
    densities: Float64Array,
    min_distances: Float64Array,
    k: int,
    dimensions: Int64Array,
    queries: Float64Array,
    self_count: int,
    results: Float64Array,
) -> None:
    """Locate each query by binary search, then expand outwards. `self_count` equal values are not neighbours."""
    for index in range(len(queries)):
        query = queries[index]
        min_distance = min_distances[dimensions[index]]
        start = offsets[dimensions[index]]
        stop = offsets[dimensions[index] + 1]
        low = start
        high = stop
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if values[middle] < query else (low, middle)
        left = low - 1
        right = low
        neighbour_count = 0
        k_distance = 0.0
        reachability_sum = 0.0
        density_sum = 0.0
        while left >= start or right < stop:
            left_distance = query - values[left] if left >= start else np.inf
            right_distance = values[right] - query if right < stop else np.inf
            is_left_nearer = left_distance < right_distance
            distance, neighbour = (left_distance, left) if is_left_nearer else (right_distance, right)
            if neighbour_count >= k and distance > k_distance * TIE_RATIO:
                break
            left, right = (left - 1, right) if is_left_nearer else (left, right + 1)
            count = counts[neighbour] - (self_count if distance == 0 else 0)
            k_distance = distance if neighbour_count < k else k_distance
            neighbour_count += count
            bounded_distance = distance if distance > min_distance else min_distance
            neighbour_k_distance = k_distances[neighbour]
            reachability = neighbour_k_distance if neighbour_k_distance > distance else bounded_distance  # Eq. 1
            reachability_sum += count * reachability
            density_sum += count * densities[neighbour]
        density = neighbour_count / reachability_sum if neighbour_count else 1 / min_distance  # Eq. 2
        results[0, index] = k_distance if k_distance > min_distance else min_distance
        results[1, index] = density
        results[2, index] = density_sum / neighbour_count if neighbour_count else density
