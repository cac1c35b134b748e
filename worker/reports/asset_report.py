"""The HTML report of one asset's backtest."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from worker.downsampling import select_extreme_rows
from worker.monitoring.backtesting.evaluation import BacktestSummary
from worker.monitoring.backtesting.trace import BacktestEpisode, BacktestTrace
from worker.monitoring.model import Model
from worker.monitoring.scoring.expected_values import compute_expected_values
from worker.monitoring.scoring.model_inputs import convert_to_model_inputs
from worker.monitoring.scoring.normal_band import compute_normal_bands
from worker.monitoring.severity import get_severity
from worker.readings import BoolArray, Readings, TimeRange, TimestampArray, concatenate_readings, to_timestamp
from worker.reports.chart_data import Chart, ChartMark, build_score_chart, build_sensor_chart, to_milliseconds
from worker.reports.pages import PageWriter
from worker.services.backtest_targets import UnusedFault
from worker.services.backtesting import AssetBacktest

# A report shows the worst episodes, up to these limits. summary.json has all of them.
MAX_LISTED_ROWS = 300  # in each table
MAX_CHARTED_EPISODES = 50
MAX_CHARTED_SENSORS = 3  # of each episode
EPISODE_BUCKET_COUNT = 150
SCORE_BUCKET_COUNT = 2000
MIN_MARGIN_READING_COUNT = 60


def write_asset_report(pages: PageWriter, result: AssetBacktest, unused_faults: Sequence[UnusedFault]) -> None:
    """Write the page at `result.summary.report_path`. The readings are read once more if an episode is charted."""
    summary = result.summary
    trace = result.trace
    catching_ids = {fault.episode for fault in summary.faults or ()}
    by_priority = sorted(
        trace.episodes,
        key=lambda episode: (
            episode.id == summary.worst_episode_id,
            episode.id in catching_ids,
            episode.kind == "drift",  # its score is low but it lasts, so brief alarms must not displace it
            episode.severity_key,
        ),
        reverse=True,
    )
    listed_ids = {episode.id for episode in by_priority[:MAX_LISTED_ROWS]}
    charted = [episode for episode in by_priority[:MAX_LISTED_ROWS] if episode.sensors][:MAX_CHARTED_EPISODES]
    marks = _build_marks(summary, trace, listed_ids)
    episode_charts = _build_episode_charts(charted, result.models, trace, marks, result.target.iter_chunks)
    pages.write_page(
        summary.report_path,
        "backtest/asset.html",
        summary=summary,
        period=result.period,
        chart=_build_trace_chart(trace, marks, result.period) if len(trace.times) else None,
        episodes=[episode for episode in trace.episodes if episode.id in listed_ids],
        listed_ids=listed_ids,
        episode_numbers={episode.id: number for number, episode in enumerate(trace.episodes, 1)},
        false_episode_ids=set(summary.false_episode_ids or ()),
        episode_charts=episode_charts,
        unused_faults=unused_faults,
        max_listed_rows=MAX_LISTED_ROWS,
    )


def _build_marks(summary: BacktestSummary, trace: BacktestTrace, listed_ids: set[str]) -> list[ChartMark]:
    """Return the marks of stops, unscored readings, episodes and known faults. A worse episode is drawn later."""
    is_unscored = np.isnan(trace.score) & ~trace.off
    marks = [ChartMark.from_range(run, "off") for run in _find_runs(trace.times, trace.off)]
    marks += [ChartMark.from_range(run, "unscored") for run in _find_runs(trace.times, is_unscored)]
    for number, episode in sorted(enumerate(trace.episodes, 1), key=lambda item: item[1].severity_key):
        href = f"#{episode.id}" if episode.id in listed_ids else None
        label = f"episode {number}: {episode.summary}"
        marks.append(ChartMark.from_range(trace.get_episode_range(episode), get_severity(episode), label, href))
    for fault in summary.faults or ():
        fault_range = TimeRange.from_inclusive(to_timestamp(fault.start), to_timestamp(fault.end))
        marks.append(ChartMark.from_range(fault_range, "labelled", f"{fault.name or 'known fault'}: {fault.result}"))
    return marks


def _find_runs(times: TimestampArray, mask: BoolArray) -> list[TimeRange]:
    """Return the runs of True in `mask`. Above SCORE_BUCKET_COUNT runs, those closest together are merged."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    first_times = times[edges[::2]]
    last_times = times[edges[1::2] - 1]
    if len(first_times) > SCORE_BUCKET_COUNT:
        separators = np.sort(np.argsort(last_times[:-1] - first_times[1:])[:SCORE_BUCKET_COUNT])
        first_times = first_times[np.r_[0, separators + 1]]
        last_times = last_times[np.r_[separators, -1]]
    return list(map(TimeRange.from_inclusive, first_times, last_times, strict=True))


