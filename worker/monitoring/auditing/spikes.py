"""The size of the isolated spikes that a sensor's own noise explains, by extrapolation of a Student's t tail.

`magnitudes` are absolute residuals (rows, sensors), in standard deviations.
"""

import math

import numpy as np
from scipy.special import stdtrit

from worker.readings import Float64Array

MIN_SPIKE_LIMIT = 8.0  # standard deviations
BODY_PROBABILITY = 0.2  # the tail's weight is measured relative to the magnitude that this fraction of rows exceeds
SCREENING_PROBABILITY = 0.02  # likewise for the first fit, which faults in fewer rows than this hardly affect
TAIL_ROW_COUNT = 10
MIN_TAIL_SPREAD = 1.25  # of the largest magnitude to the screening quantile; Gaussian noise has 1.4 in 1,000 rows
MAX_TAIL_RATIO = 15  # of the tail to the body; log-normal noise with a sigma of 1 has 12
MAX_TAIL_INDEX = 1 / 3  # the reciprocal of the degrees of freedom
ROWS_PER_TAIL_INDEX = 3000  # a short sample cannot establish a heavy tail


def estimate_spike_limits(magnitudes: Float64Array, return_period: float) -> Float64Array:
    """Return the magnitude (sensors,) that each sensor's noise exceeds once in `return_period` rows.

    It is NaN for a sensor whose largest magnitudes are not the tail of its noise.
    """
    limits = np.array([_estimate_spike_limit(np.sort(column), return_period) for column in magnitudes.T])
    # One tail is estimated poorly, and an asset's sensors tend to have similar ones.
    return np.asarray(np.maximum(limits, np.median(np.fmax(limits, MIN_SPIKE_LIMIT))))


def _estimate_spike_limit(sorted_magnitudes: Float64Array, return_period: float) -> float:
    # Noise has a continuous tail. Values far beyond it are faults, which must not raise their own limit.
    row_count = len(sorted_magnitudes)
    screening_count = math.ceil(SCREENING_PROBABILITY * row_count)
    max_noise = _extrapolate_tail(sorted_magnitudes, screening_count, 10 * row_count)
    noise = sorted_magnitudes[sorted_magnitudes <= max_noise]
    tail_count = min(TAIL_ROW_COUNT, screening_count)
    is_tight_group = noise[-1] < MIN_TAIL_SPREAD * sorted_magnitudes[-screening_count]
    if is_tight_group or noise[-tail_count] > MAX_TAIL_RATIO * _get_body(noise):
        return math.nan
    return max(_extrapolate_tail(noise, tail_count, return_period), MIN_SPIKE_LIMIT)


def _get_body(sorted_magnitudes: Float64Array) -> float:
    return max(float(sorted_magnitudes[int((1 - BODY_PROBABILITY) * len(sorted_magnitudes))]), 1e-9)


def _extrapolate_tail(sorted_magnitudes: Float64Array, tail_count: int, return_period: float) -> float:
    """Return the quantile of the t distribution through the body and the `tail_count`-th largest magnitude."""
    row_count = len(sorted_magnitudes)
    tail = sorted_magnitudes[-tail_count]
    body = _get_body(sorted_magnitudes)
    # Two standard errors above the observed frequency, so that sampling error overstates the tail.
    tail_probability = min((tail_count + 2 * math.sqrt(tail_count)) / row_count, BODY_PROBABILITY / 2)
    degrees_of_freedom = 1 / np.linspace(1e-3, min(row_count / ROWS_PER_TAIL_INDEX + 0.01, MAX_TAIL_INDEX), 12)
    probabilities = np.array([[BODY_PROBABILITY], [tail_probability], [min(1 / return_period, tail_probability)]])
    bodies, tails, quantiles = -stdtrit(degrees_of_freedom, probabilities / 2)
    return float(tail * np.exp(np.interp(tail / body, tails / bodies, np.log(quantiles / tails))))
