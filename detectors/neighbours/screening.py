"""The filter phase of a search: float32 distances, for a group of queries at a time, exclude nearly every point."""

import math
from typing import NamedTuple

import numpy as np

from detectors.arrays import Float32Array, Float64Array, Int32Array, Int64Array
from detectors.jit.alignment import slice_aligned
from detectors.jit.decorators import allocating_inline_kernel, inline_kernel
from detectors.jit.simd import (
    Vector,
    broadcast,
    count_set_bits,
    count_trailing_zeros,
    load,
    maximum,
    minimum,
    multiply_add,
    reduce_max,
    reduce_min,
    store,
)
from detectors.jit.tiles import (
    TILE_ROW_COUNT,
    Tile,
    convert_to_float,
    create_integer_zero_tile,
    create_zero_tile,
    load_column,
    load_row,
    load_tile,
    multiply_add_pairs,
    zero_within,
)
from detectors.neighbours.quantization import quantize_query
from detectors.neighbours.tree import LEAF_SIZE, KdTree, add_rounding_margin, find_leaf, is_quantized

GROUP_SIZE = 8  # the maximum number of queries that share each pass over a leaf; a query's index among them is its slot
MAX_PRUNABLE_DIMENSION_COUNT = 8
MAX_SINGLE_PASS_LEAVES = 256
# If a group scans more of the leaves than this fraction, the next groups scan all and compute no box distances.
MAX_USEFUL_SCAN_FRACTION = 0.93
EXHAUSTIVE_GROUP_COUNT = 7
MAX_BISECTION_STEPS = 24
FLOAT32_ZERO = np.float32(0)
FLOAT32_INFINITY = np.float32(np.inf)


class ScreeningBuffers(NamedTuple):
    """Scratch arrays, stored flat. All distances are normalized and squared.

    Scanned points are hashed into buckets, one for each layer and lane. The k-th smallest bucket minimum is an upper
    bound on the distance to the k-th nearest point.
    """

    normalized_queries: Float32Array  # (d + 1, GROUP_SIZE) the last row is 0
    query_pairs: Int32Array  # (ceil(d / 2), GROUP_SIZE) quantized coordinates
    query_terms: Float32Array  # (2, GROUP_SIZE) -2 times a quantized query's scale, then its squared norm
    query_norms: Float64Array  # (GROUP_SIZE,) not squared
    upper_bounds: Float32Array  # (GROUP_SIZE,) on the float32 distance to the k-th nearest point
    lower_bounds: Float32Array  # (GROUP_SIZE,) of the bisection in `_tighten_bounds`
    group_box: Float32Array  # (2, d) the minima and the maxima of the normalized queries
    # (blocks, GROUP_SIZE + 1, LEAF_SIZE) from each query, if the block's `has_query_distances`, then from `group_box`
    box_distances: Float32Array
    has_query_distances: Int64Array  # (blocks,)
    bucket_minima: Float32Array  # (layers, GROUP_SIZE, LEAF_SIZE)
    point_distances: Float32Array  # (scanned leaves, GROUP_SIZE, LEAF_SIZE) 0 within a point's influence radius
    scanned_leaves: Int64Array  # in the order of `point_distances`
    visited_masks: Int64Array  # (blocks,) one bit for each leaf in `scanned_leaves`
    exhaustive_count: Int64Array  # (1,) the number of coming groups that scan all leaves


