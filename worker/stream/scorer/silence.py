"""Raises and clears `silence` alerts, and evicts assets that no longer send to a partition.

Outages are grouped in SQL (outages.py). While the database is unavailable, each scorer groups its own assets.
"""

from collections import Counter
from typing import NamedTuple

from worker.monitoring.model import Model
from worker.monitoring.scoring.step import CloseEvent, IdleEvent, get_adaptive_silence_timeout, get_silence_timeout
from worker.readings import SECOND
from worker.settings import Settings
from worker.stream.scorer.outages import (
    CLEARED_SUMMARY,
    MIN_GROUP_SIZE,
    OverdueAsset,
    SilenceReport,
    SilenceSnapshot,
    build_outage_alerts,
    get_max_member_bytes,
)
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.processor import BatchProcessor
from worker.stream.scorer.source_tracker import DisconnectedAssets

EVICTION_TIMEOUT_SECONDS = 3600  # An asset without a model is evicted after being idle for this long.
MIN_OVERDUE_SECONDS = 3  # An asset times out no sooner after it is overdue, so that all workers' reports are in SQL.
DATABASE_TIMEOUT_SECONDS = 10  # After an asset has timed out, until the scorer decides without the database.


class SilenceCandidate(NamedTuple):
    """An asset that has used at least half of its silence timeout, and that no alert covers yet."""

    state: PartitionState
    overdue: OverdueAsset
    seconds_past_timeout: float


def check_silences(processor: BatchProcessor, states: list[PartitionState], snapshot: SilenceSnapshot) -> SilenceReport:
    """Flush, evict or raise `silence` for the idle assets of those `states` that wait for no model."""
    open_alert_ids = {alert.id for state in states for alert in state.ledger.open_alerts}
    report = SilenceReport(get_max_member_bytes(processor.settings))
    candidates: dict[str, SilenceCandidate] = {}
    for state in states:
        if state.awaited_assets:
            continue
        for asset in _list_assets_to_check(processor.settings, state, snapshot):
            checkpoint = state.assets[asset]
            model = _check_idle_asset(processor, state, asset, snapshot, report)
            watermark = checkpoint.state.watermark
            row = snapshot.overdue_assets.get(asset)
            if not (model or row):
                continue
            is_covered = checkpoint.group_silence_id in open_alert_ids or checkpoint.state.is_silent
            can_be_silent = asset in state.assets and not is_covered and not checkpoint.state.overrides.suspended
            if row and not (can_be_silent and row.watermark == watermark):
                report.withdrawn_assets[asset] = row.watermark
                row = None
            if not can_be_silent or watermark is None:
                continue
            seconds_past_timeout = _get_seconds_past_timeout(processor, state, asset, model) if model else None
            has_timed_out = seconds_past_timeout is not None and seconds_past_timeout > 0
            overdue = OverdueAsset(watermark, has_timed_out, _is_time_stalled(state, asset))
            # A stored asset stays overdue after a restart, which resets the timers.
            if row or seconds_past_timeout is not None:
                report.overdue_assets[asset] = overdue
            if seconds_past_timeout is not None and not (row and row.outage):
                candidates[asset] = SilenceCandidate(state, overdue, seconds_past_timeout)
    for asset in _raise_silences(processor, states, candidates, snapshot):
        report.withdrawn_assets[asset] = report.overdue_assets.pop(asset).watermark
    return report


def hold_silence_timers(states: list[PartitionState], disconnected_assets: DisconnectedAssets) -> None:
    """Keep `disconnected_assets` from timing out. Call it after each progress update.

    A connection's `input` alert restarts the timers. An interruption only pauses them, so that frequent ones hide no
    silence.
    """
    for state in states:
        partition = state.partition
        for asset in disconnected_assets.interrupted & state.assets.keys():
            resumed_at = state.last_progress_at.get(asset, 0.0) + partition.last_caught_up_seconds
            state.last_progress_at[asset] = min(resumed_at, partition.caught_up_seconds)
        for asset in disconnected_assets.reported & state.assets.keys():
            state.last_progress_at[asset] = partition.caught_up_seconds


def clear_group_silences(processor: BatchProcessor, states: list[PartitionState]) -> None:
    """Clear each of the scorer's own groups that at least half of its assets have left. The rest get new alerts.

    `states` must be all the assigned partitions: assets that are still being restored would appear to have left.
    """
    group_alerts = [(state, alert) for state in states for alert in state.ledger.open_alerts if alert.kind == "silence"]
    if not group_alerts:
        return
    member_counts = Counter(checkpoint.group_silence_id for state in states for checkpoint in state.assets.values())
    for state, alert in group_alerts:
        if 2 * member_counts[alert.id] <= len(alert.assets):
            processor.output.alerts.append(state.clear_open_alert(alert, CLEARED_SUMMARY))


