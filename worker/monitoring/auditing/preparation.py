"""Conversion of a window's raw readings to the rows that are audited, by the model's profile or an inferred one."""

from typing import NamedTuple

import numpy as np

from worker.monitoring.config import TrainingConfig
from worker.monitoring.model import Model
from worker.monitoring.model.profile import SensorProfile
from worker.monitoring.profiling.inference import profile_readings
from worker.monitoring.scoring.preparation import preprocess_readings
from worker.readings import BoolArray, Readings, compute_range_mask

MIN_ROWS_WITHOUT_MODEL = 30  # fewer rows cannot serve as their own baseline
MAX_VALID_MAGNITUDE = 1e100


class PreparedWindow(NamedTuple):
    """The rows in which the asset runs and that have at least half their values, in time order."""

    readings: Readings  # a counter as its rate, an angle unwrapped, and NaN for an invalid value
    sensor_profiles: tuple[SensorProfile, ...]
    off_count: int = 0  # rows that were dropped because the asset was off or starting up


def prepare_window(window: Readings, model: Model | None) -> PreparedWindow:
    """Prepare the rows of `window`, in any order. Without a model, sensors with too few values are dropped."""
    window = window.select_rows(window.times.argsort(kind="stable"))
    window.values[~(np.abs(window.values) <= MAX_VALID_MAGNITUDE)] = np.nan
    return _apply_model_profile(window, model) if model else _apply_inferred_profile(window)


def _apply_model_profile(window: Readings, model: Model) -> PreparedWindow:
    values, is_running = preprocess_readings(model, window)
    is_usable = is_running
    if (is_missing := np.isnan(values)).any():
        is_present = ~is_missing[:, : model.monitored_count]
        is_usable = is_running & _has_half_its_values(is_present, is_present.any(axis=0))
        is_usable &= ~is_missing[:, model.monitored_count :].any(axis=1)
    readings = Readings(window.asset, model.sensors, window.times, values).select_rows(is_usable)
    return PreparedWindow(readings, model.profile.sensors, int((~is_running).sum()))


def _apply_inferred_profile(window: Readings) -> PreparedWindow:
    if len(window) < MIN_ROWS_WITHOUT_MODEL or not window.sensors:
        return PreparedWindow(window.select_rows(slice(0)), ())
    profiled = profile_readings(window, TrainingConfig())
    # Training leaves out trips and frozen stretches because they are faults, which an audit must see.
    profiles = profiled.profile.sensors
    values = np.where([profile.is_converted for profile in profiles], profiled.values, window.values)
    is_running = profiled.running_mask | compute_range_mask(window.times, profiled.findings.trips)
    is_present = ~np.isnan(values)
    is_usable = is_running & _has_half_its_values(is_present, is_present.sum(axis=0) >= MIN_ROWS_WITHOUT_MODEL)
    columns = np.flatnonzero(is_present[is_usable].sum(axis=0) >= MIN_ROWS_WITHOUT_MODEL)
    sensors = tuple(window.sensors[column] for column in columns)
    readings = Readings(window.asset, sensors, window.times, values[:, columns]).select_rows(is_usable & bool(sensors))
    return PreparedWindow(readings, tuple(profiles[column] for column in columns), int((~is_running).sum()))


def _has_half_its_values(is_present: BoolArray, is_reporting: BoolArray) -> BoolArray:
    """Return whether each row of `is_present` (rows, sensors) has at least half of the `is_reporting` sensors."""
    return np.asarray(2 * is_present[:, is_reporting].sum(axis=1) >= max(int(is_reporting.sum()), 1))
