"""A k-d tree whose leaves hold float32 coordinates in SIMD layout, with a bounding box for each leaf."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Float32Array, Float64Array, Int32Array
from detectors.jit.alignment import copy_aligned
from detectors.jit.decorators import inline_kernel
from detectors.jit.simd import FLOAT32_LANES
from detectors.neighbours.quantization import QUANTIZED_NORM, quantize_points, should_quantize

LEAF_SIZE = FLOAT32_LANES  # points per leaf, and leaves per block of bounding boxes
MAX_COORDINATE = 1e100  # within this, no float64 square overflows or underflows where screening gives a bound
FLOAT32_ROUNDOFF = 2.0**-24  # the relative error of one operation
SAMPLE_ROW_COUNT = 64  # for estimating medians and variances


class KdTree(NamedTuple):
    """A tree of n points in d dimensions. Unused lanes are NaN.

    The float32 arrays hold normalized coordinates: `(point - origin) * scale`.
    """

    points: Float64Array  # (n, d) in tree order
    source_rows: Int32Array  # (n,) each point's row in the input
    splits: Float64Array  # (leaves, 2) the column and value that separate each leaf from the previous one
    normalization: Float64Array  # (d + 1,) the origin, then the scale
    # (leaves, rows, LEAF_SIZE) d rows of coordinates or their quantized form, then the squared influence radius
    leaves: Float32Array
    bounding_boxes: Float32Array  # (blocks, 2d + 1, LEAF_SIZE) minima, maxima, then the largest squared radius


def build_tree(points: Float64Array) -> KdTree:
    """Build a tree from a copy of the finite `points` (n, d)."""
    source_rows = np.arange(len(points), dtype=np.int32)
    splits = np.zeros((_count_leaves(len(points)), 2))
    _partition_rows(points, source_rows, splits)
    return assemble_tree(points[source_rows].astype(np.float64, copy=False), source_rows, splits)


def assemble_tree(points: Float64Array, source_rows: Int32Array, splits: Float64Array) -> KdTree:
    """Build a tree from copies of arrays that are already in tree order.

    Raises ValueError if the arrays are inconsistent, because the kernels do not check bounds.
    """
    _validate_tree_arrays(points, source_rows, splits)
    point_count = len(points)
    sample = np.sort(points[:: 1 + point_count // SAMPLE_ROW_COUNT], axis=0)
    origin = sample[len(sample) // 2]
    centred = np.subtract(points.T, origin[:, None], order="C")
    scale = 1 / max(np.abs(centred).max(), 1 / MAX_COORDINATE)
    centred *= scale
    lane_major = _to_simd_layout(centred).T.copy()
    box_minima = np.fmin.reduce(lane_major)
    box_maxima = np.fmax.reduce(lane_major)
    coordinates = quantize_points(centred) if should_quantize(box_minima, box_maxima) else centred.astype(np.float32)
    leaves = _to_simd_layout(np.vstack([coordinates, np.zeros(point_count, np.float32)]))
    box_rows = np.vstack([box_minima, box_maxima, np.zeros(len(leaves))])
    return KdTree(
        points=copy_aligned(points),
        source_rows=source_rows.copy(),
        splits=splits.copy(),
        normalization=np.append(origin, scale),
        leaves=leaves,
        bounding_boxes=_to_simd_layout(box_rows),
    )


def set_influence_radius(tree: KdTree, influence_radius: Float64Array) -> None:
    """Modify `tree` so that a query's candidates include each point whose `influence_radius` (n,) covers the query."""
    dimension_count = tree.points.shape[1]
    scale = tree.normalization[dimension_count]
    centred = tree.points - tree.normalization[:dimension_count]
    norms = scale * np.sqrt(np.einsum("nd,nd->n", centred, centred))
    radius_bounds = add_rounding_margin(influence_radius * scale, norms, dimension_count, is_quantized(tree))
    tree.leaves[:, -1:] = _to_simd_layout(radius_bounds[None] ** 2)
    leaf_maxima = np.fmax.reduce(tree.leaves[:, -1], 1)
    tree.bounding_boxes[:, 2 * dimension_count :] = _to_simd_layout(leaf_maxima[None])


@inline_kernel
def is_quantized(tree: KdTree) -> bool:
    return bool(tree.leaves.shape[1] != tree.points.shape[1] + 1)


