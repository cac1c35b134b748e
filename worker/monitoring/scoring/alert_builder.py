"""Turns the transitions that the kernels found in one asset's rows into alerts."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from worker.monitoring.messages import ANOMALOUS, Alert
from worker.monitoring.model import Model
from worker.monitoring.scoring.alarm import CLEARED, DRIFT_REVIEW, EXPLAINED_TRANSITIONS, RAISED
from worker.monitoring.scoring.columns import MAX_UNKNOWN_SENSORS, find_first_values
from worker.monitoring.scoring.detector_arrays import Detections
from worker.monitoring.scoring.deviation_pattern import PatternAccumulator
from worker.monitoring.scoring.drift_episodes import review_drift
from worker.monitoring.scoring.episodes import EpisodeTracker
from worker.monitoring.scoring.explanation import Explanation, explain_anomalies
from worker.monitoring.scoring.preparation import PreparedReadings
from worker.monitoring.scoring.process_episodes import AnomalyEvent, clear_process_episode, record_anomaly
from worker.monitoring.scoring.search import SearchResult
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.watermark import AHEAD_OF_TIME, LATE, REPEATED
from worker.readings import Readings


class ScoredRows(NamedTuple):
    """The results of each stage."""

    prepared: PreparedReadings
    search: SearchResult
    detections: Detections

    def select_rows(self, rows: slice) -> ScoredRows:
        return ScoredRows(
            PreparedReadings._make([array[rows] for array in self.prepared]),
            self.search.select_rows(rows),
            Detections._make([array[rows] for array in self.detections]),
        )


def build_alerts(
    model: Model,
    state: AssetState,
    readings: Readings,
    unknown_columns: tuple[int, ...],
    scored: ScoredRows,
    every_reading: bool,
) -> tuple[AssetState, list[Alert]]:
    """Return `state` with its episodes updated, and the alerts. Both follow row order, so batching does not matter."""
    prepared, search, detections = scored
    outcomes = prepared.outcomes
    patterns = None
    if state.pattern_sums or detections.alarm_mask.any():
        pattern_mask = detections.alarm_mask & (outcomes <= ANOMALOUS)
        patterns = PatternAccumulator(model, state.pattern_sums, search.points, pattern_mask)
    accepted_mask = (outcomes != LATE) & (outcomes != REPEATED) & (outcomes != AHEAD_OF_TIME)
    resumption_rows = np.flatnonzero(accepted_mask)[:1].tolist() if state.is_silent else []
    unknown_sensors = state.unknown_sensors
    unknown_values = find_first_values(
        readings, unknown_columns, accepted_mask, MAX_UNKNOWN_SENSORS - len(unknown_sensors)
    )
    explanations = _explain_rows(model, scored, every_reading)
    transition_rows = np.flatnonzero(prepared.event_mask | (detections.transitions > 0)).tolist()

    tracker = EpisodeTracker(state)
    for row in sorted({*transition_rows, *explanations, *unknown_values, *resumption_rows}):
        time = int(readings.times[row])
        if row in resumption_rows:
            tracker.clear_episodes(lambda episode: episode.alert.kind == "silence", time, "readings have resumed")
        if row in unknown_values:
            tracker.record_unknown_sensors(unknown_values[row], time)
            unknown_sensors += tuple(unknown_values[row])
        if prepared.event_mask[row]:
            _record_input_events(tracker, model, prepared, row, time)
        _record_detection(tracker, model, scored, row, time, explanations.get(row), patterns, every_reading)

    has_process_episode = any(episode.alert.kind == "process" for episode in tracker.open_episodes)
    next_state = replace(
        state,
        open_episodes=tuple(tracker.open_episodes),
        unknown_sensors=unknown_sensors,
        pattern_sums=patterns.serialize_sums() if patterns and has_process_episode else b"",
    )
    return next_state, tracker.alerts


def _explain_rows(model: Model, scored: ScoredRows, every_reading: bool) -> dict[int, Explanation]:
    """Return the explanation of each row that may have a process alert."""
    prepared, search, detections = scored
    is_reported = (detections.transitions & EXPLAINED_TRANSITIONS > 0) | (every_reading & ~prepared.inhibited_mask)
    if not len(rows := np.flatnonzero((prepared.outcomes == ANOMALOUS) & is_reported)):
        return {}
    return dict(zip(rows.tolist(), explain_anomalies(model, prepared.values, search, detections, rows), strict=True))


def _record_input_events(
    tracker: EpisodeTracker, model: Model, prepared: PreparedReadings, row: int, time: int
) -> None:
    interval = int(prepared.rate_changes[row])
    if interval < 0:
        tracker.record_clock_return(model.sample_interval - interval, time)
    elif interval:
        tracker.record_rate_change(model, interval, time)
    if prepared.sensor_transitions[row].any():
        tracker.record_sensor_transitions(model, prepared.sensor_transitions[row].tolist(), prepared.values[row], time)


def _record_detection(
    tracker: EpisodeTracker,
    model: Model,
    scored: ScoredRows,
    row: int,
    time: int,
    explanation: Explanation | None,
    patterns: PatternAccumulator | None,
    every_reading: bool,
) -> None:
    prepared, search, detections = scored
    transition = int(detections.transitions[row])
    score = float(detections.scores[row])
    if explanation:
        pattern = None
        if patterns and transition & EXPLAINED_TRANSITIONS:
            pattern = patterns.compute_pattern(row, starts_episode=bool(transition & RAISED))
        anomaly = AnomalyEvent(
            time=time,
            start_time=int(detections.start_times[row]),
            transition=transition,
            score=score,
            incdgof=float(search.incdgof[row]),
            explanation=explanation,
            pattern=pattern,
        )
        record_anomaly(tracker, model, anomaly, every_reading)
    if transition & DRIFT_REVIEW:
        review_drift(tracker, model, time, prepared.values[row], detections.drift_summaries[row])
    if transition & CLEARED:
        pattern = patterns.compute_pattern(row, starts_episode=False) if patterns else None
        clear_process_episode(tracker, time, score, transition, pattern)
