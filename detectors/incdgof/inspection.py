"""The intermediate values of the equations, recomputed for diagnostics. Scoring does not keep them."""

from typing import NamedTuple

import numpy as np

from detectors.arrays import Float64Array, Int32Array, Int64Array
from detectors.incdgof.equations import allocate_density_buffers, compute_ddf, compute_densities, unpack_parameters
from detectors.incdgof.graph import PointIndexArray
from detectors.incdgof.insertion import DUPLICATE_DISTANCE
from detectors.incdgof.reference import Reference, refit_with_point
from detectors.jit.decorators import kernel
from detectors.jit.simd import FLOAT64_LANES, broadcast
from detectors.neighbours.search import find_nearest

RECORD_ROW = -1  # identifies the inserted record among training row numbers


class PointProfile(NamedTuple):
    """The measures of a point with r neighbours, in scaled units. Entry r + 1 is for the next nearest point."""

    neighbours: Int32Array  # (r,) training rows, nearest first (Eq. 1)
    distances: Float64Array  # (r + 1,)
    dist_k: float  # Eq. 3
    sigma: float  # Eq. 3 and 10
    kernel_distances: Float64Array  # (r + 1,) Eq. 4
    dynamic_distances: Float64Array  # (r + 1,) Eq. 5
    densities: Float64Array  # (r + 1,) Eq. 6
    dd: float  # Eq. 7
    ddf: float  # Eq. 8
    incdgof: float  # Eq. 9


class Inspection(NamedTuple):
    """The profiles after an insertion (Algorithm 1) of the record and, by training row, of the affected points."""

    record: PointProfile
    first_order: dict[int, PointProfile]  # the record enters their neighbour lists, so their gk_DD changes
    second_order: dict[int, PointProfile]  # other points with a first-order neighbour, so only their gk_DDF changes


def inspect_insertion(reference: Reference, point: Float64Array) -> Inspection:
    """Refit `reference` with `point` (d,) and profile the affected points. A duplicate point affects none."""
    distances, indices = find_nearest(reference.tree, point[None], 1)
    if distances[0, 0] <= DUPLICATE_DISTANCE:
        (duplicate_profile,) = compute_profiles(reference, indices[0]).values()
        return Inspection(duplicate_profile, {}, {})
    refitted = refit_with_point(reference, point)
    is_record = refitted.source_rows == refitted.source_rows.max()
    refitted.source_rows[is_record] = RECORD_ROW
    first_entries = refitted.list_offsets[:-1]
    last_entries = refitted.list_offsets[1:] - 1
    neighbour_indices = refitted.neighbour_indices[: refitted.list_offsets[-1]]
    is_first_order = np.logical_or.reduceat(is_record[neighbour_indices], first_entries)
    is_first_order_entry = is_first_order[neighbour_indices]
    is_first_order_entry[last_entries] = False  # the last entry of a list is outside the neighbourhood
    is_second_order = np.logical_or.reduceat(is_first_order_entry, first_entries) & ~is_first_order & ~is_record
    return Inspection(
        record=compute_profiles(refitted, np.flatnonzero(is_record))[RECORD_ROW],
        first_order=compute_profiles(refitted, np.flatnonzero(is_first_order)),
        second_order=compute_profiles(refitted, np.flatnonzero(is_second_order)),
    )


def compute_profiles(reference: Reference, point_indices: Int64Array | Int32Array) -> dict[int, PointProfile]:
    """Return the profiles of `reference.points[point_indices]`, keyed and sorted by training row."""
    profiles = {}
    for index in point_indices.tolist():
        neighbours = reference.neighbour_indices[reference.list_offsets[index] : reference.list_offsets[index + 1]]
        distances = np.linalg.norm(reference.points[neighbours] - reference.points[index], axis=1)
        kernel_distances = np.empty(len(distances))
        denominators = np.empty(len(distances))
        sigma, ddf = _evaluate_point(
            reference.packed_parameters,
            reference.dd,
            index,
            np.pad(neighbours, (0, FLOAT64_LANES)),
            np.pad(distances, (0, FLOAT64_LANES)),
            kernel_distances,
            denominators,
        )
        profiles[int(reference.source_rows[index])] = PointProfile(
            neighbours=reference.source_rows[neighbours[:-1]],
            distances=distances,
            dist_k=float(reference.dist_k[index]),
            sigma=sigma,
            kernel_distances=kernel_distances,
            dynamic_distances=np.diff(denominators, prepend=0),
            densities=np.arange(2, len(denominators) + 2) / denominators,
            dd=float(reference.dd[index]),
            ddf=ddf,
            incdgof=float(reference.incdgof[index]),
        )
    return dict(sorted(profiles.items()))


@kernel
def _evaluate_point(
    packed_parameters: Float64Array,
    dd: Float64Array,
    point_index: int,
    neighbour_indices: PointIndexArray,
    distances: Float64Array,
    kernel_distances: Float64Array,
    denominators: Float64Array,
) -> tuple[float, float]:
    """Fill `kernel_distances` and `denominators` (r + 1,) for one point, and return its sigma and gk_DDF.

    `denominators` are those of Eq. 6: the cumulative sums of the dynamic distances.
    """
    parameters = unpack_parameters(packed_parameters)
    neighbour_count = len(denominators) - 1
    buffers = allocate_density_buffers(parameters.max_neighbours)
    compute_densities(buffers, distances, 1, neighbour_count + 1, broadcast(np.inf), parameters)
    for rank in range(neighbour_count + 1):
        kernel_distances[rank] = buffers.distance_matrix[rank * FLOAT64_LANES]
        denominators[rank] = buffers.denominators[rank * FLOAT64_LANES]
    return buffers.sigma[0], compute_ddf(
        dd[point_index], neighbour_indices, 0, neighbour_count, neighbour_count, dd, buffers.rank_weights
    )
