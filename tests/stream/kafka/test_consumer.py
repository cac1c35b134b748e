"""librdkafka can move its position in a partition by itself. GroupConsumer buffers each message once, in order."""

import time
from contextlib import closing

import pytest
from confluent_kafka import KafkaError, TopicPartition

from tests.support.fake_kafka import FakeClock, FakeConsumer, FakeKafka
from worker.errors import FatalError, TransientError
from worker.settings import load_settings
from worker.stream.kafka.consumer import GroupConsumer, join_group
from worker.stream.kafka.errors import MemberFencedError

PARTITION_COUNT = 8
MESSAGES_PER_PARTITION = 3000
START_OFFSET = 1000


def join_scorer_group(deployment):
    consumer = join_group(load_settings(**deployment.settings), "scorer", [deployment.sensor_topic], "one")
    while not consumer.has_joined:
        consumer.fetch_messages(0.001)
    return consumer


@pytest.fixture
def fake_consumer():
    kafka = FakeKafka(FakeClock())
    return GroupConsumer(FakeConsumer(kafka, "scorer"), ["sensors"], kafka.get_end_offsets, kafka.clock)


def test_partition_resumed_right_after_assignment_starts_at_its_offset(deployment):
    deployment.create_topic(partitions=PARTITION_COUNT)
    deployment.produce((str(number), "x") for number in range(PARTITION_COUNT * MESSAGES_PER_PARTITION))
    low_watermarks = [TopicPartition(deployment.sensor_topic, number, 10) for number in range(PARTITION_COUNT)]
    for deletion in deployment.admin.delete_records(low_watermarks).values():
        deletion.result()
    with closing(join_scorer_group(deployment)) as consumer:
        partitions = consumer.partitions.values()
        for partition in partitions:
            partition.offset = START_OFFSET
            consumer.set_fetching(partition, True)
        deadline = time.monotonic() + 2  # librdkafka repeats an interrupted offset lookup after 0.5 s.
        while time.monotonic() < deadline or not all(partition.pending for partition in partitions):
            consumer.fetch_messages(0.1)
        for partition in partitions:
            offsets = [message.offset() for message in partition.pending]
            assert offsets == list(range(START_OFFSET, START_OFFSET + len(offsets)))


@pytest.mark.parametrize(("message_bytes", "max_count", "expected_count"), [(10, 2500, 2500), (1000, 100_000, 2001)])
def test_fetch_stops_at_its_count_or_byte_limit_and_the_next_continues(
    deployment, monkeypatch, message_bytes, max_count, expected_count
):
    monkeypatch.setattr("worker.stream.kafka.consumer.MAX_FETCH_BYTES", 1_500_000)
    monkeypatch.setattr("worker.stream.kafka.consumer.MAX_BUSY_LINGER_SECONDS", 3)
    deployment.create_topic(partitions=1)
    deployment.produce([("key", "x" * message_bytes)] * 8000)
    with closing(join_scorer_group(deployment)) as consumer:
        [partition] = consumer.partitions.values()
        partition.offset = 0
        consumer.set_fetching(partition, True)
        fetch_counts = []
        while len(partition.pending) < 8000:
            fetch_counts.append(consumer.fetch_messages(0.1, linger_seconds=3, max_count=max_count))
    assert max(fetch_counts) == expected_count
    assert [message.offset() for message in partition.pending] == list(range(8000))


@pytest.mark.parametrize(
    ("code", "expected_class"),
    [
        (KafkaError._FATAL, MemberFencedError),
        (KafkaError.TOPIC_AUTHORIZATION_FAILED, FatalError),
        (KafkaError._AUTO_OFFSET_RESET, TransientError),
        (KafkaError._TRANSPORT, TransientError),
    ],
)
def test_error_event_is_classified_by_its_code(fake_consumer, code, expected_class):
    fake_consumer.client.pending_errors.append(KafkaError(code, "any text"))
    with pytest.raises(expected_class, match="any text") as raised:
        fake_consumer.fetch_messages(0)
    assert raised.type is expected_class


def test_missing_topic_is_flagged_and_raises_no_error(fake_consumer):
    fake_consumer.client.pending_errors.append(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART))
    assert fake_consumer.fetch_messages(0) == 0
    assert fake_consumer.is_topic_missing
