"""Retention of old models and audits. Nothing that a rollback, a gate or an episode needs is deleted."""

from collections.abc import Sequence
from datetime import datetime
from itertools import batched

import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.readings import get_current_timestamp, to_datetime, to_timestamp
from worker.store import model_arrays
from worker.store.database import begin_transaction
from worker.store.models import ModelEntry, lock_models, select_entries
from worker.store.tables import audits, episodes, findings, models, windows

RETAINED_ROLLBACK_COUNT = 3
AUDITS_PER_TRANSACTION = 1000  # bounds how long the recorder waits for a lock


def prune_models(engine: Engine, unused_since: int) -> int:
    """Delete the arrays of the unneeded versions that were last in use before `unused_since`, and return their count.

    Their rows stay, because retraining follows `replaces` back to the last approved version.
    """
    cutoff = to_datetime(unused_since)
    is_candidate = models.c.pruned_at.is_(None) & models.c.approved_by.is_(None) & (models.c.trained_at < cutoff)
    with engine.connect() as connection:
        assets = connection.scalars(sql.select(models.c.asset).where(is_candidate).distinct()).all()
    pruned_count = 0
    for asset in assets:
        with lock_models(engine, asset) as connection:
            entries = select_entries(connection, models.c.asset == asset)
            expired_versions = _find_expired_versions(entries, cutoff) - _find_gate_and_rollback_versions(entries)
            if expired_versions and (versions := expired_versions - _find_episode_versions(connection, asset)):
                update = models.update().where(models.c.asset == asset, models.c.version.in_(versions))
                pruned_at = to_datetime(get_current_timestamp())
                connection.execute(update.values(arrays=b"", reference_digest=None, pruned_at=pruned_at))
                pruned_count += len(versions)
    model_arrays.delete_unused_references(engine)
    return pruned_count


def delete_old_audits(engine: Engine, audited_before: int) -> int:
    """Delete the audits that `list_old_audits` returns, and return their count."""
    audit_ids = list_old_audits(engine, audited_before)
    delete_audits(engine, audit_ids)
    return len(audit_ids)


def list_old_audits(engine: Engine, audited_before: int) -> Sequence[int]:
    """Return the ids of the unneeded audits that were made before `audited_before`.

    The latest revision is needed while its window's readings are stored, or if an episode of its asset overlaps it.
    """
    overlaps_episode = sql.exists().where(
        episodes.c.asset == audits.c.asset,
        episodes.c.started < audits.c.ended,
        episodes.c.ended.is_(None) | (episodes.c.ended >= audits.c.started),
    )
    query = (
        sql.select(audits.c.id)
        .outerjoin(windows, windows.c.audit == audits.c.id)
        .where(audits.c.audited_at < to_datetime(audited_before))
        .where(~audits.c.latest | (windows.c.audit.is_(None) & ~overlaps_episode))
    )
    with engine.connect() as connection:
        return connection.scalars(query).all()


def delete_audits(engine: Engine, audit_ids: Sequence[int]) -> None:
    """Delete the audits, with their findings."""
    for batch in batched(audit_ids, AUDITS_PER_TRANSACTION, strict=False):
        with begin_transaction(engine) as connection:
            connection.execute(findings.delete().where(findings.c.audit.in_(batch)))
            connection.execute(audits.delete().where(audits.c.id.in_(batch)))


def _find_expired_versions(entries: Sequence[ModelEntry], cutoff: datetime) -> set[int]:
    """Return the versions that were trained, and if ever in use were also superseded, before `cutoff`."""
    promotion_times = [entry.promoted_at for entry in entries if entry.promoted_at and entry.promoted_at < cutoff]
    last_promotion = max(promotion_times, default=None)
    return {
        entry.version
        for entry in entries
        if entry.pruned_at is None
        and entry.trained_at < cutoff
        and (entry.promoted_at is None or (last_promotion is not None and entry.promoted_at < last_promotion))
    }


def _find_gate_and_rollback_versions(entries: Sequence[ModelEntry]) -> set[int]:
    """Return the newest version, the one in use with its rollback targets, and every possible drift baseline."""
    entries_by_version = {entry.version: entry for entry in entries}
    versions = {entries[-1].version}
    for entry in entries:
        predecessor = entries_by_version.get(entry.replaced_version or 0)
        if entry.approved_by or (entry.promoted_at and (predecessor is None or predecessor.sensors != entry.sensors)):
            versions.add(entry.version)
    target = next((entry for entry in entries if entry.status == "in use"), None)
    for _ in range(1 + RETAINED_ROLLBACK_COUNT):
        if target:
            versions.add(target.version)
            target = entries_by_version.get(target.replaced_version or 0)
    return versions


def _find_episode_versions(connection: Connection, asset: str) -> set[int]:
    """Return the versions that scored an episode which is open or labelled, or whose readings are stored."""
    stored_windows = connection.execute(sql.select(windows.c.started, windows.c.ended).filter_by(asset=asset)).all()
    query = sql.select(*episodes.c["model", "started", "ended", "label"]).filter_by(asset=asset)
    return {
        episode.model
        for episode in connection.execute(query)
        if episode.ended is None
        or episode.label
        or any(
            started <= to_timestamp(episode.ended) and ended > to_timestamp(episode.started)
            for started, ended in stored_windows
        )
    }
