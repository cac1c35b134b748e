"""The input and output arrays of the detector."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import Int32Array, UInt8Array
from worker.monitoring.model.score_parameters import (
    COMPONENTS,
    RESIDUAL_VARIANT_COUNT,
)
from worker.readings import BoolArray, Float64Array, TimestampArray

JOINT = -1  # in `Detections.tests`: the joint score was the highest
GROWTH = -2  # a large drift that is still growing was


class DetectorInput(NamedTuple):
    """The n readings of one or more assets."""

    times: TimestampArray
    points: Float64Array  # (n, m): from `project_values`
    features: Float64Array  # from `compute_features`
    compensated_features: Float64Array  # the same for the values less the sensors' compensations
    missing_mask: BoolArray  # (n, m + c)
    continuity: UInt8Array
    outcomes: UInt8Array  # NORMAL becomes ANOMALOUS where the score exceeds 1
    inhibited_mask: BoolArray  # the rows that cannot raise or escalate an episode


class Detections(NamedTuple):
    """Each array has n rows. From `tests` on, they are uninitialized where the score is NaN."""

    scores: Float64Array
    tiers: UInt8Array  # indices in TIERS
    alarm_mask: BoolArray  # a process episode is open after the reading
    transitions: UInt8Array  # the flags of alarm.py
    top_sensors: Int32Array  # -1 where the score is NaN
    start_times: TimestampArray  # of the reading's episode or run of anomalous readings
    tests: Int32Array  # the index in SENSOR_TESTS that gave the score, or JOINT, or GROWTH
    jump_sizes: Float64Array  # of the top sensor, in its units, where the test is JUMP
    gains: Float64Array
    components: Float64Array  # (n, len(COMPONENTS))
    residuals: Float64Array  # (n, RESIDUAL_VARIANT_COUNT, m), less the baseline
    baselines: Float64Array  # (n, m), in sensor units
    compensations: Float64Array  # (n, m), in sensor units: 0 where the uncompensated reading was scored
    value_scores: Float64Array  # (n, m), as `run_sensor_tests` writes them
    drift_summaries: Float64Array  # (n, 3, m), where the baseline changed


def create_detections(row_count: int, monitored_count: int) -> Detections:
    return Detections(
        np.full(row_count, np.nan),
        np.zeros(row_count, np.uint8),
        np.empty(row_count, np.bool_),
        np.zeros(row_count, np.uint8),
        np.full(row_count, -1, np.int32),
        np.empty(row_count, np.int64),
        np.empty(row_count, np.int32),
        np.empty(row_count),
        np.empty(row_count),
        np.empty((row_count, len(COMPONENTS))),
        np.empty((row_count, RESIDUAL_VARIANT_COUNT, monitored_count)),
        np.zeros((row_count, monitored_count)),
        np.zeros((row_count, monitored_count)),
        np.zeros((row_count, monitored_count)),
        np.empty((row_count, 3, monitored_count)),
    )
