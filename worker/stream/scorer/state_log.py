"""Writes an asset's readings to the state topic in place of its checkpoint, which is 70 times their size.

The step is deterministic, so the last checkpoint and the readings logged after it give the present state. Any other
change, and any alert, writes the checkpoint. The remaining assets take turns, which bounds the time of a replay.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from worker.readings import Readings, TimestampArray
from worker.stream.serialization import encode_in_parts
from worker.stream.state_records import AssetCheckpoint, InputBuffers, LogEntry, encode_state_record

MAX_ROWS_PER_CHECKPOINT = 512
MAX_LOGGED_ROW_COUNT = 1_000_000  # By one scorer. A larger fleet therefore writes its checkpoints more often.
MAX_RECORD_AGE_SECONDS = 600.0


class LoggedInput(NamedTuple):
    """What one asset received after its checkpoint."""

    blocks: list[Readings]  # The rows that the step processed.
    ordered_times: TimestampArray  # Those after the last InputBuffers, which have advanced only the reorder progress.


@dataclass(eq=False)
class StateLog:
    """The log of one partition. Its records have ascending sequence numbers."""

    next_sequence: int = 0
    restored_records: dict[int, list[LogEntry]] = field(default_factory=dict)  # By sequence number; not yet replayed.
    _entries: list[LogEntry] = field(default_factory=list)  # Not yet written.
    _row_credit: int = 0  # Logged rows that no checkpoint has paid for.
    _first_sequences: OrderedDict[str, int] = field(default_factory=OrderedDict)  # After each checkpoint, ascending.
    _record_times: deque[tuple[int, float]] = field(default_factory=deque)  # Of each record that is not deleted.

    def append_entry(self, readings: Readings, buffers: InputBuffers | None) -> None:
        self._entries.append(LogEntry(readings.asset, readings.times.tobytes(), readings.values.tobytes(), buffers))
        self._first_sequences.setdefault(readings.asset, self.next_sequence)
        self._row_credit += len(readings.times)

    def drain_records(
        self, checkpoint_names: set[str], rows_per_checkpoint: int, now_seconds: float
    ) -> Iterator[tuple[int, bytes | None]]:
        """Add the assets that are due to `checkpoint_names`, and yield the records to write, with None to delete one.

        Those checkpoints must be written in the same transaction, with `next_sequence` as it is afterwards.
        """
        first_sequences = self._first_sequences
        for name in checkpoint_names:
            first_sequences.pop(name, None)
        while first_sequences and self._row_credit >= rows_per_checkpoint:
            checkpoint_names.add(first_sequences.popitem(last=False)[0])
            self._row_credit -= rows_per_checkpoint
        self._row_credit %= rows_per_checkpoint

        while self._record_times:
            sequence, written_at = self._record_times[0]
            if next(iter(first_sequences.values()), self.next_sequence) > sequence:
                self._record_times.popleft()
                yield sequence, None
            elif now_seconds - written_at > MAX_RECORD_AGE_SECONDS:
                checkpoint_names.add(first_sequences.popitem(last=False)[0])
            else:
                break

        entries = [entry for entry in self._entries if entry.asset in first_sequences]
        for value in encode_in_parts(entries, encode_state_record):
            self._record_times.append((self.next_sequence, now_seconds))
            self.next_sequence += 1
            yield self.next_sequence - 1, value
        self._entries = []

    def drain_restored_inputs(self, checkpoints: Mapping[str, AssetCheckpoint]) -> dict[str, LoggedInput]:
        """Return each asset's rows to replay, and give its checkpoint the last logged InputBuffers."""
        entries_by_asset: dict[str, list[LogEntry]] = {}
        for sequence, entries in sorted(self.restored_records.items(), key=itemgetter(0)):
            self._record_times.append((sequence, 0.0))
            for entry in entries:
                if (asset_entries := entries_by_asset.get(entry.asset)) is not None:
                    asset_entries.append(entry)
                elif (checkpoint := checkpoints.get(entry.asset)) and sequence >= checkpoint.log_sequence:
                    entries_by_asset[entry.asset] = [entry]
                    self._first_sequences[entry.asset] = sequence
        self.restored_records = {}
        return {asset: _merge_entries(checkpoints[asset], entries) for asset, entries in entries_by_asset.items()}


def compute_rows_per_checkpoint(asset_count: int) -> int:
    """Return how many rows a scorer of `asset_count` assets logs for each checkpoint that it writes in turn."""
    return max(1, min(MAX_ROWS_PER_CHECKPOINT, MAX_LOGGED_ROW_COUNT // max(asset_count, 1)))


def _merge_entries(checkpoint: AssetCheckpoint, entries: list[LogEntry]) -> LoggedInput:
    ordered_times = bytearray()

    def apply_buffers(entry: LogEntry) -> tuple[str, ...]:
        if entry.buffers:
            checkpoint.input_sensors, checkpoint.reorder, checkpoint.assembly = entry.buffers
            ordered_times.clear()
        else:
            ordered_times.extend(entry.times)
        return checkpoint.input_sensors

    blocks = []
    for sensors, group in groupby(entries, apply_buffers):
        run = list(group)
        times = np.frombuffer(bytearray().join([entry.times for entry in run]), np.int64)
        values = np.frombuffer(b"".join([entry.values for entry in run])).reshape(len(times), len(sensors))
        if len(times):
            blocks.append(Readings(checkpoint.state.asset, sensors, times, values))
    return LoggedInput(blocks, np.frombuffer(ordered_times, np.int64))
