"""The gate that a model must pass to share another asset's reference."""

from functools import lru_cache

import numpy as np

from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.scoring.search import search_values
from worker.monitoring.scoring.watermark import CONSECUTIVE, RESET
from worker.monitoring.training.drift import subsample_rows
from worker.monitoring.training.joint_components import JointInput, compute_components, compute_raw_scores
from worker.readings import Float64Array

MIN_SENSITIVITY_RATIO = 0.5
SENSITIVITY_ROW_COUNT = 30


def check_likeness(shared_model: Model, adapted_model: Model) -> GateResult:
    """Pass if `adapted_model` keeps MIN_SENSITIVITY_RATIO of the sensitivity of `shared_model` in every sensor.

    A shared reference that fits an asset badly raises its threshold, which would hide its faults.
    """
    ratios = _measure_sensitivity(adapted_model) / _measure_shared_sensitivity(shared_model)
    ratio, name = min(zip(ratios.tolist(), shared_model.sensors, strict=False))
    detail = (
        f"a fault in {name} would score {ratio:.0%} of what it does in the fleet, "
        f"and {MIN_SENSITIVITY_RATIO:.0%} is needed"
    )
    return GateResult("likeness", ratio >= MIN_SENSITIVITY_RATIO, detail)


def _measure_sensitivity(model: Model) -> Float64Array:
    """Return each monitored sensor's median joint score, over healthy rows with a bias of one standard deviation."""
    monitored_count = model.monitored_count
    healthy_values = subsample_rows(model.healthy_values, SENSITIVITY_ROW_COUNT)
    biases = np.diag(model.healthy_values.std(axis=0))[:monitored_count]
    values = (biases[:, None] + healthy_values).reshape(-1, len(model.sensors))
    missing_mask = np.zeros(values.shape, np.bool_)
    _, features = search_values(model, values, missing_mask)
    continuity = np.full(len(values), CONSECUTIVE, np.uint8)
    continuity[:: len(healthy_values)] = RESET
    components = compute_components(model.score_parameters, JointInput(features, missing_mask, continuity))
    scores = compute_raw_scores(components, model.score_parameters.weights) / model.threshold
    return np.maximum(np.median(scores.reshape(monitored_count, -1), axis=1), 1e-9)


_measure_shared_sensitivity = lru_cache(maxsize=1)(_measure_sensitivity)
