"""The FOLOF estimator: cluster a batch, prune it by DOF, and score the candidates by weighted per-dimension LOF."""

from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from detectors.arrays import Float64Array, IndexArray, UInt8Array
from detectors.estimator import Detector
from detectors.folof.blocks import BLOCK_ROW_COUNT, split_into_blocks
from detectors.folof.clustering import FuzzyClustering, fit_clustering
from detectors.folof.covariances import ClusterCovariances, fit_covariances
from detectors.folof.densities import compute_joint_densities
from detectors.folof.fuzzy_c_means import choose_fuzziness
from detectors.folof.layouts import FOLOF_RECORD_LAYOUTS
from detectors.folof.lof import UnivariateLof, compute_univariate_lof, fit_univariate_lof
from detectors.folof.scaling import ColumnScaler, fit_scaler
from detectors.folof.statistics import compute_entropy_weights
from detectors.tiers import tiers

MAX_CLUSTERS = 10
QUANTILE_COUNT = 64  # these quantiles represent a column when k is a fraction
# In standard deviations. Without it, a value adjacent to many equal values would be an outlier.
MIN_REACHABILITY_DISTANCE = 0.5
MAX_CLUSTERING_Z_SCORE = 10.0  # clipping bounds the influence of one row on a centre


class Outliers(NamedTuple):
    """The top p rows, in descending order of score."""

    rows: IndexArray  # (p,) indices into the fitted batch
    scores: Float64Array  # (p,)
    tiers: UInt8Array  # (p,)
    dimension_factors: Float64Array  # (p, d)
    dimension_tiers: UInt8Array  # (p, d)


