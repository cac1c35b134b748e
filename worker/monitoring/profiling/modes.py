"""Detection of operating modes."""

import numpy as np

from worker.readings import Float64Array, IndexArray

MAX_MODE_COUNT = 5
K_MEANS_ITERATION_COUNT = 8


def assign_modes(centred: Float64Array) -> IndexArray:
    """Return the mode index (n,) of each row of `centred` (n, m), by k-means on the first principal component.

    All indices are 0 if the rows do not form distinct clusters.
    """
    coordinates = centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    low, high = np.quantile(coordinates, [0.02, 0.98])
    for mode_count in range(2, MAX_MODE_COUNT + 1):
        centres = np.linspace(low, high, mode_count)
        for _ in range(K_MEANS_ITERATION_COUNT):
            modes = np.searchsorted((centres[1:] + centres[:-1]) / 2, coordinates)
            sums = np.bincount(modes, coordinates, mode_count)
            centres = (sums + centres) / (np.bincount(modes, minlength=mode_count) + 1)
        # The limit is half of the within-cluster variance of a uniform distribution.
        if np.var(coordinates - centres[modes]) < 0.5 * coordinates.var() / mode_count**2:
            return np.asarray(modes)
    return np.zeros(len(centred), np.intp)
