"""A consumer-group member that buffers messages by partition and tracks its progress."""

import math
import time
import zlib
from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import structlog
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from worker.errors import TransientError
from worker.inputs.topic_patterns import translate_topic_pattern
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_consumer, uses_consumer_protocol
from worker.stream.kafka.errors import classify_group_error
from worker.stream.kafka.metadata import PartitionKey, fetch_end_offsets

log = structlog.get_logger()

DEFAULT_FETCH_COUNT = 30_000
MAX_FETCH_BYTES = 32_000_000
CONSUME_COUNT = 1000  # Messages per consume() call, few enough to stay in the CPU cache.
LINGER_SECONDS = 0.004  # How long a fetch collects messages after its first.
MAX_BUSY_LINGER_SECONDS = 0.1  # Once it has CONSUME_COUNT messages, which amortize a transaction.
IDLE_TIMEOUT_SECONDS = 0.5  # How long an idle agent waits for that first message.

# A partition's buffer is full at either limit. Agents use this for backpressure; it does not bound a fetch.
FULL_BUFFER_COUNT = 30_000
FULL_BUFFER_BYTES = 16_000_000

SIZE_SAMPLE_COUNT = 64
RETAINED_MESSAGE_STRIDE = 500
MAX_PARTITION_SKEW_SECONDS = 0.25  # Messages that are produced together reach all their partitions within this time.
MAX_PROGRESS_INTERVAL_SECONDS = 2.0  # A longer gap between progress updates means that the worker itself was stalled.
OFFSET_HEARTBEAT_SECONDS = 4.0  # An owner commits even an unchanged offset this often, to show that it has one.
# A rebalance callback ends with a request to librdkafka's main thread, and holds the GIL until the reply. If the group
# terminates with that request queued, no reply comes. During close() a callback therefore first lets that thread finish
# what the previous callback started: a request to a group that has already terminated fails at once.
CLOSE_CALLBACK_DELAY_SECONDS = 0.15


@dataclass(eq=False)
class PartitionBuffer:
    """An assigned partition and its fetched, unprocessed messages. Each assignment creates a new object."""

    topic: str
    number: int
    offset: int | None = None  # Of the next message to process. None until the agent sets the start offset.
    pending: list[Message] = field(default_factory=list)
    is_paused: bool = True
    end_offset: int | None = None  # The high watermark at the last progress update.
    caught_up_seconds: float = 0.0  # Total time spent caught up. A backlog or a stalled worker does not advance it.
    last_caught_up_seconds: float = 0.0  # What the last progress update added to it.
    retained_messages: list[Message] = field(default_factory=list)

    @property
    def key(self) -> PartitionKey:
        return self.topic, self.number

    @property
    def fetch_offset(self) -> int:
        """The offset of the next message to fetch."""
        return (self.pending[-1].offset() or 0) + 1 if self.pending else self.offset or 0

    @property
    def pending_bytes(self) -> int:
        return estimate_total_bytes(self.pending)

    @property
    def fill_ratio(self) -> float:
        """1 when the buffer is full, by message count or by bytes."""
        return max(len(self.pending) / FULL_BUFFER_COUNT, self.pending_bytes / FULL_BUFFER_BYTES)

    def to_topic_partition(self, offset: int) -> TopicPartition:
        return TopicPartition(self.topic, self.number, offset)

    def to_commit(self, offset: int) -> TopicPartition:
        """Return `offset` with the current time as its metadata, which the progress monitor reads as a heartbeat."""
        return TopicPartition(self.topic, self.number, offset, f"{time.time():.3f}")

    def mark_processed(self, count: int) -> None:
        """Remove the first `count` (at least 1) pending messages, and advance `offset` past them."""
        self.offset = (self.pending[count - 1].offset() or 0) + 1
        # CPython unmaps an arena that is entirely free, and the next batch would page-fault it in again.
        self.retained_messages = self.pending[:count:RETAINED_MESSAGE_STRIDE]
        del self.pending[:count]


