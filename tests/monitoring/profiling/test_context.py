import numpy as np
import pytest

from benchmarks.seasons import LOAD_PROFILES, inject_wear, simulate_seasons
from tests.support.synthetic_asset import (
    generate_ar1_noise,
    generate_noise,
    get_events,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import to_timestamp


@pytest.mark.parametrize("load", LOAD_PROFILES)
def test_winter_model_stays_within_twice_the_budget_for_a_year_and_detects_wear(load):
    history, year_readings = simulate_seasons(load, 60)
    model = train_model(history, TrainingConfig(context=("ambient",)))
    assert sum(alert.event == "raised" for alert in run_scoring(model, year_readings).alerts) <= 24
    worn_readings, wear = inject_wear(year_readings)
    result = run_scoring(model, worn_readings)
    report = next(alert for alert in result.alerts if alert.sensors[0].name == "bearing_temp" and alert.kind == "drift")
    assert wear[np.searchsorted(worn_readings.times, to_timestamp(report.time))] < 12
    # The slow casing is not modelled, so its drift limit is wider, and half a year of wear stays a drift.
    assert result.scores.alarm[wear > 24].all() == (load != "random, slow casing")
    assert model.sensors[np.bincount(result.scores.top_sensor[wear > 12]).argmax()] == "bearing_temp"


def generate_load_response(load, seed=1):
    """Return four sensors that are linear in `load` (n, 1), followed by the load."""
    return np.c_[load * [2, 3, 0, 1] + 0.2 * generate_noise(len(load), 4, seed), load]


@pytest.fixture(scope="module")
def model():
    return train_on_values(generate_load_response(generate_ar1_noise(3000, 10, 50), 0), context=("s04",))


def test_context_beyond_trained_range_does_not_alarm(model):
    assert not run_scoring(model, generate_load_response(np.linspace(0, 12, 500)[:, None])).alerts


def test_context_bias_is_attributed_to_monitored_sensor(model):
    values = generate_load_response(generate_ar1_noise(200, 10))
    values[100:, 4] += 2
    assert get_top_sensors(run_scoring(model, values)) == ["s01"]


def test_missing_context_raises_sensor_episode_and_scoring_continues(model):
    values = generate_load_response(6 + generate_ar1_noise(300, 10))
    values[100:, 4] = np.nan
    assert get_events(run_scoring(model, values)) == [("sensor", "raised")]
    values[200:, 2] += 2
    assert get_top_sensors(run_scoring(model, values))[0] == "s02"
