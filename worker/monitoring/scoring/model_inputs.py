"""Readings as a model sees them, for charts."""

from worker.monitoring.model import Model
from worker.monitoring.scoring.preparation import preprocess_readings
from worker.readings import Readings


def convert_to_model_inputs(model: Model, readings: Readings) -> Readings:
    """Convert counters to rates, unwrap angles and hold switches. Other values stay as read, even if impossible.

    `readings` must be consecutive, so convert them before downsampling. The result has the same sensors.
    """
    conversions = model.profile.conversions
    if conversions is None or not len(readings):
        return readings
    model_inputs = preprocess_readings(model, readings).values
    columns_by_name = {name.casefold(): column for column, name in enumerate(readings.sensors)}
    values = readings.values.copy()
    for model_column in conversions.columns:
        if (column := columns_by_name.get(model.sensors[model_column].casefold())) is not None:
            values[:, column] = model_inputs[:, model_column]
    return Readings(readings.asset, readings.sensors, readings.times, values)
