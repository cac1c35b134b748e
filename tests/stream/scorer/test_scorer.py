"""The scorer on FakeKafka."""

import base64
from unittest.mock import patch

import numpy as np
import pytest
from confluent_kafka import KafkaError, KafkaException

from tests.support.live_alerts import make_live_command
from tests.support.scorer_harness import TRAINING_END, ScorerHarness, train_pump_model
from worker.errors import TransientError
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.readings import DAY
from worker.store import models
from worker.stream.kafka.consumer import CONSUME_COUNT, MAX_BUSY_LINGER_SECONDS, OFFSET_HEARTBEAT_SECONDS
from worker.stream.scorer.dead_letters import FLOOD_COUNT, FLOOD_RESET_SECONDS
from worker.stream.scorer.roles import build_scorer_roles
from worker.stream.scorer.scorer import INITIAL_BATCH_SIZE, SLOW_BATCH_SECONDS, Scorer

FAULTY_READINGS = inject_fault(simulate_pump("pump", 400, 1, TRAINING_END), "flow", 100, 200, -20)


@pytest.fixture
def harness(sqlite_engine):
    harness = ScorerHarness(sqlite_engine)
    harness.save_models("pump")
    return harness


def assert_scores_match_step(harness, readings):
    expected = run_step(train_pump_model(), AssetState(readings.asset), readings, AlertingConfig()).scores
    np.testing.assert_array_equal([score["score"] for score in harness.read_json("scores")], expected.score)


def test_scorer_commits_scores_records_state_and_offset(harness):
    harness.publish_readings(FAULTY_READINGS)
    harness.run_until_caught_up()
    assert_scores_match_step(harness, FAULTY_READINGS)
    assert harness.kafka.read_messages("plantwatch.records")
    state_keys = {message.key() for message in harness.kafka.read_messages("plantwatch.state")}
    assert state_keys == {
        b"sensors/0/pump",
        b"sensors/0/",
    }
    assert harness.kafka.committed_offsets["scorer", "sensors", 0] == len(FAULTY_READINGS)


def test_restart_after_failed_commit_scores_each_reading_once_and_keeps_episode_id(harness):
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(150)))
    harness.run_until_caught_up()
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(150, None)))
    harness.connections["scorer"].producer.commit_error = KafkaException(KafkaError(KafkaError._TIMED_OUT))
    with pytest.raises(KafkaException):
        harness.run_cycle()
    assert len(harness.read_json("scores")) == 150

    harness.restart_worker()
    harness.run_until_caught_up()
    assert_scores_match_step(harness, FAULTY_READINGS)
    alerts = harness.read_json("alerts")
    assert (alerts[0]["event"], alerts[-1]["event"]) == ("raised", "cleared")
    assert len({alert["id"] for alert in alerts}) == 1


def test_commit_rejected_by_a_rebalance_is_repeated_without_a_new_consumer(harness):
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(150)))
    harness.run_until_caught_up()
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(150, None)))
    producer = harness.connections["scorer"].producer
    producer.offsets_error = KafkaException(KafkaError(KafkaError.ILLEGAL_GENERATION))
    harness.run_cycle()
    assert len(harness.read_json("scores")) == 150
    load_count = harness.resources.model_cache.snapshot.generation

    harness.run_until_caught_up()
    assert_scores_match_step(harness, FAULTY_READINGS)
    assert [alert["event"] for alert in harness.read_json("alerts")].count("raised") == 1
    assert harness.resources.model_cache.snapshot.generation == load_count


def test_reassigned_partition_is_restored_from_the_state_topic(harness):
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(150)))
    harness.run_until_caught_up()
    client = harness.connections["scorer"].consumer.client
    client.schedule_revoke([("sensors", 0)])
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(150, None)))
    harness.run_until_caught_up()
    assert len(harness.read_json("scores")) == 150
    assert not harness.resources.model_cache.snapshot.models

    client.schedule_assign([("sensors", 0)])
    harness.run_until_caught_up()
    assert_scores_match_step(harness, FAULTY_READINGS)


def test_idle_scorer_commits_only_its_heartbeat(harness):
    harness.publish_readings(simulate_pump("pump", 10, 1, TRAINING_END))
    harness.run_until_caught_up()
    producer = harness.connections["scorer"].producer
    commit_count = producer.commit_count
    state_record_count = len(harness.kafka.read_messages("plantwatch.state"))
    harness.run_for(3 * int(OFFSET_HEARTBEAT_SECONDS))
    assert producer.commit_count == commit_count + 3
    assert len(harness.kafka.read_messages("plantwatch.state")) == state_record_count


