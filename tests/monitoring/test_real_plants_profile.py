"""Stops, seasons, counters, angles and dirty histories, with default settings and 60 days of history."""

import numpy as np
import pytest

from tests.support.real_plants import (
    DAY_ROWS,
    HISTORY_ROWS,
    build_plant_readings,
    generate_ar1_series,
    generate_pump,
    generate_turbine,
    get_day_shift_mask,
    get_outcome_mask,
    get_roles,
    score_columns,
    train_on_columns,
)
from tests.support.synthetic_asset import get_raised_alerts, get_top_sensors, run_scoring
from worker.monitoring.config import SensorConfig
from worker.monitoring.model.serialization import deserialize_model, serialize_model
from worker.monitoring.scoring.preparation import preprocess_readings

LIVE_ROWS = 20 * DAY_ROWS
LIVE_RANGE = np.arange(LIVE_ROWS)
FAULT_ROW = 10 * DAY_ROWS + 80  # in the early afternoon


def get_report(model):
    return "\n".join(model.report.lines)


def get_sensors_named_at_fault(result):
    """Return the first sensor of each process alert in the 30 readings from FAULT_ROW."""
    first_time, last_time = result.scores.readings.times[[FAULT_ROW, FAULT_ROW + 30]] / 1e6
    return [
        alert.sensors[0].name
        for alert in result.alerts
        if alert.kind == "process" and alert.event != "cleared" and first_time <= alert.time.timestamp() <= last_time
    ]


def assert_quiet(result):
    """Assert that the pages fit the default budget, which allows one in these 20 days."""
    assert len(get_raised_alerts(result) + get_raised_alerts(result, "sensor")) <= 1
    assert result.scores.alarm.mean() < 0.02


@pytest.fixture(scope="module")
def pump_model():
    return train_on_columns(generate_pump(HISTORY_ROWS, 0))


@pytest.fixture(scope="module")
def duty_model():
    return train_on_columns(generate_pump(HISTORY_ROWS, 0, get_day_shift_mask(HISTORY_ROWS)))


def test_pump_that_shakes_while_off_is_quiet_and_its_hot_bearing_is_named(duty_model):
    is_running = get_day_shift_mask(LIVE_ROWS)
    columns = generate_pump(LIVE_ROWS, 1, is_running)
    columns["vibration"] += 0.4 * ~is_running
    result = score_columns(duty_model, columns)
    assert_quiet(result)
    assert (get_outcome_mask(result, "off") == ~is_running).all()
    assert 2 <= get_outcome_mask(result, "starting up").sum() / 20 <= 24
    assert "Off, and not scored, while" in get_report(duty_model)

    columns["bearing"][FAULT_ROW:] += 6
    assert get_sensors_named_at_fault(score_columns(duty_model, columns))[0] == "bearing"


def test_one_sensor_that_leaves_rest_is_scored(duty_model):
    columns = generate_pump(LIVE_ROWS, 1, is_running=False)
    columns["current"][FAULT_ROW:] += 30
    result = score_columns(duty_model, columns)
    assert get_outcome_mask(result, "off")[:FAULT_ROW].all()
    assert result.scores.alarm[FAULT_ROW + 30]


def test_infer_off_false_scores_every_stop():
    model = train_on_columns(generate_pump(HISTORY_ROWS, 0, get_day_shift_mask(HISTORY_ROWS)), infer_off=False)
    assert np.isfinite(score_columns(model, generate_pump(500, 1, is_running=False)).scores.score).all()


def test_two_pumps_that_alternate_have_no_off_state():
    is_first_running = get_day_shift_mask(HISTORY_ROWS)
    first = generate_pump(HISTORY_ROWS, 0, is_first_running)
    second = generate_pump(HISTORY_ROWS, 1, ~is_first_running)
    model = train_on_columns(first | {f"second_{name}": values for name, values in second.items()})
    assert model.profile.rest_limits is None
    assert model.profile.mode_fractions == pytest.approx((2 / 3, 1 / 3), abs=0.02)


def test_stop_that_the_history_never_had_becomes_off_and_then_starts_up(pump_model):
    restart_row = 17 * DAY_ROWS
    result = score_columns(pump_model, generate_pump(LIVE_ROWS, 1, (LIVE_RANGE < 200) | (restart_row <= LIVE_RANGE)))
    assert len(get_raised_alerts(result) + get_raised_alerts(result, "sensor")) <= 1
    assert get_outcome_mask(result, "off")[210:restart_row].all()
    assert get_outcome_mask(result, "starting up")[restart_row]
    assert np.isfinite(result.scores.score[restart_row + 40 :]).all()
    assert not result.scores.alarm[210:].any()


