"""A brute-force NumPy implementation of IncDGOF's equations 1 to 10, against which the kernels are tested."""

from typing import NamedTuple

import numpy as np

TIE_TOLERANCE = 1e-9


class OracleResult(NamedTuple):
    """Lists and arrays have one entry per point."""

    neighbourhoods: list[np.ndarray]
    next_nearest: list[int]  # the nearest point outside the neighbourhood
    dist_k: np.ndarray
    dist_k_range: tuple[float, float]
    max_neighbours: int
    sigma: np.ndarray
    dd: np.ndarray
    ddf: np.ndarray
    incdgof: np.ndarray


def argsort_with_ties(distances, count):
    """Return the indices of the `count` smallest distances in ascending order, with ties ordered by index."""
    sort_keys = np.full(len(distances), np.inf)
    group_distance = -1.0
    for rank, row in enumerate(np.argsort(distances)):
        if distances[row] > group_distance * (1 + TIE_TOLERANCE):
            if rank >= count:
                break
            group_distance = distances[row]
        sort_keys[row] = group_distance
    return np.argsort(sort_keys, kind="stable")[:count]


def evaluate_points(points, k, alpha=0.5, scales=1, epsilon=1e-6, fitted=None):
    """Evaluate every equation for every point. `fitted` supplies dist_min, dist_max and max_neighbours."""
    max_neighbours = fitted.max_neighbours if fitted else min(2 * k, len(points) - 2)
    neighbourhoods = []
    next_nearest = []
    list_distances = []
    for row, point in enumerate(points):
        distances = np.linalg.norm(points - point, axis=1)
        distances[row] = np.inf
        order = argsort_with_ties(distances, max_neighbours + 1)
        size = k
        while size < max_neighbours and distances[order[size]] <= distances[order[k - 1]] * (1 + TIE_TOLERANCE):
            size += 1
        neighbourhoods.append(order[:size])
        next_nearest.append(order[size])
        list_distances.append(distances[order[: size + 1]])
    dist_k = np.array([distances[:-1].sum() / k for distances in list_distances])
    dist_min, dist_max = fitted.dist_k_range if fitted else (dist_k.min(), dist_k.max())
    sigma = alpha * (dist_max + dist_min + epsilon - np.minimum(dist_k, dist_max))

    dd = np.empty(len(points))
    for row, distances in enumerate(list_distances):
        widths = sigma[row] * 2.0 ** np.arange(scales)
        kernel_distances = np.sqrt(-2 * np.expm1(-((distances[:, None] / widths) ** 2)).mean(axis=1))
        is_distinct = np.diff(kernel_distances, prepend=-1) > TIE_TOLERANCE
        ranks = np.arange(1, len(distances) + 1)
        densities = (1 + ranks) / np.cumsum(np.cumsum(kernel_distances * is_distinct))
        dd[row] = ((np.diff(densities) / densities[:-1]) ** 2 / ranks[:-1]).sum()
    ddf = np.empty(len(points))
    for row, neighbours in enumerate(neighbourhoods):
        ddf[row] = ((1 - dd[neighbours] / dd[row]) ** 2 / np.arange(1, len(neighbours) + 1)).sum()
    mean_neighbour_ddf = np.array([ddf[neighbours].mean() for neighbours in neighbourhoods])
    return OracleResult(
        neighbourhoods=neighbourhoods,
        next_nearest=next_nearest,
        dist_k=dist_k,
        dist_k_range=(dist_min, dist_max),
        max_neighbours=max_neighbours,
        sigma=sigma,
        dd=dd,
        ddf=ddf,
        incdgof=np.maximum(ddf, 1e-12) / np.maximum(mean_neighbour_ddf, 1e-12),
    )


def evaluate_with_record(points, record, k, fitted, **parameters):
    """Return the result after inserting `record` into the distinct `points`, and the record's row in it."""
    distances = np.linalg.norm(points - record, axis=1)
    if distances.min() <= TIE_TOLERANCE:
        return fitted, distances.argmin()
    return evaluate_points(np.vstack([points, record]), k, fitted=fitted, **parameters), len(points)


def drop_duplicate_rows(points):
    return points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
