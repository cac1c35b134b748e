"""Whole workers on real Kafka, with a real broker or server. Each is killed in mid-stream."""

import signal
from contextlib import closing

from tests.support.deployment import encode_native_messages, wait_until
from tests.support.plant_servers import OpcUaServer
from tests.support.scorer_harness import TRAINING_END, train_pump_model
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import HOUR, SECOND, get_current_timestamp, to_datetime
from worker.store import database, models

AGENTS = ("--agents", "scorer,connectors")
ASSETS = ("pump-1", "pump-2", "pump-3")
SILENCE_SECONDS = 8


def configure_source(deployment, **source):
    deployment.settings["inputs"] = {"sources": [source | {"kafka_topic": deployment.get_topic_name("plant")}]}
    deployment.settings["kafka"] = {"session.timeout.ms": 6000}


def is_connected(worker):
    return worker.get_metric("plantwatch_source_connected") == 1


def list_scored_times(deployment, asset):
    return [score["time"] for score in deployment.read_json("scores") if score["asset"] == asset]


def list_outage_alerts(deployment):
    return [alert for alert in deployment.read_json("alerts") if alert["kind"] in ("input", "silence")]


def format_times(timestamps):
    return [to_datetime(timestamp).isoformat().replace("+00:00", "Z") for timestamp in timestamps]


def test_mqtt_loses_and_repeats_nothing_when_the_worker_and_the_broker_die(deployment, mosquitto):
    broker = mosquitto
    configure_source(deployment, url=broker.url, topic="plant/#")
    deployment.settings["alerting"] = {"silence": SILENCE_SECONDS}
    engine = database.connect(deployment.settings["db"])
    fleet = [simulate_pump(asset, 900, seed, TRAINING_END) for seed, asset in enumerate(ASSETS)]
    for asset in ASSETS:
        models.save_model(engine, asset, train_pump_model(), "engineer")
    engine.dispose()
    rows = zip(*map(encode_native_messages, fleet), strict=True)
    messages = [(f"plant/{asset}", body) for row in rows for asset, body in row]
    workers = [deployment.start_worker(*AGENTS, "--instance", name) for name in "ab"]
    for worker in workers:
        worker.wait_until_ready()
    [owner] = wait_until(lambda: list(filter(is_connected, workers)), "a connection")
    [standby] = set(workers) - {owner}

    with broker.connect_client() as client:
        results = [client.publish(topic, body, 1) for topic, body in messages[:2400]]
        results[1200].wait_for_publish()
        owner.stop(signal.SIGKILL)
        results[-1].wait_for_publish()
    standby.wait_until(lambda: len(deployment.read_messages("scores")) >= 2400, "the takeover")
    broker.publish(messages[2400:2550])
    broker.process.terminate()  # It saves its sessions.
    broker.process.wait()
    standby.wait_until(lambda: list_outage_alerts(deployment), "the outage's alert")
    stopped_at = get_current_timestamp()
    wait_until(lambda: get_current_timestamp() > stopped_at + SILENCE_SECONDS * SECOND, "the silence timeout")
    broker.start()
    broker.publish([*messages[2550:], ("plant/large", bytes(2_000_000))])
    standby.wait_until(lambda: len(deployment.read_messages("scores")) >= len(messages), "the remaining scores")
    standby.wait_until(lambda: len(list_outage_alerts(deployment)) >= 2, "the cleared alert")

    for readings in fleet:
        assert list_scored_times(deployment, readings.asset) == format_times(readings.times.tolist())
    # The assets send nothing more, so they fall silent some time after the outage has cleared.
    raised, cleared, *later_alerts = list_outage_alerts(deployment)
    assert all(alert["kind"] == "silence" for alert in later_alerts)
    assert (raised["kind"], raised["asset"], raised["assets"]) == ("input", broker.url, list(ASSETS))
    assert (cleared["id"], cleared["event"]) == (raised["id"], "cleared")
    assert ["too large for Kafka" in letter["reason"] for letter in deployment.read_json("dead-letters")] == [True]


def test_opc_ua_values_written_while_the_worker_or_the_server_is_down_are_scored_once(deployment):
    tags = ("line/pump/flow", "line/pump/heat")
    start = get_current_timestamp() // SECOND * SECOND - HOUR
    times = [start + index * SECOND for index in range(300)]

    def write_rows(timestamps):
        server.write_values([(tag, time, float(time - start)) for time in timestamps for tag in tags])

    with closing(OpcUaServer()) as server:
        for tag in tags:
            server.add_variable(tag, is_historized=True)
        write_rows(times[:1])
        configure_source(deployment, url=server.url, nodes=["line"])
        worker = deployment.start_worker(*AGENTS, "--instance", "a")
        worker.wait_until(lambda: is_connected(worker) and deployment.read_messages("plant"), "the first values")
        write_rows(times[1:100])
        worker.stop(signal.SIGKILL)
        write_rows(times[100:200])
        worker = deployment.start_worker(*AGENTS, "--instance", "a")
        worker.wait_until(lambda: is_connected(worker), "the connection")
        server.stop_listening()
        write_rows(times[200:])
        server.start_listening()
        worker.wait_until(lambda: len(deployment.read_messages("scores")) >= len(times), "all scores")

    assert list_scored_times(deployment, "line/pump") == format_times(times)
    assert deployment.read_json("scores")[-1]["values"] == {"flow": 299 * SECOND, "heat": 299 * SECOND}
