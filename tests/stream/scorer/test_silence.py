"""Silence detection on FakeKafka, with a manual clock."""

from dataclasses import replace

import pytest

from tests.support import scorer_harness
from tests.support.live_alerts import make_live_command
from tests.support.records import make_scores, write_records
from tests.support.scorer_harness import TRAINING_END, ScorerHarness
from worker.errors import TransientError
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.scoring.reordering import CONFIRMATION_READING_COUNT
from worker.readings import SECOND
from worker.store import database, silences
from worker.stream.scorer import silence
from worker.stream.scorer.roles import build_scorer_roles
from worker.stream.scorer.source_tracker import DisconnectedAssets

SILENCE_SECONDS = 10
ASSETS = ("pump-1", "pump-2", "pump-3")


@pytest.fixture
def harness(sqlite_engine):
    harness = ScorerHarness(sqlite_engine, alerting={"silence": SILENCE_SECONDS})
    harness.save_models(*ASSETS)
    harness.run_for(4)
    return harness


def simulate_reading(asset, second):
    """Second 0 comes with its predecessors, since an asset's first readings wait until they prove to be in order."""
    row_count = 1 if second else CONFIRMATION_READING_COUNT
    return simulate_pump(asset, row_count, second, TRAINING_END + (second + 1 - row_count) * SECOND)


def score_reading(harness, asset, second=0, is_keyed=True):
    harness.publish_readings(simulate_reading(asset, second), is_keyed=is_keyed)
    harness.run_until_caught_up()


def list_silence_events(harness):
    return [(alert["asset"], alert["event"]) for alert in harness.read_json("alerts") if alert["kind"] == "silence"]


def is_state_deleted(harness, key):
    values = {message.key(): message.value() for message in harness.kafka.read_messages("plantwatch.state")}
    return values[key] is None


@pytest.mark.parametrize("is_keyed", [True, False])
def test_silence_is_raised_once_after_the_timeout_and_cleared_by_a_reading(harness, is_keyed):
    score_reading(harness, "pump-1", is_keyed=is_keyed)
    harness.run_for(SILENCE_SECONDS)
    assert list_silence_events(harness) == []

    harness.run_for(1)
    assert list_silence_events(harness) == [("pump-1", "raised")]

    harness.run_for(2 * SILENCE_SECONDS)
    score_reading(harness, "pump-1", 1, is_keyed)
    assert list_silence_events(harness) == [("pump-1", "raised"), ("pump-1", "cleared")]


def test_time_during_which_the_worker_is_stalled_does_not_count_as_silence(harness):
    score_reading(harness, "pump-1")
    harness.clock.advance(100 * SILENCE_SECONDS)
    harness.run_for(2)
    assert list_silence_events(harness) == []


def test_by_asset_scorer_counts_no_silence_while_the_sensor_scorer_makes_no_progress(harness):
    score_reading(harness, "pump-1", is_keyed=False)
    for _ in range(3 * SILENCE_SECONDS):
        harness.clock.advance(1)
        harness.run_cycle("by-asset")
    assert list_silence_events(harness) == []


def test_repeated_timestamp_raises_silence(harness):
    for _ in range(SILENCE_SECONDS + 1):
        score_reading(harness, "pump-1")
        harness.run_for(1)
    [alert] = harness.read_json("alerts")
    assert alert["kind"] == "silence"
    assert "readings come" in alert["summary"]


def test_suspended_asset_raises_no_silence_until_it_is_resumed(harness):
    score_reading(harness, "pump-1")
    harness.send_command(make_live_command("maintenance"))
    harness.run_for(2 * SILENCE_SECONDS)
    harness.send_command(make_live_command("resumed"))
    harness.run_for(SILENCE_SECONDS - 1)
    assert list_silence_events(harness) == []

    harness.run_for(3)
    assert list_silence_events(harness) == [("pump-1", "raised")]


@pytest.mark.parametrize(("field", "remaining_seconds"), [("interrupted", 4), ("reported", SILENCE_SECONDS)])
def test_interruption_pauses_the_timer_and_a_reported_outage_restarts_it(
    harness, monkeypatch, field, remaining_seconds
):
    statuses = [DisconnectedAssets()]
    roles = [
        replace(role, fetch_disconnected_assets=lambda: statuses[-1]) for role in build_scorer_roles(harness.settings)
    ]
    monkeypatch.setattr(scorer_harness, "build_scorer_roles", lambda settings: roles)
    harness.restart_worker()
    harness.run_for(4)
    score_reading(harness, "pump-1")
    harness.run_for(SILENCE_SECONDS - 4)
    statuses.append(DisconnectedAssets(**{field: frozenset({"pump-1"})}))
    harness.run_for(3 * SILENCE_SECONDS)
    statuses.append(DisconnectedAssets())
    harness.run_for(remaining_seconds)
    assert list_silence_events(harness) == []

    harness.run_for(1)
    assert list_silence_events(harness) == [("pump-1", "raised")]


