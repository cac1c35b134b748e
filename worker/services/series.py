"""An asset's stored scores and readings over a time range, downsampled with their extremes kept."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from worker.downsampling import select_extreme_rows
from worker.formatting import format_list
from worker.monitoring.messages import ANOMALOUS, OUTCOMES
from worker.monitoring.model import Model
from worker.readings import (
    DAY,
    HOUR,
    SECOND,
    Float64Array,
    TimeRange,
    concatenate_readings,
    to_datetime,
    to_timestamp,
)
from worker.services.deviations import compute_deviations, compute_expectation, convert_readings
from worker.services.errors import NotFoundError
from worker.services.fleet import AssetStatus
from worker.services.model_overview import load_optional_model
from worker.store import Engine
from worker.store.blocks import StoredReadings, merge_runs
from worker.store.event_queries import AwareDatetime, validate_time_bounds
from worker.store.readings import list_chunk_ranges, load_readings
from worker.store.recording import OUT_OF_ORDER_OUTCOMES

MAX_SENSOR_COUNT = 16
MAX_BUCKET_COUNT = 5000
MAP_BUCKET_COUNT = 160
MAX_DEVIATION = 1e6  # a sensor that was constant in training has a band of 0
SCAN_THREAD_COUNT = 2  # reading and decompressing blocks release the GIL

Conversion = Literal["rate an hour", "unwrapped angle", "held value"]
type SeriesValues = list[float | None]


class SeriesQuery(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    start: Annotated[AwareDatetime | None, Meta(description="By default an hour, a day or a month before `end`.")] = (
        None
    )
    end: Annotated[AwareDatetime | None, Meta(description="Exclusive. By default after the newest reading.")] = None
    sensors: Annotated[
        tuple[str, ...], Meta(max_length=MAX_SENSOR_COUNT, description="Repeat it for each sensor to return.")
    ] = msgspec.field(name="sensor", default=())
    bucket_count: Annotated[
        int, Meta(ge=1, le=MAX_BUCKET_COUNT, description="Each bucket of time keeps its lowest and highest reading.")
    ] = msgspec.field(name="buckets", default=500)

    def __post_init__(self) -> None:
        validate_time_bounds(start=self.start, end=self.end)


class ScoreSeries(msgspec.Struct, frozen=True):
    """Scores, of which 1 is the alarm threshold. An unscored reading has null."""

    times: list[datetime]
    values: SeriesValues


class SensorSeries(msgspec.Struct, frozen=True):
    """One sensor's readings. The normal band is `expected` plus or minus `band`."""

    name: str
    conversion: Annotated[Conversion | None, Meta(description="How the model, and this series, convert raw values.")]
    times: list[datetime]
    values: SeriesValues
    expected: SeriesValues
    band: SeriesValues


class UnscoredPeriod(msgspec.Struct, frozen=True):
    """From the first to the last of some readings that were not scored, such as those of a stop."""

    start: datetime
    end: datetime
    reason: str


class AssetSeries(msgspec.Struct, frozen=True):
    """An asset's readings from `start` until `end`."""

    asset: str
    start: datetime
    end: datetime
    reading_count: int = msgspec.field(name="readings")
    score: ScoreSeries
    sensors: list[SensorSeries]
    unscored: list[UnscoredPeriod]
    deviations: Annotated[
        dict[str, SeriesValues],
        Meta(
            description="For every sensor and each of equal buckets of time: the deviation from the expected value, "
            "in standard deviations, at the bucket's highest-scoring reading."
        ),
    ]


class _ReducedChunk(NamedTuple):
    reading_count: int
    extremes: StoredReadings
    unscored: list[UnscoredPeriod]


def get_default_duration(status: AssetStatus) -> int:
    """Return the duration of a series without a start, which spans some hundreds or thousands of readings."""
    if status.sample_interval <= 10:
        return HOUR
    return DAY if status.sample_interval <= 300 else 30 * DAY


def get_series_end(status: AssetStatus, now: int) -> int:
    """Return the end of a series without one: just after the newest reading."""
    return to_timestamp(status.latest_time) + 1 if status.latest_time else now


def load_series(engine: Engine, status: AssetStatus, query: SeriesQuery, now: int) -> AssetSeries:
    """Read the range in chunks, so that memory does not grow with it. Raises NotFoundError for an unknown sensor."""
    end = to_timestamp(query.end) if query.end else get_series_end(status, now)
    start = to_timestamp(query.start) if query.start else end - get_default_duration(status)
    time_range = TimeRange(start, max(end, start + 1))
    sensors = tuple(dict.fromkeys(query.sensors))
    reduce_chunk = partial(
        _reduce_chunk, engine, status.asset, sensors, time_range.duration / query.bucket_count, query.bucket_count
    )
    with ThreadPoolExecutor(SCAN_THREAD_COUNT) as executor:
        chunks = list(executor.map(reduce_chunk, list_chunk_ranges(engine, status.asset, time_range)))
    reading_count = sum(chunk.reading_count for chunk in chunks)
    extremes = _concatenate_readings([chunk.extremes for chunk in chunks]) if chunks else merge_runs(status.asset, [])

    model = load_optional_model(engine, status.asset, status.model_version or 0)
    known_sensors = _merge_sensor_names(model.sensors if model else (), extremes.readings.sensors)
    if reading_count and (unknown := [name for name in sensors if name not in known_sensors]):
        raise NotFoundError(f"{status.asset} has no sensor {unknown[0]!r}; it has {format_list(known_sensors)}")
    score_rows = select_extreme_rows(extremes.readings.times, extremes.results["score"], query.bucket_count)
    scored = extremes.select_rows(score_rows)
    return AssetSeries(
        asset=status.asset,
        start=to_datetime(time_range.start),
        end=to_datetime(time_range.end),
        reading_count=reading_count,
        score=ScoreSeries(_list_times(scored), _list_values(scored.results["score"])),
        sensors=[_build_sensor_series(engine, model, extremes, name, query.bucket_count) for name in sensors],
        unscored=sorted((period for chunk in chunks for period in chunk.unscored), key=attrgetter("start")),
        deviations=_build_deviation_map(engine, extremes, known_sensors, time_range, status.sample_interval * SECOND),
    )


