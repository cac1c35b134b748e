"""The current worker, on real Kafka, resumes from what an earlier release stored while an episode was open."""

import gzip
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from confluent_kafka import Producer

from tests.support.deployment import encode_native_messages
from tests.support.records import select_rows
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import SECOND, Readings
from worker.store import database, tables

RELEASE_DIRECTORIES = sorted((Path(__file__).parents[1] / "formats").glob("[0-9]*"))
HEALTHY_ROW_COUNT = 300


@pytest.fixture(params=RELEASE_DIRECTORIES, ids=lambda directory: directory.name)
def release_directory(request):
    return request.param


def decompress_file(path, output_directory):
    output_path = output_directory / path.stem
    output_path.write_bytes(gzip.decompress(path.read_bytes()))
    return output_path


def write_state_topic(deployment, checkpoint):
    """Store `checkpoint` as the state of the asset `pump` on partition 0 of the sensor topic."""
    deployment.create_topic("state", **{"cleanup.policy": "compact"})
    producer = Producer({"bootstrap.servers": deployment.brokers})
    producer.produce(deployment.get_topic_name("state"), checkpoint, f"{deployment.sensor_topic}/0/pump", partition=0)
    assert producer.flush(30) == 0


@pytest.mark.parametrize("model_source", ["database", "model file"])
def test_open_episode_clears_under_its_old_id(deployment, release_directory, tmp_path, model_source):
    database_path = decompress_file(release_directory / "plantwatch.sqlite.gz", tmp_path)
    deployment.settings["db"] = f"sqlite:///{database_path}"
    assert deployment.run_command("db", "upgrade").returncode == 0
    checkpoint = (release_directory / "asset.msgpack").read_bytes()
    [old_episode] = msgspec.msgpack.decode(checkpoint)[1]["state"]["open"]
    episode_id = old_episode["alert"]["id"]
    deployment.create_topic(partitions=1)
    write_state_topic(deployment, checkpoint)
    expected_version = 1
    if model_source == "model file":
        model_path = decompress_file(release_directory / "model.json.gz", tmp_path)
        result = deployment.run_command("models", "import", model_path, "--promote")
        assert result.returncode == 0, result.stderr
        expected_version = 2

    # The readings that follow the stored state, with the scores that the release gave them. The fault then ends.
    expected = json.loads((release_directory / "next.json").read_text())
    faulty = Readings("pump", tuple(expected["sensors"]), np.array(expected["times"]), np.array(expected["values"]))
    healthy = simulate_pump("pump", HEALTHY_ROW_COUNT, 1, expected["times"][-1] + SECOND)
    deployment.produce(encode_native_messages(faulty) + encode_native_messages(healthy))
    worker = deployment.start_worker("--agents", "scorer,recorder")
    worker.wait_until(lambda: deployment.count_committed_inputs() == len(faulty) + len(healthy), "the scores")

    scores = deployment.read_json("scores")[: len(faulty)]
    assert [score["score"] for score in scores] == pytest.approx(expected["scores"])
    assert {score["model"] for score in scores} == {expected_version}
    process_alerts = [alert for alert in deployment.read_json("alerts") if alert["kind"] == "process"]
    assert [(alert["id"], alert["event"]) for alert in process_alerts] == [(episode_id, "cleared")]
    engine = database.connect(deployment.settings["db"])
    worker.wait_until(lambda: select_rows(engine, tables.episodes, id=episode_id)[0].ended, "the episode's end in SQL")
    engine.dispose()