def _build_trace_chart(trace: BacktestTrace, marks: Sequence[ChartMark], period: TimeRange | None) -> Chart:
    times = trace.times
    # Skip a first reading with a far earlier timestamp, such as 1970, which would compress the rest of the axis.
    first_row = int(len(times) > 10 and times[1] - times[0] > 10 * (times[-1] - times[1]))
    chart = build_score_chart(
        "Score", times[first_row:], trace.score[first_row:], marks, bucket_count=SCORE_BUCKET_COUNT
    )
    if period is None:
        return chart
    start = min(chart.x[0], to_milliseconds(period.start))
    return replace(chart, x_range=(start, max(chart.x[-1], to_milliseconds(period.last))))


def _build_episode_charts(
    episodes: Sequence[BacktestEpisode],
    models: Mapping[int, Model],
    trace: BacktestTrace,
    marks: Sequence[ChartMark],
    read_chunks: Callable[[], Iterable[Readings]],
) -> dict[str, list[Chart]]:
    """Return the sensor charts of each of `episodes` by id, from one pass over the readings."""
    if not episodes:
        return {}
    episode_models = [models[episode.model or 0] for episode in episodes]
    time_ranges = [
        _add_margins(trace.get_episode_range(episode), model.sample_interval)
        for episode, model in zip(episodes, episode_models, strict=True)
    ]
    chunks_by_episode: list[list[Readings]] = [[] for _ in episodes]
    for chunk in read_chunks():
        for episode, model, time_range, episode_chunks in zip(
            episodes, episode_models, time_ranges, chunks_by_episode, strict=True
        ):
            readings = convert_to_model_inputs(model, chunk.select_range(time_range))
            episode_chunks.append(_downsample_readings(readings, episode))
    return {
        episode.id: _build_sensor_charts(episode, model, concatenate_readings(chunks), trace, marks)
        for episode, model, chunks in zip(episodes, episode_models, chunks_by_episode, strict=True)
    }


def _add_margins(time_range: TimeRange, sample_interval: int) -> TimeRange:
    """Extend `time_range` on each side, to show normal operation."""
    margin = max(MIN_MARGIN_READING_COUNT * sample_interval, time_range.duration // 3)
    return TimeRange(time_range.start - margin, time_range.end + margin)


def _get_charted_sensors(episode: BacktestEpisode) -> tuple[str, ...]:
    """Return the leading sensors at the peak and at the onset, then the others from the worst."""
    onset_sensors = episode.onset.sensors if episode.onset else ()
    involved = sorted((involvement.sensor for involvement in episode.involved), key=lambda sensor: -sensor.factor)
    sensors = (*episode.sensors[:1], *onset_sensors[:1], *involved, *episode.sensors)
    return tuple(dict.fromkeys(sensor.name for sensor in sensors))[:MAX_CHARTED_SENSORS]


def _downsample_readings(readings: Readings, episode: BacktestEpisode) -> Readings:
    values = readings.select_columns(_get_charted_sensors(episode))
    return readings.select_rows(select_extreme_rows(readings.times, values, EPISODE_BUCKET_COUNT))


def _build_sensor_charts(
    episode: BacktestEpisode, model: Model, readings: Readings, trace: BacktestTrace, marks: Sequence[ChartMark]
) -> list[Chart]:
    readings = _downsample_readings(readings, episode)
    if not len(readings):
        return []
    sensors = _get_charted_sensors(episode)
    expected_values = compute_expected_values(model, readings, suspect_sensors=sensors)
    # The model has no expectation while the asset is off.
    trace_rows = np.searchsorted(trace.times, readings.times).clip(max=len(trace.times) - 1)
    expected_values[trace.off[trace_rows]] = np.nan
    expected = dict(zip(model.sensors, expected_values.T, strict=True))
    bands = compute_normal_bands(model, sensors)
    start, end = map(to_milliseconds, readings.times[[0, -1]].tolist())
    visible_marks = [mark for mark in marks if mark.start <= end and mark.end >= start][-MAX_LISTED_ROWS:]
    charts = [
        build_sensor_chart(sensor, readings.times, actual, expected.get(sensor), bands.get(sensor), visible_marks)
        for sensor, actual in zip(sensors, readings.select_columns(sensors).T, strict=True)
    ]
    titles = {sensor.name: f"{sensor.name}, per hour" for sensor in model.profile.sensors if sensor.role == "counter"}
    return [replace(chart, title=titles.get(chart.title, chart.title), group=episode.id) for chart in charts]
