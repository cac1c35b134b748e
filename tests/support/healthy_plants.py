"""Simulated healthy plants on which a careless audit has findings. Each generator returns (rows, sensors)."""

import numpy as np
from scipy.signal import lfilter

from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.readings import SECOND, Readings

WARM_UP_ROW_COUNT = 500


def make_readings(values, sensors=None):
    names = sensors or tuple(f"s{index}" for index in range(values.shape[1]))
    return Readings("a", names, START + SECOND * np.arange(len(values)), np.ascontiguousarray(values))


def generate_ar1_noise(rng, row_count, sensor_count, autocorrelation):
    innovations = rng.normal(size=(row_count + WARM_UP_ROW_COUNT, sensor_count))
    return lfilter([(1 - autocorrelation**2) ** 0.5], [1, -autocorrelation], innovations, axis=0)[WARM_UP_ROW_COUNT:]


def generate_curved_relations(rng, row_count):
    load = 1 + 0.2 * generate_ar1_noise(rng, row_count, 1, 0.98)
    return np.hstack([load, load**2, load**3, load, 1 - load**2]) + rng.normal(0, 0.005, (row_count, 5))


GENERATORS = {
    "two modes": lambda rng, row_count: (
        simulate_pump("a", row_count, rng.integers(2**30), START + rng.integers(9999) * SECOND).values
    ),
    "white noise": lambda rng, row_count: rng.normal(size=(row_count, 12)),
    "slow noise": lambda rng, row_count: (
        generate_ar1_noise(rng, row_count, 6, 0.98) + rng.normal(0, 0.1, (row_count, 6))
    ),
    "coarse sensors": lambda rng, row_count: rng.normal(20, 0.6, (row_count, 6)).round(),
    "Student's t, 5 degrees": lambda rng, row_count: rng.standard_t(5, (row_count, 8)),
    "Student's t, 3 degrees": lambda rng, row_count: rng.standard_t(3, (row_count, 6)),
    "log-normal noise": lambda rng, row_count: rng.lognormal(0, 0.5, (row_count, 6)),
    "curved relations": generate_curved_relations,
}
