"""The alerts of a drift episode, with each sensor's offset, rate and time to its process limit, and its acceptance."""

import math
from collections.abc import Container

import numpy as np
from msgspec.structs import replace

from worker.formatting import format_duration, format_list, format_number
from worker.monitoring.messages import TIERS, EpisodeSnapshot, Estimate, SensorContribution
from worker.monitoring.model import Model
from worker.monitoring.scoring.alarm import get_tier_index
from worker.monitoring.scoring.detector_state import deserialize_alarm_state, deserialize_test_states
from worker.monitoring.scoring.deviation_pattern import compute_offset_pattern
from worker.monitoring.scoring.drift import CLEARING_FRACTION, DRIFT_OFFSET, DRIFT_SCORE, DRIFT_TREND
from worker.monitoring.scoring.episode_history import extend_history
from worker.monitoring.scoring.episodes import MAX_SENSORS_PER_SUMMARY, EpisodeTracker
from worker.monitoring.scoring.explanation import Explanation, round_to_scale, wrap_angle
from worker.monitoring.scoring.process_episodes import UPDATE_SCORE_RATIO
from worker.monitoring.scoring.state import AssetState, OpenEpisode
from worker.readings import DAY, Float64Array, to_timestamp

RELATIVE_RATE_ERROR = 0.25  # the trend lags a rate that has changed, so the interval is wider than the noise alone


def review_drift(tracker: EpisodeTracker, model: Model, time: int, values: Float64Array, summary: Float64Array) -> None:
    """Raise, escalate, update or clear the drift episode, given a reading's `values` and the `summary` of drift.py."""
    scores = summary[DRIFT_SCORE]
    sensors = sorted(np.flatnonzero(scores).tolist(), key=lambda sensor: -scores[sensor])
    if not sensors:
        tracker.clear_episodes(lambda episode: episode.alert.kind == "drift", time, "the offset has gone")
        return
    contributions = tuple(_build_contribution(model, sensor, values[sensor], summary) for sensor in sensors)
    clauses = tuple(
        _describe_drift(contribution, model.sensor_thresholds.drift_limits[sensor])
        for sensor, contribution in zip(sensors, contributions, strict=True)
    )
    explanation = Explanation(contributions, clauses)
    episode = tracker.get_episode("drift")
    present_sensors = {sensor.name for sensor in episode.history.present.sensors} if episode and episode.history else ()
    new_sensors = [contribution.name for contribution in contributions if contribution.name not in present_sensors]
    reordered = explanation.move_first(new_sensors[0]) if new_sensors else explanation
    score = float(scores.max())
    start_time = to_timestamp(episode.alert.started) if episode else time
    alert = tracker.build_alert("drift", "", start_time, time, reordered.summary, reordered.contributions)
    alert = replace(alert, score=score, tier=TIERS[get_tier_index(score)])
    snapshot = EpisodeSnapshot(alert.time, score, explanation.summary, contributions)
    # A deviation that has just settled keeps the pattern that it had as a process episode.
    process = tracker.get_episode("process")
    pattern = process.history.pattern if process and process.history else None
    if not pattern and episode and episode.history and not new_sensors:
        pattern = episode.history.pattern
    pattern = pattern or compute_offset_pattern(model, {sensor.name: sensor.offset or 0.0 for sensor in contributions})
    history = replace(extend_history(episode.history if episode else None, snapshot), pattern=pattern)
    if not episode:
        tracker.send_alert(OpenEpisode(alert, history=history), alert)
        return
    previous_peak_score = episode.history.peak.score if episode.history else score
    episode = replace(episode, history=history)
    if get_tier_index(score) > get_tier_index(previous_peak_score):
        tracker.send_alert(episode, replace(alert, event="escalated"))
    elif set(new_sensors) - set(episode.reported_sensors) or score >= UPDATE_SCORE_RATIO * (episode.alert.score or 1):
        tracker.send_alert(episode, replace(alert, event="updated"))
    else:
        tracker.store_episode(episode)


