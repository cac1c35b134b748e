"""Detection of outlying segments in a history, and their classification as faults or rare modes."""

from typing import NamedTuple

import numpy as np

from worker.monitoring.profiling.scaling import compute_covariance
from worker.monitoring.profiling.switches import get_rare_switch_state_mask
from worker.monitoring.scoring.features import DIST_K_COLUMN
from worker.monitoring.scoring.joint_score import WINDOW_LENGTH
from worker.monitoring.training.cross_validation import OutOfFoldResult
from worker.monitoring.training.history import MIN_ROW_COUNT, TrainingHistory
from worker.monitoring.training.scaled_history import ScaledHistory
from worker.monitoring.training.score_fitting import fit_score_parameters
from worker.readings import BoolArray, Float64Array

MAX_SEGMENT_COUNT = 100  # per training iteration
MAX_RECURRING_SEGMENT_COUNT = 8  # similar segments that occur more often are normal operation
MIN_PEAK_RATIO = 2.0  # of an outlying segment's peak to the highest remaining peak
MAX_FAULT_FRACTION = 0.06  # of the history; a longer segment is a mode
MIN_COMMON_AXIS_VARIANCE = 1.5  # the eigenvalue from which a principal axis is common to several sensors


class OutlyingSegment(NamedTuple):
    rows: slice
    is_fault: bool  # otherwise it is a rare mode


def find_outlying_segments(
    history: TrainingHistory, scaled_history: ScaledHistory, out_of_fold: OutOfFoldResult
) -> list[OutlyingSegment]:
    """Return the outlying segments of `history`, in time order.

    A segment is a rare mode if it is long, if a switch is in a rare state (a standby pump runs), or if its residuals
    lie along the common principal axes (a record load). Any other is a fault.
    """
    # Faults inflate the covariances that should reveal them, so only the rows with the lowest dist_k are fitted.
    smoothed_dist_k = np.convolve(out_of_fold.features[:, DIST_K_COLUMN], np.ones(2 * WINDOW_LENGTH - 1), "same")
    inlier_mask = smoothed_dist_k <= np.quantile(smoothed_dist_k, 0.8)
    _, raw_scores = fit_score_parameters(out_of_fold, scaled_history, "default", inlier_mask)
    row_slices = _find_separated_peaks(raw_scores, history.trusted_mask, MAX_SEGMENT_COUNT)
    row_slices = row_slices or _find_recurring_faults(scaled_history.values, history.trusted_mask)
    if not row_slices:
        return []

    eigenvalues, eigenvectors = np.linalg.eigh(compute_covariance(scaled_history.values[inlier_mask]))
    common_axes = eigenvectors[:, eigenvalues > MIN_COMMON_AXIS_VARIANCE]
    rare_switch_mask = get_rare_switch_state_mask(history.values, MAX_FAULT_FRACTION)
    row_count = len(raw_scores)
    min_remaining_count = max(MIN_ROW_COUNT, 0.7 * row_count)
    remaining_count = row_count
    segments = []
    for rows in row_slices:
        residuals = out_of_fold.features[rows, : history.monitored_count]
        is_along_common_axes = np.sum((residuals @ common_axes) ** 2) > 0.8 * np.sum(residuals**2)
        is_long = len(residuals) > min(MAX_FAULT_FRACTION * row_count, remaining_count - min_remaining_count)
        is_fault = not (is_long or is_along_common_axes or rare_switch_mask[rows].any())
        segments.append(OutlyingSegment(rows, is_fault))
        if is_fault:
            remaining_count -= len(residuals)
    return segments


def _find_recurring_faults(scaled: Float64Array, trusted_mask: BoolArray) -> list[slice]:
    """Return the segments of `scaled` (n, m) in which a single sensor is outlying, by a trimmed Mahalanobis distance.

    The neighbour search misses a fault that recurs, because its occurrences are each other's neighbours.
    """
    row_count, monitored_count = scaled.shape
    # The Chebyshev distance from the median selects the first inliers; then it is the squared Mahalanobis distance.
    distances = np.abs(scaled - np.median(scaled[:: row_count // 4096 + 1], axis=0)).max(1)
    for _ in range(2):
        inliers = scaled[distances <= np.quantile(distances, 1 - MAX_FAULT_FRACTION)]
        centred = scaled - np.ones(len(inliers)) @ inliers / len(inliers)
        covariance = compute_covariance(inliers)
        precision = np.linalg.inv(covariance + np.diag(0.01 * covariance.diagonal() + 1e-12))
        weighted = centred @ precision
        distances = np.einsum("ij,ij->i", weighted, centred)
    max_squared_z_scores = (weighted**2 / precision.diagonal()).max(1)
    smoothed_distances = np.convolve(np.sqrt(np.abs(distances)), np.ones(WINDOW_LENGTH))[:row_count]
    row_slices = _find_separated_peaks(smoothed_distances, trusted_mask, MAX_RECURRING_SEGMENT_COUNT)
    if sum(rows.stop - rows.start for rows in row_slices) > MAX_FAULT_FRACTION * row_count:
        return []
    unexplained_distances = distances - max_squared_z_scores
    return [
        rows
        for rows in row_slices
        if np.median(unexplained_distances[rows]) < 2 * monitored_count + 1e-3 * np.median(distances[rows])
    ]


def _find_separated_peaks(scores: Float64Array, trusted_mask: BoolArray, max_count: int) -> list[slice]:
    """Return at most `max_count` untrusted segments whose peaks exceed all other peaks by MIN_PEAK_RATIO.

    A tail without such a gap gives none.
    """
    median, upper_quantile = np.quantile(scores, [0.5, 0.7])
    fence = median + 5 * (upper_quantile - median)
    outlying_rows = np.flatnonzero((scores > fence) & ~trusted_mask)
    if not len(outlying_rows):
        return []
    breaks = np.flatnonzero(np.diff(outlying_rows) > 2 * WINDOW_LENGTH)
    first_rows = outlying_rows[np.r_[0, breaks + 1]]
    last_rows = outlying_rows[np.r_[breaks, -1]]
    peaks = np.maximum.reduceat(scores * ~trusted_mask, first_rows)
    order = np.argsort(-peaks, kind="stable")[: max_count + 1]
    ranked_peaks = np.r_[peaks[order], fence][: max_count + 1]
    gap_ranks = np.flatnonzero(ranked_peaks[:-1] > MIN_PEAK_RATIO * ranked_peaks[1:])
    segment_count = gap_ranks[-1] + 1 if len(gap_ranks) else 0
    return [slice(first_rows[index], last_rows[index] + 1) for index in sorted(order[:segment_count])]
