"""Equations 1 to 10, vectorized over FLOAT64_LANES points at a time, one in each lane.

A point's neighbour list is its neighbourhood in ascending order of distance, followed by the next nearest point.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from detectors.arrays import Float64Array, Int64Array
from detectors.jit.alignment import slice_aligned
from detectors.jit.decorators import allocating_inline_kernel, inline_kernel
from detectors.jit.simd import (
    FLOAT64_LANES,
    Vector,
    broadcast,
    gather,
    load,
    maximum,
    minimum,
    multiply_add,
    reduce_sum,
    select,
    shift_to_exponent,
    sqrt,
    store,
    transpose,
)
from detectors.neighbours.search import TIE_TOLERANCE

MIN_DDF = 1e-12  # applied to the numerator and denominator of Eq. 9, which can be 0 / 0
MAX_SCALES = 64
ROUNDING_BIAS = 1.5 * 2**52 + 1023  # adding it rounds to an integer, left as a biased exponent in the lowest bits
TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12, 0, -1))


class EquationParameters(NamedTuple):
    """Stored as one float64 array, so the field order is part of the file format."""

    k: int
    max_neighbours: int  # the limit on a neighbourhood that ties extend beyond k
    alpha: float
    scales: int
    epsilon: float
    dist_min: float
    dist_max: float


class DensityBuffers(NamedTuple):
    """The inputs, scratch arrays and outputs of `compute_densities`, with one lane for each point."""

    list_offsets: Int64Array  # input: the start of each point's neighbour list
    distance_matrix: Float64Array  # (ranks, FLOAT64_LANES) ascending distances, overwritten by kernel distances
    denominators: Float64Array  # (ranks, FLOAT64_LANES) of Eq. 6
    record_ranks: Float64Array  # the number of neighbours that precede the inserted record
    neighbourhood_sizes: Float64Array
    dist_k: Float64Array
    sigma: Float64Array
    dd: Float64Array
    rank_weights: Float64Array  # 1 / (rank + 1), indexed by rank


@allocating_inline_kernel
def allocate_density_buffers(max_neighbours: int) -> DensityBuffers:
    matrix_size = (max_neighbours + 1 + FLOAT64_LANES) * FLOAT64_LANES
    memory = slice_aligned(np.empty(3 * matrix_size + 7 * FLOAT64_LANES, np.float64))
    vectors = memory[2 * matrix_size :]
    for rank in range(max_neighbours + FLOAT64_LANES):
        vectors[5 * FLOAT64_LANES + rank] = 1 / (rank + 1)
    return DensityBuffers(
        np.zeros(FLOAT64_LANES, np.int64),
        memory,
        memory[matrix_size:],
        vectors,
        vectors[FLOAT64_LANES:],
        vectors[2 * FLOAT64_LANES :],
        vectors[3 * FLOAT64_LANES :],
        vectors[4 * FLOAT64_LANES :],
        vectors[5 * FLOAT64_LANES :],
    )


@inline_kernel
def unpack_parameters(packed: Float64Array) -> EquationParameters:
    return EquationParameters(
        int(packed[0]), int(packed[1]), packed[2], int(packed[3]), packed[4], packed[5], packed[6]
    )


@inline_kernel
def compute_densities(
    buffers: DensityBuffers,
    distances: Float64Array,
    lane_count: int,
    max_list_length: int,
    record_distances: Vector,
    parameters: EquationParameters,
) -> None:
    """Evaluate Eq. 1 to 7 for the first `lane_count` lanes, whose lists start at `buffers.list_offsets`.

    `distances` must be readable for `max_list_length` + FLOAT64_LANES entries from each offset.
    `record_distances` is each point's distance to a record to insert into its list, which must then end with
    infinity. It is infinity in a lane without an insertion.
    """
    for rank in range(0, max_list_length + 1, 2):
        transpose(distances, buffers.list_offsets, rank, buffers.distance_matrix)
    sizes, dist_k, rank_count = _select_neighbourhoods(buffers, lane_count, record_distances, parameters)
    sigma = _compute_kernel_width(dist_k, parameters)
    _compute_kernel_distances(buffers, rank_count, sigma, parameters.scales)
    store(buffers.dd, 0, _compute_dd(buffers, rank_count, sizes))
    store(buffers.neighbourhood_sizes, 0, sizes)
    store(buffers.dist_k, 0, dist_k)
    store(buffers.sigma, 0, sigma)


@inline_kernel
def _select_neighbourhoods(
    buffers: DensityBuffers, lane_count: int, record_distances: Vector, parameters: EquationParameters
) -> tuple[Vector, Vector, int]:
    """Eq. 1: merge the record into each list, and select the first k entries and those tied at the k-distance.

    Returns the neighbourhood sizes, dist_k, and the length of the longest neighbour list.
    """
    matrix = buffers.distance_matrix
    record_tie_bound = record_distances * (1 + TIE_TOLERANCE)
    unmerged = record_ranks = distance_sums = merged = broadcast(0.0)
    for rank in range(parameters.k):
        merged, unmerged = _merge_row(matrix, rank, record_distances, unmerged)
        record_ranks = select(unmerged <= record_tie_bound, record_ranks + 1.0, record_ranks)
        distance_sums = distance_sums + merged
    tie_bound = merged * (1 + TIE_TOLERANCE)
    active_mask = (1 << lane_count) - 1
    sizes = broadcast(float(parameters.k))
    rank_count = parameters.k
    while active_mask:
        merged, unmerged = _merge_row(matrix, rank_count, record_distances, unmerged)
        active_mask &= merged <= tie_bound if rank_count < parameters.max_neighbours else 0
        record_ranks = select(active_mask & (unmerged <= record_tie_bound), record_ranks + 1.0, record_ranks)
        sizes = select(active_mask, sizes + 1.0, sizes)
        distance_sums = select(active_mask, distance_sums + merged, distance_sums)
        rank_count += 1
    store(buffers.record_ranks, 0, record_ranks)
    return sizes, distance_sums / float(parameters.k), rank_count


@inline_kernel
def _merge_row(
    matrix: Float64Array, rank: int, record_distances: Vector, previous_unmerged: Vector
) -> tuple[Vector, Vector]:
    """Perform one step of a sorted insertion in place. Returns the row's new and old values."""
    unmerged = load(matrix, rank * FLOAT64_LANES)
    merged = minimum(maximum(record_distances, previous_unmerged), unmerged)
    store(matrix, rank * FLOAT64_LANES, merged)
    return merged, unmerged


