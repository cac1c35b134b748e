"""The thresholds of the per-sensor tests and of drift, and the time scales on which the detector adapts."""

from typing import NamedTuple

import numpy as np

from worker.monitoring.model.validation import validate_array
from worker.readings import DAY, HOUR, Float64Array

# Model files and state records store the tests in this order. The first four test the sensor's own values, and the
# last three test its residual conditional on the other sensors.
SENSOR_TESTS = ("range", "jump", "step", "noise", "shift", "medium_mean", "long_mean")
RANGE, JUMP, STEP, NOISE, SHIFT, MEDIUM_MEAN, LONG_MEAN = range(len(SENSOR_TESTS))
TEST_COUNT = len(SENSOR_TESTS)
UPPER, LOWER = range(2)
# A margin is proportional to (sensor count / months of history / false alarm budget) ** MARGIN_RATE_EXPONENT.
MARGIN_RATE_EXPONENT = 0.12


class SensorThresholds(NamedTuple):
    """Fields are in sensor units. All have length 0 if only the joint score applies, with no baseline or drift.

    A test alarms where its statistic exceeds `peaks + margins`. m is the number of monitored sensors, and the last
    axis is (UPPER, LOWER). A LOWER statistic is negated.
    """

    peaks: Float64Array  # (m, TEST_COUNT, 2): the highest healthy level of each statistic
    margins: Float64Array  # (m, TEST_COUNT, 2)
    responses: Float64Array  # (m,): the fraction of a small offset that shows in the conditional residual
    drift_limits: Float64Array  # (m,): the offset that raises `drift`; infinite for a sensor that never does
    trend_noise: Float64Array  # (m,): a high quantile of |baseline - its moving average| on healthy rows

    @classmethod
    def create_empty(cls) -> SensorThresholds:
        return cls(np.zeros((0, TEST_COUNT, 2)), np.zeros((0, TEST_COUNT, 2)), np.zeros(0), np.zeros(0), np.zeros(0))

    def validate(self, monitored_count: int) -> None:
        """Raise ValueError unless every field is a float64 array of its documented shape, with positive limits."""
        sensor_count = monitored_count if len(self.peaks) else 0
        test_shape = (sensor_count, TEST_COUNT, 2)
        validate_array("sensor_thresholds.peaks", self.peaks, test_shape, require_finite=True)
        validate_array("sensor_thresholds.margins", self.margins, test_shape, require_finite=True)
        validate_array("sensor_thresholds.responses", self.responses, (sensor_count,), require_finite=True)
        validate_array("sensor_thresholds.drift_limits", self.drift_limits, (sensor_count,))
        validate_array("sensor_thresholds.trend_noise", self.trend_noise, (sensor_count,), require_finite=True)
        for name in ("margins", "responses", "drift_limits"):
            if not (getattr(self, name) > 0).all():
                raise ValueError(f"sensor_thresholds.{name} must be positive, got {getattr(self, name).min()}")


class TimeScales(NamedTuple):
    """Durations in sample intervals. Each is a fixed duration, with a minimum reading count for slow sampling."""

    sample_interval: float  # microseconds
    settling: float  # a deviation that has not grown after this long becomes drift
    baseline: float  # the time constant of the baseline
    trend: float  # the time constant over which the rate of a drift is measured
    learning_delay: float  # a peak widens its threshold only after this long, so that a ramp cannot raise its own
    forgetting: float  # the time constant with which a widened threshold returns to the trained one

    @classmethod
    def from_interval(cls, sample_interval: int) -> TimeScales:
        trend = max(DAY / sample_interval, 1024.0)
        return cls(
            sample_interval=float(sample_interval),
            settling=max(9 * HOUR / sample_interval, 48.0),
            baseline=trend / 4,
            trend=trend,
            learning_delay=trend / 8,
            forgetting=max(30 * DAY / sample_interval, trend),
        )
