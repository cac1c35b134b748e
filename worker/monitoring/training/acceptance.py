"""Retraining after a person has accepted a drift: the history is moved to the accepted level.

Only that offset is learnt. The drift gate moves its baseline by the same amount, so further wear is still held.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from worker.monitoring.model import Model
from worker.monitoring.model.preprocessing import remove_context_effects
from worker.monitoring.scoring.preparation import preprocess_readings
from worker.monitoring.training.drift import REGRESSION_NEIGHBOUR_COUNT, subsample_rows
from worker.monitoring.training.training_data import AcceptedDrift, TrainingData, find_mask_ranges
from worker.readings import BoolArray, Float64Array, Readings, TimeRange

MAX_ROW_COUNT = 2000  # in one estimate of a level
BLOCK_ROW_COUNT = 50
RECENT_ROW_COUNT = 200  # of the sample: an older level is not the one that was accepted
MAD_TO_STD = 1.4826


def align_to_accepted_levels(
    model: Model, data: TrainingData, accepted_drifts: Sequence[AcceptedDrift]
) -> TrainingData:
    """Return `data` as if each accepted sensor had always been at the level that it had when it was accepted.

    Readings from before a drift are shifted, and those in which it had not settled become suspect. `accepted_offsets`
    gets the level, relative to `model`, of each drift that `model` has not learnt.
    """
    readings = data.readings
    times = readings.times
    inputs, running_mask = preprocess_readings(model, readings)
    usable_mask = running_mask & np.isfinite(inputs).all(axis=1)
    suspect_mask = data.compute_mask(data.suspect_ranges)
    values = readings.values.copy()
    monitored_sensors = model.sensors[: model.monitored_count]
    offsets: dict[str, float] = {}
    for drift in sorted(accepted_drifts, key=lambda drift: drift.time_range.end):
        previous_rows = np.flatnonzero(usable_mask & (times < drift.time_range.end))
        if drift.sensor not in monitored_sensors or not len(previous_rows):
            continue
        column = monitored_sensors.index(drift.sensor)
        predictor_mask = ~np.isin(monitored_sensors, drift.episode_sensors)
        other_offsets = {sensor: offset for sensor, offset in offsets.items() if sensor != drift.sensor}
        regression = _Regression(shift_healthy_values(model, other_offsets), column, np.flatnonzero(predictor_mask))
        is_before_drift = times < drift.time_range.start
        drift_rows = _select_level_rows(previous_rows, is_before_drift, suspect_mask)
        errors = regression.compute_errors(inputs[drift_rows])
        settled_index = _find_settled_index(errors)
        level = float(np.median(errors[settled_index:]))
        suspect_mask |= TimeRange(drift.time_range.start, int(times[drift_rows[settled_index]])).compute_mask(times)

        earlier_rows = subsample_rows(np.flatnonzero(usable_mask & is_before_drift & ~suspect_mask), MAX_ROW_COUNT)
        if model.profile.sensors[column].role in ("counter", "switch"):  # its input is not its reading
            suspect_mask |= is_before_drift
        elif len(earlier_rows):
            shift = level - np.median(regression.compute_errors(inputs[earlier_rows]))
            inputs[running_mask & is_before_drift, column] += shift
            values[running_mask & is_before_drift] += _build_offset_row(readings.sensors, {drift.sensor: shift})
        if not drift.is_learnt:
            offsets[drift.sensor] = level
    return msgspec.structs.replace(
        data,
        readings=msgspec.structs.replace(readings, values=values),
        suspect_ranges=find_mask_ranges(readings, suspect_mask),
        accepted_offsets=offsets,
    )


def shift_healthy_values(model: Model, offsets: Mapping[str, float]) -> Model:
    """Return `model` with `offsets`, by sensor, added to its healthy rows. Its scores do not change."""
    if not offsets:
        return model
    return replace(model, healthy_values=model.healthy_values + _build_offset_row(model.sensors, offsets))


def remove_offsets(readings: Readings, offsets: Mapping[str, float]) -> Readings:
    return msgspec.structs.replace(readings, values=readings.values - _build_offset_row(readings.sensors, offsets))


class _Regression:
    """Nearest-neighbour regression of one monitored sensor on others, in the healthy rows of a model."""

    def __init__(self, model: Model, column: int, predictor_columns: NDArray[np.intp]) -> None:
        healthy_values = remove_context_effects(model, model.healthy_values)
        self._model = model
        self._column = column
        self._predictor_columns = predictor_columns
        self._targets = healthy_values[:, column]
        self._predictors = healthy_values[:, predictor_columns]

    def compute_errors(self, inputs: Float64Array) -> Float64Array:
        """Return the sensor's value minus its prediction, in sensor units, for finite `inputs` (n, m + c)."""
        values = remove_context_effects(self._model, inputs)
        predictions = np.median(self._targets)
        if len(self._predictor_columns):
            scale = np.maximum(self._predictors.std(axis=0), 1e-9)
            neighbour_count = min(REGRESSION_NEIGHBOUR_COUNT, len(self._targets))
            points = values[:, self._predictor_columns] / scale
            _, neighbours = KDTree(self._predictors / scale).query(points, neighbour_count)
            predictions = self._targets[neighbours].mean(axis=1)
        errors: Float64Array = values[:, self._column] - predictions
        return errors


def _select_level_rows(
    previous_rows: NDArray[np.intp], is_before_drift: BoolArray, suspect_mask: BoolArray
) -> NDArray[np.intp]:
    """Return a sample of a drift's rows that ends close to its acceptance, without the suspect ones if possible."""
    rows = subsample_rows(previous_rows[~is_before_drift[previous_rows]], MAX_ROW_COUNT)
    if len(rows) < BLOCK_ROW_COUNT:  # the offset had settled before the drift was raised
        return previous_rows[-BLOCK_ROW_COUNT:]
    is_trusted = ~suspect_mask[rows]
    return rows[is_trusted] if is_trusted[-RECENT_ROW_COUNT:].sum() >= BLOCK_ROW_COUNT else rows


def _find_settled_index(errors: Float64Array) -> int:
    """Return the index from which every block of `errors` is within one standard deviation of the last block."""
    last_block = errors[-BLOCK_ROW_COUNT:]
    level = np.median(last_block)
    tolerance = MAD_TO_STD * np.median(np.abs(last_block - level))
    for end in range(len(errors) - BLOCK_ROW_COUNT, 0, -BLOCK_ROW_COUNT):
        if abs(np.median(errors[max(0, end - BLOCK_ROW_COUNT) : end]) - level) > tolerance:
            return end
    return 0


def _build_offset_row(sensors: Sequence[str], offsets: Mapping[str, float]) -> Float64Array:
    offsets_by_name = {name.casefold(): offset for name, offset in offsets.items()}
    return np.array([offsets_by_name.get(name.casefold(), 0.0) for name in sensors])
