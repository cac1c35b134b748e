"""Purged block cross-validation: the features of each row under a search space that was fitted without it."""

from dataclasses import dataclass

import numpy as np

from detectors.arrays import UInt8Array
from detectors.incdgof.reference import compute_measures
from worker.monitoring.scoring.features import SCALAR_FEATURE_COUNT
from worker.monitoring.scoring.joint_score import WINDOW_LENGTH
from worker.monitoring.scoring.watermark import RESET
from worker.monitoring.training.bulk_search import compute_features_in_bulk, project_in_bulk
from worker.monitoring.training.history import TrainingHistory
from worker.monitoring.training.scaled_history import ScaledHistory, SearchSpace
from worker.readings import BoolArray, Float64Array, IndexArray

FOLD_COUNT = 4
BLOCK_COUNT = 8  # two per fold, so that a mode which fills one quarter of the history is never entirely held out
# The fraction of the history on each side of a held-out block that is not fitted either. Otherwise a fault that
# crosses the boundary would be its own neighbour.
PURGE_FRACTION = 0.025
MIN_PARALLEL_ROW_COUNT = 16_384  # of a fold, from which its search uses every core
DENSE_REGION_FRACTION = 0.6  # of the 90th percentile of the neighbours' mean dist_k


@dataclass(frozen=True, kw_only=True)
class OutOfFoldResult:
    """Each array has one row per row of the history."""

    folds: IndexArray
    continuity: UInt8Array  # with RESET at each change of fold
    missing_mask: BoolArray
    features: Float64Array
    dense_region_distance: float
    sample_interval: int


def cross_validate(history: TrainingHistory, source: ScaledHistory | SearchSpace) -> OutOfFoldResult:
    """Compute out-of-fold features. A ScaledHistory is fitted per fold; another asset's SearchSpace is used as is."""
    row_count = len(history.times)
    rows = np.arange(row_count)
    missing_mask = np.isnan(history.values)
    # A trusted mode may have occurred only once, so it is held out in short blocks.
    blocks = np.where(history.trusted_mask, rows // (2 * WINDOW_LENGTH), rows * BLOCK_COUNT // row_count)
    folds = blocks % FOLD_COUNT
    purge_row_count = int(PURGE_FRACTION * row_count)
    preceding_folds, following_folds = (
        np.clip(rows + offset, 0, row_count - 1) * BLOCK_COUNT // row_count % FOLD_COUNT
        for offset in (-purge_row_count, purge_row_count)
    )
    fold_results = []
    neighbour_distances = []
    is_shared = isinstance(source, SearchSpace)  # then one search serves all folds
    for fold in range(1 if is_shared else FOLD_COUNT):
        held_out_mask = (folds == fold) | is_shared
        fit_mask = ~held_out_mask & (history.trusted_mask | ((preceding_folds != fold) & (following_folds != fold)))
        fit_mask |= fit_mask.sum() <= row_count / 3  # every row is used if too few remain
        projection, reference = source.fit_search_space(fit_mask) if isinstance(source, ScaledHistory) else source
        points = project_in_bulk(projection, history.values[held_out_mask], missing_mask[held_out_mask])
        measures = compute_measures(reference, points, -1 if len(points) >= MIN_PARALLEL_ROW_COUNT else None)
        fold_results.append((held_out_mask, points, measures, reference, projection))
        neighbour_distances.append(measures.neighbours_dist_k)

    dense_region_distance = DENSE_REGION_FRACTION * float(np.quantile(np.concatenate(neighbour_distances), 0.9))
    features = np.empty((row_count, history.monitored_count + SCALAR_FEATURE_COUNT))
    for held_out_mask, points, measures, reference, projection in fold_results:
        features[held_out_mask] = compute_features_in_bulk(
            projection, reference, points, measures, dense_region_distance
        )
    return OutOfFoldResult(
        folds=folds,
        continuity=np.where(np.diff(folds, prepend=-1), RESET, history.continuity).astype(np.uint8),
        missing_mask=missing_mask,
        features=features,
        dense_region_distance=dense_region_distance,
        sample_interval=history.sample_interval,
    )
