"""Grouping of outlying rows into findings, and the description of each finding's sensors."""

from collections.abc import Sequence

import numpy as np

from detectors.tiers import tiers
from worker.formatting import format_list
from worker.monitoring.auditing.attribution import Attribution
from worker.monitoring.auditing.expectations import ExpectedValues
from worker.monitoring.auditing.records import Finding
from worker.monitoring.messages import TIERS, SensorContribution
from worker.monitoring.scoring.explanation import describe_contribution
from worker.readings import BoolArray, Float64Array, IndexArray, Readings, TimestampArray, to_datetime

MAX_TIER_FACTOR = 4.0  # the tiers divide the factors from 1 to this value, on a logarithmic scale
MAX_GAP_ROW_COUNT = 6  # marked rows that are further apart belong to different findings
MIN_PAUSE_INTERVAL_COUNT = 30
MAX_SPIKE_GROUP_SIZE = 5  # in a group of at most this many marked rows, only adjacent rows are merged
MAX_DESCRIBED_SENSORS = 2  # a summary gives the values of these, and the names of MAX_LISTED_SENSORS more
MAX_LISTED_SENSORS = 6


def group_outlier_rows(times: TimestampArray, factors: Float64Array, is_elevated: BoolArray) -> IndexArray:
    """Return an ascending finding id for each row with a factor above 1.

    A finding starts and ends at a factor above 1. Rows that are only `is_elevated` can connect two such rows.
    A pause in `times`, such as a stop, ends a finding.
    """
    outlier_rows = np.flatnonzero(factors > 1)
    marked_rows = np.flatnonzero(is_elevated | (factors > 1))
    gaps = np.diff(marked_rows, prepend=-MAX_GAP_ROW_COUNT - 1)
    groups = np.cumsum(gaps > MAX_GAP_ROW_COUNT)
    is_separate_spike = (gaps > 1) & (np.bincount(groups)[groups] <= MAX_SPIKE_GROUP_SIZE)
    starts_span = (gaps > MAX_GAP_ROW_COUNT) | is_separate_spike
    intervals = np.diff(times, prepend=times[0])
    pause_counts = np.cumsum(intervals > MIN_PAUSE_INTERVAL_COUNT * np.median(intervals))
    span_ids = np.cumsum(starts_span)[np.searchsorted(marked_rows, outlier_rows)]
    return np.asarray(span_ids + pause_counts[outlier_rows])


def build_findings(
    window: Readings,
    outlier_rows: IndexArray,
    finding_ids: IndexArray,
    attribution: Attribution,
    expected: ExpectedValues,
) -> tuple[Finding, ...]:
    """Return a finding for each of the ascending `finding_ids`.

    `outlier_rows` are the indices in `window` of the rows of `finding_ids` and `attribution`.
    """
    tier_codes = tiers(attribution.factors, 1, MAX_TIER_FACTOR, log=True)
    times = window.times[outlier_rows]
    findings = []
    for rows in np.split(np.arange(len(outlier_rows)), np.flatnonzero(np.diff(finding_ids)) + 1):
        factors = attribution.factors[rows]
        weights = attribution.weights[rows].sum(axis=0)
        peak_factors = factors.max(axis=0)
        contributions = []
        for sensor in np.argsort(-peak_factors, kind="stable")[: np.count_nonzero(peak_factors)].tolist():
            sensor_rows = rows[factors[:, sensor] > 0]
            peak_row = rows[factors[:, sensor].argmax()]
            value, expected_value = expected.get_pair(
                outlier_rows[peak_row], sensor, attribution.corrected_values[peak_row, sensor]
            )
            contributions.append(
                SensorContribution(
                    name=window.sensors[sensor],
                    value=value,
                    expected=expected_value,
                    share=round(float(weights[sensor] / weights.sum()), 4),
                    factor=float(peak_factors[sensor]),
                    tier=TIERS[tier_codes[peak_row, sensor]],
                    started=to_datetime(times[sensor_rows[0]]),
                    ended=to_datetime(times[sensor_rows[-1]]),
                    peak=to_datetime(times[peak_row]),
                    row_count=len(sensor_rows),
                )
            )
        findings.append(
            Finding(
                started=int(times[rows[0]]),
                ended=int(times[rows[-1]]),
                peak=int(times[rows[factors.max(axis=1).argmax()]]),
                row_count=int(outlier_rows[rows[-1]] - outlier_rows[rows[0]]) + 1,
                factor=contributions[0].factor,
                tier=contributions[0].tier or "weak",
                sensors=tuple(contributions),
                summary=_summarize_contributions(contributions),
            )
        )
    return tuple(findings)


def _summarize_contributions(contributions: Sequence[SensorContribution]) -> str:
    summary = "; ".join(map(describe_contribution, contributions[:MAX_DESCRIBED_SENSORS]))
    other_names = [contribution.name for contribution in contributions[MAX_DESCRIBED_SENSORS:]]
    return f"{summary}; also {format_list(other_names, MAX_LISTED_SENSORS)}" if other_names else summary
