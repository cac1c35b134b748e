"""The baseline: a slow average of the residual, which the score allows for so that a new fault stands out.

A residual from the nearest neighbours is linear only in small offsets. A large one therefore moves from the baseline to
the sensor's `compensation`, which is subtracted from its values before a second search.
"""

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel
from worker.monitoring.scoring.detector_parameters import DetectorParameters
from worker.readings import Float64Array

BLOCK_DURATION = 16.0  # sample intervals between updates
# How much nearer to its neighbours, in whitened units, the uncompensated reading must be to count as such.
MIN_DISTANCE_ADVANTAGE = 1.5
MIN_MEAN_DISTANCE_ADVANTAGE = 0.3
ADVANTAGE_TIME_CONSTANT = 4.0  # readings


@inline_kernel
def is_offset_present(state: np.void, distance: float, compensated_distance: float) -> bool:
    """Return whether to score the compensated reading, given dist_k without and with the compensation.

    A repair, or a mode in which an offset does not show, is a return to the model and must not alarm.
    """
    advantage = min(max(compensated_distance - distance, -MIN_DISTANCE_ADVANTAGE), MIN_DISTANCE_ADVANTAGE)
    state["distance_advantage"] += (advantage - state["distance_advantage"]) / ADVANTAGE_TIME_CONSTANT
    if abs(advantage) == MIN_DISTANCE_ADVANTAGE:
        return advantage < 0
    return bool(state["distance_advantage"] < MIN_MEAN_DISTANCE_ADVANTAGE)


@inline_kernel
def update_baseline(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    deviations: Float64Array,
    is_present: bool,
    elapsed: float,
) -> bool:
    """Add a reading without an alarm, and return whether that completed a block and so changed the baseline.

    `deviations` (m,) is its residual less the baseline, in sensor units. `is_present` is from `is_offset_present`.
    """
    time_scales = parameters.time_scales
    state["block_duration"] += elapsed
    state["absence_duration"] = state["absence_duration"] + elapsed if state["distance_advantage"] > 1e-3 else 0.0
    for sensor in range(len(sensor_states) if is_present else 0):
        sensor_states[sensor]["block_sum"] += deviations[sensor] * elapsed
    if state["block_duration"] < BLOCK_DURATION:
        return False
    for sensor_state in sensor_states:
        sensor_state["baseline"] += sensor_state["block_sum"] / time_scales.baseline
        sensor_state["block_sum"] = 0.0
        trend = sensor_state["baseline"] + sensor_state["compensation"] - sensor_state["lagged_offset"]
        sensor_state["lagged_offset"] += trend * state["block_duration"] / time_scales.trend
    state["block_duration"] = 0.0
    return True