class GroupConsumer:
    """Subscribes `client` to `topics`, and buffers each message once, in offset order.

    A partition is paused when it is assigned. The agent sets its `offset` and then calls `set_fetching`.
    `get_end_offsets` returns the high watermarks of partitions, and `clock` returns monotonic seconds.
    """

    def __init__(
        self,
        client: Consumer,
        topics: list[str],
        get_end_offsets: Callable[[list[PartitionKey]], dict[PartitionKey, int]],
        clock: Callable[[], float] = time.monotonic,
        is_static_member: bool = True,
    ) -> None:
        self.client = client
        self.partitions: dict[PartitionKey, PartitionBuffer] = {}
        self.has_joined = False
        self.is_caught_up = False
        self.is_topic_missing = False
        self.progress_updated_at = clock()
        self._get_end_offsets = get_end_offsets
        self._clock = clock
        self._is_static_member = is_static_member
        self._is_closing = False
        self._has_rebalanced = False
        # Kafka timestamps in milliseconds. Messages up to the stable one have reached all their partitions.
        self._stable_timestamp = -math.inf
        self._sampled_timestamp = -math.inf
        self._sampled_at = -math.inf  # By `clock`.
        subscription = list(map(translate_topic_pattern, topics))
        client.subscribe(subscription, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke)

    @property
    def has_pending_messages(self) -> bool:
        return any(partition.pending for partition in self.partitions.values())

    def set_fetching(self, partition: PartitionBuffer, is_enabled: bool) -> None:
        """Resume `partition` from its `fetch_offset`, or pause it."""
        if is_enabled and partition.is_paused:
            position = partition.to_topic_partition(partition.fetch_offset)
            self.client.seek(position)
            self.client.resume([position])
        elif not is_enabled and not partition.is_paused:
            self.client.pause([partition.to_topic_partition(partition.fetch_offset)])
        partition.is_paused = not is_enabled

    def fetch_messages(
        self, timeout_seconds: float, linger_seconds: float = LINGER_SECONDS, max_count: int = DEFAULT_FETCH_COUNT
    ) -> int:
        """Append new messages to their partitions' buffers, and return their count. Rebalance callbacks run here.

        Waits `timeout_seconds` for the first message. Then collects more for `linger_seconds`, or until it has
        `max_count` messages or about MAX_FETCH_BYTES.
        """
        messages = self._buffer_messages(self.client.consume(1, timeout_seconds))
        message_count = len(messages)
        byte_count = estimate_total_bytes(messages)
        started_at = self._clock()
        while 0 < message_count < max_count and byte_count < MAX_FETCH_BYTES:
            if message_count >= CONSUME_COUNT:
                linger_seconds = min(linger_seconds, MAX_BUSY_LINGER_SECONDS)
            remaining_seconds = max(0.0, started_at + linger_seconds - self._clock())
            requested_count = min(CONSUME_COUNT, max_count - message_count)
            messages = self._buffer_messages(self.client.consume(requested_count, remaining_seconds))
            message_count += len(messages)
            byte_count += estimate_total_bytes(messages)
            if len(messages) < requested_count:  # The queue is empty, or an error or a rebalance intervened.
                break
        return message_count

    def update_progress(self, is_upstream_caught_up: bool = True) -> None:
        """Update `is_caught_up` and each partition's `caught_up_seconds`.

        Call it once a second. No time counts as caught up unless `is_upstream_caught_up`.
        """
        now = self._clock()
        elapsed_seconds = min(now - self.progress_updated_at, MAX_PROGRESS_INTERVAL_SECONDS)
        self.is_caught_up = self.has_joined
        for partition in self.partitions.values():
            position = self._get_position(partition)
            partition.last_caught_up_seconds = 0.0
            if partition.is_paused or partition.end_offset is None or position < partition.end_offset:
                self.is_caught_up = False
            elif is_upstream_caught_up:
                partition.last_caught_up_seconds = elapsed_seconds
                partition.caught_up_seconds += elapsed_seconds
            if (end_offset := self._get_cached_end_offset(partition)) >= 0:
                partition.end_offset = end_offset
        self.progress_updated_at = now

    def compute_alignment_limit(self, partitions: list[PartitionBuffer]) -> float:
        """Return the Kafka timestamp (ms, exclusive) up to which `partitions` can be processed in timestamp order.

        No pending message before it overtakes a message that one of `partitions` has yet to fetch.
        """
        if self._clock() - self._sampled_at >= MAX_PARTITION_SKEW_SECONDS:
            self._stable_timestamp = self._sampled_timestamp
            self._sampled_timestamp = max(
                (_get_timestamp(partition.pending[-1]) for partition in partitions if partition.pending),
                default=-math.inf,
            )
            self._sampled_at = self._clock()
        limit = self._stable_timestamp + 1 if len(partitions) > 1 else math.inf
        for partition in partitions:
            if self._get_position(partition) >= max(self._get_cached_end_offset(partition), partition.end_offset or 0):
                continue
            if not partition.pending:
                return -math.inf
            # A full buffer may hold a single timestamp, and must not block every partition.
            is_full = partition.fill_ratio >= 1
            limit = min(limit, _get_timestamp(partition.pending[-1]) + is_full)
        return limit

    def reset_partitions(self) -> None:
        """Discard every buffer and offset, as if each partition had just been assigned."""
        for partition in self.partitions.values():
            self.set_fetching(partition, False)
        self.partitions = {key: PartitionBuffer(*key) for key in self.partitions}

    def close(self) -> None:
        """Close the client. A static member keeps its partitions until its session times out."""
        self._is_closing = True
        self.client.close()

    def _on_assign(self, client: Consumer, assigned: list[TopicPartition]) -> None:
        if self._is_closing:
            time.sleep(CLOSE_CALLBACK_DELAY_SECONDS)
            return
        partitions = [PartitionBuffer(entry.topic, entry.partition) for entry in assigned]
        # Assign absolute offsets. librdkafka repeats a logical offset's lookup after a seek, and then moves back there.
        end_offsets = self._get_end_offsets([partition.key for partition in partitions])
        client.incremental_assign(
            [partition.to_topic_partition(end_offsets[partition.key]) for partition in partitions]
        )
        client.pause(assigned)
        self.partitions |= {partition.key: partition for partition in partitions}
        self.has_joined = True
        self._has_rebalanced = True
        if assigned:  # The missing topic may be among them.
            self.is_topic_missing = False

    def _on_revoke(self, client: Consumer, revoked: list[TopicPartition]) -> None:
        if self._is_closing:
            time.sleep(CLOSE_CALLBACK_DELAY_SECONDS)
        # Otherwise this runs inside a fetch, when every processed message has been committed.
        for entry in revoked:
            self.partitions.pop((entry.topic, entry.partition), None)
        self._has_rebalanced = True

    def _buffer_messages(self, messages: list[Message]) -> list[Message]:
        """Append the result of one consume() call to the buffers. Returns it without the error events."""
        if errors := list(filter(None, map(Message.error, messages))):
            self._handle_errors(errors)
            messages = [message for message in messages if not message.error()]
        if self._has_rebalanced:
            # A rebalance pauses and resumes every partition, which is unsafe during consume(), so fetch these again.
            self._has_rebalanced = False
            for buffer in self.partitions.values():
                if not buffer.is_paused:
                    self.client.seek(buffer.to_topic_partition(buffer.fetch_offset))
            return []
        for topic, topic_messages in groupby(messages, Message.topic):
            for number, partition_messages in groupby(topic_messages, Message.partition):
                partition = self.partitions.get((topic or "", number or 0))
                if partition and not partition.is_paused:
                    new_messages = list(partition_messages)
                    if (offset := new_messages[0].offset() or 0) < partition.fetch_offset:
                        raise TransientError(
                            f"Kafka returned offset {offset} of {topic} partition {number},"
                            f" expected at least {partition.fetch_offset}"
                        )
                    partition.pending += new_messages
        return messages

    def _handle_errors(self, errors: list[KafkaError]) -> None:
        for error in errors:
            if error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise TransientError(f"Kafka no longer holds the next offset: {error.str()}")
            if error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise classify_group_error(error, self._is_static_member)
            log.warning("a topic is missing; the others are still read", problem=error.str())
            self.is_topic_missing = True

    def _get_position(self, partition: PartitionBuffer) -> int:
        """Return the next offset to fetch, past any transaction markers. Sends no request."""
        position = 0 if partition.is_paused else self.client.position([partition.to_topic_partition(0)])[0].offset
        return max(position, partition.fetch_offset)

    def _get_cached_end_offset(self, partition: PartitionBuffer) -> int:
        """Return the high watermark as of the last fetch, or a negative number before the first. Sends no request."""
        return self.client.get_watermark_offsets(partition.to_topic_partition(0), cached=True)[1]