@allocating_inline_kernel
def allocate_screening_buffers(tree: KdTree, neighbour_count: int) -> ScreeningBuffers:
    leaf_count = len(tree.leaves)
    block_count = len(tree.bounding_boxes)
    tile_size = GROUP_SIZE * LEAF_SIZE
    return ScreeningBuffers(
        np.empty(GROUP_SIZE * (tree.points.shape[1] + 1), np.float32),
        np.empty(GROUP_SIZE * tree.points.shape[1], np.int32),
        np.empty(GROUP_SIZE * 2, np.float32),
        np.empty(GROUP_SIZE, np.float64),
        np.empty(GROUP_SIZE, np.float32),
        np.empty(GROUP_SIZE, np.float32),
        np.empty(2 * tree.points.shape[1], np.float32),
        slice_aligned(np.empty((block_count + 1) * (tile_size + LEAF_SIZE), np.float32)),
        np.empty(block_count, np.int64),
        slice_aligned(np.empty((_count_layers(neighbour_count) + 1) * tile_size, np.float32)),
        slice_aligned(np.empty((leaf_count + 1) * tile_size, np.float32)),
        np.empty(leaf_count, np.int64),
        np.empty(block_count, np.int64),
        np.zeros(1, np.int64),
    )


@inline_kernel
def _count_layers(neighbour_count: int) -> int:
    """With over twice as many buckets as neighbours, few neighbours share a bucket and the bound is tight."""
    return 1 + 5 * neighbour_count // (2 * LEAF_SIZE)


@inline_kernel
def get_group_size(tree: KdTree) -> int:
    """A group scans the union of its queries' leaves. In many dimensions that is nearly all leaves for any size."""
    return GROUP_SIZE if tree.points.shape[1] > MAX_PRUNABLE_DIMENSION_COUNT else GROUP_SIZE // 2


