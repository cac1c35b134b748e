"""Seeded point sets that each exercise an edge case of a neighbour search."""

import numpy as np

DISTRIBUTIONS = ("gaussian", "grid", "mixed_variance", "large_offset", "extreme_outlier")


def generate_points(distribution, row_count, column_count, seed):
    """Return training points and ten records.

    Six records are from the same distribution, one is a training point, one is a near duplicate, and two are outliers.
    """
    points = np.random.default_rng(seed).normal(size=(row_count + 6, column_count))
    if distribution == "grid":  # duplicate rows and tied distances
        points = np.round(points * (8 if column_count == 1 else 1.5)) * 0.1
        points[:4] = 0.1 * np.arange(4)[:, None]
    elif distribution == "mixed_variance":
        points[::2] = 5 + points[::2] * 0.01
    elif distribution == "large_offset":  # two clusters, within which float32 barely distinguishes points
        points[::2] += 3e6
    elif distribution == "extreme_outlier":
        points[0] *= 1e9
    training_points, records = np.split(points, [row_count])
    edge_cases = [training_points[3], training_points[5] + 1e-7, records[0] + 6, records[1] - 300]
    return training_points, np.vstack([records, *edge_cases])
