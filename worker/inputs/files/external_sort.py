"""An external merge sort of rows by key and time, which spills to a temporary file when memory is full."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.readings import Float64Array, TimestampArray

MAX_BUFFER_BYTES = 128_000_000
VALUES_PER_CHUNK = 2_000_000  # approximate size of an output chunk
INDEX_ENTRIES_PER_CHUNK = 64  # timestamps kept in memory for each chunk's worth of rows

type KeyArray = NDArray[np.int64]
type TimedRows = tuple[TimestampArray, Float64Array]  # shapes (rows,) and (rows, columns)


class SortedRun(NamedTuple):
    """Rows of one key in time order."""

    storage: TimedRows | int  # the arrays, or their offset in the spill file
    shape: tuple[int, ...]
    sparse_index: TimestampArray  # every nth timestamp, starting with the first
    last_time: int


class ExternalSorter:
    """Accepts rows in any order, and returns those of each integer key in time order."""

    def __init__(self) -> None:
        self._buffer: list[tuple[KeyArray, TimestampArray, Float64Array]] = []
        self._buffer_bytes = 0
        self._runs_by_key: dict[int, list[SortedRun]] = defaultdict(list)
        self._spill_file: IO[bytes] | None = None

    def add_rows(self, keys: KeyArray, times: TimestampArray, values: Float64Array) -> None:
        if len(times):
            self._buffer.append((keys, times, values))
            self._buffer_bytes += keys.nbytes + times.nbytes + values.nbytes
        if self._buffer_bytes > MAX_BUFFER_BYTES:
            self._flush_buffer(spill=True)

    def iter_chunks(self, key: int) -> Iterator[TimedRows]:
        """Yield copies of the rows of `key`. Rows with equal times stay in one chunk, in insertion order."""
        self._flush_buffer(spill=False)
        if not (runs := self._runs_by_key[key]):
            return
        index_times = np.sort(np.concatenate([run.sparse_index for run in runs]))
        chunk_starts = np.unique(index_times[::INDEX_ENTRIES_PER_CHUNK])
        for start, end in pairwise([*chunk_starts.tolist(), max(run.last_time for run in runs) + 1]):
            overlapping_runs = [run for run in runs if run.sparse_index[0] < end and run.last_time >= start]
            yield self._merge_runs(overlapping_runs, start, end)

    def _flush_buffer(self, spill: bool) -> None:
        buffer = self._buffer
        self._buffer = []
        self._buffer_bytes = 0
        for key, rows in _group_by_key(buffer):
            times, values = _sort_by_time(*rows)
            sparse_index = times[:: max(1, VALUES_PER_CHUNK // INDEX_ENTRIES_PER_CHUNK // values.shape[1])].copy()
            storage = self._spill_rows(times, values) if spill else (times, values)
            self._runs_by_key[key].append(SortedRun(storage, values.shape, sparse_index, int(times[-1])))

    def _spill_rows(self, times: TimestampArray, values: Float64Array) -> int:
        """Append the arrays to the spill file and return their offset."""
        if self._spill_file is None:
            self._spill_file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spill_file.close)
        offset = self._spill_file.tell()
        self._spill_file.writelines(np.ascontiguousarray(array).data for array in (times, values))
        self._spill_file.flush()
        return offset

    def _merge_runs(self, runs: list[SortedRun], start: int, end: int) -> TimedRows:
        # The file is mapped again for each chunk, so that the pages of earlier chunks leave resident memory.
        mapping = mmap.mmap(self._spill_file.fileno(), 0, access=mmap.ACCESS_READ) if self._spill_file else b""
        slices = []
        for run in runs:
            if isinstance(run.storage, int):
                row_count, column_count = run.shape
                times = np.frombuffer(mapping, np.int64, row_count, run.storage)
                flat_values = np.frombuffer(mapping, np.float64, row_count * column_count, run.storage + times.nbytes)
                values = flat_values.reshape(run.shape)
            else:
                times, values = run.storage
            rows = slice(*np.searchsorted(times, [start, end]))
            slices.append((times[rows], values[rows]))
        return _sort_by_time(*map(np.concatenate, zip(*slices, strict=True)))


def _group_by_key(buffer: list[tuple[KeyArray, TimestampArray, Float64Array]]) -> Iterator[tuple[int, TimedRows]]:
    """Batches with several keys are concatenated first; otherwise each would produce a tiny run per key."""
    if all((keys == keys[0]).all() for keys, _, _ in buffer):
        yield from ((int(keys[0]), (times, values)) for keys, times, values in buffer)
        return
    keys, times, values = map(np.concatenate, zip(*buffer, strict=True))
    buffer.clear()  # releases the originals
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[rows[0]]), (times[rows], values[rows])


def _sort_by_time(times: TimestampArray, values: Float64Array) -> TimedRows:
    if (times[1:] >= times[:-1]).all():
        return times, values
    order = np.argsort(times, kind="stable")
    return times[order], values[order]
