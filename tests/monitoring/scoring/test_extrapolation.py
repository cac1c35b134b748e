import numpy as np
import pytest

from worker.monitoring.model.profile import DriverTable
from worker.monitoring.scoring.extrapolation import compute_extrapolation_shifts

CORRELATION = 0.8
DRIVERS = DriverTable(
    columns=np.array([0]),
    lows=np.array([[-1.0]]),
    highs=np.array([[1.0]]),
    max_excess=np.array([5.0]),
    slopes=np.array([[1.0, CORRELATION]]),
    curvatures=np.zeros((1, 2)),
)


@pytest.mark.parametrize(
    ("values", "expected_shifts"),
    [([4.0, 3.2], [3.0, 2.4]), ([4.0, 0.8], [0.0, 0.0]), ([0.5, 3.0], [0.0, 0.0])],
    ids=["follower has followed", "driver has moved alone", "driver is in range"],
)
def test_driver_is_moved_only_if_its_follower_has_followed(values, expected_shifts):
    precision = np.linalg.inv([[1, CORRELATION], [CORRELATION, 1]])
    shifts = compute_extrapolation_shifts(DRIVERS, np.eye(2), precision, np.array([values]), np.zeros((1, 2), bool))
    assert shifts[0] == pytest.approx(expected_shifts)