def accept_drift(
    tracker: EpisodeTracker, model: Model, state: AssetState, names: Container[str], reason: str
) -> AssetState:
    """Measure the drift of the sensors in `names` from their present offsets. Clears the episode if none is left."""
    episode = tracker.get_episode("drift")
    if not (episode and episode.history):
        return state
    present = episode.history.present
    accepted = [sensor for sensor in present.sensors if sensor.name in names]
    remaining = tuple(sensor for sensor in present.sensors if sensor.name not in names)
    test_states = deserialize_test_states(state.test_states, model.monitored_count)
    for sensor in accepted:
        test_state = test_states[model.sensors.index(sensor.name)]
        test_state["accepted_offset"] += sensor.offset or 0.0
        test_state["drift_limit"] = test_state["unstable_duration"] = 0.0
    alarm_state = deserialize_alarm_state(state.alarm_state)
    if remaining:
        history = replace(episode.history, present=replace(present, sensors=remaining))
        reported_sensors = tuple(name for name in episode.reported_sensors if name not in names)
        tracker.store_episode(replace(episode, history=history, reported_sensors=reported_sensors))
    else:
        alarm_state["drift_score"] = alarm_state["growth_score"] = 0.0
        summary = f"{format_list([sensor.name for sensor in accepted], MAX_SENSORS_PER_SUMMARY)}: {reason}"
        tracker.clear_episodes(episode.__eq__, state.watermark or 0, summary)
    return replace(state, alarm_state=alarm_state.tobytes(), test_states=test_states.tobytes())


def _build_contribution(model: Model, sensor: int, value: float, summary: Float64Array) -> SensorContribution:
    scale = model.projection.scale[sensor]
    offset = summary[DRIFT_OFFSET, sensor]
    factor = float(summary[DRIFT_SCORE, sensor])
    # A moving average lags a steady ramp by its time constant.
    lag_days = model.time_scales.trend * model.sample_interval / DAY
    rate = float(summary[DRIFT_TREND, sensor]) / lag_days
    rate_error = float(model.sensor_thresholds.trend_noise[sensor]) / lag_days + RELATIVE_RATE_ERROR * abs(rate)
    profile = model.profile.sensors[sensor]
    limit = profile.process_high if rate > 0 else profile.process_low
    days_to_limit = None
    if limit is not None and rate and math.isfinite(value):
        distance = max(math.copysign(1, rate) * (limit - float(value)), 0.0)
        min_speed = abs(rate) - rate_error
        days_to_limit = Estimate(
            value=distance / abs(rate),
            low=distance / (abs(rate) + rate_error),
            high=distance / min_speed if min_speed > 0 else None,
        )
    return SensorContribution(
        name=model.sensors[sensor],
        value=wrap_angle(model, sensor, value) if math.isfinite(value) else None,
        expected=round_to_scale(wrap_angle(model, sensor, value - offset), scale) if math.isfinite(value) else None,
        share=round(factor**2 / float(np.square(summary[DRIFT_SCORE]).sum()), 4),
        factor=factor,
        tier=TIERS[get_tier_index(factor)],
        offset=round_to_scale(offset, scale),
        rate=Estimate(value=rate, low=rate - rate_error, high=rate + rate_error),
        limit=limit if days_to_limit else None,
        days_to_limit=days_to_limit,
    )


def _describe_drift(contribution: SensorContribution, drift_limit: float) -> str:
    offset = contribution.offset or 0.0
    if contribution.factor < 1.001 and abs(offset) < CLEARING_FRACTION * drift_limit:
        return f"{contribution.name} keeps leaving the limits that it was trained with"
    clause = f"{contribution.name} runs {format_number(abs(offset))} {'above' if offset > 0 else 'below'} expected"
    rate = contribution.rate
    if rate and (rate.low or 0) * (rate.high or 0) > 0:
        clause += f", {'rising' if rate.value > 0 else 'falling'} {format_number(abs(rate.value), 2)} a day"
        if (days := contribution.days_to_limit) and days.high:
            interval = f"{format_duration((days.low or 0) * DAY)} to {format_duration(days.high * DAY)}"
            clause += f", and reaches {format_number(contribution.limit)} in {interval}"
    return clause