def _list_assets_to_check(settings: Settings, state: PartitionState, snapshot: SilenceSnapshot) -> list[str]:
    """Return all assets but those whose latest message and progress are too recent for any timeout."""
    min_timeout_seconds = get_silence_timeout(0, settings.alerting) / SECOND
    cutoff_seconds = state.partition.caught_up_seconds - min(min_timeout_seconds / 2, settings.inputs.assembly.lateness)
    last_message_at = state.last_message_at
    last_progress_at = state.last_progress_at
    return [
        asset
        for asset, checkpoint in state.assets.items()
        if last_progress_at.get(asset, 0.0) <= cutoff_seconds
        or last_message_at.get(asset, 0.0) <= cutoff_seconds
        or checkpoint.reorder.times
        or asset in snapshot.overdue_assets
    ]


def _check_idle_asset(
    processor: BatchProcessor, state: PartitionState, asset: str, snapshot: SilenceSnapshot, report: SilenceReport
) -> Model | None:
    """Flush or evict the asset as needed. Returns its model if it has used half of the model's silence timeout."""
    idle_seconds = state.get_idle_seconds(asset)
    if idle_seconds:
        processor.flush_incomplete_rows(state, asset)
    model = processor.models.get(asset)
    if model is None:
        if idle_seconds > EVICTION_TIMEOUT_SECONDS:
            _evict_asset(processor, state, asset, "it has no model, and no readings")
        return None
    watermark = state.assets[asset].state.watermark
    timeout = get_silence_timeout(model, processor.settings.alerting)
    if watermark is None or 2 * state.get_stalled_seconds(asset) * SECOND < timeout:
        return None
    report.stalled_assets.append(asset)
    if snapshot.latest_timestamps.get(asset, watermark) > watermark and not _is_time_stalled(state, asset):
        _evict_asset(processor, state, asset, "its readings now come through another partition")
    return model


def _get_seconds_past_timeout(
    processor: BatchProcessor, state: PartitionState, asset: str, model: Model
) -> float | None:
    """Return the time since the asset's timeout, which is negative before it, or None before half of the timeout."""
    timeout = get_adaptive_silence_timeout(model, state.assets[asset].state, processor.settings.alerting)
    half_timeout_seconds = timeout / SECOND / 2
    overdue_seconds = state.get_stalled_seconds(asset) - half_timeout_seconds
    return None if overdue_seconds < 0 else overdue_seconds - max(half_timeout_seconds, MIN_OVERDUE_SECONDS)


def _is_time_stalled(state: PartitionState, asset: str) -> bool:
    """Return whether the asset's messages have kept arriving since its timestamps stopped advancing."""
    return 2 * state.get_idle_seconds(asset) < state.get_stalled_seconds(asset)


def _evict_asset(processor: BatchProcessor, state: PartitionState, asset: str, reason: str) -> None:
    processor.apply_event(state, asset, CloseEvent(reason))
    state.remove_asset(asset)


def _raise_silences(
    processor: BatchProcessor,
    states: list[PartitionState],
    candidates: dict[str, SilenceCandidate],
    snapshot: SilenceSnapshot,
) -> list[str]:
    """Raise the alerts that SQL will not raise, and return the assets that they cover."""
    is_database_late = any(
        candidate.seconds_past_timeout > DATABASE_TIMEOUT_SECONDS for candidate in candidates.values()
    )
    if is_database_late and len(candidates) >= MIN_GROUP_SIZE:
        # A ledger is one Kafka message, so it holds at most one list of members.
        for state in states:
            if all(alert.kind != "silence" for alert in state.ledger.open_alerts):
                return _raise_group_silence(processor, state, candidates)
    is_too_few_to_group = max(len(candidates), snapshot.candidate_count) < MIN_GROUP_SIZE
    if not (is_database_late or is_too_few_to_group):
        return []
    timed_out_assets = [asset for asset, candidate in candidates.items() if candidate.overdue.has_timed_out]
    for asset in timed_out_assets:
        state, overdue, _ = candidates[asset]
        event = IdleEvent(
            elapsed=int(state.get_stalled_seconds(asset) * SECOND),
            is_time_stalled=overdue.is_time_stalled,
            silence_key=str(state.assets[asset].resume_count or ""),
        )
        processor.apply_event(state, asset, event)
    return timed_out_assets


def _raise_group_silence(
    processor: BatchProcessor, ledger_state: PartitionState, candidates: dict[str, SilenceCandidate]
) -> list[str]:
    members = {asset: candidate.overdue for asset, candidate in candidates.items()}
    alert = next(build_outage_alerts(members, get_max_member_bytes(processor.settings)))
    for asset in alert.assets:
        state = candidates[asset].state
        state.assets[asset].group_silence_id = alert.id
        state.dirty_names.add(asset)
    ledger_state.add_open_alert(alert)
    processor.output.alerts.append(alert)
    return list(alert.assets)
