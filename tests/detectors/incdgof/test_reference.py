import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.incdgof.reference import compute_measures, fit_reference, get_stored_arrays, restore_reference
from tests.support.incdgof_oracle import drop_duplicate_rows, evaluate_points, evaluate_with_record
from tests.support.point_sets import DISTRIBUTIONS, generate_points


@given(
    distribution=st.sampled_from(DISTRIBUTIONS),
    row_count=st.integers(12, 110),
    column_count=st.sampled_from([1, 2, 3, 8, 11, 19]),
    k=st.integers(1, 12),
    alpha=st.sampled_from([0.1, 0.5, 2.0]),
    scales=st.integers(1, 4),
    seed=st.integers(0, 2**32),
)
def test_compute_measures_matches_oracle(distribution, row_count, column_count, k, alpha, scales, seed):
    points, records = generate_points(distribution, row_count, column_count, seed)
    distinct_points = drop_duplicate_rows(points)
    k = min(k, len(distinct_points) - 2)
    reference = fit_reference(points, k, alpha, scales)
    fitted = evaluate_points(distinct_points, k, alpha, scales)
    measures = compute_measures(reference, records)

    np.testing.assert_allclose(reference.incdgof[np.argsort(reference.source_rows)], fitted.incdgof, rtol=1e-6)
    for index, record in enumerate(records):
        expected, row = evaluate_with_record(distinct_points, record, k, fitted, alpha=alpha, scales=scales)
        neighbours = expected.neighbourhoods[row]
        assert measures.incdgof[index] == pytest.approx(expected.incdgof[row], rel=1e-6)
        assert measures.dist_k[index] == pytest.approx(expected.dist_k[row], rel=1e-8)
        assert measures.neighbours_dist_k[index] == pytest.approx(fitted.dist_k[neighbours].mean(), rel=1e-8)
        np.testing.assert_array_equal(reference.points[measures.neighbours[index]], distinct_points[neighbours[:k]])


@pytest.mark.parametrize(("distribution", "column_count"), [("mixed_variance", 3), ("grid", 4), ("gaussian", 20)])
def test_compute_measures_matches_oracle_in_large_tree(distribution, column_count):
    points, records = generate_points(distribution, 1100, column_count, seed=1)
    records = records[::4]
    distinct_points = drop_duplicate_rows(points)
    fitted = evaluate_points(distinct_points, 20)
    results = [evaluate_with_record(distinct_points, record, 20, fitted) for record in records]
    factors = compute_measures(fit_reference(points, 20), records).incdgof
    np.testing.assert_allclose(factors, [result.incdgof[row] for result, row in results], rtol=1e-6)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_measures_are_bit_identical_for_any_batch_size_and_thread_count(distribution):
    points, records = np.split(generate_points(distribution, 3000, 5, seed=2)[0], [2000])
    reference = fit_reference(points, 20)
    expected = compute_measures(reference, records)
    for size in (1, 7):
        batches = [compute_measures(reference, records[start : start + size]) for start in range(0, len(records), size)]
        np.testing.assert_equal([np.concatenate(arrays) for arrays in zip(*batches, strict=True)], list(expected))
    threaded = compute_measures(fit_reference(points, 20, n_jobs=3), records, n_jobs=3)
    np.testing.assert_equal(tuple(threaded), tuple(expected))


@pytest.mark.parametrize("column_count", [6, 10])
def test_measures_are_bit_identical_after_distance_cache_eviction(column_count):
    points, records = np.split(generate_points("gaussian", 16_000, column_count, seed=3)[0], [12_000])
    reference = fit_reference(points, 20)
    expected = [compute_measures(reference, record[None]).incdgof[0] for record in records]
    np.testing.assert_array_equal(compute_measures(reference, records).incdgof, expected)


def test_compute_measures_does_not_mutate_reference():
    points, records = generate_points("grid", 300, 4, seed=3)
    reference = fit_reference(points, 10)
    snapshot = pickle.dumps(reference)
    compute_measures(reference, records)
    assert pickle.dumps(reference) == snapshot


def test_non_finite_record_gets_nan_without_affecting_others():
    points, records = generate_points("gaussian", 100, 3, seed=4)
    reference = fit_reference(points, 5)
    expected = compute_measures(reference, records).incdgof
    expected[[1, 4]] = np.nan
    records[1, 0] = np.nan
    records[4, 2] = -np.inf
    np.testing.assert_array_equal(compute_measures(reference, records).incdgof, expected)
    assert np.isnan(compute_measures(reference, np.full((3, 3), np.nan)).dist_k).all()


@pytest.mark.parametrize("magnitude", [1e6, 1e12, 1e25, 1e60, 1e200, 1e308])
def test_extreme_record_has_finite_factor(magnitude):
    reference = fit_reference(generate_points("gaussian", 500, 8, seed=5)[0], 20)
    measures = compute_measures(reference, np.vstack([np.eye(8)[:1], -np.ones(8)]) * magnitude)
    assert np.isfinite(measures.incdgof).all()
    assert (measures.dist_k > magnitude / 2).all()


def test_fit_reference_rejects_too_few_distinct_rows():
    with pytest.raises(ValueError, match="needs 7 distinct rows; there are 6"):
        fit_reference(np.tile(np.eye(6), (10, 1)), 5)


def test_typical_reference_is_under_800_kilobytes():
    reference = fit_reference(generate_points("gaussian", 4096, 8, seed=6)[0], 20)
    assert sum(array.nbytes for array in reference) < 800_000


@pytest.mark.parametrize("column_count", [3, 20])
def test_stored_arrays_round_trip(column_count):
    reference = fit_reference(generate_points("grid", 300, column_count, seed=7)[0], 10)
    np.testing.assert_equal(tuple(restore_reference(get_stored_arrays(reference))), tuple(reference))


def make_element_setter(index, value):
    def set_element(array):
        array.flat[index] = value
        return array

    return set_element


@pytest.mark.parametrize(
    ("key", "corrupt"),
    [
        *((key, lambda array: array[:-1]) for key in ("points", "splits", "constants", "starts", "series", "dd")),
        ("points", make_element_setter(5, np.nan)),
        ("points", lambda array: array.astype(np.float32)),
        ("splits", make_element_setter(2, 3)),
        ("constants", make_element_setter(0, 0)),
        ("constants", make_element_setter(1, 1000)),
        ("starts", make_element_setter(7, 0)),
        ("series", make_element_setter(9, 100)),
        ("distances", lambda array: np.ones(3)),
    ],
)
def test_restore_reference_rejects_inconsistent_arrays(key, corrupt):
    arrays = get_stored_arrays(fit_reference(generate_points("gaussian", 100, 3, seed=8)[0], 5))
    with pytest.raises(ValueError, match="reference"):
        restore_reference(arrays | {key: corrupt(arrays[key].copy())})
