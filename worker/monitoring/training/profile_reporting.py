"""The lines of the training report that describe the profile."""

from collections.abc import Sequence

from worker.formatting import format_count, format_duration, format_list, format_percent, format_time_range
from worker.monitoring.model.profile import AssetProfile, SensorProfile
from worker.monitoring.profiling.inference import ProfilingFindings
from worker.readings import Role, TimeRange

MAX_LISTED_RANGES = 10

DESCRIPTIONS_BY_ROLE: frozendict[Role, str] = frozendict(
    {
        "switch": "Switches",
        "set point": "Set points, which may move if the process follows",
        "counter": "Counters, whose rate an hour is watched",
        "angle": "Angles, which wrap around",
        "context": "Ambient or load, which is checked for its own faults but raises no drift",
    }
)


def describe_profile(profile: AssetProfile, findings: ProfilingFindings, monitored_count: int) -> list[str]:
    """Return a line for each inference and each rule."""
    sensors = profile.sensors
    groups = [
        (
            description,
            [
                sensor.name
                for sensor in sensors[: monitored_count if role == "context" else None]
                if sensor.role == role
            ],
        )
        for role, description in DESCRIPTIONS_BY_ROLE.items()
    ]
    groups += [
        ("Logged on change, so held between values", [sensor.name for sensor in sensors if sensor.is_held]),
        ("Duplicates", [f"{sensor.name} of {sensor.duplicate_of}" for sensor in sensors if sensor.duplicate_of]),
        (
            "Followed by other sensors, so they may set a record together",
            [sensors[driver.column].name for driver in profile.drivers],
        ),
    ]
    lines = [f"{description}: {', '.join(names)}." for description, names in groups if names]
    lines += [f"Rules for {sensor.name}: {', '.join(rules)}." for sensor in sensors if (rules := _list_rules(sensor))]
    if profile.mode_fractions:
        fractions = format_list([format_percent(fraction) for fraction in profile.mode_fractions])
        lines.append(f"Found {len(profile.mode_fractions)} operating modes, in {fractions} of the readings.")
    lines += _describe_stops(profile, findings)
    frozen_ranges: dict[str, list[TimeRange]] = {}
    for name, time_range in findings.frozen_stretches:
        frozen_ranges.setdefault(name, []).append(time_range)
    lines += [
        f"{name} was frozen, and is not learnt, {_list_ranges(ranges)}." for name, ranges in frozen_ranges.items()
    ]
    return lines


def _list_rules(sensor: SensorProfile) -> list[str]:
    rules = []
    if sensor.harmful_direction != "both":
        rules.append(f"only {sensor.harmful_direction} values are harmful")
    if sensor.min_deviation:
        rules.append(f"deviations under {sensor.min_deviation:g} are ignored")
    for side, limit in (("lower", sensor.process_low), ("upper", sensor.process_high)):
        if limit is not None:
            rules.append(f"the {side} process limit is {limit:g}")
    return rules


def _describe_stops(profile: AssetProfile, findings: ProfilingFindings) -> list[str]:
    lines = []
    if conditions := [f"{sensor.name} <= {sensor.rest_limit:.3g}" for sensor in profile.sensors if sensor.rest_limit]:
        lines.append(
            f"Off, and not scored, while {format_list(conditions)}; "
            f"then starting up for {format_duration(profile.startup_duration)}."
        )
    if findings.stops:
        longest_stop = max(findings.stops, key=lambda stop: stop.duration)
        lines.append(
            f"Left out {format_count(len(findings.stops), 'stop')} with {findings.off_row_count:,} readings. "
            f"The longest was {format_time_range(longest_stop)}."
        )
    if findings.driven_sensors:
        output, driver = findings.driven_sensors
        if findings.trips:
            lines.append(
                f"Left out {format_count(len(findings.trips), 'trip')}, in which {output} stopped although {driver} "
                f"was high: {_list_ranges(findings.trips)}."
            )
        elif findings.unexplained_stop_fraction > 0.01:
            lines.append(
                f"{output} stood still for {format_percent(findings.unexplained_stop_fraction)} of the time that "
                f"{driver} was high, which is learnt as normal. If those stops were faults, exclude them."
            )
    return lines


def _list_ranges(time_ranges: Sequence[TimeRange]) -> str:
    return format_list([format_time_range(time_range) for time_range in time_ranges], MAX_LISTED_RANGES)
