"""The figures of a backtest. The encoded field names of the records are the keys of summary.json."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

import msgspec
import numpy as np
from msgspec import field
from msgspec.structs import replace

from worker.monitoring.backtesting.ground_truth import FaultMatches, FaultResult, KnownFault, match_faults
from worker.monitoring.backtesting.scheduled_retraining import RetrainingRun
from worker.monitoring.backtesting.trace import BacktestEpisode, BacktestTrace
from worker.monitoring.messages import TIERS, Tier
from worker.monitoring.model import Model
from worker.readings import TimeRange, compute_range_mask, to_datetime

GAP_INTERVAL_RATIO = 10  # of a gap to the median interval between readings
MIN_FULL_COVERAGE = 0.9  # an asset with less is shown as partly scored, and never as normal


class AlarmMetrics(msgspec.Struct, frozen=True):
    """The alarms under one budget. Fractions are of the scored readings. The optional fields need known faults."""

    budget: float
    episode_count: int = field(name="episodes")  # of kind `process`
    alarm_fraction: float = field(name="in_alarm")
    flagged_fraction: float = field(name="flagged")  # with an open `process` or `drift` episode
    notification_count: int = field(name="alerts")  # `raised`, `escalated` and `updated`, of any kind but `silence`
    caught_count: int | None = field(default=None, name="caught")
    false_episode_count: int | None = field(default=None, name="false_episodes")
    detection_rate: float | None = None
    false_alarm_rate: float | None = None
    f1: float | None = None


class BacktestSummary(msgspec.Struct, frozen=True, kw_only=True):
    asset: str
    start: datetime | None  # None if the asset has no reading
    end: datetime | None
    reading_count: int = field(name="readings")
    scored_count: int = field(name="scored")
    coverage: float  # the fraction of the backtest's period that the scored readings span
    outcome_counts: dict[str, int] = field(name="outcomes")
    episode_counts: dict[str, int] = field(name="episodes")  # by kind
    tier: Tier | None  # of the worst episode
    worst_summary: str | None = field(name="worst")
    worst_episode_id: str | None = field(name="worst_episode")
    peak_score: float | None = field(name="peak")
    metrics: AlarmMetrics | None = field(name="result")  # under the model's budget; None if nothing was scored
    metrics_by_budget: list[AlarmMetrics] = field(name="budgets")  # in ascending order of budget
    faults: list[FaultResult] | None
    false_episode_ids: list[str] | None = field(name="false_episodes")
    episodes: list[BacktestEpisode] = field(name="episode_details")
    retraining_runs: list[RetrainingRun] | None = field(default=None, name="retraining")
    training_report: tuple[str, ...] = field(name="training")
    notes: list[str] = []
    report_path: str = field(default="report.html", name="report")  # relative to the output directory

    @property
    def scored_fault_count(self) -> int:
        """The number of known faults that could have been caught."""
        return sum(fault.result != "not scored" for fault in self.faults or ())

    @property
    def is_partly_scored(self) -> bool:
        return self.coverage < MIN_FULL_COVERAGE

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Sorts assets with alarms first, by tier and then by time in alarm. Unscored ones precede healthy ones."""
        return (
            "process" not in self.episode_counts,
            -TIERS.index(self.tier),
            -(self.metrics.alarm_fraction if self.metrics else 0),
            self.scored_count > 0,
            not self.is_partly_scored,
            -sum(self.episode_counts.values()),
            -(self.peak_score or 0),
        )


