"""Restores newly assigned partitions from their committed offsets and the state topic."""

from collections.abc import Iterable, Mapping
from contextlib import closing

from confluent_kafka import Message

from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_consumer
from worker.stream.kafka.consumer import PartitionBuffer
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import PartitionKey, Watermarks, fetch_partition_numbers, fetch_watermarks
from worker.stream.kafka.reader import TopicReader, peek_partitions
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.state_records import (
    LEDGER_NAME,
    AssetCheckpoint,
    LogEntry,
    PartitionLedger,
    decode_state_record,
    parse_state_key,
)
from worker.stream.stream_alerts import resolve_start_offset


def restore_partition_states(settings: Settings, group: str, partitions: list[PartitionBuffer]) -> list[PartitionState]:
    """Return the states that the partitions' previous owner committed. It can be slow: run it in the background."""
    state_topic = settings.get_topic_name("state")
    with closing(create_consumer(settings, group)) as client:
        # Offsets first: Kafka responds only once the previous owner's transaction has ended, and fences any later one.
        committed_positions = client.committed(
            [partition.to_topic_partition(0) for partition in partitions], timeout=3 * REQUEST_TIMEOUT_SECONDS
        )
        topics = {state_topic, *(partition.topic for partition in partitions)}
        partition_counts = {topic: len(fetch_partition_numbers(client, topic)) for topic in topics}
    states = {
        partition.key: PartitionState(
            partition,
            state_partition=partition.number % partition_counts[state_topic],
            topic_partition_count=partition_counts[partition.topic],
        )
        for partition in partitions
    }
    committed_offsets = {}
    for position in committed_positions:
        if position.error:
            raise classify_kafka_error(position.error)
        committed_offsets[position.topic, position.partition] = position.offset

    state_partitions = {state.state_partition for state in states.values()}
    with closing(TopicReader(settings, state_topic, state_partitions)) as reader:
        load_state_records(states.values(), reader.read_to_end(), state_topic)

    watermarks = fetch_watermarks(settings, states)
    offsets = committed_offsets | _recover_offsets(settings, states, committed_offsets, watermarks)
    for key, state in states.items():
        offset = offsets[key] if offsets[key] >= 0 else watermarks[key].low
        state.start_offset, state.loss_notice = resolve_start_offset(settings, "scorer", key, offset, watermarks[key])
        state.partition.end_offset = watermarks[key].high
        if state.ledger.last_message and state.start_offset <= state.ledger.last_message.offset:
            state.ledger.last_message = None  # It refers to a log that no longer exists.
            state.dirty_names.add(LEDGER_NAME)
    return list(states.values())


def _recover_offsets(
    settings: Settings,
    states: Mapping[PartitionKey, PartitionState],
    committed_offsets: Mapping[PartitionKey, int],
    watermarks: Mapping[PartitionKey, Watermarks],
) -> dict[PartitionKey, int]:
    """Return the state's own offset wherever the group's is missing or lower, unless the topic was recreated."""
    last_messages = {
        key: position
        for key, state in states.items()
        if (position := state.ledger.last_message) and committed_offsets[key] <= position.offset
    }
    retained_offsets = {
        key: position.offset
        for key, position in last_messages.items()
        if watermarks[key].low <= position.offset < watermarks[key].high
    }
    for key, message in peek_partitions(settings, retained_offsets).items():
        expected = last_messages[key]
        if not message.error() and message.offset() == expected.offset and message.timestamp()[1] != expected.timestamp:
            del last_messages[key]
    return {key: position.offset + 1 for key, position in last_messages.items()}


def load_state_records(states: Iterable[PartitionState], messages: Iterable[Message], state_topic: str) -> None:
    """Fill `states` with the last value of each of their keys in `messages`. Raises FatalError on an invalid one."""
    states_by_key = {state.partition.key: state for state in states}
    latest_values = {message.key() or b"": message.value() for message in messages}
    for raw_key, value in latest_values.items():
        key = parse_state_key(raw_key)
        if value and key and (state := states_by_key.get((key.topic, key.partition_number))):
            if key.log_sequence is not None:
                state.log.restored_records[key.log_sequence] = decode_state_record(value, list[LogEntry], state_topic)
            elif key.name == LEDGER_NAME:
                state.ledger = decode_state_record(value, PartitionLedger, state_topic)
            else:
                state.assets[key.name] = decode_state_record(value, AssetCheckpoint, state_topic)
    for state in states_by_key.values():
        checkpoint_sequences = [checkpoint.log_sequence for checkpoint in state.assets.values()]
        state.log.next_sequence = max([max(state.log.restored_records, default=-1) + 1, *checkpoint_sequences])