@inline_kernel
def _compute_kernel_width(dist_k: Vector, parameters: EquationParameters) -> Vector:
    """Eq. 3 and 10."""
    min_width = parameters.dist_min + parameters.epsilon
    return parameters.alpha * (min_width + maximum(parameters.dist_max - dist_k, 0.0))


@inline_kernel
def _compute_kernel_distances(buffers: DensityBuffers, rank_count: int, sigma: Vector, scale_count: int) -> None:
    """Eq. 2 and 4: replace the first `rank_count` rows of `distance_matrix` with kernel distances."""
    inverse_sigma = 1.0 / sigma
    matrix = buffers.distance_matrix
    term_sums = buffers.denominators  # free until `_compute_dd`
    for scale in range(1, scale_count):  # a separate loop keeps the common single-scale case fast
        for rank in range(rank_count):
            offset = rank * FLOAT64_LANES
            ratio = load(matrix, offset) * inverse_sigma * 0.5**scale
            term = _compute_expm1_negated(ratio * ratio)
            store(term_sums, offset, term + load(term_sums, offset) if scale > 1 else term)
    squared_distance = broadcast(0.0)
    for rank in range(rank_count):
        # Taking the previous row's square root here overlaps it with this row's polynomial.
        distance = sqrt(squared_distance)
        offset = rank * FLOAT64_LANES
        ratio = load(matrix, offset) * inverse_sigma
        store(matrix, max(offset - FLOAT64_LANES, 0), distance)
        term = _compute_expm1_negated(ratio * ratio)
        term_sum = term + load(term_sums, offset) if scale_count > 1 else term
        squared_distance = term_sum * (-2 / scale_count)
    store(matrix, (rank_count - 1) * FLOAT64_LANES, sqrt(squared_distance))


