"""A cache of neighbour list distances. Records are scored in leaf order, so successive ones affect similar points."""

from typing import Any, NamedTuple

import numpy as np

from detectors.arrays import Float64Array, Int64Array
from detectors.incdgof.graph import NeighbourGraph
from detectors.jit.alignment import slice_aligned
from detectors.jit.decorators import allocating_inline_kernel, inline_kernel
from detectors.jit.simd import FLOAT64_LANES, load, make_prefix_mask, masked_load, store
from detectors.neighbours.search import compute_distances

# Both must be powers of two.
SMALL_SLOT_COUNT = 16
LARGE_SLOT_COUNT = 2048


class DistanceCache(NamedTuple):
    """A ring buffer of slots with a direct-mapped directory. A slot holds one list's distances, then infinity."""

    distances: Float64Array  # (slot_count + 1, stride) the extra slot is for the record
    point_indices: Int64Array  # (2 slot_count,) the cached point, indexed by the low bits of its index
    sequence_numbers: Int64Array  # (2 slot_count + 1,) of each entry's insertion; the last is the next number
    slot_count: int
    stride: int


@allocating_inline_kernel
def allocate_distance_cache(graph: NeighbourGraph, max_neighbours: int, record_count: int) -> DistanceCache:
    # Stored distances are only copied, and in a small batch few records affect the same points.
    has_reuse = not len(graph.neighbour_distances) and record_count * max_neighbours > len(graph.dd)
    slot_count = LARGE_SLOT_COUNT if has_reuse else SMALL_SLOT_COUNT
    stride = (max_neighbours + 1 + FLOAT64_LANES) & -FLOAT64_LANES
    directory = np.empty(4 * slot_count + 1, np.int64)
    for entry in range(len(directory)):
        directory[entry] = -1
    distances = slice_aligned(np.empty((slot_count + 1) * stride + FLOAT64_LANES, np.float64))
    return DistanceCache(distances, directory[: 2 * slot_count], directory[2 * slot_count :], slot_count, stride)


@inline_kernel
def fetch_distances(
    cache: DistanceCache, points: Float64Array, graph: NeighbourGraph, point_index: Any, partial_sums: Float64Array
) -> int:
    """Return the offset of a point's list in `cache.distances`, valid for at least FLOAT64_LANES - 1 more calls."""
    entry = np.uint64(point_index & (2 * cache.slot_count - 1))
    sequence_number = cache.sequence_numbers[-1]
    if (
        cache.point_indices[entry] == point_index
        and sequence_number - cache.sequence_numbers[entry] <= cache.slot_count - FLOAT64_LANES
    ):
        return int((cache.sequence_numbers[entry] & (cache.slot_count - 1)) * cache.stride)
    cache.point_indices[entry] = point_index
    cache.sequence_numbers[entry] = sequence_number
    cache.sequence_numbers[-1] = sequence_number + 1
    slot_offset = (sequence_number & (cache.slot_count - 1)) * cache.stride
    start = graph.list_offsets[point_index]
    stop = graph.list_offsets[point_index + 1]
    for offset in range(start, stop, FLOAT64_LANES):
        if offset + FLOAT64_LANES <= len(graph.neighbour_distances):
            distances = load(graph.neighbour_distances, offset)
        elif len(graph.neighbour_distances):
            distances = masked_load(graph.neighbour_distances, offset, make_prefix_mask(stop - offset))
        else:
            distances = compute_distances(points, graph.neighbour_indices, offset, points, point_index, partial_sums)
        store(cache.distances, slot_offset + offset - start, distances)
    cache.distances[np.uint64(slot_offset + stop - start)] = np.inf
    return int(slot_offset)
