"""Construction of the training report."""

from collections.abc import Sequence

import numpy as np

from worker.formatting import format_duration, format_time_range, pluralize
from worker.monitoring.model.profile import AssetProfile
from worker.monitoring.model.report import TrainingReport
from worker.monitoring.training.calibration import MONTH
from worker.monitoring.training.history import TrainingHistory
from worker.monitoring.training.profile_reporting import describe_profile
from worker.monitoring.training.scaled_history import ScaledHistory
from worker.readings import TimeRange

MAX_LISTED_SEGMENTS = 10


def build_training_report(
    history: TrainingHistory,
    scaled_history: ScaledHistory,
    profile: AssetProfile,
    reference_row_count: int,
    faults: Sequence[TimeRange],
    rare_modes: Sequence[TimeRange],
) -> TrainingReport:
    """Describe a training run. `faults` and `rare_modes` must be in time order."""
    config = scaled_history.config
    monitored_sensors = history.sensors[: history.monitored_count]
    constant_sensors = tuple(
        name
        for name, column in zip(monitored_sensors, history.values.T, strict=False)
        if np.nanmin(column) == np.nanmax(column)
    )
    trending_sensors = tuple(
        name for name, variance in zip(monitored_sensors, scaled_history.trend_variance, strict=True) if variance >= 1
    )
    casefolded_names = {name.casefold() for name in history.sensors}
    absent_context_sensors = [name for name in config.context if name.casefold() not in casefolded_names]
    known_names = casefolded_names | {name.casefold() for name in history.excluded_sensors}
    absent_rule_sensors = [sensor.name for sensor in config.sensors if sensor.name.casefold() not in known_names]
    trained_row_count = len(history.times)
    trained_duration = trained_row_count * history.sample_interval
    is_budget_supported = trained_duration * config.budget >= MONTH

    lines = [
        f"Learnt {len(monitored_sensors)} sensors from {trained_row_count:,} of {history.input_row_count:,} readings, "
        f"one every {format_duration(history.sample_interval)}, {format_time_range(history.time_range)} UTC, "
        f"and kept {reference_row_count:,} as the reference."
    ]
    if unusable_row_count := history.input_row_count - history.usable_row_count:
        lines.append(f"{unusable_row_count:,} readings were excluded, repeated, or taken while off or starting up.")
    for name, reason in history.excluded_sensors.items():
        lines.append(f"Left out {name}: {reason}.")
    for name, code in history.error_codes:
        lines.append(f"Took {code:g} in {name} for an error code: it will count as impossible.")
    for names, description in (
        (history.sensors[history.monitored_count :], "Context, which never alarms"),
        (absent_context_sensors, "Declared as context, but absent"),
        (absent_rule_sensors, "Given a role or a rule, but absent"),
        (constant_sensors, "Constant, so a change of state will alarm"),
        (trending_sensors, "Trending, so their level has a wider tolerance"),
    ):
        if names:
            lines.append(f"{description}: {', '.join(names)}.")
    lines += describe_profile(profile, history.findings, history.monitored_count)
    if config.off and not history.off_sensor:
        lines.append(f"The off condition '{config.off}' is not used: the history has no such sensor.")
    lines += _describe_segments(faults, rare_modes, history.time_range)
    budget_text = f"the budget of {config.budget:g} {pluralize('false alarm', config.budget)} a month"
    if is_budget_supported:
        lines.append(f"The history supports {budget_text}.")
    else:
        lines.append(
            f"{format_duration(trained_duration)} of readings cannot confirm {budget_text}, which takes "
            f"{format_duration(MONTH / config.budget)}: the threshold is extrapolated."
        )

    return TrainingReport(
        row_count=history.input_row_count,
        usable_row_count=history.usable_row_count,
        trained_row_count=trained_row_count,
        excluded_sensors=history.excluded_sensors,
        constant_sensors=constant_sensors,
        trending_sensors=trending_sensors,
        faults=tuple((fault.start, fault.last) for fault in faults),
        rare_modes=tuple((mode.start, mode.last) for mode in rare_modes),
        is_budget_supported=is_budget_supported,
        lines=tuple(lines),
    )


def _describe_segments(
    faults: Sequence[TimeRange], rare_modes: Sequence[TimeRange], history_range: TimeRange
) -> list[str]:
    lines = [f"Dropped {format_time_range(fault)} as a likely fault." for fault in faults[:MAX_LISTED_SEGMENTS]]
    if len(faults) > MAX_LISTED_SEGMENTS:
        lines.append(f"Dropped {len(faults) - MAX_LISTED_SEGMENTS} more stretches.")
    if faults and faults[-1].end == history_range.end:
        lines.append(
            "The history ends in one, so expect an alarm at once. If that is normal now, train on later readings."
        )
    for mode in rare_modes[:MAX_LISTED_SEGMENTS]:
        lines.append(f"Learnt {format_time_range(mode)} as a rare mode. If it was a fault, exclude it.")
    return lines
