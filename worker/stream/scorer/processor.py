"""Passes each asset's events to the scoring step, with its model, its state and the operators' overrides."""

from dataclasses import dataclass

import numpy as np

from worker.inputs.assembly import assemble_rows, flush_rows
from worker.monitoring.messages import ScoringOverrides
from worker.monitoring.model import Model
from worker.monitoring.overrides import OverrideRegistry
from worker.monitoring.score_batches import ScoreBatch
from worker.monitoring.scoring.reordering import (
    DEFAULT_MIN_BOUND,
    advance_ordered_streams,
    flush_readings,
    get_reorder_bound,
    reorder_readings,
)
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import (
    MIN_SILENCE_TIMEOUT,
    SILENCE_INTERVAL_COUNT,
    CloseEvent,
    IdleEvent,
    mark_time_stalled,
    run_step,
    run_steps,
)
from worker.readings import SECOND, Readings, Samples
from worker.settings import Settings
from worker.stream.kafka.consumer import MAX_PROGRESS_INTERVAL_SECONDS
from worker.stream.scorer.model_cache import ModelSnapshot
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.repartition import SEVERAL_SOURCES
from worker.stream.scorer.transaction import BatchOutput
from worker.stream.state_records import AssetCheckpoint, InputBuffers
from worker.stream.stream_alerts import build_notice

type AssetEvent = Readings | ScoringOverrides | IdleEvent | CloseEvent

# Another worker may hold some readings of a repartitioned asset, and its backlog takes this long to be detected.
BACKLOG_DETECTION_DELAY = 12 * SECOND
BACKLOG_DRAIN_SECONDS = 2.0  # For the last readings of that backlog to arrive.
MAX_QUEUED_ROW_COUNT = 512  # Enough to amortize the kernel calls. More would only evict the CPU cache.


@dataclass(slots=True)
class QueuedRows:
    state: PartitionState
    checkpoint: AssetCheckpoint
    model: Model | None
    readings: Readings
    needs_reordering: bool = False
    has_changed_buffers: bool = False  # Other than by rows that arrived in order: see `LogEntry.buffers`.


