"""Writes a connector's messages to its Kafka topic."""

from collections.abc import Sequence

import structlog
from confluent_kafka import KafkaError, KafkaException, Message

from worker.errors import TransientError
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.connectors.connection import PlantMessage
from worker.stream.kafka.clients import create_producer
from worker.stream.serialization import encode_dead_letter

log = structlog.get_logger()

DELIVERY_TIMEOUT_SECONDS = 8  # Below the group's session timeout, so that nothing is written after a takeover.


class TopicWriter:
    """Writes to partition 0 of `topic`, which keeps the order in which the plant sent the messages."""

    def __init__(self, settings: Settings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self._failures: list[tuple[KafkaError, Message]] = []
        self._producer = create_producer(
            settings,
            acks="all",
            linger_ms=100,  # Each batch is flushed.
            message_timeout_ms=1000 * DELIVERY_TIMEOUT_SECONDS,
            delivery_report_only_error=True,
            on_delivery=lambda error, message: self._failures.append((error, message)),
        )

    def write_messages(self, messages: Sequence[PlantMessage]) -> None:
        """Return once Kafka has every message, or a dead letter for one that is too large for it.

        Raises TransientError or KafkaException otherwise.
        """
        for key, value, headers in messages:
            try:
                self._producer.produce(self._topic, value, key, 0, headers=headers)
            except KafkaException as exception:
                self._failures.append((exception.args[0], Message(topic=self._topic, key=key, value=value)))
        self._flush()
        failures = self._failures.copy()
        self._failures.clear()
        for error, message in failures:
            if error.code() != KafkaError.MSG_SIZE_TOO_LARGE:
                raise KafkaException(error)
            self._write_dead_letter(message)

    def close(self) -> None:
        self._producer.purge()

    def _flush(self) -> None:
        if self._producer.flush(DELIVERY_TIMEOUT_SECONDS + 1):
            raise TransientError(f"Kafka: topic {self._topic}: no acknowledgement in {DELIVERY_TIMEOUT_SECONDS} s")

    def _write_dead_letter(self, message: Message) -> None:
        reason = f"the message is {len(message):,} bytes, which is too large for Kafka"
        log.warning("dead letter", topic=self._topic, problem=reason)
        key, value = encode_dead_letter(message, reason, self._settings.topics.dead_letter_bytes)
        self._producer.produce(self._settings.get_topic_name("dead_letters"), value, key)
        self._flush()
        if self._failures:
            raise KafkaException(self._failures[0][0])
        metrics.DEAD_LETTERS.inc()
