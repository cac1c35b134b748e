"""The levels that an asset already had before a window. A row at such a level is not a new finding.

Residuals are (rows, sensors), in standard deviations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from worker.readings import Float64Array

MIN_LEVEL_FRACTION = 0.05  # of a window's rows; a briefer deviation is found again each time that it recurs
LEVEL_WIDTH_FACTOR = 3.0
JOINT_FACTOR_MARGIN = 1.5
GAUSSIAN_HALF_WIDTH = 1.645  # of the central 1 - 2 * MIN_LEVEL_FRACTION of a standard normal distribution


class Level(NamedTuple):
    """The range in which one window's rows lay, apart from MIN_LEVEL_FRACTION at each end."""

    centres: Float64Array  # (sensors,): of the residuals
    half_widths: Float64Array  # (sensors,)
    joint_factor: float  # the upper end for FOLOF's factor


def fit_level(residuals: Float64Array, joint_factors: Float64Array) -> Level:
    """Summarize a window from its `residuals` and FOLOF's `joint_factors` (rows,)."""
    low, high = np.quantile(residuals, [MIN_LEVEL_FRACTION, 1 - MIN_LEVEL_FRACTION], axis=0)
    return Level((high + low) / 2, (high - low) / 2, float(np.quantile(joint_factors, 1 - MIN_LEVEL_FRACTION)))


def compute_sensor_novelty(
    levels: Sequence[Level],
    residuals: Float64Array,
    min_limits: Float64Array | float,
    noise_std: Float64Array | float = 0,
) -> Float64Array:
    """Return each residual's distance from the nearest of `levels`, as a multiple of its limit; infinite if none.

    `noise_std` (sensors,) is the white noise that the levels include but that was filtered out of `residuals`.
    """
    novelty = np.full(residuals.shape, np.inf)
    for level in levels:
        half_widths = remove_noise(level.half_widths, GAUSSIAN_HALF_WIDTH * noise_std)
        limits = np.maximum(LEVEL_WIDTH_FACTOR * half_widths, min_limits)
        np.minimum(novelty, np.abs(residuals - level.centres) / limits, out=novelty)
    return novelty


def compute_row_novelty(
    levels: Sequence[Level], residuals: Float64Array, joint_factors: Float64Array, min_limits: Float64Array
) -> Float64Array:
    """Return each row's distance (rows,) from the nearest of `levels`: that of a sensor, or of FOLOF's factor."""
    novelty = np.full(len(residuals), np.inf)
    for level in levels:
        sensor_novelty = compute_sensor_novelty([level], residuals, min_limits).max(axis=1)
        np.minimum(novelty, np.maximum(sensor_novelty, compute_joint_novelty([level], joint_factors)), out=novelty)
    return novelty


def compute_joint_novelty(levels: Sequence[Level], joint_factors: Float64Array) -> Float64Array:
    """Return `joint_factors` (rows,) relative to the highest that `levels` had."""
    highest_factor = max((level.joint_factor for level in levels), default=0.0)
    return joint_factors / max(JOINT_FACTOR_MARGIN * highest_factor, 1.0)


def remove_noise(amplitudes: Float64Array, noise_amplitudes: Float64Array | float) -> Float64Array:
    """Return what remains of `amplitudes` without an independent component of `noise_amplitudes`."""
    return np.asarray(np.sqrt(np.maximum(np.square(amplitudes) - np.square(noise_amplitudes), 0)))
