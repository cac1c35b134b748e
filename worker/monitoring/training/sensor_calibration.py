"""Calibration of the per-sensor tests and of drift, from the block maxima of out-of-fold statistics.

All statistics here are in standard deviations of the sensor. A margin is a power of the statistic's spread below 1: a
sensor that the others predict closely gets many times its noise, which costs little, and an erratic one a fraction.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from worker.monitoring.model.peak_distribution import PeakDistribution
from worker.monitoring.model.profile import AssetProfile
from worker.monitoring.model.score_parameters import CURRENT, ScoreParameters
from worker.monitoring.model.sensor_thresholds import (
    JUMP,
    LONG_MEAN,
    MARGIN_RATE_EXPONENT,
    NOISE,
    RANGE,
    SENSOR_TESTS,
    SHIFT,
    STEP,
    TEST_COUNT,
    UPPER,
    SensorThresholds,
)
from worker.monitoring.scoring.attribution import estimate_offset
from worker.monitoring.scoring.detector import run_detector
from worker.monitoring.scoring.detector_parameters import DetectorParameters
from worker.monitoring.scoring.detector_state import (
    RECENT_VALUE_COUNT,
    deserialize_alarm_state,
    deserialize_test_states,
)
from worker.monitoring.scoring.joint_score import create_window
from worker.monitoring.scoring.ranking import compute_conditional_residuals
from worker.monitoring.training.calibration import get_coverage
from worker.monitoring.training.cross_validation import OutOfFoldResult
from worker.monitoring.training.responses import measure_responses
from worker.monitoring.training.scaled_history import ScaledHistory, SearchSpace
from worker.monitoring.training.score_fitting import select_detector_input
from worker.readings import Float64Array

BLOCK_COUNT = 32
# The highest block maxima are discarded, more in a longer history, which is likelier to hold unreported faults.
MIN_DISCARDED_BLOCKS = 0.1
DISCARDED_BLOCKS_PER_MONTH = 0.4
MAX_DISCARDED_BLOCKS = 3.3
# The spread is a weighted sum of the tail (the peak less the median block maximum) and of that median.
TAIL_WEIGHT = 4.0
MEDIAN_WEIGHT = 2.0
MIN_SPREAD = 0.06
SPREAD_EXPONENT = 0.6
# The range has no median term, so that a sensor that saturates gets a tight limit. A peak beyond LIGHT_TAIL_PEAK
# indicates a heavy tail, and adds to the spread.
RANGE_TAIL_WEIGHT = 0.22
RANGE_PEAK_WEIGHT = 0.2
LIGHT_TAIL_PEAK = 2.0
MIN_RANGE_SPREAD = 0.03
RANGE_SPREAD_EXPONENT = 0.8
MARGIN_FACTORS = frozendict(range=2.5, jump=1.4, step=0.5, noise=1.8, shift=0.55, medium_mean=1.2, long_mean=1.3)
REFERENCE_SENSORS_PER_MONTH = 3  # of history, at which MARGIN_FACTORS apply as they are
MIN_MARGIN_IN_NOISE_FLOORS = 4.0  # a little more than one step of a quantized sensor
MAX_SPREAD_RATIO = 6.0
MIN_GAP_IN_NOISE = 0.7
DISABLED_MARGIN = 1e30
DRIFT_MARGIN_FACTOR = 5.0
MIN_DRIFT_SPREAD = 0.04
JOINT_DRIFT_FRACTION = 0.6  # of the offset that alarms: one of this size already raises the rate of false alarms


class BlockStatistics(NamedTuple):
    peaks: Float64Array  # (blocks, m, TEST_COUNT, 2)
    offsets: Float64Array  # (blocks, m): the conditional baseline at the end of each block
    trends: Float64Array  # (blocks, m)


def fit_sensor_thresholds(
    out_of_fold: OutOfFoldResult,
    scaled_history: ScaledHistory,
    search_space: SearchSpace,
    score_parameters: ScoreParameters,
    peak_distribution: PeakDistribution,
    profile: AssetProfile,
    spread_ratios: Float64Array,
) -> SensorThresholds:
    """Return the thresholds for a budget of one false alarm a month.

    `spread_ratios` (m,) are the sensors' standard deviations before faults were removed, over those after.
    """
    row_count, monitored_count = scaled_history.values.shape
    sensor_profiles = profile.sensors[:monitored_count]
    statistics = _measure_blocks(out_of_fold, scaled_history, score_parameters, search_space.projection.precision)
    peaks, margins = _fit_tests(statistics.peaks, peak_distribution.months)
    # A sensor whose spread came mostly from excursions that were removed is less steady than the rest suggests.
    spread_ratios = np.clip(spread_ratios, 1.0, MAX_SPREAD_RATIO)
    margins *= spread_ratios[:, None, None]
    # The joint score covers a history that is too short for these tests.
    margins /= get_coverage(row_count, out_of_fold.sample_interval)
    margins = np.maximum(margins, MIN_MARGIN_IN_NOISE_FLOORS * np.sqrt(scaled_history.noise_floor)[:, None, None])
    margins[[sensor.role in ("switch", "set point") for sensor in sensor_profiles], JUMP:SHIFT] = DISABLED_MARGIN
    # Values that never lasted in the history, as when modes alternate with each reading, are still in its range.
    low, high = np.quantile(scaled_history.values[:: row_count // 8192 + 1], [0.01, 0.99], axis=0)
    peaks[:, RANGE] = np.maximum(peaks[:, RANGE], np.c_[high, -low])

    # Noise alone rarely leaves a gap between consecutive values, so its peak understates how large one can be.
    min_gaps = MIN_GAP_IN_NOISE * np.median(statistics.peaks[:, :, NOISE, UPPER], axis=0)[:, None, None]
    peaks[:, [JUMP, STEP]] = np.maximum(peaks[:, [JUMP, STEP]], min_gaps - margins[:, [JUMP, STEP]])

    thresholds = peaks + margins
    joint_limits = score_parameters.estimate_detectable_offsets(
        peak_distribution.get_threshold(1) - peak_distribution.median
    )
    max_offsets = np.abs(statistics.offsets).max(0)
    residual_limits = max_offsets + DRIFT_MARGIN_FACTOR * (max_offsets + MIN_DRIFT_SPREAD) ** SPREAD_EXPONENT
    residual_limits = np.maximum(residual_limits, thresholds[:, LONG_MEAN].max(1))
    residual_limits = np.minimum(residual_limits, JOINT_DRIFT_FRACTION * joint_limits)
    residual_stds = 1 / np.sqrt(score_parameters.precision[CURRENT].diagonal())
    responses = measure_responses(search_space, scaled_history, score_parameters)
    drift_limits = np.array(list(map(estimate_offset, residual_limits, responses, residual_stds, strict=True)))
    drift_limits[[not sensor.can_drift or sensor.role == "switch" for sensor in sensor_profiles]] = np.inf
    scale = scaled_history.projection.scale[:monitored_count]
    return SensorThresholds(
        peaks=peaks * scale[:, None, None],
        margins=margins * scale[:, None, None],
        responses=responses,
        drift_limits=drift_limits * spread_ratios * scale,
        trend_noise=np.quantile(np.abs(statistics.trends), 0.9, axis=0) * scale,
    )


def _fit_tests(block_peaks: Float64Array, months: float) -> tuple[Float64Array, Float64Array]:
    """Return the peaks and margins (m, TEST_COUNT, 2) of `block_peaks`, which span `months`."""
    discarded_count = min(MIN_DISCARDED_BLOCKS + DISCARDED_BLOCKS_PER_MONTH * months, MAX_DISCARDED_BLOCKS)
    peaks = np.quantile(block_peaks, 1 - discarded_count / (BLOCK_COUNT - 1), axis=0)
    medians = np.median(block_peaks, axis=0)
    tails = peaks - medians
    spreads = TAIL_WEIGHT * tails + MEDIAN_WEIGHT * np.maximum(medians.mean(2, keepdims=True), 0)
    margins = (spreads + MIN_SPREAD) ** SPREAD_EXPONENT
    heavy_tails = np.maximum(peaks[:, RANGE] - LIGHT_TAIL_PEAK, 0)
    range_spreads = RANGE_TAIL_WEIGHT * tails[:, RANGE] + RANGE_PEAK_WEIGHT * heavy_tails
    margins[:, RANGE] = (range_spreads + MIN_RANGE_SPREAD) ** RANGE_SPREAD_EXPONENT
    factors = np.array([MARGIN_FACTORS[test] for test in SENSOR_TESTS])[:, None]
    rate_factor = (len(peaks) / months / REFERENCE_SENSORS_PER_MONTH) ** MARGIN_RATE_EXPONENT
    return peaks, factors * rate_factor * margins


def _measure_blocks(
    out_of_fold: OutOfFoldResult,
    scaled_history: ScaledHistory,
    score_parameters: ScoreParameters,
    value_precision: Float64Array,
) -> BlockStatistics:
    """Run the detector over the history in blocks, with thresholds that record statistics and never alarm."""
    row_count, monitored_count = scaled_history.values.shape
    shape = (monitored_count, TEST_COUNT, 2)
    identity_thresholds = SensorThresholds(
        peaks=np.zeros(shape),
        margins=np.ones(shape),
        responses=np.ones(monitored_count),
        drift_limits=np.full(monitored_count, np.inf),
        trend_noise=np.zeros(monitored_count),
    )
    parameters = DetectorParameters.create_uncalibrated(
        score_parameters, identity_thresholds, value_precision, out_of_fold.sample_interval
    )
    parameters = parameters._replace(time_scales=parameters.time_scales._replace(learning_delay=np.inf))
    alarm_state = deserialize_alarm_state(b"")
    test_states = deserialize_test_states(b"", monitored_count)
    test_states["excess"] = np.finfo(np.float32).max
    window = create_window(monitored_count)
    block_count = min(BLOCK_COUNT, max(row_count // RECENT_VALUE_COUNT, 1))
    states = np.empty((block_count, monitored_count), test_states.dtype)
    for block, (start, stop) in enumerate(pairwise(np.linspace(0, row_count, block_count + 1, dtype=int))):
        test_states["peaks"] = 0
        test_states["peaks"][:, : STEP + 1] = -np.inf  # these statistics can be negative
        detector_input = select_detector_input(out_of_fold, scaled_history, slice(start, stop))
        run_detector(parameters, alarm_state, test_states, window, detector_input)
        states[block] = test_states
    precision = score_parameters.precision[CURRENT]
    return BlockStatistics(
        peaks=np.nan_to_num(states["peaks"].astype(np.float64), neginf=0),
        offsets=compute_conditional_residuals(states["baseline"], precision),
        trends=compute_conditional_residuals(states["baseline"] - states["lagged_offset"], precision),
    )
