"""The pure state transition of an asset, which both the worker and the backtest call."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from detectors.arrays import UInt8Array
from worker.formatting import format_duration
from worker.monitoring.config import AlertingConfig
from worker.monitoring.messages import NORMAL, OUTCOMES, Alert, ScoringOverrides
from worker.monitoring.model import Model
from worker.monitoring.score_batches import ScoreBatch
from worker.monitoring.scoring.batch import build_batches
from worker.monitoring.scoring.conversion import CONVERSION_STATE_DTYPE
from worker.monitoring.scoring.detector_state import deserialize_alarm_state, retain_accepted_offsets, retain_open_alarm
from worker.monitoring.scoring.drift_episodes import accept_drift
from worker.monitoring.scoring.episodes import EpisodeTracker
from worker.monitoring.scoring.joint_score import create_window
from worker.monitoring.scoring.off_state import OFF_STATE_DTYPE
from worker.monitoring.scoring.pipeline import score_batch
from worker.monitoring.scoring.recurrence import RECURRENCE_STATE_DTYPE
from worker.monitoring.scoring.sensor_faults import create_sensor_states
from worker.monitoring.scoring.state import STATE_FORMAT, AssetState, StepResult, deserialize_array
from worker.monitoring.scoring.watermark import (
    WATERMARK_STATE_DTYPE,
    classify_timestamps,
    deserialize_watermark_state,
)
from worker.readings import MINUTE, SECOND, Readings

DEFAULT_SAMPLE_INTERVAL = MINUTE  # for an asset without a model
SILENCE_INTERVAL_COUNT = 10
MIN_SILENCE_TIMEOUT = MINUTE


class IdleEvent(NamedTuple):
    """The caller has consumed all of its input, and has seen no newer reading of the asset for `elapsed`."""

    elapsed: int  # microseconds
    is_time_stalled: bool = False  # readings arrive, but none has a later timestamp
    silence_key: str = ""  # distinguishes the ids of silence episodes that follow the same reading


class CloseEvent(NamedTuple):
    """Clear every open episode, with `reason` as the summary."""

    reason: str


class BatchResult(NamedTuple):
    states: list[AssetState]  # one for each request
    scores: list[ScoreBatch]
    alerts: dict[int, list[Alert]]  # by request index, for those that have any


def run_step(
    model: Model | None,
    state: AssetState,
    event: Readings | ScoringOverrides | IdleEvent | CloseEvent,
    alerting: AlertingConfig,
) -> StepResult:
    """Apply `event` to `state`. No argument is mutated, and the output does not depend on how readings are batched."""
    if isinstance(event, Readings):
        [state], [scores], alerts_by_index = run_steps([(model, state, event)], alerting)
        return StepResult(state, scores.rows, alerts_by_index.get(0, []))
    state, migration_alerts = _migrate_state(model, state)
    tracker = EpisodeTracker(state)
    event_time = state.watermark or 0
    if isinstance(event, IdleEvent):
        is_active = state.watermark is not None and not state.is_silent and not state.overrides.suspended
        if model and is_active and event.elapsed > (timeout := get_adaptive_silence_timeout(model, state, alerting)):
            symptom = "readings come, but their time has not moved on" if event.is_time_stalled else "no reading"
            summary = f"{symptom} for {format_duration(timeout)}"
            tracker.raise_episode("silence", event.silence_key, event_time, event_time + timeout, summary)
    elif isinstance(event, CloseEvent):
        tracker.clear_all_episodes(event_time, event.reason)
        state = _reset_state(state)
    elif event.suspended:
        tracker.clear_all_episodes(event_time, f"closed for {event.suspended}")
        state = replace(_reset_state(state), overrides=event)
    else:
        tracker.release_sensors(event.ignored_sensors, event_time, "being relearnt")
        state = _accept_drifts(model, state, event, tracker)
        # The empty name matches no sensor, which resets the state of each ignored sensor.
        retained_sensors = tuple("" if name in event.ignored_sensors else name for name in state.sensors)
        sensor_states = _remap_records(
            create_sensor_states(len(state.sensors)), retained_sensors, state, "sensor_states"
        )
        state = replace(state, overrides=event, sensor_states=sensor_states)
    return StepResult(
        replace(state, open_episodes=tuple(tracker.open_episodes)), None, migration_alerts + tracker.alerts
    )


def run_steps(requests: Sequence[tuple[Model | None, AssetState, Readings]], alerting: AlertingConfig) -> BatchResult:
    """Do what `run_step` does for each of `requests`, with one call of each kernel for assets of the same size."""
    result = BatchResult([], [], {})
    skipped_by_width = defaultdict(list)
    scorable_indices = []
    scorable_requests = []
    for index, (model, state, readings) in enumerate(requests):
        state, alerts = _migrate_state(model, state)
        if model and not state.overrides.suspended:
            scorable_indices.append(index)
            scorable_requests.append((model, state, readings))
        else:
            state, outcomes, skip_alerts = _skip_readings(model, state, readings)
            skipped_by_width[len(readings.sensors)].append((readings, model.version if model else None, outcomes))
            alerts += skip_alerts
        result.states.append(state)
        if alerts:
            result.alerts[index] = alerts
    result.scores.extend(ScoreBatch.create_unscored(*zip(*blocks, strict=True)) for blocks in skipped_by_width.values())
    for batch in build_batches(scorable_requests):
        states, batch_scores, alerts_by_asset = score_batch(batch, alerting.every_reading)
        indices = [scorable_indices[index] for index in batch.request_indices]
        for index, state in zip(indices, states, strict=True):
            result.states[index] = state
        result.scores.append(batch_scores)
        for asset, alerts in alerts_by_asset.items():
            result.alerts.setdefault(indices[asset], []).extend(alerts)
    return result


def get_silence_timeout(model_or_interval: Model | int, alerting: AlertingConfig) -> int:
    """Return the microseconds without a reading that raise `silence`, for a model or its sample interval."""
    if alerting.silence:
        return round(alerting.silence * SECOND)
    interval = model_or_interval.sample_interval if isinstance(model_or_interval, Model) else model_or_interval
    return max(SILENCE_INTERVAL_COUNT * interval, MIN_SILENCE_TIMEOUT)


def get_adaptive_silence_timeout(model: Model, state: AssetState, alerting: AlertingConfig) -> int:
    """Return the silence timeout, extended if the sample rate has fallen: that raises a rate episode instead.

    `state` must have processed a reading.
    """
    watermark_state = deserialize_watermark_state(state.watermark_state)[0]
    timeout = get_silence_timeout(model, alerting)
    if watermark_state["has_rate_mismatch"] or watermark_state["rate_change_count"] >= 2:
        return max(timeout, 3 * int(watermark_state["last_interval"]))
    return timeout


def mark_time_stalled(state: AssetState) -> AssetState:
    """Record that no reading has been accepted for a long time. Readings that fall into a gap are then not late."""
    watermark_state = deserialize_watermark_state(state.watermark_state)
    watermark_state["is_stalled"] = True
    return replace(state, watermark_state=watermark_state.tobytes())


def _migrate_state(model: Model | None, state: AssetState) -> tuple[AssetState, list[Alert]]:
    """Return `state` in the current format and for `model`, and the alerts of the episodes that this clears."""
    if state.format < STATE_FORMAT:
        state = _upgrade_format_1(model, state)
    if model and (model.version != state.model_version or model.sensors != state.sensors):
        return _switch_model(model, state)
    return state, []


def _upgrade_format_1(model: Model | None, state: AssetState) -> AssetState:
    """Format 1 has shorter watermark and alarm records, and keeps the off state in the watermark's."""
    watermark_state = deserialize_watermark_state(state.watermark_state)
    off_state = np.zeros(1, OFF_STATE_DTYPE)
    if model and model.off_sensor:
        off_state["is_off"] = watermark_state["is_off"]
        off_state["startup_end"] = watermark_state["grace_end"]
        off_state["start_time"] = watermark_state["grace_end"] - model.off_parameters.grace_period
    return replace(
        state,
        format=STATE_FORMAT,
        watermark_state=watermark_state.tobytes(),
        off_state=off_state.tobytes(),
        alarm_state=deserialize_alarm_state(state.alarm_state).tobytes(),
    )


