"""Leases on audit windows, so that one auditor at a time stores a window's audit. Times are wall-clock timestamps."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, Engine, Row

from worker.readings import SECOND, TimeRange
from worker.store.database import begin_transaction
from worker.store.tables import assets, windows
from worker.store.windows import WindowKey, build_overlap_filter

KEY_COLUMNS = windows.primary_key.columns
LEASE_DURATION = 60 * SECOND
TAKEOVER_DELAY = 60 * SECOND  # after a window's last arrival, until any worker may audit it
REVISION_DEBOUNCE_SECONDS = 5  # so that a burst of late readings causes one revision
ALLOWED_LATENESS_DIVISOR = 20  # a window closes when event time is past its end by its length over this
UNLIMITED = 2**31


class Lease(msgspec.Struct, frozen=True, order=True):
    """The right to store a window's next audit. A later lease revokes it by incrementing the fencing token."""

    window: WindowKey
    fencing_token: int
    previous_audit_id: int | None


class CompletedLease(NamedTuple):
    """A lease, the audit stored under it, and the number of readings that the auditor loaded."""

    lease: Lease
    audit_id: int
    reading_count: int


def acquire_due_leases(
    engine: Engine, owner: str, now: int, idle_seconds: float, limit: int, local_assets: Collection[str] | None = None
) -> list[Lease]:
    """Lease up to `limit` closed windows that have unaudited readings and no other owner.

    If `local_assets` is given, windows of other assets qualify only TAKEOVER_DELAY after their last arrival: the
    worker that scores them already has their models and baselines cached.
    """
    # An owner audits one batch at a time, so a lease in its own name dates from before a restart.
    is_available = (windows.c.leased_until <= now) | (windows.c.owner == owner)
    condition = _build_closed_filter(now, idle_seconds) & is_available
    if local_assets is not None:
        condition &= windows.c.asset.in_(local_assets) | (windows.c.arrived <= now - TAKEOVER_DELAY)
    return _acquire_leases(engine, owner, now, condition, limit)


def acquire_range_leases(engine: Engine, owner: str, now: int, asset: str, time_range: TimeRange) -> list[Lease]:
    """Lease every window of `asset` that overlaps `time_range`, even if it is open, audited or leased."""
    return _acquire_leases(engine, owner, now, build_overlap_filter(windows, asset, time_range), UNLIMITED)


def count_due_windows(engine: Engine, now: int, idle_seconds: float) -> int:
    """Count the closed windows that have unaudited readings."""
    query = sql.select(sql.func.count()).select_from(windows).where(_build_closed_filter(now, idle_seconds))
    with engine.connect() as connection:
        return connection.scalar(query) or 0


def lock_valid_leases(connection: Connection, leases: Sequence[Lease]) -> set[Lease]:
    """Return the `leases` that have not been revoked, and lock their rows until the transaction ends."""
    query = sql.select(*KEY_COLUMNS, windows.c.fence, windows.c.audit).where(
        windows.c.asset.in_({lease.window.asset for lease in leases}),
        windows.c.started.in_({lease.window.started for lease in leases}),
        windows.c.owner.is_not(None),
    )
    return {_convert_lease_row(row) for row in connection.execute(query.with_for_update())}.intersection(leases)


def release_leases(connection: Connection, completed_leases: Sequence[CompletedLease]) -> None:
    """Release valid leases. A window stays due if it has received readings since the auditor loaded it."""
    update = (
        windows.update()
        .where(*(column == sql.bindparam(f"window_{column.name}") for column in KEY_COLUMNS))
        .values(due=windows.c.readings != sql.bindparam("loaded_count"), owner=None, leased_until=0)
    )
    parameters = [
        {
            "window_asset": lease.window.asset,
            "window_started": lease.window.started,
            "window_ended": lease.window.ended,
            "audit": audit_id,
            "loaded_count": reading_count,
        }
        for lease, audit_id, reading_count in completed_leases
    ]
    connection.execute(update, parameters)


def _build_closed_filter(now: int, idle_seconds: float) -> ColumnElement[bool]:
    """Match windows with unaudited readings that event time has passed, or that are idle for `idle_seconds`."""
    columns = windows.c
    watermark = sql.select(assets.c.latest).where(assets.c.asset == columns.asset).scalar_subquery()
    has_ended = watermark >= columns.ended + (columns.ended - columns.started) // ALLOWED_LATENESS_DIVISOR
    debounce_time = int(min(idle_seconds, REVISION_DEBOUNCE_SECONDS) * SECOND)
    is_debounced = columns.audit.is_(None) | (columns.arrived <= now - debounce_time)
    is_idle = columns.expected <= now - int(idle_seconds * SECOND) if idle_seconds else sql.true()
    return columns.due & ((has_ended & is_debounced) | is_idle)


def _acquire_leases(engine: Engine, owner: str, now: int, condition: ColumnElement[bool], limit: int) -> list[Lease]:
    """Lease matching windows of the assets with the oldest ones, grouped by asset because a model is slow to load."""
    select_assets = sql.select(windows.c.asset).where(condition).order_by(windows.c.ended).limit(limit)
    with engine.connect() as connection:
        due_assets = set(connection.scalars(select_assets))
    if not due_assets:  # the usual case, which needs no write lock
        return []
    select_keys = (
        sql.select(*KEY_COLUMNS)
        .where(condition, windows.c.asset.in_(due_assets))
        .order_by(*KEY_COLUMNS)
        .limit(limit)
        .with_for_update(skip_locked=True, of=windows)
        .correlate(None)
    )
    update = (
        windows.update()
        .where(sql.tuple_(*KEY_COLUMNS).in_(select_keys))
        .values(owner=owner, leased_until=now + LEASE_DURATION, fence=windows.c.fence + 1)
        .returning(*KEY_COLUMNS, windows.c.fence, windows.c.audit)
    )
    with begin_transaction(engine) as connection:
        return sorted(_convert_lease_row(row) for row in connection.execute(update))


def _convert_lease_row(row: Row[*tuple[Any, ...]]) -> Lease:
    return Lease(WindowKey(row.asset, row.started, row.ended), row.fence, row.audit)
