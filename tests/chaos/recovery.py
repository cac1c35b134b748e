"""Measures how long after a fault every asset is scored again."""

import time

from confluent_kafka import Consumer, TopicPartition

from tests.support.deployment import TIMEOUT_SECONDS
from worker.stream.record_messages import decode_record_message

MAX_RECOVERY_SECONDS = 30


class RecoveryProbe:
    """Follows the committed messages of the records topic, which has one for each asset in each scored batch."""

    def __init__(self, deployment):
        self._assets = set(deployment.workload.asset_names)
        self._consumer = Consumer(
            {
                "bootstrap.servers": deployment.brokers,
                "group.id": "probe",
                "isolation.level": "read_committed",
                "enable.auto.commit": False,
                "reconnect.backoff.max.ms": 500,
                "fetch.queue.backoff.ms": 10,
                "log_level": 0,
            }
        )
        topic = deployment.get_topic_name("records")
        self._consumer.assign([TopicPartition(topic, number, 0) for number in range(deployment.partition_count)])

    def wait_for_every_asset(self, start_time, on_poll=lambda: None):
        """Return the seconds from the Unix time `start_time` until each asset has a score that was made after it."""
        unscored_assets = set(self._assets)
        deadline = time.monotonic() + 2 * TIMEOUT_SECONDS
        while unscored_assets:
            assert time.monotonic() < deadline, f"these assets are no longer scored: {sorted(unscored_assets)}"
            on_poll()
            for message in self._consumer.consume(10_000, 0.1):
                if not message.error() and message.timestamp()[1] >= 1000 * start_time:
                    unscored_assets -= {chunk.asset for chunk in decode_record_message(message.value())}
        return time.time() - start_time

    def close(self):
        self._consumer.close()
