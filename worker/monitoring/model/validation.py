"""Validation of the arrays in a model's parameter records."""

import numpy as np

from worker.readings import Float64Array


def validate_array(name: str, array: Float64Array, shape: tuple[int, ...], *, require_finite: bool = False) -> None:
    """Raise ValueError unless `array` is float64, has `shape` and, if required, is finite."""
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype != np.float64:
        raise ValueError(f"{name} must have dtype float64, got {array.dtype}")
    if require_finite and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
