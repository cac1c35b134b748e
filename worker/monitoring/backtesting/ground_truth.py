"""Matching of a backtest's alerts with known faults. The fields of `FaultResult` are keys of summary.json."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from worker.formatting import split_words
from worker.monitoring.backtesting.trace import BacktestEpisode, BacktestTrace, Notification
from worker.readings import TimeRange, TimestampArray, to_datetime, to_timestamp

type KnownFault = tuple[int, int, str]  # the first timestamp, the last timestamp and the description

MAX_SAMPLE_INTERVAL_RATIO = 2  # an interval between readings that is longer than this many median intervals is a gap


class FaultResult(msgspec.Struct, frozen=True):
    """A known fault, and the first alert that caught it."""

    name: str
    start: datetime
    end: datetime
    result: Literal["caught", "missed", "not scored"]
    episode: str | None = None
    raised: datetime | None = None  # when that alert was sent
    warning_seconds: float | None = None  # from `raised` to `start`, so negative for a delay
    summary: str | None = None  # of that alert
    in_alarm: float | None = None  # if caught: the fraction of all scored readings of the asset that are in alarm
    open_episode: str | None = None  # if not caught: an episode that was open before it, and sent nothing new


class FaultMatches(NamedTuple):
    faults: list[FaultResult]
    false_episode_ids: list[str]  # the process episodes that sent no alert in any fault's window


class _SentAlert(NamedTuple):
    time: int
    episode: BacktestEpisode
    notification: Notification


def match_faults(trace: BacktestTrace, known_faults: Sequence[KnownFault], lead_time: int) -> FaultMatches:
    """Decide which faults were caught. A fault's window runs from `lead_time` microseconds before it to its end.

    A fault is caught by a `process` or `drift` alert that is sent in its window, or by a `sensor` alert there on a
    sensor that its description names. Otherwise it is missed if its window has a scored reading.
    """
    is_scored = ~np.isnan(trace.score)
    scored_times = trace.times[is_scored]
    sample_interval = float(np.median(np.diff(trace.times))) if len(trace.times) > 1 else 0
    alarm_fraction = float(trace.alarm[is_scored].mean()) if len(scored_times) else None
    sent_alerts = sorted(
        (
            _SentAlert(to_timestamp(notification.time), episode, notification)
            for episode in trace.episodes
            for notification in episode.notifications
        ),
        key=lambda alert: alert.time,
    )
    sent_times = [alert.time for alert in sent_alerts]
    open_ranges = [
        (episode.id, trace.get_open_range(episode))
        for episode in trace.episodes
        if episode.kind in ("process", "drift")
    ]
    results = []
    catching_episode_ids: set[str] = set()
    for first_time, last_time, description in known_faults:
        fault = FaultResult(description, to_datetime(first_time), to_datetime(last_time), "not scored")
        window = TimeRange.from_inclusive(first_time - lead_time, last_time)
        window = _extend_to_readings(window, trace.times, sample_interval)
        window_alerts = sent_alerts[bisect_left(sent_times, window.start) : bisect_left(sent_times, window.end)]
        if catching_alerts := [alert for alert in window_alerts if _is_catching(alert, description)]:
            catching_episode_ids.update(alert.episode.id for alert in catching_alerts)
            results.append(_mark_caught(fault, catching_alerts[0], alarm_fraction))
            continue
        has_scored_reading = len(scored_times[window.find_slice(scored_times)]) > 0
        open_episode_id = next((key for key, open_range in open_ranges if window.start in open_range), None)
        result = "missed" if has_scored_reading else "not scored"
        results.append(msgspec.structs.replace(fault, result=result, open_episode=open_episode_id))
    false_episode_ids = [
        episode.id for episode in trace.episodes if episode.kind == "process" and episode.id not in catching_episode_ids
    ]
    return FaultMatches(results, false_episode_ids)


def _extend_to_readings(window: TimeRange, times: TimestampArray, sample_interval: float) -> TimeRange:
    """Return `window`, extended to both adjacent readings if it lies between two that no gap separates."""
    rows = window.find_slice(times)
    if rows.start == rows.stop and 0 < rows.start < len(times):
        previous_time, next_time = times[rows.start - 1 : rows.start + 1]
        if next_time - previous_time <= MAX_SAMPLE_INTERVAL_RATIO * sample_interval:
            return TimeRange.from_inclusive(previous_time, next_time)
    return window


def _is_catching(alert: _SentAlert, description: str) -> bool:
    if alert.episode.kind == "sensor":
        return any(_is_named_in(sensor, description) for sensor in alert.notification.sensors)
    return alert.episode.kind in ("process", "drift")


def _is_named_in(sensor: str, description: str) -> bool:
    """Whether the words of `sensor` are consecutive words of `description`, in any case and punctuation."""
    sensor_words = split_words(sensor)
    return bool(sensor_words) and f" {' '.join(sensor_words)} " in f" {' '.join(split_words(description))} "


def _mark_caught(fault: FaultResult, alert: _SentAlert, alarm_fraction: float | None) -> FaultResult:
    return msgspec.structs.replace(
        fault,
        result="caught",
        episode=alert.episode.id,
        raised=alert.notification.time,
        warning_seconds=(fault.start - alert.notification.time).total_seconds(),
        summary=alert.notification.summary,
        in_alarm=alarm_fraction,
    )
