"""Operator commands: their validation, their description, and the per-asset overrides that they produce."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

import msgspec

from worker.errors import InvalidInputError
from worker.monitoring.messages import TIERS, Alert, AlertKind, Command, MuteReason, ScoringOverrides, Suspension
from worker.monitoring.similarity import LabelledEpisodes
from worker.readings import to_timestamp

EPISODE_ACTIONS = ("acknowledged", "labelled")  # they annotate an episode and override nothing
GROUP_ASSET = "*"  # the `asset` of an alert that lists its members in `assets`


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def matches_pattern(pattern: str, asset: str) -> bool:
    """Match `*` to any text and `?` to any character. Brackets are literal, because tag names often contain them."""
    return fnmatchcase(asset, pattern.replace("[", "[[]"))


def get_blamed_sensors(alert: Alert) -> set[str]:
    """Return the name of every sensor that the episode of `alert` has blamed so far."""
    involved = alert.history.involved if alert.history else ()
    return {sensor.name for sensor in alert.sensors} | {involvement.sensor.name for involvement in involved}


def is_acknowledgement_current(acknowledged: Alert, alert: Alert) -> bool:
    """Return whether `alert` has neither a higher tier nor a new sensor, compared with the `acknowledged` alert."""
    return not _has_higher_tier(alert, acknowledged) and get_blamed_sensors(alert) <= get_blamed_sensors(acknowledged)


def _has_higher_tier(alert: Alert, other: Alert) -> bool:
    return other.tier is not None and TIERS.index(alert.tier) > TIERS.index(other.tier)


@dataclass
class AssetOverrides:
    """One asset's overrides. `shelves` and `relearning` are keyed by sensor, with None for the whole asset."""

    suspended: Literal["maintenance", "retired"] | None = None
    shadow: bool = False
    budget: float | None = None
    shelves: dict[str | None, int] = field(default_factory=dict)  # expiry timestamps
    shelved_episodes: dict[str | None, Alert] = field(default_factory=dict)  # as each was when it was shelved
    relearning: dict[str | None, Command] = field(default_factory=dict)
    acceptances: list[Command] = field(default_factory=list)  # of drifts, the oldest first

    def apply_command(self, command: Command) -> None:
        match command.action:
            case "maintenance" | "retired":
                self.suspended = command.action
            case "shadowed":
                self.shadow = True
            case "budgeted":
                self.budget = command.budget
            case "shelved" if command.until:
                self.shelves[command.sensor] = to_timestamp(command.until)
                self.shelved_episodes.pop(command.sensor, None)
                if command.sensor and command.episode:
                    self.shelved_episodes[command.sensor] = command.episode
            case "unshelved":
                self.shelves.pop(command.sensor, None)
            case "accepted":
                self.acceptances.append(command)
            case "relearning":
                self.relearning[command.sensor] = command
                if self.suspended == "maintenance":  # training excludes readings taken in maintenance
                    self.suspended = None
            case "resumed" if command.ends == "shadowed":
                self.shadow = False
            case "resumed" if command.ends == "relearning":
                self.relearning.clear()
            case "resumed":
                self.suspended = None

    def get_mute_reason(self, alert: Alert, now: int) -> MuteReason | None:
        if self.shadow:
            return "shadow"
        return "shelved" if now < self.shelves.get(None, 0) or self._are_sensors_shelved(alert, now) else None

    def _are_sensors_shelved(self, alert: Alert, now: int) -> bool:
        """Return whether the leading sensor is shelved, and each other one is too or was known when it was shelved.

        A shelf that was set on an episode does not cover a higher tier than that episode had.
        """
        shelved_sensors = {sensor for sensor, expiry in self.shelves.items() if now < expiry}
        if not alert.sensors or alert.sensors[0].name not in shelved_sensors:
            return False
        if episode := self.shelved_episodes.get(alert.sensors[0].name):
            if _has_higher_tier(alert, episode):
                return False
            shelved_sensors |= {sensor.name for sensor in episode.sensors}
        return all(sensor.name in shelved_sensors for sensor in alert.sensors)

    def get_pending_relearning(self, trained_at: int | None) -> list[Command]:
        """Return the relearning commands issued after the timestamp `trained_at`, or all of them if it is None."""
        return [
            command
            for command in self.relearning.values()
            if trained_at is None or trained_at < to_timestamp(command.time)
        ]

    def get_relearning_start(self) -> int | None:
        """Return the timestamp of the latest equipment change. Earlier readings must not be trained on."""
        return max((to_timestamp(command.since or command.time) for command in self.relearning.values()), default=None)


