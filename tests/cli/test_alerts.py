"""`plantwatch alerts` and `plantwatch assets`."""

import json
import signal
import subprocess
from statistics import median

import pytest

from tests.support.deployment import PLANTWATCH_COMMAND, encode_native_messages
from tests.support.local_worker import LocalWorker
from tests.support.records import make_alert, write_records
from worker.monitoring.backtesting.simulation import inject_fault
from worker.readings import get_current_timestamp
from worker.store.actions import load_overrides


def test_ack_accepts_only_unambiguous_id_prefix(local_worker):
    write_records(local_worker.engine, alerts=[make_alert(id="abc1"), make_alert(id="abd2")])
    assert "several episodes" in local_worker.run_command("alerts", "ack", "ab")[1]
    assert "no episode" in local_worker.run_command("alerts", "ack", "%")[1]
    local_worker.run_successfully("alerts", "ack", "abd", "--by", "operator")
    assert [episode["acknowledged_by"] for episode in local_worker.run_json("alerts", "list")] == [None, "operator"]


@pytest.mark.parametrize("duration_arguments", [[], ["--for", "0m"], ["--for", "ever"]])
def test_shelve_requires_valid_duration(local_worker, duration_arguments):
    assert local_worker.run_command("alerts", "shelve", "pump", *duration_arguments)[0] == 2
    assert local_worker.select_rows("actions") == []


def test_list_describes_the_whole_course_of_an_open_episode(local_worker):
    local_worker.train_model()
    readings = inject_fault(local_worker.generate_readings(900), "flow", 100, 400, -12)
    local_worker.process_readings(inject_fault(readings, "bearing_temp", 380, 900, 200))
    local_worker.process_readings(inject_fault(local_worker.generate_readings(300), "bearing_temp", 0, 300, 40))
    [episode] = local_worker.run_json("alerts", "list", "--kind", "process", "--worst")
    assert [episode[f"{phase}_sensor"] for phase in ("onset", "peak", "present")] == [
        "flow",
        "bearing_temp",
        "bearing_temp",
    ]
    assert episode["onset_score"] < episode["present_score"] < episode["peak_score"] / 2
    assert episode["present_at"] == "2026-01-01T01:26:39Z"  # the last reading, which sent no alert
    assert "flow, bearing_temp" in local_worker.run_successfully("alerts", "list").replace(" and", ",")


def get_mute_reason(local_worker, alert):
    return load_overrides(local_worker.engine).get_mute_reason(alert, get_current_timestamp())


@pytest.mark.parametrize("asset_pattern", ["pump", "pu*"])
def test_sensor_shelf_is_limited_to_the_tier_of_the_open_episode(local_worker, asset_pattern):
    write_records(local_worker.engine, alerts=[make_alert()])
    local_worker.run_successfully("alerts", "shelve", asset_pattern, "--sensor", "flow", "--for", "1h")
    assert get_mute_reason(local_worker, make_alert()) == "shelved"
    assert get_mute_reason(local_worker, make_alert("escalated", tier="strong")) is None


def test_episode_option_shelves_and_unshelves_the_members_of_a_group(local_worker):
    write_records(local_worker.engine, alerts=[make_alert(asset="*", kind="silence", assets=("pump", "fan"))])
    assert "2 assets: shelved" in local_worker.run_successfully("alerts", "shelve", "--episode", "e1", "--for", "1h")
    assert [get_mute_reason(local_worker, make_alert(asset=asset)) for asset in ("fan", "mill")] == ["shelved", None]
    local_worker.run_successfully("alerts", "unshelve", "--episode", "e1")
    assert get_mute_reason(local_worker, make_alert(asset="fan")) is None
    assert local_worker.run_command("alerts", "unshelve")[0] == 2


def test_accept_takes_only_an_open_drift(local_worker):
    write_records(local_worker.engine, alerts=[make_alert(id="p1"), make_alert(id="d1", kind="drift")])
    assert "only a drift can be accepted" in local_worker.run_command("alerts", "accept", "p1")[1]
    assert "flow drift accepted by" in local_worker.run_successfully("alerts", "accept", "d1", "--sensor", "flow")
    [(_, sensor)] = load_overrides(local_worker.engine).get_scoring_overrides("pump", None).accepted_drifts
    assert sensor == "flow"


def test_action_warns_of_unknown_asset_or_sensor(local_worker):
    local_worker.train_model(300)
    assert "has no sensor flwo" in local_worker.run_successfully("assets", "relearn", "pump", "--sensor", "flwo")
    assert "No known asset matches pmup" in local_worker.run_successfully("assets", "shadow", "pmup")


def test_actions_reach_running_worker_alerts_topic_and_database(deployment, brokers, monkeypatch):
    local_worker = LocalWorker(deployment.settings["db"])
    local_worker.train_model()
    deployment.create_topic()
    worker = deployment.start_worker().wait_until_ready()
    monkeypatch.setenv("PLANTWATCH_NAME", deployment.name)
    monkeypatch.setattr("worker.cli.submission.RECORDING_TIMEOUT_SECONDS", 120)

    def submit_action(*arguments):
        previous_count = len(local_worker.select_rows("actions"))
        assert local_worker.run_command(*arguments, "--by", "operator", use_kafka=True)[0] == 0
        assert len(local_worker.select_rows("actions")) == previous_count + 1

    def score_readings(readings):
        previous_count = len(deployment.read_messages("scores"))
        deployment.produce(encode_native_messages(readings))
        worker.wait_until(
            lambda: len(deployment.read_messages("scores")) == previous_count + len(readings), "the scores"
        )
        return deployment.read_json("scores")[previous_count:]

    submit_action("alerts", "shelve", "pu*", "--for", "1h", "--sensor", "flow")
    score_readings(local_worker.generate_fault(100, "flow", -20).select_rows(slice(200)))
    [episode] = worker.wait_until(lambda: local_worker.select_rows("episodes"), "the episode")
    assert (episode.muted, episode.ended) == ("shelved", None)
    submit_action("alerts", "ack", episode.id)
    submit_action("assets", "maintenance", "pump")
    assert {score["reason"] for score in score_readings(local_worker.generate_readings(10))} == {"maintenance"}
    submit_action("assets", "resume", "pump")
    initial_median = median(score["score"] for score in score_readings(local_worker.generate_readings(200)))
    submit_action("assets", "budget", "pump", 100_000)
    assert (
        median(score["score"] for score in score_readings(local_worker.generate_readings(200))) > 1.2 * initial_median
    )
    [episode] = local_worker.select_rows("episodes", id=episode.id)
    assert (episode.acknowledged_by, episode.ending) == ("operator", "closed for maintenance")

    command = [*PLANTWATCH_COMMAND, "alerts", "tail", "--from-start", "--json"]
    with subprocess.Popen(command, env=deployment.build_environment(), stdout=subprocess.PIPE, text=True) as tail:
        operator_events = []
        while "budgeted" not in operator_events:
            alert = json.loads(tail.stdout.readline())
            if alert.get("by") == "operator":
                operator_events.append(alert["event"])
        tail.send_signal(signal.SIGTERM)
    assert operator_events == ["shelved", "acknowledged", "maintenance", "resumed", "budgeted"]
