"""The offset from which a partition resumes, on real Kafka."""

import pytest
from confluent_kafka import KafkaException, Producer, TopicPartition

from tests.support.deployment import wait_until
from worker.settings import load_settings
from worker.stream.kafka.clients import create_consumer
from worker.stream.kafka.consumer import PartitionBuffer
from worker.stream.kafka.startup import initialize_group_offsets
from worker.stream.scorer.restore import restore_partition_states
from worker.stream.state_records import InputPosition, PartitionLedger, encode_state_record

FIRST_TIMESTAMP = 1_799_000_000_000


@pytest.fixture
def settings(deployment):
    """A sensor topic of 10 messages, and a state that has processed 6 of them. The group has no offsets."""
    deployment.create_topic(partitions=1, **{"retention.ms": -1})
    deployment.create_topic("state", partitions=1)
    publish_messages(deployment, FIRST_TIMESTAMP)
    ledger = PartitionLedger(last_message=InputPosition(5, FIRST_TIMESTAMP + 5))
    deployment.produce([(f"{deployment.sensor_topic}/0/", encode_state_record(ledger))], "state")
    return load_settings(**deployment.settings)


def publish_messages(deployment, first_timestamp):
    producer = Producer({"bootstrap.servers": deployment.brokers})
    for offset in range(10):
        producer.produce(deployment.sensor_topic, "reading", timestamp=first_timestamp + offset)
    assert producer.flush(30) == 0


def restore_state(settings, deployment):
    [state] = restore_partition_states(settings, "scorer", [PartitionBuffer(deployment.sensor_topic, 0)])
    return state


@pytest.mark.parametrize(("group_offset", "expected_offset"), [(None, 6), (2, 6), (6, 6), (8, 8)])
def test_partition_never_resumes_before_its_state(deployment, settings, group_offset, expected_offset):
    if group_offset:
        with create_consumer(settings, "scorer") as client:
            client.commit(offsets=[TopicPartition(deployment.sensor_topic, 0, group_offset)], asynchronous=False)
    state = restore_state(settings, deployment)
    assert (state.start_offset, state.loss_notice) == (expected_offset, None)


def test_from_latest_skips_nothing_when_the_offsets_have_expired(deployment, settings):
    initialize_group_offsets(settings, [deployment.sensor_topic], "latest")
    assert restore_state(settings, deployment).start_offset == 6


def test_messages_deleted_after_the_offsets_expired_are_reported(deployment, settings):
    [deletion] = deployment.admin.delete_records([TopicPartition(deployment.sensor_topic, 0, 9)]).values()
    deletion.result()
    state = restore_state(settings, deployment)
    assert state.start_offset == 9
    assert state.loss_notice.summary.startswith("3 messages")


def test_recreated_topic_is_read_from_its_start(deployment, settings):
    def recreate_topic():
        try:
            deployment.create_topic(partitions=1, **{"retention.ms": -1})
        except KafkaException:
            return False
        return True

    deployment.admin.delete_topics([deployment.sensor_topic])[deployment.sensor_topic].result()
    wait_until(recreate_topic)
    publish_messages(deployment, FIRST_TIMESTAMP + 1000)
    state = restore_state(settings, deployment)
    assert (state.start_offset, state.ledger.last_message) == (0, None)
