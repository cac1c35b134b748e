"""The features of a reading, computed from one nearest-neighbour search."""

import numpy as np

from detectors.incdgof.reference import Measures
from detectors.jit.decorators import kernel
from detectors.jit.simd import FLOAT64_LANES, broadcast, make_prefix_mask, masked_load, masked_store
from worker.monitoring.model.linear_algebra import multiply_vector_matrix
from worker.readings import Float64Array

MAX_GAIN = 10.0

# A feature row is the residual (m,) from the mean of the neighbours, followed by these columns.
DIST_K_COLUMN = -3
INCDGOF_COLUMN = -2
GAIN_COLUMN = -1
SCALAR_FEATURE_COUNT = 3


@kernel
def compute_features(
    points: Float64Array,
    measures: Measures,
    reference_points: Float64Array,
    inverse_whitening: Float64Array,
    neighbour_weight: Float64Array,
    dense_region_distance: float,
) -> Float64Array:
    """Return the features (n, m + SCALAR_FEATURE_COUNT) of `points` (n, m). Rows are independent of each other.

    Where the neighbours' mean dist_k is below `dense_region_distance`, the residual and dist_k are multiplied by a gain
    of up to MAX_GAIN. For a NaN point the scalar features are NaN and the residual is uninitialized.
    """
    row_count, monitored_count = points.shape
    k = measures.neighbours.shape[1]
    features = np.empty((row_count, monitored_count + SCALAR_FEATURE_COUNT))
    neighbour_sum = np.empty(monitored_count)
    scaled_point = np.empty(monitored_count)
    scaled_neighbour_sum = np.empty(monitored_count)
    for row in range(row_count):
        features[row, DIST_K_COLUMN] = features[row, INCDGOF_COLUMN] = features[row, GAIN_COLUMN] = np.nan
        if np.isnan(points[row, 0]):
            continue
        for start in range(0, monitored_count, FLOAT64_LANES):
            lane_mask = make_prefix_mask(monitored_count - start)
            total = broadcast(0.0)
            for rank in range(k):
                offset = measures.neighbours[row, rank] * monitored_count + start
                total = total + masked_load(reference_points, offset, lane_mask)
            masked_store(neighbour_sum, start, lane_mask, total)
        multiply_vector_matrix(points[row], inverse_whitening, scaled_point)
        multiply_vector_matrix(neighbour_sum, inverse_whitening, scaled_neighbour_sum)
        gain = min(max(dense_region_distance / measures.neighbours_dist_k[row], 1.0), MAX_GAIN)
        for sensor in range(monitored_count):
            expected = scaled_neighbour_sum[sensor] * neighbour_weight[sensor] / k
            features[row, sensor] = (scaled_point[sensor] - expected) * gain
        features[row, DIST_K_COLUMN] = measures.dist_k[row] * gain
        features[row, INCDGOF_COLUMN] = measures.incdgof[row]
        features[row, GAIN_COLUMN] = gain
    return features
