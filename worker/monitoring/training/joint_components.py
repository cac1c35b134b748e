"""The joint score's residual variants and components for many rows, with their matrix products computed by BLAS."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import UInt8Array
from detectors.jit.decorators import kernel
from worker.monitoring.model.score_parameters import (
    COMPONENTS,
    CURRENT,
    MAX_Z_SCORE,
    NEIGHBOUR_DISTANCE,
    RAW_INCDGOF,
    RESIDUAL_VARIANT_COUNT,
    ScoreParameters,
)
from worker.monitoring.scoring.detector_parameters import create_workspace
from worker.monitoring.scoring.features import DIST_K_COLUMN, INCDGOF_COLUMN
from worker.monitoring.scoring.joint_score import compute_joint_score, create_window, discard_stale_rows
from worker.readings import BoolArray, Float64Array


class JointInput(NamedTuple):
    """A series of n readings."""

    features: Float64Array  # from `compute_features`
    missing_mask: BoolArray  # (n, m + c)
    continuity: UInt8Array


def compute_residual_variants(parameters: ScoreParameters, readings: JointInput) -> Float64Array:
    """Return the residual variants (RESIDUAL_VARIANT_COUNT, n, m), with missing values imputed."""
    shape = (RESIDUAL_VARIANT_COUNT, len(readings.features), len(parameters.autocorrelation))
    residuals, _ = _run_joint_score(parameters, readings, np.zeros(shape))
    return residuals


def compute_components(parameters: ScoreParameters, readings: JointInput) -> Float64Array:
    """Return the components (n, len(COMPONENTS)) that scoring gives an asset without a baseline, up to rounding."""
    weighted_residuals = compute_residual_variants(parameters, readings) @ parameters.precision
    _, components = _run_joint_score(parameters, readings, np.ascontiguousarray(weighted_residuals))
    return components


def compute_raw_scores(components: Float64Array, weights: Float64Array) -> Float64Array:
    """Return `combine_components` (n,) of each row of `components`."""
    weighted_sums = components[:, :MAX_Z_SCORE] @ weights[:MAX_Z_SCORE]
    return np.asarray(np.maximum(weighted_sums, weights[MAX_Z_SCORE] * components[:, MAX_Z_SCORE]))


def _run_joint_score(
    parameters: ScoreParameters, readings: JointInput, weighted_residuals: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the residual variants, and the components that follow from `weighted_residuals` of the same shape."""
    _, row_count, monitored_count = weighted_residuals.shape
    residuals = np.zeros((row_count, RESIDUAL_VARIANT_COUNT, monitored_count))
    residuals[:, CURRENT] = readings.features[:, :monitored_count]
    components = np.empty((row_count, len(COMPONENTS)))
    components[:, NEIGHBOUR_DISTANCE] = readings.features[:, DIST_K_COLUMN]
    components[:, RAW_INCDGOF] = readings.features[:, INCDGOF_COLUMN]
    window = create_window(monitored_count)
    _score_rows(parameters, np.ones(monitored_count), window, readings, weighted_residuals, residuals, components)
    return residuals.transpose(1, 0, 2), components


@kernel
def _score_rows(
    parameters: ScoreParameters,
    scale: Float64Array,
    window: Float64Array,
    readings: JointInput,
    weighted_residuals: Float64Array,
    residuals: Float64Array,
    components: Float64Array,
) -> None:
    workspace = create_workspace(len(scale))
    for row, continuity in enumerate(readings.continuity):
        for variant in range(RESIDUAL_VARIANT_COUNT):
            for sensor in range(len(scale)):
                workspace.weighted_residuals[variant, sensor] = weighted_residuals[variant, row, sensor]
        discard_stale_rows(window, continuity)
        missing_mask = readings.missing_mask[row]
        compute_joint_score(
            parameters, scale, window, continuity, missing_mask, residuals[row], components[row], workspace, True
        )
