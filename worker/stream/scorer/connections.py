"""Everything through which a scorer reaches Kafka."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from confluent_kafka import Producer

from worker.settings import Settings
from worker.stream.commands import CommandLog, open_command_log
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_producer, run_in_background
from worker.stream.kafka.consumer import GroupConsumer, PartitionBuffer, join_group
from worker.stream.leader.stale_state import StaleRecord, scan_state_topic
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.restore import restore_partition_states
from worker.stream.scorer.roles import ScorerRole

# In a backlog, a partition's assets wait for all that was prefetched before it. The default of 64 MB holds 800,000
# readings of the by-asset topic, whose messages are too dense for librdkafka's limit on their count to apply.
BY_ASSET_PREFETCH_KILOBYTES = 2048


@dataclass
class ScorerConnections:
    consumer: GroupConsumer
    producer: Producer  # Transactional, and already initialized.
    open_producer: Callable[[], Producer]
    command_log: CommandLog
    start_restore: Callable[[list[PartitionBuffer]], Future[list[PartitionState]]]
    start_stale_scan: Callable[[], Future[list[StaleRecord]]]

    def discard_transaction(self) -> None:
        """Abort the open transaction, and treat every partition as newly assigned."""
        # A new producer does the abort. After abort_transaction, librdkafka can fail on a skipped sequence number.
        self.producer = self.open_producer()
        self.consumer.reset_partitions()

    def close(self) -> None:
        self.consumer.close()
        self.command_log.close()


def open_connections(settings: Settings, role: ScorerRole, instance: str) -> ScorerConnections:
    """Fence the previous producer of `instance`, read the whole command log, and then join the role's group."""

    def open_producer() -> Producer:
        producer = create_producer(
            settings, transactional_id=f"{settings.name}.{role.name}.{instance}", queue_buffering_max_messages=0
        )
        producer.init_transactions(REQUEST_TIMEOUT_SECONDS)  # Ends any transaction that the previous one left open.
        return producer

    producer = open_producer()
    command_log = open_command_log(settings)

    def start_restore(partitions: list[PartitionBuffer]) -> Future[list[PartitionState]]:
        return run_in_background(lambda: restore_partition_states(settings, role.name, partitions))

    def start_stale_scan() -> Future[list[StaleRecord]]:
        return run_in_background(lambda: scan_state_topic(settings))

    prefetch_kilobytes = None if role.reads_sensor_topics else BY_ASSET_PREFETCH_KILOBYTES
    consumer = join_group(settings, role.name, role.topics, instance, prefetch_kilobytes)
    return ScorerConnections(consumer, producer, open_producer, command_log, start_restore, start_stale_scan)
