"""Finds the Sparkplug births and deaths on every partition of a topic, whichever worker scores it."""

import time
from compression import zstd

import msgspec
import structlog
from confluent_kafka import OFFSET_BEGINNING, IsolationLevel, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec

from worker.errors import TransientError
from worker.inputs.decoding.decoder import MessageDecoder
from worker.inputs.decoding.sparkplug.certificates import Certificate, CertificateRegistry
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_admin_client, create_consumer
from worker.stream.source_log import SourceLog, format_record_key

log = structlog.get_logger()

CHECKPOINT_INTERVAL_SECONDS = 60
MAX_SCAN_SECONDS = 20  # Of one call. The first scan of a long topic takes several.
SUPERSEDED_RETENTION_MS = 86_400_000  # Another worker's backlog can still need a birth that a later one has replaced.
MAX_RECORD_BYTES = 900_000
CONSUME_COUNT = 2000


class CertificateScanner:
    """Reads all of `topic` ahead of the scorer, and adds its certificates to `registry`.

    They are also written to `source_log`, unless `is_read_only`, since a birth must outlast the topic's retention.
    Every worker writes the same records, so they need no transaction.
    """

    def __init__(
        self,
        settings: Settings,
        topic: str,
        decoder: MessageDecoder,
        registry: CertificateRegistry,
        source_log: SourceLog | None,
        is_read_only: bool = False,
    ) -> None:
        self._topic = topic
        self._decoder = decoder
        self._registry = registry
        self._source_log = None if is_read_only else source_log
        self._next_offsets: dict[int, int] = {}  # By partition.
        self._latest_timestamps: dict[int, int] = {}  # By assigned partition.
        self._unparsed_messages: list[Message] = []
        self._unwritten_records: dict[str, bytes | None] = {}
        self._checkpoint_at = 0.0
        if source_log:
            self._restore_checkpoint(source_log)
        self._admin_client = create_admin_client(settings)
        self._consumer = create_consumer(settings, "tail", enable_partition_eof=True, auto_offset_reset="earliest")

    def scan_until(self, oldest_timestamp_ms: int, newest_timestamp_ms: int) -> None:
        """Register the certificates for a batch with this range of Kafka timestamps.

        Raises TransientError or KafkaException if that is incomplete. The next call continues.
        """
        end_offsets = self._fetch_end_offsets()
        deadline = time.monotonic() + MAX_SCAN_SECONDS
        while self._unparsed_messages or any(
            self._next_offsets.get(number, 0) < end_offset and self._latest_timestamps[number] <= newest_timestamp_ms
            for number, end_offset in end_offsets.items()
        ):
            if time.monotonic() > deadline:
                raise TransientError(f"topic {self._topic} is still being scanned for Sparkplug birth certificates")
            self._unparsed_messages = self._unparsed_messages or self._consume_messages()
            for certificate in self._decoder.parse_certificates(self._topic, self._unparsed_messages):
                self._register_certificate(certificate, oldest_timestamp_ms - SUPERSEDED_RETENTION_MS)
            self._unparsed_messages = []
        self._write_checkpoint()

    def close(self) -> None:
        self._consumer.close()

    def _restore_checkpoint(self, source_log: SourceLog) -> None:
        source_log.refresh()
        for value in source_log.get_records("scanned", self._topic).values():
            self._next_offsets = msgspec.msgpack.decode(value, type=dict[int, int])
        for value in source_log.get_records("certificate", self._topic).values():
            self._registry.add_certificate(msgspec.msgpack.decode(zstd.decompress(value), type=Certificate))

    def _fetch_end_offsets(self) -> dict[int, int]:
        """Return each partition's last stable offset, and assign the partitions that are new."""
        numbers = self._admin_client.list_topics(self._topic, REQUEST_TIMEOUT_SECONDS).topics[self._topic].partitions
        if not numbers:
            raise TransientError(f"Kafka: topic {self._topic} has no partitions")
        responses = self._admin_client.list_offsets(
            {TopicPartition(self._topic, number): OffsetSpec.latest() for number in numbers},
            isolation_level=IsolationLevel.READ_COMMITTED,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        end_offsets = {partition.partition: future.result().offset for partition, future in responses.items()}
        for number in end_offsets.keys() - self._latest_timestamps.keys():
            if self._next_offsets.get(number, 0) > end_offsets[number]:  # The topic was recreated.
                del self._next_offsets[number]
            start_offset = self._next_offsets.get(number, OFFSET_BEGINNING)
            self._consumer.incremental_assign([TopicPartition(self._topic, number, start_offset)])
            self._latest_timestamps[number] = -1
        return end_offsets

    def _consume_messages(self) -> list[Message]:
        events = self._consumer.consume(CONSUME_COUNT, 0) or self._consumer.consume(1, 0.1)
        for event in {event.partition(): event for event in events if not event.error()}.values():
            self._next_offsets[event.partition() or 0] = (event.offset() or 0) + 1
            self._latest_timestamps[event.partition() or 0] = event.timestamp()[1]
        for event in filter(Message.error, events):
            if (error := event.error()) and error.code() == KafkaError._PARTITION_EOF:
                number = event.partition() or 0
                self._next_offsets[number] = max(self._next_offsets.get(number, 0), event.offset() or 0)
            else:
                log.warning("kafka", topic=self._topic, problem=str(KafkaException(error)))
        return [event for event in events if not event.error()]

    def _register_certificate(self, certificate: Certificate, expiry_timestamp_ms: int) -> None:
        value = zstd.compress(msgspec.msgpack.encode(certificate))
        if len(value) <= MAX_RECORD_BYTES:
            self._unwritten_records[self._format_key(certificate)] = value
        else:
            log.warning("a birth is too large to keep across a restart", device="/".join(certificate.device_id))
        for evicted in self._registry.add_certificate(certificate, expiry_timestamp_ms):
            self._unwritten_records[self._format_key(evicted)] = None

    def _write_checkpoint(self) -> None:
        is_due = self._unwritten_records or time.monotonic() - self._checkpoint_at > CHECKPOINT_INTERVAL_SECONDS
        if self._source_log and is_due:
            self._source_log.write_records(self._unwritten_records)
            offsets_key = format_record_key("scanned", self._topic)
            self._source_log.write_records({offsets_key: msgspec.msgpack.encode(self._next_offsets)})
            self._unwritten_records = {}
            self._checkpoint_at = time.monotonic()

    def _format_key(self, certificate: Certificate) -> str:
        position = certificate.position
        return format_record_key("certificate", self._topic, f"{position.partition}-{position.offset}")
