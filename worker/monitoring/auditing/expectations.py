"""The actual and expected values that a finding reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worker.monitoring.model.profile import SensorProfile
from worker.monitoring.scoring.explanation import round_to_scale
from worker.readings import Float64Array

MAX_STATE_COUNT = 8  # a sensor with at most this many distinct healthy values takes no value between them


@dataclass(frozen=True)
class ExpectedValues:
    """Converts FOLOF's conditional means, which are unbounded, to values that the sensor can take.

    Attributes:
        actual_values: The window's rows (rows, sensors), in sensor units.
        audited_values: The same rows without context effects.
        healthy_values: Rows (any number, sensors) that are known to be possible. They may have NaN.
        scales: Each sensor's spread (sensors,), which sets the rounding.
    """

    actual_values: Float64Array
    audited_values: Float64Array
    healthy_values: Float64Array
    scales: Float64Array
    sensor_profiles: Sequence[SensorProfile]

    @cached_property
    def _healthy_values_by_sensor(self) -> list[Float64Array]:
        return [np.unique(column[~np.isnan(column)]) for column in self.healthy_values.T]

    def get_pair(self, row: int, sensor: int, conditional_mean: float) -> tuple[float, float]:
        """Return the actual and the expected value of one cell, given its `conditional_mean` in `audited_values`."""
        actual = float(self.actual_values[row, sensor])
        expected = conditional_mean + (actual - self.audited_values[row, sensor])
        expected = self._select_possible_value(sensor, actual, expected)
        if circle := self.sensor_profiles[sensor].circle:
            actual, expected = (round_to_scale(circle.wrap(angle), self.scales[sensor]) for angle in (actual, expected))
        return actual, expected

    def _select_possible_value(self, sensor: int, actual: float, expected: float) -> float:
        possible_values = self._healthy_values_by_sensor[sensor]
        other_states = possible_values[possible_values != actual] if len(possible_values) <= MAX_STATE_COUNT else ()
        if len(other_states):
            return float(min(other_states, key=lambda state: abs(state - expected)))
        expected = round_to_scale(expected, self.scales[sensor])
        return float(np.clip(expected, *possible_values[[0, -1]])) if len(possible_values) else expected
