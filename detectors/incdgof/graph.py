"""The k-nearest-neighbour graph of the training points, and Eq. 1 to 9 evaluated on it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Float64Array, Int32Array, Int64Array
from detectors.incdgof.equations import (
    MAX_SCALES,
    EquationParameters,
    allocate_density_buffers,
    compute_ddf,
    compute_densities,
    compute_outlier_factor,
    unpack_parameters,
)
from detectors.jit.decorators import inline_kernel, kernel
from detectors.jit.simd import FLOAT64_LANES, broadcast
from detectors.neighbours.search import TIE_TOLERANCE, find_nearest
from detectors.neighbours.tree import KdTree

type PointIndexArray = NDArray[np.unsignedinteger[Any]]  # indices into `KdTree.points`


class NeighbourGraph(NamedTuple):
    """The neighbour lists of a tree's n points in compressed sparse row form, and each point's measures."""

    packed_parameters: Float64Array  # the fields of `EquationParameters`
    list_offsets: Int64Array  # (n + 1,) the start of each point's list in the next two arrays
    neighbour_indices: PointIndexArray  # padded with max_neighbours + FLOAT64_LANES zeros
    # Empty for up to FLOAT64_LANES dimensions, where recomputing a distance is fast and halves the memory.
    neighbour_distances: Float64Array
    influence_radius: Float64Array  # (n,) the last distance in each list: a nearer record affects the point
    dist_k: Float64Array  # (n,) Eq. 3
    dd: Float64Array  # (n,) Eq. 7
    incdgof: Float64Array  # (n,) Eq. 9


def build_graph(tree: KdTree, parameters: EquationParameters, n_jobs: int | None) -> NeighbourGraph:
    """Build the graph of `tree.points`. If `parameters.dist_min` is NaN, it and `dist_max` are fitted."""
    point_count, dimension_count = tree.points.shape
    max_neighbours = int(parameters.max_neighbours)
    list_offsets, indices, distances = _build_neighbour_lists(tree, int(parameters.k), max_neighbours, n_jobs)
    last_entries = list_offsets[1:] - 1
    neighbourhood_bounds = np.column_stack([list_offsets[:-1], last_entries]).ravel()
    dist_k = np.add.reduceat(distances, neighbourhood_bounds)[::2] / parameters.k
    if np.isnan(parameters.dist_min):
        parameters = parameters._replace(dist_min=dist_k.min(), dist_max=dist_k.max())
    padding = (0, max_neighbours + FLOAT64_LANES)
    graph = NeighbourGraph(
        packed_parameters=np.array(parameters),
        list_offsets=list_offsets,
        neighbour_indices=np.pad(indices.astype(_get_index_dtype(point_count)), padding),
        neighbour_distances=distances,
        influence_radius=distances[last_entries],
        dist_k=dist_k,
        dd=np.empty(point_count),
        incdgof=np.empty(point_count),
    )
    _fill_factors(*graph._replace(neighbour_distances=np.pad(distances, padding)))
    return graph if dimension_count > FLOAT64_LANES else graph._replace(neighbour_distances=np.empty(0))


def is_valid_graph(graph: NeighbourGraph, point_count: int, dimension_count: int) -> bool:
    """Return whether the kernels, which do not check bounds, can safely traverse `graph`."""
    expected_dtypes = [np.float64, np.int64, _get_index_dtype(point_count), *[np.float64] * 5]
    if (
        [array.dtype for array in graph] != expected_dtypes
        or graph.packed_parameters.shape != (len(EquationParameters._fields),)
        or graph.list_offsets.shape != (point_count + 1,)
    ):
        return False
    parameters = EquationParameters(*graph.packed_parameters)
    list_lengths = np.diff(graph.list_offsets)
    entry_count = graph.list_offsets[-1]
    per_point_arrays = graph.influence_radius, graph.dist_k, graph.dd, graph.incdgof
    return bool(
        graph.neighbour_indices.shape == (entry_count + parameters.max_neighbours + FLOAT64_LANES,)
        and graph.neighbour_distances.shape == (entry_count if dimension_count > FLOAT64_LANES else 0,)
        and all(array.shape == (point_count,) for array in per_point_arrays)
        and 1 <= parameters.k <= parameters.max_neighbours <= point_count - 2
        and 1 <= parameters.scales <= MAX_SCALES
        and graph.list_offsets[0] == 0
        and parameters.k < list_lengths.min() <= list_lengths.max() <= parameters.max_neighbours + 1
        and graph.neighbour_indices.max() < point_count
    )


def _get_index_dtype(point_count: int) -> type:
    return np.uint16 if point_count <= 2**16 else np.uint32


def _build_neighbour_lists(
    tree: KdTree, k: int, max_neighbours: int, n_jobs: int | None
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Eq. 1: return the offsets (n + 1,) of the neighbour lists, and their concatenated indices and distances."""
    distances, indices = find_nearest(tree, tree.points, k + 2, n_jobs)  # column 0 is the point itself
    neighbour_counts = np.full(len(indices), k)
    tied_rows = np.flatnonzero(distances[:, k + 1] <= distances[:, k] * (1 + TIE_TOLERANCE))
    if len(tied_rows):
        padding = (0, 0), (0, max_neighbours - k)
        distances = np.pad(distances, padding)
        indices = np.pad(indices, padding)
        distances[tied_rows], indices[tied_rows] = find_nearest(
            tree, tree.points[tied_rows], max_neighbours + 2, n_jobs
        )
        is_tied = distances[tied_rows, k + 1 : -1] <= distances[tied_rows, k, None] * (1 + TIE_TOLERANCE)
        neighbour_counts[tied_rows] += np.logical_and.accumulate(is_tied, axis=1).sum(axis=1)
    list_mask = np.arange(indices.shape[1] - 1) <= neighbour_counts[:, None]
    return np.append(0, np.cumsum(neighbour_counts + 1)), indices[:, 1:][list_mask], distances[:, 1:][list_mask]


