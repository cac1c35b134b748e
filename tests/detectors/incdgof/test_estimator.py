import json

import numpy as np
import pytest

from detectors import IncDGOF
from detectors.incdgof.inspection import RECORD_ROW
from tests.support.incdgof_oracle import drop_duplicate_rows, evaluate_points, evaluate_with_record
from tests.support.point_sets import generate_points

TRAINING_POINTS, RECORDS = generate_points("gaussian", 200, 3, seed=0)


def test_scores_match_test_vectors(shared_directory):
    for case in json.loads((shared_directory / "vectors" / "incdgof.json").read_text()):
        detector = IncDGOF(case["k"], case["alpha"], case["scales"]).fit(case["train"])
        np.testing.assert_allclose(detector.decision_function(case["records"]), case["incdgof"], rtol=1e-6)
        np.testing.assert_allclose(detector.measures(case["records"]).dist_k, case["dist_k"], rtol=1e-6)
        assert (detector.dist_min_, detector.dist_max_) == pytest.approx((case["dist_min"], case["dist_max"]))


@pytest.mark.parametrize("parameters", [{}, {"alpha": 0.9}, {"scales": 3}, {"epsilon": 0.5}])
def test_scores_match_oracle_on_deduplicated_standardized_rows(parameters):
    detector = IncDGOF(7, **parameters).fit(np.vstack([TRAINING_POINTS, *[TRAINING_POINTS[:1]] * 50]) * 30 + 5)
    mean = TRAINING_POINTS.mean(axis=0)
    deviation = TRAINING_POINTS.std(axis=0)
    points = (TRAINING_POINTS - mean) / deviation
    fitted = evaluate_points(points, 7, **parameters)
    results = [evaluate_with_record(points, record, 7, fitted, **parameters) for record in (RECORDS - mean) / deviation]
    expected = [result.incdgof[row] for result, row in results]
    np.testing.assert_allclose(detector.decision_function(RECORDS * 30 + 5), expected, rtol=1e-6)
    np.testing.assert_allclose(detector.decision_scores_, [*fitted.incdgof, *[fitted.incdgof[0]] * 50], rtol=1e-6)


def test_fractional_k_is_relative_to_distinct_rows():
    detector = IncDGOF(0.05).fit(np.vstack([TRAINING_POINTS, TRAINING_POINTS]))
    assert detector.k_ == 10
    np.testing.assert_array_equal(detector.decision_scores_[:200], IncDGOF(10).fit(TRAINING_POINTS).decision_scores_)


@pytest.mark.parametrize(
    "parameters",
    [{"k": "5"}, {"alpha": 0}, {"alpha": np.nan}, {"scales": 0}, {"scales": 1.5}, {"epsilon": -1}, {"n_jobs": 0}],
)
def test_fit_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=f"^{next(iter(parameters))} must be"):
        IncDGOF(**parameters).fit(TRAINING_POINTS)


def test_measures_returns_neighbours_as_training_rows():
    points = np.array([[0.0], [0], [10], [1], [3], [7]])
    assert IncDGOF(3).fit(points).measures([[2.4]]).neighbours.tolist() == [[4, 3, 0]]


def test_tied_neighbours_are_included_in_training_order_up_to_twice_k():
    unit_vectors = np.vstack([np.eye(3), -np.eye(3)])
    points = np.vstack([unit_vectors * 5, unit_vectors])
    assert IncDGOF(4).fit(points).inspect([0, 0, 0]).record.neighbours.tolist() == [6, 7, 8, 9, 10, 11]
    assert IncDGOF(2).fit(points).inspect([0, 0, 0]).record.neighbours.tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(("distribution", "column_count"), [("gaussian", 3), ("grid", 3), ("mixed_variance", 12)])
def test_inspect_reports_exactly_the_affected_points(distribution, column_count):
    points, records = generate_points(distribution, 150, column_count, seed=1)
    points = drop_duplicate_rows(points)
    detector = IncDGOF(5).fit(points)
    scaled_points = (points - detector.mean_) / detector.scale_
    fitted = evaluate_points(scaled_points, 5)
    for record in records[:6] + 0.05:
        scaled_record = (record - detector.mean_) / detector.scale_
        expected, record_row = evaluate_with_record(scaled_points, scaled_record, 5, fitted)
        neighbourhoods = expected.neighbourhoods
        record_profile, first_order, second_order = detector.inspect(record)

        assert record_profile.incdgof == pytest.approx(detector.decision_function([record])[0])
        assert set(np.flatnonzero(~np.isclose(expected.dd[:-1], fitted.dd, rtol=1e-12, atol=0))) <= set(first_order)
        assert all(record_row in (*neighbourhoods[row], expected.next_nearest[row]) for row in first_order)
        dependent_rows = {row for row in range(record_row) if set(neighbourhoods[row]) & set(first_order)}
        assert set(second_order) == dependent_rows - set(first_order)
        for row, profile in {record_row: record_profile, **first_order, **second_order}.items():
            expected_neighbours = np.where(neighbourhoods[row] == record_row, RECORD_ROW, neighbourhoods[row])
            assert profile.neighbours.tolist() == expected_neighbours.tolist()
            for name in ("dist_k", "sigma", "dd", "ddf", "incdgof"):
                assert getattr(profile, name) == pytest.approx(getattr(expected, name)[row], rel=1e-6)


def test_inspect_row_satisfies_equations_4_to_6():
    profile = IncDGOF(5).fit(TRAINING_POINTS).inspect_row(17)
    kernel_distances = np.sqrt(2 - 2 * np.exp(-((profile.distances / profile.sigma) ** 2)))
    np.testing.assert_allclose(profile.kernel_distances, kernel_distances)
    np.testing.assert_allclose(profile.dynamic_distances, np.cumsum(kernel_distances))
    np.testing.assert_allclose(profile.densities, np.arange(2, 8) / np.cumsum(profile.dynamic_distances))


def test_duplicate_of_training_row_affects_no_points():
    detector = IncDGOF(5).fit(TRAINING_POINTS)
    record_profile, first_order, second_order = detector.inspect(TRAINING_POINTS[17])
    assert record_profile.incdgof == detector.decision_scores_[17]
    assert first_order == second_order == {}


def test_scores_match_refit_with_32_bit_indices():
    points, records = generate_points("gaussian", 66_000, 3, seed=2)
    detector = IncDGOF(5).fit(points)
    high_index_record = points[detector.reference_.source_rows[-1]] + 0.01  # its neighbours' indices exceed 16 bits
    queries = [high_index_record, records[0]]
    expected = [detector.inspect(query).record.incdgof for query in queries]
    np.testing.assert_allclose(detector.decision_function(queries), expected, rtol=1e-9)
