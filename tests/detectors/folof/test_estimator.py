import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_digits
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor

from detectors import FOLOF
from detectors.measures import auc

# The paper's Table 1: the DOF of points 1 to 70.
TABLE_1 = """
4.726 4.579 0.631 4.468 3.692 35.055 63.936 8.975 8.851 5.213 2.149 2.001 7.995 0.715 0.688 3.109 0.915 5.881 43.698
7.492 3.823 1.407 1.590 6.985 9.099 7.094 1.405 3.787 1.484 21.370 3.693 2.295 4.876 7.969 5.696 7.416 8.869 8.057
2.667 42.641 5.522 0.482 0.127 2.187 44.931 2.159 0.220 3.653 4.475 4.674 1.698 28.250 7.473 2.370 2.490 1.745 6.307
32.451 0.973 9.933 3.815 1.009 3.673 2.124 6.787 1.571 5.243 5.581 53.352 39.205
"""


def make_blobs(centres, row_count, seed=0):
    centres = np.array(centres, float)
    noise = np.random.default_rng(seed).normal(size=(row_count, centres.shape[1]))
    return centres[np.arange(row_count) % len(centres)] + noise


def get_top_rows(detector, count):
    return set(np.argsort(-detector.decision_scores_)[:count])


def test_table_1_gives_published_candidates():
    distances = np.sqrt(np.array(TABLE_1.split(), float))
    mirrored = np.r_[distances, -distances][:, None]  # so that each point's DOF from the one centre is the table's
    candidates = FOLOF.paper(clusters=1).fit(mirrored).candidates_
    assert list(candidates[candidates < 70] + 1) == [6, 7, 19, 30, 40, 45, 52, 58, 60, 69, 70]


def test_dof_equals_objective_decrease_on_row_removal():
    points = make_blobs([[0, 0], [9, 0], [4, 8]], 90)
    detector = FOLOF.paper().fit(points)
    squared_distances = (((points[:, None] - detector.centres_) / points.std(axis=0)) ** 2).sum(axis=2)
    memberships = 1 / squared_distances / (1 / squared_distances).sum(axis=1, keepdims=True)
    terms = memberships**2 * squared_distances
    decreases = np.array([terms.sum() - np.delete(terms, row, axis=0).sum() for row in range(90)])
    assert detector.dof_ == pytest.approx(decreases / decreases.mean())


def test_paper_variant_keeps_below_average_cluster_as_candidates():
    points = np.r_[make_blobs([[0, 0]], 70), make_blobs([[20, 20]], 30)]
    assert set(range(70, 100)) <= set(FOLOF.paper().fit(points).candidates_)


def test_paper_variant_score_is_entropy_weighted_lof_among_candidates():
    points = np.random.default_rng(0).lognormal(size=(200, 3))
    detector = FOLOF.paper(resolution=[1e-12] * 3).fit(points)
    candidates = points[detector.candidates_]
    factors = np.transpose(
        [-LocalOutlierFactor(5).fit(column[:, None]).negative_outlier_factor_ for column in candidates.T]
    )
    shifted = (candidates - candidates.min(axis=0)) / candidates.std(axis=0) + 1
    proportions = shifted / shifted.sum(axis=0)
    entropies = -(proportions * np.log(proportions)).sum(axis=0)

    assert detector.weights_ == pytest.approx(entropies / entropies.sum(), rel=1e-9)
    assert detector.dimension_factors_[detector.candidates_] == pytest.approx(factors)
    assert detector.decision_scores_[detector.candidates_] == pytest.approx(factors @ detector.weights_)
    assert not np.delete(detector.decision_scores_, detector.candidates_).any()


def test_reachability_densities_match_scikit_learn():
    points = np.random.default_rng(1).normal(size=(150, 2))
    detector = FOLOF.paper(resolution=[1e-12] * 2).fit(points)
    scaled = ((points - points.mean(axis=0)) / points.std(axis=0))[detector.candidates_]
    assert detector.densities()[detector.candidates_] == pytest.approx(LocalOutlierFactor(5).fit(scaled)._lrd)
    first_column_densities = LocalOutlierFactor(5).fit(scaled[:, :1])._lrd
    assert detector.dimension_densities_[detector.candidates_, 0] == pytest.approx(first_column_densities)


def test_constant_column_has_zero_weight():
    assert FOLOF().fit(np.c_[make_blobs([[0, 0]], 100), np.full(100, 7.0)]).weights_[2] == 0


@pytest.mark.parametrize("cluster_count", [2, 3, 4, 5])
@pytest.mark.parametrize("make_detector", [FOLOF, FOLOF.paper])
def test_elbow_selects_true_cluster_count(make_detector, cluster_count):
    centres = 12 * np.eye(cluster_count)
    fitted_centres = make_detector().fit(make_blobs(centres, 600)).centres_
    assert fitted_centres[fitted_centres.argmax(axis=1).argsort()] == pytest.approx(centres, abs=0.6)


