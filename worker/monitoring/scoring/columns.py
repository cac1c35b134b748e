"""Matching of the columns of incoming readings to a model's sensors."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from detectors.jit.records import PackedRecord, pack_record
from worker.monitoring.model import Model
from worker.readings import BoolArray, IndexArray, Readings

MAX_UNKNOWN_SENSORS = 100  # reported per asset; further unknown tags are not reported
MAX_CACHED_MAPPINGS = 16_384  # in a fleet with its own tag names, each asset needs one


class ModelNames(NamedTuple):
    sensors: tuple[str, ...]
    off_sensor: str | None
    known_names: frozenset[str]

    @staticmethod
    def from_model(model: Model) -> ModelNames:
        """Equal names share one object, which `map_columns` then finds without comparing them."""
        return _intern_names(ModelNames(model.sensors, model.off_sensor, model.known_names))


class SourceColumns(NamedTuple):
    """Indices of input columns, with -1 for a sensor that has none."""

    sensor_columns: IndexArray  # (m + c,)
    off_column: int
    ignored_mask: BoolArray  # (m + c,)


class ColumnMapping(NamedTuple):
    source_columns: PackedRecord[SourceColumns]
    unknown_columns: tuple[int, ...]  # the input columns that are unknown to the model and not yet reported


@lru_cache(MAX_CACHED_MAPPINGS)
def map_columns(
    input_sensors: tuple[str, ...],
    names: ModelNames,
    ignored_sensors: tuple[str, ...],
    reported_sensors: tuple[str, ...],
) -> ColumnMapping:
    """Match `input_sensors` to a model's `names`."""
    # A row of column indices goes through `select_columns`, so that its name matching is not duplicated here.
    index_row = Readings("", input_sensors, np.zeros(1, np.int64), np.arange(float(len(input_sensors)))[None])

    def find_columns(sensors: tuple[str, ...]) -> IndexArray:
        return np.array(np.nan_to_num(index_row.select_columns(sensors)[0], nan=-1), np.intp)

    source_columns = SourceColumns(
        sensor_columns=find_columns(names.sensors),
        off_column=int(find_columns((names.off_sensor,))[0]) if names.off_sensor else -1,
        ignored_mask=np.array([name in ignored_sensors for name in names.sensors]),
    )
    unknown_columns = tuple(
        column
        for column, name in enumerate(input_sensors)
        if name.casefold() not in names.known_names and name not in reported_sensors
    )
    can_report = len(reported_sensors) < MAX_UNKNOWN_SENSORS
    return ColumnMapping(pack_record(source_columns), unknown_columns if can_report else ())


def find_first_values(
    readings: Readings, columns: tuple[int, ...], accepted_mask: BoolArray, max_count: int
) -> dict[int, dict[str, float]]:
    """Return {row: {sensor: value}} for the first accepted value in each of `columns`, up to `max_count` values."""
    first_occurrences = []
    for column in columns:
        present_mask = accepted_mask & ~np.isnan(readings.values[:, column])
        if present_mask.any():
            first_occurrences.append((int(present_mask.argmax()), readings.sensors[column], column))
    values_by_row: dict[int, dict[str, float]] = {}
    for row, name, column in sorted(first_occurrences)[:max_count]:
        values_by_row.setdefault(row, {})[name] = readings.values[row, column]
    return values_by_row


@lru_cache(256)
def _intern_names(names: ModelNames) -> ModelNames:
    return names
