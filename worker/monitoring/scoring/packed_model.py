"""A model's parameters under a false alarm budget, packed for each stage's kernel."""

from typing import NamedTuple

import numpy as np

from detectors.jit.records import PackedRecord, pack_record
from worker.monitoring.model import Model
from worker.monitoring.model.off_parameters import OffParameters
from worker.monitoring.model.profile import ConversionTable, DriverTable
from worker.monitoring.model.projection import Projection
from worker.monitoring.model.sensor_statistics import SensorStatistics
from worker.monitoring.scoring.columns import ModelNames
from worker.monitoring.scoring.detector_parameters import DetectorParameters, get_detector_parameters
from worker.readings import DAY, Float64Array

BUDGET_PERIOD = 30 * DAY
NO_STOPS, DECLARED_STOPS, LEARNT_STOPS, UNSEEN_STOPS = range(4)

_NO_INDICES = np.empty(0, np.intp)
_NO_FLAGS = np.empty(0, np.bool_)
_NO_VALUES = np.empty(0)
_NO_ROWS = np.empty((0, 0))
_NO_CONVERSIONS = ConversionTable(
    _NO_INDICES, _NO_FLAGS, _NO_FLAGS, _NO_VALUES, _NO_VALUES, _NO_VALUES, _NO_VALUES, _NO_VALUES, _NO_INDICES
)
_NO_DRIVERS = DriverTable(_NO_INDICES, _NO_ROWS, _NO_ROWS, _NO_VALUES, _NO_ROWS, _NO_ROWS)


class PreparationParameters(NamedTuple):
    """Durations are in microseconds."""

    conversions: ConversionTable
    stop_kind: int
    stop_limits: Float64Array  # (m + c,): the rest limits for LEARNT_STOPS, and the running lows for UNSEEN_STOPS
    stopping_duration: int
    startup_duration: int
    off_parameters: OffParameters
    statistics: SensorStatistics
    quiet_period: float  # see `detect_sensor_faults`


class SearchParameters(NamedTuple):
    projection: Projection
    dense_region_distance: float
    drivers: DriverTable


class Widths(NamedTuple):
    sensor_count: int
    monitored_count: int
    tested_count: int  # `monitored_count`, or 0 if only the joint score applies


class PackedModel(NamedTuple):
    widths: Widths
    names: ModelNames
    has_deviation_rules: bool
    preparation: PackedRecord[PreparationParameters]
    search: PackedRecord[SearchParameters]
    detector: PackedRecord[DetectorParameters]


def get_packed_model(model: Model, budget: float | None) -> PackedModel:
    """Return the parameters for `budget` false alarms a month, or for the trained budget if it is None."""
    packed: PackedModel | None = model.packed_by_budget.get(budget)
    if packed is None:
        drivers = model.profile.driver_table or _NO_DRIVERS
        packed = model.packed_by_budget[budget] = PackedModel(
            widths=Widths(len(model.sensors), model.monitored_count, len(model.sensor_thresholds.peaks)),
            names=ModelNames.from_model(model),
            has_deviation_rules=model.profile.harmless_bounds is not None,
            preparation=pack_record(get_preparation_parameters(model, budget)),
            search=pack_record(SearchParameters(model.projection, float(model.dense_region_distance), drivers)),
            detector=pack_record(get_detector_parameters(model, budget)),
        )
    return packed


def get_preparation_parameters(model: Model, budget: float | None) -> PreparationParameters:
    profile = model.profile
    stop_kind = NO_STOPS
    stop_limits = _NO_VALUES
    if model.off_sensor:
        stop_kind = DECLARED_STOPS
    elif profile.rest_limits is not None:
        stop_kind = LEARNT_STOPS
        stop_limits = profile.rest_limits
    elif profile.running_lows is not None:
        stop_kind = UNSEEN_STOPS
        stop_limits = profile.running_lows
    return PreparationParameters(
        conversions=profile.conversions or _NO_CONVERSIONS,
        stop_kind=stop_kind,
        stop_limits=stop_limits,
        stopping_duration=profile.stopping_duration,
        startup_duration=profile.startup_duration,
        off_parameters=model.off_parameters,
        statistics=model.sensor_statistics,
        quiet_period=BUDGET_PERIOD / (budget or model.training_config.budget),
    )
