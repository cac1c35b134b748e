"""The peers and smoothing filters of the detection benchmark."""

import numpy as np
import polars as pl
import pytest

from benchmarks.detection_peers import (
    SCORE_FILTERS,
    compute_exponential_geometric_mean,
    compute_exponential_mean,
    compute_trailing_mean,
    create_peer_detector,
    fit_fixed_limits,
    fit_neighbour_distance,
    fit_whitened_neighbour_distance,
)
from benchmarks.plants import LabelledAsset, LabelledRun
from worker.readings import Readings


def create_asset(history, run_values):
    def create_readings(values):
        return Readings("pump", ("flow", "pressure"), np.arange(len(values)), np.array(values, float))

    run = LabelledRun("test", create_readings(run_values), np.zeros(len(run_values), np.bool_))
    return LabelledAsset(create_readings(history), [run])


@pytest.mark.parametrize("title", SCORE_FILTERS)
def test_score_filter_reads_no_later_score(title):
    scores = np.random.default_rng(0).exponential(size=50)
    score_filter = SCORE_FILTERS[title]
    for row_count in (1, 5, 30):
        np.testing.assert_allclose(score_filter(scores[:row_count]), score_filter(scores)[:row_count])


def test_trailing_mean_averages_available_scores_at_start():
    assert compute_trailing_mean(np.array([3.0, 5, 1, 9]), window_length=3).tolist() == [3, 4, 3, 5]


def test_exponential_mean_matches_polars_in_each_column():
    values = np.random.default_rng(0).normal(size=(50, 3))
    expected = pl.DataFrame(values).select(pl.all().ewm_mean(span=5)).to_numpy()
    np.testing.assert_allclose(compute_exponential_mean(values, span=5), expected)


def test_exponential_geometric_mean_recovers_from_zero_score():
    means = compute_exponential_geometric_mean(np.array([0.0] + [2.0] * 30), span=3)
    assert means[-1] == pytest.approx(2)


def test_fixed_limits_score_is_largest_absolute_z_score():
    asset = create_asset([[9, 100], [11, 120]], [[10, 110], [7, 130], [11, 160]])
    assert create_peer_detector(fit_fixed_limits)(asset)[0].tolist() == [0, 3, 5]


def test_whitening_ranks_broken_correlation_above_extrapolation():
    random = np.random.default_rng(0)
    history = random.uniform(-1, 1, (500, 1)) + random.normal(0, 0.01, (500, 2))
    asset = create_asset(history, [[0.2, -0.2], [1.6, 1.6]])
    assert create_peer_detector(fit_whitened_neighbour_distance)(asset)[0].argmax() == 0
    assert create_peer_detector(fit_neighbour_distance)(asset)[0].argmax() == 1
