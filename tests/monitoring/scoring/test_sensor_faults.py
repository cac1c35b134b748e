"""Sensor faults, unit mismatches, rate mismatches and unknown tags are reported separately from process faults."""

import numpy as np
import pytest

from tests.support.synthetic_asset import (
    build_readings,
    generate_ar1_noise,
    generate_noise,
    get_events,
    get_raised_alerts,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.readings import SECOND


def generate_correlated_values(row_count, seed=1):
    return 50 + 3 * generate_ar1_noise(row_count, 20, seed + 100) + 0.3 * generate_noise(row_count, 5, seed)


@pytest.fixture(scope="module")
def model():
    return train_on_values(generate_correlated_values(5000, 0), limits={"s02": (0.0, 100.0)})


@pytest.mark.parametrize(
    ("value", "cause"), [(None, "stuck"), (np.nan, "dropped out"), (-999, "impossible"), (np.inf, "impossible")]
)
def test_sensor_fault_is_one_sensor_episode(model, value, cause):
    values = generate_correlated_values(600)
    values[100:400, 2] = values[100, 2] if value is None else value
    result = run_scoring(model, values)
    assert get_events(result) == [("sensor", "raised"), ("sensor", "cleared")]
    assert result.alerts[0].summary.startswith(f"s02: {cause}")
    assert np.isfinite(result.scores.score).all()
    assert result.scores.missing[110:400, 2].all()


def test_other_sensors_are_scored_during_sensor_fault(model):
    values = generate_correlated_values(400)
    values[100:, 2] = values[100, 2]
    values[300:, 4] += 4
    assert get_top_sensors(run_scoring(model, values)) == ["s04"]


def test_sensor_at_healthy_boundary_value_is_not_stuck():
    def generate_intermittent_flow(row_count, seed):
        flow = (np.arange(row_count) // 50 % 2) * (30 + generate_noise(row_count, 1, seed + 50)[:, 0])
        return np.c_[generate_noise(row_count, 3, seed), flow]

    values = generate_intermittent_flow(2000, 1)
    values[:, 3] = 0
    assert not run_scoring(train_on_values(generate_intermittent_flow(3000, 0)), values).alerts


def test_values_rounded_more_coarsely_than_history_are_not_stuck():
    def generate_pressures(row_count, seed):
        return np.c_[generate_noise(row_count, 3, seed), 3 + 0.01 * generate_ar1_noise(row_count, 30, seed + 50)]

    result = run_scoring(train_on_values(generate_pressures(5000, 0)), generate_pressures(2000, 1).round(2)[12:])
    assert not get_raised_alerts(result, "sensor")


@pytest.mark.parametrize(("factor", "offset"), [(1.8, 32), (1, 273.15), (1000, 0), (0.01, 0), (14.5038, 0)])
@pytest.mark.parametrize("column", [1, 2])
def test_unit_mismatch_raises_input_episode(model, column, factor, offset):
    values = generate_correlated_values(300)
    values[:, column] = values[:, column] * factor + offset
    result = run_scoring(model, values)
    assert get_events(result) == [("input", "raised")]
    assert result.alerts[0].summary.startswith(f"s0{column}: in another unit")
    assert result.scores.score[20:].max() < 1


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_unit_jump_raises_process_episode_until_conversion_is_confirmed(model, factor):
    values = generate_correlated_values(300)
    values[100:, 1] *= factor
    result = run_scoring(model, values)
    assert get_events(result) == [("process", "raised"), ("input", "raised"), ("process", "cleared")]
    assert result.scores.alarm[100]
    assert not result.scores.alarm[130:].any()


@pytest.mark.parametrize(("start_row", "bias"), [(0, 450), (50, 49_950)])
def test_bias_without_scaled_noise_is_process_fault(model, start_row, bias):
    values = generate_correlated_values(100)
    values[start_row:, 1] += bias
    assert get_events(run_scoring(model, values)) == [("process", "raised")]


@pytest.mark.parametrize(("interval_seconds", "time_constant"), [(0.1, 200), (10, 2), (60, 1)])
def test_rate_mismatch_raises_input_episode(interval_seconds, time_constant):
    model = train_on_values(generate_ar1_noise(20_000, 20, 0, 4))
    readings = build_readings(generate_ar1_noise(3000, time_constant, 1, 4), interval_seconds=interval_seconds)
    result = run_scoring(model, readings)
    assert get_events(result) == [("input", "raised")]
    assert "retrain at the live rate" in result.alerts[0].summary


def test_rate_episode_clears_at_trained_rate(model):
    readings = build_readings(generate_correlated_values(200))
    readings.times[:] = readings.times[0] + np.cumsum(np.repeat([5 * SECOND, SECOND], 100))
    assert get_events(run_scoring(model, readings)) == [("input", "raised"), ("input", "cleared")]


def test_unknown_tag_is_reported_once_and_does_not_affect_scores(model):
    values = generate_correlated_values(100)
    extended_values = np.c_[values, np.arange(100)]
    result = run_scoring(model, extended_values)
    assert [(alert.kind, alert.notice, alert.sensors[0].name) for alert in result.alerts] == [("input", True, "s05")]
    np.testing.assert_array_equal(result.scores.score, run_scoring(model, values).scores.score)
    assert not run_scoring(model, build_readings(extended_values, result.state.watermark + SECOND), result.state).alerts


def test_unknown_tag_count_in_state_is_bounded(model):
    result = run_scoring(model, np.c_[generate_correlated_values(3), np.ones((3, 900))])
    assert len(result.state.unknown_sensors) == 100
    assert len(result.alerts) == 1


def test_sensor_order_and_case_do_not_affect_scores(model):
    readings = build_readings(generate_correlated_values(50))
    reversed_names = tuple(name.upper() for name in reversed(readings.sensors))
    reordered = build_readings(readings.values[:, ::-1], sensors=reversed_names)
    np.testing.assert_array_equal(run_scoring(model, reordered).scores.score, run_scoring(model, readings).scores.score)
