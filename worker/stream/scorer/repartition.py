"""The by-asset topic, which brings an asset's readings to one partition when their message keys do not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec
import numpy as np
from confluent_kafka import Message

from worker.inputs.decoding.decoder import DecodedBatch
from worker.readings import Readings, Samples, concatenate_readings

type AssetBlock = Readings | Samples

MAX_CELLS_PER_VALUE = 64  # Bounds the sparsity of a merged block.
MAX_MESSAGE_VALUE_COUNT = 20_000
MAX_MESSAGE_SAMPLE_COUNT = 1_000  # Lower, since each sample may add a sensor name.
SOURCE_HEADER = "source"  # Its value is the input partition that the block came from, or SEVERAL_SOURCES.
SEVERAL_SOURCES = "*"


class RepartitionMessage(msgspec.Struct, array_like=True):
    """Readings, or Samples if `columns` is set. It is encoded as an array, so the field order must not change."""

    format: Literal[1]
    asset: str
    sensors: tuple[str, ...]
    times: bytes  # int64
    values: bytes  # float64, row-major
    columns: bytes | None = None  # int32 indices into `sensors`


def merge_partitions(blocks_by_partition: Iterable[list[AssetBlock]]) -> list[AssetBlock]:
    """Return all the blocks. Those of an asset that arrived on several partitions are merged by timestamp."""
    groups: dict[tuple[str, type], dict[int, list[AssetBlock]]] = defaultdict(lambda: defaultdict(list))
    for partition_index, blocks in enumerate(blocks_by_partition):
        for block in blocks:
            groups[block.asset, type(block)][partition_index].append(block)
    merged_blocks: list[AssetBlock] = []
    for group in groups.values():
        blocks = [block for partition_blocks in group.values() for block in partition_blocks]
        merged_blocks += [_merge_blocks(blocks)] if len(group) > 1 and _is_dense_enough(blocks) else blocks
    return merged_blocks


def collect_sources(blocks_by_source: Mapping[str, list[AssetBlock]]) -> dict[str, str]:
    """Return each asset's source, which is a key of `blocks_by_source` or SEVERAL_SOURCES."""
    return _merge_sources((block.asset, source) for source, blocks in blocks_by_source.items() for block in blocks)


def read_sources(messages: list[Message]) -> dict[str, str]:
    """Return the source of each asset in `messages` of the by-asset topic. Release 0.1.0 wrote none."""
    return _merge_sources(
        ((message.key() or b"").decode(errors="replace"), value.decode(errors="replace"))
        for message in messages
        for name, value in dict(message.headers() or ()).items()
        if name == SOURCE_HEADER and isinstance(value, bytes)
    )


def _merge_sources(asset_sources: Iterable[tuple[str, str]]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for asset, source in asset_sources:
        if sources.setdefault(asset, source) != source:
            sources[asset] = SEVERAL_SOURCES
    return sources


def _is_dense_enough(blocks: list[AssetBlock]) -> bool:
    """Rows that each have new sensors would merge into a table whose size is quadratic in their count."""
    sensors = {sensor for block in blocks if isinstance(block, Readings) for sensor in block.sensors}
    cell_count = len(sensors) * sum(len(block.times) for block in blocks)
    return cell_count <= MAX_CELLS_PER_VALUE * sum(block.values.size for block in blocks)


def _merge_blocks(blocks: list[AssetBlock]) -> AssetBlock:
    """Merge blocks of one asset and one type, stably by timestamp."""
    times = np.concatenate([block.times for block in blocks])
    order = np.argsort(times, kind="stable")
    sample_blocks = [block for block in blocks if isinstance(block, Samples)]
    if not sample_blocks:
        return concatenate_readings([block for block in blocks if isinstance(block, Readings)]).select_rows(order)
    sensor_indices: dict[str, int] = {}
    columns = []
    for block in sample_blocks:
        merged_indices = [sensor_indices.setdefault(sensor, len(sensor_indices)) for sensor in block.sensors]
        columns.append(np.array(merged_indices, np.int32)[block.columns])
    values = np.concatenate([block.values for block in sample_blocks])
    return Samples(blocks[0].asset, tuple(sensor_indices), times[order], np.concatenate(columns)[order], values[order])


def encode_block(block: AssetBlock) -> Iterator[bytes]:
    """Yield `block` as messages that fit Kafka's default size limit."""
    if isinstance(block, Samples):
        chunk_row_count = MAX_MESSAGE_SAMPLE_COUNT
    else:
        chunk_row_count = max(1, MAX_MESSAGE_VALUE_COUNT // (len(block.sensors) + 1))
    for start in range(0, len(block.times), chunk_row_count):
        rows = slice(start, start + chunk_row_count)
        message = RepartitionMessage(
            1, block.asset, block.sensors, block.times[rows].tobytes(), block.values[rows].tobytes()
        )
        if isinstance(block, Samples):
            used_columns, renumbered_columns = np.unique(block.columns[rows], return_inverse=True)
            message.sensors = tuple(block.sensors[column] for column in used_columns)
            message.columns = renumbered_columns.astype(np.int32).tobytes()
        yield msgspec.msgpack.encode(message)


def decode_messages(topic: str, messages: list[Message]) -> DecodedBatch:
    """Decode messages of the by-asset topic. Every block is keyed, and invalid messages are rejected."""
    blocks = []
    rejected = []
    for index, message in enumerate(messages):
        try:
            blocks.append(_to_block(msgspec.msgpack.decode(message.value() or b"", type=RepartitionMessage)))
        except (ValueError, RecursionError) as error:
            rejected.append((index, f"only plantwatch may write to {topic}: {error}"))
    return DecodedBatch(blocks, [], rejected)


def _to_block(message: RepartitionMessage) -> AssetBlock:
    times = np.frombuffer(message.times, np.int64).copy()
    values = np.frombuffer(message.values).copy()
    if message.columns is None:
        return Readings(message.asset, message.sensors, times, values.reshape(len(times), len(message.sensors)))
    return Samples(message.asset, message.sensors, times, np.frombuffer(message.columns, np.int32).copy(), values)
