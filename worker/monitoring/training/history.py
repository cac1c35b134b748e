"""Selection of the rows and sensors of a raw history that training can use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from detectors.arrays import UInt8Array
from worker.errors import InvalidInputError
from worker.monitoring.config import TrainingConfig
from worker.monitoring.messages import NORMAL
from worker.monitoring.model import Model
from worker.monitoring.model.off_parameters import OffParameters
from worker.monitoring.model.profile import AssetProfile, SensorProfile
from worker.monitoring.profiling.inference import (
    ProfiledHistory,
    ProfilingFindings,
    estimate_sample_interval,
    profile_history,
)
from worker.monitoring.profiling.sensors import MAX_ABS_VALUE, find_error_codes
from worker.monitoring.scoring.off_state import OFF_STATE_DTYPE, mark_declared_stops
from worker.monitoring.scoring.watermark import (
    CONSECUTIVE,
    RESET,
    classify_timestamps,
    create_watermark_state,
)
from worker.readings import BoolArray, Float64Array, IndexArray, Readings, TimeRange, TimestampArray

type SensorLimits = Mapping[str, tuple[float | None, float | None]]  # the lower and upper limit, by sensor name

MIN_ROW_COUNT = 20
MAX_VALUE_COUNT = 2**22  # a larger history is subsampled, in runs of consecutive rows
SUBSAMPLE_RUN_LENGTH = 256
MIN_SUBSAMPLE_RUN_COUNT = 32
MAX_SUBSAMPLE_RUN_COUNT = 800  # a little more than the readings that retraining loads
CHUNK_ROW_COUNT = 2**20
MIN_UNFROZEN_FRACTION = 0.25  # of the readings; a sensor that measured for less of the history is left out


@dataclass(frozen=True, kw_only=True)
class TrainingHistory:
    """The n rows that a model is trained on, in time order."""

    sensors: tuple[str, ...]  # the m monitored sensors, then the c context sensors
    monitored_count: int
    profile: AssetProfile
    findings: ProfilingFindings
    off_sensor: str | None
    sample_interval: int  # microseconds
    limits: Float64Array  # (m + c, 2)
    excluded_sensors: dict[str, str]  # the reason, by name
    error_codes: tuple[tuple[str, float], ...]  # (sensor, code)
    input_row_count: int
    usable_row_count: int  # before subsampling
    time_range: TimeRange  # of the usable rows
    times: TimestampArray  # (n,)
    values: Float64Array  # (n, m + c), with NaN for a missing or impossible value
    continuity: UInt8Array  # (n,)
    trusted_mask: BoolArray  # (n,): rows that are known to be healthy, even if they are outliers

    def select_rows(self, row_mask: BoolArray) -> Self:
        """Keep the rows under `row_mask`. A row that follows a removed row gets the continuity RESET."""
        continuity = np.where(np.r_[False, row_mask[:-1]], self.continuity, RESET).astype(np.uint8)
        return replace(
            self,
            times=self.times[row_mask],
            values=self.values[row_mask],
            continuity=continuity[row_mask],
            trusted_mask=self.trusted_mask[row_mask],
        )

    def prepend_trusted_rows(self, values: Float64Array) -> Self:
        """Insert `values` as consecutive trusted rows, all with the first timestamp."""
        row_count = len(values)
        return replace(
            self,
            times=np.r_[np.full(row_count, self.times[0]), self.times],
            values=np.vstack([values, self.values]),
            continuity=np.r_[RESET, [CONSECUTIVE] * (row_count - 1), self.continuity].astype(np.uint8),
            trusted_mask=np.r_[np.ones(row_count, bool), self.trusted_mask],
        )


def prepare_history(
    readings: Readings,
    config: TrainingConfig,
    excluded_ranges: Sequence[TimeRange],
    limits: SensorLimits,
    normal_ranges: Sequence[TimeRange] = (),
    previous_model: Model | None = None,
    shared_model: Model | None = None,
) -> TrainingHistory:
    """Select the rows and sensors to train on. Memory use beyond a few integers per row is bounded.

    If `shared_model` is given, exactly its sensors are selected. Raises InvalidInputError if there are too few usable
    rows, no sensor to monitor, or too few values of a required sensor.
    """
    required_sensors = shared_model.sensors if shared_model else None
    off_sensor = _find_off_sensor(readings, config)
    rows, continuity, sample_interval = _select_usable_rows(readings, config, off_sensor, excluded_ranges)
    usable_row_count = len(rows)
    _require_enough_rows(readings, usable_row_count)
    time_range = TimeRange.from_inclusive(readings.times[rows[0]], readings.times[rows[-1]])
    rows, continuity = _subsample_runs(rows, continuity, len(readings.sensors))
    sample = readings.select_rows(rows)

    context_names = {name.casefold() for name in config.context}
    sensors = required_sensors or tuple(
        sorted(sample.sensors, key=lambda name: (name.casefold() in context_names, name.casefold()))
    )
    values = sample.select_columns(sensors)
    error_codes = find_error_codes(values)
    bounds = _compute_bounds(sensors, limits, error_codes)
    lower_bounds, upper_bounds = bounds.T
    valid_mask = values >= np.maximum(lower_bounds, -MAX_ABS_VALUE)
    valid_mask &= values <= np.minimum(upper_bounds, MAX_ABS_VALUE)
    base_model = shared_model or previous_model
    profiled = profile_history(
        Readings(readings.asset, sensors, sample.times, np.where(valid_mask, values, np.nan)),
        continuity,
        sample_interval,
        bounds,
        config,
        off_sensor is not None,
        base_model,
    )
    _require_enough_rows(readings, int(profiled.running_mask.sum()))
    excluded_sensors = _find_excluded_sensors(sensors, profiled)
    sensor_mask = np.array([name not in excluded_sensors for name in sensors], np.bool_)
    if required_sensors and excluded_sensors:
        raise InvalidInputError(
            f"{readings.asset} cannot share the model: it has too few values of {', '.join(excluded_sensors)}"
        )
    selected_sensors = tuple(name for name in sensors if name not in excluded_sensors)
    monitored_count = sum(name.casefold() not in context_names for name in selected_sensors)
    if not monitored_count:
        raise InvalidInputError(
            f"{readings.asset} has no sensor to monitor: each is context, or has no value in most readings"
        )

    sensor_profiles = tuple(
        msgspec.structs.replace(sensor, role="context") if _is_plain_context(sensor, context_names) else sensor
        for sensor in profiled.profile.sensors
        if sensor.name not in excluded_sensors
    )
    # The limits of a counter or an angle apply to its raw values, so the conversion checks them.
    bounds[[sensor.role in ("counter", "angle") for sensor in profiled.profile.sensors]] = (-np.inf, np.inf)
    history = TrainingHistory(
        sensors=selected_sensors,
        monitored_count=monitored_count,
        profile=msgspec.structs.replace(profiled.profile, sensors=sensor_profiles),
        findings=profiled.findings,
        off_sensor=off_sensor,
        sample_interval=sample_interval,
        limits=bounds[sensor_mask],
        excluded_sensors=excluded_sensors,
        error_codes=tuple(
            (sensors[column], float(error_codes[side, column])) for side, column in np.argwhere(~np.isnan(error_codes))
        ),
        input_row_count=len(readings),
        usable_row_count=usable_row_count,
        time_range=time_range,
        times=sample.times,
        values=np.ascontiguousarray(profiled.values[:, sensor_mask]),
        continuity=continuity,
        trusted_mask=_compute_sorted_range_mask(sample.times, normal_ranges),
    )
    value_counts = np.count_nonzero(~np.isnan(history.values[:, :monitored_count]), axis=1)
    if not (row_mask := profiled.running_mask & (2 * value_counts >= monitored_count)).all():
        history = history.select_rows(row_mask)
    _require_enough_rows(readings, len(history.times))
    return history


def _is_plain_context(sensor: SensorProfile, context_names: set[str]) -> bool:
    return sensor.name.casefold() in context_names and not sensor.is_converted


def _find_excluded_sensors(sensors: tuple[str, ...], profiled: ProfiledHistory) -> dict[str, str]:
    """Return the reason for excluding each sensor that has too few values in the running rows, by name."""
    valid_mask = ~np.isnan(profiled.values[profiled.running_mask])
    row_count = np.count_nonzero(valid_mask.any(1))
    reasons = {}
    for name, valid_count, frozen_count in zip(sensors, valid_mask.sum(0), profiled.frozen_counts, strict=True):
        if frozen_count and valid_count < max(MIN_UNFROZEN_FRACTION * row_count, MIN_ROW_COUNT):
            reasons[name] = f"it is frozen or missing in all but {valid_count:,} of {len(valid_mask):,} readings"
        elif 2 * (valid_count + frozen_count) < row_count or valid_count < MIN_ROW_COUNT:
            reasons[name] = f"it has a possible value in only {valid_count:,} of {len(valid_mask):,} readings"
    return reasons


def _find_off_sensor(readings: Readings, config: TrainingConfig) -> str | None:
    """Return the off condition's sensor as `readings` spell it, or None."""
    if not (off_range := config.off_range):
        return None
    return next((name for name in readings.sensors if name.casefold() == off_range.sensor.casefold()), None)


