"""Ranking of the sensors that explain a residual, by forward selection."""

from typing import NamedTuple

import numpy as np

from worker.readings import BoolArray, Float64Array, IndexArray

MAX_CONTRIBUTORS = 5
# Every contributor after the first needs this z-score, and this share of the squared Mahalanobis norm or a large size.
MIN_CONTRIBUTOR_Z_SCORE = 4.0
MIN_CONTRIBUTOR_SHARE = 0.03


class SensorRanking(NamedTuple):
    """Each field has shape (n, min(MAX_CONTRIBUTORS, m)). An insignificant sensor after the first has zeros."""

    sensor_indices: IndexArray
    shares: Float64Array  # of the squared Mahalanobis norm
    z_scores: Float64Array  # absolute
    sizes: Float64Array  # signed, in the units of the residuals


def rank_sensors(
    precision: Float64Array,
    residuals: Float64Array,
    missing_mask: BoolArray,
    first_sensors: IndexArray | None = None,
    min_sizes: Float64Array | None = None,
) -> SensorRanking:
    """Rank sensors by forward selection on the Mahalanobis norm of `residuals` (n, m).

    Each selected sensor is marginalized out before the next is selected, so that a healthy sensor is not ranked for
    disagreeing with a faulty one. `first_sensors` (n,) fixes the first selection. A sensor whose size exceeds its
    `min_sizes` (m,) needs no minimum share, so that a gross fault cannot hide a smaller one.
    """
    row_count, monitored_count = residuals.shape
    rows = np.arange(row_count)
    diagonal = precision.diagonal()
    weighted_residuals = multiply_rows(residuals, precision)
    squared_norms = np.maximum((weighted_residuals * residuals).sum(1), 1e-300)
    remaining_diagonals = np.tile(diagonal, (row_count, 1))
    candidate_mask = ~missing_mask[:, :monitored_count]
    sensor_indices = np.zeros((row_count, min(MAX_CONTRIBUTORS, monitored_count)), np.intp)
    z_scores = np.zeros(sensor_indices.shape)
    sizes = np.zeros(sensor_indices.shape)
    is_significant = np.ones(row_count, np.bool_)
    removed_directions: list[Float64Array] = []
    for rank in range(sensor_indices.shape[1]):
        selected = np.where(candidate_mask, weighted_residuals**2 / remaining_diagonals, -1).argmax(1)
        if rank == 0 and first_sensors is not None:
            selected = first_sensors
        sensor_indices[:, rank] = selected
        pivot_roots = np.sqrt(remaining_diagonals[rows, selected])
        signed_z_scores = weighted_residuals[rows, selected] / pivot_roots
        if rank:
            is_large = signed_z_scores**2 >= MIN_CONTRIBUTOR_SHARE * squared_norms
            if min_sizes is not None:
                is_large |= np.abs(signed_z_scores) / pivot_roots > min_sizes[selected]
            is_significant &= (np.abs(signed_z_scores) >= MIN_CONTRIBUTOR_Z_SCORE) & is_large
            is_significant &= candidate_mask[rows, selected]
        z_scores[:, rank] = np.abs(signed_z_scores) * is_significant
        sizes[:, rank] = signed_z_scores / pivot_roots * is_significant
        if not is_significant.any():
            break
        removed_precision = sum(removed * removed[rows, selected, None] for removed in removed_directions)
        direction = (precision[selected] - removed_precision) / pivot_roots[:, None]
        weighted_residuals = weighted_residuals - direction * signed_z_scores[:, None]
        remaining_diagonals = np.maximum(remaining_diagonals - direction**2, 1e-12 * diagonal)
        candidate_mask[rows, selected] = False
        removed_directions.append(direction)
    return SensorRanking(sensor_indices, np.minimum(z_scores**2 / squared_norms[:, None], 1), z_scores, sizes)


def build_suspect_mask(missing_mask: BoolArray, sensor_indices: IndexArray, is_selected: BoolArray) -> BoolArray:
    """Return a mask with the shape of `missing_mask` that is True at each row's selected `sensor_indices`."""
    suspect_mask = np.zeros_like(missing_mask)
    suspect_mask[np.nonzero(is_selected)[0], sensor_indices[is_selected]] = True
    return suspect_mask


def multiply_rows(rows: Float64Array, matrix: Float64Array) -> Float64Array:
    """Return `rows @ matrix` without BLAS, whose rounding depends on the number of rows."""
    return np.asarray(np.einsum("ij,jk->ik", rows, matrix))


def compute_conditional_residuals(residuals: Float64Array, precision: Float64Array) -> Float64Array:
    """Return each entry of `residuals` (n, m) minus its conditional mean given the other entries."""
    return multiply_rows(residuals, precision) / precision.diagonal()
