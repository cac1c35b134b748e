"""Exact nearest neighbours: float32 screening, then float64 refinement of the candidates.

Each returned distance is summed in a fixed order, so a query's result does not depend on the other queries.
Distances within a relative TIE_TOLERANCE of the smallest of them are tied, and tied points are ordered by source row.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from detectors.arrays import Float64Array, Int32Array, Int64Array
from detectors.jit.alignment import slice_aligned
from detectors.jit.decorators import allocating_inline_kernel, inline_kernel, kernel
from detectors.jit.parallel import run_in_chunks
from detectors.jit.simd import (
    FLOAT64_LANES,
    Vector,
    broadcast,
    count_set_bits,
    count_trailing_zeros,
    load,
    make_prefix_mask,
    masked_load,
    minimum,
    reduce_min,
    sqrt,
    store,
    sum_rows,
)
from detectors.neighbours.screening import (
    ScreeningBuffers,
    allocate_screening_buffers,
    collect_candidates,
    get_group_size,
    screen_group,
)
from detectors.neighbours.tree import KdTree, find_leaf

TIE_TOLERANCE = 1e-9


class SearchBuffers(NamedTuple):
    """Scratch arrays for one query. Indices refer to `KdTree.points`."""

    candidate_indices: Int64Array  # the points that passed screening
    candidate_distances: Float64Array
    shortlist_indices: Int64Array  # the candidates within the bound on the k-th nearest distance
    shortlist_distances: Float64Array
    neighbour_indices: Int64Array  # nearest first
    neighbour_distances: Float64Array
    partial_sums: Float64Array  # (FLOAT64_LANES, FLOAT64_LANES) for `compute_distances`


def find_nearest(
    tree: KdTree, queries: Float64Array, k: int, n_jobs: int | None = None
) -> tuple[Float64Array, Int32Array]:
    """Return the distances (m, k) and `tree.points` indices (m, k) of the k nearest points, nearest first.

    Raises ValueError unless `queries` (m, d) are finite and k is between 1 and the number of points.
    """
    queries = np.require(queries, np.float64, ["C", "W"])
    if not 1 <= k <= len(tree.points):
        raise ValueError(f"k must be between 1 and the number of points, {len(tree.points)}, got {k}")
    if queries.shape[1:] != tree.points.shape[1:]:
        raise ValueError(f"queries must have shape (m, {tree.points.shape[1]}), got {queries.shape}")
    if not np.isfinite(queries).all():
        raise ValueError(f"queries must be finite, got {queries[~np.isfinite(queries)][0]}")
    distances = np.empty((len(queries), k))
    indices = np.empty((len(queries), k), np.int32)
    run_in_chunks(_fill_nearest, (queries, distances, indices), (tree,), n_jobs)
    return distances, indices


@kernel
def _fill_nearest(queries: Float64Array, distances: Float64Array, indices: Int32Array, tree: KdTree) -> None:
    k = indices.shape[1]
    screening = allocate_screening_buffers(tree, k)
    search = allocate_search_buffers(tree)
    group_size = get_group_size(tree)
    query_order = sort_queries_by_leaf(tree, queries)
    for start in range(0, len(query_order), group_size):
        group = query_order[start : start + group_size]
        scanned_count = screen_group(tree, queries, group, k, screening)
        for slot, query_index in enumerate(group):
            refine_candidates(tree, queries, query_index, screening, scanned_count, slot, k, search)
            for rank in range(k):
                distances[query_index, rank] = search.neighbour_distances[rank]
                indices[query_index, rank] = search.neighbour_indices[rank]


@allocating_inline_kernel
def allocate_search_buffers(tree: KdTree) -> SearchBuffers:
    capacity = len(tree.points) + FLOAT64_LANES
    integers = np.empty(3 * capacity, np.int64)
    floats = np.empty(3 * capacity + (FLOAT64_LANES + 1) * FLOAT64_LANES, np.float64)
    return SearchBuffers(
        integers,
        floats,
        integers[capacity:],
        floats[capacity:],
        integers[2 * capacity :],
        floats[2 * capacity :],
        slice_aligned(floats[3 * capacity :]),
    )


@allocating_inline_kernel
def sort_queries_by_leaf(tree: KdTree, queries: Float64Array) -> Int64Array:
    """Return the indices of the finite queries, counting-sorted by leaf so that a group scans similar leaves."""
    leaf_count = len(tree.splits)
    query_leaves = np.empty(len(queries), np.int64)
    query_order = np.empty(len(queries), np.int64)
    offsets = np.empty(leaf_count + 2, np.int64)
    for leaf in range(leaf_count + 2):
        offsets[leaf] = 0
    for query_index in range(len(queries)):
        is_finite = True
        for column in range(queries.shape[1]):
            is_finite &= math.isfinite(queries[query_index, column])
        query_leaves[query_index] = find_leaf(tree.splits, queries, query_index) if is_finite else leaf_count
        offsets[query_leaves[query_index] + 1] += 1
    for leaf in range(leaf_count):
        offsets[leaf + 1] += offsets[leaf]
    for query_index in range(len(queries)):
        query_order[offsets[query_leaves[query_index]]] = query_index
        offsets[query_leaves[query_index]] += 1
    return query_order[: offsets[leaf_count - 1]]


@inline_kernel
def refine_candidates(
    tree: KdTree,
    queries: Float64Array,
    query_index: int,
    screening: ScreeningBuffers,
    scanned_count: int,
    slot: int,
    neighbour_count: int,
    search: SearchBuffers,
) -> int:
    """Fill `search` with one screened query's candidates and nearest neighbours. Returns the candidate count."""
    dimension_count = tree.points.shape[1]
    candidate_count = collect_candidates(screening, scanned_count, slot, search.candidate_indices)
    radius = math.sqrt(np.float64(screening.upper_bounds[slot])) / tree.normalization[dimension_count]
    for lane in range(FLOAT64_LANES):  # pad the last vector with a valid index
        search.candidate_indices[np.uint64(candidate_count + lane)] = 0
    for start in range(0, candidate_count, FLOAT64_LANES):
        distances = compute_distances(
            tree.points, search.candidate_indices, start, queries, query_index, search.partial_sums
        )
        store(search.candidate_distances, start, distances)
    shortlist_size = 0
    for index in range(candidate_count):
        search.shortlist_indices[np.uint64(shortlist_size)] = search.candidate_indices[index]
        distance = search.candidate_distances[index]
        search.shortlist_distances[np.uint64(shortlist_size)] = distance
        shortlist_size += int(distance <= radius)
    store(search.shortlist_distances, shortlist_size, broadcast(np.nan))
    if shortlist_size > 4 * neighbour_count + 64 or not _try_rank_sort(search, shortlist_size):
        _sort_with_ties(search, shortlist_size, neighbour_count, tree.source_rows)
    return candidate_count


