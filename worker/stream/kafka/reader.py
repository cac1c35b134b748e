"""Reads a topic without joining a consumer group."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from worker.errors import TransientError
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_consumer
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import PartitionKey, fetch_partition_numbers, fetch_watermarks

MAX_POLL_COUNT = 10_000
STALL_TIMEOUT_SECONDS = 6 * REQUEST_TIMEOUT_SECONDS


class TopicReader:
    """Reads the committed messages of `partition_numbers` (by default all) of `topic`.

    It starts at the earliest offsets. With `tail_count`, it starts about that many messages before the end, divided
    evenly among the non-empty partitions.
    """

    def __init__(
        self,
        settings: Settings,
        topic: str,
        partition_numbers: Iterable[int] | None = None,
        tail_count: int | None = None,
    ) -> None:
        self.topic = topic
        self.client = create_consumer(settings, "tail", enable_partition_eof=True, auto_offset_reset="earliest")
        try:
            numbers = partition_numbers or fetch_partition_numbers(self.client, topic)
            watermarks = fetch_watermarks(settings, [(topic, number) for number in numbers])
            # The high watermark, not the last stable offset: an open transaction can make an earlier end look final.
            self._unreached_ends = {number: high for (_, number), (low, high) in watermarks.items() if high > low}
            start_offsets = {key: low for key, (low, _) in watermarks.items()}
            if tail_count is not None:
                # One more for rounding, and one since the last offset may be a transaction marker.
                count_per_partition = tail_count // max(1, len(self._unreached_ends)) + 2
                start_offsets = {key: max(low, high - count_per_partition) for key, (low, high) in watermarks.items()}
            self.client.assign([TopicPartition(*key, offset) for key, offset in start_offsets.items()])
        except KafkaException as error:
            self.client.close()
            raise classify_kafka_error(error.args[0]) from None

    def poll(self, timeout_seconds: float) -> list[Message]:
        """Return the messages that arrive within `timeout_seconds`."""
        messages = []
        for message in self.client.consume(MAX_POLL_COUNT, timeout_seconds):
            number = message.partition() or 0
            next_offset = message.offset() or 0
            if (error := message.error()) is None:
                messages.append(message)
                next_offset += 1
            elif error.code() != KafkaError._PARTITION_EOF:
                raise classify_kafka_error(error)
            if number in self._unreached_ends and next_offset >= self._unreached_ends[number]:
                del self._unreached_ends[number]
        return messages

    def read_to_end(self, timeout_seconds: float = STALL_TIMEOUT_SECONDS) -> Iterator[Message]:
        """Yield the unread messages that existed when the reader was created, and possibly some later ones.

        Raises TransientError if no message arrives for `timeout_seconds` before then.
        """
        deadline = time.monotonic() + timeout_seconds
        while self._unreached_ends:
            if messages := self.poll(0.02):
                deadline = time.monotonic() + timeout_seconds
            elif time.monotonic() > deadline:
                raise TransientError(
                    f"Kafka: topic {self.topic} could not be read to its end: no message for {timeout_seconds:g} s"
                )
            yield from messages

    def read_available(self) -> list[Message]:
        """Return the whole topic on the first call. Later calls return the new messages, without blocking."""
        return [*self.read_to_end(), *self.poll(0)]

    def close(self) -> None:
        self.client.close()


def read_latest_messages(settings: Settings, topic: str, partition_numbers: list[int], max_count: int) -> list[Message]:
    """Return at most `max_count` messages from the ends of the partitions, in timestamp order."""
    with closing(TopicReader(settings, topic, partition_numbers, tail_count=max_count)) as reader:
        messages = list(reader.read_to_end(REQUEST_TIMEOUT_SECONDS))
    return sorted(messages, key=lambda message: message.timestamp()[1])[-max_count:]


def peek_partitions(settings: Settings, offsets: Mapping[PartitionKey, int]) -> dict[PartitionKey, Message]:
    """Return each partition's first committed message from its offset, or else its end-of-partition event.

    Raises KafkaException if a partition cannot be read.
    """
    events: dict[PartitionKey, Message] = {}
    if not offsets:
        return events
    with closing(create_consumer(settings, "tail", enable_partition_eof=True, auto_offset_reset="earliest")) as client:
        client.assign([TopicPartition(*key, offset) for key, offset in offsets.items()])
        while len(events) < len(offsets):
            if (event := client.poll(REQUEST_TIMEOUT_SECONDS)) is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            if (error := event.error()) and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            key = (event.topic() or "", event.partition() or 0)
            events.setdefault(key, event)
            client.pause([TopicPartition(*key)])
    return events
