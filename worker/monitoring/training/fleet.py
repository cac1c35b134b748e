"""Reduction of a fleet model's own healthy rows, which would otherwise be nearly all of its size."""

from dataclasses import replace

import numpy as np

from worker.monitoring.model import Model
from worker.monitoring.training.drift import MAX_ROW_COUNT, subsample_rows

STEPS_PER_NOISE = 32
MAX_DISCRETE_VALUE_COUNT = 8  # a sensor with so few values keeps them exactly


def reduce_healthy_values(model: Model) -> Model:
    """Return `model` with MAX_ROW_COUNT healthy rows, rounded far below each sensor's noise. Scores do not change.

    The rounding step is a power of two, so the low bytes of each value are zero and take no space when compressed.
    """
    values = subsample_rows(model.healthy_values, MAX_ROW_COUNT)
    statistics = model.sensor_statistics
    noise = np.fmin(np.fmax(statistics.typical_difference, statistics.resolution), values.std(axis=0))
    for column, sensor_noise in zip(values.T, noise, strict=True):
        if sensor_noise > 0 and len(np.unique(column)) > MAX_DISCRETE_VALUE_COUNT:
            step = 2.0 ** np.floor(np.log2(sensor_noise / STEPS_PER_NOISE))
            column[:] = np.round(column / step) * step
    return replace(model, healthy_values=values)
