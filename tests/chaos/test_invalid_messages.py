"""One worker receives malformed, oversized and excessive messages."""

import base64
import json
import os
import urllib.parse

import pytest
import sqlalchemy as sql

from tests.chaos.conftest import WORKLOAD
from tests.chaos.workload import SAMPLE_INTERVAL, train_pump_model
from tests.chaos.workload_deployment import WorkloadDeployment
from tests.support.databases import create_postgres_database
from tests.support.deployment import encode_native_messages
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.store import models

MAX_ASSETS = 50
MAX_SENSORS = 20
SPECIAL_NAMES = ("../x", "<script>", "=1+1", "'; --")


@pytest.fixture(scope="module")
def running_worker(brokers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bad-input")
    with (
        create_postgres_database(os.environ["PLANTWATCH_DB"]) as database_url,
        WorkloadDeployment(brokers, directory, database_url, WORKLOAD, 1) as system,
    ):
        system.settings["inputs"]["limits"] = {"assets": MAX_ASSETS, "sensors": MAX_SENSORS}
        for name in SPECIAL_NAMES:
            models.save_model(system.engine, name, train_pump_model())
        yield system, system.start_worker("--agents", "scorer,recorder").wait_until_ready()


def publish_and_collect_dead_letters(running_worker, messages, asset):
    """Publish `messages`, assert that later readings of `asset` are scored, and return the new dead letters."""
    system, worker = running_worker
    initial_count = len(system.read_messages("dead-letters"))
    system.produce([*messages, *encode_native_messages(simulate_pump(asset, 50, sample_interval=SAMPLE_INTERVAL))])

    def get_statuses():
        return [score["status"] for score in system.read_json("scores") if score["asset"] == asset]

    worker.wait_until(lambda: len(get_statuses()) == 50)
    assert set(get_statuses()) == {"normal"}
    return system.read_json("dead-letters")[initial_count:]


def test_invalid_message_is_dead_lettered_and_next_is_scored(running_worker):
    invalid_values = [b"\x80\xff", b"", None, b"[" * 200_000, b'{"a":' * 50_000, os.urandom(3_000_000)]
    dead_letters = publish_and_collect_dead_letters(
        running_worker, [("pump-2", value) for value in invalid_values], "pump-2"
    )
    assert [letter["size"] for letter in dead_letters] == [len(value or b"") for value in invalid_values]
    stored_values = [base64.b64decode(letter["value"] or "") for letter in dead_letters]
    assert stored_values[:-1] == [value or b"" for value in invalid_values[:-1]]
    assert stored_values[-1] == invalid_values[-1][:700_000]
    assert all(letter["reason"] for letter in dead_letters)


def test_many_invalid_messages_raise_one_alert(running_worker):
    system, worker = running_worker
    assert len(publish_and_collect_dead_letters(running_worker, [("pump-3", b"?")] * 2000, "pump-3")) == 2000
    assert (
        len(
            worker.wait_until(
                lambda: [alert for alert in system.read_json("alerts") if "dead letters" in alert["summary"]]
            )
        )
        == 1
    )


def test_name_cardinality_is_bounded_and_trained_assets_are_unaffected(running_worker):
    def build_message(asset, sensor, index):
        return asset, json.dumps({"asset": asset, "time": 1_767_225_600 + index, "values": {sensor: 1}})

    system, worker = running_worker
    messages = [build_message("chatty", f"flood-{index}", index) for index in range(3000)]
    messages += [build_message(f"flood-{index}", "flow", index) for index in range(10_000)]
    dead_letters = publish_and_collect_dead_letters(running_worker, messages, "pump-4")
    scores = [score for score in system.read_json("scores") if score["asset"].startswith(("flood", "chatty"))]
    assert len(dead_letters) + len(scores) == len(messages)
    assert len({score["asset"] for score in scores}) <= MAX_ASSETS
    worker.wait_until(lambda: worker.get_metric("plantwatch_assets") >= MAX_ASSETS)
    assert worker.get_metric("plantwatch_assets") <= MAX_ASSETS + WORKLOAD.asset_count + len(SPECIAL_NAMES)
    assert "flood-" not in worker.get("/metrics")[1]


def test_special_characters_in_asset_names_are_escaped_everywhere(running_worker):
    system, worker = running_worker
    initial_paths = set(system.directory.parent.glob("x*"))
    asset_readings = [
        inject_fault(simulate_pump(name, 100, sample_interval=SAMPLE_INTERVAL), "flow", 50, 100, 40)
        for name in SPECIAL_NAMES
    ]
    system.produce(message for readings in asset_readings for message in encode_native_messages(readings))

    def get_assets_with_episodes():
        with system.engine.connect() as connection:
            return set(connection.scalars(sql.text("SELECT asset FROM episodes WHERE kind = 'process'")))

    worker.wait_until(lambda: get_assets_with_episodes() == set(SPECIAL_NAMES))
    assert {alert["asset"] for alert in system.read_json("alerts") if alert["kind"] == "process"} == set(SPECIAL_NAMES)
    for path in ("/", f"/asset?{urllib.parse.urlencode({'name': '<script>'})}"):
        status, page = worker.get(path)
        assert (status, "&lt;script&gt;" in page) == (200, True)
    assert set(system.directory.parent.glob("x*")) == initial_paths
