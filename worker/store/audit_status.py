"""The `episodes.audit` column: whether an audit confirmed a process episode."""

from collections.abc import Iterable
from datetime import datetime

import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.readings import to_datetime
from worker.store.database import begin_transaction
from worker.store.outbox import OUTBOX_LOCK
from worker.store.tables import audits, episodes, findings
from worker.store.windows import WindowKey

HAS_OVERLAPPING_FINDING = sql.exists().where(
    findings.c.asset == episodes.c.asset,
    findings.c.latest,
    findings.c.ended >= episodes.c.started,
    episodes.c.ended.is_(None) | (findings.c.started <= episodes.c.ended),
)
IS_END_AUDITED = sql.exists().where(
    audits.c.asset == episodes.c.asset,
    audits.c.latest,
    audits.c.audited > 0,
    audits.c.started <= episodes.c.ended,
    audits.c.ended > episodes.c.ended,
)
NEEDS_STATUS = (episodes.c.kind == "process") & episodes.c.audit.is_(None) & (HAS_OVERLAPPING_FINDING | IS_END_AUDITED)
SELECT_PENDING_EPISODE = sql.select(episodes.c.id).where(NEEDS_STATUS).limit(1)
UPDATE_STATUS = (
    episodes.update()
    .where(NEEDS_STATUS)
    .values(audit=sql.case((HAS_OVERLAPPING_FINDING, "confirmed"), else_="no finding"))
)


def update_audit_status(engine: Engine) -> None:
    """Set the status of each process episode that has none, if the stored audits determine it."""
    with engine.connect() as connection:
        if not connection.scalar(SELECT_PENDING_EPISODE):
            return
    with begin_transaction(engine, lock_name=OUTBOX_LOCK) as connection:
        connection.execute(UPDATE_STATUS)


def recompute_audit_status(connection: Connection, windows: Iterable[WindowKey]) -> None:
    """Recompute the status of the episodes that new audits of `windows` may affect."""
    bounds_by_asset: dict[str, list[datetime]] = {}
    for window in windows:
        bounds_by_asset.setdefault(window.asset, []).extend([to_datetime(window.started), to_datetime(window.ended)])
    reset_status = (
        episodes.update()
        .where(
            episodes.c.asset == sql.bindparam("window_asset"),
            episodes.c.started < sql.bindparam("range_end"),
            episodes.c.ended.is_(None) | (episodes.c.ended >= sql.bindparam("range_start")),
            episodes.c.audit.is_not(None),
        )
        .values(audit=None)
    )
    parameters = [
        {"window_asset": asset, "range_start": min(bounds), "range_end": max(bounds)}
        for asset, bounds in bounds_by_asset.items()
    ]
    connection.execute(reset_status, parameters)
    connection.execute(UPDATE_STATUS)
