"""Training models from a file or from the stored readings, and storing them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
from worker.inputs.tags import read_tag_table
from worker.monitoring.model import Model
from worker.monitoring.overrides import is_pattern, matches_pattern
from worker.readings import Readings, TimeRange
from worker.services.events import AssetsSelected, ModelTrained, ProgressCallback
from worker.services.histories import (
    MAX_LISTED_ASSETS,
    AssetHistory,
    FileHistorySource,
    HistorySource,
    StoredHistorySource,
)
from worker.services.training_tasks import TrainedAsset, TrainingTask, UntrainedAsset, create_task, run_tasks
from worker.settings import Settings
from worker.store import Engine
lazy from worker.services.exports import load_export
lazy from worker.services.models import StoredVersion, store_model


class TrainingRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What to train on, and how to store the models."""

    path: Path | None  # None selects the stored readings
    file_options: FileOptions
    asset: str | None  # a name or a pattern; None selects all
    time_range: TimeRange
    excluded_ranges: Sequence[TimeRange]
    share_reference: bool  # `asset` is then a pattern, which is stored as the fleet's name
    promote: bool  # even if the asset has a model in use
    user: str


def train_assets(
    engine: Engine, request: TrainingRequest, settings: Settings, on_event: ProgressCallback
) -> Iterator[StoredVersion | UntrainedAsset]:
    """Train and store a model for each selected asset, and yield each result once it is stored.

    Raises InvalidInputError if no asset is selected, or if the only selected asset cannot be trained.
    """
    source = _open_history_source(engine, request, settings, on_event)
    tag_table = read_tag_table(settings.inputs.tags)
    asset_names = source.asset_names
    on_event(AssetsSelected(len(asset_names)))
    if request.share_reference:
        # The first asset that trains provides the reference, so it should have the longest history.
        asset_names = sorted(asset_names, key=source.estimate_row_count, reverse=True)

    def load_task(asset: str) -> TrainingTask | UntrainedAsset:
        try:
            history = source.load_history(asset).exclude(request.excluded_ranges)
            return create_task(history, settings.training, tag_table)
        except InvalidInputError as error:
            if len(asset_names) == 1:
                raise
            return UntrainedAsset(asset, str(error))

    for result in run_tasks(map(load_task, asset_names), len(asset_names), request.share_reference):
        for event in result.events:
            on_event(event)
        if isinstance(result, TrainedAsset):
            fleet = request.asset if result.shares_reference else None
            yield store_model(engine, result.asset, result.model, request.user, promote=request.promote, fleet=fleet)
        elif len(asset_names) == 1:
            raise InvalidInputError(result.error)
        else:
            yield result


def train_and_promote(
    engine: Engine, readings: Readings, settings: Settings, user: str, on_event: ProgressCallback
) -> None:
    """Train on all of `readings`, and put the model in use."""
    model = train_on_history(AssetHistory(readings), settings, on_event)
    store_model(engine, readings.asset, model, user, promote=True)


def train_on_history(history: AssetHistory, settings: Settings, on_event: ProgressCallback) -> Model:
    """Train a model under the training settings and the tag table, and emit `ModelTrained`. Stores nothing."""
    model = create_task(history, settings.training, read_tag_table(settings.inputs.tags)).train_model()
    on_event(ModelTrained(history.readings.asset, model.report.lines))
    return model


def _open_history_source(
    engine: Engine, request: TrainingRequest, settings: Settings, on_event: ProgressCallback
) -> HistorySource:
    if request.path is None:
        return StoredHistorySource(engine, request.asset or "*", request.time_range, on_event)
    pattern = request.asset if request.asset and is_pattern(request.asset) else None
    export = load_export(
        request.path, request.file_options, settings.inputs, on_event, None if pattern else request.asset
    )
    asset_names = [asset for asset in export.asset_names if matches_pattern(pattern or "*", asset)]
    if not asset_names:
        examples = ", ".join(export.asset_names[:MAX_LISTED_ASSETS])
        raise InvalidInputError(f"no asset of {request.path} matches {pattern}: it has {examples}")
    return FileHistorySource(export, asset_names, request.time_range)
