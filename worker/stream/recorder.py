"""The recorder agent: writes scored readings and alerts to SQL, with its offsets in the same transaction."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import msgspec
import structlog
from confluent_kafka import Message

from worker.errors import TransientError
from worker.monitoring.messages import Alert
from worker.settings import Settings
from worker.store import Engine, recording
from worker.store.blocks import RecordChunk
from worker.stream import metrics
from worker.stream.kafka.consumer import IDLE_TIMEOUT_SECONDS, OFFSET_HEARTBEAT_SECONDS, PartitionBuffer, join_group
from worker.stream.kafka.metadata import PartitionKey, fetch_watermarks
from worker.stream.record_messages import decode_record_message
from worker.stream.stream_alerts import resolve_start_offset

log = structlog.get_logger()

# Larger blocks compress better and cost less to write, but a long write delays the scorer.
# Readings are therefore buffered until one of these limits is reached.
BUFFER_BYTES_PER_ASSET = 25_000  # For each asset of the previous write.
BUFFER_SECONDS_PER_ASSET = 0.01  # Likewise: a write costs three rows for each asset, however few readings it has.
MIN_BUFFER_SECONDS = 2.0
MAX_BUFFER_SECONDS = 20.0
MAX_BUFFER_BYTES = 48_000_000
MAX_TIMEOUT_FRACTION = 0.25  # Of a timeout after which an asset without a stored reading counts as idle.

ALERT_DECODER = msgspec.json.Decoder(Alert)


@dataclass(frozen=True)
class PendingWrite:
    batch: recording.PreparedBatch
    offsets: dict[PartitionKey, tuple[int | None, int]]  # The offset expected in SQL, and the new one.


class Recorder:
    """A Job that consumes the records and alerts topics from the offsets that are stored in SQL."""

    def __init__(self, settings: Settings, instance: str, engine: Engine) -> None:
        self._settings = settings
        self._engine = engine
        self._alerts_topic = settings.get_topic_name("alerts")
        self._consumer_name = f"{settings.name}.recorder"
        # Loading these first fails before the group is joined if the database is unavailable.
        self._stored_offsets: dict[PartitionKey, int | None] = dict(recording.load_offsets(engine, self._consumer_name))
        topics = [settings.get_topic_name("records"), self._alerts_topic]
        self._consumer = join_group(settings, "recorder", topics, instance)
        self._loss_notices: dict[PartitionBuffer, Alert] = {}
        self._written_at = time.monotonic()
        self._reported_at = time.monotonic()
        self._flush_bytes = BUFFER_BYTES_PER_ASSET
        self._flush_seconds = MIN_BUFFER_SECONDS

    @property
    def is_ready(self) -> bool:
        return self._consumer.has_joined

    def poll(self) -> list[PartitionBuffer] | None:
        consumer = self._consumer
        self._start_partitions([partition for partition in consumer.partitions.values() if partition.offset is None])
        fetched_count = consumer.fetch_messages(IDLE_TIMEOUT_SECONDS if self.is_ready else 0.02, linger_seconds=0.1)
        if time.monotonic() - self._reported_at >= OFFSET_HEARTBEAT_SECONDS:
            self._report_offsets()
        batch = [
            partition
            for partition in consumer.partitions.values()
            if partition.pending or partition in self._loss_notices
        ]
        has_alerts = any(partition.topic == self._alerts_topic for partition in batch)
        is_small_fleet = self._flush_seconds <= MIN_BUFFER_SECONDS
        if self._should_flush(batch) or (is_small_fleet and (has_alerts or not fetched_count)):
            return batch or None
        # A large fleet has alerts and pauses all the time, so its readings stay buffered.
        return [partition for partition in batch if partition.topic == self._alerts_topic] or None

    def process(self, batch: list[PartitionBuffer]) -> PendingWrite:
        chunks: list[RecordChunk] = []
        alerts = []
        offsets = {}
        for partition in batch:
            if partition.topic == self._alerts_topic:
                alerts += _decode_valid_messages(partition.pending, ALERT_DECODER.decode)
            else:
                chunks += chain.from_iterable(_decode_valid_messages(partition.pending, decode_record_message))
            if partition.pending:
                partition.mark_processed(len(partition.pending))
            offsets[partition.key] = (self._stored_offsets.get(partition.key), partition.fetch_offset)
        loss_notices = [self._loss_notices.pop(partition) for partition in batch if partition in self._loss_notices]
        return PendingWrite(recording.prepare_batch(chunks, alerts, loss_notices), offsets)

    def commit(self, result: PendingWrite) -> None:
        if not recording.write_batch(self._engine, result.batch, self._consumer_name, result.offsets):
            raise TransientError("another recorder has written these messages")
        new_offsets = {key: new_offset for key, (_, new_offset) in result.offsets.items()}
        self._stored_offsets |= new_offsets
        if asset_count := len(result.batch.asset_rows):
            self._written_at = time.monotonic()
            self._flush_bytes = min(BUFFER_BYTES_PER_ASSET * asset_count, MAX_BUFFER_BYTES)
            self._flush_seconds = compute_buffer_seconds(self._settings, asset_count)
        metrics.RECORDED.inc(sum(len(records) for _, records in result.batch.runs))
        self._report_offsets()

    def close(self) -> None:
        self._consumer.close()

    def _report_offsets(self) -> None:
        """Commit the offsets to Kafka, for the progress monitor and other tools. The authoritative ones are in SQL."""
        self._reported_at = time.monotonic()
        positions = [
            partition.to_commit(partition.offset)
            for partition in self._consumer.partitions.values()
            if partition.offset is not None
        ]
        if positions:
            self._consumer.client.commit(offsets=positions, asynchronous=True)

    def _should_flush(self, batch: list[PartitionBuffer]) -> bool:
        return (
            sum(partition.pending_bytes for partition in batch) >= self._flush_bytes
            or time.monotonic() - self._written_at >= self._flush_seconds
        )

    def _start_partitions(self, partitions: list[PartitionBuffer]) -> None:
        """Resume newly assigned partitions from their offsets in SQL."""
        if not partitions:
            return
        stored_offsets = recording.load_offsets(self._engine, self._consumer_name)
        watermarks = fetch_watermarks(self._settings, [partition.key for partition in partitions])
        for partition in partitions:
            key = partition.key
            self._stored_offsets[key] = stored_offsets.get(key)
            partition.offset, loss_notice = resolve_start_offset(
                self._settings, "recorder", key, stored_offsets.get(key, 0), watermarks[key]
            )
            if loss_notice:
                self._loss_notices[partition] = loss_notice
            self._consumer.set_fetching(partition, True)


def compute_buffer_seconds(settings: Settings, asset_count: int) -> float:
    """Return how long readings wait for the next write, after a write for `asset_count` assets."""
    idle_timeout_seconds = min(settings.storage.audit_idle, settings.alerting.silence or math.inf)
    max_seconds = min(MAX_BUFFER_SECONDS, MAX_TIMEOUT_FRACTION * idle_timeout_seconds)
    return max(min(BUFFER_SECONDS_PER_ASSET * asset_count, max_seconds), MIN_BUFFER_SECONDS)


def _decode_valid_messages[Record](messages: list[Message], decode: Callable[[bytes], Record]) -> list[Record]:
    """Decode the messages' values. An invalid one is logged and skipped."""
    records = []
    for message in messages:
        try:
            records.append(decode(message.value() or b""))
        except ValueError, TypeError, RecursionError:
            log.error("invalid message not recorded", topic=message.topic(), offset=message.offset())
    return records
