"""The scorer: consumes readings, and produces scores, alerts, dead letters and state in one transaction."""

import math
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import structlog
from confluent_kafka import Message
from msgspec.structs import replace

from worker.inputs.decoding.decoder import DecodedBatch
from worker.monitoring.messages import OUTCOME_REASONS, OUTCOME_STATUSES
from worker.readings import get_current_timestamp
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.kafka.consumer import IDLE_TIMEOUT_SECONDS, LINGER_SECONDS, OFFSET_HEARTBEAT_SECONDS
from worker.stream.kafka.errors import CommitRejectedError
from worker.stream.leader.tasks import LeaderTasks, get_leader_partition
from worker.stream.scorer.assignment import PartitionAssignment, ScorerBatch
from worker.stream.scorer.connections import ScorerConnections, open_connections
from worker.stream.scorer.dead_letters import DeadLetterTracker
from worker.stream.scorer.log_replay import replay_log
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.processor import BatchProcessor
from worker.stream.scorer.repartition import collect_sources, merge_partitions, read_sources
from worker.stream.scorer.resources import ScorerResources
from worker.stream.scorer.roles import ScorerRole
from worker.stream.scorer.silence import check_silences, clear_group_silences, hold_silence_timers
from worker.stream.scorer.state_log import compute_rows_per_checkpoint
from worker.stream.scorer.transaction import BatchOutput, commit_output
from worker.stream.state_records import LEDGER_NAME

log = structlog.get_logger()

PERIODIC_INTERVAL_SECONDS = 1.0  # Between checks of the commands, the outbox and the idle assets.
INPUT_PROGRESS_TIMEOUT_SECONDS = 3 * PERIODIC_INTERVAL_SECONDS
MAX_BACKLOG_WAIT_SECONDS = 120.0  # Readings wait at most this long for those in another worker's backlog.
BUSY_FETCH_TIMEOUT_SECONDS = 0.02

# A transaction has the fixed cost of hundreds of readings, so a larger fleet collects its batches for longer.
SMALL_FLEET_ASSET_COUNT = 10
LINGER_SECONDS_PER_ASSET = 0.005  # For each further asset.
MAX_LINGER_SECONDS = 0.5

# A message can hold one reading or thousands, so the batch size adapts to stay well within the transaction timeout.
INITIAL_BATCH_SIZE = 64  # messages
MAX_BATCH_SIZE = 100_000
FAST_BATCH_SECONDS = 1.5  # A full batch that is faster doubles the size.
SLOW_BATCH_SECONDS = 4.5  # A batch that is slower halves it.


