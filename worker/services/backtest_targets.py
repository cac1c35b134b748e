"""The inputs of a backtest: each asset's readings, model and known faults, from files or from the database."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from worker.errors import InvalidInputError
from worker.inputs.files.export import Export
from worker.inputs.files.file_clock import FileClock
from worker.inputs.files.label_files import read_labels
from worker.inputs.files.labels import FaultLabel
from worker.inputs.files.options import FileOptions
from worker.monitoring.model import Model
from worker.monitoring.overrides import is_pattern, matches_pattern
from worker.readings import Readings, TimeRange, TimestampArray, to_datetime
from worker.services.errors import EmptyDatabaseError, EmptyTimeRangeError, EmptyTrainingRangeError, NoModelInUseError
from worker.services.events import ProgressCallback
from worker.services.exports import describe_time_bounds, load_export
from worker.services.histories import (
    MAX_LISTED_ASSETS,
    FileHistorySource,
    StoredHistorySource,
    convert_labels_to_ranges,
)
from worker.services.training import train_on_history
from worker.settings import Settings

# A backtest of files must not load SQLAlchemy.
lazy from worker.store import assets, database, models, readings


class BacktestRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What to score, and with which model.

    At most one of `training_path`, `training_end` and `model_version` is set. With none, the model in use scores.
    """

    path: Path | None  # None selects the stored readings
    file_options: FileOptions
    asset: str | None  # a name or a pattern; None selects all
    time_range: TimeRange
    training_path: Path | None
    training_end: int | None  # readings before this timestamp are trained on, and are not scored
    model_version: int | None
    excluded_ranges: Sequence[TimeRange]  # from training
    labels_path: Path | None

    @property
    def scored_range(self) -> TimeRange:
        return self.time_range.intersect(TimeRange.from_optional(self.training_end, None))


class DatabaseSource:
    """Read-only access to the stored readings and models."""

    def __init__(self, settings: Settings) -> None:
        self.engine = database.connect(settings.db)
        self.asset_names = assets.list_assets(self.engine)

    def load_model(self, asset: str, version: int | None) -> Model:
        """Load a version, by default the one in use."""
        if version is not None:
            return models.load_model(self.engine, asset, version)
        if (model := models.load_model_in_use(self.engine, asset)) is None:
            raise NoModelInUseError(f"{asset} has no model in use")
        return model


@dataclasses.dataclass
class BacktestTarget:
    """One asset of a backtest. `labels` is None if its faults are unknown, and empty if it is known to have none."""

    asset: str
    request: BacktestRequest
    source: Export | DatabaseSource
    training_source: Export | DatabaseSource
    labels: Sequence[FaultLabel] | None

    @property
    def known_faults(self) -> Sequence[FaultLabel] | None:
        """The labels, without those that end inside the training range."""
        if self.labels is None or self.request.training_end is None:
            return self.labels
        return [label for label in self.labels if label.last_time >= self.request.training_end]

    @cached_property
    def first_reading(self) -> Readings | None:
        """The first reading to score, or None if there is none."""
        return next((chunk.select_rows(np.arange(1)) for chunk in self.iter_chunks()), None)

    def estimate_row_count(self) -> int:
        """Return the approximate number of readings to score."""
        if isinstance(self.source, DatabaseSource):
            return readings.count_readings(self.source.engine, self.asset, self.request.scored_range)
        return self.source.get_row_count(self.asset) if self.asset in self.source.asset_index else 0

    def find_period(self) -> TimeRange | None:
        """Return the range of the readings to score without the first and the last, whose clock may be wrong."""
        edge_times = sorted(
            int(timestamp)
            for chunk in self.iter_chunks()
            for timestamp in (chunk.times if len(chunk) < 4 else chunk.times[[0, 1, -2, -1]])
        )
        return TimeRange.from_inclusive(edge_times[1], edge_times[-2]) if len(edge_times) > 2 else None

    def iter_chunks(self) -> Iterator[Readings]:
        """Yield the readings to score, in non-empty chunks in time order."""
        scored_range = self.request.scored_range
        if isinstance(self.source, DatabaseSource):
            chunks = readings.iterate_readings(self.source.engine, self.asset, scored_range)
        elif self.asset in self.source.asset_index:
            chunks = self.source.iter_chunks(self.asset)
        else:
            return
        for chunk in chunks:
            if len(selected := chunk.select_range(scored_range)):
                yield selected

    def prepare_model(self, settings: Settings, on_event: ProgressCallback) -> Model:
        """Load or train the model to score with. Raises InvalidInputError if there is none."""
        request = self.request
        source = self.training_source
        training_range = TimeRange.from_optional(None, request.training_end)
        if isinstance(source, DatabaseSource):
            if request.training_end is None:
                return source.load_model(self.asset, request.model_version)
            history = StoredHistorySource(source.engine, self.asset, training_range, on_event).load_history(self.asset)
            if not len(history.readings):
                raise EmptyTrainingRangeError(f"{self.asset} has no reading in the training range")
        elif self.asset in source.asset_names:
            history = FileHistorySource(source, [self.asset], training_range).load_history(self.asset)
        else:
            raise InvalidInputError(
                f"{request.training_path} has no readings of {self.asset}: "
                f"its assets have names such as {source.asset_names[0]}"
            )
        # The labels do not apply to a separate training file, whose timestamps may be on another clock.
        if request.training_end is not None:
            history = history.exclude(convert_labels_to_ranges(self.labels or ()))
        model = train_on_history(history.exclude(request.excluded_ranges), settings, on_event)
        # An asset's first stored model is version 1, so the alerts equal those of a worker.
        return dataclasses.replace(model, version=1)

    def find_missing_sensors(self, model: Model) -> list[str]:
        """Return the model's sensors that the readings lack, ignoring letter case."""
        assert self.first_reading is not None
        available_sensors = {sensor.casefold() for sensor in self.first_reading.sensors}
        return [sensor for sensor in model.sensors if sensor.casefold() not in available_sensors]

    def count_training_overlap(self, model: Model, times: TimestampArray) -> int:
        """Return how many of the scored `times` lie in the model's training range."""
        overlap_count = int(np.count_nonzero((times >= model.first_time) & (times <= model.last_time)))
        return 0 if overlap_count and self._is_overlap_coincidental() else overlap_count

    def _is_overlap_coincidental(self) -> bool:
        """Whether two different files start at the same timestamp, as files without dates do."""
        scored = self.first_reading
        if scored is None or not (self.request.training_path and isinstance(self.training_source, Export)):
            return False
        trained = next(self.training_source.iter_chunks(self.asset)).select_rows(slice(1))
        has_same_values = np.array_equal(trained.select_columns(scored.sensors), scored.values, equal_nan=True)
        return bool(trained.times[0] == scored.times[0]) and not has_same_values


