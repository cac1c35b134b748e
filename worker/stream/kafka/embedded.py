"""librdkafka's mock cluster, for the demo. It gives no delivery guarantee, and retains only 5 MB per partition."""

import uuid

from confluent_kafka import Producer

from worker.inputs.config import InputConfig
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS
from worker.stream.kafka.topics import DEFAULT_SENSOR_TOPIC, TOPIC_CONFIGS


class EmbeddedBroker:
    """An in-process broker that runs until this object is garbage-collected.

    `self.settings` is a copy of `settings` that points at it, and at no real cluster or alert receiver.
    """

    def __init__(self, settings: Settings) -> None:
        self._client = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        [broker] = self._client.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).brokers.values()
        defaults = {name: Settings.model_fields[name].default for name in ("kafka", "topics", "forward")}
        overrides = {
            "name": f"demo-{uuid.uuid4().hex[:8]}",
            "brokers": f"{broker.host}:{broker.port}",
            "inputs": InputConfig(),
        }
        self.settings = settings.model_copy(update=defaults | overrides)
        for topic in (DEFAULT_SENSOR_TOPIC, *map(self.settings.get_topic_name, TOPIC_CONFIGS)):
            self._client.list_topics(topic, timeout=REQUEST_TIMEOUT_SECONDS)  # A metadata request creates the topic.
