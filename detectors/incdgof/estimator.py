"""The IncDGOF estimator."""

import math
import warnings
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from detectors.arrays import Float64Array
from detectors.constant_columns import MIN_DIFFERENCE, ROUNDING_TOLERANCE, get_constant_scale
from detectors.estimator import Detector
from detectors.incdgof.equations import MAX_SCALES
from detectors.incdgof.inspection import Inspection, PointProfile, compute_profiles, inspect_insertion
from detectors.incdgof.reference import (
    REFERENCE_KEYS,
    Measures,
    Reference,
    compute_measures,
    find_distinct_rows,
    fit_reference,
    get_stored_arrays,
    restore_reference,
)
from detectors.jit.decorators import kernel
from detectors.serialization import RecordLayout


class IncDGOF(Detector):
    """Fits healthy rows, then gives each record the outlier factor it would have if it alone were added to them.

    Duplicate training rows count once, and each column is scaled to zero mean and unit variance.

    Args:
        k: The number of neighbours, or a fraction in (0, 1) of the distinct training rows.
        alpha: The multiplier of the kernel width (Eq. 3).
        scales: The number of kernels averaged, each twice as wide as the previous one (SS in Eq. 2).
        epsilon: Keeps the kernel width positive (Eq. 3).
        contamination: The fraction of training rows that score above `threshold_`.
        n_jobs: The number of threads; -1 means one per core. Results do not depend on it.
    """

    RECORD_LAYOUTS = frozendict(reference_=RecordLayout("reference_", Reference, REFERENCE_KEYS))

    mean_: Float64Array
    scale_: Float64Array
    k_: int
    reference_: Reference

    def __init__(
        self,
        k: int | float = 20,
        alpha: float = 0.5,
        scales: int = 1,
        epsilon: float = 1e-6,
        contamination: float = 0.1,
        n_jobs: int | None = None,
    ) -> None:
        self.k = k
        self.alpha = alpha
        self.scales = scales
        self.epsilon = epsilon
        self.contamination = contamination
        self.n_jobs = n_jobs

    @property
    def dist_min_(self) -> float:
        """The minimum dist_k of the training rows (Eq. 3)."""
        return float(self.reference_.parameters.dist_min)

    @property
    def dist_max_(self) -> float:
        """The maximum dist_k of the training rows (Eq. 3)."""
        return float(self.reference_.parameters.dist_max)

    def measures(self, X: ArrayLike) -> Measures:
        """Return each record's factor, its dist_k, its neighbours' mean dist_k, and its neighbours' training rows."""
        points = self._validate_records(X)
        measures = compute_measures(self.reference_, self._scale_points(points), self.n_jobs)
        return measures._replace(neighbours=self.reference_.source_rows[measures.neighbours])

    def inspect(self, record: ArrayLike) -> Inspection:
        """Return the intermediate measures of one record and the rows it affects. Takes about as long as `fit`."""
        points = self._validate_records(record if np.ndim(record) == 2 else np.asarray(record)[None])
        if len(points) != 1:
            raise ValueError(f"record must be a single row, got {len(points)} rows")
        return inspect_insertion(self.reference_, self._scale_points(points)[0])

    def inspect_row(self, row: int) -> PointProfile:
        """Return the fitted intermediate measures of training row number `row`."""
        self._check_is_fitted()
        point_indices = np.flatnonzero(self.reference_.source_rows == row)
        if not len(point_indices):
            raise ValueError(f"row must be a training row that does not duplicate an earlier one, got {row}")
        return compute_profiles(self.reference_, point_indices)[row]

    def _fit_points(self, points: Float64Array) -> Float64Array:
        self._validate_parameters()
        distinct_points = points[find_distinct_rows(points)]
        self.mean_ = distinct_points.mean(axis=0)
        deviation = distinct_points.std(axis=0)
        # Rounding gives a constant column a standard deviation near 1e-17, and dividing by it would amplify noise.
        is_varying = np.ptp(distinct_points, axis=0) > ROUNDING_TOLERANCE * np.abs(self.mean_)
        self.scale_ = np.where(is_varying & (deviation > MIN_DIFFERENCE), deviation, get_constant_scale(self.mean_))
        self.k_ = self._resolve_k(len(distinct_points))
        scaled_points = self._scale_points(points)
        self.reference_ = fit_reference(scaled_points, self.k_, self.alpha, self.scales, self.epsilon, self.n_jobs)
        scores = np.full(len(points), np.nan)
        scores[self.reference_.source_rows] = self.reference_.incdgof
        if (is_duplicate := np.isnan(scores)).any():
            scores[is_duplicate] = self._score_points(points[is_duplicate])
        return scores

    def _resolve_k(self, distinct_count: int) -> int:
        """Return `k` as a count. Like scikit-learn's LOF, reduce it with a warning if there are too few rows."""
        max_k = distinct_count - 2
        if max_k < 1:
            raise ValueError(f"X must have at least 3 distinct rows, got {distinct_count} sample(s)")
        k = int(self.k) if isinstance(self.k, Integral) else max(1, round(self.k * distinct_count))
        if k > max_k:
            message = f"k = {k} needs {k + 2} distinct rows and X has {distinct_count}, so k_ is {max_k}"
            warnings.warn(message, stacklevel=4)
        return min(k, max_k)

    def _score_points(self, points: Float64Array) -> Float64Array:
        return compute_measures(self.reference_, self._scale_points(points), self.n_jobs).incdgof

    def _scale_points(self, points: Float64Array) -> Float64Array:
        return _standardize_points(points, self.mean_, self.scale_)

    def _finish_loading(self) -> None:
        self.reference_ = restore_reference(get_stored_arrays(self.reference_))
        expected_shape = (self.n_features_in_,)
        if {self.mean_.shape, self.scale_.shape} != {expected_shape}:  # the kernels do not check bounds
            raise ValueError(
                f"mean_ and scale_ must have shape {expected_shape}, got {self.mean_.shape} and {self.scale_.shape}"
            )

    def _validate_parameters(self) -> None:
        if not isinstance(self.k, Real) or not (self.k >= 1 if isinstance(self.k, Integral) else 0 < self.k < 1):
            raise ValueError(f"k must be a positive integer or a fraction in (0, 1), got {self.k!r}")
        if not isinstance(self.scales, Integral) or not 1 <= self.scales <= MAX_SCALES:
            raise ValueError(f"scales must be an integer between 1 and {MAX_SCALES}, got {self.scales!r}")
        if self.n_jobs is not None and (not isinstance(self.n_jobs, Integral) or not self.n_jobs):
            raise ValueError(f"n_jobs must be a thread count, or -1 for one per core, got {self.n_jobs!r}")
        for name, value in (("alpha", self.alpha), ("epsilon", self.epsilon)):
            if not isinstance(value, Real) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive finite number, got {value!r}")


@kernel
def _standardize_points(points: Float64Array, mean: Float64Array, scale: Float64Array) -> Float64Array:
    """Return `(points - mean) / scale`. NumPy broadcasting would add 10% to the time to score one record."""
    scaled_points = np.empty(points.shape)
    for row in range(len(points)):
        for column in range(points.shape[1]):
            scaled_points[row, column] = (points[row, column] - mean[column]) / scale[column]
    return scaled_points
