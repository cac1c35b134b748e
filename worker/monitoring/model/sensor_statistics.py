"""Per-sensor statistics of the healthy history, against which sensor faults are detected."""

from typing import NamedTuple

from worker.monitoring.model.validation import validate_array
from worker.readings import Float64Array


class SensorStatistics(NamedTuple):
    """Every field has shape (m + c,). Run lengths are in readings, and infinite where any length is healthy."""

    lower_limit: Float64Array  # of possible values: declared, or inferred from an error code
    upper_limit: Float64Array
    observed_min: Float64Array
    observed_max: Float64Array
    max_boundary_run: Float64Array  # of one value at or beyond the observed range, such as a flow of zero
    max_constant_run: Float64Array  # of one value inside the observed range
    max_missing_run: Float64Array
    typical_difference: Float64Array  # a robust mean of the absolute difference between consecutive values
    resolution: Float64Array  # the smallest nonzero difference between consecutive values

    def validate(self, sensor_count: int) -> None:
        """Raise ValueError unless every field is a float64 array of shape (sensor_count,)."""
        for name, array in self._asdict().items():
            validate_array(f"sensor_statistics.{name}", array, (sensor_count,))