def test_pump_that_loses_flow_and_pressure_is_not_off(pump_model):
    columns = generate_pump(300, 1)
    for name, factor in (("flow", 0.02), ("pressure", 0.1), ("current", 0.5)):
        columns[name][200:] *= factor
    assert score_columns(pump_model, columns).scores.alarm[210:260].all()


def test_trips_are_listed_and_a_long_stop_in_good_wind_is_raised():
    is_available = np.arange(HISTORY_ROWS) % (3 * DAY_ROWS) >= 18
    model = train_on_columns(generate_turbine(HISTORY_ROWS, 0, is_available))
    assert "trips, in which power stopped although wind was high" in get_report(model)
    assert get_roles(model) == {"wind": "context"}
    assert_quiet(score_columns(model, generate_turbine(LIVE_ROWS, 1)))

    is_stopped = (LIVE_RANGE >= FAULT_ROW) & (LIVE_RANGE < FAULT_ROW + 5 * DAY_ROWS)
    result = score_columns(model, generate_turbine(LIVE_ROWS, 1, ~is_stopped))
    assert result.scores.alarm[is_stopped].any()
    assert not get_outcome_mask(result, "off").any()


@pytest.mark.parametrize("context", [(), ("flow",), ("flow", "ambient")])
def test_cold_outage_in_the_history_does_not_hide_doubled_vibration(context):
    is_running = np.abs(np.arange(HISTORY_ROWS) - 4000) > 3 * DAY_ROWS
    model = train_on_columns(generate_pump(HISTORY_ROWS, 0, is_running), context=context)
    assert "Left out 1 stop with" in get_report(model)
    columns = generate_pump(LIVE_ROWS, 1)
    assert_quiet(score_columns(model, columns))
    columns["vibration"][FAULT_ROW:] *= 2
    assert get_sensors_named_at_fault(score_columns(model, columns))[0] == "vibration"


@pytest.mark.parametrize(
    "response", [lambda excess: 0 * excess, lambda excess: excess], ids=["levels off", "continues"]
)
def test_declared_context_outside_its_range_is_marked_and_does_not_alarm(response):
    def generate_basin(row_count, seed, warming):
        rng = np.random.default_rng(seed)
        water = 8 + np.sin(np.arange(row_count) / 200) + warming
        effect = np.minimum(water, 9) + response(np.maximum(water - 9, 0))
        noise = rng.normal(0, 0.05, (3, row_count))
        return {
            "water": water,
            "oxygen": 12 - 0.4 * effect + noise[0],
            "salt": 3 * effect + noise[1],
            "ph": 7 + noise[2],
        }

    model = train_on_columns(generate_basin(HISTORY_ROWS, 0, 0), context=("water",))
    columns = generate_basin(LIVE_ROWS, 1, np.linspace(0, 10, LIVE_ROWS))
    result = score_columns(model, columns)
    assert_quiet(result)
    assert (result.scores.extrapolated == (columns["water"] > model.sensor_statistics.observed_max[-1])).all()
    columns["ph"][FAULT_ROW:] -= 1
    assert get_sensors_named_at_fault(score_columns(model, columns))[0] == "ph"


@pytest.mark.parametrize(
    "change",
    [{"extra_ambient": np.linspace(0, 16, LIVE_ROWS)}, {"extra_load": 0.15 * np.sin(LIVE_RANGE / 900) ** 2}],
    ids=["spring", "record load"],
)
def test_sensors_that_keep_their_relation_beyond_the_trained_range_are_quiet(pump_model, change):
    columns = generate_pump(LIVE_ROWS, 1, **change)
    assert_quiet(score_columns(pump_model, columns))
    columns["bearing"][FAULT_ROW:] += 6
    assert get_sensors_named_at_fault(score_columns(pump_model, columns))[0] == "bearing"


def test_ambient_sensor_is_context_and_is_still_checked(pump_model):
    assert get_roles(pump_model) == {"ambient": "context"}
    columns = generate_pump(LIVE_ROWS, 1)
    columns["ambient"][FAULT_ROW:] += 15
    assert get_sensors_named_at_fault(score_columns(pump_model, columns))[0] == "ambient"


@pytest.mark.parametrize(("frozen_fraction", "is_monitored"), [(0.6, True), (0.9, False)])
def test_frozen_sensor_is_reported_and_not_learnt(frozen_fraction, is_monitored):
    history = generate_pump(HISTORY_ROWS, 0)
    first_row = int((1 - frozen_fraction) * HISTORY_ROWS)
    history["bearing"][first_row:] = history["bearing"][first_row]
    model = train_on_columns(history)
    assert "bearing was frozen, and is not learnt" in get_report(model)
    assert ("bearing" in model.sensors) is is_monitored
    assert_quiet(score_columns(model, generate_pump(LIVE_ROWS, 1)))


