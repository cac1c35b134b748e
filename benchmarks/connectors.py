"""The CPU cost of each connector, including its writes to Kafka, beside its bare client library.

Run it through deploy/with-services. The load comes from this process, and each client is measured in a new one.
"""

import asyncio
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from ctypes import c_long
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from asyncua import Client, ua
from paho.mqtt import client as paho

from tests.support.deployment import Deployment, encode_native_messages, wait_until
from tests.support.plant_servers import MosquittoBroker, OpcUaServer
from worker.logs import configure_logging
from worker.monitoring.backtesting.simulation import SENSORS, simulate_pump
from worker.readings import get_current_timestamp
from worker.settings import load_settings
from worker.stream.connectors.connector import create_connector
from worker.stream.connectors.opcua.samples import decode_samples
from worker.stream.connectors.protocols import create_connection_factory
from worker.stream.kafka.topics import prepare_topics
from worker.stream.source_log import prepare_source_topics

ROUND_COUNT = 3
MQTT_MESSAGE_COUNT = 20_000
PACED_MESSAGES_PER_SECOND = 1000
PACED_SECONDS = 5
OPC_UA_VARIABLE_COUNT = 200
OPC_UA_SCAN_COUNT = 100
WARM_UP_SECONDS = 4


def measure_until_stopped(pipe: Connection, poll: Callable[[], object]) -> None:
    """Call `poll` through a warm-up, and then until the parent says stop. Sends the CPU seconds of all threads."""
    deadline = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < deadline:
        poll()
    pipe.send("ready")
    start_seconds = time.process_time()
    while not pipe.poll():
        poll()
    pipe.send(time.process_time() - start_seconds)


def run_connector(pipe: Connection, settings_values: dict, _received_count: c_long) -> None:
    configure_logging(logging.ERROR)
    settings = load_settings(**settings_values)
    [source] = settings.inputs.sources
    factory = create_connection_factory(settings.inputs, source)
    with closing(create_connector(settings, source, "benchmark", factory)) as connector:
        while (report := connector.poll()) is None:
            pass
        assert not report.failure, report.failure
        connector.commit(report)
        measure_until_stopped(pipe, connector.poll)


def run_paho(pipe: Connection, settings_values: dict, received_count: c_long) -> None:
    [source] = load_settings(**settings_values).inputs.sources
    payloads = []
    protocol = paho.MQTTv311 if source.mqtt_version == "3.1.1" else paho.MQTTv5
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=protocol)
    client.on_message = lambda _client, _userdata, message: payloads.append(message.payload)
    client.connect(*source.address)
    client.subscribe(source.topic, qos=1)
    client.loop_start()

    def poll() -> None:
        time.sleep(0.25)
        received_count.value = len(payloads) * len(SENSORS)

    measure_until_stopped(pipe, poll)


def run_asyncua(pipe: Connection, settings_values: dict, received_count: c_long) -> None:
    [source] = load_settings(**settings_values).inputs.sources
    values = []

    class Handler:
        def datachange_notification(self, _node, value, _notification):
            values.append(value)

    async def subscribe() -> None:
        client = Client(source.url)
        await client.connect()
        nodes = [client.get_node(ua.NodeId(f"line/tag{index}", 2)) for index in range(OPC_UA_VARIABLE_COUNT)]
        subscription = await client.create_subscription(500, Handler())
        await subscription.subscribe_data_change_many(nodes, queuesize=1000)

    def poll() -> None:
        loop.run_until_complete(asyncio.sleep(0.25))
        received_count.value = len(values) - OPC_UA_VARIABLE_COUNT

    loop = asyncio.new_event_loop()
    loop.run_until_complete(subscribe())
    measure_until_stopped(pipe, poll)
    os._exit(0)


def measure_client(run_client: Callable, source: dict, generate_load: Callable[[], int]) -> float:
    """Return the client's values a CPU-second, after checking that it received all that `generate_load` sent."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Deployment(os.environ["PLANTWATCH_BROKERS"], directory) as deployment,
    ):
        deployment.settings["inputs"] = {"sources": [source | {"kafka_topic": deployment.get_topic_name("plant")}]}
        settings = load_settings(**deployment.settings)
        prepare_source_topics(settings)
        prepare_topics(settings)
        pipe, child_pipe = multiprocessing.Pipe()
        library_count = multiprocessing.RawValue(c_long)
        arguments = (child_pipe, deployment.settings, library_count)
        process = multiprocessing.get_context("spawn").Process(target=run_client, args=arguments, daemon=True)
        process.start()

        def count_received_values() -> int:
            if run_client is not run_connector:
                return library_count.value
            messages = deployment.read_messages("plant")
            if "nodes" in source:
                return sum(len(decode_samples(message.value())) for message in messages) - OPC_UA_VARIABLE_COUNT
            return len(messages) * len(SENSORS)

        pipe.recv()
        value_count = generate_load()
        wait_until(lambda: count_received_values() == value_count, f"{run_client.__name__} to receive every value")
        pipe.send("stop")
        cpu_seconds = pipe.recv()
        process.join()
    return value_count / cpu_seconds


def print_comparison(name: str, run_library: Callable, source: dict, generate_load: Callable[[], int]) -> None:
    rounds = [
        [measure_client(run_client, source, generate_load) for run_client in (run_library, run_connector)]
        for _ in range(ROUND_COUNT)
    ]
    library_rate, connector_rate = map(median, zip(*rounds, strict=True))
    print(f"| {name} | {library_rate:,.0f} | {connector_rate:,.0f} | {library_rate / connector_rate:.2f} |", flush=True)


def compare_mqtt(version: str, is_paced: bool) -> None:
    count = PACED_MESSAGES_PER_SECOND * PACED_SECONDS if is_paced else MQTT_MESSAGE_COUNT
    bodies = [body for _, body in encode_native_messages(simulate_pump("pump", count))]

    def publish_messages() -> int:
        with broker.connect_client() as client:
            start = time.monotonic()
            for index, body in enumerate(bodies):
                if is_paced:
                    time.sleep(max(0.0, start + index / PACED_MESSAGES_PER_SECOND - time.monotonic()))
                result = client.publish("plant/pump", body, 1)
            result.wait_for_publish()
        return count * len(SENSORS)

    with tempfile.TemporaryDirectory() as directory, closing(MosquittoBroker(Path(directory))) as broker:
        source = {"url": broker.url, "topic": "plant/#", "mqtt_version": version}
        load = f"{PACED_MESSAGES_PER_SECOND:,} messages a second" if is_paced else "a burst"
        print_comparison(f"MQTT {version}, {load}", run_paho, source, publish_messages)


def compare_opc_ua() -> None:
    tags = [f"line/tag{index}" for index in range(OPC_UA_VARIABLE_COUNT)]

    def write_scans() -> int:
        for _ in range(OPC_UA_SCAN_COUNT):
            now = get_current_timestamp()
            server.write_values([(tag, now, float(now)) for tag in tags])
            time.sleep(0.02)
        return OPC_UA_SCAN_COUNT * len(tags)

    with closing(OpcUaServer()) as server:
        for tag in tags:
            server.add_variable(tag)
        print_comparison("OPC UA", run_asyncua, {"url": server.url, "nodes": ["line"]}, write_scans)


def main() -> None:
    print("| Source | Library, values a CPU-second | Connector, values a CPU-second | Times the library's cost |")
    print("|---|---|---|---|")
    for version in ("5", "3.1.1"):
        for is_paced in (False, True):
            compare_mqtt(version, is_paced)
    compare_opc_ua()


if __name__ == "__main__":
    main()
