"""The sources topic: what all workers must know about the sources. It exists only if one of them needs it.

| Key | Value |
|---|---|
| `outage/TOPIC` | The open alert of the connector that writes TOPIC |
| `asset/TOPIC/ASSET` | Present if that connector delivers ASSET |
| `certificate/TOPIC/PARTITION-OFFSET` | A Sparkplug birth or death |
| `scanned/TOPIC` | The offsets up to which the certificates are stored |
"""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from confluent_kafka import KafkaError, KafkaException, Producer

from worker.errors import TransientError
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_admin_client, create_producer
from worker.stream.kafka.metadata import fetch_cluster_metadata
from worker.stream.kafka.reader import TopicReader
from worker.stream.kafka.topics import SOURCES_CONFIG, TopicConfig, create_topic

type RecordKind = Literal["outage", "asset", "certificate", "scanned"]


def format_record_key(kind: RecordKind, topic: str, name: str = "") -> str:
    return f"{kind}/{topic}/{name}" if name else f"{kind}/{topic}"


def prepare_source_topics(settings: Settings) -> None:
    """Create the missing topics of the connectors, and the sources topic if a source needs it."""
    configs: dict[str, TopicConfig] = {
        source.kafka_topic: {"cleanup.policy": "delete"} for source in settings.inputs.connector_sources
    }
    if configs or any(source.layout == "sparkplug" for source in settings.inputs.sources):
        configs[settings.get_topic_name("sources")] = SOURCES_CONFIG
        for topic in configs.keys() - fetch_cluster_metadata(settings).topics.keys():
            create_topic(create_admin_client(settings), topic, 1, configs[topic])


class SourceLog:
    """A copy of the sources topic in memory. It connects on first use. Any thread may call it."""

    def __init__(self, settings: Settings) -> None:
        self.topic = settings.get_topic_name("sources")
        self._settings = settings
        self._lock = threading.Lock()
        self._records: dict[str, dict[str, dict[str, bytes]]] = defaultdict(lambda: defaultdict(dict))
        self._reader: TopicReader | None = None
        self._producer: Producer | None = None

    def refresh(self) -> None:
        """Read the whole topic on the first call after `close`, and later the new records, without blocking."""
        with self._lock:
            self._reader = self._reader or TopicReader(self._settings, self.topic)
            for message in self._reader.read_available():
                self._apply_record((message.key() or b"").decode(errors="replace"), message.value())

    def list_topics(self, kind: RecordKind) -> list[str]:
        """Return the topics that have a record of `kind`."""
        with self._lock:
            return [topic for topic, records in self._records[kind].items() if records]

    def get_records(self, kind: RecordKind, topic: str) -> dict[str, bytes]:
        """Return the values by name, which is empty for the kinds that have one record a topic."""
        with self._lock:
            return self._records[kind][topic].copy()

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        """Store the values by key, or delete a key whose value is None. Returns once Kafka has them."""
        errors: list[KafkaError | None] = []
        with self._lock:
            if self._producer is None:
                self._producer = create_producer(self._settings, queue_buffering_max_messages=0)
            for key, value in records.items():
                self._producer.produce(self.topic, value, key, 0, on_delivery=lambda error, _: errors.append(error))
            if self._producer.flush(REQUEST_TIMEOUT_SECONDS):
                raise TransientError(f"Kafka: topic {self.topic}: no acknowledgement in {REQUEST_TIMEOUT_SECONDS:g} s")
            if error := next(filter(None, errors), None):
                raise KafkaException(error)

    def close(self) -> None:
        with self._lock:
            if self._reader:
                self._reader.close()
            self._reader = None
            self._records.clear()

    def _apply_record(self, key: str, value: bytes | None) -> None:
        kind, _, remainder = key.partition("/")
        topic, _, name = remainder.partition("/")
        if value is None:
            self._records[kind][topic].pop(name, None)
        else:
            self._records[kind][topic][name] = value