class FOLOF(Detector):
    """Scores each row of a batch. `FOLOF.paper()` is the published algorithm; the defaults rank more accurately.

    Args:
        k: The number of neighbours in each dimension, or a fraction of the rows.
        T: A row is a candidate if its DOF exceeds T times the average.
        clusters: The number of clusters; None selects it by the elbow rule.
        m: The fuzziness; None decreases it from 2 as the number of dimensions grows.
        small: A cluster below both this fraction of the rows and the mean cluster size is a group of outliers.
        shape: The weight, from 0 to 1, of the cluster covariances in DOF and in the factors.
        window: Take neighbours from the whole batch, not only from the candidates.
        graded: Score by the weighted LOF times DOF / AvgDOF. Otherwise the score is the LOF, and 0 for a pruned row.
        sample: Fit each stage on at most this many rows, then apply it to all.
        resolution: Each column's smallest meaningful difference; None estimates it from the data.
        contamination: The fraction of fitted rows that score above `threshold_`.
        random_state: The seed for sampling and clustering.

    Attributes:
        clusters_: Each row's cluster (n,).
        dof_: DOF / AvgDOF (n,).
        candidates_: The indices of the rows that were not pruned.
        weights_: The entropy weights (d,).
        factors_: Eq. 25 (n,). This and the next two attributes are NaN for a pruned row.
        dimension_factors_: Each dimension's LOF (n, d).
        dimension_densities_: Each dimension's reachability density (n, d).
    """

    RECORD_LAYOUTS = FOLOF_RECORD_LAYOUTS

    scaler_: ColumnScaler
    clustering_: FuzzyClustering
    covariances_: ClusterCovariances  # only if shape > 0
    value_lof_: UnivariateLof  # only if shape < 1
    residual_lof_: UnivariateLof  # only if shape > 0

    def __init__(
        self,
        k: float = 0.2,
        T: float = 1.0,
        *,
        clusters: int | None = None,
        m: float | None = None,
        small: float = 0.1,
        shape: float = 0.5,
        window: bool = True,
        graded: bool = True,
        sample: int | None = 4096,
        resolution: ArrayLike | None = None,
        contamination: float = 0.1,
        random_state: int = 0,
    ) -> None:
        self.k = k
        self.T = T
        self.clusters = clusters
        self.m = m
        self.small = small
        self.shape = shape
        self.window = window
        self.graded = graded
        self.sample = sample
        self.resolution = resolution
        self.contamination = contamination
        self.random_state = random_state

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """Return the published algorithm, with the parameters of the paper's experiments except for `overrides`."""
        detector = cls(k=5, m=2.0, small=1.0, shape=0.0, window=False, graded=False, sample=None)
        return detector.set_params(**overrides)

    @property
    def costs_(self) -> Float64Array:
        """The elbow curve: Eq. 7 for 1, 2, ... clusters. It has one value if `clusters` is set."""
        return self.clustering_.costs

    @property
    def centres_(self) -> Float64Array:
        """The centres (c, d) at the elbow, in input units."""
        return self.clustering_.centres * self.scaler_.scales + self.scaler_.means

    def top(self, p: int | None = None, levels: int = 3) -> Outliers:
        """Return the p top-scoring candidates (default all), with `levels` Golden Section tiers over their range."""
        self._check_is_fitted()
        if p is not None and p < 1:
            raise ValueError(f"p must be at least 1, got {p!r}")
        rows = self.candidates_[np.argsort(-self.decision_scores_[self.candidates_], kind="stable")[:p]]
        scores = np.column_stack([self.decision_scores_[rows], self.dimension_factors_[rows]])
        score_tiers = np.zeros(scores.shape, np.uint8)
        for column, values in enumerate(scores.T if len(rows) else ()):
            score_tiers[:, column] = tiers(values, values.min(), values.max(), levels)
        return Outliers(rows, scores[:, 0], score_tiers[:, 0], scores[:, 1:], score_tiers[:, 1:])

    def densities(self, k: int = 5) -> Float64Array:
        """Return each row's multivariate reachability density (n,) among the candidates, or NaN if it is pruned."""
        self._check_is_fitted()
        densities = np.full(len(self.dof_), np.nan)
        scaled_points = self.scaler_.transform(self.candidate_points_)
        densities[self.candidates_] = compute_joint_densities(scaled_points, k, self.scaler_.resolutions.min())
        return densities

    def compute_scores_and_dof(self, points: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the scores (n,) and DOF / AvgDOF (n,) of new `points` (n, d). The caller ensures they are finite."""
        euclidean_dof, mahalanobis_dof, labels = self._compute_dof_components(points)
        dof, candidates = self._prune_rows(euclidean_dof, mahalanobis_dof, labels)
        dimension_factors, _ = self._compute_dimension_factors(points, labels, candidates)
        return self._combine_scores(dof, dimension_factors @ self.weights_), dof

    def _fit_points(self, points: Float64Array) -> Float64Array:
        self._validate_parameters(points.shape[1])
        rng = np.random.default_rng(self.random_state)
        sample_rows = rng.choice(len(points), min(len(points), self.sample or len(points)), replace=False)
        resolutions = None if self.resolution is None else np.asarray(self.resolution, np.float64)
        self.scaler_ = fit_scaler(points, self.graded, resolutions)
        scaled_sample = self.scaler_.transform(points[sample_rows])
        self._fit_clustering(scaled_sample, rng)
        leave_one_out_dof = self._fit_covariances(scaled_sample) if self.shape else 0.0

        euclidean_dof, mahalanobis_dof, labels = self._compute_dof_components(points)
        mahalanobis_dof[sample_rows] = leave_one_out_dof
        self.dof_, self.candidates_ = self._prune_rows(euclidean_dof, mahalanobis_dof, labels)
        self.candidate_points_ = points[self.candidates_]

        is_k_count = isinstance(self.k, Integral)
        neighbour_rows = (slice(None) if is_k_count else sample_rows) if self.window else self.candidates_
        self._fit_weighted_lof(self.scaler_.transform(points[neighbour_rows]), labels[neighbour_rows])
        self.dimension_factors_, self.dimension_densities_ = self._compute_dimension_factors(
            points, labels, self.candidates_, exclude_self=is_k_count
        )
        self.factors_ = self.dimension_factors_ @ self.weights_  # Eq. 25
        # `labels` may number only the large clusters, which have covariances, so assign to all clusters here.
        self.clusters_ = np.concatenate(
            [self.clustering_.assign_clusters(self.scaler_.transform(block)) for block in split_into_blocks(points)]
        )
        return self._combine_scores(self.dof_, self.factors_)

    def _score_points(self, points: Float64Array) -> Float64Array:
        return self.compute_scores_and_dof(points)[0]

    def _fit_clustering(self, scaled_sample: Float64Array, rng: np.random.Generator) -> None:
        if self.sample:  # centres need far fewer rows than covariances
            row_count = max(self.sample // 4, 1)
            scaled_sample = scaled_sample[:row_count].clip(-MAX_CLUSTERING_Z_SCORE, MAX_CLUSTERING_Z_SCORE)
        cluster_counts = range(self.clusters or 1, (self.clusters or min(MAX_CLUSTERS, len(scaled_sample))) + 1)
        m = self.m or choose_fuzziness(scaled_sample.shape[1])
        self.clustering_ = fit_clustering(scaled_sample, cluster_counts, m, self.small, rng)

    def _fit_covariances(self, scaled_sample: Float64Array) -> Float64Array:
        """Set `covariances_`, and return the sample's leave-one-out DOF / AvgDOF."""
        partitions = self.clustering_.assign_large_clusters(scaled_sample)
        initial_dof = self.clustering_.compute_robust_dof(scaled_sample)
        self.covariances_, leave_one_out_dof = fit_covariances(
            scaled_sample, partitions, initial_dof, self.small, self.scaler_.resolutions
        )
        return leave_one_out_dof

    def _compute_dof_components(self, points: Float64Array) -> tuple[Float64Array, Float64Array, IndexArray]:
        """Return each row's DOF / AvgDOF by Euclidean distance and by Mahalanobis distance, and its cluster label."""
        euclidean_dof = np.zeros(len(points))
        mahalanobis_dof = np.zeros(len(points))
        labels = np.zeros(len(points), np.intp)
        compute_dof = self.clustering_.compute_robust_dof if self.graded else self.clustering_.compute_paper_dof
        for start in range(0, len(points), BLOCK_ROW_COUNT):
            rows = slice(start, start + BLOCK_ROW_COUNT)
            scaled_points = self.scaler_.transform(points[rows])
            if self.shape < 1:
                euclidean_dof[rows] = compute_dof(scaled_points)
            if self.shape:
                mahalanobis_dof[rows], labels[rows] = self.covariances_.compute_dof(scaled_points)
            else:
                labels[rows] = self.clustering_.assign_clusters(scaled_points)
        return euclidean_dof, mahalanobis_dof, labels

    def _prune_rows(
        self, euclidean_dof: Float64Array, mahalanobis_dof: Float64Array, labels: IndexArray
    ) -> tuple[Float64Array, IndexArray]:
        """Algorithm 1: return each row's DOF / AvgDOF, and the indices of the candidates."""
        dof = (1 - self.shape) * euclidean_dof + self.shape * mahalanobis_dof
        # If shape > 0, every label is a large cluster, because small clusters have no covariance.
        is_in_small_cluster = False if self.shape else self.clustering_.is_small[labels]
        return dof, np.flatnonzero((dof > self.T) | is_in_small_cluster)

    def _fit_weighted_lof(self, scaled_points: Float64Array, labels: IndexArray) -> None:
        """Algorithm 2: fit the entropy weights (steps 1 to 3) and the LOF models for step 4."""
        if not len(scaled_points):
            scaled_points = self.clustering_.centres[:1]
            labels = np.zeros(1, np.intp)
        self.weights_ = compute_entropy_weights(scaled_points)
        if self.shape < 1:
            min_distances = np.maximum(self.scaler_.resolutions, MIN_REACHABILITY_DISTANCE * self.graded)
            self.value_lof_ = self._fit_lof(scaled_points, min_distances)
        if self.shape:
            residuals = self.covariances_.compute_residuals(scaled_points, labels)
            self.residual_lof_ = self._fit_lof(residuals, np.full(residuals.shape[1], MIN_REACHABILITY_DISTANCE))

    def _fit_lof(self, points: Float64Array, min_distances: Float64Array) -> UnivariateLof:
        if isinstance(self.k, Integral):
            return fit_univariate_lof(points, int(self.k), min_distances)
        quantile_count = min(QUANTILE_COUNT, len(points))
        ranks = ((np.arange(quantile_count) + 0.5) * len(points) / quantile_count).astype(np.intp)
        quantiles = np.sort(points.T, axis=1)[:, ranks].T
        return fit_univariate_lof(quantiles, max(round(self.k * quantile_count), 1), min_distances)

    def _compute_dimension_factors(
        self, points: Float64Array, labels: IndexArray, candidates: IndexArray, exclude_self: bool = False
    ) -> tuple[Float64Array, Float64Array]:
        """Return the factors (n, d) and reachability densities (n, d), which are NaN except for `candidates`."""
        results = np.full((2, *points.shape), np.nan)
        for rows in split_into_blocks(candidates):
            scaled_points = self.scaler_.transform(points[rows])
            terms = []
            if self.shape < 1:
                terms.append((1 - self.shape) * compute_univariate_lof(self.value_lof_, scaled_points, exclude_self))
            if self.shape:
                residuals = self.covariances_.compute_residuals(scaled_points, labels[rows])
                terms.append(self.shape * compute_univariate_lof(self.residual_lof_, residuals, exclude_self))
            results[:, rows] = sum(terms)
        return results[0], results[1]

    def _combine_scores(self, dof: Float64Array, factors: Float64Array) -> Float64Array:
        return dof * np.fmax(factors, 1) if self.graded else np.nan_to_num(factors)

    def _validate_parameters(self, dimension_count: int) -> None:
        resolutions = np.ones(dimension_count) if self.resolution is None else np.asarray(self.resolution, np.float64)
        is_valid_k = self.k >= 1 if isinstance(self.k, Integral) else 0 < self.k < 1
        is_valid_resolution = resolutions.shape == (dimension_count,) and (resolutions > 0).all()
        for name, is_valid, expected in (
            ("k", is_valid_k, "a positive integer or a fraction in (0, 1)"),
            ("T", self.T >= 0, "at least 0"),
            ("clusters", self.clusters is None or self.clusters >= 1, "at least 1"),
            ("m", self.m is None or self.m > 1, "greater than 1"),
            ("small", 0 <= self.small <= 1, "between 0 and 1"),
            ("shape", 0 <= self.shape <= 1, "between 0 and 1"),
            ("sample", self.sample is None or self.sample >= 1, "at least 1"),
            ("resolution", is_valid_resolution, f"{dimension_count} positive numbers, one per column"),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")
