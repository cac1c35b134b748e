"""Generators of small synthetic assets, and functions that train on them, score them and inspect the result."""

import numpy as np
from scipy.signal import lfilter

from worker.monitoring.backtesting.simulation import START
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.messages import OUTCOMES
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training.trainer import train_model
from worker.readings import DAY, SECOND, Readings

LIVE_START = START + DAY


def build_readings(values, start=LIVE_START, interval_seconds=1.0, sensors=None):
    """Return evenly spaced readings. The default sensor names are s00, s01 and so on."""
    values = np.array(values, float)
    times = start + (np.arange(len(values)) * interval_seconds * SECOND).astype(np.int64)
    return Readings("asset", sensors or tuple(f"s{column:02}" for column in range(values.shape[1])), times, values)


def generate_noise(row_count, sensor_count=6, seed=1):
    return np.random.default_rng(seed).normal(size=(row_count, sensor_count))


def generate_ar1_noise(row_count, time_constant, seed=1, sensor_count=1):
    """Return AR(1) noise of unit variance, with `time_constant` in rows."""
    coefficient = np.exp(-1 / time_constant)
    white_noise = generate_noise(row_count + 5 * time_constant, sensor_count, seed)
    return lfilter([(1 - coefficient**2) ** 0.5], [1, -coefficient], white_noise, axis=0)[-row_count:]


def train_on_values(values, interval_seconds=1.0, limits=None, **training_settings):
    readings = build_readings(values, START, interval_seconds)
    return train_model(readings, TrainingConfig(**training_settings), limits=limits)


def run_scoring(model, readings_or_values, state=None, **alerting_settings):
    is_readings = isinstance(readings_or_values, Readings)
    readings = readings_or_values if is_readings else build_readings(readings_or_values)
    return run_step(model, state or AssetState("asset"), readings, AlertingConfig(**alerting_settings))


def get_raised_alerts(result, kind="process"):
    return [alert for alert in result.alerts if alert.event == "raised" and alert.kind == kind]


def get_events(result):
    """Return the (kind, event) of each alert."""
    return [(alert.kind, alert.event) for alert in result.alerts]


def get_outcomes(result):
    return [OUTCOMES[code] for code in result.scores.outcome]


def get_top_sensors(result, kind="process"):
    """Return the name of the first sensor of each raised alert."""
    return [alert.sensors[0].name for alert in get_raised_alerts(result, kind)]
