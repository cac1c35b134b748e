"""Algorithm 1: insert a record temporarily, update only the points that it affects, and compute its factor."""

from typing import Any, NamedTuple

import numpy as np

from detectors.arrays import Float64Array, Int32Array, Int64Array
from detectors.incdgof.distance_cache import DistanceCache, allocate_distance_cache, fetch_distances
from detectors.incdgof.equations import (
    DensityBuffers,
    EquationParameters,
    allocate_density_buffers,
    compute_ddf,
    compute_densities,
    compute_outlier_factor,
    unpack_parameters,
)
from detectors.incdgof.graph import NeighbourGraph, compute_neighbour_mean
from detectors.jit.decorators import allocating_inline_kernel, inline_kernel, kernel
from detectors.jit.simd import FLOAT64_LANES, load, prefetch, store
from detectors.neighbours.screening import allocate_screening_buffers, get_group_size, screen_group
from detectors.neighbours.search import (
    TIE_TOLERANCE,
    SearchBuffers,
    allocate_search_buffers,
    refine_candidates,
    sort_queries_by_leaf,
)
from detectors.neighbours.tree import KdTree

DUPLICATE_DISTANCE = 1e-9  # a record within this distance of a training point gets that point's measures
TREE_FIELD_COUNT = len(KdTree._fields)


class InsertionBuffers(NamedTuple):
    """Scratch arrays (n + 1,) with the state after an insertion. Index n is the record."""

    dd: Float64Array
    neighbourhood_sizes: Int64Array
    record_ranks: Int64Array  # the record's rank in each neighbourhood, or the size if it is not a neighbour


@kernel
def fill_measures(
    records: Float64Array,
    incdgof: Float64Array,
    dist_k: Float64Array,
    neighbours_dist_k: Float64Array,
    neighbours: Int32Array,
    *reference_arrays: Any,
) -> None:
    """Fill the four arrays of `Measures` for `records` (m, d), given the fields of a `Reference`."""
    tree = KdTree(*reference_arrays[:TREE_FIELD_COUNT])
    graph = NeighbourGraph(*reference_arrays[TREE_FIELD_COUNT:])
    parameters = unpack_parameters(graph.packed_parameters)
    k = parameters.k
    max_neighbours = parameters.max_neighbours
    screening = allocate_screening_buffers(tree, max_neighbours + 1)
    search = allocate_search_buffers(tree)
    group_size = get_group_size(tree)
    density = allocate_density_buffers(max_neighbours)
    insertion = _allocate_insertion_buffers(graph)
    cache = allocate_distance_cache(graph, max_neighbours, len(records))
    pending_rows = sort_queries_by_leaf(tree, records)
    if len(pending_rows) < len(records):  # some records are not finite
        for row in range(len(records)):
            incdgof[row] = dist_k[row] = neighbours_dist_k[row] = np.nan
            for rank in range(k):
                neighbours[row, rank] = 0
    list_length = k + 1
    while len(pending_rows):
        tied_count = 0
        for start in range(0, len(pending_rows), group_size):
            group = pending_rows[start : start + group_size]
            scanned_count = screen_group(tree, records, group, list_length, screening)
            for slot in range(len(group)):
                row = pending_rows[start + slot]
                candidate_count = refine_candidates(
                    tree, records, row, screening, scanned_count, slot, list_length, search
                )
                if search.neighbour_distances[0] <= DUPLICATE_DISTANCE:
                    point_index = search.neighbour_indices[0]
                    incdgof[row] = graph.incdgof[point_index]
                    dist_k[row] = graph.dist_k[point_index]
                    neighbours_dist_k[row] = compute_neighbour_mean(graph, point_index, graph.dist_k)
                    for rank in range(k):
                        neighbours[row, rank] = graph.neighbour_indices[graph.list_offsets[point_index] + rank]
                elif list_length <= max_neighbours and _is_tied_at_k(search.neighbour_distances, k):
                    pending_rows[tied_count] = row
                    tied_count += 1
                else:
                    affected_count = _select_affected_points(graph, search, candidate_count, list_length, insertion)
                    dist_k[row] = _update_densities(
                        tree, graph, parameters, search, affected_count, list_length, density, cache, insertion
                    )
                    incdgof[row], neighbours_dist_k[row] = _compute_record_factor(
                        graph, search, density.rank_weights, insertion
                    )
                    _roll_back_densities(graph, search, affected_count, insertion)
                    for rank in range(k):
                        neighbours[row, rank] = search.neighbour_indices[rank]
        # Only records with a tie at the k-distance need the longer search.
        pending_rows = pending_rows[:tied_count]
        list_length = max_neighbours + 1


@allocating_inline_kernel
def _allocate_insertion_buffers(graph: NeighbourGraph) -> InsertionBuffers:
    point_count = len(graph.dd)
    dd = np.empty(point_count + 1, np.float64)
    integers = np.empty(2 * (point_count + 1), np.int64)
    for index in range(point_count):
        dd[index] = graph.dd[index]
    return InsertionBuffers(dd, integers, integers[point_count + 1 :])


@inline_kernel
def _is_tied_at_k(distances: Float64Array, k: int) -> Any:
    return distances[k] <= distances[k - 1] * (1 + TIE_TOLERANCE)


