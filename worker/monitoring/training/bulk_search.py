"""Scoring's projection and features for many rows, with their matrix products computed by BLAS.

The kernels read a whole matrix for each row, which is far slower for a wide asset. Results differ only by rounding.
"""

from detectors.incdgof.reference import Measures, Reference
from worker.monitoring.model.linear_algebra import create_implicit_identity
from worker.monitoring.model.projection import Projection, project_all_rows
from worker.monitoring.scoring.features import compute_features
from worker.readings import BoolArray, Float64Array


def project_in_bulk(projection: Projection, values: Float64Array, missing_mask: BoolArray) -> Float64Array:
    """Return `project_all_rows` of the arguments."""
    monitored_count = len(projection.whitening)
    if missing_mask[:, monitored_count:].any():  # the effect of a missing context value is removed after whitening
        return project_all_rows(projection, values, missing_mask)
    scaling = projection._replace(whitening=create_implicit_identity(monitored_count))
    return project_all_rows(scaling, values, missing_mask) @ projection.whitening


def compute_features_in_bulk(
    projection: Projection, reference: Reference, points: Float64Array, measures: Measures, dense_region_distance: float
) -> Float64Array:
    """Return `compute_features` of the finite `points` (n, m)."""
    return compute_features(
        points @ projection.inverse_whitening,
        measures,
        reference.points @ projection.inverse_whitening,
        create_implicit_identity(points.shape[1]),
        projection.neighbour_weight,
        dense_region_distance,
    )
