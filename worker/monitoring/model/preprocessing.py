"""Preprocessing of readings against a model, shared by scoring, auditing and retraining."""

from typing import Any

import numpy as np

from worker.monitoring.model import Model
from worker.monitoring.model.off_parameters import OffParameters
from worker.monitoring.model.projection import project_all_rows
from worker.readings import BoolArray, Float64Array


def is_in_off_range(off_parameters: OffParameters, values: float | Float64Array) -> Any:
    """Return whether a value of the off sensor, or each of an array of them, means off. NaN does not."""
    return (values >= off_parameters.off_low) & (values <= off_parameters.off_high)


def get_within_limits_mask(model: Model, values: Float64Array) -> BoolArray:
    """Return whether each of `values` (n, m + c) is within its sensor's limits. NaN is not."""
    statistics = model.sensor_statistics
    return (values >= statistics.lower_limit) & (values <= statistics.upper_limit)


def remove_context_effects(model: Model, values: Float64Array) -> Float64Array:
    """Return the monitored columns (n, m) of `values` (n, m + c), in sensor units, less the fitted context effects."""
    if not model.context_sensors:
        return values
    projection = model.projection
    monitored_count = model.monitored_count
    # With the monitored sensors at their centre, a row projects to the negated context effect.
    centred_values = values.copy()
    centred_values[:, :monitored_count] = projection.centre[:monitored_count]
    points = project_all_rows(projection, centred_values, np.zeros(values.shape, np.bool_))
    return values[:, :monitored_count] + points @ projection.inverse_whitening * projection.scale[:monitored_count]
