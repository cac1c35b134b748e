"""Removes from a batch's first search the deviations that the models' profiles declare harmless.

Rows are independent. `rows` are ascending indices into the batch, and shifts and bounds are standardized.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from detectors.arrays import UInt8Array
from worker.monitoring.messages import NORMAL
from worker.monitoring.model import Model
from worker.monitoring.model.score_parameters import CURRENT
from worker.monitoring.scoring.batch_search import BatchSearch
from worker.monitoring.scoring.context_range import compute_effect_bounds, get_outside_range_mask
from worker.monitoring.scoring.deviation_rules import fit_bounded_shifts, remove_harmless_deviations
from worker.monitoring.scoring.features import DIST_K_COLUMN, GAIN_COLUMN
from worker.monitoring.scoring.search import SearchResult
from worker.readings import Float64Array, IndexArray

# The neighbours follow a deviation part of the way, so one residual understates it.
MAX_SEARCH_COUNT = 3
RELATIVE_EXTRAPOLATION_ERROR = 0.15  # of each sensor's move along a driver's regression


def refine_search(search: BatchSearch, result: SearchResult, outcomes: UInt8Array) -> None:
    """Update `result` in place, for the rows whose outcome is NORMAL."""
    batch = search.batch
    scored_mask = outcomes == NORMAL
    if batch.models[0].context_sensors:
        _discount_context(search, result, np.flatnonzero(scored_mask))
    _discount_extrapolation(search, result)
    has_rules = [packed.has_deviation_rules for packed in batch.packed_models]
    if any(has_rules):
        rule_mask = np.repeat(has_rules, np.diff(batch.row_offsets))
        _apply_deviation_rules(search, result, np.flatnonzero(scored_mask & rule_mask))


def _discount_context(search: BatchSearch, result: SearchResult, rows: IndexArray) -> None:
    """Remove the residuals that declared context outside its trained range could explain."""
    bound_blocks = []
    for model, block in _split_by_asset(search, rows):
        values = result.values[rows[block]]
        outside_mask = get_outside_range_mask(model, values, result.missing_mask[rows[block]])
        if (is_outside := outside_mask.any(1)).any():
            result.extrapolated_mask[rows[block]] = is_outside
            bound_blocks.append(compute_effect_bounds(model, values[is_outside], outside_mask[is_outside]))
    if bound_blocks:
        _remove_bounded_residuals(search, result, np.flatnonzero(result.extrapolated_mask), np.hstack(bound_blocks))


def _discount_extrapolation(search: BatchSearch, result: SearchResult) -> None:
    """Move each reading back to its drivers' trained ranges, if that brings it nearer to its neighbours."""
    shifts = search.compute_extrapolation_shifts(result.points, result.missing_mask)
    if not len(rows := np.flatnonzero(shifts.any(1))):
        return
    values, points, features = _search_shifted_rows(search, result, rows, shifts[rows])
    is_nearer = _get_distances(features) < _get_distances(result.features[rows])
    if len(rows := rows[is_nearer]):
        result.values[rows] = values[is_nearer]
        result.points[rows] = points[is_nearer]
        result.features[rows] = features[is_nearer]
        errors = RELATIVE_EXTRAPOLATION_ERROR * np.abs(shifts[rows])
        _remove_bounded_residuals(search, result, rows, np.array([-errors, errors]))


def _remove_bounded_residuals(
    search: BatchSearch, result: SearchResult, rows: IndexArray, bounds: Float64Array
) -> None:
    """Remove the part of each residual in `rows` that is within `bounds` (2, len(rows), m)."""
    blocks = list(_split_by_asset(search, rows))
    for _ in range(MAX_SEARCH_COUNT):
        residuals = _get_residuals(result, rows)
        shifts = np.concatenate(
            [
                fit_bounded_shifts(model.score_parameters.precision[CURRENT], residuals[block], bounds[:, block].copy())
                for model, block in blocks
            ]
        )
        _shift_rows(search, result, rows, shifts)
        bounds = bounds - shifts


def _apply_deviation_rules(search: BatchSearch, result: SearchResult, rows: IndexArray) -> None:
    """Remove the deviations in `rows` that are within their profile's `harmless_bounds`."""
    monitored_count = result.points.shape[1]
    shifts = np.zeros((len(rows), monitored_count))
    for _ in range(MAX_SEARCH_COUNT):
        if not len(rows):
            break
        next_shifts = shifts.copy()
        residuals = _get_residuals(result, rows)
        missing_mask = result.missing_mask[rows]
        has_changed = np.empty(len(rows), np.bool_)
        for model, block in _split_by_asset(search, rows):
            assert model.profile.harmless_bounds is not None
            bounds = (model.profile.harmless_bounds / model.projection.scale)[:, :monitored_count].copy()
            precision = model.score_parameters.precision[CURRENT]
            has_changed[block] = remove_harmless_deviations(
                bounds, precision, residuals[block], missing_mask[block], next_shifts[block]
            )
        _shift_rows(search, result, rows, next_shifts - shifts)
        rows = rows[has_changed]
        shifts = next_shifts[has_changed]


def _search_shifted_rows(
    search: BatchSearch, result: SearchResult, rows: IndexArray, shifts: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the values, points and features of `rows` less `shifts` (len(rows), m)."""
    assets, row_offsets = search.batch.find_assets(rows)
    monitored_count = shifts.shape[1]
    scales = np.array([search.batch.models[asset].projection.scale for asset in assets.tolist()])
    values = result.values[rows]
    values[:, :monitored_count] -= shifts * scales[:, :monitored_count].repeat(np.diff(row_offsets), 0)
    outcomes = np.full(len(rows), NORMAL, np.uint8)
    return values, *search.search_rows(assets, row_offsets, values, result.missing_mask[rows], outcomes)


def _shift_rows(search: BatchSearch, result: SearchResult, rows: IndexArray, shifts: Float64Array) -> None:
    result.values[rows], result.points[rows], result.features[rows] = _search_shifted_rows(search, result, rows, shifts)


def _split_by_asset(search: BatchSearch, rows: IndexArray) -> Iterator[tuple[Model, slice]]:
    """Yield the model of each asset that has some of `rows`, and their slice of `rows`."""
    assets, row_offsets = search.batch.find_assets(rows)
    for asset, (start, end) in zip(assets.tolist(), pairwise(row_offsets.tolist()), strict=True):
        yield search.batch.models[asset], slice(start, end)


def _get_residuals(result: SearchResult, rows: IndexArray) -> Float64Array:
    """Return the standardized residuals (len(rows), m), without the gain."""
    return result.features[rows, : result.points.shape[1]] / result.features[rows, GAIN_COLUMN, None]


def _get_distances(features: Float64Array) -> Float64Array:
    return features[:, DIST_K_COLUMN] / features[:, GAIN_COLUMN]
