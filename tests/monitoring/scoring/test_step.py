"""Model changes, overrides, silence, and the off condition."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.synthetic_asset import (
    LIVE_START,
    build_readings,
    generate_noise,
    get_events,
    get_outcomes,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.monitoring.config import AlertingConfig
from worker.monitoring.messages import ScoringOverrides
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import CloseEvent, IdleEvent, run_step, run_steps
from worker.readings import DAY, HOUR, SECOND

ALERTING = AlertingConfig()


@pytest.fixture(scope="module")
def models():
    """Three versions. The third has one sensor fewer."""
    return [
        replace(train_on_values(generate_noise(1000, sensor_count, seed)), version=seed)
        for seed, sensor_count in ((11, 6), (12, 6), (13, 5))
    ]


def build_biased_readings(row_count, start_row=0, bias=6):
    readings = build_readings(generate_noise(row_count, seed=start_row), LIVE_START + start_row * SECOND)
    readings.values[:, 1] += bias
    return readings


@pytest.mark.parametrize("model_index", [1, 2])
def test_model_change_keeps_open_episode(models, model_index):
    new_model = models[model_index]
    before = run_scoring(models[0], build_biased_readings(50))
    during = run_scoring(new_model, build_biased_readings(50, 50), before.state)
    after = run_scoring(new_model, build_biased_readings(50, 100, bias=0), during.state)
    assert during.scores.alarm.all()
    assert during.scores.model == new_model.version
    assert not get_top_sensors(during)
    assert [(alert.event, alert.id) for alert in after.alerts] == [("cleared", before.alerts[0].id)]


@pytest.mark.parametrize("row_count", [1, 30])
def test_run_steps_equals_run_step_for_each_asset(models, row_count):
    states = [run_scoring(model, build_biased_readings(50, bias=0)).state for model in models]
    suspended_state = run_step(models[0], states[0], ScoringOverrides(suspended="maintenance"), ALERTING).state
    cases = [
        (models[0], states[0], 0),
        (models[2], states[2], 0),
        (None, states[0], 0),
        (replace(models[0]), states[0], 20),  # another model with the same reference
        (models[0], suspended_state, 0),
        (models[1], states[0], 6),
        (models[0], states[0], np.nan),
    ]
    requests = [
        (model, state, msgspec.structs.replace(build_biased_readings(row_count, 50, bias), asset=f"pump-{index}"))
        for index, (model, state, bias) in enumerate(cases)
    ]
    actual = run_steps(requests, ALERTING)
    scores_by_asset = {
        readings.asset: batch.select_asset(index)
        for batch in actual.scores
        for index, readings in enumerate(batch.readings)
    }
    for index, (model, state, readings) in enumerate(requests):
        expected = run_step(model, state, readings, ALERTING)
        assert actual.states[index] == expected.state
        assert actual.alerts.get(index, []) == expected.alerts
        for name in ("model", "sensors", "outcome", "score", "incdgof", "tier", "alarm", "top_sensor"):
            np.testing.assert_equal(getattr(scores_by_asset[readings.asset], name), getattr(expected.scores, name))


def test_model_change_keeps_window(models):
    state = run_scoring(models[0], build_biased_readings(50)).state
    readings = build_biased_readings(5, 50)
    np.testing.assert_array_equal(
        run_scoring(replace(models[0], version=99), readings, state).scores.score,
        run_scoring(models[0], readings, state).scores.score,
    )


def test_ignored_sensor_is_imputed_and_others_are_scored(models):
    state = run_step(models[0], AssetState("asset"), ScoringOverrides(ignored_sensors=("s01",)), ALERTING).state
    readings = build_biased_readings(200, bias=50)
    readings.values[150:, 4] += 8
    result = run_scoring(models[0], readings, state)
    assert get_top_sensors(result) == ["s04"]
    assert result.scores.missing[:, 1].all()


def test_maintenance_clears_episodes_and_suspends_scoring(models):
    state = run_scoring(models[0], build_biased_readings(50)).state
    result = run_step(models[0], state, ScoringOverrides(suspended="maintenance"), ALERTING)
    assert get_events(result) == [("process", "cleared")]
    assert set(get_outcomes(run_scoring(models[0], build_biased_readings(5, 50), result.state))) == {"maintenance"}
    assert not run_step(models[0], result.state, IdleEvent(DAY), ALERTING).alerts


def test_silence_timeout_is_ten_intervals_or_configured_value(models):
    hourly_model = train_on_values(generate_noise(500), interval_seconds=3600)
    for model, alerting, timeout in (
        (models[0], ALERTING, 60 * SECOND),
        (hourly_model, ALERTING, 10 * HOUR),
        (hourly_model, AlertingConfig(silence=5), 5 * SECOND),
    ):
        state = run_scoring(model, generate_noise(1)).state
        assert not run_step(model, state, IdleEvent(timeout), alerting).alerts
        assert get_events(run_step(model, state, IdleEvent(timeout + 1), alerting)) == [("silence", "raised")]


def test_off_and_grace_periods_are_excluded_from_training_and_scoring():
    def generate_duty_cycle(row_count, seed):
        values = 100 + generate_noise(row_count, 4, seed)
        phase = np.arange(row_count) % 200
        values[(phase >= 100) & (phase < 150)] = 0
        values[(phase >= 150) & (phase < 155), 1:] = 60
        return values

    model = train_on_values(generate_duty_cycle(3000, 0), off="s00 < 5", grace=5)
    assert model.healthy_values.min() > 90
    result = run_scoring(model, generate_duty_cycle(200, 1))
    assert get_outcomes(result) == ["normal"] * 100 + ["off"] * 50 + ["starting up"] * 5 + ["normal"] * 45
    assert not result.alerts


def test_process_episode_stays_open_while_the_asset_is_off():
    model = train_on_values(100 + generate_noise(500, 4, 0), off="s00 <= 0")
    values = 100 + generate_noise(100, 4)
    values[:, 2] += 10
    values[50:, 0] = 0
    result = run_scoring(model, values)
    assert get_outcomes(result)[50:] == ["off"] * 50
    assert result.scores.alarm[5:].all()


CONTROL_EVENTS = [
    ScoringOverrides(),
    ScoringOverrides(budget=100),
    ScoringOverrides(suspended="maintenance"),
    ScoringOverrides(ignored_sensors=("s01", "s05")),
    IdleEvent(HOUR),
    CloseEvent("moved"),
]
SENSOR_FAULTS = [0.0, 0.0, 9.0, np.nan, np.inf, 1e300, "stuck"]  # a number is a bias
MODEL_INDICES = st.sampled_from([0, 0, 0, 1, 2, None])
TIME_JUMPS = st.sampled_from([0, 0, 0, -15, 500, 10**9])


@given(st.lists(st.tuples(MODEL_INDICES, st.sampled_from(CONTROL_EVENTS + SENSOR_FAULTS), TIME_JUMPS)))
def test_each_episode_is_raised_and_cleared_once_for_any_event_sequence(models, steps):
    state = AssetState("asset")
    open_ids = set()
    start_row = 100
    for model_index, event, jump_seconds in [*steps, (0, CloseEvent("done"), 0)]:
        if isinstance(event, float | str):
            start_row = max(start_row + jump_seconds, 0) + 20
            readings = build_biased_readings(20, start_row, bias=0)
            readings.values[:, [1, 5]] = 0.5 if event == "stuck" else readings.values[:, [1, 5]] + event
            event = readings
        state, scores, alerts = run_step(None if model_index is None else models[model_index], state, event, ALERTING)
        assert scores is None or (np.isfinite(scores.score) == (scores.outcome < 2)).all()
        for alert in (alert for alert in alerts if not alert.notice):
            assert (alert.id in open_ids) == (alert.event != "raised")
            open_ids = open_ids - {alert.id} if alert.event == "cleared" else open_ids | {alert.id}
        assert open_ids == {episode.alert.id for episode in state.open_episodes}
    assert not open_ids
