"""The audit of one window: FOLOF's scores, the threshold on them, and the findings above it."""

import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from cachetools import FIFOCache

from detectors import FOLOF
from worker.monitoring.auditing.attribution import attribute_rows
from worker.monitoring.auditing.baseline import AuditBaseline, fit_healthy_baseline, fit_window_baseline
from worker.monitoring.auditing.expectations import ExpectedValues
from worker.monitoring.auditing.findings import build_findings, group_outlier_rows
from worker.monitoring.auditing.levels import Level
from worker.monitoring.auditing.outlier_tests import Outliers, OutlierTests
from worker.monitoring.auditing.preparation import MIN_ROWS_WITHOUT_MODEL, PreparedWindow, prepare_window
from worker.monitoring.auditing.records import AuditDiagnostics, AuditResult, Finding, WindowContext
from worker.monitoring.auditing.residuals import compute_residuals, impute_missing
from worker.monitoring.model import Model
from worker.monitoring.model.preprocessing import remove_context_effects
from worker.monitoring.scoring.ranking import MAX_CONTRIBUTORS
from worker.readings import BoolArray, Float64Array, Readings

MIN_THRESHOLD_ROW_COUNT = 1000  # shorter windows use this length's threshold, so that their tiers are comparable
ELEVATED_RETURN_PERIOD = 100  # a row is elevated above the DOF that one in this many healthy rows exceeds
ELEVATED_FACTOR = 0.8  # or above this factor in the test of one sensor
DRIFT_SAMPLE_ROW_COUNT = 512
LEVEL_SAMPLE_ROW_COUNT = 1024
MIN_LEVEL_ROW_COUNT = 20
MAX_CACHE_BYTES = 200_000_000

# A baseline takes as long to fit as ten audits, and is far smaller than its model, so it has its own cache.
# The size is capped because the cache rejects an entry that exceeds its capacity.
_baseline_cache: FIFOCache[tuple[object, ...], AuditBaseline] = FIFOCache(
    MAX_CACHE_BYTES, getsizeof=lambda baseline: min(baseline.estimate_size(), MAX_CACHE_BYTES)
)


def audit_window(
    window: Readings, model: Model | None, load_context: Callable[[Model], WindowContext] | None = None
) -> AuditResult:
    """Audit the rows of `window`, in any order, against the healthy rows of `model`, or against each other.

    `load_context` is called only if there is a model and the window has outliers against it.
    """
    row_count = len(window)
    prepared = prepare_window(window, model)
    window = prepared.readings
    if len(window) < (1 if model else MIN_ROWS_WITHOUT_MODEL):
        return AuditResult(window.asset, row_count, off_count=prepared.off_count)

    values = remove_context_effects(model, window.values) if model else window.values
    sensors = window.sensors[: values.shape[1]]
    baseline = _get_model_baseline(model, window.values) if model else fit_window_baseline(values)
    detector = baseline.detector
    threshold = baseline.compute_threshold(max(len(window), MIN_THRESHOLD_ROW_COUNT))
    tests = OutlierTests(baseline, threshold, model)
    imputed = impute_missing(detector, values)
    joint = tests.compute_joint_scores(imputed)
    outliers = tests.find_outliers(imputed, joint)
    if model and load_context and outliers.factors.max() > 1:
        tests = replace(tests, levels=_fit_known_levels(tests, model, load_context(model)))
        outliers = tests.find_outliers(imputed, joint)
    is_elevated = joint.dof > baseline.dof_distribution.compute_quantile(ELEVATED_RETURN_PERIOD)
    return AuditResult(
        asset=window.asset,
        row_count=row_count,
        audited_count=len(window),
        off_count=prepared.off_count,
        cluster_count=len(detector.centres_),
        candidate_count=int((joint.dof > detector.T).sum()),
        threshold=threshold,
        findings=_describe_outliers(prepared, model, values, tests, outliers, is_elevated),
        drift=_measure_drift(sensors, values, detector) if model else {},
        diagnostics=AuditDiagnostics(
            sensors, window.times, outliers.factors, joint.dof, detector.T, detector.costs_, detector.weights_
        ),
    )


