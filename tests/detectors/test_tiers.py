import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.tiers import compute_tier_bounds, tiers

TABLE_2_POINTS = [58, 69, 60, 6, 40, 19, 7, 52, 30, 45, 70]
TABLE_13_POINTS = [6, 16, 5, 21, 79, 146, 17, 1, 3, 55]


@pytest.mark.parametrize(
    ("points", "factors", "ordinary", "strong"),
    [
        (TABLE_2_POINTS, [2.069, 2.021, 1.720, 1.404, 1.166, 1.141, 1.096, 1.070, 1.000, 0.993, 0.944], {60}, {58, 69}),
        (TABLE_2_POINTS, [3.180, 3.013, 2.495, 1.041, 0.948, 0.997, 1.031, 1.121, 1.031, 0.966, 0.922], {60}, {58, 69}),
        (TABLE_13_POINTS, [4.512, 1.113, 1.030, 4.105, 1.545, 0.952, 3.292, 1.112, 1.767, 1.946], {17}, {6, 21}),
        (TABLE_13_POINTS, [1.000, 1.000, 1.000, 1.000, 2.429, 0.958, 1.000, 1.000, 1.029, 1.000], set(), {79}),
    ],
    ids=["Table 2 overall", "Table 2 LOF2", "Table 14 LOF2", "Table 14 LOF4"],
)
def test_published_factors_get_published_tiers(points, factors, ordinary, strong):
    expected = [3 if point in strong else 2 if point in ordinary else 1 for point in points]
    assert list(tiers(factors, min(factors), max(factors))) == expected


@given(st.floats(-100, 100), st.floats(0.1, 100), st.integers(1, 12))
def test_bounds_match_published_formula(a, length, levels):
    b = a + length
    expected = [0.382**i * a + sum(0.382**j for j in range(i)) * 0.618 * b for i in range(1, levels)]
    assert compute_tier_bounds(a, b, levels) == pytest.approx(expected, abs=1e-9)


def test_log_scale_splits_logarithms():
    assert np.log(compute_tier_bounds(2, 50, 4, log=True)) == pytest.approx(
        compute_tier_bounds(np.log(2), np.log(50), 4)
    )


def test_values_below_range_or_nan_get_zero_and_above_get_top_tier():
    assert list(tiers([0.9, np.nan, 1, 1e9], 1, 4)) == [0, 0, 1, 3]


def test_equal_values_get_lowest_tier():
    assert list(tiers([2, 2], 2, 2)) == [1, 1]


@pytest.mark.parametrize("arguments", [(2, 1), (1, 2, 0), (2, 2, 0), (0, 2, 3, True), (np.nan, 2)], ids=str)
def test_tiers_rejects_invalid_range_or_levels(arguments):
    with pytest.raises(ValueError, match=r"levels|range"):
        tiers([1.5], *arguments)
