"""The neighbour search of a batch: one projection for all assets, and one search for each distinct reference."""

from itertools import groupby

import numpy as np

from detectors.arrays import Int64Array, UInt8Array
from detectors.incdgof.reference import Measures, compute_measures
from detectors.jit.decorators import kernel
from detectors.jit.records import RecordTable, build_table, copy_rows, get_record
from worker.monitoring.model.projection import project_values
from worker.monitoring.scoring.batch import AssetBatch
from worker.monitoring.scoring.extrapolation import compute_extrapolation_shifts
from worker.monitoring.scoring.features import INCDGOF_COLUMN, SCALAR_FEATURE_COUNT, compute_features
from worker.monitoring.scoring.packed_model import SearchParameters
from worker.monitoring.scoring.search import SearchResult
from worker.readings import BoolArray, Float64Array, IndexArray


class BatchSearch:
    def __init__(self, batch: AssetBatch) -> None:
        self.batch = batch
        self._parameters = build_table([packed.search for packed in batch.packed_models])

    def search_batch(self, values: Float64Array, missing_mask: BoolArray, outcomes: UInt8Array) -> SearchResult:
        """Search all the batch's rows, whose model inputs are `values` (n, m + c)."""
        assets = np.arange(len(self.batch.models))
        points, features = self.search_rows(assets, self.batch.row_offsets, values, missing_mask, outcomes)
        incdgof = features[:, INCDGOF_COLUMN].copy()
        return SearchResult(values.copy(), points, features, missing_mask, incdgof, np.zeros(len(values), np.bool_))

    def compute_extrapolation_shifts(self, points: Float64Array, missing_mask: BoolArray) -> Float64Array:
        """Return the shifts (n, m) of all the batch's `points`: see extrapolation.py."""
        shifts = np.zeros_like(points)
        _compute_asset_shifts(self._parameters, self.batch.row_offsets, points, missing_mask, shifts)
        return shifts

    def search_rows(
        self,
        assets: IndexArray,
        row_offsets: Int64Array,
        values: Float64Array,
        missing_mask: BoolArray,
        outcomes: UInt8Array,
    ) -> tuple[Float64Array, Float64Array]:
        """Return the points and the features of `values`, where the rows of `assets[i]` start at `row_offsets[i]`."""
        models = self.batch.models
        points = np.empty((len(values), models[0].monitored_count))
        _project_assets(self._parameters, assets, row_offsets, values, missing_mask, outcomes, points)
        features = np.empty((len(values), points.shape[1] + SCALAR_FEATURE_COUNT))
        start = 0
        for _, run in groupby([models[asset].reference for asset in assets.tolist()], id):
            references = list(run)
            end = start + len(references)
            reference = references[0]
            measures = compute_measures(reference, points[row_offsets[start] : row_offsets[end]])
            _compute_asset_features(
                self._parameters, assets[start:end], row_offsets[start:], points, measures, reference.points, features
            )
            start = end
        return points, features


@kernel
def _project_assets(
    table: RecordTable[SearchParameters],
    assets: IndexArray,
    row_offsets: Int64Array,
    values: Float64Array,
    missing_mask: BoolArray,
    outcomes: UInt8Array,
    points: Float64Array,
) -> None:
    for index, asset in enumerate(assets):
        rows = slice(row_offsets[index], row_offsets[index + 1])
        projection = get_record(table, asset).projection
        copy_rows(project_values(projection, values[rows], missing_mask[rows], outcomes[rows]), points, rows.start)


@kernel
def _compute_asset_features(
    table: RecordTable[SearchParameters],
    assets: IndexArray,
    row_offsets: Int64Array,
    points: Float64Array,
    measures: Measures,
    reference_points: Float64Array,
    features: Float64Array,
) -> None:
    """Fill the rows of `assets` in `features`. `measures` start at the first of these rows."""
    for index, asset in enumerate(assets):
        start = row_offsets[index]
        end = row_offsets[index + 1]
        rows = slice(start - row_offsets[0], end - row_offsets[0])
        parameters = get_record(table, asset)
        asset_features = compute_features(
            points[start:end],
            Measures(
                measures.incdgof[rows],
                measures.dist_k[rows],
                measures.neighbours_dist_k[rows],
                measures.neighbours[rows],
            ),
            reference_points,
            parameters.projection.inverse_whitening,
            parameters.projection.neighbour_weight,
            parameters.dense_region_distance,
        )
        copy_rows(asset_features, features, start)


@kernel
def _compute_asset_shifts(
    table: RecordTable[SearchParameters],
    row_offsets: Int64Array,
    points: Float64Array,
    missing_mask: BoolArray,
    shifts: Float64Array,
) -> None:
    for asset in range(len(row_offsets) - 1):
        rows = slice(row_offsets[asset], row_offsets[asset + 1])
        projection, _, drivers = get_record(table, asset)
        if len(drivers.columns):
            asset_shifts = compute_extrapolation_shifts(
                drivers, projection.inverse_whitening, projection.precision, points[rows], missing_mask[rows]
            )
            copy_rows(asset_shifts, shifts, rows.start)
