"""The reference set: the training points with their precomputed search tree and neighbour graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Float32Array, Float64Array, Int32Array, Int64Array
from detectors.incdgof.equations import EquationParameters
from detectors.incdgof.graph import NeighbourGraph, PointIndexArray, build_graph, is_valid_graph
from detectors.incdgof.insertion import TREE_FIELD_COUNT, fill_measures
from detectors.jit.parallel import run_in_chunks
from detectors.neighbours.tree import KdTree, assemble_tree, build_tree, set_influence_radius

# `Reference` field -> key in saved estimators and models. The keys are part of the file format.
REFERENCE_KEYS = frozendict(
    points="points",
    source_rows="rows",
    splits="splits",
    normalization="frame",
    leaves="screen",
    bounding_boxes="boxes",
    packed_parameters="constants",
    list_offsets="starts",
    neighbour_indices="series",
    neighbour_distances="distances",
    influence_radius="reach",
    dist_k="dist_k",
    dd="dd",
    incdgof="incdgof",
)
STORED_TREE_FIELDS = ("points", "source_rows", "splits")  # `assemble_tree` derives the others


class Reference(NamedTuple):
    """The fields of a `KdTree`, then those of a `NeighbourGraph`. Numba dispatches fastest on flat arguments."""

    points: Float64Array
    source_rows: Int32Array
    splits: Float64Array
    normalization: Float64Array
    leaves: Float32Array
    bounding_boxes: Float32Array
    packed_parameters: Float64Array
    list_offsets: Int64Array
    neighbour_indices: PointIndexArray
    neighbour_distances: Float64Array
    influence_radius: Float64Array
    dist_k: Float64Array
    dd: Float64Array
    incdgof: Float64Array

    @property
    def k(self) -> int:
        return int(self.packed_parameters[0])

    @property
    def parameters(self) -> EquationParameters:
        return EquationParameters(*self.packed_parameters)

    @property
    def tree(self) -> KdTree:
        return KdTree._make(self[:TREE_FIELD_COUNT])


class Measures(NamedTuple):
    """The results for m records. They are NaN for a record that is not finite."""

    incdgof: Float64Array  # (m,) Eq. 9
    dist_k: Float64Array  # (m,) Eq. 3
    neighbours_dist_k: Float64Array  # (m,) the mean fitted dist_k of the record's neighbours
    neighbours: Int32Array  # (m, k) indices into `Reference.points`, nearest first


def compute_measures(reference: Reference, points: Float64Array, n_jobs: int | None = None) -> Measures:
    """Evaluate each of `points` (m, d) as if it alone were inserted into `reference`, which is not modified."""
    points = np.ascontiguousarray(points, np.float64)
    if points.ndim != 2 or points.shape[1] != reference.points.shape[1]:
        raise ValueError(f"points must have shape (m, {reference.points.shape[1]}), got {points.shape}")
    row_count = len(points)
    neighbours = np.empty((row_count, reference.k), np.int32)
    measures = Measures(np.empty(row_count), np.empty(row_count), np.empty(row_count), neighbours)
    run_in_chunks(fill_measures, (points, *measures), reference, n_jobs)
    return measures


def fit_reference(
    points: Float64Array,
    k: int,
    alpha: float = 0.5,
    scales: int = 1,
    epsilon: float = 1e-6,
    n_jobs: int | None = None,
) -> Reference:
    """Fit a reference to the finite `points` (n, d), without scaling them. The first of duplicate rows is kept.

    Raises ValueError if there are fewer than k + 2 distinct rows.
    """
    distinct_rows = find_distinct_rows(points)
    if not 1 <= k <= len(distinct_rows) - 2:
        raise ValueError(f"k = {k} must be at least 1 and needs {k + 2} distinct rows; there are {len(distinct_rows)}")
    max_neighbours = min(2 * k, len(distinct_rows) - 2)
    parameters = EquationParameters(k, max_neighbours, alpha, scales, epsilon, dist_min=np.nan, dist_max=np.nan)
    return _build_reference(points[distinct_rows], distinct_rows, parameters, n_jobs)


def refit_with_point(reference: Reference, point: Float64Array) -> Reference:
    """Return a new reference with `point` (d,) as its last source row, keeping dist_min and dist_max."""
    source_rows = np.append(reference.source_rows, reference.source_rows.max() + 1)
    return _build_reference(np.vstack([reference.points, point]), source_rows, reference.parameters, None)


def get_stored_arrays(reference: Reference) -> dict[str, NDArray[Any]]:
    """Return the arrays that `restore_reference` needs, by stored key."""
    fields = (*STORED_TREE_FIELDS, *NeighbourGraph._fields)
    return {REFERENCE_KEYS[field]: getattr(reference, field) for field in fields}


def restore_reference(arrays: Mapping[str, NDArray[Any]]) -> Reference:
    """Rebuild a reference from copies of its stored arrays, without refitting.

    Raises KeyError if an array is missing, and ValueError if the arrays are inconsistent.
    """
    tree = assemble_tree(*(arrays[REFERENCE_KEYS[field]] for field in STORED_TREE_FIELDS))
    graph = NeighbourGraph(*(np.array(arrays[REFERENCE_KEYS[field]]) for field in NeighbourGraph._fields))
    if not is_valid_graph(graph, *tree.points.shape):
        raise ValueError(f"reference neighbour graph is inconsistent with points of shape {tree.points.shape}")
    return _assemble_reference(tree, graph)


def find_distinct_rows(points: Float64Array) -> Int64Array:
    """Return the ascending indices of the rows of `points` (n, d) that do not duplicate an earlier row."""
    row_bytes = np.ascontiguousarray(points + 0.0).view(f"V{8 * points.shape[1]}")  # adding 0.0 turns -0.0 into 0.0
    return np.sort(np.unique(row_bytes.ravel(), return_index=True)[1])


def _build_reference(
    points: Float64Array, source_rows: Int64Array | Int32Array, parameters: EquationParameters, n_jobs: int | None
) -> Reference:
    tree = build_tree(points)
    tree = tree._replace(source_rows=source_rows[tree.source_rows].astype(np.int32))
    return _assemble_reference(tree, build_graph(tree, parameters, n_jobs))


def _assemble_reference(tree: KdTree, graph: NeighbourGraph) -> Reference:
    set_influence_radius(tree, graph.influence_radius)
    return Reference._make((*tree, *graph))
