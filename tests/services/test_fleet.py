import pytest
import sqlalchemy as sql

from tests.support.console import LIVE_START, make_drift_alert, make_group_silence, record_asset, train_pump_model
from tests.support.records import make_alert, make_command, make_scores, write_records
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.overrides import build_action_alert
from worker.readings import DAY, HOUR, MINUTE, get_current_timestamp, to_datetime
from worker.services.fleet import AssetQuery, Shelf, find_asset_status, get_asset_status, query_fleet
from worker.store import models


@pytest.fixture
def sqlite_engine(local_worker):
    yield local_worker.engine
    local_worker.engine.dispose()


def get_fleet(engine, **query):
    return query_fleet(engine, AlertingConfig(), get_current_timestamp(), AssetQuery(**query))


def list_states(engine, **query):
    return [(status.asset, *status.states) for status in get_fleet(engine, **query).items]


def record_score(engine, asset, score):
    scores = make_scores(simulate_pump(asset, 1, 0, LIVE_START + HOUR), "anomalous", model=1)
    scores.score[:] = score
    write_records(engine, [scores])


def test_asset_status_has_the_overrides_and_omits_expired_shelves(engine):
    commands = [
        make_command("budgeted", budget=5.0),
        make_command("shadowed"),
        make_command("relearning", sensor="flow"),
        make_command("shelved", sensor="speed", until=to_datetime(START + HOUR)),
    ]
    write_records(engine, [make_scores(simulate_pump("pump", 5))], list(map(build_action_alert, commands)))
    status = get_asset_status(engine, AlertingConfig(), START, "pump")
    assert (status.budget, status.shadow, status.relearning) == (5.0, True, ("flow",))
    assert status.shelves == (Shelf("speed", to_datetime(START + HOUR)),)
    assert get_asset_status(engine, AlertingConfig(), START + HOUR, "pump").shelves == ()
    assert find_asset_status(engine, AlertingConfig(), START, "fan") is None


def test_asset_is_counted_and_filtered_under_each_of_its_states(engine):
    record_asset(engine, "a-healthy")
    record_asset(engine, "b-stopped-in-alarm", -200, age=HOUR)
    record_asset(engine, "c-drifting")
    models.save_model(engine, "d-new", train_pump_model())
    shelve = make_command("shelved", "a-healthy", until=to_datetime(get_current_timestamp() + HOUR))
    alerts = [make_drift_alert("c-drifting"), build_action_alert(shelve)]
    write_records(engine, [make_scores(simulate_pump("e-untrained", 5), "no model")], alerts)
    assert list_states(engine) == [
        ("b-stopped-in-alarm", "in alarm", "silent"),
        ("c-drifting", "drifting"),
        ("d-new", "not scored"),
        ("e-untrained", "not scored"),
        ("a-healthy", "normal", "shelved"),
    ]
    for state, count in get_fleet(engine).counts.items():
        assert count == sum(state in states for states in list_states(engine)) == get_fleet(engine, state=state).total
    assert list_states(engine, search="DRÌFT") == [("c-drifting", "drifting")]


def test_alarms_rank_by_the_present_score_whatever_their_tier_was(sqlite_engine):
    acknowledgement = make_command("acknowledged", "worsened", episode=make_alert(id="w", asset="worsened"))
    alerts = [make_alert(id="r", asset="recovering", tier="strong", score=500.0), acknowledgement.episode]
    write_records(sqlite_engine, alerts=[*alerts, build_action_alert(acknowledgement)])
    record_score(sqlite_engine, "recovering", 6)
    record_score(sqlite_engine, "worsened", 120)
    assert [(status.asset, status.score) for status in get_fleet(sqlite_engine).items] == [
        ("worsened", 120),
        ("recovering", 6),
    ]


@pytest.mark.parametrize(
    ("minutes_by_batch", "idle_duration", "expected_state"),
    [
        ([[0, 10, 20]], 25 * MINUTE, "normal"),
        ([[0], [10], [20]], 25 * MINUTE, "normal"),
        ([[0], [10, 20]], 25 * MINUTE, "normal"),
        ([[0, 10], [20]], 31 * MINUTE, "silent"),
        ([[0, 0.1], [600]], 25 * MINUTE, "silent"),  # an outage, and not a lower rate
    ],
)
def test_slowed_asset_is_silent_only_after_three_of_its_own_intervals(
    sqlite_engine, minutes_by_batch, idle_duration, expected_state
):
    models.save_model(sqlite_engine, "pump", train_pump_model())
    for minutes in minutes_by_batch:
        readings = simulate_pump("pump", len(minutes))
        readings.times[:] = [START + minute * MINUTE for minute in minutes]
        write_records(sqlite_engine, [make_scores(readings, model=1)], now=START + DAY)
    assert get_asset_status(sqlite_engine, AlertingConfig(), START + DAY + idle_duration, "pump").states == [
        expected_state
    ]


def test_group_silence_covers_only_the_members_that_have_not_resumed(sqlite_engine):
    record_asset(sqlite_engine, "stopped", age=HOUR)
    record_asset(sqlite_engine, "resumed")
    write_records(sqlite_engine, alerts=[make_group_silence("resumed", "stopped")])
    fleet = get_fleet(sqlite_engine)
    assert list_states(sqlite_engine) == [("stopped", "silent"), ("resumed", "normal")]
    assert fleet.items[0].silent_since == fleet.items[0].arrival_time
    assert [episode.id for episode in fleet.unassigned_episodes] == [fleet.items[0].conditions[0].episode.id]


def test_query_count_does_not_grow_with_the_fleet(sqlite_engine):
    queries = []
    sql.event.listen(sqlite_engine, "before_cursor_execute", lambda *_: queries.append(1))
    query_counts = []
    for asset_count in (1, 300):
        write_records(sqlite_engine, [make_scores(simulate_pump(f"{number:03}", 2)) for number in range(asset_count)])
        get_fleet(sqlite_engine)  # the first call also loads the overrides
        queries.clear()
        page = get_fleet(sqlite_engine, cursor="200")
        query_counts.append(len(queries))
    assert query_counts[0] == query_counts[1]
    assert ([int(status.asset) for status in page.items], page.next_cursor) == (list(range(200, 300)), None)
