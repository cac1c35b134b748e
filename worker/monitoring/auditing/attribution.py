"""Attribution of each outlying row to the sensors that make it an outlier."""

from typing import NamedTuple

import numpy as np

from worker.monitoring.auditing.levels import compute_joint_novelty, compute_sensor_novelty
from worker.monitoring.auditing.outlier_tests import LEVEL_LIMIT_FRACTION, JointScores, Outliers, OutlierTests
from worker.monitoring.auditing.residuals import impute_missing
from worker.monitoring.auditing.shifts import MIN_SHIFT_LIMIT
from worker.monitoring.auditing.spikes import MIN_SPIKE_LIMIT
from worker.readings import BoolArray, Float64Array, IndexArray

MAX_SENSORS_PER_ROW = 10
# Noise reorders the residuals of sensors that predict each other. A finding's usual sensor wins from this ratio.
MIN_RESIDUAL_RATIO = 0.7
# A residual that falls below this fraction when another sensor is corrected was caused by that sensor.
MIN_REMAINING_FRACTION = 0.5


class Attribution(NamedTuple):
    """Each field is (rows, sensors)."""

    factors: Float64Array  # the row's factor when the sensor was selected, or 0 if the sensor is not blamed
    weights: Float64Array  # the reduction of the squared factor by correcting the sensor
    corrected_values: Float64Array


def attribute_rows(
    tests: OutlierTests, values: Float64Array, outliers: Outliers, finding_ids: IndexArray
) -> Attribution:
    """Correct each row's sensor with the largest residual, and repeat until the row is no outlier.

    Correcting one sensor at a time keeps a healthy sensor from being blamed for disagreeing with a faulty one.
    `values` may have NaN. All arguments hold only outlying rows; `finding_ids` is (rows,).
    """
    detector = tests.baseline.detector
    values = values.copy()
    corrected_values = impute_missing(detector, values)
    joint = tests.compute_joint_scores(corrected_values)
    initial_magnitudes = np.abs(joint.residuals)
    # A sensor at a known level is corrected like any other, since it distorts the others' residuals, but not blamed.
    novelty = np.maximum(
        compute_sensor_novelty(tests.levels, joint.residuals, LEVEL_LIMIT_FRACTION * MIN_SPIKE_LIMIT),
        outliers.sensor_factors,
    )
    is_displaced = np.any([np.abs(level.centres) > MIN_SHIFT_LIMIT for level in tests.levels], axis=0)
    novelty = np.maximum(novelty, compute_joint_novelty(tests.levels, joint.factors)[:, None] * ~is_displaced)
    factors = np.zeros(values.shape)
    weights = np.zeros(values.shape)
    rows = np.arange(len(values))
    row_factors = outliers.factors
    is_candidate = _select_candidates(values, joint.factors, outliers.sensor_factors)
    for _ in range(MAX_SENSORS_PER_ROW):
        sensors = _select_sensors(np.where(is_candidate, np.abs(joint.residuals), -1), finding_ids[rows])
        factors[rows, sensors] = np.minimum(row_factors, novelty[rows, sensors])
        values[rows, sensors] = np.nan
        corrected_values[rows] = impute_missing(detector, values[rows])
        joint = tests.compute_joint_scores(corrected_values[rows])
        is_remaining = np.abs(joint.residuals) > MIN_REMAINING_FRACTION * initial_magnitudes[rows]
        # Noise decides a single row, so the sensor must also remain in most of the finding's rows that it failed.
        votes = np.where(is_remaining, 1, -1) * (outliers.sensor_factors[rows] > 1)
        is_remaining &= _sum_by_finding(votes, finding_ids[rows]) > 0
        sensor_factors = np.where(is_remaining & ~np.isnan(values[rows]), outliers.sensor_factors[rows], 0)
        remaining_factors = np.minimum(np.maximum(joint.factors, sensor_factors.max(axis=1)), row_factors)
        weights[rows, sensors] = np.maximum(row_factors**2 - remaining_factors**2, 1e-12)
        is_candidate = _select_candidates(values[rows], joint.factors, sensor_factors)
        is_outlier = (remaining_factors > 1) & is_candidate.any(axis=1)
        if not is_outlier.any():
            break
        rows = rows[is_outlier]
        row_factors = remaining_factors[is_outlier]
        is_candidate = is_candidate[is_outlier]
        joint = JointScores(joint.factors[is_outlier], joint.dof[is_outlier], joint.residuals[is_outlier])
    factors[np.arange(len(factors)), factors.argmax(axis=1)] = outliers.factors
    return Attribution(np.where(factors > 1, factors, 0), np.where(factors > 1, weights, 0), corrected_values)


def _select_candidates(values: Float64Array, joint_factors: Float64Array, sensor_factors: Float64Array) -> BoolArray:
    """Return which present `values` may be blamed: any in a row that FOLOF flags, else those that fail a test."""
    return np.asarray(~np.isnan(values) & ((joint_factors > 1)[:, None] | (sensor_factors > 1)))


def _select_sensors(magnitudes: Float64Array, finding_ids: IndexArray) -> IndexArray:
    """Return, among each row's nearly largest `magnitudes`, the sensor that is largest in most rows of its finding."""
    is_largest = np.arange(magnitudes.shape[1]) == magnitudes.argmax(axis=1)[:, None]
    is_nearly_largest = magnitudes >= MIN_RESIDUAL_RATIO * magnitudes.max(axis=1, keepdims=True)
    return np.asarray(np.where(is_nearly_largest, _sum_by_finding(is_largest, finding_ids), -1).argmax(axis=1))


def _sum_by_finding(counts: IndexArray | BoolArray, finding_ids: IndexArray) -> IndexArray:
    """Return, for each row of `counts` (rows, sensors), the sum over its finding. `finding_ids` must be ascending."""
    _, start_rows, groups = np.unique(finding_ids, return_index=True, return_inverse=True)
    return np.add.reduceat(counts.astype(np.intp), start_rows)[groups]
