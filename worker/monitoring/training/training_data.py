"""The recent readings that retraining uses, and the time ranges that determine which of them are healthy."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np

from worker.readings import BoolArray, Readings, TimeRange, TimestampArray, compute_range_mask

MAX_READING_COUNT = 200_000
MAX_VALUE_COUNT = 4_000_000
MAX_ONSET_FRACTION = 0.05  # of the history's duration


class AcceptedDrift(msgspec.Struct, frozen=True):
    """One sensor's drift, which a person has accepted."""

    sensor: str
    time_range: TimeRange  # from the start of its episode to the acceptance, in event time
    episode_sensors: tuple[str, ...]  # all that drifted in that episode
    is_learnt: bool  # by the model in use


class TrainingData(msgspec.Struct, frozen=True, eq=False):
    """An asset's readings, and the time ranges that determine which of them are healthy."""

    readings: Readings  # sorted by time; includes older readings that are labelled normal
    suspect_ranges: list[TimeRange]  # episodes, their onsets and findings, unless labelled normal
    normal_ranges: list[TimeRange]  # labelled normal
    fault_ranges: list[TimeRange]  # labelled fault
    # The accepted offsets that the model in use has not learnt, by sensor and in its units.
    accepted_offsets: Mapping[str, float] = frozendict()

    def compute_mask(self, time_ranges: Sequence[TimeRange]) -> BoolArray:
        """Return whether each reading is in any of `time_ranges`."""
        return compute_range_mask(self.readings.times, time_ranges)

    def select_readings(self, time_ranges: Sequence[TimeRange]) -> Readings:
        """Return the readings that are in any of `time_ranges`."""
        return self.readings.select_rows(self.compute_mask(time_ranges))


def get_max_reading_count(sensor_count: int) -> int:
    """Return the number of readings above which a history is sampled."""
    return min(MAX_READING_COUNT, MAX_VALUE_COUNT // max(sensor_count, 1))


def find_mask_ranges(readings: Readings, mask: BoolArray) -> list[TimeRange]:
    """Return the time range of each run of consecutive rows where `mask` is True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    first_times = readings.times[edges[::2]]
    last_times = readings.times[edges[1::2] - 1]
    return [TimeRange.from_inclusive(first, last) for first, last in zip(first_times, last_times, strict=True)]


def find_onset_ranges(episode_ranges: Iterable[TimeRange], history_times: TimestampArray) -> list[TimeRange]:
    """Return the range before each of `episode_ranges`, since a fault often begins before it alarms.

    An onset is as long as its episode up to the last of `history_times`, and at most MAX_ONSET_FRACTION of their range.
    """
    if not len(history_times):
        return []
    last_time = int(history_times.max())
    max_duration = int(MAX_ONSET_FRACTION * np.ptp(history_times))
    onset_ranges = []
    for episode_range in episode_ranges:
        duration = min(min(episode_range.last, last_time) - episode_range.start, max_duration)
        onset_ranges.append(TimeRange.from_inclusive(episode_range.start - duration, episode_range.start))
    return onset_ranges
