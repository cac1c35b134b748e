"""The tests that decide which rows of a window are outliers: FOLOF's score, and limits on each sensor's residual.

`values` are (rows, sensors) without NaN, in sensor units and time order. A factor is 1 at its test's limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worker.monitoring.auditing.baseline import WINDOWS_PER_FALSE_FINDING, AuditBaseline
from worker.monitoring.auditing.levels import Level, compute_row_novelty, compute_sensor_novelty, fit_level
from worker.monitoring.auditing.residuals import compute_residuals, impute_missing
from worker.monitoring.auditing.shifts import compute_shift_factors
from worker.monitoring.auditing.spikes import MIN_SPIKE_LIMIT, estimate_spike_limits
from worker.monitoring.model import Model
from worker.monitoring.model.preprocessing import remove_context_effects
from worker.readings import BoolArray, Float64Array, IndexArray

RUN_LENGTH = 3  # fewer consecutive outlying rows may be a spike of heavy-tailed noise
MIN_RUN_FACTOR = 0.5  # in a run, an outlier's neighbours are at least this outlying
LEVEL_LIMIT_FRACTION = 0.6  # a row that FOLOF flags is new from this fraction of a spike limit from each level
HEALTHY_RUN_MARGIN = 2.0  # times the healthy bound of a sensor's residuals
MAX_SPIKE_SAMPLE_ROW_COUNT = 20_000


class JointScores(NamedTuple):
    """FOLOF's results for some rows."""

    factors: Float64Array  # (rows,): roughly proportional to the fault's size
    dof: Float64Array  # (rows,): DOF / AvgDOF
    residuals: Float64Array  # (rows, sensors)


class Outliers(NamedTuple):
    """The outcome of all tests for a window."""

    factors: Float64Array  # (rows,): a row is an outlier above 1
    sensor_factors: Float64Array  # (rows, sensors): from the tests of single sensors
    is_suppressed: BoolArray  # (rows,): the row is known to be healthy, or is at a known level

    def select_rows(self, rows: IndexArray) -> Outliers:
        return Outliers(self.factors[rows], self.sensor_factors[rows], self.is_suppressed[rows])


