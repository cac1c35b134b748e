"""Training data from stored readings, annotated with the asset's episodes, audit findings and labels."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from worker.monitoring.auditing.reconciliation import mark_first_occurrences, match_outcomes
from worker.monitoring.overrides import AssetOverrides
from worker.monitoring.training.acceptance import align_to_accepted_levels
from worker.monitoring.training.training_data import (
    AcceptedDrift,
    TrainingData,
    find_mask_ranges,
    find_onset_ranges,
    get_max_reading_count,
)
from worker.readings import (
    MAX_TIMESTAMP,
    Readings,
    TimeRange,
    compute_range_mask,
    concatenate_readings,
    get_current_timestamp,
    to_datetime,
    to_timestamp,
)
from worker.store import Engine, assets, audits, episode_sensors, episodes, models
from worker.store.blocks import StoredReadings
from worker.store.episode_sensors import DriftingSensor
from worker.store.episodes import EpisodeInterval
from worker.store.models import ModelEntry
from worker.store.readings import ALL_TIME, load_readings, sample_readings

MAX_READINGS_PER_LABEL = 5000
MAX_EPISODES_PER_LABEL = 100  # the newest are used
MIN_START_TIME = -(2**55)  # before any reading, but unlike MIN_TIMESTAMP convertible to a datetime
# Sample intervals loaded around a labelled fault, so that a replay can raise its episode.
FAULT_LEADING_INTERVALS = 50
FAULT_TRAILING_INTERVALS = 10


def load_training_data(
    engine: Engine, asset: str, overrides: AssetOverrides, time_range: TimeRange = ALL_TIME
) -> TrainingData:
    """Load a bounded sample of the readings in `time_range`, and any older ones that are labelled normal.

    Readings from before the start of a relearning command in `overrides` are never included. A sensor whose
    drift was accepted is at its accepted level throughout.
    """
    min_time = overrides.get_relearning_start() or MIN_START_TIME
    start_time = max(min_time, time_range.start)
    latest_time = assets.get_latest_timestamps(engine, [asset]).get(asset, start_time)
    labelled_range = TimeRange(min_time, min(time_range.end, latest_time + 1))
    history_range = TimeRange(start_time, labelled_range.end)

    intervals = episodes.list_episode_intervals(engine, asset, start_time)
    drifting_sensors = episode_sensors.list_drifting_sensors(engine, asset, start_time)
    finding_ranges = [
        finding_range
        for finding_range, sensors in audits.list_finding_ranges(engine, asset, start_time)
        if not (sensors and sensors <= _select_accepted_sensors(drifting_sensors, finding_range.start))
    ]
    process_episodes = [episode for episode in intervals if episode.kind != "sensor"]
    sensor_episodes = [episode for episode in intervals if episode.kind == "sensor"]
    fault_ranges = [
        episode.time_range
        for episode in process_episodes
        if episode.label == "fault" and episode.time_range.start >= min_time
    ]
    clock_skew = max(0, latest_time - get_current_timestamp())
    normal_ranges = _find_normal_ranges(process_episodes, labelled_range, clock_skew)
    normal_sensor_ranges = _find_normal_ranges(sensor_episodes, labelled_range, clock_skew)

    latest_readings = load_readings(engine, asset, TimeRange.from_inclusive(latest_time, latest_time)).readings
    max_reading_count = get_max_reading_count(len(latest_readings.sensors))
    history = sample_readings(engine, asset, history_range, max_reading_count)
    normal_samples = [
        sample_readings(engine, asset, normal_range, MAX_READINGS_PER_LABEL) for normal_range in normal_ranges
    ]
    entries = models.list_models(engine, asset)
    training_times = {entry.version: to_timestamp(entry.trained_at) for entry in entries}
    readings = _merge_chunks(
        asset,
        [
            _select_usable_readings(stored, overrides, training_times, normal_sensor_ranges)
            for stored in (history, *normal_samples)
        ],
    )

    abnormal_ranges = [episode.time_range for episode in process_episodes if episode.label != "normal"]
    anomalous_ranges = [
        *find_onset_ranges(abnormal_ranges, history.readings.times),
        *(episode.time_range for episode in process_episodes if not _is_accepted(episode, drifting_sensors)),
        *finding_ranges,
    ]
    times = readings.times
    suspect_mask = compute_range_mask(times, anomalous_ranges) & ~compute_range_mask(times, normal_ranges)
    suspect_mask |= compute_range_mask(times, fault_ranges)
    data = TrainingData(
        readings, find_mask_ranges(readings, suspect_mask), normal_ranges, fault_ranges[:MAX_EPISODES_PER_LABEL]
    )
    if any(sensor.accepted_at for sensor in drifting_sensors) and (model := models.load_model_in_use(engine, asset)):
        entry = next(entry for entry in entries if entry.version == model.version)
        return align_to_accepted_levels(model, data, _list_accepted_drifts(drifting_sensors, entry))
    return data


def iterate_fault_readings(
    engine: Engine, asset: str, fault_ranges: Sequence[TimeRange], sample_interval: int
) -> Iterator[tuple[TimeRange, Readings]]:
    """Yield, for each fault, the range in which a model must alarm and the readings to replay."""
    for fault_range in fault_ranges:
        last_time = min(fault_range.last, fault_range.start + MAX_READINGS_PER_LABEL * sample_interval)
        alarm_range = TimeRange.from_inclusive(
            fault_range.start, last_time + FAULT_TRAILING_INTERVALS * sample_interval
        )
        replay_range = TimeRange(fault_range.start - FAULT_LEADING_INTERVALS * sample_interval, alarm_range.end)
        stored = load_readings(engine, asset, replay_range)
        yield alarm_range, stored.get_valid_readings().select_rows(mark_first_occurrences(stored.readings.times))


def _is_accepted(episode: EpisodeInterval, drifting_sensors: Sequence[DriftingSensor]) -> bool:
    """Return whether `episode` is a drift that has ended, and whose every sensor was accepted."""
    acceptance_times = [sensor.accepted_at for sensor in drifting_sensors if sensor.episode_id == episode.id]
    return bool(acceptance_times) and all(acceptance_times) and episode.time_range.last < MAX_TIMESTAMP


def _select_accepted_sensors(drifting_sensors: Sequence[DriftingSensor], timestamp: int) -> set[str]:
    """Return the sensors that were, at `timestamp`, in a drift that was later accepted."""
    time = to_datetime(timestamp)
    return {
        sensor for _, sensor, started, accepted_at in drifting_sensors if accepted_at and started <= time <= accepted_at
    }


def _list_accepted_drifts(drifting_sensors: Sequence[DriftingSensor], entry_in_use: ModelEntry) -> list[AcceptedDrift]:
    known_until = entry_in_use.latest_reading_at or entry_in_use.ended
    return [
        AcceptedDrift(
            sensor=sensor,
            time_range=TimeRange.from_inclusive(to_timestamp(started), to_timestamp(accepted_at)),
            episode_sensors=tuple(other.sensor for other in drifting_sensors if other.episode_id == episode_id),
            is_learnt=accepted_at < known_until
            or (accepted_at == known_until and sensor in entry_in_use.accepted_offsets),
        )
        for episode_id, sensor, started, accepted_at in drifting_sensors
        if accepted_at
    ]


def _find_normal_ranges(intervals: Sequence[EpisodeInterval], bounds: TimeRange, clock_skew: int) -> list[TimeRange]:
    """Return the ranges labelled normal within `bounds`. `clock_skew` is how far event time leads the wall clock.

    A label covers an episode only up to the time of labelling, because a real fault may have followed.
    """
    time_ranges = [
        episode.time_range.intersect(bounds).intersect(TimeRange(end=episode.labelled_at + clock_skew + 1))
        for episode in intervals
        if episode.label == "normal"
    ]
    return [time_range for time_range in time_ranges if not time_range.is_empty][:MAX_EPISODES_PER_LABEL]


def _select_usable_readings(
    stored: StoredReadings,
    overrides: AssetOverrides,
    training_times: Mapping[int, int],
    normal_sensor_ranges: Sequence[TimeRange],
) -> Readings:
    """Drop out-of-order and out-of-service readings, and the values of faulty sensors. Modifies `stored`."""
    outcomes = stored.results["outcome"]
    model_versions = stored.results["model"]
    stored.excluded_mask[compute_range_mask(stored.readings.times, normal_sensor_ranges)] = False
    # The scorer excludes every value of a sensor that is being relearnt, but the new model must be trained on them.
    for sensor, command in overrides.relearning.items():
        older_versions = [version for version, time in training_times.items() if time < to_timestamp(command.time)]
        row_mask = np.isin(model_versions, older_versions)
        column_mask = [sensor is not None and name.casefold() == sensor.casefold() for name in stored.readings.sensors]
        stored.excluded_mask[np.ix_(row_mask, np.array(column_mask, np.bool_))] = False
    unusable_mask = match_outcomes(outcomes, ("repeated", "ahead of time", "maintenance", "retired"))
    # Before the first model, late readings are backfilled history.
    unusable_mask |= match_outcomes(outcomes, ("late",)) & (model_versions > 0)
    return stored.get_valid_readings().select_rows(~unusable_mask)


def _merge_chunks(asset: str, chunks: Sequence[Readings]) -> Readings:
    """Merge `chunks` under the sensors of the first non-empty one, keeping the first reading of each timestamp."""
    sensors = next((chunk.sensors for chunk in chunks if len(chunk)), ())
    readings = concatenate_readings(
        [Readings(asset, sensors, chunk.times, chunk.select_columns(sensors)) for chunk in chunks]
    )
    return readings.select_rows(np.unique(readings.times, return_index=True)[1])
