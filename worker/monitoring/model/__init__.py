"""An asset's trained model: parameter records, preprocessing, projection and serialization. Nothing is fitted here.

Array shapes in `monitoring` use n for rows, m for monitored sensors and c for context sensors.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from detectors.incdgof.reference import Reference
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.off_parameters import OffParameters
from worker.monitoring.model.peak_distribution import PeakDistribution
from worker.monitoring.model.profile import AssetProfile
from worker.monitoring.model.projection import Projection
from worker.monitoring.model.report import TrainingReport
from worker.monitoring.model.score_parameters import ScoreParameters
from worker.monitoring.model.sensor_statistics import SensorStatistics
from worker.monitoring.model.sensor_thresholds import MEDIUM_MEAN, SensorThresholds, TimeScales
from worker.monitoring.model.validation import validate_array
from worker.readings import Float64Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """The parameters with which one asset's readings are scored. Times and intervals are in microseconds."""

    sensors: tuple[str, ...]  # the m monitored sensors, then the c context sensors
    context_sensors: tuple[str, ...]
    off_sensor: str | None  # the sensor of the off condition, if the history had it
    first_time: int  # of the first usable reading in the history
    last_time: int  # of the last usable reading, inclusive
    sample_interval: int  # the median interval between readings
    training_config: TrainingConfig
    report: TrainingReport
    profile: AssetProfile
    peak_distribution: PeakDistribution
    dense_region_distance: float  # features are amplified where the neighbours' mean dist_k is below this
    healthy_values: Float64Array  # (n, m + c), in time order: sensor units, and a rate for a counter
    sensor_statistics: SensorStatistics
    projection: Projection
    score_parameters: ScoreParameters
    sensor_thresholds: SensorThresholds
    reference: Reference
    # The remaining fields are 0 until the model is stored.
    version: int = 0
    trained_at: int = 0
    approved_at: int = 0  # `trained_at` of the latest model up to this one that a person approved

    @cached_property
    def threshold(self) -> float:
        """The raw joint score at which the score is 1."""
        return self.peak_distribution.get_threshold(self.training_config.budget)

    def get_threshold(self, budget: float | None) -> float:
        """Return the threshold for `budget` false alarms a month, or for the trained budget if it is None."""
        return self.threshold if budget is None else self.peak_distribution.get_threshold(budget)

    @cached_property
    def detectable_offsets(self) -> Float64Array:
        """The sudden, lasting conditional residual (m,) that alarms at a budget of 1, in sensor units."""
        margin = self.get_threshold(1) - self.peak_distribution.median
        offsets = (
            self.score_parameters.estimate_detectable_offsets(margin) * self.projection.scale[: self.monitored_count]
        )
        thresholds = (self.sensor_thresholds.peaks + self.sensor_thresholds.margins)[:, MEDIUM_MEAN].mean(1)
        return np.minimum(offsets, thresholds) if len(thresholds) else offsets

    @cached_property
    def time_scales(self) -> TimeScales:
        return TimeScales.from_interval(self.sample_interval)

    @cached_property
    def monitored_count(self) -> int:
        return len(self.sensors) - len(self.context_sensors)

    @cached_property
    def known_names(self) -> frozenset[str]:
        """The casefolded names of all sensors in the history, including those that training excluded."""
        return frozenset(name.casefold() for name in (*self.sensors, *self.report.excluded_sensors))

    @cached_property
    def off_parameters(self) -> OffParameters:
        return OffParameters.from_config(self.training_config, self.sample_interval)

    @cached_property
    def packed_by_budget(self) -> dict[float | None, Any]:
        """The cache of `scoring.packed_model`, which must live exactly as long as the model."""
        return {}

    def validate(self) -> None:
        """Raise ValueError if the parameters are inconsistent. Kernels do not check bounds, so they rely on this."""
        sensor_count = len(self.sensors)
        if self.monitored_count <= 0:
            raise ValueError(f"the number of monitored sensors must be positive, got {self.monitored_count}")
        self.profile.validate(sensor_count)
        self.sensor_statistics.validate(sensor_count)
        self.projection.validate(self.monitored_count, len(self.context_sensors))
        self.score_parameters.validate(self.monitored_count)
        self.sensor_thresholds.validate(self.monitored_count)
        validate_array("healthy_values", self.healthy_values, (len(self.healthy_values), sensor_count))
        validate_array("reference.points", self.reference.points, (len(self.reference.points), self.monitored_count))
        if not 0 < self.threshold < math.inf:
            raise ValueError(f"threshold must be positive and finite, got {self.threshold}")
        if self.sample_interval <= 0:
            raise ValueError(f"sample_interval must be positive, got {self.sample_interval}")
        if not self.dense_region_distance >= 0:
            raise ValueError(f"dense_region_distance must be at least 0, got {self.dense_region_distance}")
