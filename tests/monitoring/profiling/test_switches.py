import numpy as np
import pytest

from worker.monitoring.profiling.switches import get_binary_mask, get_rare_switch_state_mask, is_piecewise_constant


def test_binary_mask_allows_only_zero_one_and_nan():
    values = np.array([[0, 0, 0], [1, 0.5, 2], [np.nan, 1, 0]])
    assert get_binary_mask(values).tolist() == [True, False, False]


def test_rare_switch_state_mask_ignores_frequent_states_and_measurements():
    rows = np.arange(100)
    values = np.column_stack([rows < 3, rows != 50, rows % 2, 7 * (rows == 90)]).astype(float)
    assert np.flatnonzero(get_rare_switch_state_mask(values, 0.06)).tolist() == [0, 1, 2, 50]


@pytest.mark.parametrize(
    ("run_values", "value_count", "expected"), [([3, 8, 3, 8], 4, True), ([1, 2, 3], 61, True), ([1, 2, 3], 60, False)]
)
def test_piecewise_constant_requires_two_values_or_long_runs(run_values, value_count, expected):
    assert is_piecewise_constant(np.array(run_values, float), value_count) is expected
