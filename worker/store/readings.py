"""Loading, compacting and expiring stored readings."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, Engine, Row

from worker.readings import Readings, TimeRange
from worker.store import blocks, episodes, tables
from worker.store.blocks import BlockColumns, RecordRun, StoredReadings
from worker.store.database import begin_transaction
from worker.store.windows import WindowKey, build_overlap_filter

ALL_TIME = TimeRange()
CHUNK_READING_COUNT = 100_000
MIN_SAMPLED_WINDOWS = 24
INVERSE_GOLDEN_RATIO = 0.6180339887
RETAINED_WINDOWS_PER_LABEL = 24
DELETIONS_PER_TRANSACTION = 100  # bounds how long the recorder waits for a lock
SELECT_WINDOW_BLOCKS = (
    sql.select(*tables.blocks.c["sensors", "records", "id", "readings"])
    .filter_by(asset=sql.bindparam("asset"), started=sql.bindparam("started"), ended=sql.bindparam("ended"))
    .order_by(tables.blocks.c.id)
)


class StoredBlock(NamedTuple):
    """A row of `blocks`, in the form that `blocks.decompress_blocks` takes."""

    encoded_sensors: bytes
    compressed_records: bytes
    id: int
    reading_count: int


class BlockCompaction(NamedTuple):
    """One block that replaces a window's blocks from `first_id` to `last_id`, inclusive."""

    first_id: int
    last_id: int
    columns: BlockColumns


def load_readings(engine: Engine, asset: str, time_range: TimeRange = ALL_TIME) -> StoredReadings:
    """Return the asset's readings in `time_range`, sorted by time. Raises InvalidInputError for an unreadable block."""
    runs = _load_runs(
        engine,
        build_overlap_filter(tables.blocks, asset, time_range),
        tables.blocks.c.latest >= int(time_range.start),
        tables.blocks.c.earliest < int(time_range.end),
    )
    stored = blocks.merge_runs(asset, runs)
    return stored.select_rows(time_range.find_slice(stored.readings.times))


def iterate_readings(engine: Engine, asset: str, time_range: TimeRange = ALL_TIME) -> Iterator[Readings]:
    """Yield the readings of `load_readings` in chunks of about CHUNK_READING_COUNT."""
    for chunk_range in list_chunk_ranges(engine, asset, time_range):
        yield load_readings(engine, asset, chunk_range).readings


def list_chunk_ranges(engine: Engine, asset: str, time_range: TimeRange) -> list[TimeRange]:
    """Split `time_range` at window boundaries, into ranges of about CHUNK_READING_COUNT readings."""
    chunk_ranges = []
    chunk_start = time_range.start
    reading_count = 0
    for window in _list_windows(engine, asset, time_range):
        if reading_count >= CHUNK_READING_COUNT and window.started > chunk_start:
            chunk_ranges.append(TimeRange(chunk_start, window.started))
            chunk_start = window.started
            reading_count = 0
        reading_count += window.readings
    return [*chunk_ranges, TimeRange(chunk_start, time_range.end)] if reading_count else chunk_ranges


def count_readings(engine: Engine, asset: str, time_range: TimeRange = ALL_TIME) -> int:
    """Count the readings of the windows that overlap `time_range`: an upper bound for the range itself."""
    query = sql.select(sql.func.sum(tables.windows.c.readings)).where(
        build_overlap_filter(tables.windows, asset, time_range)
    )
    with engine.connect() as connection:
        return int(connection.scalar(query) or 0)


