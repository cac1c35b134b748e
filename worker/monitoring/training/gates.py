"""The gates that a retrained model must pass to be promoted without a person's approval."""

from collections.abc import Iterable, Sequence

from worker.formatting import format_time_range
from worker.monitoring.config import AlertingConfig
from worker.monitoring.messages import Alert, Scores, ScoringOverrides
from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training.drift import measure_model_drift
from worker.readings import Readings, TimeRange, compute_range_mask, to_timestamp

ALARM_TIME_TOLERANCE = 0.01  # the additional fraction of held-out readings for which a candidate may be in alarm


def check_false_alarms(
    current: Model,
    candidate: Model,
    held_out: Readings,
    suspect_ranges: Sequence[TimeRange],
    budget: float | None,
    current_held_out: Readings,
) -> GateResult:
    """Pass if `candidate` raises no more episodes on `held_out` than `current`, and is not in alarm for longer.

    Each of `suspect_ranges` may be a real fault, so all episodes inside it count as one. `current_held_out` is
    `held_out` without the accepted offsets, which would keep `current` in alarm.
    """
    if not len(held_out):
        return GateResult("false alarms", False, "there are no readings to hold out but those labelled normal")
    candidate_count, candidate_fraction = _measure_alarms(candidate, held_out, suspect_ranges, budget)
    current_count, current_fraction = _measure_alarms(current, current_held_out, suspect_ranges, budget)
    is_in_alarm_longer = candidate_fraction > current_fraction + ALARM_TIME_TOLERANCE
    detail = (
        f"{candidate_count} against model {current.version}'s {current_count}, on {len(held_out):,} held-out readings"
    )
    if is_in_alarm_longer:
        detail += f", and in alarm for {candidate_fraction:.0%} of them against {current_fraction:.0%}"
    return GateResult("false alarms", candidate_count <= current_count and not is_in_alarm_longer, detail)


def check_labelled_faults(
    previous_models: Sequence[Model],
    candidate: Model,
    faults: Iterable[tuple[TimeRange, Readings]],
    budget: float | None,
) -> GateResult:
    """Pass if `candidate` detects each fault, given with its stored readings, that any of `previous_models` detects."""
    detected_count = 0
    untested_count = 0
    missed_faults = []
    for time_range, readings in faults:
        if _detects_fault(candidate, readings, time_range, budget):
            detected_count += 1
        elif any(_detects_fault(model, readings, time_range, budget) for model in previous_models):
            missed_faults.append(format_time_range(time_range))
        else:
            untested_count += 1
    tested_count = detected_count + len(missed_faults)
    detail = f"catches {detected_count} of {tested_count}" if tested_count else "none to test"
    if missed_faults:
        detail += f", and misses {', '.join(missed_faults)}"
    if untested_count:
        detail += f" ({untested_count} more have no stored readings, or were not caught before either)"
    return GateResult("labelled faults", not missed_faults, detail)


def check_sensors(current: Model, candidate: Model) -> GateResult:
    """Pass if `candidate` has every sensor of `current`."""
    changes = []
    if removed_sensors := get_missing_sensors(current, candidate):
        changes.append(f"loses {', '.join(removed_sensors)}")
    if added_sensors := get_missing_sensors(candidate, current):
        changes.append(f"gains {', '.join(added_sensors)}")
    return GateResult("sensors", not removed_sensors, " and ".join(changes) or "the same")


def check_drift(lineage: Sequence[Model], candidate: Model, normal_readings: Readings, max_drift: float) -> GateResult:
    """Pass if no sensor has drifted by over `max_drift` standard deviations since the first model that has it.

    `lineage` is the last model that a person approved, then each later model that added a sensor.
    """
    drift_and_version_by_sensor: dict[str, tuple[float, int]] = {}
    for model in reversed(lineage):
        for name, drift in measure_model_drift(model, candidate, normal_readings).items():
            drift_and_version_by_sensor[name] = (drift, model.version)
    name, (drift, version) = max(drift_and_version_by_sensor.items(), key=lambda item: item[1])
    detail = f"{name} has moved {drift:.2f} standard deviations since model {version}, and the bound is {max_drift:g}"
    return GateResult("drift", drift <= max_drift, detail)


def get_missing_sensors(model: Model, other_model: Model) -> list[str]:
    """Return the sensors of `model` that `other_model` lacks, compared case-insensitively."""
    other_names = {name.casefold() for name in other_model.sensors}
    return [name for name in model.sensors if name.casefold() not in other_names]


def _measure_alarms(
    model: Model, readings: Readings, suspect_ranges: Sequence[TimeRange], budget: float | None
) -> tuple[int, float]:
    """Return the episode count, with at most one per suspect range, and the alarm fraction outside those ranges."""
    scores, alerts = _score_from_initial_state(model, readings, budget)
    raise_times = [
        to_timestamp(alert.time)
        for alert in alerts
        if alert.event == "raised" and alert.kind in ("process", "drift", "sensor")
    ]
    distinct_episodes = {
        next((time_range for time_range in suspect_ranges if time in time_range), time) for time in raise_times
    }
    return len(distinct_episodes), float(scores.alarm[~compute_range_mask(readings.times, suspect_ranges)].mean())


def _detects_fault(model: Model, readings: Readings, fault_range: TimeRange, budget: float | None) -> bool:
    fault_mask = fault_range.compute_mask(readings.times)
    if not fault_mask.any():
        return False
    scores, alerts = _score_from_initial_state(model, readings, budget)
    has_drift_alert = any(alert.kind == "drift" and to_timestamp(alert.time) in fault_range for alert in alerts)
    return has_drift_alert or bool(scores.alarm[fault_mask].any())


def _score_from_initial_state(model: Model, readings: Readings, budget: float | None) -> tuple[Scores, list[Alert]]:
    state = AssetState(readings.asset, overrides=ScoringOverrides(budget))
    _, scores, alerts = run_step(model, state, readings, AlertingConfig())
    assert scores is not None
    return scores, alerts
