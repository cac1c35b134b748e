import os
import time
from contextlib import closing

from confluent_kafka import Producer

from worker.settings import load_settings
from worker.stream.kafka.topics import prepare_topics
from worker.stream.scorer.connections import open_connections
from worker.stream.scorer.roles import build_scorer_roles

BACKLOG_MESSAGE_COUNT = 300


def test_by_asset_partition_does_not_wait_for_the_whole_backlog_of_another(deployment):
    deployment.create_topic()
    settings = prepare_topics(load_settings(**deployment.settings))
    _, role = build_scorer_roles(settings)
    [topic] = role.topics
    producer = Producer({"bootstrap.servers": deployment.brokers})
    for partition_number in [0] * BACKLOG_MESSAGE_COUNT + [1]:
        producer.produce(topic, os.urandom(100_000), partition=partition_number)
    producer.flush()

    with closing(open_connections(settings, role, "one")) as connections:
        consumer = connections.consumer
        while not consumer.has_joined:
            consumer.fetch_messages(0.01)
        first, second = (consumer.partitions[topic, number] for number in (0, 1))
        for partition in (first, second):
            partition.offset = 0
            consumer.set_fetching(partition, True)
            time.sleep(0.7)  # For the prefetch. If it is slower, the test still passes.
        while not second.pending:
            consumer.fetch_messages(0.1, max_count=1)
    assert len(first.pending) < BACKLOG_MESSAGE_COUNT / 2
