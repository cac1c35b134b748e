"""Model changes, new partitions, retention and slow operations under a running worker."""

import itertools
import json
import re
import time

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from tests.chaos.conftest import WORKLOAD
from tests.chaos.fault_injection import INJECTION_LOG_PREFIX, build_faulty_command
from tests.chaos.workload import SAMPLE_INTERVAL, train_pump_model
from tests.chaos.workload_deployment import SESSION_TIMEOUT_SECONDS
from tests.support.deployment import encode_native_messages
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.model.serialization import serialize_model
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.store import models, tables

FAST_METADATA_REFRESH = {"topic.metadata.refresh.interval.ms": 500}


def add_partitions(system, count):
    system.admin.create_partitions([NewPartitions(system.sensor_topic, count)])[system.sensor_topic].result()


def delete_all_records(system, suffix):
    """Simulate retention on a topic, and return the number of offsets deleted."""
    partition_ends = [TopicPartition(system.get_topic_name(suffix), partition, -1) for partition in range(4)]
    return sum(future.result().low_watermark for future in system.admin.delete_records(partition_ends).values())


class AssetPublisher:
    """Publishes one asset's readings in small batches."""

    def __init__(self, system, readings):
        self.system = system
        self.asset = readings.asset
        self.unsent_messages = iter(encode_native_messages(readings))
        self.sent_count = 0

    def publish_next(self, count=20):
        for key, value in itertools.islice(self.unsent_messages, count):
            self.system.producer.produce(self.system.sensor_topic, value, key)
            self.sent_count += 1

    def read_scores(self):
        return [score for score in self.system.read_json("scores") if score["asset"] == self.asset]

    def publish_and_check_model(self, version):
        self.publish_next()
        return [score["model"] for score in self.read_scores()[-1:]] == [version]


def test_promotion_and_rollback_under_load_lose_no_scores(system):
    readings = inject_fault(simulate_pump("pump-2", 40_000, sample_interval=SAMPLE_INTERVAL), "flow", 10, 40_000, 40)
    publisher = AssetPublisher(system, readings)
    worker = system.start_worker("--agents", "scorer", alerting={"silence": 3600})
    models.save_model(system.engine, "pump-2", train_pump_model(seed=1))
    worker.wait_until(lambda: publisher.publish_and_check_model(1))
    for command, version in (("promote", 2), ("rollback", 1)):
        process = system.start_command("models", command, "pump-2")
        worker.wait_until(lambda version=version: publisher.publish_and_check_model(version), f"model {version}")
        assert process.wait() == 0
    worker.wait_until(lambda: len(publisher.read_scores()) >= publisher.sent_count)

    scores = publisher.read_scores()
    sent_messages = encode_native_messages(readings)[: publisher.sent_count]
    assert [score["values"] for score in scores] == [json.loads(value)["values"] for _, value in sent_messages]
    assert [version for version, _ in itertools.groupby(score["model"] for score in scores)] == [1, 2, 1]
    for version in (1, 2):  # IncDGOF is stateless, so it depends only on the model
        expected = run_step(
            train_pump_model(version - 1),
            AssetState("pump-2"),
            readings.select_rows(slice(publisher.sent_count)),
            AlertingConfig(),
        ).scores
        version_rows = [row for row, score in enumerate(scores) if score["model"] == version]
        assert [scores[row]["incdgof"] for row in version_rows] == pytest.approx(
            expected.incdgof[version_rows], rel=1e-5
        )
    events = [alert["event"] for alert in system.read_json("alerts") if alert["kind"] == "process"]
    assert (events.count("raised"), events.count("cleared")) == (1, 0)


def test_corrupt_or_newer_model_is_rejected_and_previous_stays_in_use(system):
    publishers = [
        AssetPublisher(system, simulate_pump(asset, 20_000, sample_interval=SAMPLE_INTERVAL))
        for asset in ("pump-2", "pump-3")
    ]
    worker = system.start_worker("--agents", "scorer")
    worker.wait_until(lambda: all([publisher.publish_and_check_model(1) for publisher in publishers]))  # noqa: C419
    metadata, arrays = serialize_model(train_pump_model())
    newer_metadata = metadata | {"format": metadata["format"] + 1}
    invalid_columns = {
        "pump-2": {"arrays": arrays[:-9]},
        "pump-3": {"meta": newer_metadata, "checksum": models.compute_checksum(newer_metadata, arrays)},
    }
    for asset, columns in invalid_columns.items():
        models.save_model(system.engine, asset, train_pump_model())
        with system.engine.begin() as connection:
            update = tables.models.update().filter_by(asset=asset)
            connection.execute(update.filter_by(version=1).values(status="replaced"))
            connection.execute(update.filter_by(version=2).values(status="in use", replaces=1, **columns))
    worker.wait_until(lambda: re.search("pump-2: model 2 .*corrupt", worker.log))
    worker.wait_until(lambda: re.search("pump-3: model 2 .*newer", worker.log))
    for publisher in publishers:
        publisher.publish_next()
        worker.wait_until(lambda publisher=publisher: len(publisher.read_scores()) == publisher.sent_count)
        assert {(score["model"], score["status"]) for score in publisher.read_scores()} == {(1, "normal")}


