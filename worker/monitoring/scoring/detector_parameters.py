"""The records that the detector's kernels share: a model's parameters under a budget, and scratch arrays."""

from typing import NamedTuple

import numpy as np

from detectors.jit.decorators import allocating_inline_kernel
from worker.monitoring.model import Model
from worker.monitoring.model.linear_algebra import create_implicit_identity
from worker.monitoring.model.score_parameters import (
    AVERAGED_COMPONENT_COUNT,
    RESIDUAL_VARIANT_COUNT,
    ScoreParameters,
)
from worker.monitoring.model.sensor_thresholds import (
    MARGIN_RATE_EXPONENT,
    TEST_COUNT,
    SensorThresholds,
    TimeScales,
)
from worker.readings import BoolArray, Float64Array

DEADBAND = 0.5  # a fraction of the distance from the threshold down to the median score


class DetectorParameters(NamedTuple):
    joint: ScoreParameters
    thresholds: SensorThresholds
    time_scales: TimeScales
    centre: Float64Array  # (m + c,)
    scale: Float64Array  # (m + c,)
    inverse_whitening: Float64Array  # (m, m)
    value_precision: Float64Array  # (m, m): the inverse covariance of the standardized values
    detectable_offsets: Float64Array  # (m,): the sudden, lasting conditional residual that alarms, in sensor units
    joint_threshold: float
    median_score: float
    margin_factor: float  # scales the margins from a budget of 1 to the one in force

    @classmethod
    def create_uncalibrated(
        cls, joint: ScoreParameters, thresholds: SensorThresholds, value_precision: Float64Array, sample_interval: int
    ) -> DetectorParameters:
        """Return parameters for standardized values, under which training can measure statistics: no joint alarm."""
        monitored_count = len(joint.autocorrelation)
        return cls(
            joint=joint,
            thresholds=thresholds,
            time_scales=TimeScales.from_interval(sample_interval),
            centre=np.zeros(monitored_count),
            scale=np.ones(monitored_count),
            inverse_whitening=create_implicit_identity(monitored_count),
            value_precision=value_precision,
            detectable_offsets=np.full(monitored_count, np.inf),
            joint_threshold=np.inf,
            median_score=0.0,
            margin_factor=1.0,
        )


def get_detector_parameters(model: Model, budget: float | None) -> DetectorParameters:
    """Return the parameters for `budget` false alarms a month, or for the trained budget if it is None."""
    joint_threshold = model.get_threshold(budget)
    return DetectorParameters(
        joint=model.score_parameters,
        thresholds=model.sensor_thresholds,
        time_scales=model.time_scales,
        centre=model.projection.centre,
        scale=model.projection.scale,
        inverse_whitening=model.projection.inverse_whitening,
        value_precision=model.projection.precision,
        detectable_offsets=model.detectable_offsets,
        joint_threshold=joint_threshold,
        median_score=model.peak_distribution.median / joint_threshold,
        margin_factor=(budget or model.training_config.budget) ** -MARGIN_RATE_EXPONENT,
    )


class Workspace(NamedTuple):
    """Scratch arrays for one call of the detector, so that its per-reading functions do not allocate."""

    weighted_residuals: Float64Array  # (RESIDUAL_VARIANT_COUNT, m)
    window_row: Float64Array  # (m + AVERAGED_COMPONENT_COUNT,)
    statistics: Float64Array  # (TEST_COUNT, m): the signed statistic of each mean test
    vectors: Float64Array  # (4, m)
    matrix: Float64Array  # (m, m + 1)
    mask: BoolArray  # (m,)
    omitted_mask: BoolArray  # (m,): the sensors that are missing or excluded


@allocating_inline_kernel
def create_workspace(monitored_count: int) -> Workspace:
    return Workspace(
        np.empty((RESIDUAL_VARIANT_COUNT, monitored_count)),
        np.empty(monitored_count + AVERAGED_COMPONENT_COUNT),
        np.empty((TEST_COUNT, monitored_count)),
        np.empty((4, monitored_count)),
        np.empty((monitored_count, monitored_count + 1)),
        np.empty(monitored_count, np.bool_),
        np.empty(monitored_count, np.bool_),
    )
