"""Assembly of single-sensor samples into rows, on event time.

Without `step`, each scan of the tags gives one row. The row at time T holds each tag's latest value up to T, and
closes once the asset's watermark has passed T by `lateness`. Samples are processed strictly in sequence, so the rows
do not depend on batch boundaries or restarts.
"""

from functools import cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.inputs.assembly_kernel import (
    INITIAL_PROGRESS,
    INITIAL_TAG_STATE,
    PROGRESS_DTYPE,
    SAMPLE_DTYPE,
    TAG_STATE_DTYPE,
    AssemblyDurations,
    process_samples,
)
from worker.inputs.config import DEFAULT_MAX_SENSOR_COUNT, AssemblyConfig
from worker.readings import SECOND, Float64Array, Readings, Samples, TimestampArray

MAX_FILLED_STEPS = 100  # a longer gap without any sample is an outage, and gets no rows


class AssemblyState(msgspec.Struct, frozen=True):
    """One asset's held values and pending samples. The encoded field names are part of the stored format."""

    asset: str = msgspec.field(name="asset")
    sensors: tuple[str, ...] = msgspec.field(default=(), name="sensors")
    progress: bytes = msgspec.field(default=INITIAL_PROGRESS, name="marks")  # one PROGRESS_DTYPE record
    tag_states: bytes = msgspec.field(default=b"", name="tags")  # one TAG_STATE_DTYPE record for each sensor
    pending_samples: bytes = msgspec.field(default=b"", name="waiting")  # SAMPLE_DTYPE records
    rejected_sample_count: int = msgspec.field(default=0, name="refused")  # cumulative, of sensors over the limit


def assemble_rows(
    state: AssemblyState | None,
    samples: Samples,
    config: AssemblyConfig,
    max_sensor_count: int = DEFAULT_MAX_SENSOR_COUNT,
) -> tuple[AssemblyState, Readings]:
    """Return the new state and the rows that `samples` close, in scoring order. `state` is None for a new asset.

    A sample whose row has closed, or whose time is far ahead of the other tags, is emitted in a separate row.
    Samples of new sensors beyond `max_sensor_count` are dropped, and counted in the state.
    """
    state = state or AssemblyState(samples.asset)
    if samples.sensors != state.sensors:
        state, samples = _register_sensors(state, samples, max_sensor_count)
    return _advance_state(state, samples.times, samples.columns, samples.values, config, should_flush=False)


def flush_rows(state: AssemblyState, config: AssemblyConfig) -> tuple[AssemblyState, Readings]:
    """Return the new state and the open rows, for an idle asset or the end of a file.

    The watermark does not move, so flushing a row with a wrong timestamp makes no other sample late. A flushed row
    is emitted again only if it gains a sample.
    """
    return _advance_state(state, np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0), config, should_flush=True)


def _register_sensors(state: AssemblyState, samples: Samples, max_sensor_count: int) -> tuple[AssemblyState, Samples]:
    """Add new sensors to `state` in order of arrival, and renumber the columns of `samples` to match."""
    received_sensors = (samples.sensors[column] for column in dict.fromkeys(samples.columns.tolist()))
    sensors = tuple(dict.fromkeys((*state.sensors, *received_sensors)))[: max(max_sensor_count, len(state.sensors))]
    columns_by_sensor = {name: column for column, name in enumerate(sensors)}
    columns = np.array([columns_by_sensor.get(name, -1) for name in samples.sensors], np.int32)[samples.columns]
    is_accepted = columns >= 0
    accepted = Samples(
        samples.asset, sensors, samples.times[is_accepted], columns[is_accepted], samples.values[is_accepted]
    )
    state = msgspec.structs.replace(
        state,
        sensors=sensors,
        tag_states=state.tag_states + INITIAL_TAG_STATE * (len(sensors) - len(state.sensors)),
        rejected_sample_count=state.rejected_sample_count + len(samples.times) - len(accepted.times),
    )
    return state, accepted


def _advance_state(
    state: AssemblyState,
    times: TimestampArray,
    columns: NDArray[np.int32],
    values: Float64Array,
    config: AssemblyConfig,
    should_flush: bool,
) -> tuple[AssemblyState, Readings]:
    progress = np.frombuffer(bytearray(state.progress), PROGRESS_DTYPE)
    tag_states = np.frombuffer(bytearray(state.tag_states), TAG_STATE_DTYPE)
    pending = np.frombuffer(bytearray(state.pending_samples) + bytes(len(times) * SAMPLE_DTYPE.itemsize), SAMPLE_DTYPE)
    row_times, row_values, pending_start, pending_end = process_samples(
        progress, tag_states, pending, times, columns, values, _compute_durations(config), should_flush
    )
    state = msgspec.structs.replace(
        state,
        progress=progress.tobytes(),
        tag_states=tag_states.tobytes(),
        pending_samples=pending[pending_start:pending_end].data.tobytes(),
    )
    return state, Readings(state.asset, state.sensors, row_times, row_values.reshape(len(row_times), len(tag_states)))


@cache
def _compute_durations(config: AssemblyConfig) -> AssemblyDurations:
    step = round((config.step or 0) * SECOND)
    max_scan_duration = 0 if step else SECOND
    lateness = round(config.lateness * SECOND)
    max_hold_duration = round(config.stale * SECOND)
    max_filled_gap = min(max_hold_duration, MAX_FILLED_STEPS * step)
    return step or 1, max_scan_duration, lateness, max_hold_duration, max_filled_gap