def test_partition_waits_for_its_model_during_a_database_outage(harness):
    harness.publish_readings(FAULTY_READINGS)
    with patch.object(models, "get_versions_in_use", side_effect=TransientError("the database is down")):
        harness.run_until_caught_up()
    assert harness.read_json("scores") == []
    assert not harness.scorers["scorer"].is_ready

    harness.run_until_caught_up()
    assert_scores_match_step(harness, FAULTY_READINGS)
    assert harness.scorers["scorer"].is_ready


def test_unkeyed_readings_of_two_partitions_are_repartitioned_in_time_order(sqlite_engine):
    harness = ScorerHarness(sqlite_engine, partition_count=2)
    harness.save_models("pump")
    for partition in (0, 1):
        harness.publish_readings(FAULTY_READINGS.select_rows(slice(partition, None, 2)), partition, is_keyed=False)
    harness.run_until_caught_up()
    harness.run_for(3)
    assert harness.kafka.read_messages("plantwatch.by-asset")
    assert_scores_match_step(harness, FAULTY_READINGS)


def test_disordered_readings_are_scored_in_order_across_a_restart(harness):
    order = np.argsort(np.arange(400) + np.random.default_rng(0).uniform(0, 5, 400))
    for rows in np.array_split(order, 7):
        harness.publish_readings(FAULTY_READINGS.select_rows(rows))
        harness.run_until_caught_up()
        harness.restart_worker()
    harness.run_until_caught_up()
    assert_scores_match_step(harness, FAULTY_READINGS)


def test_reading_after_a_hole_is_scored_when_the_wait_times_out(harness):
    harness.publish_readings(FAULTY_READINGS.select_rows(np.array([*range(20), 22])))
    harness.run_until_caught_up()
    assert len(harness.read_json("scores")) == 20
    harness.run_for(11)
    assert [score["status"] for score in harness.read_json("scores")] == ["normal"] * 21


def test_scoring_resumes_after_wrong_timestamps_that_look_like_an_outage(harness):
    wrong_readings = simulate_pump("pump", 5, 1, TRAINING_END + DAY)
    for readings in (FAULTY_READINGS.select_rows(slice(20)), wrong_readings):
        harness.publish_readings(readings)
    for row in range(20, 90):
        harness.publish_readings(FAULTY_READINGS.select_rows(slice(row, row + 1)))
        harness.run_for(1)
    statuses = [score["status"] for score in harness.read_json("scores")]
    assert (statuses[25], statuses[-1]) == ("unscored", "normal")


def test_unkeyed_readings_wait_for_the_backlog_of_another_worker(sqlite_engine):
    harness = ScorerHarness(sqlite_engine, partition_count=3)
    harness.save_models("pump")
    for partition in range(3):
        harness.publish_readings(FAULTY_READINGS.select_rows(slice(partition, 30, 3)), partition, is_keyed=False)
    harness.run_for(10)

    harness.resources.input_progress.set_group_backlog(harness.clock())
    harness.run_for(1)
    for partition in range(3):  # the last one stands for a worker that was down for a minute
        harness.run_for(30)
        rows = slice(30 + partition, None, 3)
        harness.publish_readings(FAULTY_READINGS.select_rows(rows), partition, is_keyed=False)
    harness.run_for(10)
    assert_scores_match_step(harness, FAULTY_READINGS)
    assert "silence" not in {alert["kind"] for alert in harness.read_json("alerts")}


def test_asset_limit_rejects_only_assets_without_a_model(sqlite_engine):
    harness = ScorerHarness(sqlite_engine, inputs={"limits": {"assets": 1}})
    harness.save_models("trained")
    for asset in ("a", "b", "trained"):
        harness.publish_readings(simulate_pump(asset, 3 if asset == "trained" else 1))
    harness.run_until_caught_up()
    assert {score["asset"] for score in harness.read_json("scores")} == {"a", "trained"}
    [dead_letter] = harness.read_json("dead_letters")
    assert base64.b64decode(dead_letter["key"]) == b"b"
    assert "inputs.limits.assets" in dead_letter["reason"]


def test_dead_letter_flood_raises_one_alert_that_clears_after_the_reset_time(harness):
    for _ in range(FLOOD_COUNT - 1):
        harness.kafka.append_message("sensors", "pump", "not JSON")
    harness.run_for(4)
    assert harness.read_json("alerts") == []

    harness.kafka.append_message("sensors", "pump", "not JSON")
    harness.run_for(3)
    [raised] = harness.read_json("alerts")
    assert (raised["kind"], raised["asset"]) == ("input", "sensors")

    harness.clock.advance(FLOOD_RESET_SECONDS)
    harness.run_for(1)
    assert [(alert["id"], alert["event"]) for alert in harness.read_json("alerts")[1:]] == [(raised["id"], "cleared")]