def join_group(
    settings: Settings, group: str, topics: list[str], instance: str | None, prefetch_kilobytes: int | None = None
) -> GroupConsumer:
    """Subscribe to `topics` in the group `<settings.name>.<group>`, as the static member `instance` if given.

    `prefetch_kilobytes` replaces librdkafka's default limit on the queue that all partitions share.
    """
    # An offset that retention has deleted must be an error, so that the restarted job reports the loss.
    properties = {"auto_offset_reset": "error"}
    if prefetch_kilobytes and "queued.max.messages.kbytes" not in settings.kafka:
        properties["queued_max_messages_kbytes"] = str(prefetch_kilobytes)
    # Under the consumer protocol, Kafka refuses a restarted static member until its old session has timed out.
    is_static_member = instance is not None and not uses_consumer_protocol(settings)
    if is_static_member:
        # Kafka gives a returning static member its old partitions even if its subscription has changed.
        subscription_hash = zlib.crc32(" ".join(sorted(topics)).encode())
        properties["group_instance_id"] = f"{instance}.{subscription_hash:x}"
    get_end_offsets = partial(fetch_end_offsets, settings)
    return GroupConsumer(
        create_consumer(settings, group, **properties), topics, get_end_offsets, is_static_member=is_static_member
    )


def trigger_rebalance(settings: Settings, group: str) -> None:
    """Join and leave `group`, with a topic that no agent subscribes to, so that no partition is revoked."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    with closing(join_group(settings, group, [settings.get_topic_name("commands")], None)) as consumer:
        while not consumer.has_joined and time.monotonic() < deadline:
            consumer.fetch_messages(0.1)


def estimate_total_bytes(messages: list[Message]) -> int:
    """Estimate the total size of the values from at most SIZE_SAMPLE_COUNT evenly spaced messages."""
    if not messages:
        return 0
    sample = messages[:: len(messages) // SIZE_SAMPLE_COUNT + 1]
    return sum(map(len, sample)) * len(messages) // len(sample)


def count_messages_before(messages: list[Message], timestamp: float) -> int:
    """Return the length of the prefix of `messages` whose Kafka timestamps (ms) are below `timestamp`."""
    if messages and _get_timestamp(messages[-1]) < timestamp:
        return len(messages)
    return bisect_left(messages, timestamp, key=_get_timestamp)


def _get_timestamp(message: Message) -> int:
    return message.timestamp()[1]
