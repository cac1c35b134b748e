"""Removal of harmless deviations: those that a sensor's rules allow, and those within an extrapolation's error."""

import numpy as np

from detectors.jit.decorators import kernel
from worker.monitoring.model.linear_algebra import multiply_vector_matrix
from worker.readings import BoolArray, Float64Array

# Removing only the noise on the safe side would bias a sensor's mean towards the harmful side.
NOISE_Z_SCORE = 2.0
SIGNIFICANT_Z_SCORE = 4.0
ITERATION_COUNT = 8  # of coordinate descent
RULE_BLAME_FACTOR = 1.5  # closely related sensors share the blame, and one with a rule is tried first


@kernel
def remove_harmless_deviations(
    harmless_bounds: Float64Array,
    precision: Float64Array,
    residuals: Float64Array,
    missing_mask: BoolArray,
    shifts: Float64Array,
) -> BoolArray:
    """Update `shifts` (n, m), the standardized deviations to subtract, from the `residuals` (n, m) that they leave.

    `harmless_bounds` (2, m) are standardized, and both 0 for a sensor without a rule. `precision` (m, m) is that of
    healthy residuals. Sensors are taken in order of blame, up to the first whose deviation matters: the others'
    residuals may be mere effects of that one. Returns the rows (n,) in which a shift changed significantly.
    """
    row_count, monitored_count = residuals.shape
    has_changed = np.zeros(row_count, np.bool_)
    weighted = np.empty(monitored_count)
    is_pending = np.empty(monitored_count, np.bool_)
    std = 1 / np.sqrt(np.diag(precision))
    for row in range(row_count):
        multiply_vector_matrix(residuals[row], precision, weighted)
        for sensor in range(monitored_count):
            is_pending[sensor] = not missing_mask[row, sensor]
        while True:
            sensor = -1
            max_blame = -1.0
            for other in range(monitored_count):
                has_rule = harmless_bounds[0, other] < harmless_bounds[1, other]
                blame = abs(weighted[other]) * std[other] * (RULE_BLAME_FACTOR if has_rule else 1.0)
                if is_pending[other] and blame > max_blame:
                    sensor = other
                    max_blame = blame
            if sensor < 0:
                break
            is_pending[sensor] = False
            z_score = abs(weighted[sensor]) * std[sensor]
            change = weighted[sensor] * std[sensor] ** 2
            deviation = shifts[row, sensor] + change
            low = harmless_bounds[0, sensor]
            high = harmless_bounds[1, sensor]
            noise_bound = NOISE_Z_SCORE * std[sensor]
            if low < high and min(low, -noise_bound) < deviation < max(high, noise_bound):
                shifts[row, sensor] = deviation
                has_changed[row] |= z_score > NOISE_Z_SCORE
                for other in range(monitored_count):
                    weighted[other] -= change * precision[sensor, other]
            elif z_score > SIGNIFICANT_Z_SCORE or shifts[row, sensor]:
                shifts[row, sensor] = 0.0
                break
    return has_changed


@kernel
def fit_bounded_shifts(precision: Float64Array, residuals: Float64Array, bounds: Float64Array) -> Float64Array:
    """Return the shifts (n, m) within `bounds` (2, n, m) that minimize the Mahalanobis norm of `residuals` less them.

    Clipping each residual instead would break the relations between sensors. The method is coordinate descent.
    """
    row_count, monitored_count = residuals.shape
    shifts = np.zeros((row_count, monitored_count))
    weighted = np.empty(monitored_count)
    for row in range(row_count):
        multiply_vector_matrix(residuals[row], precision, weighted)
        for _ in range(ITERATION_COUNT):
            for sensor in range(monitored_count):
                shift = shifts[row, sensor] + weighted[sensor] / precision[sensor, sensor]
                change = min(max(shift, bounds[0, row, sensor]), bounds[1, row, sensor]) - shifts[row, sensor]
                shifts[row, sensor] += change
                for other in range(monitored_count if change else 0):
                    weighted[other] -= change * precision[sensor, other]
    return shifts
