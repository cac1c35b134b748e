"""Golden Section tiers (FOLOF, section 5): a range is split at 0.618 of its length, then the remainder, and so on."""

import numpy as np
from numpy.typing import ArrayLike

from detectors.arrays import Float64Array, UInt8Array

GOLDEN_SECTION = 0.618


def compute_tier_bounds(a: float, b: float, levels: int = 3, log: bool = False) -> Float64Array:
    """Return the lower bounds of tiers 2 to `levels` of the range [a, b]. With `log`, split on a logarithmic scale."""
    if not 1 <= levels <= 255:
        raise ValueError(f"levels must be between 1 and 255, got {levels}")
    if not a <= b or (log and a <= 0):
        raise ValueError(f"the range must satisfy {'0 < ' if log else ''}a <= b, got a={a}, b={b}")
    fractions = 1 - (1 - GOLDEN_SECTION) ** np.arange(1.0, levels)
    return np.asarray(a * (b / a) ** fractions if log else a + (b - a) * fractions, np.float64)


def tiers(values: ArrayLike, a: float, b: float, levels: int = 3, log: bool = False) -> UInt8Array:
    """Return each value's tier, from 1 at `a` to `levels` at `b` and above. It is 0 below `a`, and for NaN."""
    values = np.asarray(values, np.float64)
    exceeded_counts = np.searchsorted(compute_tier_bounds(a, b, levels, log), values, side="right") * (values > a)
    return np.where(values >= a, 1 + exceeded_counts, 0).astype(np.uint8)
