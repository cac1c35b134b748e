"""Sources of training histories: an export file or the stored readings."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from worker.errors import InvalidInputError
from worker.monitoring.overrides import matches_pattern
from worker.readings import MIN_TIMESTAMP, Readings, TimeRange
from worker.services.errors import EmptyDatabaseError, EmptyTrainingRangeError
from worker.services.events import ProgressCallback, SuspectReadingsExcluded
from worker.store import Engine

# Training on a file must not load SQLAlchemy, and training on stored readings must not load Polars.
lazy from worker.inputs.files.export import Export
lazy from worker.inputs.files.labels import FaultLabel
lazy from worker.services.exports import describe_time_bounds
lazy from worker.services.training_data import load_training_data
lazy from worker.store import actions, assets, readings

MAX_LISTED_ASSETS = 5


class AssetHistory(msgspec.Struct, frozen=True, eq=False):
    """One asset's readings, with the time ranges to exclude from training and those labelled normal."""

    readings: Readings
    excluded_ranges: Sequence[TimeRange] = ()
    normal_ranges: Sequence[TimeRange] = ()

    def exclude(self, time_ranges: Sequence[TimeRange]) -> AssetHistory:
        """Return a copy that also excludes `time_ranges`."""
        return msgspec.structs.replace(self, excluded_ranges=[*time_ranges, *self.excluded_ranges])


class HistorySource(Protocol):
    """The histories of one or more assets."""

    asset_names: list[str]

    def estimate_row_count(self, asset: str) -> int:
        """Return the approximate number of the asset's readings."""

    def load_history(self, asset: str) -> AssetHistory:
        """Load the asset's history. A long history is sampled."""


class FileHistorySource:
    """Histories from an export. Rows that its label column marks as faulty are excluded."""

    def __init__(self, export: Export, asset_names: list[str], time_range: TimeRange) -> None:
        self.asset_names = asset_names
        self._export = export
        self._time_range = time_range

    def estimate_row_count(self, asset: str) -> int:
        return self._export.get_row_count(asset)

    def load_history(self, asset: str) -> AssetHistory:
        """Raises EmptyTrainingRangeError if the asset has no reading in the time range."""
        rows = self._export.sample_history(asset, start=self._time_range.start, end=self._time_range.end)
        if not len(rows):
            time_bounds = describe_time_bounds(self._export, asset)
            raise EmptyTrainingRangeError(f"{asset} has no reading in the training range: {time_bounds}")
        return AssetHistory(rows, convert_labels_to_ranges(self._export.labels.get(asset, ())))


class StoredHistorySource:
    """Histories from the database. Episodes and findings are excluded unless they are labelled normal."""

    def __init__(self, engine: Engine, asset_pattern: str, time_range: TimeRange, on_event: ProgressCallback) -> None:
        """Raises InvalidInputError if no asset that matches `asset_pattern` has readings and is not retired."""
        self._engine = engine
        self._time_range = time_range
        self._on_event = on_event
        self._overrides = actions.load_overrides(engine)
        stored_assets = sorted(assets.get_latest_timestamps(engine))
        self.asset_names = [
            asset
            for asset in stored_assets
            if matches_pattern(asset_pattern, asset)
            and self._overrides.get_asset_overrides(asset).suspended != "retired"
        ]
        if not self.asset_names:
            message = f"no readings of {'any asset' if asset_pattern == '*' else asset_pattern} in service are stored"
            if not stored_assets:
                raise EmptyDatabaseError(message)
            raise InvalidInputError(f"{message}: there are {', '.join(stored_assets[:MAX_LISTED_ASSETS])}")

    def estimate_row_count(self, asset: str) -> int:
        """Count the readings of every window that overlaps the time range or starts at its end."""
        time_range = TimeRange.from_inclusive(self._time_range.start, self._time_range.end)
        return readings.count_readings(self._engine, asset, time_range)

    def load_history(self, asset: str) -> AssetHistory:
        data = load_training_data(self._engine, asset, self._overrides.get_asset_overrides(asset), self._time_range)
        if suspect_count := len(data.select_readings(data.suspect_ranges)):
            self._on_event(SuspectReadingsExcluded(asset, suspect_count))
        history = AssetHistory(data.readings, data.suspect_ranges, data.normal_ranges)
        if self._time_range.start == MIN_TIMESTAMP:
            return history
        # The training data includes readings that were labelled normal before the start of the time range.
        return history.exclude([TimeRange(end=self._time_range.start)])


def convert_labels_to_ranges(labels: Sequence[FaultLabel]) -> list[TimeRange]:
    return [TimeRange.from_inclusive(label.first_time, label.last_time) for label in labels]