@pytest.mark.parametrize("rests_in_history", [False, True])
def test_analyser_that_rests_at_zero_for_half_of_each_day_pages_once_at_most(rests_in_history):
    def add_analyser(columns, seed, does_rest):
        rows = np.arange(len(columns["flow"]))
        analyser = 5 + 0.5 * generate_ar1_series(len(rows), 10, seed + 400)
        return columns | {"analyser": np.where(does_rest & (rows % DAY_ROWS >= DAY_ROWS / 2), 0, analyser)}

    model = train_on_columns(add_analyser(generate_pump(HISTORY_ROWS, 0), 0, rests_in_history), budget=0.1)
    result = score_columns(model, add_analyser(generate_pump(HISTORY_ROWS, 1), 1, True))
    assert len(get_raised_alerts(result, "sensor")) <= 1
    assert len(get_raised_alerts(result)) <= 1


def test_recurring_dropout_pages_again_only_when_it_lasts_or_after_a_quiet_month(pump_model):
    columns = generate_pump(HISTORY_ROWS, 1)
    for day in (1, 2, 3, 4, 40):
        columns["flow"][day * DAY_ROWS :][:20] = np.nan
    columns["flow"][50 * DAY_ROWS :] = np.nan
    result = score_columns(pump_model, columns)
    first_time = result.scores.readings.times[0] / 1e6
    assert [(alert.time.timestamp() - first_time) // 86_400 for alert in get_raised_alerts(result, "sensor")] == [
        1,
        40,
        50,
    ]
    assert result.scores.missing[2 * DAY_ROWS].any()


def test_empty_rows_are_not_a_sensor_fault_but_a_sensor_that_stays_empty_is(pump_model):
    columns = generate_pump(600, 1)
    for values in columns.values():
        values[100:400] = np.nan
    result = score_columns(pump_model, columns)
    assert not get_raised_alerts(result, "sensor")
    assert get_outcome_mask(result, "too few values")[100:400].all()
    columns["flow"][400:] = np.nan
    assert get_top_sensors(score_columns(pump_model, columns), "sensor") == ["flow"]


