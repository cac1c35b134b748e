"""The inputs of one pass through the scoring kernels: several assets whose arrays have the same widths."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detectors.arrays import Int64Array
from worker.monitoring.model import Model
from worker.monitoring.scoring.columns import ColumnMapping, map_columns
from worker.monitoring.scoring.packed_model import PackedModel, get_packed_model
from worker.monitoring.scoring.state import AssetState
from worker.readings import Float64Array, IndexArray, Readings, TimestampArray

type StepRequest = tuple[Model, AssetState, Readings]


class AssetBatch(NamedTuple):
    """Each sequence has an entry for each of the a assets. Those that share a reference are adjacent."""

    request_indices: Sequence[int]
    models: Sequence[Model]
    packed_models: Sequence[PackedModel]
    states: Sequence[AssetState]
    readings: Sequence[Readings]
    columns: Sequence[ColumnMapping]
    row_offsets: Int64Array  # (a + 1,)
    times: TimestampArray  # (n,): of all `readings`
    values: Float64Array  # (n, input columns)

    def find_assets(self, rows: IndexArray) -> tuple[IndexArray, Int64Array]:
        """Return the assets that have some of the ascending `rows`, and their offsets (assets + 1,) in `rows`."""
        offsets = np.searchsorted(rows, self.row_offsets)
        assets = np.flatnonzero(offsets[:-1] < offsets[1:])
        return assets, np.append(offsets[assets], len(rows))

    def get_rows(self, asset_index: int) -> slice:
        return slice(*self.row_offsets[asset_index : asset_index + 2].tolist())


def build_batches(requests: Sequence[StepRequest]) -> list[AssetBatch]:
    """Group `requests` by the widths of their arrays. Each state must belong to its model."""
    groups = defaultdict(list)
    for index, (model, state, readings) in enumerate(requests):
        overrides = state.overrides
        packed = get_packed_model(model, overrides.budget)
        columns = map_columns(readings.sensors, packed.names, overrides.ignored_sensors, state.unknown_sensors)
        entry = (id(model.reference), index, model, packed, state, readings, columns)
        groups[len(readings.sensors), packed.widths].append(entry)
    batches = []
    for entries in groups.values():
        _, indices, models, packed_models, states, blocks, mappings = zip(*sorted(entries), strict=True)
        time_blocks = [block.times for block in blocks]
        row_offsets = np.array([0, *map(len, time_blocks)]).cumsum()
        # The copies are writable and C-ordered, so that each kernel is compiled once.
        values = np.empty((row_offsets[-1], len(blocks[0].sensors)))
        np.concatenate([block.values for block in blocks], out=values)
        times = np.concatenate(time_blocks)
        batches.append(AssetBatch(indices, models, packed_models, states, blocks, mappings, row_offsets, times, values))
    return batches