def _reset_state(state: AssetState) -> AssetState:
    """Reset the kernel state that episodes depend on. The watermark is kept."""
    watermark_state = deserialize_array(state.watermark_state, WATERMARK_STATE_DTYPE)
    watermark_state["has_rate_mismatch"] = False
    return replace(
        state,
        watermark_state=watermark_state.tobytes(),
        sensor_states=b"",
        window_state=b"",
        alarm_state=b"",
        test_states=retain_accepted_offsets(state.test_states),
    )


def _accept_drifts(
    model: Model | None, state: AssetState, overrides: ScoringOverrides, tracker: EpisodeTracker
) -> AssetState:
    """End the drift of each sensor that `overrides` newly accepts, or that is being relearnt."""
    accepted_sensors = {sensor for _, sensor in set(overrides.accepted_drifts) - set(state.overrides.accepted_drifts)}
    if model and accepted_sensors:
        names = [name for name in model.sensors if {None, name} & accepted_sensors]
        state = accept_drift(tracker, model, state, names, "accepted as normal")
    if model and overrides.ignored_sensors:
        state = accept_drift(tracker, model, state, overrides.ignored_sensors, "being relearnt")
    return state


def _remap_records(initial_records: NDArray[np.void], sensors: tuple[str, ...], state: AssetState, field: str) -> bytes:
    """Return the records of `sensors` from the `field` of `state`, with the initial one for a name that it lacks."""
    records = deserialize_array(getattr(state, field), initial_records.dtype)
    records_by_name = dict(zip(state.sensors, records, strict=False))
    for column, name in enumerate(sensors):
        initial_records[column] = records_by_name.get(name, initial_records[column])
    return initial_records.tobytes()


