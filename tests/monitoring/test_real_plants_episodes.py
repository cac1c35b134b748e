"""Episodes that follow a fault: settling into drift, second faults, stops, growth and acceptance."""

import msgspec
import numpy as np
import pytest

from tests.support.real_plants import (
    DAY_ROWS,
    HISTORY_ROWS,
    build_plant_readings,
    generate_ar1_series,
    generate_pump,
    get_day_shift_mask,
    score_columns,
    train_on_columns,
)
from tests.support.synthetic_asset import (
    build_readings,
    generate_noise,
    get_events,
    get_raised_alerts,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.monitoring.config import AlertingConfig, SensorConfig
from worker.monitoring.messages import NOTIFYING_EVENTS, ScoringOverrides
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.readings import to_timestamp

LIVE_ROWS = 30 * DAY_ROWS
FAULT_ROW = 5 * DAY_ROWS + 80
SECOND_FAULT_ROW = 20 * DAY_ROWS + 80


@pytest.fixture(scope="module")
def model():
    return train_on_columns(generate_pump(HISTORY_ROWS, 0))


def get_row(result, time):
    return int(np.searchsorted(result.scores.readings.times, to_timestamp(time)))


def get_named_sensors(result, start_row, row_count=40):
    """Return the first sensor of each notifying process alert in `row_count` readings from `start_row`."""
    return [
        alert.sensors[0].name
        for alert in result.alerts
        if alert.kind == "process"
        and alert.event in NOTIFYING_EVENTS
        and start_row <= get_row(result, alert.time) < start_row + row_count
    ]


def generate_overhauled_pump():
    columns = generate_pump(LIVE_ROWS, 1)
    columns["vibration"][FAULT_ROW:] *= 0.85
    return columns


def test_lasting_offset_becomes_one_drift_and_is_not_called_normal(model):
    result = score_columns(model, generate_overhauled_pump())
    [process] = get_raised_alerts(result)
    [drift] = get_raised_alerts(result, "drift")
    [cleared] = [alert for alert in result.alerts if alert.event == "cleared"]
    assert (cleared.id, cleared.continued_by) == (process.id, drift.id)
    assert "normal" not in cleared.summary
    assert (drift.sensors[0].name, drift.sensors[0].offset) == ("vibration", pytest.approx(-0.315, rel=0.2))
    assert not result.scores.alarm[FAULT_ROW + DAY_ROWS :].any()


@pytest.mark.parametrize(("sensor", "offset"), [("bearing", 6), ("flow", -6), ("vibration", 0.8), ("vibration", -0.4)])
def test_fault_during_a_drift_raises_a_process_episode(model, sensor, offset):
    columns = generate_overhauled_pump()
    columns[sensor][SECOND_FAULT_ROW:] += offset
    assert get_named_sensors(score_columns(model, columns), SECOND_FAULT_ROW)[0] == sensor


def test_repair_clears_the_drift_without_a_page(model):
    columns = generate_pump(LIVE_ROWS, 1)
    columns["bearing"][FAULT_ROW:SECOND_FAULT_ROW] += 6
    result = score_columns(model, columns)
    assert get_events(result)[-1] == ("drift", "cleared")
    assert SECOND_FAULT_ROW < get_row(result, result.alerts[-1].time) < SECOND_FAULT_ROW + 2 * DAY_ROWS
    assert len(get_raised_alerts(result)) == 1


@pytest.mark.parametrize("first_offset", [4, 40, 4000])
def test_second_fault_during_an_episode_is_named(model, first_offset):
    columns = generate_pump(FAULT_ROW + 50, 1)
    columns["bearing"][FAULT_ROW:] += first_offset
    columns["flow"][FAULT_ROW + 25 :] -= 8
    result = score_columns(model, columns)
    assert "flow" in get_named_sensors(result, FAULT_ROW + 25)
    assert [involved.sensor.name for involved in result.alerts[-1].history.involved] == ["bearing", "flow"]
    assert len(get_raised_alerts(result)) == 1


def test_cleared_alert_gives_onset_peak_and_every_blamed_sensor():
    model = train_on_values(generate_noise(2000, seed=0))
    values = generate_noise(1000)
    values[100:130, 0] -= 10
    values[125:800, 1] += 80
    result = run_scoring(model, values)
    history = result.alerts[-1].history
    assert result.alerts[-1].event == "cleared"
    assert (history.onset.sensors[0].name, history.peak.sensors[0].name) == ("s00", "s01")
    assert history.peak.score == result.scores.score.max()
    assert history.present.score < 1
    first, second = history.involved
    assert (get_row(result, first.first), get_row(result, second.first)) == (100, 125)
    assert get_row(result, first.last) < 140 < 700 < get_row(result, second.last)


def test_small_offset_does_not_keep_the_alarm_open():
    model = train_on_values(generate_noise(HISTORY_ROWS, seed=0), interval_seconds=600)
    values = generate_noise(HISTORY_ROWS)
    values[:, 3] += 1.5
    result = run_scoring(model, build_readings(values, interval_seconds=600))
    assert result.scores.alarm.mean() < 0.03
    assert get_top_sensors(result, "drift")[-1] == "s03"
    assert "s03" not in get_named_sensors(result, 7 * DAY_ROWS, HISTORY_ROWS)


def test_lasting_deviation_on_a_machine_that_stops_each_night_is_one_episode():
    model = train_on_columns(generate_pump(HISTORY_ROWS, 0, get_day_shift_mask(HISTORY_ROWS)))
    is_running = get_day_shift_mask(HISTORY_ROWS)
    columns = generate_pump(HISTORY_ROWS, 1, is_running)
    columns["vibration"] += 0.8 * is_running
    result = score_columns(model, columns)
    assert get_top_sensors(result) == get_top_sensors(result, "drift") == ["vibration"]
    assert ("drift", "cleared") not in get_events(result)


def test_fault_beyond_a_dip_in_the_history_is_named():
    def add_ph(columns, seed):
        return columns | {"ph": 7 + 0.05 * generate_ar1_series(len(columns["flow"]), 20, seed + 700)}

    history = add_ph(generate_pump(HISTORY_ROWS, 0), 0)
    history["ph"][3000:3200] -= 1
    columns = add_ph(generate_pump(LIVE_ROWS, 1), 1)
    columns["ph"][FAULT_ROW:] -= 1.8
    assert get_named_sensors(score_columns(train_on_columns(history), columns), FAULT_ROW)[0] == "ph"


def test_sensor_with_a_wild_history_does_not_mask_the_others():
    def add_turbidity(columns, seed):
        rng = np.random.default_rng(seed)
        return columns | {"turbidity": np.exp(1.5 * generate_ar1_series(len(columns["flow"]), 5, rng.integers(1000)))}

    model = train_on_columns(add_turbidity(generate_pump(HISTORY_ROWS, 0), 0))
    columns = add_turbidity(generate_pump(LIVE_ROWS, 1), 1)
    columns["vibration"][FAULT_ROW:] += 0.6
    assert get_named_sensors(score_columns(model, columns), FAULT_ROW, 60)[0] == "vibration"


def test_sensor_that_turns_erratic_becomes_drift_and_does_not_mask_the_others(model):
    columns = generate_pump(LIVE_ROWS, 1)
    columns["current"][FAULT_ROW:] += np.random.default_rng(0).normal(0, 8, LIVE_ROWS - FAULT_ROW)
    columns["bearing"][SECOND_FAULT_ROW:] += 6
    result = score_columns(model, columns)
    assert get_top_sensors(result, "drift") == ["current"]
    assert result.scores.alarm[FAULT_ROW:SECOND_FAULT_ROW].mean() < 0.1
    assert "bearing" in get_named_sensors(result, SECOND_FAULT_ROW)


@pytest.mark.parametrize("interval_seconds", [60, 600, 3600])
def test_ramp_ends_as_process_and_step_as_drift(interval_seconds):
    model = train_on_values(generate_noise(HISTORY_ROWS, seed=0), interval_seconds=interval_seconds)

    def get_open_kinds(offsets):
        values = generate_noise(10_000)
        values[:, 3] += offsets
        state = run_scoring(model, build_readings(values, interval_seconds=interval_seconds)).state
        return {episode.alert.kind for episode in state.open_episodes}

    assert "process" in get_open_kinds(np.linspace(0, 8, 10_000))
    assert get_open_kinds(8) == {"drift"}


def test_drift_gives_its_rate_and_the_time_to_the_process_limit():
    rules = (SensorConfig(name="vibration", process_high=4.0),)
    model = train_on_columns(generate_pump(HISTORY_ROWS, 0), sensors=rules)
    columns = generate_pump(HISTORY_ROWS, 1)
    columns["vibration"] += 0.01 * np.arange(HISTORY_ROWS) / DAY_ROWS
    sensor = [alert for alert in score_columns(model, columns).alerts if alert.kind == "drift"][-1].sensors[0]
    assert sensor.rate.low < 0.01 < sensor.rate.high
    assert sensor.limit == 4.0
    assert sensor.days_to_limit.low < (4.0 - sensor.value) / 0.01 < sensor.days_to_limit.high


def test_accepted_drift_clears_and_stays_allowed_for(model):
    readings = build_plant_readings(generate_overhauled_pump())
    state = run_scoring(model, readings.select_rows(slice(SECOND_FAULT_ROW))).state
    accepted = run_step(model, state, ScoringOverrides(accepted_drifts=(("command", None),)), AlertingConfig())
    assert get_events(accepted) == [("drift", "cleared")]
    assert not run_scoring(model, readings.select_rows(slice(SECOND_FAULT_ROW, None)), accepted.state).alerts


@pytest.mark.parametrize("batch_size", [1, 7])
def test_settling_and_drift_are_independent_of_batching_and_restarts(model, batch_size):
    columns = generate_pump(900, 1)
    columns["bearing"][50:600] += 6
    columns["current"][300:] += np.random.default_rng(0).normal(0, 8, 600)
    readings = build_plant_readings(columns)
    expected = run_scoring(model, readings)
    assert {("drift", "raised"), ("drift", "updated"), ("process", "cleared")} <= set(get_events(expected))
    state = AssetState("asset")
    results = []
    for start in range(0, len(readings), batch_size):
        results.append(run_scoring(model, readings.select_rows(slice(start, start + batch_size)), state))
        state = msgspec.msgpack.decode(msgspec.msgpack.encode(results[-1].state), type=AssetState)
    np.testing.assert_array_equal(np.concatenate([result.scores.score for result in results]), expected.scores.score)
    assert [alert for result in results for alert in result.alerts] == expected.alerts


def test_onset_of_a_settled_fault_does_not_mask_a_smaller_fault_in_that_sensor(model):
    columns = generate_pump(LIVE_ROWS, 1)
    columns["bearing"][FAULT_ROW:] += 6
    columns["bearing"][FAULT_ROW : FAULT_ROW + 10] += 200
    columns["bearing"][FAULT_ROW + DAY_ROWS :] += 6
    assert "bearing" in get_named_sensors(score_columns(model, columns), FAULT_ROW + DAY_ROWS)


def test_level_change_across_unscored_readings_is_not_a_jump():
    def generate_values(row_count, seed):
        return np.column_stack([generate_ar1_series(row_count, 300, 10 * seed + sensor) for sensor in range(3)])

    history = generate_values(HISTORY_ROWS, 0)
    values = np.r_[history[1000:1200], np.full((500, 3), np.nan), history[5000:5200]]
    model = train_on_values(history, interval_seconds=600)
    assert not get_raised_alerts(run_scoring(model, build_readings(values, interval_seconds=600)))
