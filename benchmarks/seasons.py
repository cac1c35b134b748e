"""A simulated pump over a year, with ambient temperature as a context sensor."""

import numpy as np
from scipy.signal import lfilter

from worker.monitoring.backtesting.simulation import NOISE_STD, SENSORS, START
from worker.readings import MINUTE, Float64Array, Readings

SAMPLE_INTERVAL = 10 * MINUTE
ROWS_PER_HOUR = 6
ROWS_PER_DAY = 24 * ROWS_PER_HOUR
LOAD_PROFILES = ("two modes", "random", "daily", "random, slow casing")

# Each sensor is offset + gain * load ** exponent + ambient gain * casing temperature, in the order of SENSORS.
SENSOR_OFFSETS = np.array([0, 0, 0, 2, 0.8, 38, 45, 1.6])
LOAD_GAINS = np.array([1480, 32, 5.2, 11, 1.4, 17, 26, -0.5])
LOAD_EXPONENTS = np.array([1, 1, 2, 3, 1, 1, 2, 2])
AMBIENT_GAINS = np.array([0, 0, 0, 0, 0, 0.6, 0.8, 0])
AMBIENT_NOISE_STD = 0.1


def simulate_seasons(load_profile: str, history_days: int, seed: int = 0) -> tuple[Readings, Readings]:
    """Return a history of `history_days` from 1 January, and the healthy year after it."""
    rng = np.random.default_rng(seed)
    row_count = (history_days + 365) * ROWS_PER_DAY
    days = np.arange(row_count) / ROWS_PER_DAY

    def generate_ar1_noise(time_constant_hours: float) -> Float64Array:
        filtered = _apply_low_pass(np.r_[0, rng.normal(size=row_count)], time_constant_hours)[1:]
        return filtered * np.sqrt(2 * time_constant_hours * ROWS_PER_HOUR)

    ambient = 12 - 10 * np.cos(2 * np.pi * days / 365) - 4 * np.cos(2 * np.pi * days) + 2 * generate_ar1_noise(48)
    casing_temperature = _apply_low_pass(ambient, 3) if "slow casing" in load_profile else ambient
    load = {
        "two modes": np.where(generate_ar1_noise(20) > 0, 1, 0.7) + 0.02 * generate_ar1_noise(2),
        "daily": 0.8 - 0.12 * np.cos(2 * np.pi * days) + 0.03 * generate_ar1_noise(2),
    }.get(load_profile, 0.8 + 0.1 * generate_ar1_noise(6))
    signal = load[:, None] ** LOAD_EXPONENTS * LOAD_GAINS
    signal += SENSOR_OFFSETS + np.outer(casing_temperature, AMBIENT_GAINS)
    noise = rng.normal(size=(row_count, len(SENSORS) + 1)) * np.r_[NOISE_STD, AMBIENT_NOISE_STD]
    times = START + np.arange(row_count) * SAMPLE_INTERVAL
    readings = Readings("pump", (*SENSORS, "ambient"), times, np.c_[signal, ambient] + noise)
    history_row_count = history_days * ROWS_PER_DAY
    return readings.select_rows(slice(history_row_count)), readings.select_rows(slice(history_row_count, None))


def inject_wear(year: Readings, sensor: str = "bearing_temp") -> tuple[Readings, Float64Array]:
    """Return the second half of `year` with `sensor` drifting up, and each row's offset in noise standard deviations.

    The drift is one standard deviation a week.
    """
    half_year = year.select_rows(np.arange(len(year) // 2, len(year)))
    wear = np.arange(len(half_year)) / (7 * ROWS_PER_DAY)
    half_year.values[:, half_year.sensors.index(sensor)] += wear * NOISE_STD[SENSORS.index(sensor)]
    return half_year, wear


def _apply_low_pass(series: Float64Array, time_constant_hours: float) -> Float64Array:
    """Return the exponential moving average of `series`, starting from its first value."""
    weight = 1 / (time_constant_hours * ROWS_PER_HOUR)
    return series[0] + lfilter([weight], [1, weight - 1], series - series[0])
