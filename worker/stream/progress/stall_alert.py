"""The `input` alert of a stalled consumer group. Any worker may publish it, and exactly one does."""

import msgspec
from confluent_kafka import KafkaException, TopicPartition

from worker.monitoring.messages import Alert
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, commit_transaction, create_consumer, create_producer
from worker.stream.serialization import encode_json
from worker.stream.stream_alerts import build_cleared_alert, build_raised_alert


class StallAlertPublisher:
    """Raises and clears the alert of `agent_name`. Its methods raise KafkaException or TransientError.

    It depends on no group member and no database, since either may be the cause of the stall. The open alert is the
    metadata of an offset in a group without members. All workers share one transactional id, which serves as a lock.
    """

    def __init__(self, settings: Settings, agent_name: str) -> None:
        self._settings = settings
        self._agent_name = agent_name
        self._topic = settings.get_topic_name("alerts")
        self._group = f"{agent_name}-stall"

    def raise_alert(self, topic: str, summary: str) -> None:
        """Raise an alert about `topic`, unless one is open."""
        self._publish_transition(build_raised_alert("input", topic, f"{self._agent_name} stalled", summary))

    def clear_alert(self) -> None:
        """Clear the open alert, if there is one."""
        self._publish_transition(None)

    def _publish_transition(self, new_alert: Alert | None) -> None:
        client = create_consumer(self._settings, self._group)

        def fetch_open_alert() -> Alert | None:
            [position] = client.committed([TopicPartition(self._topic, 0)], REQUEST_TIMEOUT_SECONDS)
            if position.error:
                raise KafkaException(position.error)
            return msgspec.json.decode(position.metadata, type=Alert) if position.metadata else None

        try:
            if bool(fetch_open_alert()) == bool(new_alert):
                return
            producer = create_producer(self._settings, transactional_id=f"{self._settings.name}.{self._group}")
            producer.init_transactions(REQUEST_TIMEOUT_SECONDS)
            open_alert = fetch_open_alert()  # Another worker may have published before this one fenced it.
            if new_alert and not open_alert:
                alert = new_alert
            elif open_alert and not new_alert:
                alert = build_cleared_alert(open_alert, f"the {self._agent_name} is making progress again")
            else:
                return
            producer.begin_transaction()
            producer.produce(self._topic, encode_json(alert), alert.asset)
            metadata = encode_json(new_alert).decode() if new_alert else ""
            commit_transaction(producer, client, [TopicPartition(self._topic, 0, 0, metadata)])
        finally:
            client.close()