def evaluate_backtest(
    asset: str,
    model: Model | None,
    trace: BacktestTrace,
    known_faults: Sequence[KnownFault] | None,
    lead_time: int,
    period: TimeRange | None = None,
) -> BacktestSummary:
    """Summarize `trace`. `known_faults` is None without labels, and `lead_time` is as in `match_faults`.

    `period` is the time range of the whole fleet's readings, and by default that of `trace`.
    """
    scored_count = int(np.count_nonzero(~np.isnan(trace.score)))
    matches = None if known_faults is None else match_faults(trace, known_faults, lead_time)
    metrics = None
    if model and scored_count:
        metrics = _compute_alarm_metrics(model.training_config.budget, trace, known_faults, matches)
    worst = max(trace.episodes, key=lambda episode: episode.severity_key, default=None)
    return BacktestSummary(
        asset=asset,
        start=to_datetime(trace.times[0]) if len(trace.times) else None,
        end=to_datetime(trace.times[-1]) if len(trace.times) else None,
        reading_count=sum(trace.outcome_counts.values()),
        scored_count=scored_count,
        coverage=_compute_coverage(trace, period),
        outcome_counts=trace.outcome_counts,
        episode_counts=dict(sorted(Counter(episode.kind for episode in trace.episodes).items())),
        tier=worst.tier if worst else None,
        worst_summary=worst.summary if worst else None,
        worst_episode_id=worst.id if worst else None,
        peak_score=float(np.nanmax(trace.score)) if scored_count else None,
        metrics=metrics,
        metrics_by_budget=[metrics] if metrics else [],
        faults=matches.faults if matches else None,
        false_episode_ids=matches.false_episode_ids if matches and scored_count else None,
        episodes=trace.episodes,
        training_report=model.report.lines if model else (),
    )


def evaluate_budget(
    budget: float, trace: BacktestTrace, known_faults: Sequence[KnownFault] | None, lead_time: int
) -> AlarmMetrics:
    """Measure a `trace` that was replayed with `budget`. It must have a scored reading."""
    matches = None if known_faults is None else match_faults(trace, known_faults, lead_time)
    return _compute_alarm_metrics(budget, trace, known_faults, matches)


def _compute_alarm_metrics(
    budget: float, trace: BacktestTrace, known_faults: Sequence[KnownFault] | None, matches: FaultMatches | None
) -> AlarmMetrics:
    is_scored = ~np.isnan(trace.score)
    times = trace.times[is_scored]
    alarm = trace.alarm[is_scored]
    drift_ranges = [trace.get_open_range(episode) for episode in trace.episodes if episode.kind == "drift"]
    metrics = AlarmMetrics(
        budget,
        episode_count=sum(episode.kind == "process" for episode in trace.episodes),
        alarm_fraction=float(alarm.mean()),
        flagged_fraction=float((alarm | compute_range_mask(times, drift_ranges)).mean()),
        notification_count=sum(len(episode.notifications) for episode in trace.episodes if episode.kind != "silence"),
    )
    if known_faults is None or matches is None:
        return metrics
    is_faulty = compute_range_mask(times, (TimeRange.from_inclusive(first, last) for first, last, _ in known_faults))
    faulty_count = int(np.count_nonzero(is_faulty))
    healthy_count = len(alarm) - faulty_count
    alarm_count = int(np.count_nonzero(alarm))
    true_positive_count = int(np.count_nonzero(is_faulty & alarm))
    return replace(
        metrics,
        caught_count=sum(fault.result == "caught" for fault in matches.faults),
        false_episode_count=len(matches.false_episode_ids),
        detection_rate=true_positive_count / faulty_count if faulty_count else None,
        false_alarm_rate=(alarm_count - true_positive_count) / healthy_count if healthy_count else None,
        f1=2 * true_positive_count / (faulty_count + alarm_count) if faulty_count else None,
    )


def _compute_coverage(trace: BacktestTrace, period: TimeRange | None) -> float:
    """Return the fraction of `period` that is scored. The first and last timestamps may be wrong, and are ignored."""
    is_scored = ~np.isnan(trace.score)
    intervals = np.diff(trace.times[1:-1])
    duration = max(int(intervals.sum()), period.last - period.start if period else 0)
    if not duration:
        return float(is_scored.any())
    if not intervals.any():
        return 0.0
    # An interval counts if the reading that ends it is scored. A gap counts as one ordinary interval.
    median_interval = np.median(intervals[intervals > 0])
    covered_intervals = np.where(intervals > GAP_INTERVAL_RATIO * median_interval, median_interval, intervals)
    return float(covered_intervals[is_scored[2:-1]].sum() / duration)
