"""What is kept of one asset's replay: its scores and its episodes.

The encoded field names of `BacktestEpisode` and `Notification` are keys of summary.json.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.formatting import format_duration
from worker.monitoring.messages import (
    NOTIFYING_EVENTS,
    OUTCOMES,
    TIERS,
    Alert,
    AlertKind,
    EpisodeHistory,
    EpisodeSnapshot,
    Scores,
    SensorContribution,
    SensorInvolvement,
    Tier,
)
from worker.readings import MICROSECOND, BoolArray, Float64Array, TimeRange, TimestampArray, to_timestamp

_AHEAD_OF_TIME = OUTCOMES.index("ahead of time")
_STOPPED_OUTCOMES = (OUTCOMES.index("off"), OUTCOMES.index("starting up"))
_EMPTY_COLUMNS = (np.empty(0, np.int64), np.empty(0), np.empty(0, np.bool_), np.empty(0, np.bool_))


class ReplayBatch(NamedTuple):
    scores: Scores | None
    alerts: list[Alert]
    # In the last batch: the `cleared` alerts that closing would give. They are not sent, but have the latest history.
    closing_alerts: Sequence[Alert] = ()


class Notification(msgspec.Struct, frozen=True):
    """A `raised`, `escalated` or `updated` alert."""

    time: datetime
    event: str
    summary: str
    sensors: tuple[str, ...]


class BacktestEpisode(msgspec.Struct, kw_only=True):
    """An episode. `score`, `summary` and `sensors` are those of its peak, and `tier` is its highest.

    Only `process` and `drift` episodes have snapshots. `present` is the last before the episode or the replay ended.
    """

    id: str
    kind: AlertKind
    model: int | None  # the version that raised it
    started: datetime
    raised: datetime
    ended: datetime | None = None
    continued_by: str | None = None
    tier: Tier | None = None
    score: float | None = None
    summary: str = ""
    sensors: tuple[SensorContribution, ...] = ()
    onset: EpisodeSnapshot | None = None
    peak: EpisodeSnapshot | None = None
    present: EpisodeSnapshot | None = None
    involved: tuple[SensorInvolvement, ...] = ()
    notifications: list[Notification] = msgspec.field(default_factory=list, name="alerts")

    @property
    def severity_key(self) -> tuple[bool, bool, float]:
        """Greater for a worse episode: `process`, then `drift`, then the other kinds, each by its peak score."""
        return self.kind == "process", self.kind == "drift", self.score or 0

    def apply_alert(self, alert: Alert) -> None:
        """Apply one of the episode's alerts, in the order in which they were sent."""
        if alert.event in NOTIFYING_EVENTS:
            sensor_names = tuple(sensor.name for sensor in alert.sensors)
            self.notifications.append(Notification(alert.time, alert.event, alert.summary, sensor_names))
            self.tier = max(self.tier, alert.tier, key=TIERS.index)
            self.score = alert.score
            self.summary = alert.summary
            self.sensors = alert.sensors
        self.apply_history(alert.history)
        if alert.event == "cleared" or alert.notice:
            self.ended = alert.time
            self.continued_by = alert.continued_by
        if self.kind == "silence":  # its alerts state only the timeout
            duration = format_duration((alert.time - self.started) / MICROSECOND)
            self.summary = f"no reading for {duration}" if self.ended else "the readings stop before the fleet's end"

    def apply_history(self, history: EpisodeHistory | None) -> None:
        if history:
            self.onset = history.onset
            self.peak = history.peak
            self.present = history.present
            self.involved = history.involved
            self.score = history.peak.score
            self.summary = history.peak.summary
            self.sensors = history.peak.sensors


class BacktestTrace(msgspec.Struct, frozen=True, eq=False):
    """One asset's replay. The arrays have shape (rows,), and omit the readings with outcome `ahead of time`."""

    times: TimestampArray
    score: Float64Array
    alarm: BoolArray
    off: BoolArray  # off or starting up
    outcome_counts: dict[str, int]
    episodes: list[BacktestEpisode]  # in the order in which they were raised

    def get_open_range(self, episode: BacktestEpisode) -> TimeRange:
        """Return the time from `raised` until `episode` ended or, if it is still open, through the last reading."""
        raised = to_timestamp(episode.raised)
        if episode.ended is None:
            return TimeRange.from_inclusive(raised, max(raised, self.times[-1]))
        return TimeRange(raised, to_timestamp(episode.ended))

    def get_episode_range(self, episode: BacktestEpisode) -> TimeRange:
        """Return the time from `started` to the end of `episode`, inclusive."""
        return TimeRange.from_inclusive(to_timestamp(episode.started), self.get_open_range(episode).end)


def collect_trace(batches: Iterable[ReplayBatch]) -> BacktestTrace:
    """Consume `batches`, and keep what evaluation and reports need."""
    batch_columns: list[tuple[NDArray[Any], ...]] = [_EMPTY_COLUMNS]
    outcome_counts: Counter[str] = Counter()
    episodes: dict[str, BacktestEpisode] = {}
    for scores, alerts, closing_alerts in batches:
        update_episodes(episodes, alerts)
        for alert in closing_alerts:
            episodes[alert.id].apply_history(alert.history)
        if scores is None:
            continue
        has_valid_time = scores.outcome != _AHEAD_OF_TIME
        columns = (scores.readings.times, scores.score, scores.alarm, np.isin(scores.outcome, _STOPPED_OUTCOMES))
        batch_columns.append(tuple(column[has_valid_time] for column in columns))
        outcome_counts.update(dict(zip(OUTCOMES, np.bincount(scores.outcome).tolist(), strict=False)))
    times, score, alarm, off = map(np.concatenate, zip(*batch_columns, strict=True))
    return BacktestTrace(times, score, alarm, off, dict(+outcome_counts), list(episodes.values()))


def update_episodes(episodes: dict[str, BacktestEpisode], alerts: Iterable[Alert]) -> None:
    """Apply `alerts` to `episodes`, which is keyed by id."""
    for alert in alerts:
        if alert.event == "raised" and alert.id not in episodes:
            episodes[alert.id] = BacktestEpisode(
                id=alert.id, kind=alert.kind, model=alert.model, started=alert.started, raised=alert.time
            )
        if alert.event != "reading" and alert.id in episodes:
            episodes[alert.id].apply_alert(alert)
