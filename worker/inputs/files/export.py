"""The parsed content of an export file, readable whole or in chunks."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from worker.inputs.config import AssemblyConfig
from worker.inputs.files.external_sort import ExternalSorter
from worker.inputs.files.file_clock import FileClock
from worker.inputs.files.labels import FaultLabel
from worker.inputs.tags import TagDefinition, TagTable
from worker.readings import Float64Array, IndexArray, Readings, Samples, TimestampArray, concatenate_readings
lazy from worker.inputs.assembly import assemble_rows, flush_rows  # loads Numba, which a wide file does not need

MAX_HISTORY_VALUES = 16_000_000
MAX_HISTORY_SEGMENTS = 256
_MAX_ASSEMBLED_VALUES = 2_000_000  # per chunk
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


class AssetIndexEntry(NamedTuple):
    """Locates an asset's rows in the sorter."""

    key: int
    sensors: dict[int, TagDefinition]  # by column of the stored values or, in the long layout, by tag code
    row_count: int  # an estimate in the long layout
    layout: Literal["wide", "sparse", "long"]  # sparse is wide, but an empty cell means that the value is unchanged
    repeat_spacing: int = 0  # microseconds between a tag's values that share a timestamp, in the long layout


@dataclass
class Export:
    """A fully parsed and validated file: no method raises an input error."""

    sorter: ExternalSorter
    asset_index: dict[str, AssetIndexEntry]
    tag_table: TagTable
    assembly_config: AssemblyConfig
    excluded_columns: dict[str, str]
    """The reason for each column or tag that is not a sensor."""
    labels: dict[str, list[FaultLabel]]
    """The faults by asset, if the file has a label column."""
    notes: list[str]
    """How the file was interpreted, for the user to verify."""
    empty_assets: list[str]
    """The assets that the file names but has no value of. They are not in `asset_index`."""
    clock: FileClock

    @property
    def asset_names(self) -> list[str]:
        return list(self.asset_index)

    def get_sensors(self, asset: str) -> tuple[str, ...]:
        return tuple(tag.sensor for tag in self.asset_index[asset].sensors.values())

    def get_row_count(self, asset: str) -> int:
        """Return the asset's number of rows, which is an estimate if they are assembled from samples."""
        return self.asset_index[asset].row_count

    def get_time_bounds(self, asset: str) -> tuple[int, int]:
        """Return the asset's first and last timestamps. This reads all its rows."""
        bounds = [int(timestamp) for chunk in self._iter_unscaled_chunks(asset) for timestamp in chunk.times[[0, -1]]]
        return min(bounds), max(bounds)

    def read_all(self) -> list[Readings]:
        """Load every asset's readings into memory, each in time order."""
        return [_concatenate_chunks(list(self.iter_chunks(asset))) for asset in self.asset_index]

    def iter_chunks(self, asset: str) -> Iterator[Readings]:
        """Yield the asset's scaled rows in time order, a few million values at a time."""
        for chunk in self._iter_unscaled_chunks(asset):
            for column, tag in enumerate(self.asset_index[asset].sensors.values()):
                if (tag.scale, tag.offset) != (1, 0):
                    chunk.values[:, column] = chunk.values[:, column] * tag.scale + tag.offset
            yield chunk

    def iter_raw_chunks(self, asset: str) -> Iterator[Readings]:
        """Like `iter_chunks`, but with the file's tag names and values, for a worker that applies the tag table."""
        tags = self.asset_index[asset].sensors.values()
        names = tuple(tag.name if self.tag_table.find_tag(tag.name, asset) else tag.sensor for tag in tags)
        for chunk in self._iter_unscaled_chunks(asset):
            for column, tag in enumerate(tags):
                # The worker cannot scale a tag that the table does not list, such as one prefixed with its location.
                if (tag.scale, tag.offset) != (1, 0) and not self.tag_table.find_tag(names[column], asset):
                    chunk.values[:, column] = chunk.values[:, column] * tag.scale + tag.offset
            yield Readings(asset, names, chunk.times, chunk.values)

    def sample_history(
        self, asset: str, *, start: int | None = None, end: int | None = None, max_value_count: int = MAX_HISTORY_VALUES
    ) -> Readings:
        """Return training rows with `start` <= time < `end`; None is unbounded.

        Above `max_value_count` values, the result is segments of consecutive rows spread evenly over that range.
        """
        sensors = self.get_sensors(asset)
        segment_length = max(1, max_value_count // MAX_HISTORY_SEGMENTS // len(sensors))
        segments: dict[int, list[Readings]] = {}
        row_offset = 0
        for chunk in self.iter_chunks(asset):
            if end is not None and not len(chunk := chunk.select_rows(chunk.times < end)):
                break
            if start is not None and not len(chunk := chunk.select_rows(chunk.times >= start)):
                continue
            for segment in range(row_offset // segment_length, (row_offset + len(chunk) - 1) // segment_length + 1):
                segments.setdefault(segment, [])
                if len(segments) > MAX_HISTORY_SEGMENTS:
                    # Unlike a fixed stride, a golden-ratio sequence cannot alias with daily cycles.
                    del segments[max(segments, key=lambda index: index * _INVERSE_GOLDEN_RATIO % 1)]
                if segment in segments:
                    start_row = segment * segment_length - row_offset
                    rows = chunk.select_rows(slice(max(start_row, 0), start_row + segment_length))
                    segments[segment].append(deepcopy(rows))  # a view would keep the whole chunk in memory
            row_offset += len(chunk)
        if not segments:
            return Readings(asset, sensors, np.empty(0, np.int64), np.empty((0, len(sensors))))
        return _concatenate_chunks([chunk for chunks in segments.values() for chunk in chunks])

    def _iter_unscaled_chunks(self, asset: str) -> Iterator[Readings]:
        entry = self.asset_index[asset]
        sensors = self.get_sensors(asset)
        if entry.layout != "wide":
            for chunk in filter(len, self._iter_assembled_chunks(asset)):
                yield Readings(asset, sensors, chunk.times, chunk.select_columns(sensors))
            return
        for times, values in self.sorter.iter_chunks(entry.key):
            if len(sensors) != values.shape[1]:
                values = values.take(list(entry.sensors), axis=1)
            yield Readings(asset, sensors, times, values)

    def _iter_assembled_chunks(self, asset: str) -> Iterator[Readings]:
        entry = self.asset_index[asset]
        sensors = self.get_sensors(asset)
        sensor_codes = np.array(list(entry.sensors))  # ascending
        batch_size = max(1, _MAX_ASSEMBLED_VALUES // len(sensors))  # each sample may produce a whole row
        state = None
        for times, cells in self.sorter.iter_chunks(entry.key):
            if entry.layout == "long":
                rows = np.flatnonzero(np.isin(cells[:, 0], sensor_codes))
                if entry.repeat_spacing:
                    times[:] += entry.repeat_spacing * rank_repeated_samples(times, cells)
                    rows = rows[np.argsort(times[rows], kind="stable")]
                columns = np.searchsorted(sensor_codes, cells[rows, 0])
                values = cells[rows, 1]
            else:
                rows, columns = np.nonzero(~np.isnan(cells[:, sensor_codes]))
                values = cells[rows, sensor_codes[columns]]
            for start in range(0, len(rows), batch_size):
                batch = slice(start, start + batch_size)
                samples = Samples(asset, sensors, times[rows[batch]], columns[batch].astype(np.int32), values[batch])
                state, readings = assemble_rows(state, samples, self.assembly_config, len(sensors))
                yield readings
        if state:
            yield flush_rows(state, self.assembly_config)[1]


def rank_repeated_samples(times: TimestampArray, rows: Float64Array) -> IndexArray:
    """Return the index of each (tag code, value) row among those with its tag and time, or 0 if their values agree.

    `times` is sorted.
    """
    ranks = np.zeros(len(times), np.intp)
    order = np.argsort(rows[:, 0].astype(np.uint16), kind="stable")  # a radix sort, which keeps the order of times
    is_repeat = (np.diff(times[order]) == 0) & (np.diff(rows[order, 0]) == 0)
    if is_repeat.any():
        is_first = np.concatenate([[True], ~is_repeat])
        starts = np.flatnonzero(is_first)
        values = rows[order, 1]
        has_conflict = np.fmin.reduceat(values, starts) < np.fmax.reduceat(values, starts)
        groups = np.cumsum(is_first) - 1
        ranks[order] = (np.arange(len(order)) - starts[groups]) * has_conflict[groups]
    return ranks


def _concatenate_chunks(chunks: list[Readings]) -> Readings:
    return chunks[0] if len(chunks) == 1 else concatenate_readings(chunks)