def _fit_known_levels(tests: OutlierTests, model: Model, context: WindowContext) -> list[Level]:
    """Return the level of each preceding window, and that of the healthy rows with the drift offsets added."""
    samples = []
    for preceding_window in context.preceding_windows:
        values = prepare_window(preceding_window, model).readings.values
        if len(values) >= MIN_LEVEL_ROW_COUNT:
            samples.append(values)
    if context.drift_offsets:
        samples.append(model.healthy_values + [context.drift_offsets.get(name, 0.0) for name in model.sensors])
    return [
        tests.fit_level(remove_context_effects(model, values[:: len(values) // LEVEL_SAMPLE_ROW_COUNT + 1].copy()))
        for values in samples
    ]


def _describe_outliers(
    prepared: PreparedWindow,
    model: Model | None,
    values: Float64Array,
    tests: OutlierTests,
    outliers: Outliers,
    is_elevated: BoolArray,
) -> tuple[Finding, ...]:
    """Return the findings. `values` are the monitored columns of `prepared`, without context effects."""
    window = prepared.readings
    outlier_rows = np.flatnonzero(outliers.factors > 1)
    if not len(outlier_rows):
        return ()
    is_connecting = (is_elevated & ~outliers.is_suppressed) | (outliers.sensor_factors.max(axis=1) > ELEVATED_FACTOR)
    finding_ids = group_outlier_rows(window.times, outliers.factors, is_connecting)
    attribution = attribute_rows(tests, values[outlier_rows], outliers.select_rows(outlier_rows), finding_ids)
    healthy_values = window.values[~is_elevated & (outliers.factors <= 1)]
    if model:
        healthy_values = np.vstack([healthy_values, model.healthy_values])
    expected = ExpectedValues(
        window.values, values, healthy_values, tests.baseline.detector.scaler_.scales, prepared.sensor_profiles
    )
    return build_findings(window, outlier_rows, finding_ids, attribution, expected)


def _get_model_baseline(model: Model, values: Float64Array) -> AuditBaseline:
    """Return the baseline of `model`, widened for sensors that have fewer decimals in `values` than in its history."""
    rounding_units = _detect_rounding_units(values[:, : model.monitored_count])
    rounding_units[rounding_units <= _detect_rounding_units(model.healthy_values[:, : model.monitored_count])] = 0
    checksum = zlib.crc32(model.healthy_values.tobytes())
    key = (model.sensors, model.context_sensors, model.trained_at, checksum, rounding_units.tobytes())
    if (baseline := _baseline_cache.get(key)) is None:
        baseline = fit_healthy_baseline(remove_context_effects(model, model.healthy_values), rounding_units)
        _baseline_cache[key] = baseline
    return baseline


def _detect_rounding_units(values: Float64Array) -> Float64Array:
    """Return the power of ten (sensors,) that each column is rounded to, or 0. Integers may be states, so give 0."""
    units = 10.0 ** -np.arange(7)
    multiples = np.nan_to_num(values[:: len(values) // 64 + 1]) / units[:, None, None]
    decimal_counts = (np.abs(multiples - multiples.round()) < 1e-6).all(axis=1).argmax(axis=0)
    return np.where(decimal_counts > 0, units[decimal_counts], 0)


def _measure_drift(sensors: tuple[str, ...], values: Float64Array, detector: FOLOF) -> dict[str, float]:
    """Return each sensor's median residual, in standard deviations.

    The sensor with the largest shift is removed before the others are measured again, since it biases their residuals.
    """
    sample = values[:: len(values) // DRIFT_SAMPLE_ROW_COUNT + 1].copy()
    drift: dict[int, float] = {}
    for _ in range(MAX_CONTRIBUTORS):
        is_present = ~np.isnan(sample)
        residuals = compute_residuals(detector, impute_missing(detector, sample))
        shifts = {
            int(column): float(np.median(residuals[is_present[:, column], column]))
            for column in np.flatnonzero(is_present.any(axis=0))
        }
        drift |= shifts
        worst_column = max(shifts, key=lambda column: abs(shifts[column]), default=None)
        if worst_column is None or abs(shifts[worst_column]) < 1:
            break
        sample[:, worst_column] = np.nan
    return {sensors[column]: round(shift, 3) + 0.0 for column, shift in drift.items()}  # + 0.0 turns -0.0 into 0.0
