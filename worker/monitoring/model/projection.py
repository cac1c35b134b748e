"""Projection of readings into the neighbour search space: standardization, removal of context effects, whitening."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import UInt8Array
from detectors.jit.decorators import inline_kernel, kernel
from worker.monitoring.messages import NORMAL
from worker.monitoring.model.linear_algebra import impute_conditional_mean, multiply_vector_matrix
from worker.monitoring.model.validation import validate_array
from worker.readings import BoolArray, Float64Array

CONTEXT_DEGREE = 3  # of the polynomial in each context sensor: a pump's power is cubic in its speed
MAX_ABS_Z_SCORE = 1e12  # larger z-scores are clipped, so that their squares do not overflow


class Projection(NamedTuple):
    """The map from m monitored and c context sensors to m whitened coordinates."""

    centre: Float64Array  # (m + c,)
    scale: Float64Array  # (m + c,)
    context_coefficients: Float64Array  # (CONTEXT_DEGREE × c, m): the c linear terms, then each higher power
    context_bounds: Float64Array  # (2, c): z-scores beyond which a context effect is extrapolated linearly
    whitening: Float64Array  # (m, m)
    inverse_whitening: Float64Array  # (m, m)
    precision: Float64Array  # (m, m): whitening @ whitening.T
    neighbour_weight: Float64Array  # (m,): of the neighbours' mean in a residual; below 1 for a trending sensor

    def validate(self, monitored_count: int, context_count: int) -> None:
        """Raise ValueError unless every field is a finite float64 array of its documented shape, and `scale` > 0."""
        square_shape = (monitored_count, monitored_count)
        expected_shapes = {
            "centre": (monitored_count + context_count,),
            "scale": (monitored_count + context_count,),
            "context_coefficients": (CONTEXT_DEGREE * context_count, monitored_count),
            "context_bounds": (2, context_count),
            "whitening": square_shape,
            "inverse_whitening": square_shape,
            "precision": square_shape,
            "neighbour_weight": (monitored_count,),
        }
        for name, array in self._asdict().items():
            validate_array(f"projection.{name}", array, expected_shapes[name], require_finite=True)
        if not (self.scale > 0).all():
            raise ValueError(f"projection.scale must be positive, got {self.scale.min()}")


@kernel
def project_values(
    projection: Projection, values: Float64Array, missing_mask: BoolArray, outcomes: UInt8Array
) -> Float64Array:
    """Return the points (n, m) of `values` (n, m + c), with NaN in each row whose outcome is not NORMAL.

    Values under `missing_mask` (n, m + c) are imputed. Rows are independent of each other.
    """
    row_count, sensor_count = values.shape
    monitored_count = len(projection.whitening)
    context_count = sensor_count - monitored_count
    coefficients = projection.context_coefficients
    bounds = projection.context_bounds
    points = np.empty((row_count, monitored_count))
    scaled = np.empty(sensor_count)
    workspace = np.empty((monitored_count, monitored_count + 1))
    for row in range(row_count):
        for sensor in range(sensor_count):
            z_score = (values[row, sensor] - projection.centre[sensor]) / projection.scale[sensor]
            scaled[sensor] = 0.0 if missing_mask[row, sensor] else min(max(z_score, -MAX_ABS_Z_SCORE), MAX_ABS_Z_SCORE)
        for context_index in range(context_count):
            # The linear term takes the unclipped value, and the higher powers the clipped one.
            term = scaled[monitored_count + context_index]
            clipped = min(max(term, bounds[0, context_index]), bounds[1, context_index])
            clipped_power = clipped
            for power_index in range(CONTEXT_DEGREE):
                for sensor in range(monitored_count):
                    scaled[sensor] -= term * coefficients[power_index * context_count + context_index, sensor]
                clipped_power = clipped_power * clipped
                term = clipped_power
        impute_conditional_mean(scaled, missing_mask[row], projection.precision, workspace)
        multiply_vector_matrix(scaled, projection.whitening, points[row])
        for context_index in range(context_count):
            if missing_mask[row, monitored_count + context_index]:
                multiply_vector_matrix(coefficients[context_index], projection.whitening, scaled)
                _remove_component(scaled, points[row])
        if outcomes[row] != NORMAL:
            for sensor in range(monitored_count):
                points[row, sensor] = np.nan
    return points


@inline_kernel
def _remove_component(direction: Float64Array, point: Float64Array) -> None:
    """Subtract from `point` its ridge-regularized projection on `direction`, the effect of a missing context value."""
    dot_product = 0.0
    squared_norm = 0.01
    for axis in range(len(point)):
        dot_product += direction[axis] * point[axis]
        squared_norm += direction[axis] ** 2
    for axis in range(len(point)):
        point[axis] -= direction[axis] * dot_product / squared_norm


def project_all_rows(projection: Projection, values: Float64Array, missing_mask: BoolArray) -> Float64Array:
    """Return `project_values` with the outcome NORMAL for every row."""
    return project_values(projection, values, missing_mask, np.zeros(len(values), np.uint8))


def impute_missing_values(projection: Projection, values: Float64Array) -> Float64Array:
    """Return `values` (n, m + c) with NaN replaced: by the mean for context, otherwise by the conditional mean."""
    monitored_count = len(projection.whitening)
    missing_mask = np.isnan(values)
    imputed = np.where(missing_mask, projection.centre, values)
    missing_mask[:, monitored_count:] = False
    conditional_points = project_all_rows(projection, imputed, missing_mask)
    mean_points = project_all_rows(projection, imputed, np.zeros_like(missing_mask))
    corrections = np.einsum("ij,jk->ik", conditional_points - mean_points, projection.inverse_whitening)
    imputed[:, :monitored_count] += corrections * projection.scale[:monitored_count] * missing_mask[:, :monitored_count]
    return imputed