def test_assets_moved_to_new_partition_are_scored_and_episodes_clear(system):
    asset_readings = [
        inject_fault(simulate_pump(asset, 400, sample_interval=SAMPLE_INTERVAL), "flow", 100, 300, 40)
        for asset in WORKLOAD.asset_names[1:]
    ]
    worker = system.start_worker("--agents", "scorer,recorder", kafka=FAST_METADATA_REFRESH, alerting={"silence": 4})

    def get_open_episodes():
        last_events = {
            alert["id"]: alert["event"] for alert in system.read_json("alerts") if alert["kind"] == "process"
        }
        return [episode for episode, event in last_events.items() if event != "cleared"]

    system.produce(message for readings in asset_readings for message in encode_native_messages(readings)[:200])
    worker.wait_until(lambda: len(get_open_episodes()) == len(asset_readings))
    add_partitions(system, 11)
    system.produce(message for readings in asset_readings for message in encode_native_messages(readings)[200:])
    worker.wait_until(lambda: len(system.read_messages("scores")) == 400 * len(asset_readings), "every score")
    assert {score["status"] for score in system.read_json("scores")} == {"normal", "anomalous"}
    worker.wait_until(lambda: not get_open_episodes(), "every episode to clear")
    assert any("another partition" in alert["summary"] for alert in system.read_json("alerts"))


@pytest.mark.parametrize("injection_point", ["auditing", "restore"])
def test_slow_audit_or_restore_blocks_neither_heartbeat_nor_scoring(system, injection_point):
    agents = "scorer" if injection_point == "restore" else "scorer,recorder,auditor"
    kafka_config = (
        system.settings["kafka"] | FAST_METADATA_REFRESH | {"max.poll.interval.ms": 1000 * SESSION_TIMEOUT_SECONDS}
    )
    worker = system.start_worker(
        "--agents", agents, program=build_faulty_command(injection_point, "hang"), kafka=kafka_config
    ).wait_until_ready()
    system.publish_workload(0.8)
    worker.wait_until(lambda: system.has_scored(0.8))
    if injection_point == "restore":
        add_partitions(system, 5)
    worker.wait_until(lambda: INJECTION_LOG_PREFIX in worker.log)
    started_at = time.monotonic()
    score_count = len(system.read_messages("scores"))
    readings = simulate_pump("pump-2", 1000, start=WORKLOAD.end_time, sample_interval=SAMPLE_INTERVAL)
    for key, value in encode_native_messages(readings):
        system.producer.produce(system.sensor_topic, value, key, partition=0)
        score_count += 1
        worker.wait_until(lambda score_count=score_count: len(system.read_messages("scores")) >= score_count)
        if time.monotonic() - started_at > SESSION_TIMEOUT_SECONDS + 1:
            break
    assert worker.get("/healthz")[0] == 200
    assert "restarting from" not in worker.log.partition(INJECTION_LOG_PREFIX)[2]


def test_alert_reports_messages_deleted_by_retention_before_consumption(system):
    def get_reported_losses():
        matches = [
            re.match(r"(\d+) messages .* before the (\w+)", alert["summary"]) for alert in system.read_json("alerts")
        ]
        return {
            agent: sum(int(match[1]) for match in matches if match and match[2] == agent)
            for agent in ("scorer", "recorder")
        }

    scorer = system.start_worker("--agents", "scorer", instance="one")
    system.publish_workload(0.3)
    scorer.wait_until(lambda: system.has_scored(0.3))
    scorer.stop()
    system.publish_workload(0.6)
    system.producer.flush()
    unread_counts = {
        "scorer": delete_all_records(system, "sensors") - system.count_committed_inputs(),
        "recorder": delete_all_records(system, "records"),
    }
    system.publish_workload()
    worker = system.start_worker("--agents", "scorer,recorder", instance="one")
    worker.wait_until(
        lambda: system.has_scored() and get_reported_losses() == unread_counts, f"alerts of {unread_counts}"
    )
    assert unread_counts["scorer"] > 5000 and unread_counts["recorder"] > 10
