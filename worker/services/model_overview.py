"""Stored models, for display."""

from functools import lru_cache

import msgspec

from worker.errors import InvalidInputError
from worker.monitoring.model import Model
from worker.monitoring.model.profile import SensorProfile
from worker.monitoring.model.report import SensorSensitivity
from worker.services.errors import NotFoundError
from worker.store import Engine
from worker.store.model_queries import (
    AssetListQuery,
    ModelQuery,
    ModelVersion,
    RetrainingHold,
    load_version,
    query_holds,
    query_models,
)
from worker.store.models import load_model

__all__ = [
    "AssetListQuery",
    "ModelDetails",
    "ModelQuery",
    "ModelVersion",
    "RetrainingHold",
    "describe_model",
    "get_version",
    "load_optional_model",
    "query_holds",
    "query_models",
]

CACHED_MODEL_COUNT = 40  # a month of daily retraining, which one chart can span


class SensorDetails(msgspec.Struct, frozen=True):
    """What training inferred about a sensor. `sensitivity` is null if the model does not state one."""

    name: str
    profile: SensorProfile
    sensitivity: SensorSensitivity | None


class ModelDetails(msgspec.Struct, frozen=True):
    """A version with its training report. `sensors` and `report` are empty if the model cannot be loaded."""

    model: ModelVersion
    sensors: list[SensorDetails]
    report: tuple[str, ...]


def get_version(engine: Engine, asset: str, version: int) -> ModelVersion:
    """Raises NotFoundError if `asset` has no such version."""
    if entry := load_version(engine, asset, version):
        return entry
    raise NotFoundError(f"{asset} has no model {version}.")


def describe_model(engine: Engine, asset: str, version: int) -> ModelDetails:
    """Raises NotFoundError if `asset` has no such version."""
    entry = get_version(engine, asset, version)
    model = load_optional_model(engine, asset, version)
    if model is None:
        return ModelDetails(entry, [], ())
    sensitivities = {sensitivity.name: sensitivity for sensitivity in model.report.sensitivities}
    sensors = [
        SensorDetails(name, profile, sensitivities.get(name))
        for name, profile in zip(model.sensors, model.profile.sensors, strict=True)
    ]
    return ModelDetails(entry, sensors, model.report.lines)


@lru_cache(CACHED_MODEL_COUNT)  # a version is immutable, and an open page requests it every few seconds
def load_optional_model(engine: Engine, asset: str, version: int) -> Model | None:
    """Return the model, or None if `version` is 0, absent or corrupt: a page is still useful without it."""
    try:
        return load_model(engine, asset, version) if version else None
    except InvalidInputError:
        return None
