import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from detectors import measures

LABELS = [1, 0, 1, 0, 0, 1]
SCORES = [6, 5, 4, 3, 2, 1]


def test_top_m_metrics_match_worked_example():
    assert measures.precision(LABELS, SCORES, 4) == 0.5
    assert measures.noise_factor(LABELS, SCORES, 5) == 0.6
    assert measures.recall(LABELS, SCORES, 4) == 2 / 3
    assert measures.rank_power(LABELS, SCORES, 4) == (1 + 2) / (1 + 3)


def test_m_defaults_to_outlier_count():
    assert measures.precision(LABELS, SCORES) == 2 / 3


def test_ties_rank_normal_rows_first():
    assert measures.precision([1, 1, 0, 0], [0, 0, 0, 0]) == measures.rank_power([1, 1, 0, 0], [0, 0, 0, 0]) == 0


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5))))
def test_auc_matches_scikit_learn(pairs):
    labels, scores = zip((True, 2), (False, 2), *pairs, strict=True)
    assert measures.auc(labels, scores) == pytest.approx(metrics.roc_auc_score(labels, scores))


def test_pruning_accuracy_is_fraction_of_outliers_retained():
    assert measures.pruning_accuracy(LABELS, [0, 1, 5]) == 2 / 3
    assert measures.pruning_accuracy(LABELS, []) == 0


def test_wilcoxon_matches_published_result():
    folof = [0.9545, 0.8978, 0.9896, 0.8789, 0.9654, 0.8951, 0.9372]
    lof = [0.7873, 0.7781, 0.8532, 0.8511, 0.8735, 0.8423, 0.8947]
    assert measures.wilcoxon(folof, lof) == pytest.approx((28, 0, 0.0156), abs=1e-4)
    assert measures.wilcoxon(lof, lof) == (0, 0, 1)


def test_ch_and_silhouette_indices_match_scikit_learn(monkeypatch):
    monkeypatch.setattr(measures, "MAX_DISTANCES_IN_MEMORY", 500)
    points = np.random.default_rng(0).normal(size=(80, 3))
    clusters = np.r_[7, points[1:, 0].round()]  # one cluster has a single row
    indices = measures.indices(points, clusters)
    assert indices.ch == pytest.approx(metrics.calinski_harabasz_score(points, clusters))
    assert indices.s == pytest.approx(metrics.silhouette_score(points, clusters))


def test_dunn_and_i_indices_match_worked_example():
    indices = measures.indices([[0], [2], [10], [14]], ["a", "a", "b", "b"])
    assert indices.dunn == 8 / 4
    assert indices.i == pytest.approx((22 / 6 * 11 / 2) ** 2)


@pytest.mark.parametrize(
    "arguments", [([0, 0], [1, 2]), ([1, -1], [1, 2]), ([1, 0], [1]), ([1, 0], [1, np.nan]), ([1, 0], [1, 2], 3)]
)
def test_precision_rejects_invalid_arguments(arguments):
    with pytest.raises(ValueError, match="must"):
        measures.precision(*arguments)