@inline_kernel
def add_rounding_margin(distance: Any, norm: Any, dimension_count: int, includes_quantization: bool) -> Any:
    """Given either the exact or the screening `distance` between two points, return an upper bound on the other.

    `norm` is the normalized length of either point. Rounding both points changes their distance by at most
    FLOAT32_ROUNDOFF * (2 norm + distance), and summing d squared differences adds a relative error of
    (d / 2 + 1) FLOAT32_ROUNDOFF. The remaining margin covers underflow, ties, and rounding of the result.

    Quantization also moves each point by at most sqrt(d) / (2 QUANTIZED_NORM) of its length, and a squared distance
    computed from a dot product has an error of at most 4 FLOAT32_ROUNDOFF times the squared sum of both lengths.
    """
    if includes_quantization:
        norm_sum = 1.1 * (2 * norm + distance)  # the factor covers second-order terms
        distance = np.sqrt(distance * distance + 4 * FLOAT32_ROUNDOFF * norm_sum * norm_sum)
        distance = distance + norm_sum * np.sqrt(dimension_count) / (2 * QUANTIZED_NORM)
    return (distance + 2.1 * FLOAT32_ROUNDOFF * norm + 1e-18) * (1 + (0.6 * dimension_count + 4) * FLOAT32_ROUNDOFF)


@inline_kernel
def find_leaf(splits: Float64Array, queries: Float64Array, query_index: int) -> int:
    """Return the index of the leaf whose cell contains `queries[query_index]`."""
    low = 0
    high = len(splits)
    while high - low > 1:
        middle = (low + high) >> 1
        is_above = queries[query_index, np.uint32(splits[middle, 0])] >= splits[middle, 1]
        low = middle if is_above else low
        high = high if is_above else middle
    return low


def _count_leaves(point_count: int) -> int:
    return -(-point_count // LEAF_SIZE)


def _validate_tree_arrays(points: Float64Array, source_rows: Int32Array, splits: Float64Array) -> None:
    point_count, dimension_count = points.shape
    if not points.size:
        raise ValueError(f"reference points must not be empty, got shape {points.shape}")
    for name, array, dtype, shape in (
        ("points", points, "float64", points.shape),
        ("rows", source_rows, "int32", (point_count,)),
        ("splits", splits, "float64", (_count_leaves(point_count), 2)),
    ):
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(f"reference {name} must be {dtype} {shape}, got {array.dtype} {array.shape}")
    split_columns = splits[:, 0]
    if not 0 <= split_columns.min() <= split_columns.max() < dimension_count:
        raise ValueError(
            f"reference splits must use columns 0 to {dimension_count - 1}, "
            f"got {split_columns.min()} to {split_columns.max()}"
        )
    if not -MAX_COORDINATE <= points.min() <= points.max() <= MAX_COORDINATE:
        raise ValueError(
            f"reference points must be finite and at most {MAX_COORDINATE} in magnitude, got {np.abs(points).max()}"
        )


def _partition_rows(points: Float64Array, rows: Int32Array, splits: Float64Array) -> None:
    """Sort `rows` into tree order and fill `splits`, by recursive bisection on the column of highest variance."""
    if len(splits) > 1:
        middle_leaf = len(splits) // 2
        middle_row = middle_leaf * LEAF_SIZE
        sample = points[rows[:: 1 + len(rows) // SAMPLE_ROW_COUNT]]
        sample -= sample[0]
        column = ((sample * sample).sum(axis=0) - sample.sum(axis=0) ** 2 / len(sample)).argmax()
        rows[:] = rows[points[rows, column].argpartition(middle_row)]
        splits[middle_leaf] = column, points[rows[middle_row], column]
        _partition_rows(points, rows[:middle_row], splits[:middle_leaf])
        _partition_rows(points, rows[middle_row:], splits[middle_leaf:])


def _to_simd_layout(columns: NDArray[Any]) -> Float32Array:
    """Convert (c, n) to aligned float32 (ceil(n / LEAF_SIZE), c, LEAF_SIZE), padded with NaN."""
    column_count, value_count = columns.shape
    padded = np.full((column_count, value_count + -value_count % LEAF_SIZE), np.nan, np.float32)
    padded[:, :value_count] = columns
    return copy_aligned(padded.reshape(column_count, -1, LEAF_SIZE).transpose(1, 0, 2))
