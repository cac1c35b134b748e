"""The parameters that decide when an asset is off or starting up, in a form that kernels accept."""

import math
from typing import NamedTuple

from worker.monitoring.config import TrainingConfig
from worker.readings import SECOND


class OffParameters(NamedTuple):
    """Durations are in microseconds. The off range is closed, and NaN if there is no off condition."""

    sample_interval: int
    grace_period: int = 0
    off_low: float = math.nan
    off_high: float = math.nan

    @classmethod
    def from_config(cls, config: TrainingConfig, sample_interval: int) -> OffParameters:
        grace_period = round(config.grace * SECOND)
        if off_range := config.off_range:
            return cls(sample_interval, grace_period, off_range.low, off_range.high)
        return cls(sample_interval, grace_period)
