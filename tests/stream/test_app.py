"""The whole worker on real Kafka, observed through its topics, database and metrics."""

import base64
import json
import os
import re

import numpy as np
import pytest
import sqlalchemy as sql

from tests.support.deployment import encode_native_messages
from tests.support.scorer_harness import TRAINING_END, train_pump_model
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.readings import SECOND, to_datetime
from worker.store import database, models

ASSETS = ("pump-1", "pump-2", "pump-3")
ROW_COUNT = 1500


@pytest.fixture
def trained_deployment(deployment):
    engine = database.connect(deployment.settings["db"])
    for asset in ASSETS:
        models.save_model(engine, asset, train_pump_model())
    engine.dispose()
    deployment.create_topic()
    return deployment


def simulate_fault(asset, seed=1):
    return inject_fault(simulate_pump(asset, ROW_COUNT, seed, TRAINING_END), "flow", 700, 800, -20)


def interleave_messages(runs):
    return [message for messages in zip(*map(encode_native_messages, runs), strict=True) for message in messages]


def wait_for_scores(deployment, worker, expected_count):
    """Return the score messages by asset, once there are exactly `expected_count`."""
    worker.wait_until(lambda: len(deployment.read_messages("scores")) >= expected_count, "the scores")
    scores = deployment.read_json("scores")
    assert len(scores) == expected_count
    return {asset: [score for score in scores if score["asset"] == asset] for asset in ASSETS}


def read_alerts(deployment, event):
    return [alert for alert in deployment.read_json("alerts") if alert["event"] == event]


def assert_scores_match_step(runs, scores_by_asset):
    for run in runs:
        expected = run_step(train_pump_model(), AssetState(run.asset), run, AlertingConfig()).scores
        np.testing.assert_array_equal([score["score"] for score in scores_by_asset[run.asset]], expected.score)


def test_replayed_fault_raises_an_explained_episode_and_is_audited(deployment, postgres_url, shared_directory):
    deployment.settings["db"] = postgres_url
    data_directory = shared_directory / "data/plant/tep/plant"
    assert deployment.run_command("train", data_directory / "train.csv.gz", "--asset", "tep").returncode == 0
    deployment.create_topic()
    worker = deployment.start_worker()
    arguments = ("replay", data_directory / "fault04.csv.gz", "--asset", "tep", "--topic", deployment.sensor_topic)
    assert deployment.run_command(*arguments).returncode == 0

    with sql.create_engine(postgres_url, poolclass=sql.NullPool).connect() as connection:
        worker.wait_until(lambda: connection.scalar(sql.text("SELECT count(*) FROM audits")), "an audit")
    worker.wait_until(lambda: len(deployment.read_messages("scores")) >= 960, "the scores")
    scores = deployment.read_json("scores")
    first_alert = next(alert for alert in deployment.read_json("alerts") if alert["kind"] == "process")
    assert len({score["time"] for score in scores}) == len(scores) == 960
    assert first_alert["time"] in [score["time"] for score in scores[160:166]]
    assert first_alert["sensors"][0]["name"] in ("XMV_10", "XMEAS_9")


def test_invalid_message_is_dead_lettered_and_the_others_are_scored_once(trained_deployment):
    runs = [simulate_fault(asset, seed) for seed, asset in enumerate(ASSETS)]
    reading_count = len(ASSETS) * ROW_COUNT
    messages = interleave_messages(runs)
    messages.insert(2000, ("pump-1", b"\xff not JSON"))
    trained_deployment.produce(messages)
    worker = trained_deployment.start_worker(alerting={"silence": 3600})

    assert_scores_match_step(runs, wait_for_scores(trained_deployment, worker, reading_count))
    [dead_letter] = trained_deployment.read_json("dead-letters")
    assert base64.b64decode(dead_letter["value"]) == b"\xff not JSON"
    assert "JSON" in dead_letter["reason"]
    top_sensors = [(alert["asset"], alert["sensors"][0]["name"]) for alert in read_alerts(trained_deployment, "raised")]
    assert sorted(top_sensors) == [(asset, "flow") for asset in ASSETS]
    worker.wait_until(lambda: worker.get_metric("plantwatch_recorded_readings_total") == reading_count, "the recorder")
    assert worker.get_metric("plantwatch_dead_letters_total") == 1
    assert worker.stop() == 0
    assert all(json.loads(line)["event"] for line in worker.log.splitlines())


def test_unkeyed_readings_are_repartitioned_by_asset(trained_deployment):
    runs = [simulate_fault(asset, seed) for seed, asset in enumerate(ASSETS)]
    trained_deployment.produce((None, value) for _, value in interleave_messages(runs))
    worker = trained_deployment.start_worker()
    assert_scores_match_step(runs, wait_for_scores(trained_deployment, worker, len(ASSETS) * ROW_COUNT))


def test_late_reading_and_reading_without_a_model_are_unscored_with_a_reason(trained_deployment):
    messages = encode_native_messages(simulate_pump("pump-1", 100))
    messages.append(messages.pop(10))
    trained_deployment.produce([*messages, *encode_native_messages(simulate_pump("untrained", 1))])
    wait_for_scores(trained_deployment, trained_deployment.start_worker(), 101)
    unscored = [score for score in trained_deployment.read_json("scores") if score["status"] == "unscored"]
    assert sorted((score["asset"], score["reason"], score["score"]) for score in unscored) == [
        ("pump-1", "late", None),
        ("untrained", "no model", None),
    ]


