"""The stored form of readings. A block is a format byte, then fixed-size records in one checksummed Zstandard frame.

Records with the same sensors are concatenated as bytes, so a window of thousands of small blocks is cheap to read.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.errors import InvalidInputError
from worker.monitoring.score_batches import ScoreBatch
from worker.readings import BoolArray, Readings, find_blocks
from worker.store.episode_progress import EpisodeProgress, compute_progress

type RecordFormat = Literal[1, 2]

RECORD_FORMAT: RecordFormat = 2
COMPRESSION_LEVEL = -1
TARGET_CHUNK_BYTES = 200_000
# Merged runs may take MAX_CELLS_PER_VALUE matrix cells for each stored value, or MIN_CELL_LIMIT if that is more.
MAX_CELLS_PER_VALUE = 4
MIN_CELL_LIMIT = 1_000_000
# The order and types of these fields are part of the format. Their names are not.
RESULT_FIELDS = (
    ("time", "<i8"),
    ("score", "<f8"),
    ("incdgof", "<f8"),
    ("model", "<i4"),
    ("outcome", "u1"),
    ("tier", "u1"),
    ("alarm", "?"),  # a process episode is open; format 1 lacks this field
)

type RecordArray = NDArray[np.void]


class RecordRun(NamedTuple):
    """Consecutive records of one asset that have the same sensors."""

    sensors: tuple[str, ...]
    records: RecordArray


class BlockColumns(TypedDict):
    """The columns of the `blocks` table that are derived from a block's records."""

    earliest: int
    latest: int
    readings: int
    peak: float | None
    sensors: bytes
    records: bytes


class StoredReadings(msgspec.Struct, frozen=True, eq=False):
    """Readings with the scorer's result for each."""

    readings: Readings
    results: RecordArray  # (rows,) with RESULT_FIELDS; `model` is 0 if the asset had no model
    excluded_mask: BoolArray  # (rows, sensors): values that the scorer excluded, such as those of a stuck sensor

    def select_rows(self, selector: slice | NDArray[Any]) -> StoredReadings:
        """Return the rows at a slice, an index array or a Boolean mask."""
        return StoredReadings(self.readings.select_rows(selector), self.results[selector], self.excluded_mask[selector])

    def get_valid_readings(self) -> Readings:
        """Return the readings with NaN in place of the excluded values."""
        values = np.where(self.excluded_mask, np.nan, self.readings.values)
        return msgspec.structs.replace(self.readings, values=values)


