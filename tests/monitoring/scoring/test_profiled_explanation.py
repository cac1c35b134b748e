"""Alerts give values as the sensors report them, whatever the profile did to the model's inputs."""

import numpy as np
import pytest

from tests.support.real_plants import generate_ar1_series, generate_pump, score_columns, train_on_columns
from tests.support.synthetic_asset import get_raised_alerts


def test_angle_is_reported_within_its_circle():
    noise = np.random.default_rng(0).normal(0, 1, (2, 3000))
    direction = 10 + 30 * generate_ar1_series(3000, 50, 0)
    model = train_on_columns({"vane": (direction + noise[0]) % 360, "yaw": (direction + noise[1]) % 360})
    columns = {"vane": 350 + noise[0, :100], "yaw": 350 + noise[1, :100] - 20 * (np.arange(100) >= 50)}
    sensor = get_raised_alerts(score_columns(model, columns))[0].sensors[0]
    assert sensor.name == "yaw"
    assert (sensor.value, sensor.expected) == pytest.approx((330, 350), abs=5)


def test_expected_value_follows_a_new_season():
    model = train_on_columns(generate_pump(6000, 0))
    columns = generate_pump(2000, 1, extra_ambient=np.linspace(0, 16, 2000))
    healthy_values = columns["bearing"].copy()
    columns["bearing"][1900:] += 8
    result = score_columns(model, columns)
    alert = get_raised_alerts(result)[-1]
    row = np.searchsorted(result.scores.readings.times, alert.time.timestamp() * 1e6)
    assert alert.sensors[0].name == "bearing"
    # The discount can take part of the fault for the season, so the expected value may be up to half of it too high.
    assert healthy_values[row] - 1 < alert.sensors[0].expected < healthy_values[row] + 4
