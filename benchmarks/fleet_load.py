"""The load of the fleet benchmark: simulated pumps that each send one reading a second, staggered over the second."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import polars as pl
from confluent_kafka import Producer
from msgspec.json import encode as encode_json

from worker.monitoring.backtesting.simulation import HISTORY_ROW_COUNT, SENSORS, START, simulate_pump
from worker.readings import SECOND, Readings

TICKS_PER_SECOND = 100  # asset i sends at tick i % TICKS_PER_SECOND of each second
SERIES_COUNT = 251  # distinct simulated series, which the assets share
SERIES_ROW_COUNT = 1000  # one cycle of the pump's two modes, which is then repeated
PHASE_SHIFT = 137 * SECOND  # between series, so that the assets are not all at the same operating point
OWN_HISTORY_ROW_COUNT = 6000  # fills a reference of the default size
SHARED_HISTORY_ROW_COUNT = 2000
MESSAGES_PER_READING = {"native": 1, "tag": len(SENSORS)}


def simulate_reference_history() -> Readings:
    return simulate_pump("pump-0", HISTORY_ROW_COUNT)


def write_histories(path: Path, asset_count: int, shares_reference: bool) -> None:
    """Write every asset's history to one Parquet file. The first asset's is the longest."""
    row_count = SHARED_HISTORY_ROW_COUNT if shares_reference else OWN_HISTORY_ROW_COUNT
    histories = (
        simulate_pump(f"pump-{index}", row_count, index) if index else simulate_reference_history()
        for index in range(asset_count)
    )
    pl.concat(map(convert_to_frame, histories)).write_parquet(path)


def convert_to_frame(readings: Readings) -> pl.DataFrame:
    return pl.DataFrame(readings.values, list(readings.sensors)).with_columns(
        time=pl.Series(readings.times).cast(pl.Datetime("us")), asset=pl.lit(readings.asset)
    )


@contextmanager
def publish_load(brokers: str, topic: str, asset_count: int, layout: str) -> Iterator[None]:
    """Publish from another process until the context exits. A reading's timestamp is the time that it is due."""
    process = multiprocessing.get_context("spawn").Process(target=_publish, args=(brokers, topic, asset_count, layout))
    process.start()
    try:
        yield
        assert process.is_alive(), f"the publisher exited with code {process.exitcode}"
    finally:
        process.kill()
        process.join()


def _publish(brokers: str, topic: str, asset_count: int, layout: str) -> None:
    encode_row = _encode_tag_messages if layout == "tag" else _encode_native_message
    series = [
        simulate_pump("", SERIES_ROW_COUNT, [1, index], START + index * PHASE_SHIFT).values.tolist()
        for index in range(min(asset_count, SERIES_COUNT))
    ]
    producer = Producer({"bootstrap.servers": brokers, "linger.ms": 1, "partitioner": "murmur2_random"})
    producer.list_topics(topic)
    for tick in count(int(time.time() * TICKS_PER_SECOND)):
        second, first_asset_index = divmod(tick, TICKS_PER_SECOND)
        due_at = datetime.fromtimestamp(tick / TICKS_PER_SECOND, UTC)
        messages = [
            (f"pump-{index}", value)
            for index in range(first_asset_index, asset_count, TICKS_PER_SECOND)
            for value in encode_row(f"pump-{index}", due_at, series[index % SERIES_COUNT][second % SERIES_ROW_COUNT])
        ]
        time.sleep(max(0, due_at.timestamp() - time.time()))
        for key, value in messages:
            producer.produce(topic, value, key)
        producer.poll(0)


def _encode_native_message(asset: str, due_at: datetime, row: list[float]) -> list[bytes]:
    return [encode_json({"asset": asset, "time": due_at, "values": dict(zip(SENSORS, row, strict=True))})]


def _encode_tag_messages(asset: str, due_at: datetime, row: list[float]) -> list[bytes]:
    timestamp_ms = round(1000 * due_at.timestamp())
    return [
        encode_json({"tag": f"{asset}.{sensor}", "timestamp_ms": timestamp_ms, "value": value})
        for sensor, value in zip(SENSORS, row, strict=True)
    ]
