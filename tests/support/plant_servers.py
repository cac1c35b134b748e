"""A real Mosquitto broker and a real asyncua server on loopback, and certificates for them."""

import asyncio
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from datetime import timedelta

import pytest
from asyncua import Server, ua
from asyncua.server.history import HistoryDict
from confluent_kafka import Message
from paho.mqtt import client as paho

from deploy.services import find_free_port
from tests.support.deployment import TIMEOUT_SECONDS, wait_until
from tests.support.requirements import require_service
from worker.readings import to_datetime

MOSQUITTO_PATH = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


def create_certificate(directory, name, alternative_names):
    """Return the paths of a new self-signed certificate and its key."""
    certificate, key = directory / f"{name}.pem", directory / f"{name}-key.pem"
    options = ["-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    options += ["-addext", f"subjectAltName={alternative_names}", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", "req", *options], check=True, capture_output=True)
    return certificate, key


class MosquittoBroker:
    """Keeps its sessions in `directory`. `config_lines` are added to its listener's configuration."""

    def __init__(self, directory, *config_lines):
        require_service(MOSQUITTO_PATH, "mosquitto")
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._config_path = directory / f"mosquitto-{self.port}.conf"
        lines = [f"listener {self.port} 127.0.0.1", "max_queued_messages 0", "log_dest none", "set_tcp_nodelay true"]
        lines += ["persistence true", f"persistence_location {directory}/"]
        lines += ["user root"] * (os.geteuid() == 0)  # Otherwise it becomes a user who cannot write `directory`.
        self._config_path.write_text("\n".join([*lines, *(config_lines or ["allow_anonymous true"]), ""]))
        self.start()

    def start(self):
        def is_listening():
            assert self.process.poll() is None, "mosquitto exited"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        self.process = subprocess.Popen([MOSQUITTO_PATH, "-c", self._config_path])
        wait_until(is_listening, "mosquitto")

    def close(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def connect_client(self):
        client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            wait_until(client.is_connected, "the MQTT client")
            yield client
        finally:
            client.disconnect()
            client.loop_stop()

    def publish(self, messages, retain=False):
        """Publish (topic, payload) pairs with QoS 1, and wait until the broker has acknowledged them."""
        with self.connect_client() as client:
            for result in [client.publish(topic, payload, 1, retain) for topic, payload in messages]:
                result.wait_for_publish(TIMEOUT_SECONDS)


@pytest.fixture
def mosquitto(tmp_path):
    with closing(MosquittoBroker(tmp_path)) as broker:
        yield broker


class OpcUaServer:
    """Runs in its own thread. Its variables and their history outlast `stop_listening`, like a controller's."""

    def __init__(self, certificate=None, private_key=None, user_manager=None):
        self.url = f"opc.tcp://127.0.0.1:{find_free_port()}"
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._nodes = {}
        self._history = HistoryDict(max_history_data_response_size=100)  # Longer results need a continuation point.
        self._run(self._start(certificate, private_key, user_manager))

    def add_variable(self, path, value=0.0, is_historized=False):
        """Add a variable with the node id `ns=2;s=<path>`, and its missing parents."""
        self._run(self._add_variable(path, value, is_historized))

    def write_values(self, samples, status=ua.StatusCodes.Good):
        """Write each (path, timestamp, value)."""
        self._run(self._write_values(samples, status))

    def stop_listening(self):
        """Close the port and drop every connection."""
        self._run(self._server.bserver.stop())

    def start_listening(self):
        self._run(self._server.bserver.start())

    def close(self):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(TIMEOUT_SECONDS)

    async def _start(self, certificate, private_key, user_manager):
        self._server = Server(user_manager=user_manager)
        self._server.iserver.history_manager.set_storage(self._history)
        await self._server.init()
        self._server.set_endpoint(self.url)
        if certificate:
            await self._server.load_certificate(certificate)
            await self._server.load_private_key(private_key)
            policies = [ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt, ua.SecurityPolicyType.Basic256Sha256_Sign]
        else:
            policies = [ua.SecurityPolicyType.NoSecurity]
        self._server.set_security_policy(policies)
        await self._server.register_namespace("urn:plant")
        self._nodes[""] = self._server.nodes.objects
        await self._server.start()

    async def _stop(self):
        await self._server.stop()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}  # Those of sessions whose client was killed.
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _add_variable(self, path, value, is_historized):
        parent_path = ""
        *parent_names, name = path.split("/")
        for parent_name in parent_names:
            grandparent = self._nodes[parent_path]
            parent_path = f"{parent_path}/{parent_name}"
            if parent_path not in self._nodes:
                self._nodes[parent_path] = await grandparent.add_object(2, parent_name)
        browse_name = ua.QualifiedName(name.partition("#")[0], 2)  # `a#2` is a second node that is named `a`.
        node = await self._nodes[parent_path].add_variable_with_id(
            ua.NodeId(path, 2), browse_name, ua.Variant.from_python(value)
        )
        self._nodes[path] = node
        if is_historized:
            await node.set_attr_bit(ua.AttributeIds.AccessLevel, ua.AccessLevel.HistoryRead)
            await self._history.new_historized_node(node.nodeid, timedelta(days=36_500))

    async def _write_values(self, samples, status):
        for path, timestamp, value in samples:
            node_id = self._nodes[path].nodeid
            data_value = ua.DataValue(
                ua.Variant.from_python(value), ua.StatusCode(status), SourceTimestamp=to_datetime(timestamp)
            )
            await self._server.write_attribute_value(node_id, data_value)
            if node_id in self._history._datachanges:
                await self._history.save_node_value(node_id, data_value)


def receive_until(connection, is_complete):
    """Return the messages that `connection` receives until `is_complete(messages)`. They are not acknowledged."""
    messages = []
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_complete(messages):
        assert time.monotonic() < deadline, f"timed out after {len(messages)} messages"
        messages += connection.receive_messages(0.02)
    return messages


def create_tail_reader(messages):
    """Return a TailReader for a topic to which the PlantMessages `messages` have been written."""
    timestamp = (1, time.time_ns() // 1_000_000)
    written = [Message(key=key, value=value, headers=headers, timestamp=timestamp) for key, value, headers in messages]
    return lambda max_count: written[-max_count:]
