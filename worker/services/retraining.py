"""Retraining: fit a candidate to an asset's recent healthy readings, run the gates, and promote or hold it."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from worker.errors import InvalidInputError
from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.overrides import AssetOverrides, matches_pattern
from worker.monitoring.training.acceptance import shift_healthy_values
from worker.monitoring.training.history import SensorLimits
from worker.monitoring.training.likeness import check_likeness
from worker.monitoring.training.retraining import (
    NoCandidateError,
    RetrainingOutcome,
    compute_healthy_mask,
    get_declared_limits,
    has_enough_new_readings,
    train_gated_candidate,
)
from worker.monitoring.training.trainer import adapt_model, train_model
from worker.monitoring.training.training_data import TrainingData
from worker.readings import DAY, TimeRange, to_datetime, to_timestamp
from worker.services.retraining_digest import compute_input_digest
from worker.services.training_data import iterate_fault_readings, load_training_data
from worker.store import Engine, actions, assets, models
from worker.store.config import RetrainingConfig
from worker.store.models import CandidateModel, ModelEntry
from worker.store.retrainings import save_retraining_outcome

MAX_THREAD_COUNT = 4  # bounds the number of assets in memory


def retrain_assets(
    engine: Engine, pattern: str, get_limits: Callable[[str], SensorLimits], config: RetrainingConfig
) -> Iterator[RetrainingOutcome]:
    """Return an iterator that retrains the assets matching `pattern` in threads, and yields outcomes in name order.

    `get_limits` returns an asset's declared sensor limits. Raises InvalidInputError, before any iteration, if a
    pattern other than `*` matches no asset.
    """
    matching_assets = [asset for asset in assets.list_assets(engine) if matches_pattern(pattern, asset)]
    if not matching_assets and pattern != "*":
        raise InvalidInputError(f"no asset matches {pattern}: see `plantwatch assets list`")
    registry = actions.load_overrides(engine)
    # Retraining approves no model, so this is read once: it has an entry for each asset of a fleet.
    fleet_entries = _select_newest_per_fleet(models.list_fleet_models(engine))

    def retrain_by_name(asset: str) -> RetrainingOutcome:
        overrides = registry.get_asset_overrides(asset)
        return retrain_asset(engine, asset, overrides, get_limits(asset), config, fleet_entries)

    def generate_outcomes() -> Iterator[RetrainingOutcome]:
        with ThreadPoolExecutor(min(MAX_THREAD_COUNT, os.cpu_count() or 1)) as executor:
            yield from executor.map(retrain_by_name, matching_assets)

    return generate_outcomes()


def retrain_asset(
    engine: Engine,
    asset: str,
    overrides: AssetOverrides,
    limits: SensorLimits,
    config: RetrainingConfig,
    fleet_entries: Sequence[ModelEntry] = (),
) -> RetrainingOutcome:
    """Retrain one asset, and record the outcome. Of several concurrent calls, only one stores a candidate."""
    try:
        entry = _train_and_save_candidate(engine, asset, overrides, limits, config, fleet_entries)
        outcome = RetrainingOutcome.from_gates(asset, entry.version, entry.gates)
    except NoCandidateError as error:
        outcome = RetrainingOutcome(asset, error.result, None, str(error))
    except (ValueError, ArithmeticError) as error:
        outcome = RetrainingOutcome(asset, "failed", None, str(error))
    save_retraining_outcome(engine, asset, outcome.result, outcome.version, outcome.reason)
    return outcome


def _train_and_save_candidate(
    engine: Engine,
    asset: str,
    overrides: AssetOverrides,
    limits: SensorLimits,
    config: RetrainingConfig,
    fleet_entries: Sequence[ModelEntry],
) -> ModelEntry:
    """Return the entry of a new candidate, or of a held one that was trained on the same inputs."""
    if overrides.suspended:
        raise NoCandidateError("it is retired" if overrides.suspended == "retired" else "it is in maintenance")
    entries = models.list_models(engine, asset)
    lineage = _find_lineage(entries)
    source_entry = lineage[-1] if lineage else _find_fleet_model(fleet_entries, asset)
    anchor_version = lineage[0].version if lineage else None
    latest_time = assets.get_latest_timestamps(engine, [asset]).get(asset, 0)
    data = load_training_data(engine, asset, overrides, TimeRange(start=latest_time - int(config.days * DAY)))
    input_digest = compute_input_digest(
        anchor_version, data.fault_ranges, data.normal_ranges, overrides, config, limits, data.accepted_offsets
    )
    if entries and _is_up_to_date(entries[-1], input_digest, data):
        if entries[-1].status == "held":
            return entries[-1]
        raise NoCandidateError(f"too few new readings since model {entries[-1].version}")

    source_model = models.load_model(engine, source_entry.asset, source_entry.version)
    compute_healthy_mask(source_model, data)  # raises if too few readings are healthy
    limits = {**get_declared_limits(source_model), **limits}
    training_config = source_model.training_config
    if not lineage:
        model = adapt_model(source_model, data.readings, data.suspect_ranges, limits)
        gate_results = [check_likeness(source_model, model)]
    elif overrides.get_pending_relearning(source_model.approved_at):
        model = train_model(data.readings, training_config, data.suspect_ranges, limits, data.normal_ranges)
        gate_results = [GateResult("approval", False, "it is being relearnt, which a person must approve")]
    else:
        faults = iterate_fault_readings(engine, asset, data.fault_ranges, source_model.sample_interval)
        baseline_models = _load_baseline_models(engine, lineage, source_model)
        model, gate_results = train_gated_candidate(
            source_model, baseline_models, data, limits, faults, overrides.budget, config.max_drift
        )
    if rejected_version := source_entry.rolled_back_from if lineage else None:
        detail = f"{source_entry.promoted_by} rolled back model {rejected_version}, so a person must approve the next"
        gate_results.append(GateResult("rollback", False, detail))
    candidate = CandidateModel(
        model,
        gate_results,
        fleet=None if anchor_version else source_entry.fleet,
        anchor_version=anchor_version,
        input_digest=input_digest,
        latest_reading_at=to_datetime(latest_time),
        accepted_offsets=data.accepted_offsets,
    )
    if entry := models.save_candidate(engine, asset, candidate, entries):
        return entry
    raise NoCandidateError("another run or a person changed its models meanwhile")


def _is_up_to_date(entry: ModelEntry, input_digest: str, data: TrainingData) -> bool:
    """Return whether `entry` was retrained from the same inputs and nearly the same readings."""
    if entry.latest_reading_at is None or entry.input_digest != input_digest:
        return False
    return not has_enough_new_readings(data, to_timestamp(entry.latest_reading_at))


def _load_baseline_models(engine: Engine, lineage: Sequence[ModelEntry], current_model: Model) -> list[Model]:
    """Return the first model of `lineage`, and each later one whose sensors differ from its predecessor's.

    Their healthy rows are moved by the accepted offsets that later models have learnt.
    """
    baseline_models: list[Model] = []
    for index, entry in enumerate(lineage):
        baseline_models = [shift_healthy_values(model, entry.accepted_offsets) for model in baseline_models]
        if index == 0 or entry.sensors != lineage[index - 1].sensors:
            is_current = entry is lineage[-1]
            baseline_models.append(
                current_model if is_current else models.load_model(engine, entry.asset, entry.version)
            )
    return baseline_models


def _find_lineage(entries: Sequence[ModelEntry]) -> list[ModelEntry]:
    """Return the versions from the last that a user approved to the one in use; empty if none is in use."""
    entries_by_version = {entry.version: entry for entry in entries}
    lineage = [entry for entry in entries if entry.status == "in use"]
    while lineage and not lineage[0].approved_by and lineage[0].replaced_version:
        lineage.insert(0, entries_by_version[lineage[0].replaced_version])
    return lineage


def _select_newest_per_fleet(entries: Sequence[ModelEntry]) -> list[ModelEntry]:
    return list({entry.fleet: entry for entry in sorted(entries, key=lambda entry: entry.trained_at)}.values())


def _find_fleet_model(fleet_entries: Sequence[ModelEntry], asset: str) -> ModelEntry:
    """Return the newest approved fleet model whose pattern matches `asset`. Raises NoCandidateError if none does."""
    entries = [entry for entry in fleet_entries if entry.fleet and matches_pattern(entry.fleet, asset)]
    if not entries:
        raise NoCandidateError("it has no model: run `plantwatch train`")
    return max(entries, key=lambda entry: entry.trained_at)
