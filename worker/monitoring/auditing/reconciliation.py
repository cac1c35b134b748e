"""Selection of stored readings for an audit, and comparison of its findings with the live scores."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from worker.monitoring.auditing.records import Finding
from worker.monitoring.messages import OUTCOMES, TIERS, Alert, SensorContribution
from worker.monitoring.model import Model
from worker.monitoring.scoring.episodes import compute_episode_id
from worker.readings import BoolArray, Readings, TimeRange, TimestampArray, to_datetime

AUDITED_OUTCOMES = ("normal", "anomalous", "no model", "too few values", "late", "ahead of time")
OUT_OF_SERVICE_OUTCOMES = ("starting up", "maintenance", "learning", "retired")
MAX_SENSORS_PER_ALERT = 100  # bounds the message's size
MAX_DETECTION_LAG = 5  # readings by which an episode may lag the start of a fault


def match_outcomes(outcome: NDArray[np.uint8], names: Sequence[str]) -> BoolArray:
    """Return whether each code in `outcome` is one of the outcomes in `names`."""
    return np.array([name in names for name in OUTCOMES])[outcome]


def mark_first_occurrences(times: TimestampArray) -> BoolArray:
    """Return whether each of the ascending `times` differs from the previous one.

    Outcomes cannot identify duplicates: one that arrives long after the original is `late`, not `repeated`.
    """
    is_first = np.ones(len(times), np.bool_)
    is_first[1:] = times[1:] != times[:-1]
    return is_first


def select_auditable_readings(
    stored: Readings, outcome: NDArray[np.uint8], model: Model | None, ignored_sensors: Sequence[str]
) -> Readings:
    """Return the rows of `stored` to audit, with NaN for `ignored_sensors` and a deterministic column order."""
    # A late reading is out of service if the last on-time reading before it was.
    on_time_rows = np.maximum.accumulate(np.where(match_outcomes(outcome, ["late"]), 0, np.arange(len(outcome))))
    is_auditable = (
        match_outcomes(outcome, AUDITED_OUTCOMES)
        & ~match_outcomes(outcome[on_time_rows], OUT_OF_SERVICE_OUTCOMES)
        & mark_first_occurrences(stored.times)
    )
    sensors = model.sensors if model else tuple(sorted(stored.sensors))
    values = stored.select_columns(sensors)[is_auditable]
    values[:, [name in ignored_sensors for name in sensors]] = np.nan
    return Readings(stored.asset, sensors, stored.times[is_auditable], values)


def find_missed_findings(
    findings: Sequence[Finding],
    times: TimestampArray,
    alarm_mask: BoolArray,
    episode_ranges: Sequence[tuple[TimeRange, str | None]],
) -> list[Finding]:
    """Return the `findings` for which the scorer raised no episode.

    An episode can be recorded later than its readings, so `alarm_mask`, which is stored with the readings at `times`,
    counts as well as `episode_ranges`. A range with a sensor is a drift, and covers only a finding led by that sensor.
    """
    missed = []
    for finding in findings:
        finding_range = TimeRange.from_inclusive(finding.started, finding.ended)
        rows = finding_range.find_slice(times)
        is_recorded = any(
            time_range.overlaps(finding_range) and sensor in (None, finding.sensors[0].name)
            for time_range, sensor in episode_ranges
        )
        if not (is_recorded or alarm_mask[rows.start : rows.stop + MAX_DETECTION_LAG].any()):
            missed.append(finding)
    return missed


def build_missed_alert(asset: str, window_start: int, model_version: int, findings: Sequence[Finding]) -> Alert | None:
    """Return one alert for a window's missed `findings` of tier `ordinary` or above, or None if there are none."""
    reported = [finding for finding in findings if TIERS.index(finding.tier) >= TIERS.index("ordinary")]
    if not reported:
        return None
    worst = max(reported, key=lambda finding: finding.factor)
    return Alert(
        id=compute_episode_id(asset, "audit", window_start),
        event="raised",
        kind="audit",
        asset=asset,
        started=to_datetime(reported[0].started),
        time=to_datetime(reported[-1].ended),
        score=worst.factor,
        incdgof=None,
        tier=worst.tier,
        model=model_version,
        summary=f"missed live: {worst.summary}" + (f" (and {len(reported) - 1} more)" if len(reported) > 1 else ""),
        sensors=_merge_sensors(reported),
        notice=True,
    )


def _merge_sensors(findings: Sequence[Finding]) -> tuple[SensorContribution, ...]:
    """Return each sensor of `findings`, which are in time order, once: at its worst peak, with all its rows."""
    contributions_by_name: dict[str, list[SensorContribution]] = {}
    for finding in findings:
        for contribution in finding.sensors:
            contributions_by_name.setdefault(contribution.name, []).append(contribution)
    merged = [
        replace(
            max(contributions, key=attrgetter("factor")),
            started=contributions[0].started,
            ended=contributions[-1].ended,
            row_count=sum(contribution.row_count or 0 for contribution in contributions),
        )
        for contributions in contributions_by_name.values()
    ]
    return tuple(sorted(merged, key=attrgetter("factor"), reverse=True)[:MAX_SENSORS_PER_ALERT])
