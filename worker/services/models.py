"""Storing, inspecting, comparing, promoting, exporting and importing model versions."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from worker.errors import InvalidInputError
from worker.inputs.tags import MAX_NAME_BYTES, is_valid_name
from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.overrides import matches_pattern
from worker.services.errors import InvalidAssetNameError
from worker.services.model_files import read_model_file, write_model_file
from worker.store import Engine, models
from worker.store.models import ModelEntry, ModelOrigin
lazy from worker.monitoring.training.drift import measure_model_drift
lazy from worker.monitoring.training.gates import get_missing_sensors

# Encoded keys of ModelEntry that are reported separately, or that only retraining uses.
OMITTED_ENTRY_KEYS = frozenset({"gates", "basis", "seen"})


class StoredVersion(msgspec.Struct, frozen=True):
    """A newly stored model. If it is not in use, it is held."""

    asset: str
    version: int
    is_in_use: bool


class ModelDescription(msgspec.Struct, frozen=True):
    """`properties` has the model's metadata and training settings, under their published keys."""

    properties: dict[str, Any]
    gates: Sequence[GateResult]
    report_lines: Sequence[str]


class PropertyChange(msgspec.Struct, frozen=True):
    """A key of `ModelDescription.properties` whose value differs between two versions."""

    key: str = msgspec.field(name="what")
    old: Any
    new: Any


class ModelComparison(msgspec.Struct, frozen=True):
    """`drift` is in standard deviations by sensor, largest first, and is empty if the new version lost sensors."""

    changes: Sequence[PropertyChange]
    drift: dict[str, float]
    gates: Sequence[GateResult]  # of the new version


def store_model(
    engine: Engine,
    asset: str,
    model: Model,
    user: str,
    *,
    promote: bool,
    origin: ModelOrigin = "train",
    fleet: str | None = None,
) -> StoredVersion:
    """Store `model` as the asset's next version. It is put in use if the asset has none, or if `promote` is true."""
    entry = models.save_model(engine, asset, model, user, origin, fleet)
    is_held = entry.status == "held"
    if is_held and promote:
        models.promote_model(engine, asset, entry.version, user)
    return StoredVersion(asset, entry.version, is_in_use=promote or not is_held)


def list_versions(engine: Engine, asset_pattern: str) -> list[ModelEntry]:
    """Return every version of the assets that match `asset_pattern`, ordered by asset and version."""
    return [entry for entry in models.list_models(engine) if matches_pattern(asset_pattern, entry.asset)]


def describe_version(engine: Engine, asset: str, version: int | None) -> ModelDescription:
    """Describe a version, by default the one in use."""
    entry = _find_entry(engine, asset, version)
    model = models.load_model(engine, asset, entry.version)
    return ModelDescription(_collect_properties(entry, model), entry.gates, model.report.lines)


def compare_versions(engine: Engine, asset: str, old_version: int | None, new_version: int | None) -> ModelComparison:
    """Compare two versions, by default the one in use with the newest.

    If `old_version` is None and the new version is in use, it is compared with the version that it replaced.
    """
    new_entry = _find_entry(engine, asset, new_version, prefer_newest=True)
    old_entry = _find_entry(engine, asset, old_version)
    if old_version is None and old_entry == new_entry:
        if new_entry.replaced_version is None:
            raise InvalidInputError(f"{asset} has no other model to compare model {new_entry.version} with")
        old_entry = _find_entry(engine, asset, new_entry.replaced_version)
    old_model = models.load_model(engine, asset, old_entry.version)
    new_model = models.load_model(engine, asset, new_entry.version)
    new_properties = _collect_properties(new_entry, new_model)
    changes = [
        PropertyChange(key, old_value, new_properties[key])
        for key, old_value in _collect_properties(old_entry, old_model).items()
        if old_value != new_properties[key]
    ]
    drift = {} if get_missing_sensors(old_model, new_model) else measure_model_drift(old_model, new_model)
    return ModelComparison(changes, dict(sorted(drift.items(), key=lambda item: -item[1])), new_entry.gates)


def promote_version(engine: Engine, asset: str, version: int | None, user: str) -> int:
    """Approve a version, by default the newest, and put it in use. Returns its number."""
    version = _find_entry(engine, asset, version, prefer_newest=True).version
    models.promote_model(engine, asset, version, user)
    return version


def roll_back_version(engine: Engine, asset: str, user: str) -> int:
    """Put the previous version in use again, and return its number."""
    return models.roll_back_model(engine, asset, user)


def export_version(engine: Engine, asset: str, version: int | None, path: Path) -> int:
    """Write a version, by default the one in use, to `path`. Returns its number."""
    version = _find_entry(engine, asset, version).version
    write_model_file(path, asset, models.load_model(engine, asset, version))
    return version


def read_importable_model(path: Path, asset: str | None) -> tuple[str, Model]:
    """Return the asset to import for, by default the one named in the file, and the file's model."""
    exported_asset, model = read_model_file(path)
    asset = asset or exported_asset
    if not is_valid_name(asset):
        raise InvalidAssetNameError(
            f"an asset's name must be printable and at most {MAX_NAME_BYTES} bytes, got {asset[:MAX_NAME_BYTES]!r}"
        )
    return asset, model


def _find_entry(engine: Engine, asset: str, version: int | None, *, prefer_newest: bool = False) -> ModelEntry:
    """With no `version`, return the one in use, or the newest if `prefer_newest` is true or none is in use."""
    entries = [entry for entry in models.list_models(engine, asset=asset) if version in (None, entry.version)]
    if not entries:
        description = "model" if version is None else f"model {version}"
        raise InvalidInputError(f"{asset} has no {description}: see `plantwatch models list`")
    if prefer_newest:
        return entries[-1]
    return next((entry for entry in entries if entry.status == "in use"), entries[-1])


def _collect_properties(entry: ModelEntry, model: Model) -> dict[str, Any]:
    encoded_entry = msgspec.to_builtins(entry, builtin_types=(datetime,))
    properties = {key: value for key, value in encoded_entry.items() if key not in OMITTED_ENTRY_KEYS}
    return properties | {"readings": model.report.trained_row_count} | dataclasses.asdict(model.training_config)
