"""The band around a sensor's expected value that charts show as normal."""

from collections.abc import Container

import numpy as np

from worker.monitoring.model import Model
from worker.monitoring.scoring.expected_values import compute_expected_values
from worker.readings import Readings

BAND_RMS_COUNT = 3
MAX_ROW_COUNT = 200


def compute_normal_bands(model: Model, suspect_sensors: Container[str] = ()) -> dict[str, float]:
    """Return the half-width of each monitored sensor's band, in its units: 3 RMS errors on healthy rows.

    Pass the `suspect_sensors` that the expected values were computed with, since they make those less accurate.
    """
    values = model.healthy_values[:: len(model.healthy_values) // MAX_ROW_COUNT + 1]
    times = model.first_time + model.sample_interval * np.arange(len(values))
    errors = values - compute_expected_values(model, Readings("", model.sensors, times, values), suspect_sensors)
    mean_squares = np.nansum(errors**2, axis=0) / np.maximum(np.isfinite(errors).sum(axis=0), 1)
    half_widths = BAND_RMS_COUNT * np.sqrt(mean_squares[: model.monitored_count])
    return dict(zip(model.sensors, half_widths.tolist(), strict=False))
