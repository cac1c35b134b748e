import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.synthetic_asset import (
    build_readings,
    generate_noise,
    get_events,
    get_raised_alerts,
    run_scoring,
    train_on_values,
)
from worker.monitoring.messages import ScoringOverrides
from worker.monitoring.scoring.alarm import (
    CLEARED,
    ESCALATED,
    RAISED,
    record_anomalous_reading,
    record_normal_reading,
    record_off_reading,
)
from worker.monitoring.scoring.detector_state import deserialize_alarm_state
from worker.monitoring.scoring.state import AssetState

OFF = -1


@pytest.fixture(scope="module")
def model():
    return train_on_values(generate_noise(2000, seed=0))


def compute_transitions(scores):
    """Return each (row, transition) of the alarm, for a deadband of 0.7 and an off-delay of at most 90 readings."""
    state = deserialize_alarm_state(b"")[0]
    transitions = []
    for row, score in enumerate(scores):
        if score == OFF:
            transition = record_off_reading(state)
        elif score > 1:
            transition = record_anomalous_reading(state, row, 1.0, score, False, False)
        else:
            transition = record_normal_reading(state, 1.0, score < 0.7, (10.0, 90.0))
        if transition := transition & (RAISED | ESCALATED | CLEARED):
            transitions.append((row, transition))
    return transitions


def test_score_equal_to_threshold_does_not_raise():
    assert compute_transitions([1.0] * 50) == []


def test_on_delay_applies_only_below_immediate_score():
    assert compute_transitions([1.5, 1.5, 0.5] * 5) == []
    assert compute_transitions([1.5] * 3) == [(2, RAISED)]
    assert compute_transitions([2.0]) == [(0, RAISED)]


def test_oscillation_within_deadband_is_one_episode():
    assert compute_transitions(([1.1] * 5 + [0.8] * 50) * 5 + [0.4] * 10) == [(2, RAISED), (284, CLEARED)]


def test_episode_with_immediate_score_has_no_deadband():
    assert compute_transitions([3.0] + [0.9] * 20) == [(0, RAISED), (10, CLEARED)]


def test_off_delay_increases_on_recurrence_and_then_resets():
    transitions = compute_transitions(([3.0] + [0.4] * 49) * 20 + [0.4] * 900 + [3.0] + [0.4] * 10)
    assert [row for row, _ in transitions] == [0, 10, 50, 80, 100, 1040, 1900, 1910]


def test_each_tier_escalates_once():
    assert compute_transitions([2, 5, 2, 5, 9, 2, 9]) == [(0, RAISED), (1, ESCALATED), (4, ESCALATED)]


def test_episode_survives_a_stop_unless_the_stop_raised_it():
    assert compute_transitions([3.0] * 30 + [OFF] * 500 + [0.4] * 20 + [3.0]) == [(0, RAISED)]
    assert compute_transitions([3.0] * 5 + [OFF] * 500) == [(0, RAISED), (5, CLEARED)]


def test_unscored_readings_do_not_clear_episode(model):
    values = generate_noise(200)
    values[50:, 1] += 20
    values[60:] = np.nan
    assert run_scoring(model, values).scores.alarm[50:].all()


@given(st.lists(st.sampled_from([0.2, 0.2, 0.2, 0.9, 1.2, 3, 5, 20, OFF]).map(lambda score: [score] * 4)))
def test_transitions_follow_raised_escalated_cleared_order(score_runs):
    letters = {RAISED: "r", ESCALATED: "e", CLEARED: "c"}
    transitions = compute_transitions([*np.ravel(score_runs), *[0.2] * 120])
    sequence = "".join(letters[transition] for _, transition in transitions)
    assert sequence.replace("reec", "").replace("rec", "").replace("rc", "") == ""


def test_episode_keeps_one_id_from_raised_to_cleared(model):
    values = generate_noise(400)
    values[50:300, 1] += np.linspace(5, 60, 250)
    alerts = [alert for alert in run_scoring(model, values).alerts if alert.event != "updated"]
    assert [alert.event for alert in alerts] == ["raised", "escalated", "escalated", "cleared"]
    assert [alert.tier for alert in alerts[:3]] == ["weak", "ordinary", "strong"]
    assert len({(alert.id, alert.started) for alert in alerts}) == 1


def test_every_reading_setting_adds_alert_for_each_anomalous_reading(model):
    values = generate_noise(200)
    values[50:100, 1] += 10
    result = run_scoring(model, values, every_reading=True)
    reading_alerts = [alert for alert in result.alerts if alert.event == "reading"]
    episode_events = [(kind, event) for kind, event in get_events(result) if event != "reading"]
    assert [alert.score for alert in reading_alerts] == result.scores.score[result.scores.score > 1].tolist()
    assert {alert.sensors[0].name for alert in reading_alerts} == {"s01"}
    assert episode_events == get_events(run_scoring(model, values))


def test_budget_override_matches_training_with_that_budget(model):
    readings = build_readings(generate_noise(20_000))
    default_result = run_scoring(model, readings)
    overridden_result = run_scoring(model, readings, AssetState("asset", overrides=ScoringOverrides(budget=5000)))
    assert not get_raised_alerts(default_result)
    assert 10 < len(get_raised_alerts(overridden_result)) < 80  # the budget allows 39
    trained_result = run_scoring(train_on_values(generate_noise(2000, seed=0), budget=5000), readings)
    np.testing.assert_array_equal(trained_result.scores.alarm, overridden_result.scores.alarm)
