"""Replay of `plantwatch retrain` on a schedule, from readings kept in memory, with no operator and no audits."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import pairwise

import msgspec
import numpy as np

from worker.monitoring.auditing.reconciliation import match_outcomes
from worker.monitoring.backtesting.trace import BacktestEpisode, update_episodes
from worker.monitoring.messages import Alert, Scores
from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.training.history import SensorLimits
from worker.monitoring.training.training_data import (
    TrainingData,
    find_mask_ranges,
    find_onset_ranges,
    get_max_reading_count,
)
from worker.readings import Readings, TimeRange, compute_range_mask, concatenate_readings, to_datetime, to_timestamp

# The gates load SciPy, which a backtest without retraining does not need.
lazy from worker.monitoring.training.retraining import (
    NoCandidateError,
    RetrainingOutcome,
    get_declared_limits,
    has_enough_new_readings,
    train_gated_candidate,
)

SAMPLED_SEGMENT_COUNT = 1000  # a long history is cut into this many segments, of which a fraction is kept
INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


class RetrainingSchedule(msgspec.Struct, frozen=True):
    """Durations are in microseconds. `history_duration` and `max_drift` are the `retraining` settings."""

    interval: int
    history_duration: int
    max_drift: float
    limits: SensorLimits


class RetrainingRun(msgspec.Struct, frozen=True):
    """One scheduled run. The field names are keys of summary.json."""

    time: datetime
    result: str  # as in RetrainingOutcome
    version: int | None  # of the candidate
    reason: str
    gates: Sequence[GateResult]


class ScheduledRetraining:
    """Retrains one asset each `schedule.interval` of event time, counted from its first reading.

    Attributes:
        models: The models that have been in use, by version. The first counts as approved by a person.
        runs: The runs so far. Of those that fall in one gap in the readings, only the first is made.
    """

    def __init__(self, model: Model, asset: str, schedule: RetrainingSchedule, budget: float | None = None) -> None:
        self.models = {model.version: model}
        self.runs: list[RetrainingRun] = []
        self._asset = asset
        self._schedule = schedule
        self._budget = budget
        self._model = model
        self._baseline_models = [model]
        self._latest_version = model.version
        self._first_time: int | None = None
        self._completed_period_count = 0
        self._history: deque[Readings] = deque()
        self._episodes: dict[str, BacktestEpisode] = {}
        self._candidate_data_end: int | None = None  # the newest reading that the latest candidate had

    def split_chunks(self, chunks: Iterable[Readings]) -> Iterator[Readings]:
        """Yield the non-empty `chunks`, cut at each scheduled time."""
        for chunk in chunks:
            if self._first_time is None:
                self._first_time = int(chunk.times[0])
            periods = (chunk.times - self._first_time) // self._schedule.interval
            for start_row, end_row in pairwise([0, *np.flatnonzero(np.diff(periods)) + 1, len(chunk)]):
                yield chunk.select_rows(slice(start_row, end_row))

    def retrain_if_due(self, timestamp: int) -> Model:
        """Return the model in use at `timestamp`, after any run that is scheduled at or before it."""
        assert self._first_time is not None
        period_count = (timestamp - self._first_time) // self._schedule.interval
        if period_count > self._completed_period_count:
            run_time = self._first_time + (self._completed_period_count + 1) * self._schedule.interval
            self._completed_period_count = period_count
            outcome = self._retrain()
            self.runs.append(
                RetrainingRun(to_datetime(run_time), outcome.result, outcome.version, outcome.reason, outcome.gates)
            )
        return self._model

    def record_results(self, segment_scores: Iterable[Scores], alerts: Iterable[Alert]) -> None:
        """Keep what the recorder would have stored, without the values that the scorer excluded."""
        update_episodes(self._episodes, alerts)
        for scores in segment_scores:
            readings = scores.readings
            if scores.missing is not None:
                missing = Readings(self._asset, scores.sensors, readings.times, scores.missing.astype(np.float64))
                values = np.where(missing.select_columns(readings.sensors) == 1, np.nan, readings.values)
                readings = msgspec.structs.replace(readings, values=values)
            readings = readings.select_rows(~match_outcomes(scores.outcome, ("late", "repeated", "ahead of time")))
            if len(readings):
                self._history.append(readings)
        while self._history and self._history[0].times[-1] < self._get_history_start():
            self._history.popleft()

    def _get_history_start(self) -> int:
        return int(self._history[-1].times[-1]) - self._schedule.history_duration

    def _retrain(self) -> RetrainingOutcome:
        try:
            return self._train_candidate()
        except NoCandidateError as error:
            return RetrainingOutcome(self._asset, error.result, None, str(error))
        except (ValueError, ArithmeticError) as error:
            return RetrainingOutcome(self._asset, "failed", None, str(error))

    def _train_candidate(self) -> RetrainingOutcome:
        data = self._build_training_data()
        if self._candidate_data_end is not None and not has_enough_new_readings(data, self._candidate_data_end):
            raise NoCandidateError(f"too few new readings since model {self._latest_version}")
        limits = {**get_declared_limits(self._model), **self._schedule.limits}
        candidate, gate_results = train_gated_candidate(
            self._model, self._baseline_models, data, limits, (), self._budget, self._schedule.max_drift
        )
        self._candidate_data_end = int(self._history[-1].times[-1])
        self._latest_version += 1
        outcome = RetrainingOutcome.from_gates(self._asset, self._latest_version, gate_results)
        if outcome.result == "promoted":
            candidate = dataclasses.replace(candidate, version=self._latest_version)
            if candidate.sensors != self._model.sensors:
                self._baseline_models.append(candidate)
            self._model = self.models[candidate.version] = candidate
        return outcome

    def _build_training_data(self) -> TrainingData:
        history_range = TimeRange(start=self._get_history_start())
        readings = _sample_segments(concatenate_readings(self._history).select_range(history_range))
        episode_ranges = [
            TimeRange(to_timestamp(episode.started))
            if episode.ended is None
            else TimeRange.from_inclusive(to_timestamp(episode.started), to_timestamp(episode.ended))
            for episode in self._episodes.values()
            if episode.kind in ("process", "drift")
        ]
        suspect_ranges = [*episode_ranges, *find_onset_ranges(episode_ranges, readings.times)]
        suspect_mask = compute_range_mask(readings.times, suspect_ranges)
        return TrainingData(readings, find_mask_ranges(readings, suspect_mask), [], [])


def _sample_segments(readings: Readings) -> Readings:
    """Return about `get_max_reading_count` rows, as segments of consecutive rows that include the newest."""
    kept_fraction = get_max_reading_count(len(readings.sensors)) / len(readings)
    segment_ages = np.arange(len(readings))[::-1] * SAMPLED_SEGMENT_COUNT // len(readings)
    # A low-discrepancy sequence, because every n-th segment could be the same hour of each day.
    return readings.select_rows(segment_ages * INVERSE_GOLDEN_RATIO % 1 < kept_fraction)
