"""The transactional outbox: alerts that are created in a SQL transaction and then relayed to the alerts topic."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.monitoring.messages import Alert
from worker.store.database import acquire_advisory_lock, create_upsert
from worker.store.tables import episodes, outbox

OUTBOX_LOCK = "outbox"
PAGE_SIZE = 500


def enqueue_alerts(connection: Connection, alerts: Sequence[Alert]) -> None:
    """Insert each (episode, event) at most once. The lock makes row ids visible in order and without gaps."""
    acquire_advisory_lock(connection, OUTBOX_LOCK)
    next_id = sql.select(sql.func.coalesce(sql.func.max(outbox.c.id), 0) + 1).scalar_subquery()
    for alert in alerts:
        insert = create_upsert(connection, outbox).values(id=next_id, episode=alert.id, event=alert.event, alert=alert)
        connection.execute(insert.on_conflict_do_nothing())


def list_alerts_after(engine: Engine, row_id: int) -> list[tuple[int, Alert]]:
    """Return up to PAGE_SIZE (row id, alert) pairs with ids above `row_id`, in order. Ids start at 1."""
    query = outbox.select().where(outbox.c.id > row_id).order_by(outbox.c.id).limit(PAGE_SIZE)
    with engine.connect() as connection:
        return [(row.id, msgspec.convert(row.alert, Alert)) for row in connection.execute(query)]


def list_unpublished_alerts(engine: Engine, cursor: tuple[int, str]) -> list[tuple[int, Alert]]:
    """Return the alerts after `cursor`, the row id and episode id of the last published row.

    A new or restored database may lack that row. The alerts whose episodes are recorded then count as published.
    """
    row_id, episode_id = cursor
    with engine.connect() as connection:
        if row_id and connection.scalar(sql.select(outbox.c.episode).where(outbox.c.id == row_id)) != episode_id:
            is_recorded = sql.exists().where(episodes.c.id == outbox.c.episode)
            row_id = connection.scalar(sql.select(sql.func.max(outbox.c.id)).where(is_recorded)) or 0
    return list_alerts_after(engine, row_id)
