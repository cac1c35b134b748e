"""16-bit coordinates for screening in many dimensions, where they halve both the arithmetic and the memory traffic.

Each point is scaled to the length QUANTIZED_NORM and rounded, so that integer dot products are exact in 32 bits.
A quantized leaf has a row of packed int16 pairs for every two columns, then the points' scales and squared norms.
"""

import math

import numpy as np

from detectors.arrays import Float32Array, Float64Array, Int32Array
from detectors.jit.decorators import inline_kernel

QUANTIZED_NORM = 32000
MIN_NORM = 1e-19  # a shorter point is scaled as if it had this length
MAX_NORM = 1e18  # a longer query's square could overflow, so it is infinitely far from every point
MIN_DIMENSION_COUNT = 8
# Quantized distances resolve about a thousandth of a point's norm. In smaller leaves they would exclude too few points.
MIN_RELATIVE_LEAF_DIAMETER = 0.02


def should_quantize(box_minima: Float32Array, box_maxima: Float32Array) -> bool:
    """Return whether quantization suits most leaves, given their normalized bounding boxes (d, leaves)."""
    diameters = np.linalg.norm(box_maxima - box_minima, axis=0)
    is_resolved = diameters >= MIN_RELATIVE_LEAF_DIAMETER * np.linalg.norm(box_minima, axis=0)
    return len(box_minima) >= MIN_DIMENSION_COUNT and bool(is_resolved.mean() >= 0.75)


def quantize_points(columns: Float64Array) -> Float32Array:
    """Convert normalized coordinates (d, n) to the rows (ceil(d / 2) + 2, n) of quantized leaves."""
    dimension_count, point_count = columns.shape
    norms = np.sqrt(np.einsum("dn,dn->n", columns, columns))
    scales = (np.maximum(norms, MIN_NORM) / QUANTIZED_NORM).astype(np.float32)
    integers = np.zeros((dimension_count + dimension_count % 2, point_count), np.int32)
    integers[:dimension_count] = np.rint(columns / scales)
    squared_norms = np.einsum("dn,dn->n", integers, integers) * scales.astype(np.float64) ** 2
    pairs = integers[1::2] << 16 | integers[::2] & 0xFFFF
    return np.vstack([pairs.view(np.float32), scales, squared_norms.astype(np.float32)])


@inline_kernel
def quantize_query(
    queries: Float32Array, norm: float, slot: int, slot_count: int, dimension_count: int, pairs: Int32Array
) -> tuple[float, float]:
    """Pack column `slot` of `queries` (d + 1, slot_count), whose last row is 0, into that of `pairs`.

    Returns the query's scale and its squared norm after rounding.
    """
    pair_count = (dimension_count + 1) >> 1
    if norm > MAX_NORM:
        return 0.0, math.inf  # a scale of 0 cancels the previous contents of `pairs`
    scale = np.float64(np.float32(max(norm, MIN_NORM) / QUANTIZED_NORM))
    inverse_scale = 1 / scale
    squared_norm = 0
    for pair in range(pair_count):
        low = np.int64(np.rint(queries[np.uint64(2 * pair * slot_count + slot)] * inverse_scale))
        high = np.int64(np.rint(queries[np.uint64((2 * pair + 1) * slot_count + slot)] * inverse_scale))
        pairs[np.uint64(pair * slot_count + slot)] = high << 16 | low & 0xFFFF
        squared_norm += int(low * low + high * high)
    return float(scale), float(squared_norm * scale * scale)
