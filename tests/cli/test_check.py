"""`plantwatch check` on real Kafka."""

import json
import sys

import pytest

from tests.support.layouts import build_messages, encode_kepware, encode_native
from worker.cli.main import main
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import Readings
from worker.store import database, models

PUMP_READINGS = simulate_pump("line.pump", 40)


@pytest.fixture
def run_check(deployment, monkeypatch, capsys):
    def run_command(*arguments, **settings):
        monkeypatch.setattr("os.environ", deployment.build_environment(**settings))
        monkeypatch.setattr("worker.logs.configure_logging", lambda: None)
        monkeypatch.setattr(sys, "argv", ["plantwatch", "check", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


def publish_readings(deployment, encode, readings, topic_suffix="sensors"):
    deployment.create_topic(topic_suffix)
    deployment.produce([(message.key(), message.value()) for message in build_messages(encode, readings)], topic_suffix)


def test_check_shows_decoded_messages_and_creates_nothing(deployment, run_check, tmp_path):
    publish_readings(deployment, encode_native, PUMP_READINGS)
    exit_code, output = run_check("--sample", "10")
    assert exit_code == 0
    assert '10 of the newest 10 messages are read with layout = "native"' in output
    assert f"-> line.pump at 2026-01-01T00:00:39Z: speed={PUMP_READINGS.values[-1, 0]}" in output
    assert not list(tmp_path.iterdir())
    assert deployment.get_topic_name("scores") not in deployment.admin.list_topics().topics


def test_check_suggests_matching_layout(deployment, run_check):
    publish_readings(deployment, encode_kepware, PUMP_READINGS)
    exit_code, output = run_check()
    assert exit_code == 1
    assert 'layout = "kepware"' in output
    assert run_check(inputs={"sources": [{"topic": deployment.sensor_topic, "layout": "kepware"}]})[0] == 0


def test_check_reports_model_sensors_missing_from_messages(deployment, run_check):
    engine = database.connect(deployment.settings["db"])
    models.save_model(
        engine, PUMP_READINGS.asset, train_model(simulate_pump("pump", 600), TrainingConfig(reference_rows=128))
    )
    engine.dispose()
    publish_readings(
        deployment,
        encode_native,
        Readings(PUMP_READINGS.asset, ("rpm", *PUMP_READINGS.sensors[1:]), PUMP_READINGS.times, PUMP_READINGS.values),
    )
    exit_code, output = run_check("--json")
    [failure] = [result for result in json.loads(output) if result["status"] == "FAIL"]
    assert (exit_code, failure["subject"]) == (1, PUMP_READINGS.asset)
    assert failure["text"].startswith("its model expects speed, and gets no good value")


def test_check_samples_every_topic_matching_a_pattern(deployment, run_check):
    for topic_suffix in ("in.a", "in.b"):
        publish_readings(deployment, encode_native, PUMP_READINGS, topic_suffix)
    exit_code, output = run_check("--topic", f"^{deployment.name}.in")
    assert (exit_code, output.count("40 of the newest 40")) == (0, 2)


def test_check_continues_after_a_failure(deployment, run_check, tmp_path):
    (tmp_path / "broken.db").write_text("not a database" * 100)
    deployment.create_topic("state")
    exit_code, output = run_check(db=f"sqlite:///{tmp_path}/broken.db")
    failed_subjects = [line.split(":")[0] for line in output.splitlines() if line.startswith("FAIL")]
    assert (exit_code, failed_subjects) == (1, ["FAIL database", "FAIL topics", f"FAIL {deployment.sensor_topic}"])


def test_check_rejects_pattern_matching_worker_topics(run_check):
    exit_code, output = run_check("--topic", "^test-")
    assert exit_code == 2
    assert "which plantwatch writes" in output