@inline_kernel
def compute_distances(
    points: Float64Array, indices: Any, start: int, queries: Float64Array, query_index: int, partial_sums: Float64Array
) -> Vector:
    """Return the Euclidean distances from one query to `points[indices[start : start + FLOAT64_LANES]]`."""
    dimension_count = points.shape[1]
    query_offset = query_index * dimension_count
    tail_column = (dimension_count - 1) & -FLOAT64_LANES  # the first column of the last, possibly partial, vector
    for lane in range(0, FLOAT64_LANES if tail_column else 0, 4):  # four independent sums hide the latency
        offsets = (
            np.int64(indices[np.uint64(start + lane)]) * dimension_count,
            np.int64(indices[np.uint64(start + lane + 1)]) * dimension_count,
            np.int64(indices[np.uint64(start + lane + 2)]) * dimension_count,
            np.int64(indices[np.uint64(start + lane + 3)]) * dimension_count,
        )
        sum_0 = sum_1 = sum_2 = sum_3 = broadcast(0.0)
        for column in range(0, tail_column, FLOAT64_LANES):
            query = load(queries, query_offset + column)
            sum_0 = sum_0 + _square(load(points, offsets[0] + column) - query)
            sum_1 = sum_1 + _square(load(points, offsets[1] + column) - query)
            sum_2 = sum_2 + _square(load(points, offsets[2] + column) - query)
            sum_3 = sum_3 + _square(load(points, offsets[3] + column) - query)
        store(partial_sums, lane * FLOAT64_LANES, sum_0)
        store(partial_sums, (lane + 1) * FLOAT64_LANES, sum_1)
        store(partial_sums, (lane + 2) * FLOAT64_LANES, sum_2)
        store(partial_sums, (lane + 3) * FLOAT64_LANES, sum_3)
    tail_mask = make_prefix_mask(dimension_count - tail_column)
    query_tail = masked_load(queries, query_offset + tail_column, tail_mask)
    for lane in range(FLOAT64_LANES):
        point_offset = np.int64(indices[np.uint64(start + lane)]) * dimension_count
        difference = masked_load(points, point_offset + tail_column, tail_mask) - query_tail
        squares = difference * difference
        sum_offset = lane * FLOAT64_LANES
        store(partial_sums, sum_offset, squares + load(partial_sums, sum_offset) if tail_column else squares)
    return sqrt(sum_rows(partial_sums))


