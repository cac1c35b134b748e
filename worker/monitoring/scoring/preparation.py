"""The stages before the neighbour search: the watermark, conversions, off periods and sensor faults."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Int64Array, UInt8Array
from detectors.jit.decorators import allocating_inline_kernel, inline_kernel, kernel
from detectors.jit.records import RecordTable, build_table, copy_rows, get_record
from worker.monitoring.messages import NORMAL
from worker.monitoring.model import Model
from worker.monitoring.model.preprocessing import get_within_limits_mask
from worker.monitoring.scoring.batch import AssetBatch
from worker.monitoring.scoring.columns import SourceColumns
from worker.monitoring.scoring.conversion import CONVERSION_STATE_DTYPE, convert_values
from worker.monitoring.scoring.off_state import (
    OFF_STATE_DTYPE,
    STARTING_UP,
    mark_declared_stops,
    mark_learnt_stops,
    mark_unseen_stops,
)
from worker.monitoring.scoring.packed_model import (
    DECLARED_STOPS,
    LEARNT_STOPS,
    UNSEEN_STOPS,
    PreparationParameters,
    get_preparation_parameters,
)
from worker.monitoring.scoring.sensor_faults import detect_sensor_faults
from worker.monitoring.scoring.state_tables import StateTables
from worker.monitoring.scoring.watermark import CONSECUTIVE, GAP_INTERVAL_COUNT, OFF, RESET, classify_timestamps
from worker.readings import BoolArray, Float64Array, Readings, TimestampArray


class PreparedReadings(NamedTuple):
    """The models' inputs for n readings. See `classify_timestamps` and `detect_sensor_faults`."""

    values: Float64Array  # (n, m + c)
    outcomes: UInt8Array
    continuity: UInt8Array
    rate_changes: Int64Array
    missing_mask: BoolArray  # (n, m + c)
    inhibited_mask: BoolArray
    sensor_transitions: UInt8Array  # (n, m + c)
    event_mask: BoolArray  # the rows with a rate change or a sensor transition


class PreprocessedReadings(NamedTuple):
    values: Float64Array  # (n, m + c): comparable with `Model.healthy_values`; NaN if missing or impossible
    running_mask: BoolArray  # (n,): False while the asset is off or starting up


def prepare_readings(batch: AssetBatch, states: StateTables) -> PreparedReadings:
    """Convert the readings of `batch` to their models' inputs. Updates `states`."""
    row_count = len(batch.times)
    widths = batch.packed_models[0].widths
    shape = (row_count, widths.sensor_count)
    prepared = PreparedReadings(
        values=np.empty(shape),
        outcomes=np.empty(row_count, np.uint8),
        continuity=np.empty(row_count, np.uint8),
        rate_changes=np.empty(row_count, np.int64),
        missing_mask=np.empty(shape, np.bool_),
        inhibited_mask=np.empty(row_count, np.bool_),
        sensor_transitions=np.empty(shape, np.uint8),
        event_mask=np.empty(row_count, np.bool_),
    )
    _prepare_assets(
        build_table([packed.preparation for packed in batch.packed_models]),
        build_table([mapping.source_columns for mapping in batch.columns]),
        states,
        widths.monitored_count,
        batch.row_offsets,
        batch.times,
        batch.values,
        prepared,
    )
    return prepared


def preprocess_readings(model: Model, readings: Readings) -> PreprocessedReadings:
    """Apply the conversions, limits and off periods of `model` to `readings` in time order, from the initial state."""
    times = readings.times.copy()
    values = np.array(readings.select_columns(model.sensors), float, order="C")
    off_values = readings.select_columns((model.off_sensor or "",))[:, 0].copy()
    outcomes = np.full(len(times), NORMAL, np.uint8)
    follows_gap = np.diff(times, prepend=times[:1]) > GAP_INTERVAL_COUNT * model.sample_interval
    continuity = np.where(follows_gap, RESET, CONSECUTIVE).astype(np.uint8)
    parameters = get_preparation_parameters(model, None)
    conversion_states = np.zeros(len(model.sensors), CONVERSION_STATE_DTYPE)
    off_state = np.zeros(1, OFF_STATE_DTYPE)
    _apply_profile(parameters, conversion_states, off_state, times, values, off_values, outcomes, continuity)
    values[~(np.isfinite(values) & get_within_limits_mask(model, values))] = np.nan
    return PreprocessedReadings(values, (outcomes != OFF) & (outcomes != STARTING_UP))


