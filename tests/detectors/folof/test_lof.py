import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import LocalOutlierFactor

from detectors.folof.lof import compute_univariate_lof, fit_univariate_lof


def compute_brute_force_lof(values, k, min_distance):
    """Eq. 1 to 3, including every neighbour tied at the k-distance."""
    distances = np.abs(values[:, None] - values) + np.diag(np.full(len(values), np.inf))
    k_distances = np.sort(distances, axis=1)[:, k - 1]
    is_neighbour = distances <= k_distances[:, None]
    reachability = np.where(is_neighbour, np.maximum(distances, np.maximum(k_distances, min_distance)), 0)
    densities = is_neighbour.sum(axis=1) / reachability.sum(axis=1)
    return is_neighbour @ densities / is_neighbour.sum(axis=1) / densities


@given(st.integers(0, 999), st.integers(2, 20))
def test_lof_matches_scikit_learn_without_ties(seed, k):
    points, queries = np.random.default_rng(seed).normal(size=(2, 60, 1))
    lof = fit_univariate_lof(points, k, np.array([1e-12]))
    sklearn_lof = LocalOutlierFactor(k, novelty=True).fit(points)
    training_factors = compute_univariate_lof(lof, points, exclude_self=True)[0, :, 0]
    query_factors = compute_univariate_lof(lof, queries)[0, :, 0]
    assert training_factors == pytest.approx(-sklearn_lof.negative_outlier_factor_, rel=1e-4)
    assert query_factors == pytest.approx(-sklearn_lof.score_samples(queries), rel=1e-4)


@given(st.lists(st.integers(0, 12), min_size=6, max_size=40), st.integers(1, 5))
def test_lof_includes_all_ties_and_applies_min_distance(values, k):
    column = np.array(values, float)[:, None]
    lof = fit_univariate_lof(column, k, np.array([1.0]))
    factors = compute_univariate_lof(lof, column, exclude_self=True)[0, :, 0]
    assert factors == pytest.approx(compute_brute_force_lof(column[:, 0], k, 1.0))
