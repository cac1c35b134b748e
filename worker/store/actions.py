"""The `actions` table: the operators' commands, recorded from the alerts topic."""

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.monitoring.messages import Alert, Command
from worker.monitoring.overrides import OverrideRegistry
from worker.store.episode_sensors import record_acceptance
from worker.store.episodes import expire_acknowledgements
from worker.store.tables import actions, episodes


def insert_action(connection: Connection, alert: Alert, command: Command) -> None:
    """Record `command`, which `alert` announced, and copy an acknowledgement, label or acceptance to its episode."""
    episode_id = alert.id if alert.id != command.id else None
    connection.execute(
        actions.insert().values(
            action=command.action,
            asset=command.asset,
            episode=episode_id,
            who=command.by,
            time=command.time,
            summary=alert.summary,
            command=command,
        )
    )
    update = episodes.update().filter_by(id=episode_id)
    if command.action == "acknowledged":
        connection.execute(update.values(acknowledged_by=command.by, acknowledged_at=command.time))
        expire_acknowledgements(connection, [alert.id])  # an escalation may have overtaken the command
    elif command.action == "labelled":
        connection.execute(update.values(label=command.label, labelled_by=command.by, labelled_at=command.time))
    elif command.action == "accepted":
        record_acceptance(connection, command)


def load_overrides(engine: Engine) -> OverrideRegistry:
    """Replay the recorded commands, for callers that have the database but no broker."""
    query = (
        sql.select(actions.c.command)
        .where(actions.c.action.not_in(["acknowledged", "labelled"]))
        .order_by(actions.c.time, actions.c.id)
    )
    registry = OverrideRegistry()
    with engine.connect() as connection:
        for document in connection.scalars(query):
            registry.apply_command(msgspec.convert(document, Command))
    return registry


def has_action(engine: Engine, command: Command) -> bool:
    """Return whether an action with the time and author of `command` is recorded."""
    query = sql.select(actions.c.id).filter_by(time=command.time, who=command.by).limit(1)
    with engine.connect() as connection:
        return bool(connection.scalar(query))