@inline_kernel
def screen_group(
    tree: KdTree, queries: Float64Array, group: Int64Array, neighbour_count: int, buffers: ScreeningBuffers
) -> int:
    """Scan each leaf that may contain a nearest neighbour of a query, or a point whose influence radius covers one.

    `group` holds the indices of up to GROUP_SIZE finite queries. Returns the number of leaves scanned.
    """
    leaf_count = len(tree.leaves)
    layer_count = _count_layers(neighbour_count)
    _prepare_queries(tree, queries, group, buffers)
    for block in range(len(tree.bounding_boxes)):
        buffers.visited_masks[block] = buffers.has_query_distances[block] = 0
    for vector_index in range(layer_count * GROUP_SIZE):
        store(buffers.bucket_minima, vector_index * LEAF_SIZE, broadcast(FLOAT32_INFINITY))

    is_exhaustive = buffers.exhaustive_count[0] > 0
    queued_count = leaf_count if is_exhaustive else 0
    for leaf in range(queued_count):
        buffers.scanned_leaves[leaf] = leaf
    for slot in range(0 if is_exhaustive else len(group)):  # the leaves adjacent to each query give the initial bound
        query_leaf = find_leaf(tree.splits, queries, group[slot])
        first_leaf = max(0, min(query_leaf - layer_count, leaf_count - 2 * layer_count))
        for leaf in range(first_leaf, min(first_leaf + 2 * layer_count, leaf_count)):
            if not buffers.visited_masks[leaf // LEAF_SIZE] >> leaf % LEAF_SIZE & 1:
                buffers.visited_masks[leaf // LEAF_SIZE] |= 1 << leaf % LEAF_SIZE
                buffers.scanned_leaves[queued_count] = leaf
                queued_count += 1
    scanned_count = 0
    block_count = len(tree.bounding_boxes) if queued_count < leaf_count else 0
    if block_count:
        _measure_group_box(tree, buffers, len(group))
    # In a large tree the initial bound is loose, so a first pass tightens it with the leaves well within it.
    # The last iteration only scans the queued leaves.
    for bound_fraction in (0.125 if leaf_count > MAX_SINGLE_PASS_LEAVES else 1.0, 1.0, 0.0):
        if queued_count > scanned_count:
            _scan_leaves(tree, buffers, len(group), scanned_count, queued_count, layer_count)
            _tighten_bounds(tree, buffers, len(group), neighbour_count, layer_count)
            scanned_count = queued_count
        for block in range(block_count if bound_fraction else 0):
            leaf_mask = _select_leaves(tree, buffers, len(group), block, bound_fraction)
            buffers.visited_masks[block] |= leaf_mask
            while leaf_mask:
                buffers.scanned_leaves[queued_count] = block * LEAF_SIZE + count_trailing_zeros(leaf_mask)
                queued_count += 1
                leaf_mask &= leaf_mask - 1
    if is_exhaustive:
        buffers.exhaustive_count[0] -= 1
    elif queued_count > MAX_USEFUL_SCAN_FRACTION * leaf_count:
        buffers.exhaustive_count[0] = EXHAUSTIVE_GROUP_COUNT
    return queued_count


@inline_kernel
def _prepare_queries(tree: KdTree, queries: Float64Array, group: Int64Array, buffers: ScreeningBuffers) -> None:
    """Normalize the queries, and quantize them if the tree is quantized."""
    dimension_count = tree.points.shape[1]
    queries_by_column = buffers.normalized_queries
    for slot in range((len(group) + TILE_ROW_COUNT - 1) & -TILE_ROW_COUNT):  # the last query pads the last tile
        query_index = np.uint64(group[min(slot, len(group) - 1)])
        squared_norm = 0.0
        for column in range(dimension_count):
            value = (queries[query_index, column] - tree.normalization[column]) * tree.normalization[dimension_count]
            queries_by_column[np.uint64(column * GROUP_SIZE + slot)] = value
            squared_norm += value * value
        queries_by_column[dimension_count * GROUP_SIZE + slot] = 0
        norm = buffers.query_norms[slot] = math.sqrt(squared_norm)
        if is_quantized(tree):
            scale, squared_norm = quantize_query(
                queries_by_column, norm, slot, GROUP_SIZE, dimension_count, buffers.query_pairs
            )
            buffers.query_terms[slot] = -2 * scale
            buffers.query_terms[GROUP_SIZE + slot] = squared_norm


@inline_kernel
def _measure_group_box(tree: KdTree, buffers: ScreeningBuffers, slot_count: int) -> None:
    """Fill `group_box`, and its distance to each leaf's box, which no query's distance is below."""
    dimension_count = tree.points.shape[1]
    for column in range(dimension_count):
        low = high = buffers.normalized_queries[np.uint64(column * GROUP_SIZE)]
        for slot in range(1, slot_count):
            low = min(low, buffers.normalized_queries[np.uint64(column * GROUP_SIZE + slot)])
            high = max(high, buffers.normalized_queries[np.uint64(column * GROUP_SIZE + slot)])
        buffers.group_box[np.uint64(column)] = low
        buffers.group_box[np.uint64(dimension_count + column)] = high
    for block in range(len(tree.bounding_boxes)):
        distances = _compute_box_distances(tree, block, buffers.group_box, 0, dimension_count, 1)
        store(buffers.box_distances, (block * (GROUP_SIZE + 1) + GROUP_SIZE) * LEAF_SIZE, distances)


@inline_kernel
def _select_leaves(tree: KdTree, buffers: ScreeningBuffers, slot_count: int, block: int, bound_fraction: float) -> int:
    """Return the mask of a block's unvisited leaves within `bound_fraction` of a query's bound or of their radius."""
    dimension_count = tree.points.shape[1]
    squared_radii = load(tree.bounding_boxes, (block * (2 * dimension_count + 1) + 2 * dimension_count) * LEAF_SIZE)
    offset = block * (GROUP_SIZE + 1) * LEAF_SIZE
    max_bound = FLOAT32_ZERO
    for slot in range(slot_count):
        max_bound = max(max_bound, buffers.upper_bounds[slot])
    group_distances = load(buffers.box_distances, offset + GROUP_SIZE * LEAF_SIZE)
    unvisited_mask = ~buffers.visited_masks[block]
    if not (group_distances <= maximum(squared_radii, max_bound) * bound_fraction) & unvisited_mask:
        return 0
    leaf_mask = 0
    for slot in range(slot_count):
        if not buffers.has_query_distances[block]:
            distances = _compute_box_distances(tree, block, buffers.normalized_queries, slot, slot, GROUP_SIZE)
            store(buffers.box_distances, offset + slot * LEAF_SIZE, distances)
        distances = load(buffers.box_distances, offset + slot * LEAF_SIZE)
        leaf_mask |= distances <= maximum(squared_radii, buffers.upper_bounds[slot]) * bound_fraction
    buffers.has_query_distances[block] = 1
    return int(leaf_mask & unvisited_mask)


@inline_kernel
def _compute_box_distances(
    tree: KdTree, block: int, corners: Float32Array, low_start: int, high_start: int, stride: int
) -> Vector:
    """Return the distances from a block's boxes to that from `corners[low_start::stride]` to `[high_start::stride]`."""
    dimension_count = tree.points.shape[1]
    distances = broadcast(FLOAT32_ZERO)
    for column in range(dimension_count):
        offset = (block * (2 * dimension_count + 1) + column) * LEAF_SIZE
        low = corners[np.uint64(low_start + column * stride)]
        high = corners[np.uint64(high_start + column * stride)]
        box_minima = load(tree.bounding_boxes, offset)
        box_maxima = load(tree.bounding_boxes, offset + dimension_count * LEAF_SIZE)
        nearest = maximum(minimum(low, box_maxima), box_minima)
        # The first case is for a single point, and only saves time.
        differences = nearest - low if low_start == high_start else nearest - maximum(minimum(nearest, high), low)
        distances = multiply_add(differences, differences, distances)
    return distances


@inline_kernel
def _scan_leaves(
    tree: KdTree, buffers: ScreeningBuffers, slot_count: int, start: int, stop: int, layer_count: int
) -> None:
    """Fill `point_distances` and update `bucket_minima` for `scanned_leaves[start:stop]`."""
    leaves = tree.leaves
    row_count = leaves.shape[1]
    layer = start % layer_count
    for scan_index in range(start, stop):
        leaf_offset = buffers.scanned_leaves[np.uint64(scan_index)] * row_count * LEAF_SIZE
        for slot in range(0, slot_count, TILE_ROW_COUNT):
            if is_quantized(tree):
                distances = _compute_quantized_distances(leaves, leaf_offset, buffers, slot)
            else:
                distances = _compute_float_distances(leaves, leaf_offset, buffers, slot)
            squared_radii = load_row(leaves, leaf_offset + (row_count - 1) * LEAF_SIZE)
            distances_offset = (scan_index * GROUP_SIZE + slot) * LEAF_SIZE
            store(buffers.point_distances, distances_offset, zero_within(distances, squared_radii))
            bucket_offset = (layer * GROUP_SIZE + slot) * LEAF_SIZE
            bucket_minima = minimum(distances, load_tile(buffers.bucket_minima, bucket_offset))
            store(buffers.bucket_minima, bucket_offset, bucket_minima)
        layer = 0 if layer + 1 == layer_count else layer + 1


@inline_kernel
def _compute_float_distances(leaves: Float32Array, leaf_offset: int, buffers: ScreeningBuffers, slot: int) -> Tile:
    """Return the squared distances from the queries that start at `slot`, one in each row, to a leaf's points."""
    distances = create_zero_tile()
    for column in range(leaves.shape[1] - 1):
        query_coordinates = load_column(buffers.normalized_queries, column * GROUP_SIZE + slot)
        differences = load_row(leaves, leaf_offset + column * LEAF_SIZE) - query_coordinates
        distances = multiply_add(differences, differences, distances)
    return distances


@inline_kernel
def _compute_quantized_distances(leaves: Float32Array, leaf_offset: int, buffers: ScreeningBuffers, slot: int) -> Tile:
    """Like `_compute_float_distances` for a quantized leaf, as |p|² + |q|² - 2 p·q."""
    pair_count = leaves.shape[1] - 3
    dot_products = create_integer_zero_tile()
    for pair in range(pair_count):
        query_pairs = load_column(buffers.query_pairs, pair * GROUP_SIZE + slot)
        dot_products = multiply_add_pairs(load_row(leaves, leaf_offset + pair * LEAF_SIZE), query_pairs, dot_products)
    point_scales = load_row(leaves, leaf_offset + pair_count * LEAF_SIZE)
    point_norms = load_row(leaves, leaf_offset + (pair_count + 1) * LEAF_SIZE)
    norm_sums = point_norms + load_column(buffers.query_terms, GROUP_SIZE + slot)
    scaled_products = convert_to_float(dot_products) * point_scales
    return multiply_add(scaled_products, load_column(buffers.query_terms, slot), norm_sums)


@inline_kernel
def _tighten_bounds(
    tree: KdTree, buffers: ScreeningBuffers, slot_count: int, neighbour_count: int, layer_count: int
) -> None:
    """Bisect for a distance that `neighbour_count` bucket minima do not exceed: that many points are within it."""
    lower_bounds = buffers.lower_bounds
    upper_bounds = buffers.upper_bounds
    for slot in range(slot_count):
        lane_minima = broadcast(FLOAT32_INFINITY)
        lane_maxima = broadcast(FLOAT32_ZERO)
        for layer in range(layer_count):
            bucket_minima = load(buffers.bucket_minima, (layer * GROUP_SIZE + slot) * LEAF_SIZE)
            lane_minima = minimum(bucket_minima, lane_minima)
            lane_maxima = maximum(bucket_minima, lane_maxima)
        lower_bounds[slot] = reduce_min(lane_minima)
        upper_bounds[slot] = reduce_max(lane_maxima)
    unconverged_mask = (1 << slot_count) - 1
    for _ in range(MAX_BISECTION_STEPS):
        for slot in range(slot_count):  # interleaved, to hide the latency of each slot's dependency chain
            low = lower_bounds[slot]
            high = upper_bounds[slot]
            middle = (low + high) * np.float32(0.5)
            bucket_count = 0
            for layer in range(layer_count):
                bucket_minima = load(buffers.bucket_minima, (layer * GROUP_SIZE + slot) * LEAF_SIZE)
                bucket_count += count_set_bits(bucket_minima <= middle)
            lower_bounds[slot], upper_bounds[slot] = (
                (low, middle) if bucket_count >= neighbour_count else (middle, high)
            )
            is_converged = np.uint64(bucket_count - neighbour_count) <= np.uint64(neighbour_count >> 3)
            unconverged_mask &= ~(int(is_converged) << slot)
        if not unconverged_mask:
            break
    dimension_count = tree.points.shape[1]
    for slot in range(slot_count):
        norm = buffers.query_norms[slot]
        bound = math.sqrt(max(np.float64(upper_bounds[slot]), 0.0))  # a quantized squared distance can be negative
        exact_bound = add_rounding_margin(bound, norm, dimension_count, is_quantized(tree))
        upper_bounds[slot] = add_rounding_margin(exact_bound, norm, dimension_count, is_quantized(tree)) ** 2


@inline_kernel
def collect_candidates(buffers: ScreeningBuffers, scanned_count: int, slot: int, candidates: Int64Array) -> int:
    """Write to `candidates` the indices of the points that passed screening for one query. Returns their count."""
    upper_bound = buffers.upper_bounds[slot]
    candidate_count = 0
    # Pack each leaf into one entry: its first point index in the high bits and its lane mask in the low bits.
    for scan_index in range(scanned_count):
        lane_mask = load(buffers.point_distances, (scan_index * GROUP_SIZE + slot) * LEAF_SIZE) <= upper_bound
        candidates[np.uint64(candidate_count)] = buffers.scanned_leaves[scan_index] * LEAF_SIZE << LEAF_SIZE | lane_mask
        candidate_count += lane_mask != 0
    # Unpack one lane of each entry and append the remainder, which avoids an unpredictable branch.
    index = 0
    while index < candidate_count:
        entry = candidates[np.uint64(index)]
        remainder = entry & (entry - 1)
        candidates[np.uint64(candidate_count)] = remainder
        candidates[np.uint64(index)] = (entry >> LEAF_SIZE) + count_trailing_zeros(entry)
        candidate_count += remainder & ((1 << LEAF_SIZE) - 1) != 0
        index += 1
    return candidate_count