def disable_database(monkeypatch):
    def raise_unavailable(engine):
        raise TransientError("the database is unavailable")

    monkeypatch.setattr(silences, "load_silence_tables", raise_unavailable)


@pytest.mark.parametrize("is_database_available", [True, False])
def test_group_silence_survives_a_restart_and_clears_when_half_of_its_assets_return(
    harness, monkeypatch, is_database_available
):
    for asset in ASSETS:
        score_reading(harness, asset)
    if not is_database_available:
        disable_database(monkeypatch)
    harness.run_for(SILENCE_SECONDS + (2 if is_database_available else silence.DATABASE_TIMEOUT_SECONDS + 1))
    [group_alert] = harness.read_json("alerts")
    assert group_alert["assets"] == list(ASSETS)

    monkeypatch.undo()
    harness.restart_worker()
    harness.run_for(3 * SILENCE_SECONDS)
    score_reading(harness, "pump-1", 1)
    harness.run_for(2)
    assert list_silence_events(harness) == [("*", "raised")]

    score_reading(harness, "pump-2", 1)
    harness.run_for(2)
    assert sorted(list_silence_events(harness)) == [("*", "cleared"), ("*", "raised"), ("pump-3", "raised")]
    assert {alert["id"] for alert in harness.read_json("alerts") if alert["asset"] == "*"} == {group_alert["id"]}


def test_outage_is_cleared_and_raised_anew_when_the_database_is_replaced(harness, tmp_path):
    for asset in ASSETS:
        score_reading(harness, asset)
    harness.run_for(2 * SILENCE_SECONDS)
    harness.engine = database.connect(f"sqlite:///{tmp_path}/replacement.db")
    harness.save_models(*ASSETS)
    harness.restart_worker()
    harness.run_for(3 * SILENCE_SECONDS)
    for asset in ASSETS:
        score_reading(harness, asset, 1)
    harness.run_for(3)
    harness.engine.dispose()

    assert list_silence_events(harness) == [("*", "raised"), ("*", "cleared")] * 2
    ids = [alert["id"] for alert in harness.read_json("alerts")]
    assert ids[0] == ids[1] != ids[2] == ids[3]


def test_outage_that_spans_workers_is_one_alert(harness):
    # The second worker has a broker of its own, so both relay the shared outbox.
    workers = [harness, ScorerHarness(harness.engine, alerting={"silence": SILENCE_SECONDS})]

    def run_workers(seconds):
        for worker in workers * seconds:
            worker.run_for(1)

    run_workers(4)
    for index, asset in enumerate(ASSETS):
        score_reading(workers[index % 2], asset)
    run_workers(3 * SILENCE_SECONDS)
    [alert] = harness.read_json("alerts")
    assert alert["assets"] == list(ASSETS)
    assert workers[1].read_json("alerts") == [alert]

    for index, asset in enumerate(ASSETS):
        score_reading(workers[index % 2], asset, 1)
    run_workers(3)
    assert [list_silence_events(worker) for worker in workers] == [[("*", "raised"), ("*", "cleared")]] * 2


def test_single_silence_is_raised_on_time_while_the_database_is_unavailable(harness, monkeypatch):
    score_reading(harness, "pump-1")
    disable_database(monkeypatch)
    harness.run_for(SILENCE_SECONDS + 1)
    assert list_silence_events(harness) == [("pump-1", "raised")]


def test_asset_with_newer_recorded_readings_is_evicted_without_a_silence(harness):
    score_reading(harness, "pump-1")
    write_records(harness.engine, [make_scores(simulate_reading("pump-1", 5))])
    harness.run_for(2 * SILENCE_SECONDS)
    assert list_silence_events(harness) == []
    assert is_state_deleted(harness, b"sensors/0/pump-1")


def test_idle_asset_without_a_model_is_evicted(harness, monkeypatch):
    monkeypatch.setattr(silence, "EVICTION_TIMEOUT_SECONDS", 20)
    score_reading(harness, "untrained")
    harness.run_for(20)
    assert not is_state_deleted(harness, b"sensors/0/untrained")

    harness.run_for(1)
    assert is_state_deleted(harness, b"sensors/0/untrained")
    assert harness.read_json("alerts") == []
