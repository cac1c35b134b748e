"""Inputs on which anomaly detectors are known to fail."""

import msgspec
import numpy as np
import pytest

from tests.support.synthetic_asset import (
    LIVE_START,
    build_readings,
    generate_noise,
    get_events,
    get_outcomes,
    get_raised_alerts,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.errors import InvalidInputError
from worker.monitoring.config import AlertingConfig
from worker.monitoring.model.serialization import serialize_model
from worker.monitoring.scoring.expected_values import compute_expected_values
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import IdleEvent, run_step
from worker.readings import DAY, HOUR, SECOND


@pytest.fixture(scope="module")
def model():
    return train_on_values(generate_noise(2000, seed=0))


@pytest.mark.parametrize("distinct_count", [1, 5, 40])
def test_duplicate_rows_give_constant_scores_and_no_process_episode(distinct_count):
    distinct_rows = generate_noise(distinct_count)
    model = train_on_values(np.repeat(distinct_rows, 2000 // distinct_count, axis=0))
    result = run_scoring(model, np.tile(distinct_rows[0], (1000, 1)))
    assert np.isfinite(result.scores.score).all()
    assert np.isfinite(result.scores.incdgof).all()
    assert np.ptp(result.scores.score[20:]) == 0
    assert not get_raised_alerts(result)


@pytest.mark.parametrize("seed", range(8))
def test_stale_source_raises_only_a_sensor_episode(model, seed):
    result = run_scoring(model, np.tile(generate_noise(1, seed=seed), (1000, 1)))
    assert get_events(result) == [("sensor", "raised")]
    assert np.ptp(result.scores.score[20:]) == 0


@pytest.mark.parametrize(("sensor_count", "noise_std"), [(1, 1), (2, 0.6), (4, 0.3), (8, 0.8), (3, 0.18)])
def test_coarsely_quantized_sensors_stay_within_budget(sensor_count, noise_std):
    model = train_on_values(20 + np.round(noise_std * generate_noise(5000, sensor_count, 0)), interval_seconds=60)
    values = 20 + np.round(noise_std * generate_noise(43_200, sensor_count))
    result = run_scoring(model, build_readings(values, interval_seconds=60))
    assert len(get_raised_alerts(result)) + len(get_raised_alerts(result, "sensor")) <= 1
    assert result.scores.score.max() < 2


def score_constant_sensor_change(old_value, new_value):
    model = train_on_values(np.c_[generate_noise(1000, 4, 0), np.full(1000, old_value)])
    return run_scoring(model, np.c_[generate_noise(200, 4), np.repeat([old_value, new_value], 100)])


@pytest.mark.parametrize(("old_value", "new_value"), [(0, 1), (1, 0), (50, 55), (3, 4)])
def test_state_change_of_constant_sensor_is_detected_and_attributed(old_value, new_value):
    assert get_top_sensors(score_constant_sensor_change(old_value, new_value)) == ["s04"]


@pytest.mark.parametrize(
    ("old_value", "new_value"), [(20.0, 20.1), (1480, 1481), (0, 0.01), (1.5, 1.6), (0.1, 0.1 + 1e-16)]
)
def test_last_digit_change_of_constant_sensor_is_below_strong_tier(old_value, new_value):
    assert score_constant_sensor_change(old_value, new_value).scores.tier.max() < 3


@pytest.mark.parametrize("method", ["default", "paper"])
def test_tied_healthy_peaks_do_not_exceed_threshold(method):
    cycle = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (500, 1))
    assert run_scoring(train_on_values(cycle, method=method), cycle).scores.score.max() <= 1


@pytest.mark.parametrize("start_row", [0, 50])
@pytest.mark.parametrize("mean", [0, 10, 500])
def test_score_increases_with_fault_size(mean, start_row):
    model = train_on_values(mean + generate_noise(1000, seed=0))
    scores = []
    for bias in (6, 12, 100, 1e6):
        values = mean + generate_noise(100)
        values[start_row:, 2] += bias
        scores.append(run_scoring(model, values).scores.score[start_row:])
    assert (np.diff(scores, axis=0) > 0).all()


@pytest.mark.parametrize("sensor", [0, 17, 29])
def test_bias_of_8_sigma_in_one_of_30_sensors_is_detected_and_attributed(sensor):
    values = generate_noise(200, 30, sensor + 1)
    values[100:, sensor] += 8
    result = run_scoring(train_on_values(generate_noise(1000, 30, 0)), values)
    assert get_top_sensors(result) == [f"s{sensor:02}"]
    assert result.scores.alarm[104:].all()


def test_loss_of_correlation_is_detected_with_both_sensors_in_range():
    history = generate_noise(2000, seed=0)
    history[:, 1] = history[:, 0] + 0.1 * history[:, 1]
    values = generate_noise(300)
    values[:150, 1] = values[:150, 0] + 0.1 * values[:150, 1]
    result = run_scoring(train_on_values(history), values.clip(-2.5, 2.5))
    assert get_top_sensors(result) in (["s00"], ["s01"])
    assert result.scores.alarm[160:].all()
    assert not result.scores.alarm[:150].any()


@pytest.mark.parametrize("sensor_count", [2, 4, 8])
@pytest.mark.parametrize("mode_length", [1, 250, 2000])
def test_small_fault_in_low_variance_mode_is_detected(sensor_count, mode_length):
    is_high_variance = (np.arange(4000) // mode_length % 2)[:, None]
    noise = generate_noise(4000, sensor_count, 0)
    model = train_on_values(np.where(is_high_variance, 10 + noise, 0.05 * noise))
    values = np.r_[10 + generate_noise(300, sensor_count), 0.05 * generate_noise(400, sensor_count)]
    values[600:, 1] += 0.6
    result = run_scoring(model, values)
    assert get_top_sensors(result) == ["s01"]
    assert result.scores.alarm[610:].all()
    assert not result.scores.alarm[:600].any()


@pytest.mark.parametrize("profile", [np.ones(10_000), np.linspace(0, 1, 10_000)], ids=["step", "ramp"])
def test_long_fault_stays_in_alarm(model, profile):
    values = generate_noise(10_000)
    values[:, 3] += 8 * profile
    assert run_scoring(model, values).scores.alarm[-2000:].all()


def test_spike_immediately_after_clearing_is_detected(model):
    values = generate_noise(100)
    values[20, 0] += 30
    clear_row = np.flatnonzero(run_scoring(model, values).scores.alarm)[-1] + 1
    values[clear_row + 1, 0] += 30
    assert get_top_sensors(run_scoring(model, values)) == ["s00", "s00"]


@pytest.mark.parametrize(("bias", "length"), [(8, 500), (1e3, 500), (1e12, 1), (1e300, 1)])
def test_score_falls_below_threshold_within_10_readings_of_fault_end(model, bias, length):
    values = generate_noise(600 + length)
    values[100 : 100 + length, 4] += bias
    scores = run_scoring(model, values).scores.score
    assert np.isfinite(scores).all()
    assert scores[99 + length] > 1
    assert scores[109 + length :].max() < 1


@pytest.mark.parametrize("every_reading", [False, True])
def test_batch_size_and_restarts_do_not_change_scores_or_alerts(model, every_reading):
    readings = build_readings(np.c_[generate_noise(1200), np.where(np.arange(1200) > 333, 1, np.nan)])
    readings.values[100:160, [0, 3]] += 9, 20
    readings.values[300:340, 1] = np.nan
    readings.values[500:560, 2] = 0.25
    readings.values[700, 3] = 1e9
    readings.times[800] = readings.times[700]
    readings.times[900] = 2**62
    readings.times[1000:] += DAY
    expected = run_scoring(model, readings, every_reading=every_reading)
    for batch_size in (1, 7):
        state = AssetState("asset")
        results = []
        for start in range(0, len(readings), batch_size):
            batch = readings.select_rows(slice(start, start + batch_size))
            results.append(run_scoring(model, batch, state, every_reading=every_reading))
            state = msgspec.msgpack.decode(msgspec.msgpack.encode(results[-1].state), type=AssetState)
        for field_name in ("outcome", "score", "incdgof", "tier", "alarm", "top_sensor"):
            actual = np.concatenate([getattr(result.scores, field_name) for result in results])
            np.testing.assert_array_equal(actual, getattr(expected.scores, field_name))
        assert [alert for result in results for alert in result.alerts] == expected.alerts
    assert {kind for kind, _ in get_events(expected)} == {"process", "sensor", "input"}


def test_scoring_and_explanation_do_not_mutate_model_or_readings(model):
    serialized_model = serialize_model(model)
    readings = build_readings(generate_noise(200) + np.linspace(0, 20, 200)[:, None])
    original_values = readings.values.copy()
    assert run_scoring(model, readings, every_reading=True).alerts
    compute_expected_values(model, readings)
    assert serialize_model(model) == serialized_model
    assert (readings.values == original_values).all()


@pytest.mark.parametrize("bias", [0, 12])
def test_reading_with_missing_value_is_scored_and_marked(model, bias):
    values = generate_noise(50)
    values[40, 2] = np.nan
    values[40, 0] = bias
    scores = run_scoring(model, values).scores
    assert np.argwhere(scores.missing).tolist() == [[40, 2]]
    assert (scores.score[40] > 1) == bool(bias)
    assert scores.score[40] > 0


def test_unscored_reading_has_reason_and_nan_score(model):
    for result, reason in (
        (run_scoring(None, generate_noise(1)), "no model"),
        (run_scoring(model, [[0, 0, *[np.nan] * 4]]), "too few values"),
    ):
        assert get_outcomes(result) == [reason]
        assert np.isnan(result.scores.score).all()
        assert np.isnan(result.scores.incdgof).all()


def test_training_rejects_short_history():
    with pytest.raises(InvalidInputError, match="too little history"):
        train_on_values(generate_noise(19))


@pytest.mark.parametrize(("row_count", "sensor_count"), [(30, 50), (20, 21), (1000, 4)])
def test_rank_deficient_history_gives_usable_model(row_count, sensor_count):
    history = generate_noise(row_count, sensor_count, 0)
    history[:, 1] = history[:, 0]
    values = generate_noise(400, sensor_count)
    values[:, 1] = values[:, 0]
    values[300:, 3] += 30
    result = run_scoring(train_on_values(history), values)
    assert get_top_sensors(result) == ["s03"]
    assert result.scores.alarm[305:].all()


def test_long_silence_is_one_episode_and_resets_filters(model):
    state = run_scoring(model, generate_noise(50) + 1).state
    alerts = []
    for hour in range(1, 25):
        state, _, step_alerts = run_step(model, state, IdleEvent(hour * HOUR), AlertingConfig())
        alerts += step_alerts
    resumed_readings = build_readings(generate_noise(50, seed=2), LIVE_START + DAY)
    result = run_scoring(model, resumed_readings, state)
    assert [(alert.kind, alert.event) for alert in alerts + result.alerts] == [
        ("silence", "raised"),
        ("silence", "cleared"),
    ]
    # Only the slow baseline survives the gap.
    np.testing.assert_allclose(result.scores.score, run_scoring(model, resumed_readings).scores.score, atol=0.01)


def test_late_repeated_and_future_readings_do_not_affect_other_scores(model):
    ordered = build_readings(generate_noise(40))
    disordered = ordered.select_rows(np.array([*range(20), 19, 5, 0, *range(20, 40)]))
    disordered.times[22] = 4_070_908_800 * SECOND
    result = run_scoring(model, disordered)
    assert get_outcomes(result) == ["normal"] * 20 + ["repeated", "late", "ahead of time"] + ["normal"] * 20
    expected_scores = run_scoring(model, ordered).scores.score
    np.testing.assert_array_equal(np.delete(result.scores.score, [20, 21, 22]), expected_scores)


@pytest.mark.parametrize("clock_error", [HOUR, 3 * DAY, 26_000 * DAY])
@pytest.mark.parametrize("rows", [slice(0, 1), slice(10, 11), slice(10, 15)], ids=["first", "one", "five"])
def test_watermark_rolls_back_after_wrong_timestamps(model, rows, clock_error):
    readings = build_readings(generate_noise(60))
    readings.times[rows] += clock_error
    assert get_outcomes(run_scoring(model, readings))[30:] == ["normal"] * 30
