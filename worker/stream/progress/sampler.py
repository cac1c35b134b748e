"""Reads a consumer group's committed offsets and its topics' end offsets, without joining the group."""

from collections.abc import Iterable
from typing import NamedTuple

from cachetools import TTLCache
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, ConsumerGroupState, KafkaException, TopicPartition

from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_admin_client, create_consumer
from worker.stream.kafka.metadata import PartitionKey, match_partitions
from worker.stream.kafka.reader import peek_partitions
from worker.stream.stream_alerts import TRANSACTIONAL_TOPICS

METADATA_TTL_SECONDS = 15.0


class PartitionSample(NamedTuple):
    committed_offset: int  # Negative if the group has none.
    heartbeat: str | None  # The commit's metadata, which the partition's owner keeps changing.
    next_offset: int  # The committed offset, or the low watermark if that is greater.
    end_offset: int  # The high watermark.


class GroupSampler:
    """Samples the group `<settings.name>.<group>` on the partitions of `topics`. Its methods raise KafkaException."""

    def __init__(self, settings: Settings, group: str, topics: list[str]) -> None:
        self._settings = settings
        self._group_id = f"{settings.name}.{group}"
        self._topics = topics
        self._transactional_topics = set(map(settings.get_topic_name, TRANSACTIONAL_TOPICS))
        # With read_committed, the queries would wait for open transactions.
        self._client = create_consumer(settings, group, isolation_level="read_uncommitted", error_cb=lambda _: None)
        self._partition_cache: TTLCache[str, list[PartitionKey]] = TTLCache(1, METADATA_TTL_SECONDS)

    def fetch_samples(self) -> dict[PartitionKey, PartitionSample]:
        self._client.poll(0)  # Drains the client's error queue.
        keys = self._list_partitions()
        if not keys:
            return {}
        positions = _index_by_key(
            self._client.committed([TopicPartition(*key) for key in keys], REQUEST_TIMEOUT_SECONDS)
        )
        low_positions = self._resolve_offsets(keys, OFFSET_BEGINNING)
        high_positions = self._resolve_offsets(keys, OFFSET_END)
        return {
            key: PartitionSample(
                committed_offset=position.offset,
                heartbeat=position.metadata or None,
                next_offset=max(position.offset, low_positions[key].offset),
                end_offset=high_positions[key].offset,
            )
            for key, position in positions.items()
        }

    def find_drained(self, samples: dict[PartitionKey, PartitionSample]) -> set[PartitionKey]:
        """Return the partitions whose unconsumed offsets hold only transaction markers and aborted messages."""
        drained_keys = {
            key
            for key, sample in samples.items()
            if key[0] in self._transactional_topics and sample.end_offset == sample.next_offset + 1
        }
        start_offsets = {key: sample.next_offset for key, sample in samples.items() if key not in drained_keys}
        for key, event in peek_partitions(self._settings, start_offsets).items():
            # An end of partition before the high watermark is an open transaction, which blocks the group as well.
            if event.error() and (event.offset() or 0) >= samples[key].end_offset:
                drained_keys.add(key)
        return drained_keys

    def find_unassigned(self, keys: set[PartitionKey]) -> set[PartitionKey]:
        """Return those of `keys` that no member is assigned. A group that is empty or is rebalancing has none."""
        admin_client = create_admin_client(self._settings, error_cb=lambda _: None)
        futures = admin_client.describe_consumer_groups([self._group_id], request_timeout=REQUEST_TIMEOUT_SECONDS)
        group = futures[self._group_id].result()
        if group.state != ConsumerGroupState.STABLE:
            return set()
        assignments = (member.assignment.topic_partitions for member in group.members if member.assignment)
        return keys - {(entry.topic, entry.partition) for assignment in assignments for entry in assignment}

    def _list_partitions(self) -> list[PartitionKey]:
        if (keys := self._partition_cache.get("keys")) is None:
            cluster = self._client.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
            keys = self._partition_cache["keys"] = match_partitions(cluster, self._topics)
        return keys

    def _resolve_offsets(self, keys: list[PartitionKey], logical_offset: int) -> dict[PartitionKey, TopicPartition]:
        requests = [TopicPartition(*key, logical_offset) for key in keys]
        return _index_by_key(self._client.offsets_for_times(requests, REQUEST_TIMEOUT_SECONDS))


def _index_by_key(positions: Iterable[TopicPartition]) -> dict[PartitionKey, TopicPartition]:
    positions_by_key = {}
    for position in positions:
        if position.error:
            raise KafkaException(position.error)
        positions_by_key[position.topic, position.partition] = position
    return positions_by_key
