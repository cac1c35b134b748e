"""The recorder's transaction, which stores readings, episodes and consumer offsets atomically."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from worker.monitoring.auditing.windows import get_window_length
from worker.monitoring.messages import OUTCOMES, Alert
from worker.readings import get_current_timestamp
from worker.store import actions, blocks, episodes, outbox, tables
from worker.store.blocks import RecordArray, RecordChunk
from worker.store.database import begin_transaction, create_upsert, insert_rows
from worker.store.episode_progress import EpisodeProgress, update_open_episodes

type PartitionKey = tuple[str, int]  # topic and partition number
type ModelKey = tuple[str, int]  # asset and version
type ColumnValues = dict[str, Any]

OUT_OF_ORDER_OUTCOMES = frozenset(OUTCOMES.index(name) for name in ("late", "repeated", "ahead of time"))
LATEST_TIME_COLUMNS = ("latest", "second_latest", "third_latest")
IDLE_GRACE_INTERVALS = 3  # sample intervals after a live reading during which its window is not idle
MAX_CACHED_INTERVAL_COUNT = 100_000
QUERY_KEY_COUNT = 1000

_sample_intervals = WeakKeyDictionary[Engine, dict[ModelKey, int]]()


class PreparedBatch(msgspec.Struct, frozen=True):
    """The input of `write_batch`."""

    runs: list[tuple[RecordChunk, RecordArray]]
    asset_rows: dict[str, ColumnValues]
    alerts: Sequence[Alert]
    outbox_alerts: Sequence[Alert]
    progress_by_asset: dict[str, EpisodeProgress]


def prepare_batch(
    chunks: Sequence[RecordChunk], alerts: Sequence[Alert], outbox_alerts: Sequence[Alert] = ()
) -> PreparedBatch:
    """Do the work that needs no database. `outbox_alerts` are raised by the recorder itself and must be published."""
    runs = list(blocks.join_chunks(chunks))
    asset_rows: dict[str, ColumnValues] = {}
    for chunk, records in runs:
        earlier_row = asset_rows.get(chunk.asset, {})
        latest_times = [*_list_latest_in_order_times(records), *map(earlier_row.get, LATEST_TIME_COLUMNS)]
        last_record = records[-1]
        score = float(last_record["score"])
        asset_rows[chunk.asset] = {
            "asset": chunk.asset,
            **dict(zip(LATEST_TIME_COLUMNS, latest_times, strict=False)),
            "outcome": int(last_record["outcome"]),
            "score": None if math.isnan(score) else score,
            "tier": int(last_record["tier"]),
            "model": chunk.model,
        }
    return PreparedBatch(runs, asset_rows, alerts, outbox_alerts, _merge_progress(chunks))


def write_batch(
    engine: Engine,
    batch: PreparedBatch,
    consumer: str,
    offsets: Mapping[PartitionKey, tuple[int | None, int]],
    now: int | None = None,
) -> bool:
    """Store `batch` and compare-and-set each partition's offset. `now` is the arrival time, by default the current.

    `offsets` has each partition's expected stored offset (None if there is none) and its new one. Returns False, having
    stored nothing, if another recorder has changed one of them.
    """
    now = get_current_timestamp() if now is None else now
    block_rows, window_rows = _build_block_and_window_rows(engine, batch, now)
    asset_rows = [batch.asset_rows[asset] | {"arrived": now} for asset in sorted(batch.asset_rows)]
    with begin_transaction(engine) as connection:
        for partition, (expected_offset, new_offset) in sorted(offsets.items()):
            if not _compare_and_set_offset(connection, consumer, partition, expected_offset, new_offset):
                connection.rollback()
                return False
        if batch.outbox_alerts:
            outbox.enqueue_alerts(connection, batch.outbox_alerts)
        if block_rows:
            _upsert_windows(connection, window_rows)
            _upsert_assets(connection, asset_rows)
            insert_rows(connection, tables.blocks.insert(), block_rows)
        episodes.upsert_episodes(connection, batch.alerts)
        for alert in batch.alerts:
            if alert.command:
                actions.insert_action(connection, alert, alert.command)
        update_open_episodes(connection, batch.progress_by_asset)
    return True


def load_offsets(engine: Engine, consumer: str) -> dict[PartitionKey, int]:
    """Return the offset of the next message that `consumer` must record from each partition."""
    with engine.connect() as connection:
        rows = connection.execute(tables.offsets.select().where(tables.offsets.c.consumer == consumer))
        return {(row.topic, row.partition): row.position for row in rows}


def _merge_progress(chunks: Sequence[RecordChunk]) -> dict[str, EpisodeProgress]:
    progress_by_asset: dict[str, EpisodeProgress] = {}
    for chunk in chunks:
        if chunk.progress:
            progress_by_asset[chunk.asset] = progress_by_asset.get(chunk.asset, chunk.progress).merge(chunk.progress)
    return progress_by_asset


def _list_latest_in_order_times(records: RecordArray) -> list[int]:
    """Return a time for up to each of LATEST_TIME_COLUMNS, the newest first."""
    newest_first = slice(None, -len(LATEST_TIME_COLUMNS) - 1, -1)
    times = records["time"]
    if not OUT_OF_ORDER_OUTCOMES.isdisjoint(records["outcome"][newest_first].tolist()):
        times = times[~np.isin(records["outcome"], list(OUT_OF_ORDER_OUTCOMES))]
    latest_times: list[int] = times[newest_first].tolist()
    return latest_times


def _build_block_and_window_rows(
    engine: Engine, batch: PreparedBatch, now: int
) -> tuple[list[ColumnValues], list[ColumnValues]]:
    """Return the new blocks, each within one window, and the increments of their windows."""
    compressor = blocks.create_compressor()
    block_rows = []
    window_rows: dict[tuple[str, int, int], ColumnValues] = {}
    intervals = _load_sample_intervals(engine, {(chunk.asset, chunk.model) for chunk, _ in batch.runs if chunk.model})
    for chunk, records in batch.runs:
        sample_interval = intervals.get((chunk.asset, chunk.model or 0))
        window_length = get_window_length(sample_interval)
        grace_period = IDLE_GRACE_INTERVALS * (sample_interval or 0)
        for window_start, window_records in _split_by_window(records, window_length):
            window_row: ColumnValues = {
                "asset": chunk.asset,
                "started": window_start,
                "ended": window_start + window_length,
            }
            block = blocks.compress_block(chunk.sensors, window_records, compressor)
            block_rows.append({**window_row, **block})
            # A slow asset is not idle between two readings. Replayed history gets no grace period.
            is_live = abs(now - block["latest"]) < grace_period
            expected_time = now + grace_period if is_live else now
            window_row |= {"readings": 0, "arrived": now, "expected": expected_time, "due": True}
            window_key = (chunk.asset, window_start, window_length)
            window_rows.setdefault(window_key, window_row)["readings"] += len(window_records)
    # All recorders lock windows in the same order, which prevents deadlocks.
    return block_rows, [window_rows[key] for key in sorted(window_rows)]


def _split_by_window(records: RecordArray, window_length: int) -> Iterator[tuple[int, RecordArray]]:
    """Yield each window's start time and records, in their order of arrival."""
    window_indices = records["time"] // window_length
    min_index = int(window_indices.min())
    if min_index == window_indices.max():
        yield min_index * window_length, records
        return
    order = np.argsort(window_indices, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(window_indices[order])) + 1):
        yield int(window_indices[rows[0]]) * window_length, records.take(rows)