@inline_kernel
def _square(vector: Vector) -> Vector:
    return vector * vector


@inline_kernel
def _try_rank_sort(search: SearchBuffers, shortlist_size: int) -> bool:
    """Sort the shortlist by counting the strictly nearer points. Returns False on a tie, which lowers the rank sum."""
    rank_sum = 0
    for index in range(shortlist_size):
        distance = search.shortlist_distances[index]
        untied_bound = distance * (1 - 2 * TIE_TOLERANCE)
        rank = 0
        for start in range(0, shortlist_size, FLOAT64_LANES):
            rank += count_set_bits(load(search.shortlist_distances, start) < untied_bound)
        search.neighbour_indices[np.uint64(rank)] = search.shortlist_indices[index]
        search.neighbour_distances[np.uint64(rank)] = distance
        rank_sum += rank
    return 2 * rank_sum == shortlist_size * (shortlist_size - 1)


@inline_kernel
def _sort_with_ties(search: SearchBuffers, shortlist_size: int, neighbour_count: int, source_rows: Int32Array) -> None:
    """Selection-sort the nearest `neighbour_count` points of the shortlist, each group of ties by source row."""
    neighbours = search.neighbour_indices
    distances = search.neighbour_distances
    sorted_count = 0
    for _ in range(neighbour_count):
        lane_minima = broadcast(np.inf)
        first_tied_rank = sorted_count
        for start in range(0, shortlist_size, FLOAT64_LANES):
            lane_minima = minimum(load(search.shortlist_distances, start), lane_minima)
        tie_bound = reduce_min(lane_minima) * (1 + TIE_TOLERANCE)
        for start in range(0, shortlist_size, FLOAT64_LANES):
            tied_mask = load(search.shortlist_distances, start) <= tie_bound
            while tied_mask:
                index = start + count_trailing_zeros(tied_mask)
                point_index = search.shortlist_indices[index]
                rank = sorted_count
                while rank > first_tied_rank and source_rows[point_index] < source_rows[neighbours[rank - 1]]:
                    neighbours[rank] = neighbours[rank - 1]
                    distances[rank] = distances[rank - 1]
                    rank -= 1
                neighbours[rank] = point_index
                distances[rank] = search.shortlist_distances[index]
                search.shortlist_distances[index] = np.nan
                sorted_count = min(sorted_count + 1, neighbour_count)
                tied_mask &= tied_mask - 1
        if sorted_count == neighbour_count:
            return
