"""Detects when the readings that were in Kafka at some time are scored and their alerts are consumed."""

import time
from collections.abc import Iterator, Mapping

from confluent_kafka import Consumer, TopicPartition

from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_consumer
from worker.stream.kafka.metadata import PartitionKey, fetch_end_offsets, match_partitions

STALL_TIMEOUT_SECONDS = 60.0  # a stage without progress for this long is skipped, so that it cannot block alerts


class LagMonitor:
    """Follows the committed offsets of the consumer groups between the sensor topics and the forwarder."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        topics_by_group = {  # in pipeline order
            "scorer": settings.inputs.consumed_topics,
            "by-asset": [settings.get_topic_name("by_asset")],
            "forwarder": [settings.get_topic_name("alerts")],
        }
        # These consumers never join their groups. They replace librdkafka's admin call for group offsets, which
        # crashes the process when a coordinator moves. With read_committed they would wait for open transactions.
        self.stages = [
            (create_consumer(settings, group, isolation_level="read_uncommitted"), topics)
            for group, topics in topics_by_group.items()
        ]

    def poll_until_drained(self) -> Iterator[bool]:
        """Yield True on each `next` until every stage in turn has consumed the messages that it had pending."""
        first_consumer, _ = self.stages[0]
        cluster = first_consumer.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
        for consumer, topics in self.stages:
            consumer.poll(0)  # drains the client's error queue
            end_offsets = fetch_end_offsets(self.settings, match_partitions(cluster, topics))
            previous_offsets: list[int] = []
            last_progress_time = time.monotonic()
            while time.monotonic() - last_progress_time < STALL_TIMEOUT_SECONDS:
                lagging_offsets = _fetch_lagging_offsets(consumer, end_offsets)
                if not lagging_offsets:
                    break
                if lagging_offsets != previous_offsets:
                    previous_offsets = lagging_offsets
                    last_progress_time = time.monotonic()
                yield True

    def close(self) -> None:
        for consumer, _ in self.stages:
            consumer.close()


def _fetch_lagging_offsets(consumer: Consumer, end_offsets: Mapping[PartitionKey, int]) -> list[int]:
    """Return the group's committed offsets that have not reached `end_offsets`."""
    if not end_offsets:
        return []
    committed = consumer.committed([TopicPartition(*key) for key in end_offsets], REQUEST_TIMEOUT_SECONDS)
    # The last offset may be a transaction marker, which is never consumed.
    return [
        position.offset
        for position in committed
        if 0 <= position.offset < end_offsets[position.topic, position.partition] - 1
    ]
