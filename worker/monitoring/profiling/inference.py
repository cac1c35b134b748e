"""Profiling of a history: from raw values and declared rules to a profile, and the rows and values to learn."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from detectors.arrays import UInt8Array
from worker.monitoring.config import SensorConfig, TrainingConfig
from worker.monitoring.messages import NORMAL
from worker.monitoring.model import Model
from worker.monitoring.model.profile import AssetProfile, SensorProfile
from worker.monitoring.profiling.ambient import find_ambient_columns
from worker.monitoring.profiling.frozen import find_frozen_stretches
from worker.monitoring.profiling.roles import (
    find_controlled_columns,
    find_duplicates,
    infer_conversion,
    infer_discrete_role,
    link_angles,
)
from worker.monitoring.profiling.runs import find_true_runs
from worker.monitoring.profiling.sensors import MAX_ABS_VALUE
from worker.monitoring.profiling.stops import (
    count_startup_rows,
    count_stopping_rows,
    find_running_lows,
    infer_rest_limits,
)
from worker.monitoring.profiling.trips import DrivenOutput, find_driven_output
from worker.monitoring.scoring.conversion import CONVERSION_STATE_DTYPE, convert_values
from worker.monitoring.scoring.off_state import OFF_STATE_DTYPE, mark_learnt_stops
from worker.monitoring.scoring.watermark import CONSECUTIVE, GAP_INTERVAL_COUNT, OFF, RESET
from worker.readings import SECOND, BoolArray, Float64Array, Readings, Role, TimeRange, TimestampArray

MIN_VALUE_COUNT = 20  # a sensor with fewer values is not profiled


@dataclass(frozen=True, kw_only=True)
class ProfilingFindings:
    """What profiling left out of a history, and why."""

    stops: tuple[TimeRange, ...] = ()
    off_row_count: int = 0  # including start-ups
    driven_sensors: tuple[str, str] | None = None  # (output, driver)
    unexplained_stop_fraction: float = 0.0  # of the readings in which the driver demands an output
    trips: tuple[TimeRange, ...] = ()
    frozen_stretches: tuple[tuple[str, TimeRange], ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProfiledHistory:
    profile: AssetProfile
    values: Float64Array  # (n, d): converted, with NaN in frozen stretches
    running_mask: BoolArray  # (n,): outside off periods, start-ups and trips
    frozen_counts: Float64Array  # (d,): the number of running rows in frozen stretches
    findings: ProfilingFindings


def profile_readings(readings: Readings, config: TrainingConfig) -> ProfiledHistory:
    """Profile `readings`, which are in time order and not empty, without a model. The off condition is not applied."""
    intervals = np.diff(readings.times, prepend=readings.times[0])
    sample_interval = estimate_sample_interval(readings.times)
    continuity = np.where(intervals > GAP_INTERVAL_COUNT * sample_interval, RESET, CONSECUTIVE).astype(np.uint8)
    values = np.where(np.abs(readings.values) <= MAX_ABS_VALUE, readings.values, np.nan)
    bounds = np.tile([-np.inf, np.inf], (len(readings.sensors), 1))
    return profile_history(replace(readings, values=values), continuity, sample_interval, bounds, config, False, None)


def estimate_sample_interval(sorted_times: TimestampArray) -> int:
    """Return the median of a sample of the positive intervals, or one second if there are none."""
    indices = np.arange(1, len(sorted_times), len(sorted_times) // 50_021 + 1)
    intervals = np.sort(sorted_times[indices] - sorted_times[indices - 1])
    intervals = intervals[intervals > 0]
    return int(intervals[len(intervals) // 2]) if len(intervals) else SECOND


def profile_history(
    sample: Readings,
    continuity: UInt8Array,
    sample_interval: int,
    bounds: Float64Array,
    config: TrainingConfig,
    has_off_sensor: bool,
    previous_model: Model | None,
) -> ProfiledHistory:
    """Profile `sample`, which is in time order and has NaN for each value outside `bounds` (d, 2).

    The sensors of `previous_model` keep their conversions, so that the two models' values stay comparable.
    """
    names = sample.sensors
    times = sample.times.copy()
    is_inferring = config.method == "default"
    rules = [config.get_sensor_config(name) for name in names]
    previous_sensors = (
        dict(zip(previous_model.sensors, previous_model.profile.sensors, strict=True)) if previous_model else {}
    )
    values = np.array(sample.values, float, order="C")
    outcomes = np.full(len(times), NORMAL, np.uint8)

    # 1. Convert counters, angles and held switches.
    sensors = _select_conversions(values, rules, bounds, previous_sensors, is_inferring)
    if conversions := AssetProfile(sensors=tuple(sensors)).conversions:
        convert_values(np.zeros(len(names), CONVERSION_STATE_DTYPE), conversions, times, values, outcomes, continuity)
        values[np.isinf(values)] = np.nan
    is_profiled = ((~np.isnan(values)).sum(0) >= MIN_VALUE_COUNT) & is_inferring
    sensors = _assign_discrete_roles(sensors, values, is_profiled)
    is_analogue = is_profiled & [sensor.role in ("measurement", "counter") for sensor in sensors]

    # 2. Find the trips, or else the off periods.
    profile = AssetProfile(sensors=())
    driven_output = find_driven_output(np.where(is_analogue, values, np.nan)) if is_analogue.any() else None
    infers_off = is_inferring and config.infer_off and not has_off_sensor
    rest_limits = np.full(len(names), np.nan)
    if infers_off and not driven_output:
        is_eligible = is_profiled & [not sensor.is_held and not sensor.circle for sensor in sensors]
        rest_limits = infer_rest_limits(values, is_eligible, is_analogue)
        if not np.isnan(rest_limits).all():
            profile = AssetProfile(
                sensors=(),
                stopping_duration=count_stopping_rows(values, rest_limits) * sample_interval,
                startup_duration=count_startup_rows(values, rest_limits) * sample_interval,
            )
        elif previous_model:  # the recent history may have had no stop
            rest_limits = np.array([previous_sensors.get(name, SensorProfile()).rest_limit for name in names], float)
            profile = replace(previous_model.profile, drivers=(), mode_fractions=())
    has_off_state = np.count_nonzero(~np.isnan(rest_limits)) >= 2
    if has_off_state:
        profile = replace(profile, startup_duration=round(config.grace * SECOND) or profile.startup_duration)
        durations = (profile.stopping_duration, profile.startup_duration)
        off_state = np.zeros(1, OFF_STATE_DTYPE)
        mark_learnt_stops(off_state, rest_limits, *durations, times, values, outcomes, continuity.copy())
    running_mask = outcomes == NORMAL
    trips = driven_output.trips if driven_output else []
    for rows in trips:
        running_mask[rows] = False

    # 3. Remove the frozen stretches, and describe the running asset.
    running_rows = np.flatnonzero(running_mask)
    running_values = values[running_rows]
    is_checked = is_profiled & [sensor.role in ("measurement", "duplicate", "angle") for sensor in sensors]
    is_checked &= [rule.role not in ("switch", "set point", "context") for rule in rules]
    frozen_stretches = find_frozen_stretches(np.where(is_checked, running_values, np.nan))
    if driven_output:  # other sensors may stand still with the output, as a parked turbine's nacelle does
        is_output_running = ~driven_output.rest_mask[running_rows]
        frozen_stretches = [stretch for stretch in frozen_stretches if is_output_running[stretch[1]].mean() > 0.1]
    frozen_counts = np.zeros(len(names))
    for column, rows in frozen_stretches:
        running_values[rows, column] = np.nan
        frozen_counts[column] += rows.stop - rows.start
    values[running_rows] = running_values
    is_analogue &= (~np.isnan(running_values)).sum(0) >= MIN_VALUE_COUNT
    running_lows = np.full(len(names), np.nan)
    if is_analogue.any():
        running_sample = Readings("", names, times[running_rows], running_values)
        for column in _find_context_columns(running_sample, sample_interval, sensors, is_analogue, driven_output):
            sensors[column] = replace(sensors[column], role="context")
        columns = np.flatnonzero(is_analogue)
        for set_point, controlled in find_controlled_columns(running_values[:, columns]).items():
            column = int(columns[set_point])
            if rules[column].role in (None, "set point") and sensors[column].role == "measurement":
                sensors[column] = replace(sensors[column], role="set point", controls=names[columns[controlled]])
        if infers_off and not has_off_state:
            running_lows = np.where(is_analogue, find_running_lows(running_values), np.nan)

    def get_time_range(rows: slice, row_times: TimestampArray = times) -> TimeRange:
        return TimeRange.from_inclusive(row_times[rows.start], row_times[rows.stop - 1])

    sensors = [
        _apply_rules(
            replace(
                sensor,
                rest_limit=_to_optional(rest_limit) if has_off_state else None,
                running_low=_to_optional(running_low),
            ),
            rule,
        )
        for sensor, rule, rest_limit, running_low in zip(sensors, rules, rest_limits, running_lows, strict=True)
    ]
    findings = ProfilingFindings(
        stops=tuple(map(get_time_range, find_true_runs(outcomes == OFF))),
        off_row_count=int(np.count_nonzero(outcomes != NORMAL)),
        driven_sensors=(names[driven_output.column], names[driven_output.driver_column]) if driven_output else None,
        unexplained_stop_fraction=driven_output.unexplained_fraction if driven_output else 0.0,
        trips=tuple(map(get_time_range, trips)),
        frozen_stretches=tuple(
            (names[column], get_time_range(rows, times[running_rows])) for column, rows in frozen_stretches
        ),
    )
    return ProfiledHistory(
        profile=replace(profile, sensors=tuple(sensors)),
        values=values,
        running_mask=running_mask,
        frozen_counts=frozen_counts,
        findings=findings,
    )


def _select_conversions(
    values: Float64Array,
    rules: list[SensorConfig],
    bounds: Float64Array,
    previous_sensors: dict[str, SensorProfile],
    is_inferring: bool,
) -> list[SensorProfile]:
    """Return a profile with only the conversion, for each raw column of `values` (n, d)."""
    sensors = [
        infer_conversion(rule.name, column, rule.role or (None if is_inferring else "measurement"))
        for rule, column in zip(rules, np.ascontiguousarray(values.T), strict=True)
    ]
    sensors = link_angles(sensors, values)
    for column, rule in enumerate(rules):
        if (previous := previous_sensors.get(rule.name)) and rule.role in (None, previous.role):
            role: Role = previous.role if previous.is_converted else "measurement"
            sensors[column] = SensorProfile(name=rule.name, role=role, circle=previous.circle, is_held=previous.is_held)
        if sensors[column].role in ("counter", "angle"):
            low, high = map(_to_optional, bounds[column])
            sensors[column] = replace(sensors[column], raw_low=low, raw_high=high)
    return sensors


def _assign_discrete_roles(
    sensors: list[SensorProfile], values: Float64Array, is_profiled: BoolArray
) -> list[SensorProfile]:
    """Mark the switches, set points and duplicates among the unconverted `sensors` under `is_profiled`."""
    duplicates = find_duplicates(values)
    assigned = list(sensors)
    for column, sensor in enumerate(sensors):
        if not is_profiled[column] or sensor.is_converted:
            continue
        role = infer_discrete_role(values[:, column])
        if role == "measurement" and column in duplicates:
            assigned[column] = replace(sensor, role="duplicate", duplicate_of=sensors[duplicates[column]].name)
        else:
            assigned[column] = replace(sensor, role=role)
    return assigned


def _find_context_columns(
    running: Readings,
    sample_interval: int,
    sensors: list[SensorProfile],
    is_analogue: BoolArray,
    driven_output: DrivenOutput | None,
) -> list[int]:
    """Return the columns of the ambient sensors and of an output's driver."""
    columns = np.flatnonzero(is_analogue)
    context_columns = columns[find_ambient_columns(running.values[:, columns], running.times, sample_interval)].tolist()
    if driven_output and driven_output.unexplained_fraction:
        context_columns = [*set(context_columns) - {driven_output.column}, driven_output.driver_column]
    return [column for column in context_columns if sensors[column].role == "measurement"]


def _apply_rules(sensor: SensorProfile, rule: SensorConfig) -> SensorProfile:
    """Override what was inferred with what was declared. A sensor with a rule is watched, so it is not context."""
    has_rule = rule.direction != "both" or rule.min_deviation or (rule.process_low, rule.process_high) != (None, None)
    inferred_role: Role = "measurement" if has_rule and not sensor.can_drift else sensor.role
    return replace(
        sensor,
        role=rule.role or inferred_role,
        harmful_direction=rule.direction,
        min_deviation=rule.min_deviation,
        process_low=rule.process_low,
        process_high=rule.process_high,
    )


def _to_optional(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
