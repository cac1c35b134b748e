import numpy as np
import pytest

from tests.support.real_plants import DAY_ROWS, HISTORY_ROWS, generate_pump, score_columns, train_on_columns
from tests.support.synthetic_asset import generate_ar1_noise, generate_noise, train_on_values

ROW_COUNT = 6 * DAY_ROWS
SENSORS = ("flow", "pressure", "current", "vibration", "bearing", "winding")


@pytest.fixture(scope="module")
def model():
    return train_on_columns(generate_pump(HISTORY_ROWS, 0))


def get_sensitivity(model, name):
    return next(sensor for sensor in model.report.sensitivities if sensor.name == name)


def count_detections(model, name, step):
    """Return in how many of four runs a step of this size, up or down, raises an episode within a day."""
    detection_count = 0
    for seed, sign in enumerate((1, -1, 1, -1), start=1):
        columns = generate_pump(ROW_COUNT, seed)
        columns[name][-DAY_ROWS:] += sign * step
        detection_count += score_columns(model, columns).scores.alarm[-DAY_ROWS:].any()
    return detection_count


@pytest.mark.parametrize("name", SENSORS)
def test_stated_step_is_detected_and_a_third_of_it_is_not(model, name):
    step = get_sensitivity(model, name).step
    assert count_detections(model, name, step) >= 3
    assert count_detections(model, name, step / 3) <= 1


@pytest.mark.parametrize("name", ["vibration", "bearing"])
def test_slow_ramp_is_reported_near_the_stated_size(model, name):
    columns = generate_pump(HISTORY_ROWS, 1)
    ramp_size = get_sensitivity(model, name).ramp
    ramp = np.linspace(0, 2 * ramp_size, HISTORY_ROWS)
    columns[name] += ramp
    result = score_columns(model, columns)
    alert = next(alert for alert in result.alerts if alert.sensors[0].name == name)
    row = np.searchsorted(result.scores.readings.times, alert.time.timestamp() * 1e6)
    assert ramp_size / 3 < ramp[row] < 1.5 * ramp_size


def test_report_states_every_sensor_and_flags_a_useless_one():
    values = np.c_[generate_noise(300, 3, 0), generate_ar1_noise(300, 500)]
    report = train_on_values(values).report
    assert [sensor.is_useful for sensor in report.sensitivities] == [True, True, True, False]
    assert all(f"s0{column} " in report.lines[-2] for column in range(4))
    assert "No better than fixed limits" in report.lines[-1]
