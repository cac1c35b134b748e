"""Synthetic plants with the traits of real ones: stops, weather, thermal lag, trips. One reading every 10 minutes."""

import numpy as np
from scipy.signal import lfilter

from tests.support.synthetic_asset import build_readings, generate_ar1_noise, run_scoring
from worker.monitoring.backtesting.simulation import START
from worker.monitoring.config import TrainingConfig
from worker.monitoring.messages import OUTCOMES
from worker.monitoring.training.trainer import train_model
from worker.readings import DAY

INTERVAL_SECONDS = 600
DAY_ROWS = 144
HISTORY_ROWS = 60 * DAY_ROWS


def generate_ar1_series(row_count, time_constant, seed):
    return generate_ar1_noise(row_count, time_constant, seed)[:, 0]


def generate_weather(row_count, seed):
    """Return an ambient temperature around 5, with a daily cycle."""
    daily_cycle = 3 * np.sin(2 * np.pi * np.arange(row_count) / DAY_ROWS)
    return 5 + daily_cycle + 2.5 * lag_values(generate_ar1_series(row_count, 3 * DAY_ROWS, seed + 100), 20)


def lag_values(values, time_constant):
    """Return the response of a first-order lag that starts in its steady state."""
    decay = np.exp(-1 / time_constant)
    return values[0] + lfilter([1 - decay], [1, -decay], values - values[0])


def generate_pump(row_count, seed, is_running=True, extra_load=0.0, extra_ambient=0.0):
    """Return the columns of a variable-speed pump by name. The last three arguments may be arrays (row_count,)."""
    rng = np.random.default_rng(seed)
    load = (0.8 + 0.12 * np.tanh(generate_ar1_series(row_count, 30, seed + 200)) + extra_load) * is_running
    ambient = generate_weather(row_count, seed) + extra_ambient

    def add_noise(values, std):
        return values + rng.normal(0, std, row_count)

    return {
        "flow": add_noise(100 * load, 0.5),
        "pressure": add_noise(0.3 + 6 * load**2, 0.03),
        "current": add_noise(40 * load**3 + 5 * (load > 0), 0.2),
        "vibration": add_noise(0.1 + 2.5 * load, 0.04),
        "bearing": add_noise(lag_values(ambient + 40 * load, 3), 0.3),
        "winding": add_noise(lag_values(ambient + 60 * load, 4), 0.4),
        "ambient": add_noise(ambient, 0.1),
    }


def generate_turbine(row_count, seed, is_available=True):
    rng = np.random.default_rng(seed)
    wind = np.abs(7.5 + 3 * generate_ar1_series(row_count, 40, seed + 300))
    output = np.clip((wind**3 - 3**3) / (12**3 - 3**3), 0, 1) * is_available
    return {
        "wind": wind + rng.normal(0, 0.15, row_count),
        "power": 2000 * output + rng.normal(0, 8, row_count),
        "rotor": np.where(output > 0, 9 + 7 * output**0.5, 0) + rng.normal(0, 0.1, row_count),
        "gearbox": lag_values(30 + 30 * output, 4) + rng.normal(0, 0.4, row_count),
    }


def get_day_shift_mask(row_count):
    """Return True from 06:00 to 22:00."""
    hours = np.arange(row_count) % DAY_ROWS // 6
    return (hours >= 6) & (hours < 22)


def build_plant_readings(columns, start=START + 60 * DAY):
    return build_readings(np.column_stack(list(columns.values())), start, INTERVAL_SECONDS, tuple(columns))


def train_on_columns(columns, **training_settings):
    return train_model(build_plant_readings(columns, START), TrainingConfig(**training_settings))


def score_columns(model, columns):
    return run_scoring(model, build_plant_readings(columns))


def get_outcome_mask(result, outcome):
    return result.scores.outcome == OUTCOMES.index(outcome)


def get_roles(model):
    """Return the role of each sensor that is not a plain measurement."""
    return {sensor.name: sensor.role for sensor in model.profile.sensors if sensor.role != "measurement"}