def _require_enough_rows(readings: Readings, usable_row_count: int) -> None:
    if usable_row_count < MIN_ROW_COUNT:
        raise InvalidInputError(
            f"{readings.asset} has too little history to train on: {usable_row_count:,} usable readings of "
            f"{len(readings):,}, and at least {MIN_ROW_COUNT} are needed "
            "(each at its own time, with the asset on and outside any exclusion)"
        )


def _compute_bounds(sensors: tuple[str, ...], limits: SensorLimits, error_codes: Float64Array) -> Float64Array:
    """Return the inclusive bounds (sensors, 2) of possible values: the declared `limits`, without `error_codes`."""
    declared = np.array([limits.get(name, (None, None)) for name in sensors], float).reshape(-1, 2)
    declared = np.where(np.isnan(declared), [-np.inf, np.inf], declared)
    lower_bounds = np.fmax(declared[:, 0], np.nextafter(error_codes[0], np.inf))
    upper_bounds = np.fmin(declared[:, 1], np.nextafter(error_codes[1], -np.inf))
    return np.column_stack([lower_bounds, upper_bounds])


def _subsample_runs(rows: IndexArray, continuity: UInt8Array, sensor_count: int) -> tuple[IndexArray, UInt8Array]:
    """Reduce `rows` and their `continuity` to evenly spaced runs with at most about MAX_VALUE_COUNT values."""
    run_count = max(MAX_VALUE_COUNT // max(sensor_count, 1) // SUBSAMPLE_RUN_LENGTH, MIN_SUBSAMPLE_RUN_COUNT)
    run_count = min(run_count, MAX_SUBSAMPLE_RUN_COUNT)
    if len(rows) <= run_count * SUBSAMPLE_RUN_LENGTH:
        return rows, continuity
    run_starts = np.linspace(0, len(rows) - SUBSAMPLE_RUN_LENGTH, run_count).astype(np.intp)
    indices = (run_starts[:, None] + np.arange(SUBSAMPLE_RUN_LENGTH)).ravel()
    continuity = continuity[indices]
    continuity[::SUBSAMPLE_RUN_LENGTH] = RESET
    return rows[indices], continuity


def _select_usable_rows(
    readings: Readings, config: TrainingConfig, off_sensor: str | None, excluded_ranges: Sequence[TimeRange]
) -> tuple[IndexArray, UInt8Array, int]:
    """Return the rows that scoring would accept, in time order; their continuity codes; and the sample interval."""
    times = readings.times
    order = None if (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")
    times = times if order is None else times[order]
    off_parameters = OffParameters.from_config(config, estimate_sample_interval(times))
    watermark_state = create_watermark_state()
    off_state = np.zeros(1, OFF_STATE_DTYPE)
    usable_mask = np.empty(len(times), bool)
    continuity = np.empty(len(times), np.uint8)
    for start in range(0, len(times), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        chunk_times = np.array(times[chunk])
        outcomes, continuity[chunk], _, _ = classify_timestamps(
            watermark_state, off_parameters.sample_interval, chunk_times
        )
        if off_sensor:
            rows = chunk if order is None else order[chunk]
            off_values = np.array(readings.values[rows, readings.sensors.index(off_sensor)], float)
            mark_declared_stops(off_state, off_parameters, chunk_times, off_values, outcomes, continuity[chunk])
        excluded_mask = _compute_sorted_range_mask(times[chunk], excluded_ranges)
        usable_mask[chunk] = (outcomes == NORMAL) & ~excluded_mask
        continuity[chunk][1:][excluded_mask[:-1]] = RESET
    usable_rows = np.flatnonzero(usable_mask) if order is None else order[usable_mask]
    return usable_rows, continuity[usable_mask], off_parameters.sample_interval


def _compute_sorted_range_mask(sorted_times: TimestampArray, time_ranges: Sequence[TimeRange]) -> BoolArray:
    """Return `compute_range_mask` by bisection: a long history can have thousands of excluded ranges."""
    mask = np.zeros(len(sorted_times), bool)
    for time_range in time_ranges:
        mask[time_range.find_slice(sorted_times)] = True
    return mask
