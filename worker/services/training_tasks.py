"""The training of many assets, in worker processes if there are enough of them. Nothing is loaded or stored here."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import msgspec
from pydantic import ValidationError
lazy import joblib

from detectors.jit.background import compile_in_background
from worker.config_section import convert_validation_error
from worker.errors import InvalidInputError
from worker.inputs.tags import TagTable
from worker.monitoring.config import SensorConfig, TrainingConfig
from worker.monitoring.model import Model
from worker.monitoring.training.history import SensorLimits
from worker.monitoring.training.trainer import adapt_model, train_model
from worker.services.events import FleetReferenceRejected, ModelTrained, ProgressEvent
from worker.services.histories import AssetHistory
lazy from worker.monitoring.training.likeness import check_likeness

MIN_ASSETS_PER_PROCESS = 40  # starting a process takes as long as training this many small assets
MAX_PROCESS_COUNT = 8  # bounds the number of histories in memory
MAX_PENDING_RESULTS_PER_PROCESS = 50


class TrainingTask(msgspec.Struct, frozen=True, eq=False):
    """One asset's history, with the settings and the limits that apply to it."""

    history: AssetHistory
    config: TrainingConfig
    limits: SensorLimits

    def train_model(self) -> Model:
        history = self.history
        with compile_in_background("worker.monitoring.scoring.precompilation"):
            return train_model(
                history.readings, self.config, history.excluded_ranges, self.limits, history.normal_ranges
            )

    def adapt_model(self, fleet_model: Model) -> Model:
        """Return a model that shares the reference of `fleet_model`. Raises InvalidInputError if it would not fit."""
        config = dataclasses.replace(fleet_model.training_config, sensors=self.config.sensors)
        template = dataclasses.replace(fleet_model, training_config=config)
        model = adapt_model(template, self.history.readings, self.history.excluded_ranges, self.limits)
        if not (likeness := check_likeness(fleet_model, model)).passed:
            raise InvalidInputError(likeness.detail)
        return model


class TrainedAsset(msgspec.Struct, frozen=True, eq=False):
    """An asset's new model."""

    asset: str
    model: Model
    shares_reference: bool  # with the fleet
    events: Sequence[ProgressEvent]


class UntrainedAsset(msgspec.Struct, frozen=True):
    """An asset that could not be trained."""

    asset: str
    error: str
    events: Sequence[ProgressEvent] = ()


def create_task(history: AssetHistory, config: TrainingConfig, tag_table: TagTable) -> TrainingTask:
    """Merge the asset's rows of `tag_table` into `config`. Raises InvalidInputError if the result is invalid."""
    asset = history.readings.asset
    context_sensors = tuple(dict.fromkeys((*config.context, *tag_table.get_context_sensors(asset))))
    sensor_configs = _merge_sensor_configs(config, tag_table, asset)
    config = dataclasses.replace(config, context=context_sensors, sensors=sensor_configs)
    return TrainingTask(history, config, tag_table.get_sensor_limits(asset))


def run_tasks(
    tasks: Iterator[TrainingTask | UntrainedAsset], task_count: int, share_reference: bool
) -> Iterator[TrainedAsset | UntrainedAsset]:
    """Yield the result of each of `tasks`, in order. `tasks` is consumed lazily, and possibly by another thread.

    With `share_reference`, the first asset that trains provides the reference of the similar ones.
    """
    # The first model is trained in this process, which also fills the kernel cache for the others.
    fleet_model = None
    for task in tasks:
        result = _run_task(task, None)
        if isinstance(result, UntrainedAsset):
            yield result
            continue
        fleet_model = result.model if share_reference else None
        yield msgspec.structs.replace(result, shares_reference=share_reference)
        break
    if task_count < 2 * MIN_ASSETS_PER_PROCESS:
        yield from (_run_task(task, fleet_model) for task in tasks)
        return
    process_count = min(task_count // MIN_ASSETS_PER_PROCESS, MAX_PROCESS_COUNT, joblib.cpu_count())
    # Memory-mapped arguments would be read-only, and Numba would compile each kernel again for them.
    with joblib.Parallel(process_count, return_as="generator", max_nbytes=None) as parallel:
        # joblib runs ahead of a slow consumer without limit, so it gets a bounded number of tasks at a time.
        for first_task in tasks:
            next_tasks = chain([first_task], islice(tasks, MAX_PENDING_RESULTS_PER_PROCESS * process_count - 1))
            yield from parallel(joblib.delayed(_run_task)(task, fleet_model) for task in next_tasks)


def _run_task(task: TrainingTask | UntrainedAsset, fleet_model: Model | None) -> TrainedAsset | UntrainedAsset:
    if isinstance(task, UntrainedAsset):
        return task
    asset = task.history.readings.asset
    events: list[ProgressEvent] = []
    adapted_model = None
    try:
        adapted_model = task.adapt_model(fleet_model) if fleet_model else None
    except InvalidInputError as error:
        events.append(FleetReferenceRejected(asset, str(error)))
    try:
        model = adapted_model or task.train_model()
    except InvalidInputError as error:
        return UntrainedAsset(asset, str(error), events)
    return TrainedAsset(asset, model, model is adapted_model, [*events, ModelTrained(asset, model.report.lines)])


def _merge_sensor_configs(config: TrainingConfig, tag_table: TagTable, asset: str) -> tuple[SensorConfig, ...]:
    """Return the tag table's roles and rules for `asset`, with each of `config.sensors` overriding what it sets."""
    rules_by_name: dict[str, dict[str, Any]] = {
        name.casefold(): rules | {"name": name} for name, rules in tag_table.get_sensor_rules(asset).items()
    }
    defaults = dataclasses.asdict(SensorConfig(name=""))
    for sensor in config.sensors:
        overrides = {key: value for key, value in dataclasses.asdict(sensor).items() if value != defaults[key]}
        rules_by_name.setdefault(sensor.name.casefold(), {"name": sensor.name}).update(overrides)
    try:
        return tuple(SensorConfig(**rules) for rules in rules_by_name.values())
    except ValidationError as error:
        raise convert_validation_error(error, "training", "sensors") from None
