"""The neighbour search of one model's inputs, and the result of a batch's search."""

from typing import NamedTuple

from detectors.incdgof.reference import compute_measures
from worker.monitoring.model import Model
from worker.monitoring.model.projection import project_all_rows
from worker.monitoring.scoring.features import compute_features
from worker.readings import BoolArray, Float64Array


class SearchResult(NamedTuple):
    """`values`, `points` and `features` are without the harmless deviations."""

    values: Float64Array  # (n, m + c)
    points: Float64Array  # (n, m)
    features: Float64Array  # see `compute_features`
    missing_mask: BoolArray  # (n, m + c): the values that `points` impute, which must not be scored
    incdgof: Float64Array  # (n,): of the readings as they are
    extrapolated_mask: BoolArray  # (n,): declared context is outside its trained range

    def select_rows(self, rows: slice) -> SearchResult:
        """Return views of `rows`."""
        return SearchResult._make([array[rows] for array in self])


def search_values(model: Model, values: Float64Array, missing_mask: BoolArray) -> tuple[Float64Array, Float64Array]:
    """Return the points and the features of `values` (n, m + c)."""
    projection = model.projection
    points = project_all_rows(projection, values, missing_mask)
    return points, compute_features(
        points,
        compute_measures(model.reference, points),
        model.reference.points,
        projection.inverse_whitening,
        projection.neighbour_weight,
        model.dense_region_distance,
    )
