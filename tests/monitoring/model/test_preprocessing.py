import numpy as np
import pytest

from tests.support.synthetic_asset import generate_noise, get_outcomes, run_scoring, train_on_values
from worker.monitoring.model.preprocessing import get_within_limits_mask

HISTORY = 100 + generate_noise(100, 3)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("s00 < 5", [False, True, False, False]),
        ("S00 <= 5", [False, True, True, False]),
        ("s00 = 5", [False, False, True, False]),
        ("absent < 5", [False] * 4),
        ("", [False] * 4),
    ],
)
def test_off_outcome_matches_condition(condition, expected):
    model = train_on_values(HISTORY, off=condition)
    values = HISTORY[:4].copy()
    values[:, 0] = [np.nan, 4, 5, 100]
    assert [outcome == "off" for outcome in get_outcomes(run_scoring(model, values))] == expected


def test_within_limits_mask_is_inclusive_and_excludes_nan():
    model = train_on_values(HISTORY, limits={"s00": (0.0, 200.0)})
    values = np.array([[0, 1e9, np.nan], [200.5, -1e9, 0]])
    assert get_within_limits_mask(model, values).tolist() == [[True, True, False], [False, True, True]]
