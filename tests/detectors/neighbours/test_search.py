import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.neighbours.search import find_nearest
from detectors.neighbours.tree import build_tree, is_quantized
from tests.support.incdgof_oracle import argsort_with_ties
from tests.support.point_sets import DISTRIBUTIONS, generate_points


def assert_matches_brute_force(points, queries, k):
    tree = build_tree(points)
    distances, indices = find_nearest(tree, queries, k)
    for query, actual_distances, rows in zip(queries, distances, tree.source_rows[indices], strict=True):
        expected_distances = np.linalg.norm(points - query, axis=1)
        np.testing.assert_array_equal(rows, argsort_with_ties(expected_distances, k))
        np.testing.assert_allclose(actual_distances, expected_distances[rows], rtol=1e-14)


@given(
    distribution=st.sampled_from(DISTRIBUTIONS),
    row_count=st.integers(8, 3000),
    column_count=st.integers(1, 70),
    k=st.integers(1, 300),
    scale=st.sampled_from([1e-130, 1e-30, 1, 1e60]),
    seed=st.integers(0, 2**32),
)
def test_find_nearest_matches_brute_force(distribution, row_count, column_count, k, scale, seed):
    points, queries = generate_points(distribution, row_count, column_count, seed)
    assert_matches_brute_force(points * scale, queries * scale, min(k, row_count))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_find_nearest_matches_brute_force_in_large_tree(distribution):
    assert_matches_brute_force(*generate_points(distribution, 20_000, 6, seed=0), 30)


def test_find_nearest_orders_distances_below_float32_precision():
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(2000, 8))
    radii = 1 + 3e-9 * rng.permutation(2000)
    points = directions * (radii / np.linalg.norm(directions, axis=1))[:, None]
    assert_matches_brute_force(points, np.zeros((1, 8)), 20)


@pytest.mark.parametrize("column_count", [8, 33])
@pytest.mark.parametrize("query_norm", [0, 1e-25, 3, 1e4, 1e19, 1e60])
def test_quantized_search_orders_distances_below_its_resolution(column_count, query_norm):
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(2009, column_count))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    queries = query_norm * directions[2000:]
    centre = queries[0] if query_norm < 10 else 0
    points = centre + directions[:2000] * (1 + 1e-7 * rng.permutation(2000))[:, None]
    points = np.vstack([points, rng.normal(20, 9, (2100, column_count))])
    assert is_quantized(build_tree(points))
    assert_matches_brute_force(points, queries, 20)


def test_tight_clusters_are_not_quantized():
    points, _ = generate_points("large_offset", 2000, 20, seed=0)
    points[::4] *= -1
    assert not is_quantized(build_tree(points))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e120])
def test_build_tree_rejects_non_finite_or_huge_points(value):
    with pytest.raises(ValueError, match="must be finite"):
        build_tree(np.array([[0.0], [value]]))
