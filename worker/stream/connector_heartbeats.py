"""The heartbeats of connected connectors, by which any scorer can tell a silent asset from an interrupted connection.

A heartbeat is an offset of the connector's topic in a group without members, so nothing accumulates in Kafka.
Its value is the Unix time in milliseconds. No call blocks, and a request that fails is a missed heartbeat.
"""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import AdminClient

from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_admin_client

HEARTBEAT_INTERVAL_SECONDS = 0.5
HEARTBEAT_TIMEOUT_SECONDS = 1.5
# By then a connector has reconnected, been replaced or raised its alert. Otherwise no worker runs it.
MAX_INTERRUPTION_SECONDS = 30.0


class HeartbeatGroup:
    """Writes and reads the heartbeats. It connects on first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._group = f"{settings.name}.connector-heartbeats"
        self._client: AdminClient | None = None
        self._future: Future[ConsumerGroupTopicPartitions] | None = None
        self._sent_at = -math.inf

    def send_heartbeat(self, topic: str) -> None:
        """Start to commit a heartbeat, unless the previous one is recent or has not completed."""
        if time.monotonic() - self._sent_at < HEARTBEAT_INTERVAL_SECONDS or (self._future and not self._future.done()):
            return
        self._sent_at = time.monotonic()
        request = ConsumerGroupTopicPartitions(self._group, [TopicPartition(topic, 0, time.time_ns() // 1_000_000)])
        futures = self._get_client().alter_consumer_group_offsets([request], request_timeout=REQUEST_TIMEOUT_SECONDS)
        self._future = futures[self._group]

    def poll_heartbeats(self) -> dict[str, int]:
        """Return the heartbeats by topic if the previous call's request has succeeded, and start the next request."""
        previous = self._future
        if previous and not previous.done():
            return {}
        request = ConsumerGroupTopicPartitions(self._group)
        futures = self._get_client().list_consumer_group_offsets([request], request_timeout=REQUEST_TIMEOUT_SECONDS)
        self._future = futures[self._group]
        if previous is None or previous.exception():
            return {}
        return {position.topic: position.offset for position in previous.result().topic_partitions or ()}

    def _get_client(self) -> AdminClient:
        if self._client is None:
            self._client = create_admin_client(self._settings, error_cb=lambda _: None)
        self._client.poll(0)  # Drains the client's error queue.
        return self._client


class HeartbeatMonitor:
    """Watches the connectors that write `topics`. `clock` returns monotonic seconds."""

    def __init__(
        self,
        topics: Iterable[str],
        poll_heartbeats: Callable[[], dict[str, int]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._poll_heartbeats = poll_heartbeats
        self._clock = clock
        self._heartbeats: dict[str, int] = {}
        self._changed_at = dict.fromkeys(topics, clock())

    def list_interrupted_topics(self) -> set[str]:
        """Return the topics whose heartbeat stopped less than MAX_INTERRUPTION_SECONDS ago. Call it once a second."""
        now = self._clock()
        for topic, heartbeat in self._poll_heartbeats().items():
            if topic in self._changed_at and heartbeat != self._heartbeats.get(topic):
                self._heartbeats[topic] = heartbeat
                self._changed_at[topic] = now
        return {
            topic
            for topic, changed_at in self._changed_at.items()
            if HEARTBEAT_TIMEOUT_SECONDS < now - changed_at < MAX_INTERRUPTION_SECONDS
        }