@inline_kernel
def _compute_expm1_negated(x: Vector) -> Vector:
    """Return exp(-x) - 1 for x >= 0 to a few ulp, by range reduction to a power of two and a Taylor series."""
    x = minimum(x, 40.0)
    biased_exponent = multiply_add(x, -1 / math.log(2), ROUNDING_BIAS)
    remainder = multiply_add(ROUNDING_BIAS - biased_exponent, math.log(2), 0.0 - x)
    power_of_two = shift_to_exponent(biased_exponent)
    remainder_squared = remainder * remainder
    odd_terms = broadcast(TAYLOR_COEFFICIENTS[0])
    even_terms = broadcast(TAYLOR_COEFFICIENTS[1])
    for index in range(2, len(TAYLOR_COEFFICIENTS), 2):
        odd_terms = multiply_add(odd_terms, remainder_squared, TAYLOR_COEFFICIENTS[index])
        even_terms = multiply_add(even_terms, remainder_squared, TAYLOR_COEFFICIENTS[index + 1])
    return multiply_add(multiply_add(odd_terms, remainder, even_terms), remainder * power_of_two, power_of_two - 1.0)


@inline_kernel
def _compute_dd(buffers: DensityBuffers, rank_count: int, sizes: Vector) -> Vector:
    """Eq. 5 to 7: return gk_DD from the kernel distances in `distance_matrix`, and fill `denominators`."""
    matrix = buffers.distance_matrix
    weights = buffers.rank_weights
    # The squared distance between distinct points can underflow to 0.
    previous_distance = dynamic_distance = denominator = maximum(load(matrix, 0), 1e-300)
    store(buffers.denominators, 0, denominator)
    dd = rank_vector = broadcast(0.0)
    for rank in range(1, rank_count):
        distance = load(matrix, rank * FLOAT64_LANES)
        distinct_mask = distance - previous_distance > TIE_TOLERANCE
        dynamic_distance = select(distinct_mask, dynamic_distance + distance, dynamic_distance)  # Eq. 5
        previous_distance = distance
        previous_denominator = denominator
        denominator = denominator + dynamic_distance
        store(buffers.denominators, rank * FLOAT64_LANES, denominator)
        # Eq. 6, as 1 - den(rank + 1) / den(rank)
        change = 1.0 - multiply_add(previous_denominator, weights[rank], previous_denominator) / denominator
        rank_vector = rank_vector + 1.0
        dd = select(rank_vector <= sizes, multiply_add(change * change, weights[rank - 1], dd), dd)  # Eq. 7
    return dd


@inline_kernel
def compute_ddf(
    point_dd: float,
    neighbour_indices: Any,
    start: int,
    neighbour_count: int,
    record_rank: int,
    dd: Float64Array,
    rank_weights: Float64Array,
) -> float:
    """Eq. 8: return the gk_DDF of a point whose neighbour list begins at `neighbour_indices[start]`.

    If `record_rank` < `neighbour_count`, the record, whose gk_DD is `dd[-1]`, is the neighbour at that rank.
    Whole vectors are read, so the FLOAT64_LANES - 1 entries after the list must be valid indices into `dd`.
    """
    includes_record = record_rank < neighbour_count
    weighted_squares = broadcast(0.0)
    record_weight = rank_weights[np.uint64(record_rank)]
    end_weight = rank_weights[np.uint64(neighbour_count - includes_record)]
    rank = 0
    while rank < neighbour_count:
        differences = point_dd - gather(dd, neighbour_indices, start + rank)
        weights = load(rank_weights, rank)  # strictly decreasing, so comparing weights compares ranks
        shifted_weights = select(weights > record_weight, weights, load(rank_weights, rank + 1))
        accumulated = multiply_add(differences * differences, shifted_weights, weighted_squares)
        weighted_squares = select(weights > end_weight, accumulated, weighted_squares)
        rank += FLOAT64_LANES
    record_term = includes_record * (point_dd - dd[-1]) ** 2 * record_weight
    return float((reduce_sum(weighted_squares) + record_term) / (point_dd * point_dd))


@inline_kernel
def compute_outlier_factor(ddf: float, mean_neighbour_ddf: float) -> float:
    """Eq. 9."""
    return max(ddf, MIN_DDF) / max(mean_neighbour_ddf, MIN_DDF)