class Scorer:
    """A Job that scores the topics of `role`. It owns `connections`. `clock` returns monotonic seconds."""

    def __init__(
        self,
        settings: Settings,
        role: ScorerRole,
        connections: ScorerConnections,
        resources: ScorerResources,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.batch_size = min(INITIAL_BATCH_SIZE, resources.batch_sizes.get(role.name, INITIAL_BATCH_SIZE))
        self._settings = settings
        self._role = role
        self._connections = connections
        self._resources = resources
        self._clock = clock
        self._consumer = connections.consumer
        self._command_log = connections.command_log
        self._assignment = PartitionAssignment(role.name, settings.inputs.limits.assets, connections, resources)
        self._leader_tasks = LeaderTasks(self._command_log, resources.outbox_reader, connections.start_stale_scan)
        self._dead_letters = DeadLetterTracker(settings.topics.dead_letter_bytes, clock)
        self._fetched_count = 0
        self._fetched_at = 0.0
        self._heartbeat_at = clock()
        self._overrides_version: tuple[int, int, int] | None = None

    @property
    def is_ready(self) -> bool:
        return self._assignment.is_ready and not self._consumer.is_topic_missing

    @property
    def linger_seconds(self) -> float:
        """How long a batch collects messages after its first. A full batch does not wait."""
        asset_count = sum(len(state.assets) for state in self._assignment.active_states)
        linger_seconds = LINGER_SECONDS_PER_ASSET * (asset_count - SMALL_FLEET_ASSET_COUNT)
        return min(max(linger_seconds, LINGER_SECONDS), MAX_LINGER_SECONDS)

    def poll(self) -> ScorerBatch | None:
        """Return the next batch. It is empty rather than None when only the periodic tasks are due."""
        self._assignment.update_partitions()
        is_idle = self._assignment.is_ready and not self._consumer.has_pending_messages
        timeout_seconds = IDLE_TIMEOUT_SECONDS if is_idle else BUSY_FETCH_TIMEOUT_SECONDS
        self._fetched_count = self._consumer.fetch_messages(timeout_seconds, self.linger_seconds, self.batch_size)
        self._fetched_at = self._clock()
        batch = self._assignment.select_batch(self._detect_repartition)
        if not self._are_periodic_tasks_due():
            return batch or None
        self._command_log.refresh()
        self._connections.producer.poll(0)
        return batch

    def process(self, batch: ScorerBatch) -> BatchOutput:
        """Score `batch`, and advance the state in memory. A partition that must wait for a model keeps its messages."""
        decoded_batches = {state: self._decode_messages(state, messages) for state, messages in batch}
        rejected_assets = self._assignment.admit_assets(
            {state: {block.asset for block in decoded.keyed} for state, decoded in decoded_batches.items()}
        )
        batch = [(state, messages) for state, messages in batch if not state.awaited_assets]

        snapshot = self._resources.model_cache.snapshot  # Read after admission, which may have loaded models.
        processor = BatchProcessor(self._settings, snapshot, self._command_log.overrides)
        for state in self._assignment.active_states:
            replay_log(processor, state)
        self._apply_changed_overrides(processor, snapshot.generation)
        for state, messages in batch:
            self._process_partition(processor, state, messages, decoded_batches[state], rejected_assets)
        processor.score_queued_readings()
        unkeyed_blocks = {"{}/{}".format(*state.partition.key): decoded_batches[state].unkeyed for state, _ in batch}
        processor.output.repartitioned_blocks = merge_partitions(unkeyed_blocks.values())
        processor.output.repartition_sources = collect_sources(unkeyed_blocks)
        if self._are_periodic_tasks_due():
            self._run_periodic_tasks(processor)
        self._finalize_output(processor.output)
        return processor.output

    def commit(self, result: BatchOutput) -> None:
        try:
            if result.dirty_states:
                commit_output(self._settings, self._connections.producer, self._consumer.client, result)
                _record_output_metrics(result)
        except CommitRejectedError as error:
            # The consumer must survive: only its rejoin starts the rebalance's second round.
            log.warning("restarting from the last commit", agent=self._role.name, problem=str(error))
            self._connections.discard_transaction()
        finally:
            self._adapt_batch_size()

    def close(self) -> None:
        self._connections.close()

    def _adapt_batch_size(self) -> None:
        elapsed_seconds = self._clock() - self._fetched_at
        if elapsed_seconds > SLOW_BATCH_SECONDS and self._fetched_count:
            self.batch_size = max(1, self._fetched_count // 2)  # A byte limit may have ended the fetch early.
        elif elapsed_seconds < FAST_BATCH_SECONDS and self._fetched_count == self.batch_size:
            self.batch_size = min(MAX_BATCH_SIZE, 2 * self.batch_size)
        self._resources.batch_sizes[self._role.name] = self.batch_size

    def _decode_messages(self, state: PartitionState, messages: list[Message]) -> DecodedBatch:
        decoded = self._role.decode_messages(state.partition.topic, messages)
        if not self._role.is_partitioned_by_key:
            decoded = DecodedBatch([], decoded.keyed + decoded.unkeyed, decoded.rejected)
        if decoded.keyed or decoded.unkeyed:
            state.needs_repartition = bool(decoded.unkeyed)
        return decoded

    def _detect_repartition(self, state: PartitionState) -> bool | None:
        if state.needs_repartition is None and state.partition.pending:
            self._decode_messages(state, state.partition.pending[:1])
        return state.needs_repartition

    def _apply_changed_overrides(self, processor: BatchProcessor, model_generation: int) -> None:
        """Recompute every asset's overrides if a command, a model or the assignment has changed."""
        version = (len(self._command_log.commands), model_generation, self._assignment.generation)
        if version != self._overrides_version:
            self._overrides_version = version
            for state in self._assignment.active_states:
                for asset in state.assets:
                    processor.apply_overrides(state, asset)

    def _process_partition(
        self,
        processor: BatchProcessor,
        state: PartitionState,
        messages: list[Message],
        decoded: DecodedBatch,
        rejected_assets: set[str],
    ) -> None:
        output = processor.output
        sources = {} if self._role.reads_sensor_topics else read_sources(messages)
        for block in decoded.keyed:
            if block.asset not in rejected_assets:
                processor.queue_block(state, block, sources.get(block.asset))
        rejections = [(messages[index], reason) for index, reason in decoded.rejected]
        if rejected_assets:
            reason = f"this worker already has {self._settings.inputs.limits.assets} assets: see inputs.limits.assets"
            rejected_keys = {asset.encode() for asset in rejected_assets}  # The key of a keyed message is its asset.
            rejections += [(message, reason) for message in messages if message.key() in rejected_keys]
        self._dead_letters.add_rejections(state, rejections, output)
        output.oldest_message_seconds = min(output.oldest_message_seconds, messages[0].timestamp()[1] / 1000)
        state.mark_processed(messages)

    def _are_periodic_tasks_due(self) -> bool:
        return self._clock() - self._consumer.progress_updated_at >= PERIODIC_INTERVAL_SECONDS

    def _run_periodic_tasks(self, processor: BatchProcessor) -> None:
        name = self._role.name
        self._update_progress()

        restored_states = self._assignment.restored_states
        if self._clock() - self._heartbeat_at >= OFFSET_HEARTBEAT_SECONDS:
            self._heartbeat_at = self._clock()
            for state in restored_states:
                state.is_offset_dirty = True
        if self._assignment.is_ready:
            clear_group_silences(processor, restored_states)
        hold_silence_timers(restored_states, self._role.fetch_disconnected_assets())
        outages = self._resources.outages
        outages.set_request(name, check_silences(processor, restored_states, outages.snapshot))
        self._assignment.update_model_request()

        active_states = self._assignment.active_states
        self._dead_letters.update_flood_alert(active_states, processor.output)
        leader_partition = get_leader_partition(self._settings)
        for state in active_states:
            if state.partition.key == leader_partition:
                self._run_leader_tasks(state, processor.output)

        asset_states = [checkpoint.state for state in active_states for checkpoint in state.assets.values()]
        metrics.ASSETS.labels(name).set(len(asset_states))
        metrics.OPEN_EPISODES.labels(name).set(sum(len(asset_state.open_episodes) for asset_state in asset_states))

    def _update_progress(self) -> None:
        input_progress = self._resources.input_progress
        if self._role.reads_sensor_topics:
            self._consumer.update_progress()
            if self._consumer.is_caught_up:
                input_progress.caught_up_at = self._clock()
        else:
            # Readings that are not repartitioned yet are a backlog, and must not count as silence.
            is_upstream_caught_up = self._clock() - input_progress.caught_up_at < INPUT_PROGRESS_TIMEOUT_SECONDS
            self._consumer.update_progress(is_upstream_caught_up)
            backlog_since = input_progress.group_backlog_since
            has_backlog = backlog_since is not None and self._clock() - backlog_since < MAX_BACKLOG_WAIT_SECONDS
            for state in self._assignment.restored_states:
                if has_backlog:
                    state.upstream_backlog_at = state.partition.caught_up_seconds
                elif backlog_since is not None:
                    state.upstream_backlog_at = -math.inf

    def _run_leader_tasks(self, state: PartitionState, output: BatchOutput) -> None:
        alerts, stale_records = self._leader_tasks.collect_output(state.ledger, state.partition.caught_up_seconds)
        if alerts or stale_records:
            output.alerts += alerts
            output.stale_records += stale_records
            state.dirty_names.add(LEDGER_NAME)

    def _finalize_output(self, output: BatchOutput) -> None:
        """Add the loss notices, set each alert's `muted` and `similar` fields, and list the states to commit."""
        states = self._assignment.restored_states
        for state in states:
            if state.loss_notice:
                output.alerts.append(state.loss_notice)
                state.loss_notice = None
        now = get_current_timestamp()
        overrides = self._command_log.overrides
        output.alerts = [
            replace(
                alert,
                muted=overrides.get_mute_reason(alert, now),
                similar=overrides.labelled_episodes.find_similar(alert),
            )
            for alert in output.alerts
        ]
        output.dirty_states = [state for state in states if state.is_offset_dirty or state.dirty_names]
        output.rows_per_checkpoint = compute_rows_per_checkpoint(sum(len(state.assets) for state in states))


def create_scorer(settings: Settings, role: ScorerRole, instance: str, resources: ScorerResources) -> Scorer:
    """Return a scorer that is connected to Kafka as the worker `instance`."""
    return Scorer(settings, role, open_connections(settings, role, instance), resources)


def _record_output_metrics(output: BatchOutput) -> None:
    if output.scores:
        outcome_counts = np.bincount(np.concatenate([batch.rows.outcome for batch in output.scores]))
        for outcome in np.flatnonzero(outcome_counts):
            counter = metrics.READINGS.labels(OUTCOME_STATUSES[outcome], OUTCOME_REASONS[outcome] or "")
            counter.inc(outcome_counts[outcome])
        metrics.LATENCY.observe(max(0.0, time.time() - output.oldest_message_seconds))
    for (kind, event), count in Counter((alert.kind, alert.event) for alert in output.alerts).items():
        metrics.ALERTS.labels(kind, event).inc(count)
    metrics.DEAD_LETTERS.inc(len(output.dead_letters))
