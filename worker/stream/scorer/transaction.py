"""The scorer's Kafka transaction, which commits outputs, state and offsets atomically."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, repeat

from confluent_kafka import Consumer, Producer

from worker.monitoring.messages import Alert
from worker.monitoring.score_batches import ScoreBatch
from worker.settings import Settings
from worker.store.blocks import encode_chunks
from worker.stream.kafka.clients import commit_transaction
from worker.stream.leader.stale_state import StaleRecord
from worker.stream.record_messages import encode_record_messages
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.repartition import SOURCE_HEADER, AssetBlock, encode_block
from worker.stream.serialization import EncodedMessage, encode_json, encode_scores


@dataclass
class BatchOutput:
    """Everything that one batch produces."""

    scores: list[ScoreBatch] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    dead_letters: list[EncodedMessage] = field(default_factory=list)
    repartitioned_blocks: list[AssetBlock] = field(default_factory=list)
    repartition_sources: dict[str, str] = field(default_factory=dict)  # By asset.
    stale_records: list[StaleRecord] = field(default_factory=list)
    dirty_states: list[PartitionState] = field(default_factory=list)  # Their records or offsets have changed.
    rows_per_checkpoint: int = 1  # See `compute_rows_per_checkpoint`.
    oldest_message_seconds: float = math.inf  # The Kafka timestamp of the batch's oldest message.


def commit_output(settings: Settings, producer: Producer, client: Consumer, output: BatchOutput) -> None:
    """Write `output` in one transaction. This is the scorer's only commit.

    If it raises, the state in memory is ahead of Kafka's, and the caller must discard it and restore.
    """
    producer.begin_transaction()

    # 1. Outputs.
    scores_topic = settings.get_topic_name("scores")
    records_topic = settings.get_topic_name("records")
    for batch in output.scores:
        row_keys = batch.repeat_for_rows([readings.asset.encode() for readings in batch.readings])
        deque(map(producer.produce, repeat(scores_topic), encode_scores(batch), row_keys), maxlen=0)  # It runs in C.
    for key, message in encode_record_messages(chain.from_iterable(map(encode_chunks, output.scores))):
        producer.produce(records_topic, message, key)
    for alert in output.alerts:
        producer.produce(settings.get_topic_name("alerts"), encode_json(alert), alert.asset)
    for message_key, dead_letter in output.dead_letters:
        producer.produce(settings.get_topic_name("dead_letters"), dead_letter, message_key)
    for block in output.repartitioned_blocks:
        source = output.repartition_sources[block.asset].encode()
        for message in encode_block(block):
            producer.produce(settings.get_topic_name("by_asset"), message, block.asset, headers={SOURCE_HEADER: source})

    # 2. State, and tombstones for stale state.
    state_topic = settings.get_topic_name("state")
    for state in output.dirty_states:
        for state_key, value in state.drain_dirty_records(output.rows_per_checkpoint):
            producer.produce(state_topic, value, state_key, state.state_partition)
    for record in output.stale_records:
        producer.produce(state_topic, None, record.key, record.state_partition)

    # 3. Offsets, even those that have not changed: their commit is what fences a worker that was replaced.
    offsets = [state.partition.to_commit(state.partition.offset or 0) for state in output.dirty_states]
    commit_transaction(producer, client, offsets)
