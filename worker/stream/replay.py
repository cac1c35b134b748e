"""Publishes readings as native messages, in time order across assets."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

from confluent_kafka import KafkaError

from worker.errors import TransientError
from worker.readings import SECOND, Readings
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.kafka.clients import create_producer
from worker.stream.serialization import encode_readings

type ReplayRow = tuple[int, str, bytes]  # timestamp, asset, message

ENCODE_ROW_COUNT = 1000  # Bounds the encoded messages that are held for each asset.
FLUSH_MESSAGE_COUNT = 50_000  # Half the capacity of the producer's queue.
MAX_IN_FLIGHT_BYTES = 1_000_000  # Of readings that are not yet recorded. Their scores are slightly larger.


def merge_readings(chunks_by_asset: Iterable[Iterable[Readings]], time_shift: int = 0) -> Iterator[ReplayRow]:
    """Merge each asset's time-ordered chunks by timestamp, with `time_shift` microseconds added to each."""

    def encode_rows(chunks: Iterable[Readings]) -> Iterator[ReplayRow]:
        for chunk in chunks:
            for start in range(0, len(chunk), ENCODE_ROW_COUNT):
                rows = chunk.select_rows(slice(start, start + ENCODE_ROW_COUNT))
                shifted = Readings(rows.asset, rows.sensors, rows.times + time_shift, rows.values)
                yield from zip(shifted.times.tolist(), repeat(shifted.asset), encode_readings(shifted))

    return heapq.merge(*map(encode_rows, chunks_by_asset))


def throttle_rows(rows: Iterable[ReplayRow], speed: float) -> Iterator[ReplayRow]:
    """Yield each row when its timestamp is due, at `speed` times real time."""
    started_at = time.monotonic()
    first_timestamp = None
    for row in rows:
        timestamp = row[0]
        if first_timestamp is None:
            first_timestamp = timestamp
        delay_seconds = started_at + (timestamp - first_timestamp) / SECOND / speed - time.monotonic()
        if delay_seconds > 0.001:
            time.sleep(delay_seconds)
        yield row


def apply_backpressure(rows: Iterable[ReplayRow], wait: Callable[[], object]) -> Iterator[ReplayRow]:
    """Yield `rows` at most MAX_IN_FLIGHT_BYTES ahead of this process's recorder, which is the slowest consumer.

    Calls `wait` while it is blocked, and ends once every row is recorded or dead-lettered.
    """
    completed_count = _count_completed_readings()
    sent_count = completed_count
    max_message_bytes = 1
    for row in rows:
        max_message_bytes = max(max_message_bytes, len(row[2]))
        # Reading the counters is slow, so do it only when the last count has reached the limit.
        while (sent_count - completed_count) * max_message_bytes > MAX_IN_FLIGHT_BYTES:
            completed_count = _count_completed_readings()
            if (sent_count - completed_count) * max_message_bytes > MAX_IN_FLIGHT_BYTES:
                wait()
        sent_count += 1
        yield row
    while _count_completed_readings() < sent_count:
        wait()


def publish_rows(settings: Settings, topic: str, rows: Iterable[ReplayRow]) -> int:
    """Produce `rows` keyed by asset, and return their count once all are acknowledged. Raises TransientError if not."""
    delivery_errors: list[KafkaError] = []
    producer = create_producer(
        settings,
        delivery_report_only_error=True,
        message_timeout_ms=60_000,
        on_delivery=lambda error, _: delivery_errors.extend(filter(None, [error])),
    )
    row_count = 0
    for row_count, (_, asset, message) in enumerate(rows, 1):
        producer.produce(topic, message, asset)
        if row_count % FLUSH_MESSAGE_COUNT == 0:
            producer.flush()
        if delivery_errors:
            break
    producer.flush()
    if delivery_errors:
        raise TransientError(f"Kafka did not accept every reading for topic {topic}: {delivery_errors[0].str()}")
    return row_count


def _count_completed_readings() -> float:
    return sum(next(iter(counter.collect())).samples[0].value for counter in (metrics.RECORDED, metrics.DEAD_LETTERS))
