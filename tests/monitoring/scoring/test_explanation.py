import re

import numpy as np
import pytest

from tests.support.synthetic_asset import (
    generate_ar1_noise,
    generate_noise,
    get_raised_alerts,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.monitoring.backtesting.simulation import NOISE_STD, SENSORS, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.messages import SensorContribution
from worker.monitoring.scoring.expected_values import compute_expected_values
from worker.monitoring.scoring.explanation import describe_contribution
from worker.monitoring.training.trainer import train_model


@pytest.fixture(scope="module")
def model():
    return train_model(simulate_pump("pump", 5000), TrainingConfig())


@pytest.mark.parametrize("bias", [-12, 40, 1e6])
@pytest.mark.parametrize("sensor", ["flow", "current", "bearing_temp"])
def test_alert_names_faulty_sensor_and_its_expected_value(model, sensor, bias):
    healthy = simulate_pump("pump", 300, 1)
    column = SENSORS.index(sensor)
    alert = get_raised_alerts(run_scoring(model, inject_fault(healthy, sensor, 200, 300, bias)))[0]
    (contribution,) = alert.sensors
    row = 200 + (alert.time - alert.started).seconds
    tolerance = max(5 * NOISE_STD[column], 0.05 * contribution.expected)
    assert (contribution.name, contribution.tier) == (sensor, alert.tier)
    assert contribution.share > 0.5
    assert contribution.expected == pytest.approx(healthy.values[row, column], abs=tolerance)
    assert alert.summary.startswith(f"{sensor} is ")


def test_alert_ranks_exactly_the_two_faulty_sensors(model):
    readings = inject_fault(simulate_pump("pump", 300, 1), "suction", 200, 300, 60)
    readings = inject_fault(readings, "vibration", 200, 300, 30)
    first, second = get_raised_alerts(run_scoring(model, readings))[0].sensors
    assert (first.name, second.name) == ("suction", "vibration")
    assert first.share > second.share
    assert first.factor > second.factor
    assert first.share + second.share <= 1


def test_new_noise_in_autocorrelated_sensor_is_attributed():
    history = generate_noise(2000, seed=0)
    history[:, 2] = generate_ar1_noise(2000, 400)[:, 0]
    values = generate_noise(300)
    values[:, 2] = np.r_[np.zeros(200), 2 * values[200:, 2]] + generate_ar1_noise(300, 400, 3)[:, 0]
    assert set(get_top_sensors(run_scoring(train_on_values(history), values))) == {"s02"}


def test_summary_describes_mean_shift_when_current_value_is_normal():
    values = generate_noise(300)
    values[100:, 2] -= 3 * (np.arange(200) % 5 > 0)
    alerts = run_scoring(train_on_values(generate_noise(2000, seed=0)), values, every_reading=True).alerts
    assert any(
        re.fullmatch(r"s02 has recently averaged [\d.]+ too low, and is now \S+", alert.summary) for alert in alerts
    )


def test_suspect_sensor_does_not_influence_its_expected_value(model):
    readings = inject_fault(simulate_pump("pump", 500, 1), "vibration", 0, 500, 2)
    deviations = readings.select_columns(model.sensors) - compute_expected_values(model, readings, ["vibration"])
    mean_deviation = deviations[:, model.sensors.index("vibration")].mean()
    assert mean_deviation == pytest.approx(2 * NOISE_STD[SENSORS.index("vibration")], rel=0.15)


def test_expected_values_match_healthy_values_during_fault_and_dropout(model):
    healthy = simulate_pump("pump", 1000, 1)
    readings = inject_fault(healthy, "flow", 200, 700, 30)
    readings.values[600:800, 2] = np.nan
    noise_std = NOISE_STD[[SENSORS.index(name) for name in model.sensors]]
    errors = (compute_expected_values(model, readings) - healthy.select_columns(model.sensors)) / noise_std
    assert np.abs(errors[:, [model.sensors.index("flow"), model.sensors.index("pressure")]]).max() < 5


@pytest.mark.parametrize(
    ("value", "expected_value", "expected_text"),
    [(24.12, 31.79, "flow is 24.1, expected 31.8"), (2705.31, 2704.02, "flow is 2705.3, expected 2704")],
)
def test_describe_contribution_uses_fewest_distinguishing_digits(value, expected_value, expected_text):
    assert describe_contribution(SensorContribution("flow", value, expected_value, 1, 1, "weak")) == expected_text