class RecordChunk(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Uncompressed records sent from the scorer to the recorder, which therefore never parses the JSON scores.

    It is encoded as an array, so the order of the fields is part of the format.
    """

    format: RecordFormat
    asset: str
    model: int | None
    sensors: tuple[str, ...]
    content: bytes
    progress: EpisodeProgress | None = None  # set while a process episode is open

    def __post_init__(self) -> None:
        record_size = _get_record_dtype(len(self.sensors), self.format).itemsize
        if not self.content or len(self.content) % record_size:
            raise ValueError(f"content must be one or more records of {record_size} bytes, got {len(self.content)}")


def encode_chunks(batch: ScoreBatch) -> list[RecordChunk]:
    """Encode each asset of `batch` as chunks of about TARGET_CHUNK_BYTES each."""
    scores = batch.rows
    readings = scores.readings
    records = np.zeros(len(readings), _get_record_dtype(len(readings.sensors)))
    records["time"] = readings.times
    records["values"] = readings.values
    records["model"] = np.repeat([version or 0 for version in batch.model_versions], np.diff(batch.row_offsets))
    records["score"] = scores.score
    records["incdgof"] = scores.incdgof
    records["outcome"] = scores.outcome
    records["tier"] = scores.tier
    records["alarm"] = scores.alarm
    row_offsets = batch.row_offsets.tolist()
    if scores.missing is not None:
        for index in find_blocks(batch.row_offsets, scores.missing.any(1)):
            rows = slice(*row_offsets[index : index + 2])
            excluded_mask = _align_mask(scores.missing[rows], batch.model_sensors[index], batch.readings[index].sensors)
            records["excluded_bits"][rows] = np.packbits(excluded_mask, axis=1)
    alarm_indices = find_blocks(batch.row_offsets, scores.alarm)
    record_size = records.itemsize
    chunk_length = TARGET_CHUNK_BYTES // record_size + 1
    record_bytes = records.tobytes()
    chunks = []
    for index, (block, version) in enumerate(zip(batch.readings, batch.model_versions, strict=True)):
        start = row_offsets[index]
        asset_end = row_offsets[index + 1]
        while start < asset_end:
            end = min(start + chunk_length, asset_end)
            content = record_bytes[start * record_size : end * record_size]
            has_progress = end == asset_end and index in alarm_indices
            progress = compute_progress(batch.select_asset(index)) if has_progress else None
            chunks.append(RecordChunk(RECORD_FORMAT, block.asset, version, block.sensors, content, progress))
            start = end
    return chunks


def join_chunks(chunks: Iterable[RecordChunk]) -> Iterator[tuple[RecordChunk, RecordArray]]:
    """Yield the first chunk and all records of each run of chunks with the same asset, model, sensors and format."""
    get_run_key = attrgetter("asset", "model", "sensors", "format")
    for _, group in groupby(sorted(chunks, key=attrgetter("asset")), get_run_key):
        run = list(group)
        content = b"".join([chunk.content for chunk in run])
        yield run[0], _decode_records(content, len(run[0].sensors), run[0].format)


def create_compressor() -> zstd.ZstdCompressor:
    """Create a compressor for `compress_block`. Creation is expensive, so reuse it for a batch of blocks."""
    return zstd.ZstdCompressor(
        options={
            zstd.CompressionParameter.compression_level: COMPRESSION_LEVEL,
            zstd.CompressionParameter.checksum_flag: 1,
        }
    )


def compress_block(sensors: tuple[str, ...], records: RecordArray, compressor: zstd.ZstdCompressor) -> BlockColumns:
    """Compress `records`, which must not be empty, into one block."""
    times = records["time"]
    peak_score = float(np.fmax.reduce(records["score"]))
    return {
        "earliest": int(np.minimum.reduce(times)),
        "latest": int(np.maximum.reduce(times)),
        "readings": len(records),
        "peak": None if math.isnan(peak_score) else peak_score,
        "sensors": msgspec.json.encode(sensors),
        "records": bytes([RECORD_FORMAT]) + compressor.compress(records.tobytes(), compressor.FLUSH_FRAME),
    }


def recompress_readings(stored: StoredReadings) -> BlockColumns:
    """Compress readings that were loaded from several blocks into one block."""
    records = np.empty(len(stored.readings), _get_record_dtype(len(stored.readings.sensors)))
    records["values"] = stored.readings.values
    records["excluded_bits"] = np.packbits(stored.excluded_mask, axis=1)
    for name, _ in RESULT_FIELDS:
        records[name] = stored.results[name]
    return compress_block(stored.readings.sensors, records, create_compressor())


def decompress_blocks(blocks: Iterable[Sequence[Any]]) -> list[RecordRun]:
    """Decompress rows that begin with the `sensors` and `records` columns, joining neighbours with equal sensors.

    Raises InvalidInputError if a block is corrupt or has a newer format.
    """
    runs = []
    for (encoded_sensors, format_byte), group in groupby(blocks, lambda block: (block[0], block[1][:1])):
        record_format = int.from_bytes(format_byte)
        if record_format > RECORD_FORMAT:
            raise InvalidInputError(
                f"stored readings have format {record_format}, from a newer plantwatch: upgrade this one"
            )
        try:
            sensors = msgspec.json.decode(encoded_sensors, type=tuple[str, ...])
            content = b"".join([zstd.decompress(block[1][1:]) for block in group])
            runs.append(RecordRun(sensors, _decode_records(content, len(sensors), record_format)))
        except (zstd.ZstdError, ValueError) as error:
            raise InvalidInputError(f"stored readings are corrupt: {error}") from None
    return runs


def merge_runs(asset: str, runs: Sequence[RecordRun]) -> StoredReadings:
    """Merge one asset's `runs`, sorted by time. Readings with equal timestamps keep their order of arrival.

    The result has the union of the sensors, without the rarest if the matrix would be too sparse.
    """
    runs = runs or [RecordRun((), np.empty(0, _get_record_dtype(0)))]
    sensors = _select_frequent_sensors(runs)
    row_count = sum(len(run.records) for run in runs)
    results = np.empty(row_count, list(RESULT_FIELDS))
    for name, _ in RESULT_FIELDS:
        results[name] = np.concatenate([run.records[name] for run in runs])
    values = np.empty((row_count, len(sensors)))
    excluded_mask = np.zeros((row_count, len(sensors)), np.bool_)
    rows = slice(0)
    for run_sensors, records in runs:
        rows = slice(rows.stop, rows.stop + len(records))
        values[rows] = Readings(asset, run_sensors, records["time"], records["values"]).select_columns(sensors)
        if records["excluded_bits"].any():
            run_mask = np.unpackbits(records["excluded_bits"], axis=1, count=len(run_sensors))
            excluded_mask[rows] = _align_mask(run_mask, run_sensors, sensors)
    times = results["time"].copy()
    stored = StoredReadings(Readings(asset, sensors, times, values), results, excluded_mask)
    return stored.select_rows(np.argsort(times, kind="stable")) if (np.diff(times) < 0).any() else stored


@lru_cache(maxsize=256)
def _get_record_dtype(sensor_count: int, record_format: int = RECORD_FORMAT) -> np.dtype[np.void]:
    result_fields = RESULT_FIELDS[:-1] if record_format == 1 else RESULT_FIELDS
    mask_byte_count = math.ceil(sensor_count / 8)
    return np.dtype([*result_fields, ("values", "<f8", (sensor_count,)), ("excluded_bits", "u1", (mask_byte_count,))])


def _decode_records(content: bytes, sensor_count: int, record_format: int) -> RecordArray:
    """Return the records of `content` in the current format, with zeros in the fields that an older one lacks."""
    records = np.frombuffer(content, _get_record_dtype(sensor_count, record_format))
    if record_format == RECORD_FORMAT:
        return records
    upgraded = np.zeros(len(records), _get_record_dtype(sensor_count))
    upgraded[list(records.dtype.names or ())] = records
    return upgraded


def _select_frequent_sensors(runs: Sequence[RecordRun]) -> tuple[str, ...]:
    """Return the most frequent sensors within the cell limit, in order of first appearance.

    Without the limit, a new sensor name in each reading would make the matrix quadratic in the row count.
    """
    value_counts: Counter[str] = Counter()
    for sensors, records in runs:
        value_counts.update(dict.fromkeys(sensors, len(records)))
    row_count = sum(len(run.records) for run in runs)
    max_cell_count = max(MAX_CELLS_PER_VALUE * value_counts.total(), MIN_CELL_LIMIT)
    frequent_sensors = dict(value_counts.most_common(max_cell_count // max(row_count, 1)))
    return tuple(sensor for sensor in value_counts if sensor in frequent_sensors)


def _align_mask(mask: NDArray[Any], mask_sensors: tuple[str, ...], target_sensors: tuple[str, ...]) -> BoolArray:
    """Reorder the columns of `mask`, matching names as for values. An absent sensor's column is False."""
    mask_readings = Readings("", mask_sensors, np.empty(len(mask), np.int64), mask.astype(float))
    aligned_mask: BoolArray = mask_readings.select_columns(target_sensors) == 1
    return aligned_mask
