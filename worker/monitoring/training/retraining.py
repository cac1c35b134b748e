"""The part of retraining that `plantwatch retrain` and a backtest share: fitting a candidate and running its gates."""

from collections.abc import Iterable, Sequence
from typing import Literal, Self

import msgspec
import numpy as np

from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.scoring.preparation import preprocess_readings
from worker.monitoring.training import gates
from worker.monitoring.training.acceptance import remove_offsets, shift_healthy_values
from worker.monitoring.training.history import SensorLimits
from worker.monitoring.training.trainer import train_model
from worker.monitoring.training.training_data import TrainingData, find_mask_ranges
from worker.readings import BoolArray, Readings, TimeRange

HOLDOUT_FRACTION = 0.2  # the newest of the healthy readings
MIN_NEW_READING_FRACTION = 0.02  # with fewer new readings and the same digest, no candidate is trained
MIN_HEALTHY_READINGS = 400  # or half of the training rows of the model in use, if that is less

type RetrainingResult = Literal["promoted", "held", "skipped", "failed"]


class RetrainingOutcome(msgspec.Struct, frozen=True):
    """The result of retraining one asset. The encoded names are the `--json` keys."""

    asset: str = msgspec.field(name="asset")
    result: RetrainingResult = msgspec.field(name="result")
    version: int | None = msgspec.field(name="version")  # of the candidate; None if there is none
    reason: str = msgspec.field(name="reason")
    gates: Sequence[GateResult] = msgspec.field(name="gates", default=())

    @classmethod
    def from_gates(cls, asset: str, version: int, gate_results: Sequence[GateResult]) -> Self:
        """Return the outcome of a candidate, which is promoted if it passed all of `gate_results`."""
        failures = [f"{gate.name}: {gate.detail}" for gate in gate_results if not gate.passed]
        if failures:
            return cls(asset, "held", version, "; ".join(failures), gate_results)
        return cls(asset, "promoted", version, "it passed every gate", gate_results)


class NoCandidateError(Exception):
    """Retraining ended without a candidate."""

    def __init__(self, reason: str, result: RetrainingResult = "skipped") -> None:
        super().__init__(reason)
        self.result = result


def train_gated_candidate(
    current_model: Model,
    baseline_models: Sequence[Model],
    data: TrainingData,
    limits: SensorLimits,
    faults: Iterable[tuple[TimeRange, Readings]],
    budget: float | None,
    max_drift: float,
) -> tuple[Model, list[GateResult]]:
    """Train on the healthy readings of `data` except the newest, and return the candidate and its gate results.

    `baseline_models` are the last approved model, then each later one that changed the sensors: a sensor's drift is
    measured from the first that has it. Raises NoCandidateError if too few readings are healthy.
    """
    holdout_mask = _compute_holdout_mask(data, compute_healthy_mask(current_model, data))
    excluded_ranges = data.suspect_ranges + find_mask_ranges(data.readings, holdout_mask)
    offsets = data.accepted_offsets
    previous_model = shift_healthy_values(current_model, offsets)
    candidate = train_model(
        data.readings, current_model.training_config, excluded_ranges, limits, data.normal_ranges, previous_model
    )
    holdout = data.readings.select_rows(holdout_mask & ~data.compute_mask(data.fault_ranges))
    sensor_result = gates.check_sensors(current_model, candidate)
    results = [
        gates.check_false_alarms(
            current_model, candidate, holdout, data.suspect_ranges, budget, remove_offsets(holdout, offsets)
        ),
        gates.check_labelled_faults((current_model, baseline_models[0]), candidate, faults, budget),
        sensor_result,
    ]
    if sensor_result.passed:
        normal_readings = data.select_readings(data.normal_ranges)
        shifted_models = [shift_healthy_values(model, offsets) for model in baseline_models]
        results.append(gates.check_drift(shifted_models, candidate, normal_readings, max_drift))
    return candidate, results


def has_enough_new_readings(data: TrainingData, previous_latest_time: int) -> bool:
    """Return whether enough of `data` is later than the newest reading that the previous candidate had."""
    new_reading_count = np.sum(data.readings.times > previous_latest_time)
    return bool(new_reading_count > MIN_NEW_READING_FRACTION * len(data.readings))


def get_declared_limits(model: Model) -> SensorLimits:
    statistics = model.sensor_statistics
    bounds = zip(statistics.lower_limit, statistics.upper_limit, strict=True)
    return dict(zip(model.sensors, bounds, strict=True))


def compute_healthy_mask(model: Model, data: TrainingData) -> BoolArray:
    """Return which readings are neither off nor suspect. Raises NoCandidateError if there are too few."""
    min_count = min(MIN_HEALTHY_READINGS, model.report.trained_row_count // 2)
    running_mask = preprocess_readings(model, data.readings).running_mask
    if running_mask.sum() < min_count:
        raise NoCandidateError(
            f"it has {running_mask.sum():,} recent readings in service, and {min_count:,} are needed"
        )
    healthy_mask = running_mask & ~data.compute_mask(data.suspect_ranges)
    if healthy_mask.sum() < min_count:
        raise NoCandidateError(
            f"only {healthy_mask.sum():,} recent readings lie outside episodes and findings: repair it, or label them",
            "held",
        )
    return healthy_mask


def _compute_holdout_mask(data: TrainingData, healthy_mask: BoolArray) -> BoolArray:
    """Return which readings are in the newest period. Those labelled normal are always trained on instead."""
    eligible_mask = ~data.compute_mask(data.normal_ranges)
    healthy_times = data.readings.times[healthy_mask & eligible_mask]
    if not len(healthy_times):
        return np.zeros(len(data.readings), np.bool_)
    holdout_start = int(healthy_times[int(len(healthy_times) * (1 - HOLDOUT_FRACTION))])
    return eligible_mask & (data.readings.times >= holdout_start)