@dataclass(frozen=True)
class OutlierTests:
    """The tests of one window.

    Attributes:
        threshold: On FOLOF's score.
        model: The source of the healthy rows that `baseline` was fitted to, or None if those are the window's own.
    """

    baseline: AuditBaseline
    threshold: float
    model: Model | None
    levels: Sequence[Level] = ()

    def compute_joint_scores(self, values: Float64Array) -> JointScores:
        detector = self.baseline.detector
        scores, dof = detector.compute_scores_and_dof(values)
        return JointScores(np.cbrt(scores / self.threshold), dof, compute_residuals(detector, values))

    def fit_level(self, values: Float64Array) -> Level:
        """Return the level of another window's `values`, which may have NaN."""
        joint = self.compute_joint_scores(impute_missing(self.baseline.detector, values))
        return fit_level(joint.residuals, joint.factors)

    def find_outliers(self, values: Float64Array, joint: JointScores) -> Outliers:
        """Test `values`, for which FOLOF gave `joint`."""
        run_factors = _filter_runs(joint.factors)
        factors = joint.factors.copy()
        sensor_factors = np.zeros(values.shape)

        # 1. Spikes and short runs. Most windows have none, and skip the estimation of limits.
        if factors.max() > 1 or np.abs(joint.residuals).max() > MIN_SPIKE_LIMIT:
            is_in_run = run_factors > MIN_RUN_FACTOR
            spike_limits = self._estimate_spike_limits(joint.residuals, is_in_run)
            factors = self._discount_joint_factors(joint, is_in_run, spike_limits)
            if self.model:
                sensor_factors = self._compute_excursion_factors(joint.residuals, spike_limits)
        is_suppressed = (factors <= 1) & (joint.factors > 1)
        is_suppressed |= joint.factors <= max((level.joint_factor for level in self.levels), default=0)
        factors = np.maximum(factors, sensor_factors.max(axis=1))

        # 2. Rows that the history shows to be healthy.
        if len(rows := np.flatnonzero(factors > 1)):
            healthy_rows = rows[self.baseline.is_suppressed(values[rows], is_sustained=run_factors[rows] > 1)]
            is_suppressed[healthy_rows] = True
            sensor_factors[healthy_rows] = 0
            factors[healthy_rows] = np.cbrt(self.baseline.dof_distribution.median / self.threshold)

        # 3. Small sustained shifts. Outside the healthy load range they are no evidence of a fault.
        if self.model:
            shift_factors = compute_shift_factors(joint.residuals, self.baseline.healthy_bounds, self.levels)
            if shift_factors.any():
                shift_factors[~self.baseline.is_in_load_range(values)] = 0
                shift_factors *= [sensor.can_drift for sensor in self.model.profile.sensors[: values.shape[1]]]
                sensor_factors = np.maximum(sensor_factors, shift_factors)
                factors = np.maximum(factors, shift_factors.max(axis=1))
        return Outliers(factors, sensor_factors, is_suppressed)

    def _estimate_spike_limits(self, residuals: Float64Array, is_in_run: BoolArray) -> Float64Array:
        """Training removes spikes from the healthy rows, so the sample includes the window's rows outside runs."""
        sample = residuals[~is_in_run][:: len(residuals) // MAX_SPIKE_SAMPLE_ROW_COUNT + 1]
        if self.model:
            healthy_values = remove_context_effects(self.model, self.model.healthy_values)
            sample = np.vstack([sample, compute_residuals(self.baseline.detector, healthy_values)])
        if not len(sample):
            return np.full(residuals.shape[1], np.nan)
        return estimate_spike_limits(np.abs(sample), WINDOWS_PER_FALSE_FINDING * residuals.size)

    def _discount_joint_factors(
        self, joint: JointScores, is_in_run: BoolArray, spike_limits: Float64Array
    ) -> Float64Array:
        """Return FOLOF's factors (rows,), lowered for spikes of heavy-tailed noise and for rows at a known level."""
        magnitudes = np.abs(joint.residuals)
        limits = np.where(is_in_run[:, None], MIN_SPIKE_LIMIT, np.fmax(spike_limits, MIN_SPIKE_LIMIT))
        is_heavy_tailed = limits[np.arange(len(limits)), magnitudes.argmax(axis=1)] > MIN_SPIKE_LIMIT
        spike_factors = np.where(is_heavy_tailed, (magnitudes / limits).max(axis=1), np.inf)
        novelty = compute_row_novelty(self.levels, joint.residuals, joint.factors, LEVEL_LIMIT_FRACTION * limits)
        return np.asarray(np.minimum.reduce([joint.factors, spike_factors, novelty]))

    def _compute_excursion_factors(self, residuals: Float64Array, spike_limits: Float64Array) -> Float64Array:
        """Return the factors (rows, sensors) of spikes and short runs, which a wild sensor would hide from FOLOF."""
        run_limits = np.maximum(HEALTHY_RUN_MARGIN * np.abs(self.baseline.healthy_bounds).max(axis=0), MIN_SPIKE_LIMIT)
        spike_factors, run_factors = (
            np.minimum(np.abs(residuals) / limits, compute_sensor_novelty(self.levels, residuals, limits))
            for limits in (np.maximum(np.nan_to_num(spike_limits, nan=np.inf), run_limits), run_limits)
        )
        return np.asarray(np.maximum(spike_factors, _filter_runs(run_factors)))


def _filter_runs(series: Float64Array) -> Float64Array:
    """Return the greatest value that a run of RUN_LENGTH rows through each row stays at or above (a grey opening)."""
    filtered = np.zeros(series.shape)
    run_count = len(series) - RUN_LENGTH + 1
    if run_count > 0:
        run_minima = np.minimum.reduce([series[offset : offset + run_count] for offset in range(RUN_LENGTH)])
        for offset in range(RUN_LENGTH):
            np.maximum(filtered[offset : offset + run_count], run_minima, out=filtered[offset : offset + run_count])
    return filtered
