"""The scorer's in-memory state for one input partition."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from confluent_kafka import Message

from worker.monitoring.messages import Alert
from worker.stream.kafka.consumer import PartitionBuffer
from worker.stream.scorer.state_log import StateLog
from worker.stream.state_records import (
    LEDGER_NAME,
    AssetCheckpoint,
    InputPosition,
    PartitionLedger,
    encode_state_record,
    format_log_key,
    format_state_key,
)
from worker.stream.stream_alerts import build_cleared_alert


@dataclass(eq=False)
class PartitionState:
    """`assets`, `log` and `ledger` are stored in `state_partition` of the state topic. The rest is transient."""

    partition: PartitionBuffer
    state_partition: int
    topic_partition_count: int  # Of the input topic.
    assets: dict[str, AssetCheckpoint] = field(default_factory=dict)
    log: StateLog = field(default_factory=StateLog)
    ledger: PartitionLedger = field(default_factory=PartitionLedger)
    start_offset: int = 0  # The input offset that matches the restored state.
    loss_notice: Alert | None = None  # Not yet published: retention deleted unread messages.
    is_offset_dirty: bool = True
    dirty_names: set[str] = field(default_factory=set)  # The assets, or LEDGER_NAME, whose records are not written.
    awaited_assets: set[str] = field(default_factory=set)  # The partition is paused until their models have loaded.
    needs_repartition: bool | None = None  # Its assets also arrive on other partitions. None before the first message.
    upstream_backlog_at: float = 0.0  # Its `caught_up_seconds` when a backlog last awaited repartitioning.
    # The partition's `caught_up_seconds` at each asset's last message, and when its watermark last advanced.
    last_message_at: dict[str, float] = field(default_factory=dict)
    last_progress_at: dict[str, float] = field(default_factory=dict)
    pending_since: dict[str, float] = field(default_factory=dict)  # When its oldest pending reading became the oldest.

    def mark_processed(self, messages: list[Message]) -> None:
        """Advance the partition and the ledger past `messages`, which are its first pending ones."""
        self.ledger.last_message = InputPosition(messages[-1].offset() or 0, messages[-1].timestamp()[1])
        self.dirty_names.add(LEDGER_NAME)
        self.partition.mark_processed(len(messages))

    def get_idle_seconds(self, asset: str) -> float:
        """Return how long the partition has been caught up without a message of `asset`."""
        return self.partition.caught_up_seconds - self.last_message_at.get(asset, 0.0)

    def get_stalled_seconds(self, asset: str) -> float:
        """Return how long it has been caught up without a newer timestamp, so that a stuck clock counts as silence."""
        return self.partition.caught_up_seconds - self.last_progress_at.get(asset, 0.0)

    def reset_silence(self, asset: str) -> None:
        """Restart the asset's silence timer, and remove it from its group silence."""
        self.assets[asset].group_silence_id = None
        self.last_progress_at[asset] = self.partition.caught_up_seconds

    def add_open_alert(self, alert: Alert) -> None:
        self.ledger.open_alerts.append(alert)
        self.dirty_names.add(LEDGER_NAME)

    def clear_open_alert(self, alert: Alert, summary: str) -> Alert:
        """Remove `alert` from the ledger, and return the `cleared` alert to publish."""
        self.ledger.open_alerts.remove(alert)
        self.dirty_names.add(LEDGER_NAME)
        return build_cleared_alert(alert, summary)

    def remove_asset(self, asset: str) -> None:
        del self.assets[asset]
        self.last_message_at.pop(asset, None)
        self.last_progress_at.pop(asset, None)
        self.pending_since.pop(asset, None)
        self.dirty_names.add(asset)

    def drain_dirty_records(self, rows_per_checkpoint: int) -> Iterator[tuple[str, bytes | None]]:
        """Yield the key and value (None for a tombstone) of each dirty record, and then mark the state clean."""
        topic, number = self.partition.key
        now_seconds = self.partition.caught_up_seconds
        for sequence, value in self.log.drain_records(self.dirty_names, rows_per_checkpoint, now_seconds):
            yield format_log_key(topic, number, sequence), value
        for name in self.dirty_names:
            record = self.ledger if name == LEDGER_NAME else self.assets.get(name)
            if isinstance(record, AssetCheckpoint):
                record.log_sequence = self.log.next_sequence
            yield format_state_key(topic, number, name), None if record is None else encode_state_record(record)
        self.dirty_names = set()
        self.is_offset_dirty = False