def test_centres_do_not_collapse_in_400_dimensions():
    points = make_blobs(np.random.default_rng(1).normal(size=(3, 400)) * 0.6, 600)
    clusters = FOLOF(clusters=3).fit(points).clusters_
    assert sorted(clusters[:3]) == [0, 1, 2]
    assert (clusters == np.tile(clusters[:3], 200)).all()
    assert np.ptp(FOLOF(m=2.0, clusters=3).fit(points).centres_, axis=0).max() < 0.2  # the paper's m does collapse


@pytest.mark.parametrize("column_count", [2, 8, 30])
def test_correlation_violation_ranks_first_and_is_attributed_to_its_columns(column_count):
    points = make_blobs([[0] * column_count], 2000)
    points[:, 1] = points[:, 0] + 0.1 * points[:, 1]
    points[:10, :2] = [1, -1]
    detector = FOLOF().fit(points)
    assert get_top_rows(detector, 10) == set(range(10))
    assert set(detector.top(10).dimension_factors.argmax(axis=1)) <= {0, 1}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("row_count", [400, 20_000])
def test_compact_outlier_group_ranks_first(row_count, seed):
    points = make_blobs([[0] * 8, [-8] + [0] * 7], row_count, seed)
    points[:30] = 3 + 0.05 * points[:30]
    assert get_top_rows(FOLOF().fit(points), 30) == set(range(30))


def test_extreme_value_does_not_mask_outlier_in_same_column():
    points = make_blobs([[0, 0, 0]], 1000)
    points[:2, 0] = 1e12, 9
    assert get_top_rows(FOLOF().fit(points), 2) == {0, 1}


def test_scores_are_invariant_to_column_units():
    points = make_blobs([[0, 0, 0], [6, 6, 0]], 300)
    rescaled = FOLOF().fit(points * [1e-9, 1, 1e9] + [0, 1e4, 0]).decision_scores_
    assert rescaled == pytest.approx(FOLOF().fit(points).decision_scores_, rel=1e-4)


def test_top_assigns_overall_and_per_dimension_tiers():
    points = make_blobs([[0, 0]], 500)
    points[:3] = [[0, 8], [40, 0], [20, 0]]
    top = FOLOF().fit(points).top(3, levels=5)
    assert list(top.rows) == [1, 2, 0]
    assert list(top.tiers) == [5, 1, 1]
    assert top.dimension_tiers[[0, 2]].tolist() == [[5, 1], [1, 5]]


EDGE_CASE_VALUES = st.sampled_from([0.0, 0.1 + 0.2, 0.3, 1.0, -1e150, 1e150, 1e-300]) | st.floats(-10, 10)


@given(arrays(float, st.tuples(st.integers(1, 40), st.integers(1, 5)), elements=EDGE_CASE_VALUES))
@pytest.mark.parametrize("make_detector", [FOLOF, FOLOF.paper])
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's garbage raises that
def test_scores_are_finite_for_any_valid_table(make_detector, points):
    detector = make_detector().fit(points)
    assert np.isfinite(detector.decision_scores_).all()
    assert np.isfinite(detector.decision_function(points[::-1] * 0.5)).all()


@pytest.mark.parametrize(
    "parameters",
    [{"k": 0}, {"k": 1.5}, {"T": -1}, {"m": 1}, {"clusters": 0}, {"shape": 2}, {"resolution": [1]}],
    ids=str,
)
def test_fit_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=f"^{next(iter(parameters))} must be"):
        FOLOF(**parameters).fit(make_blobs([[0, 0]], 20))


def compute_mean_aucs(datasets):
    """Return the mean AUC of FOLOF and of Isolation Forest."""
    folof_aucs = [auc(labels, FOLOF().fit(rows).decision_scores_) for rows, labels in datasets]
    forest_aucs = [
        auc(labels, -IsolationForest(random_state=0).fit(rows).score_samples(rows)) for rows, labels in datasets
    ]
    return np.mean(folof_aucs), np.mean(forest_aucs)


def test_benchmark_mean_auc_is_at_least_092_and_exceeds_isolation_forest(shared_directory):
    tables = [np.loadtxt(path, delimiter=",", skiprows=1) for path in (shared_directory / "data" / "tabular").iterdir()]
    folof_auc, forest_auc = compute_mean_aucs([(table[:, :-1], table[:, -1]) for table in tables])
    assert folof_auc >= 0.92
    assert folof_auc > forest_auc


def test_rare_digit_auc_exceeds_isolation_forest():
    rows, digits = load_digits(return_X_y=True)
    row_masks = [(digits != rare_digit) | (np.cumsum(digits == rare_digit) <= 20) for rare_digit in range(10)]
    folof_auc, forest_auc = compute_mean_aucs(
        [(rows[mask], digits[mask] == rare_digit) for rare_digit, mask in enumerate(row_masks)]
    )
    assert folof_auc > forest_auc