def _switch_model(model: Model, state: AssetState) -> tuple[AssetState, list[Alert]]:
    """Migrate `state` to `model`. Open episodes are kept, and so are the filters if the sensors are unchanged."""
    if state.model_version is None:
        # The first model resets the watermark, so that readings which arrived before it can be sent again.
        state = AssetState(state.asset, model_version=model.version, sensors=model.sensors, overrides=state.overrides)
        return state, []
    tracker = EpisodeTracker(replace(state, model_version=model.version))
    tracker.release_sensors(set(state.sensors) - set(model.sensors), state.watermark or 0, "not in the model")
    window_size = create_window(model.monitored_count).nbytes
    is_window_compatible = model.sensors == state.sensors and len(state.window_state) in (0, window_size)
    alarm_state = state.alarm_state
    test_states = state.test_states
    if not (is_window_compatible and len(model.sensor_thresholds.peaks)):
        tracker.clear_episodes(
            lambda episode: episode.alert.kind == "drift", state.watermark or 0, "the model has changed"
        )
        alarm_state = retain_open_alarm(alarm_state)
        test_states = b""
    sensor_count = len(model.sensors)

    def remap_records(initial_records: NDArray[np.void], field: str) -> bytes:
        return _remap_records(initial_records, model.sensors, state, field)

    migrated_state = replace(
        state,
        model_version=model.version,
        sensors=model.sensors,
        open_episodes=tuple(tracker.open_episodes),
        unknown_sensors=tuple(name for name in state.unknown_sensors if name.casefold() not in model.known_names),
        conversion_states=remap_records(np.zeros(sensor_count, CONVERSION_STATE_DTYPE), "conversion_states"),
        recurrence_states=remap_records(np.zeros(sensor_count, RECURRENCE_STATE_DTYPE), "recurrence_states"),
        sensor_states=remap_records(create_sensor_states(sensor_count), "sensor_states"),
        window_state=state.window_state if is_window_compatible else b"",
        alarm_state=alarm_state,
        test_states=test_states,
        pattern_sums=state.pattern_sums if model.sensors == state.sensors else b"",
    )
    return migrated_state, tracker.alerts


def _skip_readings(
    model: Model | None, state: AssetState, readings: Readings
) -> tuple[AssetState, UInt8Array, list[Alert]]:
    """Advance the watermark of an asset that is suspended or has no model. Returns the readings' outcomes too."""
    watermark_state = deserialize_watermark_state(state.watermark_state)
    sample_interval = model.sample_interval if model else DEFAULT_SAMPLE_INTERVAL
    outcomes, _, _, _ = classify_timestamps(watermark_state, sample_interval, readings.times.copy())
    accepted_mask = outcomes == NORMAL
    tracker = EpisodeTracker(state)
    state = replace(state, watermark_state=watermark_state.tobytes())
    if accepted_mask.any():
        tracker.clear_all_episodes(readings.times[accepted_mask.argmax()], "there is no model")
        state = _reset_state(replace(state, watermark=int(watermark_state["watermark"][0]), open_episodes=()))
    outcomes[accepted_mask] = OUTCOMES.index(state.overrides.suspended or "no model")
    return state, outcomes, tracker.alerts
