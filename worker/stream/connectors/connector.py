"""The connector: one worker at a time owns a source's connection, and relays its messages to Kafka."""

import time
from collections.abc import Callable
from functools import partial

import structlog

from worker.errors import InvalidInputError
from worker.formatting import format_list
from worker.inputs.config import SourceConfig
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.connector_heartbeats import HeartbeatGroup
from worker.stream.connectors.connection import Connection, ConnectionFailedError
from worker.stream.connectors.outages import ConnectionReport, OutageAlerts
from worker.stream.connectors.protocols import ConnectionFactory
from worker.stream.connectors.writer import TopicWriter
from worker.stream.kafka.consumer import IDLE_TIMEOUT_SECONDS, GroupConsumer, PartitionBuffer, join_group
from worker.stream.kafka.reader import read_latest_messages

log = structlog.get_logger()

RELAY_SECONDS = 0.25  # Between checks that this worker still owns the connection.
RECONNECT_DELAY_SECONDS = 0.5
MAX_RECONNECT_DELAY_SECONDS = 5.0
OUTAGE_SECONDS = 5.0  # A shorter interruption raises no alert.
STABLE_SECONDS = 2.0  # A connection that ends sooner does not end an outage.


class Connector:
    """A Job. The owner is the member of `consumer`'s group that is assigned partition 0 of the source's topic.

    Messages are relayed within `poll`, since nothing is computed on them. A batch is a change in the connection's
    status. `clock` returns monotonic seconds.
    """

    def __init__(
        self,
        source: SourceConfig,
        consumer: GroupConsumer,
        open_connection: Callable[[], Connection],
        writer: TopicWriter,
        publish_report: Callable[[ConnectionReport], None],
        send_heartbeat: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._source = source
        self._consumer = consumer
        self._open_connection = open_connection
        self._writer = writer
        self._publish_report = publish_report
        self._send_heartbeat = send_heartbeat
        self._clock = clock
        self._partition: PartitionBuffer | None = None
        self._connection: Connection | None = None
        self._connected_at = 0.0
        self._failed_at: float | None = None  # The start of the present outage.
        self._retry_at = 0.0
        self._is_reported_down: bool | None = None  # None until this owner's first report.
        self._is_session_reported = False

    @property
    def is_ready(self) -> bool:
        """A plant that is unreachable raises an alert. It does not make the worker unready."""
        return self._consumer.has_joined

    def poll(self) -> ConnectionReport | None:
        is_waiting = self._connection is None and (self._partition is None or self._clock() < self._retry_at)
        self._consumer.fetch_messages(IDLE_TIMEOUT_SECONDS / 2 if is_waiting else 0)
        partition = self._consumer.partitions.get((self._source.kafka_topic, 0))
        if partition is not self._partition:
            self._close_connection()
            self._partition = partition
            self._failed_at = None
            self._is_reported_down = None
        if partition is None or self._clock() < self._retry_at:
            return None
        try:
            return self._relay_messages()
        except (ConnectionFailedError, InvalidInputError) as error:  # A certificate file can be replaced at any time.
            return self._handle_failure(str(error))

    def process(self, batch: ConnectionReport) -> ConnectionReport:
        return batch

    def commit(self, result: ConnectionReport) -> None:
        self._publish_report(result)
        self._is_reported_down = bool(result.failure)

    def close(self) -> None:
        self._close_connection()
        self._writer.close()
        self._consumer.close()

    def _relay_messages(self) -> ConnectionReport | None:
        url = self._source.public_url
        if self._connection is None:
            self._connection = self._open_connection()
            self._connected_at = self._clock()
            self._is_session_reported = False
            metrics.CONNECTIONS.labels(self._source.kafka_topic).set(1)
            log.info("connected", source=url, topic=self._source.kafka_topic)
        connection = self._connection
        deadline = self._clock() + RELAY_SECONDS
        while self._clock() < deadline:
            if messages := connection.receive_messages(RELAY_SECONDS / 2):
                self._writer.write_messages(messages)
            connection.acknowledge_messages()
        if self._clock() - self._connected_at < STABLE_SECONDS:
            return None
        self._send_heartbeat()
        if self._is_session_reported:
            return None
        self._is_session_reported = True
        self._failed_at = None
        unreadable_text = f"it cannot read {format_list(connection.problems)}" if connection.problems else ""
        if warning := "; ".join(filter(None, (connection.gap_warning, unreadable_text))):
            log.warning("connected with losses", source=url, problem=warning)
        return ConnectionReport(warning=warning) if warning or self._is_reported_down is not False else None

    def _handle_failure(self, cause: str) -> ConnectionReport | None:
        self._close_connection()
        log.warning("no connection", source=self._source.public_url, problem=cause)
        now = self._clock()
        if self._failed_at is None:
            self._failed_at = now
        outage_seconds = now - self._failed_at
        self._retry_at = now + min(max(RECONNECT_DELAY_SECONDS, outage_seconds / 60), MAX_RECONNECT_DELAY_SECONDS)
        is_alert_due = outage_seconds >= OUTAGE_SECONDS and not self._is_reported_down
        return ConnectionReport(failure=cause) if is_alert_due else None

    def _close_connection(self) -> None:
        metrics.CONNECTIONS.labels(self._source.kafka_topic).set(0)
        if self._connection:
            self._connection.close()
        self._connection = None


def create_connector(
    settings: Settings, source: SourceConfig, instance: str, connection_factory: ConnectionFactory
) -> Connector:
    """Return a connector that has joined the source's group as the worker `instance`."""
    topic = source.kafka_topic
    read_tail = partial(read_latest_messages, settings, topic, [0])
    writer = TopicWriter(settings, topic)
    consumer = join_group(settings, f"connector.{topic.removeprefix(f'{settings.name}.')}", [topic], instance)
    publish_report = OutageAlerts(settings, source).publish_report
    send_heartbeat = partial(HeartbeatGroup(settings).send_heartbeat, topic)
    return Connector(source, consumer, partial(connection_factory, read_tail), writer, publish_report, send_heartbeat)
