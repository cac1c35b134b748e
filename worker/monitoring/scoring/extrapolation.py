"""Discounting of a record load, a new season or a new set point, in which the sensors keep their relation.

The reading is moved back along the driver's regression until the driver is in its trained range. Whatever does not
follow the regression remains, and is scored.
"""

import numpy as np

from detectors.jit.decorators import inline_kernel, kernel
from worker.monitoring.model.linear_algebra import compute_squared_distance, multiply_vector_matrix
from worker.monitoring.model.profile import DriverTable
from worker.readings import BoolArray, Float64Array

MAX_MOVE_COUNT = 3  # for one reading
MIN_EXCESS = 1e-6  # a smaller one is rounding error
MAX_Z_SCORE = 4.0  # of a sensor after the move, alone or given the others
RELATIVE_TOLERANCE = 0.35  # of the move: the regression is less accurate the further it is extrapolated
OTHER_CAUSE_RATIO = 1.2  # a sensor whose conditional z-score is greater than the driver's by this factor is the cause
# A move is refused if moving the driver alone gives a squared Mahalanobis distance that is less by this much.
MAX_DISTANCE_DISADVANTAGE = 4.0


@kernel
def compute_extrapolation_shifts(
    drivers: DriverTable,
    inverse_whitening: Float64Array,
    precision: Float64Array,
    points: Float64Array,
    missing_mask: BoolArray,
) -> Float64Array:
    """Return what to subtract from the standardized values (n, m) of `points`."""
    row_count, monitored_count = points.shape
    shifts = np.zeros((row_count, monitored_count))
    scaled = np.empty(monitored_count)
    moved = np.empty(monitored_count)
    best_moved = np.empty(monitored_count)
    weighted = np.empty(monitored_count)
    is_used = np.empty(len(drivers.columns), np.bool_)
    for row in range(row_count):
        if np.isnan(points[row, 0]):
            continue
        multiply_vector_matrix(points[row], inverse_whitening, scaled)
        for index, column in enumerate(drivers.columns):
            is_used[index] = missing_mask[row, column]
        for _ in range(MAX_MOVE_COUNT):
            # Followers leave their ranges too. The true driver is the one whose move leaves the least unexplained.
            best_index = -1
            best_distance = np.inf
            for index, column in enumerate(drivers.columns):
                excess = 0.0 if is_used[index] else _move_to_range(drivers, index, scaled, moved)
                if not excess:
                    continue
                distance = compute_squared_distance(moved, precision, weighted)
                if _keeps_relation(precision, scaled, moved, column, excess, weighted):
                    value, scaled[column] = scaled[column], moved[column]
                    fault_distance = compute_squared_distance(scaled, precision, weighted)
                    scaled[column] = value
                    if distance < min(best_distance, fault_distance + MAX_DISTANCE_DISADVANTAGE):
                        best_index = index
                        best_distance = distance
                        moved, best_moved = best_moved, moved
            if best_index < 0:
                break
            is_used[best_index] = True
            for sensor in range(monitored_count):
                shifts[row, sensor] += scaled[sensor] - best_moved[sensor]
                scaled[sensor] = best_moved[sensor]
    return shifts


@inline_kernel
def _move_to_range(drivers: DriverTable, index: int, scaled: Float64Array, moved: Float64Array) -> float:
    """Return the excess of the driver at `index` over its nearest trained value, and unless that is 0 fill `moved`."""
    value = scaled[drivers.columns[index]]
    target = np.inf
    for range_index in range(drivers.lows.shape[1]):
        nearest = min(max(value, drivers.lows[index, range_index]), drivers.highs[index, range_index])
        target = nearest if abs(nearest - value) < abs(target - value) else target
    if abs(value - target) < MIN_EXCESS:
        return 0.0
    # Beyond the greatest move, the rest of the excess remains as a residual.
    excess = min(max(value - target, -drivers.max_excess[index]), drivers.max_excess[index])
    for sensor in range(len(scaled)):
        slope = drivers.slopes[index, sensor] + drivers.curvatures[index, sensor] * (2 * target + excess)
        moved[sensor] = scaled[sensor] - slope * excess
    return float(excess)


@inline_kernel
def _keeps_relation(
    precision: Float64Array,
    scaled: Float64Array,
    moved: Float64Array,
    column: int,
    excess: float,
    weighted: Float64Array,
) -> bool:
    """Return whether the other sensors have followed the driver in `column`, given the values after the move.

    `weighted` (m,) is `moved @ precision`.
    """
    max_z_score = 0.0
    for sensor in range(len(scaled)):
        if abs(moved[sensor]) > max(MAX_Z_SCORE, abs(scaled[sensor])):
            return False
        max_z_score = max(max_z_score, abs(weighted[sensor]) / np.sqrt(precision[sensor, sensor]))
    inverse_std = np.sqrt(precision[column, column])
    z_score = abs(weighted[column]) / inverse_std
    is_within_tolerance = z_score <= MAX_Z_SCORE + RELATIVE_TOLERANCE * abs(excess) * inverse_std
    return bool(is_within_tolerance or max_z_score > OTHER_CAUSE_RATIO * z_score)