class BatchProcessor:
    """Processes one batch with one model snapshot. Its methods update the partition state and append to `output`."""

    def __init__(self, settings: Settings, snapshot: ModelSnapshot, overrides: OverrideRegistry) -> None:
        self.settings = settings
        self.models = snapshot.models
        self.output = BatchOutput()
        self._overrides = overrides
        self._queue: dict[str, QueuedRows] = {}  # By asset.
        self._queued_row_count = 0

    def queue_block(self, state: PartitionState, block: Readings | Samples, source: str | None = None) -> None:
        """Queue `block`, after assembling samples into rows. A new asset is added to `state`.

        Call `score_queued_readings` after the last block. `source` is where a repartitioned block came from.
        """
        asset = block.asset
        if asset in self._queue or self._queued_row_count >= MAX_QUEUED_ROW_COUNT:
            self.score_queued_readings()
        if (checkpoint := state.assets.get(asset)) is None:
            checkpoint = state.assets[asset] = AssetCheckpoint(AssetState(asset))
            state.dirty_names.add(asset)
            state.reset_silence(asset)
            self.apply_overrides(state, asset)
        state.last_message_at[asset] = state.partition.caught_up_seconds
        if source and checkpoint.source not in (source, SEVERAL_SOURCES):
            checkpoint.source = SEVERAL_SOURCES if checkpoint.source else source
            state.dirty_names.add(asset)
        model = self.models.get(asset)
        if isinstance(block, Samples):
            readings = self._assemble_samples(checkpoint, block)
            queued = QueuedRows(state, checkpoint, model, readings, has_changed_buffers=True)
        else:
            queued = QueuedRows(state, checkpoint, model, block, needs_reordering=True)
        self._queue[asset] = queued
        self._queued_row_count += len(queued.readings.times)

    def score_queued_readings(self) -> None:
        """Reorder the queued rows, run the step on those that are released, and log them."""
        queue = list(self._queue.values())
        self._queue = {}
        self._queued_row_count = 0
        self._reorder_queued_rows([queued for queued in queue if queued.needs_reordering])
        released = []
        for queued in queue:
            self._log_rows(queued)
            if len(queued.readings.times):
                released.append(queued)
                self._check_time_stalled(queued)
        self.output.scores += self.advance_checkpoints(released)

    def flush_incomplete_rows(self, state: PartitionState, asset: str) -> None:
        """Score the rows that wait for tags or for earlier rows, if they have waited for long enough."""
        checkpoint = state.assets[asset]
        if checkpoint.reorder.times:
            self._review_pending_readings(state, asset)
        config = self.settings.inputs.assembly
        overdue_seconds = state.get_idle_seconds(asset) - config.lateness - (config.step or 1)
        if checkpoint.assembly and 0 < overdue_seconds <= MAX_PROGRESS_INTERVAL_SECONDS:
            assembly, readings = flush_rows(checkpoint.assembly, config)
            if len(readings):
                checkpoint.assembly = assembly
                state.dirty_names.add(asset)
                self.apply_event(state, asset, readings)

    def apply_overrides(self, state: PartitionState, asset: str) -> None:
        """Pass the asset's overrides to the step, if they differ from those in its state."""
        model = self.models.get(asset)
        overrides = self._overrides.get_scoring_overrides(asset, model.approved_at if model else None)
        checkpoint = state.assets[asset]
        if overrides == checkpoint.state.overrides:
            return
        if overrides.suspended != checkpoint.state.overrides.suspended:
            if not overrides.suspended:
                checkpoint.resume_count += 1
            state.reset_silence(asset)
        self.apply_event(state, asset, overrides)

    def apply_event(self, state: PartitionState, asset: str, event: AssetEvent) -> None:
        """Run the step on `event`. An IdleEvent that raises no alert leaves the state unchanged."""
        checkpoint = state.assets[asset]
        if isinstance(event, CloseEvent) and checkpoint.reorder.times:
            self._flush_pending_readings(state, asset)
        next_state, scores, alerts = run_step(self.models.get(asset), checkpoint.state, event, self.settings.alerting)
        if scores:
            self.output.scores.append(ScoreBatch.from_scores(scores))
            if next_state.watermark != checkpoint.state.watermark:
                state.reset_silence(asset)
        if alerts or not isinstance(event, IdleEvent):
            checkpoint.state = next_state
            state.dirty_names.add(asset)
        self.output.alerts += alerts

    def advance_checkpoints(self, queue: list[QueuedRows]) -> list[ScoreBatch]:
        """Run the step on each entry, and output the alerts. Returns the scores."""
        requests = [(queued.model, queued.checkpoint.state, queued.readings) for queued in queue]
        next_states, scores, alerts_by_index = run_steps(requests, self.settings.alerting)
        for queued, next_state in zip(queue, next_states, strict=True):
            checkpoint = queued.checkpoint
            if next_state.watermark != checkpoint.state.watermark:
                queued.state.reset_silence(next_state.asset)
            if next_state.model_version != checkpoint.state.model_version:
                queued.state.dirty_names.add(next_state.asset)
            checkpoint.state = next_state
        for index, alerts in sorted(alerts_by_index.items()):
            queue[index].state.dirty_names.add(queue[index].readings.asset)
            self.output.alerts += alerts
        return scores

    def _log_rows(self, queued: QueuedRows) -> None:
        """Add the rows to the partition's log, or mark the checkpoint to be written if that is smaller."""
        checkpoint = queued.checkpoint
        readings = queued.readings
        kernel_state_bytes = len(checkpoint.state.test_states) + len(checkpoint.state.window_state)
        if not queued.model or readings.values.nbytes >= kernel_state_bytes:
            queued.state.dirty_names.add(readings.asset)
            return
        buffers = None
        if queued.has_changed_buffers or readings.sensors != checkpoint.input_sensors:
            checkpoint.input_sensors = readings.sensors
            buffers = InputBuffers(readings.sensors, checkpoint.reorder, checkpoint.assembly)
        queued.state.log.append_entry(readings, buffers)

    def _check_time_stalled(self, queued: QueuedRows) -> None:
        """Uses the default silence timeout, since a shorter one could expire in the middle of a backfill."""
        asset = queued.readings.asset
        stalled_duration = queued.state.get_stalled_seconds(asset) * SECOND
        if stalled_duration < MIN_SILENCE_TIMEOUT or not queued.model:
            return
        if stalled_duration >= SILENCE_INTERVAL_COUNT * queued.model.sample_interval:
            queued.checkpoint.state = mark_time_stalled(queued.checkpoint.state)
            queued.state.dirty_names.add(asset)

    def _reorder_queued_rows(self, queue: list[QueuedRows]) -> None:
        """Replace each entry's readings with those to score now. Streams that are in order share one kernel call."""
        candidates = []
        sample_intervals = []
        remaining = []
        for queued in queue:
            if queued.model and not queued.checkpoint.reorder.times and queued.checkpoint.source != SEVERAL_SOURCES:
                candidates.append(queued)
                sample_intervals.append(queued.model.sample_interval)
            else:
                remaining.append(queued)
        if candidates:
            states = [queued.checkpoint.reorder for queued in candidates]
            results = advance_ordered_streams(
                states, [queued.readings.times for queued in candidates], sample_intervals
            )
            for queued, next_state, is_in_order in zip(candidates, *results, strict=True):
                if is_in_order:
                    queued.checkpoint.reorder = next_state
                else:
                    remaining.append(queued)
        for queued in remaining:
            queued.readings = self._reorder_rows(queued.state, queued.readings)
            queued.has_changed_buffers = True

    def _reorder_rows(self, state: PartitionState, readings: Readings) -> Readings:
        """Return the rows to score now. Those of an asset without a model are not scored, and need no order."""
        asset = readings.asset
        checkpoint = state.assets[asset]
        if (model := self.models.get(asset)) is None:
            return readings
        is_spread = checkpoint.source == SEVERAL_SOURCES
        oldest_time = checkpoint.reorder.oldest_time
        checkpoint.reorder, readings = reorder_readings(
            checkpoint.reorder,
            readings,
            model.sample_interval,
            min_bound=BACKLOG_DETECTION_DELAY if is_spread else DEFAULT_MIN_BOUND,
            is_input_incomplete=is_spread and _has_upstream_backlog(state),
        )
        if checkpoint.reorder.oldest_time != oldest_time:
            state.pending_since[asset] = state.partition.caught_up_seconds
        return readings

    def _review_pending_readings(self, state: PartitionState, asset: str) -> None:
        state.reset_silence(asset)  # They are newer than the watermark.
        checkpoint = state.assets[asset]
        if checkpoint.source and _has_upstream_backlog(state):
            return
        min_bound = BACKLOG_DETECTION_DELAY if checkpoint.source else DEFAULT_MIN_BOUND
        waited_seconds = state.partition.caught_up_seconds - state.pending_since.get(asset, 0.0)
        # In a live stream, the margin lets event time end the wait first, which is deterministic.
        if waited_seconds > get_reorder_bound(checkpoint.reorder, min_bound) / SECOND + MAX_PROGRESS_INTERVAL_SECONDS:
            self._flush_pending_readings(state, asset)
        elif checkpoint.source == SEVERAL_SOURCES:  # Some may have waited only for a backlog, which has ended.
            readings = self._reorder_rows(state, Readings(asset, (), np.empty(0, np.int64), np.empty((0, 0))))
            if len(readings):
                self.apply_event(state, asset, readings)

    def _flush_pending_readings(self, state: PartitionState, asset: str) -> None:
        checkpoint = state.assets[asset]
        model = self.models.get(asset)
        checkpoint.reorder, readings = flush_readings(checkpoint.reorder, asset, model.sample_interval if model else 0)
        self.apply_event(state, asset, readings)

    def _assemble_samples(self, checkpoint: AssetCheckpoint, samples: Samples) -> Readings:
        config = self.settings.inputs
        had_rejected_samples = bool(checkpoint.assembly and checkpoint.assembly.rejected_sample_count)
        checkpoint.assembly, readings = assemble_rows(
            checkpoint.assembly, samples, config.assembly, config.limits.sensors
        )
        if checkpoint.assembly.rejected_sample_count and not had_rejected_samples:
            summary = f"tags past the first {config.limits.sensors} are not read: see inputs.limits.sensors"
            self.output.alerts.append(build_notice(samples.asset, "too many tags", summary))
        return readings


def _has_upstream_backlog(state: PartitionState) -> bool:
    return state.partition.caught_up_seconds - state.upstream_backlog_at < BACKLOG_DRAIN_SECONDS