class OverrideRegistry:
    """The overrides of all assets, derived from the command log. A pattern also covers assets that appear later."""

    def __init__(self) -> None:
        # Each command is paired with its sequence number, to merge the two collections in log order.
        self._commands_by_asset: dict[str, list[tuple[int, Command]]] = defaultdict(list)
        self._pattern_commands: list[tuple[int, Command]] = []
        self._command_count = 0
        self.labelled_episodes = LabelledEpisodes()

    def apply_command(self, command: Command) -> None:
        """Append `command` to the log. Raises InvalidInputError if it is invalid."""
        validate_command(command)
        if command.action == "labelled":
            self.labelled_episodes.add_label(command)
        if command.action in EPISODE_ACTIONS:
            return
        self._command_count += 1
        if command.episode and command.episode.assets:
            for member in command.episode.assets:
                self._commands_by_asset[member].append((self._command_count, command))
        elif is_pattern(command.asset) and command.episode is None:  # an episode's asset is never a pattern
            self._pattern_commands.append((self._command_count, command))
        else:
            self._commands_by_asset[command.asset].append((self._command_count, command))

    def get_asset_overrides(self, asset: str) -> AssetOverrides:
        entries = [entry for entry in self._pattern_commands if matches_pattern(entry[1].asset, asset)]
        overrides = AssetOverrides()
        for _, command in sorted(entries + self._commands_by_asset.get(asset, [])):
            overrides.apply_command(command)
        return overrides

    def get_scoring_overrides(self, asset: str, approved_training_time: int | None) -> ScoringOverrides:
        """Return the overrides that affect scoring.

        `approved_training_time` is when the asset's last approved model was trained, or None if it has no model.
        Relearning ends once that is later than the command.
        """
        overrides = self.get_asset_overrides(asset)
        sensors = [command.sensor for command in overrides.get_pending_relearning(approved_training_time)]
        suspended: Suspension | None = overrides.suspended or ("learning" if None in sensors else None)
        # Only the last acceptance of each sensor can still be unapplied, which bounds the size of the state.
        last_acceptances = {command.sensor: command.id for command in overrides.acceptances}
        return ScoringOverrides(
            budget=overrides.budget,
            suspended=suspended,
            ignored_sensors=tuple(sorted(filter(None, sensors))),
            accepted_drifts=tuple((command_id, sensor) for sensor, command_id in last_acceptances.items()),
        )

    def get_mute_reason(self, alert: Alert, now: int) -> MuteReason | None:
        """Return why `alert` must not page anyone at the timestamp `now`, or None if it may.

        An alert on several assets is muted if all of them are.
        """
        is_group = alert.asset == GROUP_ASSET and alert.assets
        if not is_group and (reason := self.get_asset_overrides(alert.asset).get_mute_reason(alert, now)):
            return reason
        reason = None
        for member in alert.assets:
            if not (reason := self.get_asset_overrides(member).get_mute_reason(alert, now)):
                break
        return reason


def validate_command(command: Command) -> None:
    """Raise InvalidInputError if `command` lacks a field that its action requires, or has an invalid value."""
    for name, value in (("time", command.time), ("since", command.since), ("until", command.until)):
        if value and not value.tzinfo:
            raise InvalidInputError(f"{name} must have a time zone, got {value}")
    if command.action == "shelved" and not (command.until and command.until > command.time):
        raise InvalidInputError(f"shelving requires an expiry in the future, got until={command.until}")
    if command.action in EPISODE_ACTIONS and not command.episode:
        raise InvalidInputError(f"the action {command.action!r} requires an episode")
    if command.action == "labelled" and not command.label:
        raise InvalidInputError(f"label must be fault or normal, got {command.label}")
    if command.action == "accepted" and command.episode:
        _validate_accepted_episode(command.episode, command.sensor)
    if command.budget is not None and not 0 < command.budget < math.inf:
        raise InvalidInputError(f"budget must be a finite number of false alarms a month above 0, got {command.budget}")


def _validate_accepted_episode(episode: Alert, sensor: str | None) -> None:
    if episode.kind != "drift":
        raise InvalidInputError(f"only a drift can be accepted, but episode {episode.id} is of kind {episode.kind}")
    if episode.event == "cleared":
        raise InvalidInputError(f"drift {episode.id} has already ended")
    drifting_sensors = get_blamed_sensors(episode)
    if sensor is not None and sensor not in drifting_sensors:
        raise InvalidInputError(f"sensor must be one of {', '.join(sorted(drifting_sensors))}, got {sensor!r}")


def describe_command(command: Command) -> str:
    """Return the summary of `command`, such as "labelled normal by operator: new product"."""
    description = f"{command.sensor or ''} {_describe_action(command)} by {command.by}".lstrip()
    return f"{description}: {command.note}" if command.note else description


def _describe_action(command: Command) -> str:
    match command.action:
        case "labelled":
            return f"labelled {command.label}"
        case "shelved":
            return f"shelved until {command.until and command.until.isoformat(' ', 'seconds')}"
        case "budgeted" if command.budget:
            return f"budget set to {command.budget:g} a month"
        case "budgeted":
            return "budget set back to the model's"
        case "accepted":
            return "drift accepted"
        case "maintenance":
            return "put in maintenance"
        case "relearning":
            return f"set to relearn from {(command.since or command.time).isoformat(' ', 'seconds')}"
        case "shadowed":
            return "put in shadow mode"
        case "resumed" if command.ends == "shadowed":
            return "taken out of shadow mode"
        case "resumed" if command.ends == "relearning":
            return "relearning called off"
        case _:
            return command.action


def build_action_alert(command: Command) -> Alert:
    """Return the alert that publishes `command`. It has the episode's id if there is one, or else the command's."""
    kind: AlertKind = "sensor" if command.sensor else "process"
    subject = command.episode or Alert(
        id=command.id,
        event=command.action,
        kind="drift" if command.action == "accepted" else kind,
        asset=command.asset,
        started=command.time,
        time=command.time,
        score=None,
        incdgof=None,
        tier=None,
        model=None,
        summary="",
        sensors=(),
    )
    return msgspec.structs.replace(
        subject,
        event=command.action,
        time=command.time,
        summary=describe_command(command),
        by=command.by,
        label=command.label,
        until=command.until,
        command=command,
    )