@kernel
def _fill_factors(*graph_arrays: Any) -> None:
    """Fill the `dd` and `incdgof` arrays of a graph."""
    graph = NeighbourGraph(*graph_arrays)
    parameters = unpack_parameters(graph.packed_parameters)
    point_count = len(graph.dd)
    offsets = graph.list_offsets
    buffers = allocate_density_buffers(parameters.max_neighbours)
    ddf = np.empty(point_count, np.float64)
    for start in range(0, point_count, FLOAT64_LANES):
        lane_count = min(FLOAT64_LANES, point_count - start)
        max_list_length = 0
        for lane in range(lane_count):
            buffers.list_offsets[lane] = offsets[start + lane]
            max_list_length = max(max_list_length, offsets[start + lane + 1] - offsets[start + lane])
        compute_densities(
            buffers, graph.neighbour_distances, lane_count, max_list_length, broadcast(np.inf), parameters
        )
        for lane in range(lane_count):
            graph.dd[start + lane] = buffers.dd[lane]
    for index in range(point_count):
        neighbour_count = offsets[index + 1] - offsets[index] - 1
        ddf[index] = compute_ddf(
            graph.dd[index],
            graph.neighbour_indices,
            offsets[index],
            neighbour_count,
            neighbour_count,
            graph.dd,
            buffers.rank_weights,
        )
    for index in range(point_count):
        graph.incdgof[index] = compute_outlier_factor(ddf[index], compute_neighbour_mean(graph, index, ddf))


@inline_kernel
def compute_neighbour_mean(graph: NeighbourGraph, point_index: int, values: Float64Array) -> float:
    """Return the mean of `values` (n,) over one point's neighbourhood."""
    start = graph.list_offsets[point_index]
    stop = graph.list_offsets[point_index + 1] - 1
    total = 0.0
    for entry in range(start, stop):
        total += values[graph.neighbour_indices[entry]]
    return float(total / (stop - start))