def test_from_latest_skips_the_backlog_of_a_new_group_only(trained_deployment):
    messages = encode_native_messages(simulate_pump("pump-1", 30))
    trained_deployment.produce(messages[:10])
    worker = trained_deployment.start_worker("--from", "latest", "--agents", "scorer").wait_until_ready()
    trained_deployment.produce(messages[10:20])
    wait_for_scores(trained_deployment, worker, 10)
    worker.stop()
    trained_deployment.produce(messages[20:])
    worker = trained_deployment.start_worker("--from", "latest", "--agents", "scorer")
    scores = wait_for_scores(trained_deployment, worker, 20)
    assert scores["pump-1"][0]["time"] == to_datetime(START + 10 * SECOND).isoformat().replace("+00:00", "Z")


def test_group_silence_raises_one_alert_and_clears_when_the_assets_return(trained_deployment):
    messages = interleave_messages([simulate_pump(asset, 20) for asset in ASSETS])
    trained_deployment.produce(messages[:30])
    worker = trained_deployment.start_worker("--agents", "scorer", alerting={"silence": 3})
    [raised] = worker.wait_until(lambda: trained_deployment.read_json("alerts"), "the silence alert")
    assert (raised["kind"], raised["assets"]) == ("silence", list(ASSETS))
    trained_deployment.produce(messages[30:])
    worker.wait_until(lambda: len(trained_deployment.read_json("alerts")) > 1, "the second alert")
    cleared = trained_deployment.read_json("alerts")[1]
    assert (cleared["id"], cleared["event"]) == (raised["id"], "cleared")


def test_group_silence_clears_when_its_assets_are_retired(trained_deployment):
    trained_deployment.produce(interleave_messages([simulate_pump(asset, 10) for asset in ASSETS]))
    worker = trained_deployment.start_worker("--agents", "scorer,recorder", alerting={"silence": 2})
    [raised] = worker.wait_until(lambda: trained_deployment.read_json("alerts"), "the silence alert")
    assert trained_deployment.run_command("assets", "retire", "pump-*").returncode == 0
    worker.wait_until(lambda: raised["id"] in [alert["id"] for alert in read_alerts(trained_deployment, "cleared")])


def test_sender_with_a_stuck_clock_raises_silence(trained_deployment):
    messages = encode_native_messages(simulate_pump("pump-1", 10))
    worker = trained_deployment.start_worker("--agents", "scorer", alerting={"silence": 10}).wait_until_ready()
    trained_deployment.produce(messages)

    def resend_and_count_alerts():
        trained_deployment.produce(messages[-1:])
        return worker.get_metric("plantwatch_alerts_total")

    worker.wait_until(resend_and_count_alerts, "the silence alert")
    [alert] = trained_deployment.read_json("alerts")
    assert alert["kind"] == "silence"
    # A late check adds at most MAX_PROGRESS_INTERVAL_SECONDS.
    assert re.fullmatch("readings come, but their time has not moved on for 1[012] s", alert["summary"])


def test_episodes_of_an_unsubscribed_topic_are_cleared_despite_a_missing_topic(trained_deployment):
    trained_deployment.produce(encode_native_messages(simulate_fault("pump-1").select_rows(slice(750))))
    worker = trained_deployment.start_worker("--agents", "scorer")
    raised = worker.wait_until(lambda: trained_deployment.read_json("alerts"), "the fault's alert")[0]
    worker.stop()
    trained_deployment.create_topic("renamed")
    trained_deployment.produce(encode_native_messages(simulate_pump("pump-2", 10)), "renamed")
    new_topic = trained_deployment.get_topic_name("renamed")
    worker = trained_deployment.start_worker("--agents", "scorer", "--topic", new_topic, "--topic", "^no-such-.*")
    wait_for_scores(trained_deployment, worker, 760)
    [cleared] = worker.wait_until(lambda: read_alerts(trained_deployment, "cleared"))
    assert cleared["id"] == raised["id"]
    assert cleared["summary"] == f"topic {trained_deployment.sensor_topic} is no longer read"


def test_small_topic_limits_and_the_consumer_protocol_stop_nothing(trained_deployment):
    for suffix in ("scores", "records", "dead-letters"):
        trained_deployment.create_topic(suffix, partitions=1, **{"max.message.bytes": 256 << 10})
    invalid_values = [os.urandom(size) for size in (220_000, 150_000, 150_000)]
    run = simulate_pump("pump-1", 20_000, 1, TRAINING_END)
    trained_deployment.produce([*(("pump-1", value) for value in invalid_values), *encode_native_messages(run)])
    worker = trained_deployment.start_worker("--agents", "scorer,recorder", kafka={"group.protocol": "consumer"})
    worker.wait_until(lambda: worker.get_metric("plantwatch_recorded_readings_total") == len(run), "the recorder")

    dead_letters = trained_deployment.read_json("dead-letters")
    assert [letter["size"] for letter in dead_letters] == list(map(len, invalid_values))
    truncated_value, *whole_values = [base64.b64decode(letter["value"]) for letter in dead_letters]
    assert truncated_value == invalid_values[0][: max(190_000, len(truncated_value))]
    assert whole_values == invalid_values[1:]
    assert worker.stop() == 0
