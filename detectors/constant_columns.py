"""The scale of a column that is constant in the fitted rows, where any later change is an outlier."""

from typing import Any

import numpy as np

ROUNDING_TOLERANCE = 1e-14  # relative; smaller differences, such as 0.1 + 0.2 versus 0.3, do not make a column vary
MIN_DIFFERENCE = 1e-150  # absolute; squares of smaller differences underflow
RELATIVE_SCALE = 1e-6  # well above float32 rounding, and below the resolution of an instrument
MIN_SCALE = 1e-12  # for a constant of 0


def get_constant_scale(constant: Any) -> Any:
    """Return the scale that stands in for the standard deviation, for one `constant` or an array of them."""
    return np.maximum(RELATIVE_SCALE * np.abs(constant), MIN_SCALE)
