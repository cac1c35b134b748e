"""Auditing stored readings: lease a window, run FOLOF, reconcile with the scorer's results, and store a revision."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import batched

import structlog
from msgspec.structs import replace

from worker.errors import FatalError, InvalidInputError, TransientError
from worker.monitoring.auditing import reconciliation
from worker.monitoring.auditing.audit import audit_window
from worker.monitoring.auditing.records import AuditResult, WindowContext
from worker.monitoring.auditing.windows import get_window_length, list_preceding_windows
from worker.monitoring.model import Model
from worker.monitoring.overrides import OverrideRegistry
from worker.readings import Readings, TimeRange, get_current_timestamp
from worker.store import Engine, actions, audit_episodes, audit_status, audits, blocks, leases, models, readings
from worker.store.audits import AuditSummary, WindowAudit
from worker.store.blocks import RecordRun, StoredReadings
from worker.store.leases import Lease
from worker.store.readings import ALL_TIME, BlockCompaction, StoredBlock

__all__ = ["AuditSummary", "audit_due_windows", "audit_time_range", "count_pending_windows", "reaudit_windows"]

log = structlog.get_logger()

MIN_MEAN_BLOCK_READINGS = 200  # a window whose blocks are smaller on average is compacted into one block
MAX_RANGE_READINGS = 2_000_000
WINDOWS_PER_TRANSACTION = 25
PENDING_IDLE_SECONDS = 600

_load_cached_model = lru_cache(maxsize=64)(models.load_model)


def audit_due_windows(
    engine: Engine,
    owner: str,
    now: int,
    idle_seconds: float,
    limit: int = 50,
    local_assets: Collection[str] | None = None,
) -> list[AuditSummary]:
    """Audit up to `limit` closed windows under leases held by `owner`, and update the episodes' audit status.

    A window also closes after `idle_seconds` without a new reading; 0 closes every window. If `local_assets` is given,
    the windows of other assets are audited only after `leases.TAKEOVER_DELAY`.
    """
    audit_status.update_audit_status(engine)
    acquired_leases = leases.acquire_due_leases(engine, owner, now, idle_seconds, limit, local_assets)
    return _audit_and_save(engine, acquired_leases, now) if acquired_leases else []


def reaudit_windows(engine: Engine, asset: str, time_range: TimeRange = ALL_TIME) -> list[AuditSummary]:
    """Store a new revision for each window, open or closed, that overlaps `time_range`.

    Raises InvalidInputError if there is none.
    """
    acquired_leases = leases.acquire_range_leases(engine, "rerun", get_current_timestamp(), asset, time_range)
    if not acquired_leases:
        raise InvalidInputError(f"no readings of {asset} are stored for that time")
    return _audit_and_save(engine, acquired_leases, get_current_timestamp())


def audit_time_range(engine: Engine, asset: str, time_range: TimeRange = ALL_TIME) -> tuple[Readings, AuditResult]:
    """Audit `time_range` as one window against the model in use, storing nothing. Returns the input and the result.

    Raises InvalidInputError if the range has no readings or more than MAX_RANGE_READINGS.
    """
    if readings.count_readings(engine, asset, time_range) > MAX_RANGE_READINGS:
        raise InvalidInputError(f"that range has over {MAX_RANGE_READINGS:,} readings of {asset}: choose a shorter one")
    stored = readings.load_readings(engine, asset, time_range)
    model = models.load_model_in_use(engine, asset)
    if not len(stored.readings):
        raise InvalidInputError(f"no readings of {asset} are stored for that time")
    window = reconciliation.select_auditable_readings(stored.get_valid_readings(), stored.results["outcome"], model, ())
    length = get_window_length(model.sample_interval if model else None)
    start = int(stored.readings.times[0]) // length * length
    return window, _audit_in_context(engine, window, model, TimeRange(start, start + length))


def count_pending_windows(engine: Engine) -> int:
    """Count the closed windows that have unaudited readings."""
    return leases.count_due_windows(engine, get_current_timestamp(), PENDING_IDLE_SECONDS)


def _audit_and_save(engine: Engine, acquired_leases: Sequence[Lease], now: int) -> list[AuditSummary]:
    registry = actions.load_overrides(engine)
    summaries = []
    for batch in batched(acquired_leases, WINDOWS_PER_TRANSACTION, strict=False):
        window_audits = [_audit_leased_window(engine, lease, registry) for lease in batch]
        summaries += audits.save_audits(engine, window_audits, now)
    return summaries


def _audit_leased_window(engine: Engine, lease: Lease, registry: OverrideRegistry) -> WindowAudit:
    """Audit a window. One that fails is reported with no audited readings, so that it does not block the others."""
    stored_blocks = readings.load_window_blocks(engine, lease.window)
    try:
        return _audit_blocks(engine, lease, stored_blocks, registry)
    except TransientError, FatalError:
        raise
    except Exception as error:
        log.error("window not audited", asset=lease.window.asset, problem=repr(error))
        reading_count = sum(block.reading_count for block in stored_blocks)
        return WindowAudit(lease, reading_count, AuditResult(lease.window.asset, reading_count))


def _audit_blocks(
    engine: Engine, lease: Lease, stored_blocks: Sequence[StoredBlock], registry: OverrideRegistry
) -> WindowAudit:
    """Audit a window's blocks against the model that scored its last reading."""
    asset = lease.window.asset
    runs = blocks.decompress_blocks(stored_blocks)
    stored = blocks.merge_runs(asset, runs)
    outcomes = stored.results["outcome"]
    model_version = int(stored.results["model"][-1])
    model = _load_cached_model(engine, asset, model_version) if model_version else None
    overrides = registry.get_scoring_overrides(asset, model.approved_at if model else None)
    window = reconciliation.select_auditable_readings(
        stored.get_valid_readings(), outcomes, model, overrides.ignored_sensors
    )
    window_range = TimeRange(lease.window.started, lease.window.ended)
    result = _audit_in_context(engine, window, model, window_range)
    episode_ranges = audit_episodes.list_episode_ranges(engine, asset, window_range) if result.findings else []
    missed_findings = reconciliation.find_missed_findings(
        result.findings, stored.readings.times, stored.results["alarm"], episode_ranges
    )
    alert = None
    if model and not overrides.suspended:
        alert = reconciliation.build_missed_alert(asset, lease.window.started, model_version, missed_findings)
    return WindowAudit(
        lease,
        reading_count=len(outcomes),
        result=replace(result, diagnostics=None),
        model_version=model_version or None,
        late_count=int(reconciliation.match_outcomes(outcomes, ["late"]).sum()),
        missed_findings=missed_findings,
        alert=alert,
        compaction=_plan_compaction(stored_blocks, runs, stored),
    )


