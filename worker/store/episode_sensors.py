"""The `episode_sensors` table: every sensor that an episode blamed."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.monitoring.messages import Alert, Command, SensorInvolvement
from worker.monitoring.overrides import matches_pattern
from worker.readings import to_datetime
from worker.store.database import create_upsert
from worker.store.tables import assets, episode_sensors, episodes

DRIFT_COLUMNS = ("drift_offset", "drift_rate", "days_to_limit")


class DriftingSensor(NamedTuple):
    """A sensor of a drift episode. The times are event times."""

    episode_id: str
    sensor: str
    started: datetime  # of the episode
    accepted_at: datetime | None


def upsert_episode_sensors(connection: Connection, alerts: Sequence[Alert]) -> None:
    """Record the sensors of `alerts`, which must be in their order on the topic."""
    rows = [row for alert in alerts for row in _build_rows(alert)]
    if not rows:
        return
    insert = create_upsert(connection, episode_sensors)
    changes: dict[str, Any] = {
        column.name: column for column in insert.excluded if column.name in rows[0] and not column.primary_key
    }
    changes["first_at"] = sql.func.coalesce(episode_sensors.c.first_at, insert.excluded.first_at)
    # An alert gives the drift of its present sensors only.
    changes |= {
        name: sql.case((insert.excluded.drift_offset.is_(None), episode_sensors.c[name]), else_=insert.excluded[name])
        for name in DRIFT_COLUMNS
    }
    connection.execute(insert.on_conflict_do_update(index_elements=episode_sensors.primary_key, set_=changes), rows)


def record_acceptance(connection: Connection, command: Command) -> None:
    """Set `accepted_at` on the sensors that the `accepted` command covers."""
    query = sql.select(*episodes.c["id", "asset", "ended"], assets.c.latest).where(episodes.c.kind == "drift")
    query = query.outerjoin(assets, assets.c.asset == episodes.c.asset)
    if command.episode:
        query = query.where(episodes.c.id == command.episode.id)
    else:
        # The scorer's `cleared` alert can precede the action's own alert.
        query = query.where(episodes.c.ended.is_(None) | episodes.c.ending.contains("accepted"))
    for episode in connection.execute(query).all():
        if command.episode or matches_pattern(command.asset, episode.asset):
            update = episode_sensors.update().filter_by(episode=episode.id)
            if command.sensor:
                update = update.filter_by(sensor=command.sensor)
            if episode.ended:
                update = update.filter_by(accepted_at=None)
            accepted_at = episode.ended or (command.time if episode.latest is None else to_datetime(episode.latest))
            connection.execute(update.values(accepted_at=accepted_at))


def list_drifting_sensors(engine: Engine, asset: str, min_end_time: int) -> list[DriftingSensor]:
    """Return the sensors of the asset's drift episodes that are open, or that end at or after `min_end_time`."""
    query = (
        sql.select(episodes.c.id, episode_sensors.c.sensor, episodes.c.started, episode_sensors.c.accepted_at)
        .join(episode_sensors, episode_sensors.c.episode == episodes.c.id)
        .where(episodes.c.asset == asset, episodes.c.kind == "drift")
        .where(episodes.c.ended.is_(None) | (episodes.c.ended >= to_datetime(min_end_time)))
        .order_by(episodes.c.started, episode_sensors.c.sensor)
    )
    with engine.connect() as connection:
        return list(map(DriftingSensor._make, connection.execute(query)))


def _list_involvements(alert: Alert) -> Sequence[SensorInvolvement]:
    if alert.history:
        return alert.history.involved
    if alert.event == "cleared":  # it repeats the sensors of an earlier alert
        return ()
    return [
        SensorInvolvement(sensor.started or alert.time, sensor.ended or alert.time, sensor.peak or alert.time, sensor)
        for sensor in alert.sensors
    ]


def _build_rows(alert: Alert) -> Iterator[dict[str, Any]]:
    present_sensors = {sensor.name: sensor for sensor in alert.sensors}
    for involvement in _list_involvements(alert):
        peak = involvement.sensor
        present = present_sensors.get(peak.name)
        yield {
            "episode": alert.id,
            "sensor": peak.name,
            "first_at": involvement.first,
            "last_at": involvement.last,
            "peak_at": involvement.peak,
            "value": peak.value,
            "expected": peak.expected,
            "share": peak.share,
            "factor": peak.factor,
            "tier": peak.tier,
            "drift_offset": present and present.offset,
            "drift_rate": present and present.rate and present.rate.value,
            "days_to_limit": present and present.days_to_limit and present.days_to_limit.value,
        }
