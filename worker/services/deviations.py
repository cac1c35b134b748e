"""Stored readings as the model sees them, and their expected values. Each uses the model version that scored it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.monitoring.messages import ANOMALOUS, OUTCOMES
from worker.monitoring.model import Model
from worker.monitoring.scoring.expected_values import compute_expected_values
from worker.monitoring.scoring.model_inputs import convert_to_model_inputs
from worker.monitoring.scoring.normal_band import BAND_RMS_COUNT, compute_normal_bands
from worker.readings import BoolArray, Float64Array, Readings
from worker.services.model_overview import load_optional_model
from worker.store import Engine
from worker.store.blocks import StoredReadings

MAX_PASS_COUNT = 6
# The outcomes of readings that were taken in service.
COMPARABLE_OUTCOMES = (*range(ANOMALOUS + 1), OUTCOMES.index("late"), OUTCOMES.index("repeated"))


class Expectation(NamedTuple):
    """Both have shape (rows, sensors), in sensor units. They are NaN where no model monitored the value."""

    expected: Float64Array
    band: Float64Array  # the half-width of the normal band


def convert_readings(engine: Engine, stored: StoredReadings) -> StoredReadings:
    """Replace counters by their rates, unwrap angles and fill held switches. `stored` must be consecutive readings."""
    readings = stored.readings
    values = readings.values
    for model, rows in _iterate_models(engine, readings.asset, stored.results["model"]):
        if model.profile.conversions:
            values = values.copy()
            values[rows] = convert_to_model_inputs(model, readings.select_rows(rows)).values
    return msgspec.structs.replace(stored, readings=msgspec.structs.replace(readings, values=values))


def compute_deviations(engine: Engine, stored: StoredReadings, sensors: tuple[str, ...]) -> Float64Array:
    """Return each value's deviation from its expectation in healthy standard deviations, shape (rows, sensors)."""
    deviations = stored.readings.select_columns(sensors).copy()
    # Beyond MAX_PASS_COUNT sensors, several are estimated in one pass, which bounds the cost.
    for first_column in range(min(len(sensors), MAX_PASS_COUNT)):
        columns = slice(first_column, None, MAX_PASS_COUNT)
        expected, band = compute_expectation(engine, stored, sensors[columns])
        with np.errstate(all="ignore"):
            deviations[:, columns] = BAND_RMS_COUNT * (deviations[:, columns] - expected) / band
    return deviations


def compute_expectation(engine: Engine, stored: StoredReadings, sensors: tuple[str, ...]) -> Expectation:
    """Return the expectation of `sensors`, given the other sensors, in each row of `convert_readings`."""
    readings = stored.get_valid_readings()
    expected = np.full((len(readings), len(sensors)), np.nan)
    band = expected.copy()
    versions = np.where(np.isin(stored.results["outcome"], COMPARABLE_OUTCOMES), stored.results["model"], 0)
    for model, rows in _iterate_models(engine, readings.asset, versions):
        selected = readings.select_rows(rows)
        values = compute_expected_values(model, selected, suspect_sensors=sensors)
        expected[rows] = Readings(readings.asset, model.sensors, selected.times, values).select_columns(sensors)
        half_widths = _get_normal_bands(engine, readings.asset, model.version, sensors)
        band[rows] = [half_widths.get(name, np.nan) for name in sensors]
    expected[np.isnan(band)] = np.nan
    return Expectation(expected, band)


def _iterate_models(engine: Engine, asset: str, versions: NDArray[np.int32]) -> Iterator[tuple[Model, BoolArray]]:
    """Yield each of `versions` that loads, with its rows."""
    first_rows = np.flatnonzero(np.diff(versions, prepend=0))
    for version in set(versions[first_rows].tolist()):
        if model := load_optional_model(engine, asset, version):
            yield model, versions == version


@lru_cache(1024)
def _get_normal_bands(engine: Engine, asset: str, version: int, suspect_sensors: tuple[str, ...]) -> dict[str, float]:
    model = load_optional_model(engine, asset, version)
    return compute_normal_bands(model, suspect_sensors) if model else {}
