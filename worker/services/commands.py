"""Building operator commands, and checking them against the database. The caller publishes them to Kafka."""

import time
import uuid
from datetime import UTC, datetime, timedelta
from typing import Literal

from worker.monitoring.messages import TIERS, Action, Alert, Command, Label
from worker.monitoring.overrides import matches_pattern, validate_command
from worker.store import Engine
from worker.store.actions import has_action
from worker.store.assets import list_assets
from worker.store.episodes import find_episode, list_episodes
from worker.store.models import list_models

__all__ = ["build_command", "find_episode", "find_sensor_episodes", "find_target_warning", "wait_until_recorded"]

RECORDING_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.05
MAX_LISTED_SENSORS = 20
MAX_OPEN_EPISODES = 100_000


def build_command(
    action: Action,
    asset: str,
    by: str,
    *,
    episode: Alert | None = None,
    sensor: str | None = None,
    label: Label | None = None,
    budget: float | None = None,
    since: datetime | None = None,
    duration: timedelta | None = None,
    ends: Literal["shadowed", "relearning"] | None = None,
    note: str = "",
) -> Command:
    """Return a command with a new id and the current time, which expires after `duration`.

    `asset` is a name or a pattern. Raises InvalidInputError if the fields are invalid for `action`.
    """
    now = datetime.now(UTC)
    command = Command(
        id=uuid.uuid4().hex,
        action=action,
        asset=asset,
        by=by,
        time=now,
        episode=episode,
        sensor=sensor,
        label=label,
        budget=budget,
        since=since,
        until=None if duration is None else now + duration,
        ends=ends,
        note=note,
    )
    validate_command(command)
    return command


def find_sensor_episodes(engine: Engine, pattern: str, sensor: str) -> dict[str, Alert]:
    """Return, for each asset that matches `pattern`, the open episode of the highest tier that blames `sensor`.

    Shelving a sensor on that episode leaves a higher tier and other sensors unmuted.
    """
    open_episodes = list_episodes(engine, pattern, only_open=True, limit=MAX_OPEN_EPISODES)
    open_episodes.sort(key=lambda episode: TIERS.index(episode.tier))
    return {episode.asset: episode.to_alert() for episode in open_episodes if sensor in episode.blamed_sensors}


def find_target_warning(engine: Engine, command: Command) -> str | None:
    """Return a warning if `command` names an unknown asset or sensor, which suggests a misspelling."""
    if not command.episode and not any(matches_pattern(command.asset, asset) for asset in list_assets(engine)):
        return f"No known asset matches {command.asset}. This will hold for any that appears."
    if command.sensor:
        models = [
            entry for entry in list_models(engine, status="in use") if matches_pattern(command.asset, entry.asset)
        ]
        if models and not any(command.sensor in entry.sensors for entry in models):
            known_sensors = ", ".join(models[0].sensors[:MAX_LISTED_SENSORS])
            return f"{command.asset} has no sensor {command.sensor}, only {known_sensors}."
    return None


def wait_until_recorded(engine: Engine, command: Command, timeout_seconds: float = RECORDING_TIMEOUT_SECONDS) -> bool:
    """Block until a worker has stored `command`, where retraining reads it. Return False on timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not has_action(engine, command):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True