@kernel
def _prepare_assets(
    parameter_table: RecordTable[PreparationParameters],
    column_table: RecordTable[SourceColumns],
    states: StateTables,
    monitored_count: int,
    row_offsets: Int64Array,
    all_times: TimestampArray,
    input_values: Float64Array,
    prepared: PreparedReadings,
) -> None:
    off_values = np.empty(len(all_times))
    for asset in range(len(row_offsets) - 1):
        parameters = get_record(parameter_table, asset)
        columns = get_record(column_table, asset)
        start = row_offsets[asset]
        rows = slice(start, row_offsets[asset + 1])
        times = all_times[rows]
        values = prepared.values[rows]
        _select_columns(columns, input_values[rows], values, off_values)
        outcomes, continuity, rate_changes, _ = classify_timestamps(
            states.watermark_state[asset], parameters.off_parameters.sample_interval, times
        )
        conversion_states = states.conversion_states[asset]
        off_state = states.off_state[asset]
        _apply_profile(parameters, conversion_states, off_state, times, values, off_values, outcomes, continuity)
        missing_mask, inhibited_mask, transitions = detect_sensor_faults(
            states.sensor_states[asset],
            states.recurrence_states[asset],
            parameters.statistics,
            parameters.quiet_period,
            times,
            values,
            columns.ignored_mask,
            monitored_count,
            outcomes,
            continuity,
        )
        copy_rows(missing_mask, prepared.missing_mask, start)
        copy_rows(transitions, prepared.sensor_transitions, start)
        for row in range(len(times)):
            prepared.outcomes[start + row] = outcomes[row]
            prepared.continuity[start + row] = continuity[row]
            prepared.rate_changes[start + row] = rate_changes[row]
            prepared.inhibited_mask[start + row] = inhibited_mask[row]
            has_event = rate_changes[row] != 0
            for sensor in range(values.shape[1]):
                has_event |= transitions[row, sensor] != 0
            prepared.event_mask[start + row] = has_event


@inline_kernel
def _select_columns(
    columns: SourceColumns, input_values: Float64Array, values: Float64Array, off_values: Float64Array
) -> None:
    for row in range(len(values)):
        for sensor, column in enumerate(columns.sensor_columns):
            values[row, sensor] = input_values[row, column] if column >= 0 else np.nan
        off_values[row] = input_values[row, columns.off_column] if columns.off_column >= 0 else np.nan


@allocating_inline_kernel
def _apply_profile(
    parameters: PreparationParameters,
    conversion_states: NDArray[np.void],
    off_state: NDArray[np.void],
    times: TimestampArray,
    values: Float64Array,
    off_values: Float64Array,
    outcomes: UInt8Array,
    continuity: UInt8Array,
) -> None:
    """Convert `values`, mark the off periods in `outcomes` and `continuity`, and advance the states, all in place."""
    if len(parameters.conversions.columns):
        convert_values(conversion_states, parameters.conversions, times, values, outcomes, continuity)
    limits = parameters.stop_limits
    if parameters.stop_kind == DECLARED_STOPS:
        mark_declared_stops(off_state, parameters.off_parameters, times, off_values, outcomes, continuity)
    elif parameters.stop_kind == LEARNT_STOPS:
        durations = (parameters.stopping_duration, parameters.startup_duration)
        mark_learnt_stops(off_state, limits, durations[0], durations[1], times, values, outcomes, continuity)
    elif parameters.stop_kind == UNSEEN_STOPS:
        mark_unseen_stops(off_state, limits, parameters.off_parameters, times, values, outcomes, continuity)