def _reduce_chunk(
    engine: Engine,
    asset: str,
    sensors: tuple[str, ...],
    bucket_duration: float,
    max_bucket_count: int,
    chunk_range: TimeRange,
) -> _ReducedChunk:
    stored = convert_readings(engine, load_readings(engine, asset, chunk_range))
    times = stored.readings.times
    unscored = list(_iterate_unscored_periods(stored, bucket_duration))
    if len(times) <= 2 * max_bucket_count:
        return _ReducedChunk(len(times), stored, unscored)
    columns = np.vstack([stored.results["score"], stored.readings.select_columns(sensors).T]).T
    rows = select_extreme_rows(times, columns, math.ceil((times[-1] - times[0] + 1) / bucket_duration))
    return _ReducedChunk(len(times), stored.select_rows(rows), unscored)


def _iterate_unscored_periods(stored: StoredReadings, max_gap: float) -> Iterator[UnscoredPeriod]:
    """Periods with the same reason are merged across gaps of up to `max_gap`, which bounds their number."""
    outcomes = stored.results["outcome"]
    for outcome in set(np.flatnonzero(np.bincount(outcomes)).tolist()) - OUT_OF_ORDER_OUTCOMES:
        if outcome <= ANOMALOUS:
            continue
        rows = np.flatnonzero(outcomes == outcome)
        times = stored.readings.times[rows]
        breaks = np.flatnonzero((np.diff(rows) > 1) & (np.diff(times) > max_gap))
        for first, last in zip(times[np.r_[0, breaks + 1]], times[np.r_[breaks, -1]], strict=True):
            yield UnscoredPeriod(to_datetime(first), to_datetime(last), OUTCOMES[outcome])


def _concatenate_readings(chunks: list[StoredReadings]) -> StoredReadings:
    readings = concatenate_readings([chunk.readings for chunk in chunks])
    valid_values = concatenate_readings([chunk.get_valid_readings() for chunk in chunks]).values
    return StoredReadings(readings, np.concatenate([chunk.results for chunk in chunks]), np.isnan(valid_values))


def _merge_sensor_names(model_sensors: tuple[str, ...], stored_sensors: tuple[str, ...]) -> tuple[str, ...]:
    """A model matches names in any case, so a stored name that differs only in case is the same sensor."""
    model_names = {name.casefold() for name in model_sensors}
    return (*model_sensors, *(name for name in stored_sensors if name.casefold() not in model_names))


def _get_conversion(model: Model | None, name: str) -> Conversion | None:
    profiles = model.profile.sensors if model else ()
    profile = next((profile for profile in profiles if profile.name == name and profile.is_converted), None)
    if profile is None:
        return None
    return "rate an hour" if profile.role == "counter" else "unwrapped angle" if profile.circle else "held value"


def _build_sensor_series(
    engine: Engine, model: Model | None, extremes: StoredReadings, name: str, bucket_count: int
) -> SensorSeries:
    values = extremes.readings.select_columns((name,))[:, 0]
    rows = select_extreme_rows(extremes.readings.times, values, bucket_count)
    selected = extremes.select_rows(rows)
    expected, band = compute_expectation(engine, selected, (name,))
    return SensorSeries(
        name=name,
        conversion=_get_conversion(model, name),
        times=_list_times(selected),
        values=_list_values(values[rows]),
        expected=_list_values(expected[:, 0]),
        band=_list_values(band[:, 0]),
    )


def _build_deviation_map(
    engine: Engine, extremes: StoredReadings, sensors: tuple[str, ...], time_range: TimeRange, sample_interval: float
) -> dict[str, SeriesValues]:
    bucket_count = max(1, min(MAP_BUCKET_COUNT, int(time_range.duration / sample_interval)))
    scored = extremes.select_rows(~np.isnan(extremes.results["score"]))
    buckets = (scored.readings.times - time_range.start) // math.ceil(time_range.duration / bucket_count)
    highest_first = np.argsort(-scored.results["score"])
    filled_buckets, first_indices = np.unique(buckets[highest_first], return_index=True)
    peaks = scored.select_rows(highest_first[first_indices])
    deviations = np.full((bucket_count, len(sensors)), np.nan)
    deviations[filled_buckets] = compute_deviations(engine, peaks, sensors)
    return dict(zip(sensors, map(_list_values, deviations.clip(-MAX_DEVIATION, MAX_DEVIATION).round(1).T), strict=True))


def _list_times(stored: StoredReadings) -> list[datetime]:
    return list(map(to_datetime, stored.readings.times.tolist()))


def _list_values(values: Float64Array) -> SeriesValues:
    return [value if math.isfinite(value) else None for value in values.tolist()]
