"""The data of a page's charts and deviation map, for one time range."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated
from urllib.parse import urlencode

import msgspec
import numpy as np
from msgspec import Meta

from worker.monitoring.severity import EPISODE_SEVERITIES, get_severity
from worker.readings import SECOND, TimeRange, TimestampArray, get_current_timestamp, to_datetime, to_timestamp
from worker.reports.chart_data import Chart, ChartMark, build_score_chart, build_sensor_chart, to_milliseconds
from worker.services import event_log
from worker.services.fleet import AssetStatus, get_asset_status
from worker.services.series import (
    AssetSeries,
    SeriesQuery,
    SeriesValues,
    get_default_duration,
    get_series_end,
    load_series,
)
from worker.web.backend import Backend

MIN_MARGIN_READING_COUNT = 60
MAX_MARK_COUNT = 1000  # of episodes, and of findings
STOP_REASONS = ("off", "starting up", "maintenance", "retired")


class ChartQuery(SeriesQuery, frozen=True, kw_only=True):
    """Without `start`, the range surrounds `episode` or `finding`, or else spans the `last` seconds of readings."""

    asset: str
    episode: str | None = None
    finding: Annotated[int, Meta(ge=0, le=event_log.MAX_ROW_ID)] | None = None
    last: Annotated[int, Meta(ge=1, le=10**9)] | None = None


class ChartSet(msgspec.Struct, frozen=True):
    range: tuple[float, float]  # milliseconds
    reading_count: int
    charts: list[Chart]  # the score, then each sensor
    deviations: dict[str, SeriesValues]
    has_all_marks: bool


def build_chart_set(backend: Backend, query: ChartQuery) -> ChartSet:
    now = get_current_timestamp()
    status = get_asset_status(backend.engine, backend.settings.alerting, now, query.asset)
    if query.start is None:
        default_range = _get_default_range(backend, status, query, now)
        query = msgspec.structs.replace(
            query, start=to_datetime(default_range.start), end=to_datetime(default_range.end)
        )
    series = load_series(backend.engine, status, query, now)
    filters = {"asset": query.asset, "since": series.start, "until": series.end, "limit": MAX_MARK_COUNT}
    episodes = event_log.query_episodes(backend.engine, msgspec.convert(filters, event_log.EpisodeQuery))
    findings = event_log.query_findings(backend.engine, msgspec.convert(filters, event_log.FindingQuery))
    marks = list(_iterate_marks(series, episodes.items, findings.items))
    charts = [
        build_score_chart("Score", _to_timestamps(series.score.times), np.array(series.score.values, float), marks)
    ]
    for sensor in series.sensors:
        actual, expected, band = np.array([sensor.values, sensor.expected, sensor.band], float)
        title = f"{sensor.name} ({sensor.conversion})" if sensor.conversion else sensor.name
        optional_expected = None if np.isnan(expected).all() else expected
        charts.append(build_sensor_chart(title, _to_timestamps(sensor.times), actual, optional_expected, band, marks))
    return ChartSet(
        range=(to_milliseconds(to_timestamp(series.start)), to_milliseconds(to_timestamp(series.end))),
        reading_count=series.reading_count,
        charts=charts,
        deviations=series.deviations,
        has_all_marks=not (episodes.next_cursor or findings.next_cursor),
    )


def _get_default_range(backend: Backend, status: AssetStatus, query: ChartQuery, now: int) -> TimeRange:
    duration = query.last * SECOND if query.last else get_default_duration(status)
    end = get_series_end(status, now)
    min_margin = int(MIN_MARGIN_READING_COUNT * status.sample_interval * SECOND)
    if status.silent_since:  # leave room to show the silence
        end += max(0, min(now - to_timestamp(status.silent_since), min_margin, duration // 4))
    subject: event_log.EpisodeRecord | event_log.FindingRecord
    if query.episode is not None and not query.last:
        subject = event_log.get_episode(backend.engine, query.episode)
    elif query.finding is not None and not query.last:
        subject = event_log.get_finding(backend.engine, query.finding)
    else:
        return TimeRange(end - duration, end)
    started = to_timestamp(subject.started)
    ended = max(started, to_timestamp(subject.ended) if subject.ended else end)
    margin = max(min_margin, (ended - started) // 3)
    return TimeRange(started - margin, min(ended + margin, max(end, ended + 1)))


def _iterate_marks(
    series: AssetSeries, episodes: list[event_log.EpisodeRecord], findings: list[event_log.FindingRecord]
) -> Iterator[ChartMark]:
    """Yield the marks in drawing order, with the worst episodes last."""
    for period in series.unscored:
        style = "off" if period.reason in STOP_REASONS else "unscored"
        yield ChartMark.from_range(_to_time_range(period.start, period.end), style, period.reason)
    for finding in findings:
        time_range = _to_time_range(finding.started, finding.ended)
        yield ChartMark.from_range(time_range, "finding", finding.summary, f"finding?id={finding.id}")
    for episode in sorted(episodes, key=lambda episode: -EPISODE_SEVERITIES.index(get_severity(episode))):
        if episode.kind != "audit":  # its finding is marked
            time_range = _to_time_range(episode.started, episode.ended or series.end)
            href = f"episode?{urlencode({'id': episode.id})}"
            yield ChartMark.from_range(time_range, get_severity(episode), episode.summary, href)


def _to_time_range(first: datetime, last: datetime) -> TimeRange:
    return TimeRange.from_inclusive(to_timestamp(first), to_timestamp(max(first, last)))


def _to_timestamps(times: list[datetime]) -> TimestampArray:
    return np.array(list(map(to_timestamp, times)), np.int64)