def _load_sample_intervals(engine: Engine, model_keys: set[ModelKey]) -> dict[ModelKey, int]:
    """Return the sample intervals of those models that exist, and of others that were loaded before."""
    intervals = _sample_intervals.setdefault(engine, {})
    if len(intervals) > MAX_CACHED_INTERVAL_COUNT:
        intervals.clear()
    columns = tables.models.c
    for keys in batched(model_keys - intervals.keys(), QUERY_KEY_COUNT, strict=False):
        assets, versions = map(set, zip(*keys, strict=True))
        query = sql.select(*columns["asset", "version", "step"])
        with engine.connect() as connection:
            rows = connection.execute(query.where(columns.asset.in_(assets), columns.version.in_(versions)))
            intervals |= {(asset, version): interval for asset, version, interval in rows}
    return intervals


def _compare_and_set_offset(
    connection: Connection, consumer: str, partition: PartitionKey, expected_offset: int | None, new_offset: int
) -> bool:
    topic, partition_number = partition
    key = {"consumer": consumer, "topic": topic, "partition": partition_number}
    position = tables.offsets.c.position
    if expected_offset is None:
        insert = create_upsert(connection, tables.offsets).values(**key, position=new_offset).on_conflict_do_nothing()
        return connection.scalar(insert.returning(position)) is not None
    update = tables.offsets.update().filter_by(**key, position=expected_offset).values(position=new_offset)
    return connection.scalar(update.returning(position)) is not None


def _upsert_windows(connection: Connection, rows: list[ColumnValues]) -> None:
    insert = create_upsert(connection, tables.windows)
    changes: ColumnValues = {name: insert.excluded[name] for name in ("arrived", "expected", "due")}
    changes["readings"] = tables.windows.c.readings + insert.excluded.readings
    insert_rows(connection, insert.on_conflict_do_update(index_elements=tables.windows.primary_key, set_=changes), rows)


def _upsert_assets(connection: Connection, rows: list[ColumnValues]) -> None:
    insert = create_upsert(connection, tables.assets)
    changes: ColumnValues = {name: insert.excluded[name] for name in ("arrived", "outcome", "score", "tier", "model")}
    # The stored times shift by the number of new ones.
    new_times = [insert.excluded[name] for name in LATEST_TIME_COLUMNS]
    for index, name in enumerate(LATEST_TIME_COLUMNS):
        shifted_times = [
            (new_times[new_count].is_(None), tables.assets.c[LATEST_TIME_COLUMNS[index - new_count]])
            for new_count in range(index + 1)
        ]
        changes[name] = sql.case(*shifted_times, else_=new_times[index])
    insert_rows(connection, insert.on_conflict_do_update(index_elements=["asset"], set_=changes), rows)
