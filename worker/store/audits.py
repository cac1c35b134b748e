"""The `audits` and `findings` tables."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.monitoring.auditing.records import AuditResult, Finding
from worker.monitoring.messages import Alert, Tier
from worker.readings import TimeRange, to_datetime, to_timestamp
from worker.store import leases, outbox
from worker.store.audit_status import recompute_audit_status
from worker.store.database import begin_transaction
from worker.store.leases import CompletedLease, Lease
from worker.store.readings import BlockCompaction, compact_blocks
from worker.store.tables import audits, findings


class WindowAudit(msgspec.Struct, frozen=True):
    """The audit of a leased window, reconciled with the scorer's results and not yet stored."""

    lease: Lease
    reading_count: int
    result: AuditResult
    model_version: int | None = None
    late_count: int = 0
    missed_findings: Sequence[Finding] = ()  # those for which the scorer raised no episode
    alert: Alert | None = None
    compaction: BlockCompaction | None = None


class AuditSummary(msgspec.Struct, frozen=True):
    """One stored revision of a window's audit. The encoded names are the column names and the `--json` keys."""

    asset: str
    started: int
    ended: int
    revision: int
    reading_count: int = msgspec.field(name="readings")
    audited_count: int = msgspec.field(name="audited")  # 0 if the window could not be audited
    finding_count: int = msgspec.field(name="findings")
    missed_count: int = msgspec.field(name="missed")
    tier: Tier | None
    summary: str  # of the worst finding, or empty


def save_audits(engine: Engine, window_audits: Sequence[WindowAudit], now: int) -> list[AuditSummary]:
    """Store each audit as its window's latest revision, in one transaction. Those with a revoked lease are skipped."""
    with begin_transaction(engine, lock_name=outbox.OUTBOX_LOCK) as connection:
        valid_leases = leases.lock_valid_leases(connection, [audit.lease for audit in window_audits])
        valid_audits = [audit for audit in window_audits if audit.lease in valid_leases]
        if not valid_audits:
            return []
        _supersede_revisions(connection, valid_audits)
        summaries = _build_summaries(connection, valid_audits)
        audit_rows = [
            _build_audit_row(audit, summary, now) for audit, summary in zip(valid_audits, summaries, strict=True)
        ]
        insert = audits.insert().returning(audits.c.id, sort_by_parameter_order=True)
        audits_by_id = dict(zip(connection.scalars(insert, audit_rows).all(), valid_audits, strict=True))
        leases.release_leases(
            connection,
            [CompletedLease(audit.lease, audit_id, audit.reading_count) for audit_id, audit in audits_by_id.items()],
        )
        finding_rows = [row for audit_id, audit in audits_by_id.items() for row in _build_finding_rows(audit, audit_id)]
        if finding_rows:
            connection.execute(findings.insert(), finding_rows)
        outbox.enqueue_alerts(connection, [audit.alert for audit in valid_audits if audit.alert])
        for audit in valid_audits:
            if audit.compaction:
                compact_blocks(connection, audit.lease.window, audit.compaction)
        recompute_audit_status(connection, [audit.lease.window for audit in valid_audits])
    return summaries


def list_finding_ranges(engine: Engine, asset: str, min_end_time: int) -> list[tuple[TimeRange, set[str]]]:
    """Return the time range and the sensors of each current finding of `asset` that ends from `min_end_time`."""
    query = (
        sql.select(findings.c.started, findings.c.ended, findings.c.sensors)
        .filter_by(asset=asset, latest=True)
        .where(findings.c.ended >= to_datetime(min_end_time))
    )
    with engine.connect() as connection:
        return [
            (
                TimeRange.from_inclusive(to_timestamp(row.started), to_timestamp(row.ended)),
                {sensor["name"] for sensor in row.sensors},
            )
            for row in connection.execute(query)
        ]


def _supersede_revisions(connection: Connection, window_audits: Sequence[WindowAudit]) -> None:
    audit_ids = [audit.lease.previous_audit_id for audit in window_audits if audit.lease.previous_audit_id]
    if audit_ids:
        connection.execute(audits.update().where(audits.c.id.in_(audit_ids)).values(latest=False))
        connection.execute(findings.update().where(findings.c.audit.in_(audit_ids)).values(latest=False))


def _build_summaries(connection: Connection, window_audits: Sequence[WindowAudit]) -> list[AuditSummary]:
    """Summarize each audit, with the next revision number of its window."""
    keys = [(audit.lease.window.asset, to_datetime(audit.lease.window.started)) for audit in window_audits]
    query = sql.select(audits.c.asset, audits.c.started).where(
        audits.c.asset.in_({asset for asset, _ in keys}),
        audits.c.started.in_({started for _, started in keys}),
    )
    revision_counts = Counter((row.asset, row.started) for row in connection.execute(query))
    summaries = []
    for key, audit in zip(keys, window_audits, strict=True):
        revision_counts[key] += 1
        window = audit.lease.window
        worst_finding = audit.result.worst_finding
        summaries.append(
            AuditSummary(
                asset=window.asset,
                started=window.started,
                ended=window.ended,
                revision=revision_counts[key],
                reading_count=audit.reading_count,
                audited_count=audit.result.audited_count,
                finding_count=len(audit.result.findings),
                missed_count=len(audit.missed_findings),
                tier=worst_finding.tier if worst_finding else None,
                summary=worst_finding.summary if worst_finding else "",
            )
        )
    return summaries


def _build_audit_row(audit: WindowAudit, summary: AuditSummary, now: int) -> dict[str, Any]:
    return {
        "asset": summary.asset,
        "started": to_datetime(summary.started),
        "ended": to_datetime(summary.ended),
        "revision": summary.revision,
        "latest": True,
        "audited_at": to_datetime(now),
        "model": audit.model_version,
        "readings": summary.reading_count,
        "audited": summary.audited_count,
        "late": audit.late_count,
        "clusters": audit.result.cluster_count,
        "candidates": audit.result.candidate_count,
        "threshold": audit.result.threshold or None,
        "findings": summary.finding_count,
        "missed": summary.missed_count,
        "tier": summary.tier,
        "drift": audit.result.drift,
    }


def _build_finding_rows(audit: WindowAudit, audit_id: int) -> list[dict[str, Any]]:
    missed_start_times = {finding.started for finding in audit.missed_findings}
    return [
        {
            "audit": audit_id,
            "latest": True,
            "asset": audit.lease.window.asset,
            "started": to_datetime(finding.started),
            "ended": to_datetime(finding.ended),
            "readings": finding.row_count,
            "factor": finding.factor,
            "tier": finding.tier,
            "status": "missed" if finding.started in missed_start_times else "confirmed",
            "summary": finding.summary,
            "top_sensor": finding.sensors[0].name if finding.sensors else None,
            "sensors": finding.sensors,
        }
        for finding in audit.result.findings
    ]
