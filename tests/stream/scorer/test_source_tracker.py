"""Sparkplug aliases across partitions, workers and restarts, on real Kafka."""

import time

from confluent_kafka import OFFSET_END, Producer, TopicPartition

from tests.support.layouts import collect_samples
from tests.support.sparkplug import TIME_MS, encode_birth, encode_data
from worker.cli.preflight import run_preflight_checks
from worker.settings import load_settings
from worker.stream.scorer.source_tracker import SourceTracker
from worker.stream.source_log import prepare_source_topics

BIRTH_PARTITION = 0
DATA_PARTITION = 1


def test_worker_that_holds_only_the_data_partition_resolves_aliases_even_after_retention(deployment):
    topic = deployment.sensor_topic
    deployment.settings["inputs"]["sources"][0]["layout"] = "sparkplug"
    settings = load_settings(**deployment.settings)
    deployment.create_topic()
    prepare_source_topics(settings)
    producer = Producer({"bootstrap.servers": deployment.brokers})
    start_ms = time.time_ns() // 1_000_000
    for index, names in enumerate([("flow", "heat"), ("heat", "flow")]):
        birth = encode_birth(*names)
        data = encode_data(1, 2, timestamp=TIME_MS + index)
        timestamp = start_ms + 2 * index
        producer.produce(topic, birth, "spBv1.0/plant/DBIRTH/edge/pump", BIRTH_PARTITION, timestamp=timestamp)
        producer.produce(topic, data, "spBv1.0/plant/DDATA/edge/pump", DATA_PARTITION, timestamp=timestamp + 1)
    producer.flush()
    messages = [message for message in deployment.read_messages("sensors") if message.partition() == DATA_PARTITION]

    def decode_in_new_worker():
        decoded = SourceTracker(settings).decode_messages(topic, messages)
        return [sample[1:] for sample in collect_samples(decoded)["plant/edge/pump"]]

    expected = [("flow", 1), ("heat", 2), ("flow", 2), ("heat", 1)]
    assert decode_in_new_worker() == expected
    for deletion in deployment.admin.delete_records([TopicPartition(topic, BIRTH_PARTITION, OFFSET_END)]).values():
        deletion.result()
    assert decode_in_new_worker() == expected
    results = run_preflight_checks(settings, sample_size=10, example_count=0, listen_seconds=0)
    assert any(result.text.startswith("2 of the newest 2 messages are read") for result in results)
