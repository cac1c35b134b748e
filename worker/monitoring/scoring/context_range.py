"""Declared context outside its trained range, where its effect on the monitored sensors is uncertain."""

import numpy as np

from worker.monitoring.model import Model
from worker.monitoring.model.projection import CONTEXT_DEGREE
from worker.readings import BoolArray, Float64Array


def get_outside_range_mask(model: Model, values: Float64Array, missing_mask: BoolArray) -> BoolArray:
    """Return whether each context value among `values` (n, m + c) is outside its trained range, shape (n, c)."""
    context = slice(model.monitored_count, None)
    statistics = model.sensor_statistics
    is_below = values[:, context] < statistics.observed_min[context]
    return (is_below | (values[:, context] > statistics.observed_max[context])) & ~missing_mask[:, context]


def compute_effect_bounds(model: Model, values: Float64Array, outside_mask: BoolArray) -> Float64Array:
    """Return the least and the greatest standardized residual (2, n, m) that the context's effect could explain.

    Beyond the trained range the effect may level off, continue along its tangent, or continue along its polynomial.
    """
    projection = model.projection
    statistics = model.sensor_statistics
    monitored_count = model.monitored_count
    context_count = len(model.context_sensors)
    bounds = np.zeros((2, len(values), monitored_count))
    for index in range(context_count):
        column = monitored_count + index
        edge_values = values[:, column].clip(statistics.observed_min[column], statistics.observed_max[column])
        raw_values = np.where(outside_mask[:, index], [values[:, column], edge_values], projection.centre[column])
        live, edge = ((raw_values - projection.centre[column]) / projection.scale[column]).clip(-1e6, 1e6)[:, :, None]
        clipped = live.clip(*projection.context_bounds[:, index])
        # Each is the effect under one assumption, less the effect that the projection has subtracted.
        level, tangent, polynomial = np.zeros((3, len(values), monitored_count))
        for power in range(1, CONTEXT_DEGREE + 1):
            coefficients = projection.context_coefficients[(power - 1) * context_count + index]
            subtracted = (live if power == 1 else clipped) ** power
            level += coefficients * (edge**power - subtracted)
            tangent += coefficients * (edge**power + power * edge ** (power - 1) * (live - edge) - subtracted)
            polynomial += coefficients * (live**power - subtracted)
        bounds[0] += np.min([level, tangent, polynomial], axis=0).clip(max=0)
        bounds[1] += np.max([level, tangent, polynomial], axis=0).clip(min=0)
    return bounds
