"""Finds state records that no worker will restore, so that their episodes do not stay open indefinitely."""

from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import Message

from worker.monitoring.messages import Alert
from worker.settings import Settings
from worker.stream.kafka.metadata import fetch_partition_numbers
from worker.stream.kafka.reader import TopicReader
from worker.stream.state_records import (
    LEDGER_NAME,
    AssetCheckpoint,
    PartitionLedger,
    decode_state_record,
    parse_state_key,
)
from worker.stream.stream_alerts import build_cleared_alert


class StaleRecord(NamedTuple):
    """A state record to delete, and the alerts that clear its open episodes."""

    key: bytes
    state_partition: int
    cleared_alerts: list[Alert]


def scan_state_topic(settings: Settings) -> list[StaleRecord]:
    """Read the whole state topic, and return its stale records."""
    topic = settings.get_topic_name("state")
    with closing(TopicReader(settings, topic)) as reader:
        partition_count = len(fetch_partition_numbers(reader.client, topic))
        return find_stale_records(settings, reader.read_to_end(), partition_count)


def find_stale_records(settings: Settings, messages: Iterable[Message], partition_count: int) -> list[StaleRecord]:
    """Return the stale records among the `messages` of a state topic that has `partition_count` partitions.

    A record is stale if its input topic is no longer consumed, or if the state topic has gained partitions and the
    record's key now maps to another one.
    """
    state_topic = settings.get_topic_name("state")
    by_asset_topic = settings.get_topic_name("by_asset")
    latest_values = {(message.key() or b"", message.partition() or 0): message.value() for message in messages}
    stale_records = []
    for (raw_key, state_partition), value in latest_values.items():
        key = parse_state_key(raw_key)
        if not value or key is None:
            continue
        is_consumed = key.topic == by_asset_topic or settings.inputs.find_source(key.topic) is not None
        if is_consumed and key.partition_number % partition_count == state_partition:
            continue
        if key.log_sequence is not None:
            open_alerts = []
        elif key.name == LEDGER_NAME:
            open_alerts = decode_state_record(value, PartitionLedger, state_topic).open_alerts
        else:
            state = decode_state_record(value, AssetCheckpoint, state_topic).state
            open_alerts = [episode.alert for episode in state.open_episodes]
        summary = "its state has moved" if is_consumed else f"topic {key.topic} is no longer read"
        cleared_alerts = [build_cleared_alert(alert, summary) for alert in open_alerts]
        stale_records.append(StaleRecord(raw_key, state_partition, cleared_alerts))
    return stale_records