class UnusedFault(msgspec.Struct, frozen=True):
    """A known fault that no asset's result counts. The field names are keys of summary.json."""

    asset: str
    name: str
    start: datetime
    end: datetime
    reason: Literal["in the training range", "no such asset in this backtest"]


class BacktestInputs(msgspec.Struct, frozen=True):
    targets: list[BacktestTarget]
    unused_faults: list[UnusedFault]
    clock: FileClock


def load_backtest_inputs(request: BacktestRequest, settings: Settings, on_event: ProgressCallback) -> BacktestInputs:
    """Return every selected asset, even one with no reading to score. Raises InvalidInputError if none has any."""
    source, asset_names = _open_scored_source(request, settings, on_event)
    training_source = source
    if request.training_path:
        only_asset = asset_names[0] if len(asset_names) == 1 else None
        training_source = load_export(
            request.training_path, request.file_options, settings.inputs, on_event, only_asset
        )
        # An asset that only the training file has is reported too: it may have stopped before the scored file starts.
        trained_assets = [name for name in training_source.asset_names if matches_pattern(request.asset or "*", name)]
        asset_names = list(dict.fromkeys([*asset_names, *trained_assets]))
    elif request.path and request.training_end is None:
        training_source = DatabaseSource(settings)

    labels: Mapping[str, Sequence[FaultLabel]] = {}
    if isinstance(source, Export):
        labels = {asset: source.labels[asset] for asset in asset_names if asset in source.labels}
    if request.labels_path:
        labels = read_labels(request.labels_path, request.file_options, asset_names)

    targets = [BacktestTarget(asset, request, source, training_source, labels.get(asset)) for asset in asset_names]
    if all(target.first_reading is None for target in targets):
        time_bounds = f": {describe_time_bounds(source, asset_names[0])}" if isinstance(source, Export) else ""
        raise EmptyTimeRangeError(f"no reading is left to score in the time range{time_bounds}")
    clock = source.clock if isinstance(source, Export) else FileClock.from_timezone(request.file_options.timezone)
    return BacktestInputs(targets, _list_unused_faults(labels, targets), clock)


def _list_unused_faults(
    labels: Mapping[str, Sequence[FaultLabel]], targets: Sequence[BacktestTarget]
) -> list[UnusedFault]:
    counted_labels = {target.asset: set(target.known_faults or ()) for target in targets}
    return [
        UnusedFault(
            asset,
            label.description,
            to_datetime(label.first_time),
            to_datetime(label.last_time),
            "in the training range" if asset in counted_labels else "no such asset in this backtest",
        )
        for asset, asset_labels in labels.items()
        for label in asset_labels
        if label not in counted_labels.get(asset, ())
    ]


def _open_scored_source(
    request: BacktestRequest, settings: Settings, on_event: ProgressCallback
) -> tuple[Export | DatabaseSource, list[str]]:
    """Return the source of the readings to score and its selected assets, of which there is at least one."""
    # For a file, a plain name selects or names an asset while reading. Anything else filters the assets afterwards.
    pattern = request.asset if request.asset and (is_pattern(request.asset) or not request.path) else None
    source: Export | DatabaseSource
    if request.path:
        asset = None if pattern else request.asset
        source = load_export(request.path, request.file_options, settings.inputs, on_event, asset)
    else:
        source = DatabaseSource(settings)
    asset_names = [name for name in source.asset_names if matches_pattern(pattern or "*", name)]
    if not asset_names:
        message = f"{request.path or 'the database'} has no asset {pattern or 'at all'}"
        if not source.asset_names:
            raise EmptyDatabaseError(message)
        raise InvalidInputError(f"{message}: there are {', '.join(source.asset_names[:MAX_LISTED_ASSETS])}")
    if isinstance(source, Export):
        asset_names += [name for name in source.empty_assets if matches_pattern(pattern or "*", name)]
    return source, asset_names
