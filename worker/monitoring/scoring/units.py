"""Detection of a sensor that reports in a different unit than it did in the history.

A sensor's first reading, or its first after a gap, may be in any unit. A jump between consecutive readings is scored
as a fault until a conversion is confirmed, and only a very large factor is considered for it.
"""

import numpy as np

from detectors.jit.decorators import inline_kernel

# A suspected conversion is confirmed if, over this many readings, the noise is scaled by the same factor as the level.
CONFIRMATION_READING_COUNT = 16

# The last four are psi per bar, kPa per psi, gpm per m³/h and mm per inch.
_SCALE_FACTORS = (10, 100, 1e3, 1e5, 1e6, 60, 3600, 3.6, 14.5038, 6.89476, 4.40287, 25.4)
_FORWARD_CONVERSIONS = ((1.8, 32.0), (1.0, 273.15), *((factor, 0.0) for factor in _SCALE_FACTORS))
# Each row is (factor, offset), with live = factor × trained + offset. Row 0 is no conversion.
# The row index is stored in the sensor state.
CONVERSIONS = np.array(
    [(1.0, 0.0), *_FORWARD_CONVERSIONS, *((1 / factor, -offset / factor) for factor, offset in _FORWARD_CONVERSIONS)]
)


@inline_kernel
def update_unit_conversion(
    state: np.void, value: float, observed_min: float, observed_max: float, typical_difference: float
) -> bool:
    """Update one sensor's `state` with `value`, and return whether a conversion is suspected or confirmed.

    The last three parameters are the sensor's statistics in the history.
    """
    last_value = state["last_value"]
    if not state["conversion_index"] and observed_min * observed_max > 0:
        is_jump = (
            observed_min <= last_value <= observed_max
            and typical_difference > 0
            and not 0.002 < value / last_value < 50
        )
        if np.isnan(last_value) or is_jump:
            state["conversion_index"] = _find_conversion(value, observed_min, observed_max, np.nan)
            state["confirmation_count"] = 0
            state["mean_difference"] = 0.0
            state["is_jump"] = is_jump
            if is_jump:
                return bool(state["conversion_index"])
    if not state["conversion_index"]:
        return False
    if state["confirmation_count"] < CONFIRMATION_READING_COUNT and not np.isnan(last_value):
        state["confirmation_count"] += 1
        state["mean_difference"] += abs(value - last_value) / CONFIRMATION_READING_COUNT
        if state["confirmation_count"] == CONFIRMATION_READING_COUNT and typical_difference > 0:
            noise_ratio = state["mean_difference"] / typical_difference
            state["conversion_index"] = _find_conversion(value, observed_min, observed_max, noise_ratio)
    factor = CONVERSIONS[state["conversion_index"], 0]
    offset = CONVERSIONS[state["conversion_index"], 1]
    midpoint = (observed_min + observed_max) / 2
    if abs(value - midpoint) <= max(abs((value - offset) / factor - midpoint), (observed_max - observed_min) / 2):
        state["conversion_index"] = 0
    return bool(state["conversion_index"])


@inline_kernel
def _find_conversion(value: float, observed_min: float, observed_max: float, noise_ratio: float) -> int:
    """Return the index of the conversion that best maps a far outlying `value` into the observed range, or 0.

    Its factor must also be consistent with `noise_ratio`, live noise over trained noise, unless that is NaN.
    """
    midpoint = (observed_min + observed_max) / 2
    width = observed_max - observed_min
    best_index = 0
    best_error = 0.6 * width
    for index in range(1, len(CONVERSIONS) if abs(value - midpoint) > width else 0):
        factor = CONVERSIONS[index, 0]
        offset = CONVERSIONS[index, 1]
        level_error = abs((value - offset) / factor - midpoint)
        noise_error = abs(np.log(noise_ratio / factor))
        contradicts_noise = noise_error > 1 or (noise_error > abs(np.log(noise_ratio)) and not 0.5 < factor < 2)
        if level_error < best_error and not contradicts_noise:
            best_index = index
            best_error = level_error
    return best_index