def sample_readings(
    engine: Engine,
    asset: str,
    time_range: TimeRange,
    max_reading_count: int,
    required_ranges: Sequence[TimeRange] = (),
) -> StoredReadings:
    """Return about `max_reading_count` of the readings in `time_range`, from evenly spaced windows.

    Windows that overlap `required_ranges` are added in full. A very long required range is itself subsampled.
    """
    windows = _list_windows(engine, asset, time_range)[::-1]
    total_count = sum(window.readings for window in windows)
    if total_count <= max_reading_count:
        return load_readings(engine, asset, time_range)
    # A low-discrepancy sequence, because every n-th window could be the same hour of each day.
    window_fraction = max(max_reading_count / total_count, MIN_SAMPLED_WINDOWS / len(windows))
    sampled_windows = [
        window for index, window in enumerate(windows) if index * INVERSE_GOLDEN_RATIO % 1 < window_fraction
    ]
    row_fraction = min(1, max_reading_count / sum(window.readings for window in sampled_windows))
    row_limits = {window.started: math.ceil(row_fraction * window.readings) for window in sampled_windows}
    for required_range in required_ranges:
        required_windows = [
            window for window in windows if window.started < required_range.end and window.ended > required_range.start
        ]
        stride = math.ceil(len(required_windows) / len(sampled_windows)) or 1
        row_limits |= {window.started: window.readings for window in required_windows[::stride]}
    columns = tables.blocks.c
    runs = []
    for window_start, remaining_count in sorted(row_limits.items()):
        for sensors, records in _load_runs(engine, columns.asset == asset, columns.started == window_start):
            selected_records = records[time_range.compute_mask(records["time"])][:remaining_count].copy()
            runs.append(RecordRun(sensors, selected_records))
            remaining_count -= len(selected_records)
    return blocks.merge_runs(asset, runs)


def load_window_blocks(engine: Engine, window: WindowKey) -> list[StoredBlock]:
    """Return the compressed blocks of `window`, in order of arrival."""
    with engine.connect() as connection:
        return list(map(StoredBlock._make, connection.execute(SELECT_WINDOW_BLOCKS, window._asdict()).all()))


def compact_blocks(connection: Connection, window: WindowKey, compaction: BlockCompaction) -> None:
    """Apply `compaction`. The new block reuses the first id, which preserves the order of arrival."""
    is_replaced = tables.blocks.c.id.between(compaction.first_id + 1, compaction.last_id)
    connection.execute(tables.blocks.delete().filter_by(**window._asdict()).where(is_replaced))
    connection.execute(tables.blocks.update().filter_by(id=compaction.first_id), compaction.columns)


def delete_expired_readings(engine: Engine, arrived_before: int) -> int:
    """Delete the windows whose last reading arrived before `arrived_before`, and return their count.

    The first windows of a labelled episode are retained, because retraining uses them. Expired assets without a model
    are deleted too.
    """
    is_expired = tables.windows.c.arrived < arrived_before
    with engine.connect() as connection:
        rows = connection.execute(sql.select(*tables.windows.primary_key.columns).where(is_expired)).all()
        labelled_ranges = episodes.get_labelled_ranges(connection)
    expired_windows = [
        window
        for window in map(WindowKey._make, rows)
        if not _is_retained(window, labelled_ranges.get(window.asset, ()))
    ]
    deleted_count = 0
    for batch in batched(expired_windows, DELETIONS_PER_TRANSACTION, strict=False):
        with begin_transaction(engine) as connection:
            for window in sorted(batch):
                key = window._asdict()
                if connection.execute(tables.windows.delete().filter_by(**key).where(is_expired)).rowcount:
                    connection.execute(tables.blocks.delete().filter_by(**key))
                    deleted_count += 1
    assets = tables.assets
    with begin_transaction(engine) as connection:
        connection.execute(assets.delete().where(assets.c.arrived < arrived_before, assets.c.model.is_(None)))
    return deleted_count


def _is_retained(window: WindowKey, labelled_ranges: Sequence[TimeRange]) -> bool:
    retained_duration = RETAINED_WINDOWS_PER_LABEL * (window.ended - window.started)
    return any(
        episode.start < window.ended and window.started <= min(episode.last, episode.start + retained_duration)
        for episode in labelled_ranges
    )


def _list_windows(engine: Engine, asset: str, time_range: TimeRange) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return `started`, `ended` and `readings` of the windows that overlap `time_range`, oldest first."""
    columns = tables.windows.c
    query = (
        sql.select(columns.started, columns.ended, columns.readings)
        .where(build_overlap_filter(tables.windows, asset, time_range))
        .order_by(columns.started)
    )
    with engine.connect() as connection:
        return connection.execute(query).all()


def _load_runs(engine: Engine, *conditions: ColumnElement[bool]) -> list[RecordRun]:
    columns = tables.blocks.c
    query = sql.select(columns.sensors, columns.records, columns.id).where(*conditions)
    with engine.connect() as connection:
        rows = connection.execute(query).all()
    # ORDER BY would make the database copy every block into its sort buffer.
    return blocks.decompress_blocks(sorted(rows, key=attrgetter("id")))
