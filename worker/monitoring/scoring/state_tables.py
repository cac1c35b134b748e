"""The kernel state of a batch's assets as arrays with a row for each asset, and its conversion from and to bytes."""

from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.monitoring.scoring.conversion import CONVERSION_STATE_DTYPE
from worker.monitoring.scoring.detector_state import ALARM_STATE_DTYPE, SENSOR_TEST_STATE_DTYPE
from worker.monitoring.scoring.joint_score import create_window
from worker.monitoring.scoring.off_state import OFF_STATE_DTYPE
from worker.monitoring.scoring.packed_model import Widths
from worker.monitoring.scoring.recurrence import RECURRENCE_STATE_DTYPE
from worker.monitoring.scoring.sensor_faults import create_sensor_states
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.watermark import create_watermark_state
from worker.readings import Float64Array


class StateTables(NamedTuple):
    """The fields are AssetState's last ones, in the same order. The shapes are those of one asset's entry."""

    watermark_state: NDArray[np.void]  # (1,)
    off_state: NDArray[np.void]  # (1,)
    conversion_states: NDArray[np.void]  # (m + c,)
    recurrence_states: NDArray[np.void]  # (m + c,)
    sensor_states: NDArray[np.void]  # (m + c,)
    window_state: Float64Array  # see `create_window`
    alarm_state: NDArray[np.void]  # (1,)
    test_states: NDArray[np.void]  # (tested_count,)


@cache
def create_initial_state(widths: Widths) -> StateTables:
    """Return the entry of a new asset. The result is cached, so the caller must not mutate it."""
    return StateTables(
        watermark_state=create_watermark_state(),
        off_state=np.zeros(1, OFF_STATE_DTYPE),
        conversion_states=np.zeros(widths.sensor_count, CONVERSION_STATE_DTYPE),
        recurrence_states=np.zeros(widths.sensor_count, RECURRENCE_STATE_DTYPE),
        sensor_states=create_sensor_states(widths.sensor_count),
        window_state=create_window(widths.monitored_count),
        alarm_state=np.zeros(1, ALARM_STATE_DTYPE),
        test_states=np.zeros(widths.tested_count, SENSOR_TEST_STATE_DTYPE),
    )


def deserialize_states(states: Sequence[AssetState], widths: Widths) -> StateTables:
    """Return writable tables. A field that is empty, or that has another model's size, gets its initial value."""
    tables = []
    for name, initial in zip(StateTables._fields, create_initial_state(widths), strict=True):
        entries = list(map(attrgetter(name), states))
        if set(map(len, entries)) != {initial.nbytes}:
            entries = [entry if len(entry) == initial.nbytes else initial.tobytes() for entry in entries]
        tables.append(np.ndarray((len(states), *initial.shape), initial.dtype, bytearray().join(entries)))
    return StateTables(*tables)


def serialize_states(tables: StateTables) -> Iterator[list[bytes]]:
    """Yield each field's bytes for all assets."""
    return map(_serialize_entries, tables)


def _serialize_entries(table: NDArray[Any]) -> list[bytes]:
    if not table.size:
        return [b""] * len(table)
    entries: list[bytes] = np.ndarray(len(table), f"V{table.strides[0]}", table.base).tolist()
    return entries
