"""Queries for the cluster's topics, partitions and offsets."""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import ClusterMetadata, OffsetSpec

from worker.errors import FatalError, TransientError
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_admin_client
from worker.stream.kafka.errors import NON_RETRIABLE_CODES, classify_kafka_error

type PartitionKey = tuple[str, int]  # topic, partition number

CONNECTION_REFUSED_CODES = NON_RETRIABLE_CODES | {KafkaError._SSL}


class Watermarks(NamedTuple):
    """A partition holds the offsets in [low, high). `high` includes open transactions."""

    low: int
    high: int


def fetch_cluster_metadata(settings: Settings) -> ClusterMetadata:
    """Return the cluster's brokers and topics.

    Raises FatalError if authentication or TLS fails, and TransientError if no broker responds.
    """
    errors: list[KafkaError] = []
    admin_client = create_admin_client(settings, error_cb=errors.append)
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            return admin_client.list_topics(timeout=2)
        except KafkaException:
            admin_client.poll(0)
        for error in errors:
            if error.code() in CONNECTION_REFUSED_CODES:
                raise FatalError(f"Kafka at {settings.brokers} refused the connection: {error.str()}")
    causes = [error.str() for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
    raise TransientError(f"cannot reach Kafka at {settings.brokers}: {causes[0] if causes else 'no response'}")


def match_partitions(cluster: ClusterMetadata, topic_patterns: list[str]) -> list[PartitionKey]:
    """Return every partition of the matching topics. A pattern is a name, or a regex if it starts with `^`."""
    return [
        (topic, number)
        for topic, metadata in cluster.topics.items()
        if any(re.match(pattern, topic) if pattern.startswith("^") else pattern == topic for pattern in topic_patterns)
        for number in metadata.partitions
    ]


def fetch_partition_numbers(client: Consumer | Producer, topic: str) -> list[int]:
    """Return the partition numbers of `topic`, in ascending order."""
    metadata = client.list_topics(topic, timeout=REQUEST_TIMEOUT_SECONDS).topics[topic]
    if metadata.error:
        raise classify_kafka_error(metadata.error, topic)
    return sorted(metadata.partitions)


def fetch_offsets(
    settings: Settings, keys: Iterable[PartitionKey], *specs: OffsetSpec
) -> dict[PartitionKey, list[int]]:
    """Return each partition's offsets, one for each of `specs`."""
    partitions = {key: TopicPartition(*key) for key in keys}
    if not partitions:
        return {}
    admin_client = create_admin_client(settings)
    responses = [
        admin_client.list_offsets(dict.fromkeys(partitions.values(), spec), request_timeout=REQUEST_TIMEOUT_SECONDS)
        for spec in specs
    ]
    return {
        key: [response[partition].result().offset for response in responses] for key, partition in partitions.items()
    }


def fetch_end_offsets(settings: Settings, keys: Iterable[PartitionKey]) -> dict[PartitionKey, int]:
    """Return each partition's high watermark, which includes open transactions."""
    return {key: offset for key, (offset,) in fetch_offsets(settings, keys, OffsetSpec.latest()).items()}


def fetch_watermarks(settings: Settings, keys: Iterable[PartitionKey]) -> dict[PartitionKey, Watermarks]:
    """Return each partition's low and high watermarks."""
    offsets_by_key = fetch_offsets(settings, keys, OffsetSpec.earliest(), OffsetSpec.latest())
    return {key: Watermarks(*offsets) for key, offsets in offsets_by_key.items()}
