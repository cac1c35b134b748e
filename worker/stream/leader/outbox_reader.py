"""Prefetches the outbox's unpublished alerts, so that the leader never blocks on the database."""

from typing import NamedTuple

from worker.monitoring.messages import Alert
from worker.store import Engine, outbox, silences
from worker.stream.state_records import OutboxCursor


class OutboxPage(NamedTuple):
    """The (row id, alert) pairs that follow `cursor`."""

    cursor: OutboxCursor
    rows: tuple[tuple[int, Alert], ...]
    lost_outage_ids: frozenset[str]


class OutboxReader:
    """The leader calls `seek` and `get_rows`. Another thread calls `refresh`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._request: tuple[OutboxCursor, frozenset[str]] | None = None
        self._page: OutboxPage | None = None

    def seek(self, cursor: OutboxCursor, outage_ids: frozenset[str] = frozenset()) -> None:
        """Make later refreshes read the rows after `cursor`. `outage_ids` are the outages that are open at it."""
        self._request = cursor, outage_ids

    def refresh(self) -> None:
        """Query the outbox, unless `seek` was never called. Raises TransientError if the database is unavailable."""
        if not (request := self._request):
            return
        cursor, outage_ids = request
        # Outages first: one that has ended by then has its `cleared` alert in the outbox.
        ended_ids = outage_ids and outage_ids - silences.list_outage_ids(self._engine)
        rows = tuple(outbox.list_unpublished_alerts(self._engine, cursor))
        self._page = OutboxPage(cursor, rows, frozenset() if rows else ended_ids)

    def get_lost_outage_ids(self, cursor: OutboxCursor) -> frozenset[str]:
        """Return the outages that are open at `cursor` and that the database will never clear."""
        page = self._page
        return page.lost_outage_ids if page and page.cursor == cursor else frozenset()

    def get_rows(self, cursor: OutboxCursor) -> tuple[tuple[int, Alert], ...]:
        """Return the prefetched (row id, alert) pairs after `cursor`, or none if they follow another cursor."""
        page = self._page
        # After an aborted transaction, the page can follow a cursor that was never committed.
        return page.rows if page and page.cursor == cursor else ()