def test_command_suspends_scoring_and_is_published_once_across_a_restart(harness):
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(10)))
    harness.run_until_caught_up()
    harness.send_command(make_live_command("maintenance", asset="pump"))
    harness.run_for(1)
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(10, 11)))
    harness.run_for(1)
    assert harness.read_json("scores")[-1]["reason"] == "maintenance"

    harness.restart_worker()
    harness.run_for(5)
    assert [alert["event"] for alert in harness.read_json("alerts")] == ["maintenance"]


def test_alerts_of_an_asset_in_shadow_mode_are_muted(harness):
    harness.send_command(make_live_command("shadowed", asset="pump"))
    harness.run_for(1)
    harness.publish_readings(FAULTY_READINGS)
    harness.run_until_caught_up()
    assert [alert["muted"] for alert in harness.read_json("alerts") if alert["event"] == "raised"] == ["shadow"]


def test_batch_size_doubles_after_a_fast_full_batch_and_halves_after_a_slow_one(harness):
    harness.run_until_caught_up()
    scorer = harness.scorers["scorer"]
    assert scorer.batch_size == INITIAL_BATCH_SIZE

    harness.publish_readings(FAULTY_READINGS)
    harness.run_cycle()
    assert scorer.batch_size == 2 * INITIAL_BATCH_SIZE

    output = scorer.process(scorer.poll())
    harness.clock.advance(SLOW_BATCH_SECONDS + 1)
    scorer.commit(output)
    assert scorer.batch_size == INITIAL_BATCH_SIZE


def test_batch_that_outlasted_its_transaction_is_retried_in_halves(harness):
    harness.run_until_caught_up()
    harness.publish_readings(FAULTY_READINGS.select_rows(slice(30)))
    scorer = harness.scorers["scorer"]
    output = scorer.process(scorer.poll())
    harness.clock.advance(SLOW_BATCH_SECONDS + 1)
    harness.connections["scorer"].producer.commit_error = KafkaException(KafkaError(KafkaError._FENCED))
    with pytest.raises(KafkaException):
        scorer.commit(output)
    role, _ = build_scorer_roles(harness.settings)
    assert Scorer(harness.settings, role, harness.connections["scorer"], harness.resources).batch_size == 15


@pytest.mark.parametrize(("asset_count", "expected_seconds"), [(1, 0.004), (60, 0.25), (250, 0.5)])
def test_linger_time_grows_with_the_asset_count(sqlite_engine, asset_count, expected_seconds):
    harness = ScorerHarness(sqlite_engine)
    for index in range(asset_count):
        harness.publish_readings(simulate_pump(f"pump-{index}", 1))
    harness.run_until_caught_up()
    client = harness.connections["scorer"].consumer.client
    harness.publish_readings(simulate_pump("pump-0", 1))
    with patch.object(client, "consume", wraps=client.consume) as consume:
        harness.run_cycle()
    _, timeout_seconds = consume.call_args.args
    assert timeout_seconds == pytest.approx(expected_seconds)


def test_linger_time_is_short_once_a_batch_has_many_messages(harness):
    harness.run_until_caught_up()
    consumer = harness.connections["scorer"].consumer
    harness.publish_readings(simulate_pump("pump", CONSUME_COUNT + 5))
    with patch.object(consumer.client, "consume", wraps=consumer.client.consume) as consume:
        consumer.fetch_messages(1, linger_seconds=0.5)
    assert [call.args[1] for call in consume.call_args_list] == pytest.approx([1, 0.5, MAX_BUSY_LINGER_SECONDS])


def test_interleaved_assets_get_their_own_keys_and_the_scores_of_the_step(harness):
    assets = ["pump", "fan", "mixer"]
    harness.save_models("fan", "mixer")
    fleet = [simulate_pump(asset, 20, seed, TRAINING_END) for seed, asset in enumerate(assets)]
    for start in range(0, 20, 2):
        for readings in fleet:
            harness.publish_readings(readings.select_rows(slice(start, start + 2)))
        harness.run_until_caught_up()
    scores = harness.read_json("scores")
    keys = [message.key().decode() for message in harness.kafka.read_messages("plantwatch.scores")]
    assert keys == [score["asset"] for score in scores]
    for readings in fleet:
        expected = run_step(train_pump_model(), AssetState(readings.asset), readings, AlertingConfig()).scores
        actual = [score["score"] for score in scores if score["asset"] == readings.asset]
        np.testing.assert_array_equal(actual, expected.score)