def _audit_in_context(engine: Engine, window: Readings, model: Model | None, window_range: TimeRange) -> AuditResult:
    """Audit `window`, allowing for the levels of the windows before `window_range`, and for open drifts."""

    def load_context(model: Model) -> WindowContext:
        preceding_windows = []
        for time_range in list_preceding_windows(window_range):
            # An unreadable window is reported by its own audit.
            with suppress(InvalidInputError):
                if len((stored := readings.load_readings(engine, window.asset, time_range)).readings):
                    outcomes = stored.results["outcome"]
                    preceding_windows.append(
                        reconciliation.select_auditable_readings(stored.get_valid_readings(), outcomes, model, ())
                    )
        offsets = audit_episodes.get_drift_offsets(engine, window.asset, window_range.start, model.last_time)
        return WindowContext(preceding_windows, offsets)

    return audit_window(window, model, load_context)


def _plan_compaction(
    stored_blocks: Sequence[StoredBlock], runs: Sequence[RecordRun], stored: StoredReadings
) -> BlockCompaction | None:
    """Return one block to replace several small ones, unless merging their runs dropped a sensor."""
    block_count = len(stored_blocks)
    is_fragmented = block_count > 1 and len(stored.readings) < MIN_MEAN_BLOCK_READINGS * block_count
    has_all_sensors = {sensor for run in runs for sensor in run.sensors} == set(stored.readings.sensors)
    if not (is_fragmented and has_all_sensors):
        return None
    return BlockCompaction(stored_blocks[0].id, stored_blocks[-1].id, blocks.recompress_readings(stored))