@inline_kernel
def _select_affected_points(
    graph: NeighbourGraph, search: SearchBuffers, candidate_count: int, list_length: int, insertion: InsertionBuffers
) -> int:
    """Compact the candidates to the first-order points, whose lists the record enters, and append the record.

    Returns the number of first-order points.
    """
    offsets = graph.list_offsets
    candidates = search.candidate_indices
    for rank in range(list_length):
        point_index = np.uint32(search.neighbour_indices[rank])
        size = offsets[point_index + 1] - offsets[point_index] - 1
        insertion.neighbourhood_sizes[point_index] = size
        insertion.record_ranks[point_index] = size
        prefetch(graph.dist_k, point_index)
    affected_count = 0
    for index in range(candidate_count):
        point_index = np.uint32(candidates[index])
        distance = search.candidate_distances[index]
        candidates[np.uint64(affected_count)] = point_index
        search.candidate_distances[np.uint64(affected_count)] = distance
        affected_count += distance * (1 + TIE_TOLERANCE) < graph.influence_radius[point_index]
        prefetch(graph.neighbour_indices, offsets[point_index])
        prefetch(graph.neighbour_indices, offsets[point_index + 1] - 1)
    for index in range(affected_count if len(graph.neighbour_distances) else 0):
        start = offsets[np.uint64(candidates[index])]
        for offset in range(start, start + list_length + FLOAT64_LANES, FLOAT64_LANES):
            prefetch(graph.neighbour_distances, offset)
    candidates[affected_count] = len(graph.dd)
    search.candidate_distances[affected_count] = np.inf
    return affected_count


@inline_kernel
def _update_densities(
    tree: KdTree,
    graph: NeighbourGraph,
    parameters: EquationParameters,
    search: SearchBuffers,
    affected_count: int,
    list_length: int,
    density: DensityBuffers,
    cache: DistanceCache,
    insertion: InsertionBuffers,
) -> float:
    """Evaluate Eq. 1 to 7 for the affected points and the record, into `insertion`. Returns the record's dist_k."""
    offsets = graph.list_offsets
    affected_indices = search.candidate_indices
    record_offset = cache.slot_count * cache.stride
    for rank in range(0, list_length, FLOAT64_LANES):
        store(cache.distances, record_offset + rank, load(search.neighbour_distances, rank))
    for start in range(0, affected_count + 1, FLOAT64_LANES):
        lane_count = min(FLOAT64_LANES, affected_count - start)
        max_list_length = 0
        for lane in range(lane_count):
            point_index = np.uint32(affected_indices[start + lane])
            density.list_offsets[lane] = fetch_distances(cache, tree.points, graph, point_index, search.partial_sums)
            max_list_length = max(max_list_length, offsets[point_index + 1] - offsets[point_index])
        if lane_count < FLOAT64_LANES:  # the record takes the first free lane
            density.list_offsets[lane_count] = record_offset
            lane_count += 1
            max_list_length = max(max_list_length, list_length)
        record_distances = load(search.candidate_distances, start)
        compute_densities(density, cache.distances, lane_count, max_list_length, record_distances, parameters)
        for lane in range(lane_count):
            point_index = np.uint32(affected_indices[start + lane])
            insertion.dd[point_index] = density.dd[lane]
            insertion.neighbourhood_sizes[point_index] = density.neighbourhood_sizes[lane]
            insertion.record_ranks[point_index] = density.record_ranks[lane]
    return float(density.dist_k[affected_count % FLOAT64_LANES])


@inline_kernel
def _compute_record_factor(
    graph: NeighbourGraph, search: SearchBuffers, rank_weights: Float64Array, insertion: InsertionBuffers
) -> tuple[float, float]:
    """Return the record's factor and its neighbours' mean dist_k. Eq. 9 needs only its own and their gk_DDF."""
    record_index = len(graph.dd)
    dd = insertion.dd
    size = insertion.neighbourhood_sizes[record_index]
    ddf_sum = 0.0
    dist_k_sum = 0.0
    for rank in range(size):
        point_index = np.uint32(search.neighbour_indices[rank])
        ddf_sum += compute_ddf(
            dd[point_index],
            graph.neighbour_indices,
            graph.list_offsets[point_index],
            insertion.neighbourhood_sizes[point_index],
            insertion.record_ranks[point_index],
            dd,
            rank_weights,
        )
        dist_k_sum += graph.dist_k[point_index]
    for rank in range(size, size + FLOAT64_LANES):  # compute_ddf reads whole vectors
        search.neighbour_indices[rank] = 0
    record_ddf = compute_ddf(dd[record_index], search.neighbour_indices, 0, size, size, dd, rank_weights)
    return compute_outlier_factor(record_ddf, ddf_sum / size), dist_k_sum / size


@inline_kernel
def _roll_back_densities(
    graph: NeighbourGraph, search: SearchBuffers, affected_count: int, insertion: InsertionBuffers
) -> None:
    for index in range(affected_count):
        point_index = np.uint32(search.candidate_indices[index])
        insertion.dd[point_index] = graph.dd[point_index]
