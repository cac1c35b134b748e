"""The alerts of a process episode: when it is raised, escalated, updated and cleared."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from worker.formatting import format_list
from worker.monitoring.messages import TIERS, DeviationPattern, EpisodeHistory, EpisodeSnapshot, SensorContribution
from worker.monitoring.model import Model
from worker.monitoring.scoring.alarm import (
    ESCALATED,
    EXPLAINED_TRANSITIONS,
    IMMEDIATE_SCORE,
    RAISED,
    SETTLED,
    get_tier_index,
)
from worker.monitoring.scoring.episode_history import extend_history, get_blamed_sensors
from worker.monitoring.scoring.episodes import MAX_SENSORS_PER_SUMMARY, EpisodeTracker
from worker.monitoring.scoring.explanation import Explanation
from worker.monitoring.scoring.state import OpenEpisode
from worker.readings import to_datetime, to_timestamp

# An upset spreads through many sensors in a few readings, so updates are spaced, further apart each time. A change
# that comes too early is not lost: the next review sends it. Durations are in sample intervals.
MIN_UPDATE_SPACING = 8
UPDATE_SPACING_GROWTH = 4
MAX_NEW_SENSOR_DELAY = 32
MAX_UPDATE_SPACING = 512
UPDATE_SCORE_RATIO = 2.0


class AnomalyEvent(NamedTuple):
    """An anomalous reading and its explanation."""

    time: int
    start_time: int  # of its episode or run of anomalous readings
    transition: int  # the flags of alarm.py
    score: float
    incdgof: float
    explanation: Explanation
    pattern: DeviationPattern | None = None  # of its episode so far


def record_anomaly(tracker: EpisodeTracker, model: Model, anomaly: AnomalyEvent, every_reading: bool) -> None:
    """Apply `anomaly` to the process episode, and add a `reading` alert if `every_reading`."""
    explanation = anomaly.explanation
    alert = replace(
        tracker.build_alert(
            "process", "", anomaly.start_time, anomaly.time, explanation.summary, explanation.contributions
        ),
        score=anomaly.score,
        incdgof=anomaly.incdgof,
        tier=TIERS[get_tier_index(anomaly.score)],
    )
    if anomaly.transition & EXPLAINED_TRANSITIONS:
        episode = tracker.get_episode("process")
        if episode and not episode.history:  # format 1 stored only the latest alert
            names = tuple(sensor.name for sensor in episode.alert.sensors)
            onset = EpisodeSnapshot(
                episode.alert.time, episode.alert.score or 1.0, episode.alert.summary, episode.alert.sensors
            )
            episode = replace(
                episode, history=extend_history(None, onset), reported_sensors=names, leading_sensors=names
            )
        episode = episode or OpenEpisode(alert)
        previous_sensors = get_blamed_sensors(episode.history.present.sensors) if episode.history else []
        history = extend_history(
            episode.history, EpisodeSnapshot(alert.time, anomaly.score, alert.summary, alert.sensors)
        )
        episode = replace(episode, history=replace(history, pattern=anomaly.pattern))
        if anomaly.transition & (RAISED | ESCALATED):
            tracker.send_alert(episode, replace(alert, event="raised" if anomaly.transition & RAISED else "escalated"))
        elif cause := _find_update_cause(episode, history, previous_sensors, model.sample_interval):
            reordered = explanation.move_first(cause)
            update = replace(alert, event="updated", summary=reordered.summary, sensors=reordered.contributions)
            tracker.send_alert(replace(episode, update_count=episode.update_count + 1), update)
        else:
            tracker.store_episode(episode)
    if every_reading:
        tracker.alerts.append(replace(alert, event="reading"))


def clear_process_episode(
    tracker: EpisodeTracker, time: int, score: float, transition: int, pattern: DeviationPattern | None
) -> None:
    """Clear the process episode at a reading whose `score` is NaN if the asset is off."""
    if not (episode := tracker.get_episode("process")):
        return
    drift = tracker.get_episode("drift")
    drifting_sensors = [sensor.name for sensor in drift.history.present.sensors] if drift and drift.history else []
    continued_by = None
    if drift and transition & SETTLED:
        summary = f"has settled, and continues as drift in {format_list(drifting_sensors, MAX_SENSORS_PER_SUMMARY)}"
        continued_by = drift.alert.id
    elif transition & SETTLED:
        summary = "has settled at a new level, within the slow variation of the history"
    elif math.isnan(score):
        summary = "the asset is off"
    else:
        summary = "back to the level of the open drift" if drift else "back to normal"
    if episode.history and not math.isnan(score):
        present = EpisodeSnapshot(to_datetime(time), score, summary, ())
        history = replace(episode.history, present=present, pattern=pattern or episode.history.pattern)
        tracker.store_episode(replace(episode, history=history))
    tracker.clear_episodes(lambda episode: episode.alert.kind == "process", time, summary, continued_by)


def _find_update_cause(
    episode: OpenEpisode, history: EpisodeHistory, previous_sensors: list[SensorContribution], sample_interval: int
) -> str | None:
    """Return the sensor that warrants an `updated` alert at the latest review, or None."""
    present = history.present
    time = to_timestamp(present.time)
    elapsed = (time - to_timestamp(episode.alert.time)) / sample_interval
    spacing = MIN_UPDATE_SPACING * UPDATE_SPACING_GROWTH ** min(episode.update_count, 3)
    previous_names = {sensor.name for sensor in previous_sensors}
    # Like an episode, a sensor counts once it is gross or has lasted: here, since the previous review.
    confirmed_sensors = [
        sensor.name
        for sensor in get_blamed_sensors(present.sensors)
        if sensor.factor >= IMMEDIATE_SCORE or sensor.name in previous_names
    ]
    if elapsed >= min(spacing, MAX_NEW_SENSOR_DELAY):
        for name in confirmed_sensors:
            if name not in episode.reported_sensors:
                return name
    if elapsed < min(spacing, MAX_UPDATE_SPACING):
        return None
    leader = present.sensors[0].name
    has_previous_leader_recovered = all(sensor.name != episode.alert.sensors[0].name for sensor in present.sensors)
    is_new_leader = leader in confirmed_sensors and (
        leader not in episode.leading_sensors or has_previous_leader_recovered
    )
    return leader if is_new_leader or present.score >= UPDATE_SCORE_RATIO * (episode.alert.score or 1) else None
