"""The standard detectors that plantwatch is compared with, and the causal smoothing filters that they may use."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from scipy.signal import lfilter
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
lazy from river.anomaly import HalfSpaceTrees

from benchmarks.plants import LabelledAsset
from worker.readings import Float64Array

type ScoreFunction = Callable[[Float64Array], Float64Array]  # (rows, sensors) to (rows,)
type FitFunction = Callable[[Float64Array], ScoreFunction]  # takes the reference rows
type Detector = Callable[[LabelledAsset], list[Float64Array]]  # returns the scores of each run
type Filter = Callable[[Float64Array], Float64Array]  # keeps the shape, and reads no later row

REFERENCE_ROW_COUNT = 4096
MIN_STD = 1e-9  # a sensor with a lower standard deviation is constant
MIN_SCORE = 1e-9  # keeps the logarithm finite
WHITENING_RIDGE = 0.01


def compute_trailing_mean(scores: Float64Array, window_length: int) -> Float64Array:
    """Return the mean of the last `window_length` of `scores` (rows,), or of all so far where there are fewer."""
    sums = np.convolve(scores, np.ones(window_length))[: len(scores)]
    return sums / np.minimum(np.arange(1, len(scores) + 1), window_length)


def compute_exponential_mean(values: Float64Array, span: int) -> Float64Array:
    """Return the exponentially weighted mean along axis 0, with alpha = 2 / (span + 1) and weights that sum to 1."""
    denominator = [1, 2 / (span + 1) - 1]
    return lfilter([1], denominator, values, axis=0) / lfilter([1], denominator, np.ones_like(values), axis=0)


def compute_exponential_geometric_mean(scores: Float64Array, span: int) -> Float64Array:
    """Return the exponentially weighted geometric mean, which forgets an extreme score sooner than the arithmetic."""
    return np.exp(compute_exponential_mean(np.log(np.maximum(scores, MIN_SCORE)), span))


def create_peer_detector(fit: FitFunction, filter_values: Filter = np.asarray) -> Detector:
    """The peer gets z-scores of the filtered values, and as many rows of the history as plantwatch's reference."""

    def score_runs(asset: LabelledAsset) -> list[Float64Array]:
        history = filter_values(asset.history.values)
        mean = history.mean(0)
        std = np.where(history.std(0) > MIN_STD, history.std(0), 1)
        reference_rows = np.unique(np.linspace(0, len(history) - 1, REFERENCE_ROW_COUNT).astype(int))
        score = fit((history[reference_rows] - mean) / std)
        return [score((filter_values(run.readings.values) - mean) / std) for run in asset.runs]

    return score_runs


def fit_isolation_forest(reference: Float64Array) -> ScoreFunction:
    forest = IsolationForest(random_state=0).fit(reference)
    return lambda values: -forest.score_samples(values)


def fit_lof(reference: Float64Array) -> ScoreFunction:
    lof = LocalOutlierFactor(20, novelty=True, algorithm="brute").fit(reference)
    return lambda values: -lof.score_samples(values)


def fit_neighbour_distance(reference: Float64Array) -> ScoreFunction:
    index = NearestNeighbors(n_neighbors=10, algorithm="brute").fit(reference)
    return lambda values: index.kneighbors(values)[0].mean(1)


def fit_whitened_neighbour_distance(reference: Float64Array) -> ScoreFunction:
    """The score is the mean Mahalanobis distance to 10 neighbours, under the covariance plus WHITENING_RIDGE."""
    covariance = np.cov(reference, rowvar=False) + WHITENING_RIDGE * np.eye(reference.shape[1])
    whitening = np.linalg.cholesky(np.linalg.inv(covariance))
    score = fit_neighbour_distance(reference @ whitening)
    return lambda values: score(values @ whitening)


def fit_fixed_limits(reference: Float64Array) -> ScoreFunction:
    """The score is the largest absolute z-score of a sensor. The values are z-scores already, so nothing is fitted."""
    return lambda values: np.abs(values).max(1)


def fit_pca(reference: Float64Array) -> ScoreFunction:
    """The score is T² plus Q, each divided by its 99th percentile, with components for 90% of the variance."""
    pca = PCA(0.9).fit(reference)

    def compute_statistics(values: Float64Array) -> Float64Array:
        projected = pca.transform(values)
        t_squared = (projected**2 / pca.explained_variance_).sum(1)
        q_statistic = ((values - pca.inverse_transform(projected)) ** 2).sum(1)
        return np.array([t_squared, q_statistic])

    limits = np.maximum(np.quantile(compute_statistics(reference), 0.99, axis=1, keepdims=True), 1e-9)
    return lambda values: (compute_statistics(values) / limits).sum(0)


def fit_half_space_trees(reference: Float64Array) -> ScoreFunction:
    """The trees are not updated while scoring, so that they do not learn a persistent fault as normal."""
    minimum = reference.min(0)
    value_range = np.maximum(np.ptp(reference, axis=0), 1e-9)

    def convert_rows(values: Float64Array) -> Iterator[dict[int, float]]:
        return (dict(enumerate(row)) for row in ((values - minimum) / value_range).tolist())

    trees = HalfSpaceTrees(window_size=len(reference), seed=0)
    for row in convert_rows(reference):
        trees.learn_one(row)
    return lambda values: np.array([trees.score_one(row) for row in convert_rows(values)])


READING_FILTERS: Mapping[str, Filter] = {"none": np.asarray, "EWMA, span 5": partial(compute_exponential_mean, span=5)}
SCORE_FILTERS: Mapping[str, Filter] = {
    "none": np.asarray,
    "trailing mean of 10": partial(compute_trailing_mean, window_length=10),
    "EWMA, span 10": partial(compute_exponential_mean, span=10),
    # The filter that plantwatch applies to its neighbour distance: a time constant of 20 readings.
    "geometric EWMA, span 39": partial(compute_exponential_geometric_mean, span=39),
}
PEERS: Mapping[str, FitFunction] = {
    "Half-Space Trees": fit_half_space_trees,
    "Isolation Forest": fit_isolation_forest,
    "Fixed limits (largest z-score)": fit_fixed_limits,
    "LOF, k = 20": fit_lof,
    "Mean distance to 10 neighbours": fit_neighbour_distance,
    "PCA, T² + Q": fit_pca,
    "Whitened distance to 10 neighbours": fit_whitened_neighbour_distance,
}
