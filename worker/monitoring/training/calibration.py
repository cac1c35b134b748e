"""Calibration of the threshold: an exponential tail fitted to the block maxima of held-out raw scores."""

import numpy as np
from msgspec.structs import replace

from worker.monitoring.model.peak_distribution import PeakDistribution
from worker.monitoring.model.sensor_thresholds import TimeScales
from worker.monitoring.scoring.joint_score import WINDOW_LENGTH
from worker.readings import DAY, Float64Array

MONTH = 30 * DAY
BLOCK_COUNT = 200  # one maximum is taken per block, so that a long excursion counts once
MAX_PEAK_COUNT = 30
PRIOR_ROW_COUNT = 600  # the row count at which the peaks and the prior have equal weight in the tail's scale
MAX_LIGHT_TAIL_RATIO = 2.0  # of the peaks to the median, for a history whose tail can be extrapolated as exponential
HEAVY_TAIL_EXPONENT = 1.2


def fit_peak_distribution(raw_scores: Float64Array, sample_interval: int, min_margin: float = 0.0) -> PeakDistribution:
    """Fit `raw_scores` (n,), `sample_interval` microseconds apart. Thresholds exceed the median by `min_margin`."""
    row_count = len(raw_scores)
    raw_scores = raw_scores * (1 + (2 * WINDOW_LENGTH / row_count) ** 2)  # a very short history never fills the window
    block_length = max(min(2 * WINDOW_LENGTH, row_count // 8), row_count // BLOCK_COUNT)
    block_starts = np.arange(0, row_count - block_length + 1, block_length)
    peaks = np.sort(np.maximum.reduceat(raw_scores, block_starts))[::-1]
    peaks = peaks[: min(MAX_PEAK_COUNT, len(peaks) // 2)]
    lower_decile, median = np.quantile(raw_scores[:: row_count // 8192 + 1], [0.1, 0.5]).tolist()
    excesses = peaks[:-1] - peaks[-1]
    # A winsorized mean, which is robust to a few peaks from another distribution.
    empirical_scale = np.minimum(excesses, 3 * np.median(excesses)).mean() / (1 - 2**-3)
    # A short history has too few peaks to estimate the scale, so the spread of the lower half is its prior.
    empirical_weight = row_count / (row_count + PRIOR_ROW_COUNT)
    scale = empirical_weight * empirical_scale + (1 - empirical_weight) * (median - lower_decile)
    scale = max(scale, 0.01 * peaks[-1], 1e-3)  # tied peaks must not put the threshold at a healthy score
    return PeakDistribution(
        peaks=tuple(peaks.tolist()),
        scale=float(scale),
        months=row_count * sample_interval / MONTH,
        median=median,
        min_threshold=median + max(min_margin, 0.1 * median),
    )


def get_coverage(row_count: int, sample_interval: int) -> float:
    """Return how well a history can calibrate the slow statistics: near 0 well under a day, and near 1 from a few."""
    return 1 / (1 + (TimeScales.from_interval(sample_interval).trend / row_count) ** 2)


def allow_for_heavy_tail(distribution: PeakDistribution, coverage: float) -> PeakDistribution:
    """Raise the thresholds of a history whose peaks stand far above its median.

    Such a plant keeps reaching new states, which an exponential tail underestimates. The per-sensor tests then detect
    what the joint score no longer does.
    """
    typical_peak = distribution.peaks[len(distribution.peaks) // 8]
    factor = max(typical_peak / max(distribution.median, 1.0) / MAX_LIGHT_TAIL_RATIO, 1.0) ** (
        HEAVY_TAIL_EXPONENT * coverage
    )
    return replace(
        distribution, peaks=tuple(peak * factor for peak in distribution.peaks), scale=distribution.scale * factor
    )
