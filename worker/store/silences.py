"""The `overdue_assets` and `outages` tables, through which all workers agree on one alert for an outage."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.monitoring.messages import Alert
from worker.store import outbox, tables
from worker.store.database import begin_transaction, create_upsert, insert_rows


class OverdueRow(NamedTuple):
    """An asset that has used at least half of its silence timeout."""

    watermark: int  # identifies the silence
    has_timed_out: bool
    is_time_stalled: bool
    reported_at: int  # wall-clock time at which a worker last confirmed it
    outage: str | None  # the id of the episode that covers it


class OutageRow(NamedTuple):
    """An open silence episode of several assets."""

    member_count: int  # when it was raised
    changed_at: int  # wall-clock time at which a member last left


class SilenceTables(NamedTuple):
    overdue_assets: Mapping[str, OverdueRow]
    outages: Mapping[str, OutageRow]  # by episode id


class SilenceTransaction:
    """Holds the lock on both tables. `tables` is their content at its start."""

    def __init__(self, connection: Connection) -> None:
        self.tables = _select_tables(connection)
        self._connection = connection

    def save_tables(self, new_tables: SilenceTables, alerts: Collection[Alert]) -> None:
        """Write the difference between `tables` and `new_tables`, and add `alerts` to the outbox."""
        self._write_difference(tables.overdue_assets, self.tables.overdue_assets, new_tables.overdue_assets)
        self._write_difference(tables.outages, self.tables.outages, new_tables.outages)
        if alerts:
            outbox.enqueue_alerts(self._connection, list(alerts))

    def load_raised_alert(self, episode_id: str) -> Alert:
        query = sql.select(tables.outbox.c.alert).filter_by(episode=episode_id, event="raised")
        return msgspec.convert(self._connection.scalar(query), Alert)

    def _write_difference[Row: (OverdueRow, OutageRow)](
        self, table: sql.Table, old_rows: Mapping[str, Row], new_rows: Mapping[str, Row]
    ) -> None:
        [key_column] = table.primary_key
        if deleted_keys := [{"key": key} for key in old_rows if key not in new_rows]:
            self._connection.execute(table.delete().where(key_column == sql.bindparam("key")), deleted_keys)
        if rows := [
            {key_column.name: key, **row._asdict()} for key, row in new_rows.items() if row != old_rows.get(key)
        ]:
            insert = create_upsert(self._connection, table)
            changes = {column.name: column for column in insert.excluded if column.name != key_column.name}
            insert_rows(self._connection, insert.on_conflict_do_update(index_elements=[key_column], set_=changes), rows)


def load_silence_tables(engine: Engine) -> SilenceTables:
    """Read both tables without the lock."""
    with engine.connect() as connection:
        return _select_tables(connection)


def list_outage_ids(engine: Engine) -> set[str]:
    """Return the episode ids of the open outages."""
    with engine.connect() as connection:
        return set(connection.scalars(sql.select(tables.outages.c.id)))


@contextmanager
def lock_silence_tables(engine: Engine) -> Iterator[SilenceTransaction]:
    with begin_transaction(engine, lock_name="silences") as connection:
        yield SilenceTransaction(connection)


def _select_tables(connection: Connection) -> SilenceTables:
    overdue_query = sql.select(*tables.overdue_assets.c["asset", *OverdueRow._fields])
    outage_query = sql.select(*tables.outages.c["id", *OutageRow._fields])
    return SilenceTables(
        {asset: OverdueRow(*values) for asset, *values in connection.execute(overdue_query)},
        {episode_id: OutageRow(*values) for episode_id, *values in connection.execute(outage_query)},
    )