def add_counters(columns, start_total, rate_factor=1.0):
    """Add a totalizer that rolls over at 100,000, and an hour meter that is reset once."""
    row_count = len(columns["flow"])
    total = (start_total + np.cumsum(columns["flow"] * rate_factor / 6)) % 100_000
    hours = np.r_[51_234 + np.arange(row_count // 3) / 6, np.arange(row_count - row_count // 3) / 6]
    return columns | {"total": total.round(2), "hours": hours}


@pytest.fixture(scope="module")
def counter_model():
    return train_on_columns(add_counters(generate_pump(HISTORY_ROWS, 0), 20_000))


def test_counters_are_watched_as_rates_across_rollovers_and_resets(counter_model):
    assert get_roles(counter_model) == {"ambient": "context", "total": "counter", "hours": "counter"}
    assert_quiet(score_columns(counter_model, add_counters(generate_pump(LIVE_ROWS, 1), 90_000)))
    rate_factors = np.where(LIVE_RANGE < FAULT_ROW, 1, 1.2)
    result = score_columns(counter_model, add_counters(generate_pump(LIVE_ROWS, 1), 90_000, rate_factors))
    assert get_sensors_named_at_fault(result)[0] == "total"


def test_declared_role_replaces_the_inferred_one():
    sensors = (SensorConfig(name="TOTAL", role="measurement"), SensorConfig(name="flow", role="context"))
    model = train_on_columns(add_counters(generate_pump(2000, 0), 0), sensors=sensors)
    assert get_roles(model).keys() - {"ambient"} == {"flow", "hours"}


def generate_yaw(row_count, seed, heading, spread=30):
    rng = np.random.default_rng(seed)
    direction = heading + spread * generate_ar1_series(row_count, 50, seed + 500)
    return {"direction": direction % 360, "nacelle": (direction + rng.normal(0, 2, row_count)) % 360}


def test_angle_scores_as_the_same_data_turned_by_half_a_circle():
    scores = []
    for heading in (0, 180):
        model = train_on_columns(generate_yaw(HISTORY_ROWS, 0, heading))
        columns = generate_yaw(LIVE_ROWS, 1, heading)
        columns["nacelle"][FAULT_ROW:] = (columns["nacelle"][FAULT_ROW:] + 20) % 360
        scores.append(score_columns(model, columns).scores)
    assert (scores[0].alarm == scores[1].alarm).mean() > 0.99
    assert scores[0].alarm[FAULT_ROW + 10]
    np.testing.assert_allclose(scores[0].score[:FAULT_ROW], scores[1].score[:FAULT_ROW], atol=0.05)


def test_angles_that_turn_through_the_whole_circle_are_quiet_and_a_value_outside_it_is_raised():
    model = train_on_columns(generate_yaw(HISTORY_ROWS, 0, 300, spread=150))
    columns = generate_yaw(LIVE_ROWS, 1, 300, spread=150)
    assert_quiet(score_columns(model, columns))
    columns["nacelle"][FAULT_ROW:] += 360
    assert get_sensors_named_at_fault(score_columns(model, columns))[0] == "nacelle"


def generate_loop(set_point, seed):
    rng = np.random.default_rng(seed)
    row_count = len(set_point)
    demand = generate_ar1_series(row_count, 30, seed + 600)
    return {
        "target": set_point,
        "temperature": set_point + rng.normal(0, 0.2, row_count),
        "inflow": 20 + demand + rng.normal(0, 0.1, row_count),
        "outflow": 20 + demand + rng.normal(0, 0.1, row_count),
    }


@pytest.mark.parametrize("trained_levels", [(70.0,), (70.0, 74.0)])
@pytest.mark.parametrize("live_level", [72.0, 80.0])
def test_set_point_may_move_only_if_the_process_follows(trained_levels, live_level):
    model = train_on_columns(generate_loop(np.resize(np.repeat(trained_levels, 500), HISTORY_ROWS), 0))
    assert get_roles(model) == {"target": "set point"}
    columns = generate_loop(np.where(LIVE_RANGE < FAULT_ROW, 70.0, live_level), 1)
    assert not score_columns(model, columns).scores.alarm[FAULT_ROW + 20 :].any()
    columns["temperature"][FAULT_ROW:] -= live_level - 70
    assert score_columns(model, columns).scores.alarm[FAULT_ROW + 20]


def test_switch_that_is_logged_on_change_is_held():
    def add_bypass(columns, is_logged):
        is_open = np.arange(len(columns["flow"])) // 100 % 2
        columns["pressure"] -= is_open
        return columns | {"bypass": np.where(is_logged & (np.diff(is_open, prepend=-1) != 0), is_open, np.nan)}

    model = train_on_columns(add_bypass(generate_pump(HISTORY_ROWS, 0), True))
    assert get_roles(model)["bypass"] == "switch"
    result = score_columns(model, add_bypass(generate_pump(LIVE_ROWS, 1), True))
    assert_quiet(result)
    assert result.scores.missing is None
    assert score_columns(model, add_bypass(generate_pump(LIVE_ROWS, 1), LIVE_RANGE < 50)).scores.alarm[150]


@pytest.mark.parametrize(
    ("rules", "offset", "is_raised"),
    [
        ({"direction": "high"}, -8, False),
        ({"direction": "high"}, 4, True),
        ({"direction": "low"}, 8, False),
        ({"min_deviation": 6}, 4, False),
        ({"min_deviation": 6}, -4, False),
        ({"min_deviation": 6}, 8, True),
    ],
)
def test_rules_ignore_harmless_deviations_only(rules, offset, is_raised):
    model = train_on_columns(generate_pump(3000, 0), sensors=(SensorConfig(name="bearing", **rules),))
    columns = generate_pump(3000, 0)
    columns["bearing"][FAULT_ROW:] += offset
    result = score_columns(model, columns)
    assert get_sensors_named_at_fault(result)[:1] == (["bearing"] if is_raised else [])
    assert np.median(result.scores.incdgof[FAULT_ROW:]) > np.median(result.scores.incdgof[:FAULT_ROW])
    if not is_raised:
        assert not result.alerts
        columns["vibration"][FAULT_ROW + 10 :] += 1
        assert get_sensors_named_at_fault(score_columns(model, columns))[0] == "vibration"


def test_profiled_scoring_is_independent_of_batching_and_of_serialization():
    def generate_columns(row_count, seed, **changes):
        columns = add_counters(generate_pump(row_count, seed, get_day_shift_mask(row_count), **changes), 95_000)
        return columns | generate_yaw(row_count, seed, 0)

    rules = (SensorConfig(name="bearing", direction="high", process_high=90),)
    model = train_on_columns(generate_columns(3000, 0), sensors=rules)
    columns = generate_columns(900, 1, extra_load=np.linspace(0, 0.2, 900))
    columns["winding"][np.arange(900) % 200 > 150] = 0
    readings = build_plant_readings(columns)
    expected = run_scoring(model, readings)
    restored_model = deserialize_model(*serialize_model(model))
    results = []
    for start in range(0, 900, 7):
        state = results[-1].state if results else None
        results.append(run_scoring(restored_model, readings.select_rows(slice(start, start + 7)), state))
    np.testing.assert_array_equal(np.concatenate([result.scores.score for result in results]), expected.scores.score)
    assert [alert for result in results for alert in result.alerts] == expected.alerts
    assert results[-1].state == expected.state
    assert (preprocess_readings(model, readings).running_mask == np.isfinite(expected.scores.score)).all()
