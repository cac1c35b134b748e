"""MQTT sessions with a real Mosquitto."""

import socket
import subprocess
import threading
from contextlib import closing

import pytest

from tests.support.deployment import wait_until
from tests.support.plant_servers import MosquittoBroker, create_certificate, create_tail_reader, receive_until
from worker.errors import InvalidInputError
from worker.inputs.config import SourceConfig
from worker.inputs.decoding.sparkplug.binary import parse_binary_payload
from worker.stream.connectors import mqtt
from worker.stream.connectors.connection import ConnectionFailedError
from worker.stream.connectors.rebirth import REQUEST_INTERVAL_SECONDS, RebirthPolicy

END = ("plant/end", b"end")


def open_connection(broker, written_messages=(), **settings):
    source = SourceConfig(**{"url": broker.url, "topic": "plant/#", "kafka_topic": "test"} | settings)
    return closing(mqtt.MqttConnection(source, create_tail_reader(written_messages)))


def receive_to_end(connection):
    """Return the messages before END."""
    return receive_until(connection, lambda messages: messages and messages[-1].value == END[1])[:-1]


def get_values(messages):
    return [message.value for message in messages]


@pytest.mark.parametrize("version", ["3.1.1", "5"])
def test_unacknowledged_messages_are_delivered_again_unless_kafka_has_them(mosquitto, version):
    with open_connection(mosquitto, mqtt_version=version) as connection:
        mosquitto.publish([*(("plant/pump", b"%d" % (index % 2)) for index in range(10)), END])
        received = receive_to_end(connection)
    assert [(message.key, message.value) for message in received[:2]] == [(b"plant/pump", b"0"), (b"plant/pump", b"1")]

    # The worker died after Kafka had taken four. Equal payloads must not be mistaken for those.
    with open_connection(mosquitto, received[:4], mqtt_version=version) as connection:
        assert receive_to_end(connection) == received[4:]
        assert connection.gap_warning == ""
        connection.acknowledge_messages()

    mosquitto.publish([("plant/pump", b"while away"), END])
    with open_connection(mosquitto, mqtt_version=version) as connection:
        assert get_values(receive_to_end(connection)) == [b"while away"]


def test_retained_message_is_read_once(mosquitto):
    mosquitto.publish([("plant/pump", b"retained")], retain=True)
    for expected in ([b"retained"], []):
        with open_connection(mosquitto) as connection:
            mosquitto.publish([END])
            assert get_values(receive_to_end(connection)) == expected
            connection.acknowledge_messages()


@pytest.mark.parametrize(("earlier_filter", "client_id"), [("#", ""), ("office/#", "fixed")])
def test_filter_of_earlier_settings_has_no_effect(mosquitto, earlier_filter, client_id):
    with open_connection(mosquitto, topic=earlier_filter, client_id=client_id):
        pass
    with open_connection(mosquitto, client_id=client_id) as connection:
        mosquitto.publish([("office/printer", b"1"), ("plant/pump", b"2"), END])
        assert get_values(receive_to_end(connection)) == [b"2"]


def test_lost_session_is_reported(mosquitto):
    with open_connection(mosquitto) as connection:
        mosquitto.publish([("plant/pump", b"1"), END])
        received = receive_to_end(connection)
        mosquitto.close()
        with pytest.raises(ConnectionFailedError, match="connection was lost"):
            receive_to_end(connection)
    with pytest.raises(ConnectionFailedError, match="refused"):
        open_connection(mosquitto)
    mosquitto.start()
    with open_connection(mosquitto, received) as connection:
        assert "had not kept the session" in connection.gap_warning


def test_temporary_session_does_not_disturb_the_workers(mosquitto):
    source = SourceConfig(url=mosquitto.url, topic="plant/#", kafka_topic="test", client_id="fixed")
    with (
        open_connection(mosquitto, client_id="fixed") as connection,
        closing(mqtt.MqttConnection(source, None)) as other,
    ):
        mosquitto.publish([("plant/pump", b"1"), END])
        assert get_values(receive_to_end(other)) == get_values(receive_to_end(connection)) == [b"1"]


@pytest.mark.parametrize("refusal", [b"\x20\x02\x00\x01", b""], ids=["with a code", "by closing"])
def test_broker_that_refuses_version_5_gets_version_3_1_1(refusal):
    protocol_levels = []

    def serve_two_connections():
        for _ in range(2):
            with listener.accept()[0] as peer:
                protocol_levels.append(peer.recv(1000).partition(b"MQTT")[2][0])
                peer.sendall(refusal if protocol_levels[-1] == 5 else b"\x20\x02\x00\x00")
                if protocol_levels[-1] == 4:
                    packet_id = peer.recv(1000)[2:4]
                    peer.sendall(b"\x90\x03" + packet_id + b"\x01")
                    peer.recv(1000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_two_connections, daemon=True).start()
        source = SourceConfig(url=f"mqtt://127.0.0.1:{listener.getsockname()[1]}")
        mqtt.MqttConnection(source, None).close()
    assert protocol_levels == [5, 4]


def test_tls_verifies_the_broker_and_sends_credentials(tmp_path):
    certificate, key = create_certificate(tmp_path, "broker", "IP:127.0.0.1")
    client_certificate, client_key = create_certificate(tmp_path, "client", "DNS:client")
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "passwords", "worker", "sesame"], check=True)
    lines = [f"certfile {certificate}", f"keyfile {key}", f"cafile {client_certificate}", "require_certificate true"]
    with closing(MosquittoBroker(tmp_path, *lines, f"password_file {tmp_path / 'passwords'}")) as broker:
        settings = {"url": f"mqtts://127.0.0.1:{broker.port}", "username": "worker", "password": "sesame"}
        settings |= {"ca_certificate": certificate, "certificate": client_certificate, "private_key": client_key}
        with open_connection(broker, **settings):
            pass
        for override, expected_cause in [
            ({"password": "wrong"}, "refused the connection: Not authorized"),
            ({"ca_certificate": None}, "certificate verify failed"),
            ({"url": f"mqtts://localhost:{broker.port}"}, "Hostname mismatch"),
        ]:
            with pytest.raises(ConnectionFailedError, match=expected_cause):
                open_connection(broker, **settings | override)
        with pytest.raises(InvalidInputError, match="cannot load ca_certificate"):
            mqtt.create_tls_context(SourceConfig(**settings | {"ca_certificate": tmp_path / "absent"}))


@pytest.mark.parametrize("is_enabled", [False, True])
def test_rebirth_is_requested_only_if_enabled(mosquitto, is_enabled):
    commands = []
    settings = {"topic": "#", "layout": "sparkplug", "rebirth": is_enabled}
    with mosquitto.connect_client() as edge, open_connection(mosquitto, **settings) as connection:
        edge.on_message = lambda _client, _userdata, message: commands.append(message)
        edge.subscribe("spBv1.0/+/NCMD/#")
        for topic, payload in [("spBv1.0/plant/DDATA/edge/pump", b"\x08\x01")] * 2 + [END]:
            edge.publish(topic, payload)
        receive_until(connection, lambda messages: END[1] in get_values(messages))
        connection._client.publish("spBv1.0/plant/NCMD/end", b"end")  # It follows any request.
        wait_until(lambda: commands and commands[-1].payload == b"end")
    assert [command.topic for command in commands[:-1]] == ["spBv1.0/plant/NCMD/edge"] * is_enabled
    for command in commands[:-1]:
        [metric] = parse_binary_payload(bytes(command.payload), 1000)["metrics"]
        assert (metric["name"], metric["booleanValue"], command.retain) == ("Node Control/Rebirth", True, False)


def test_rebirth_is_needed_without_a_birth_and_after_a_death_at_most_once_an_interval():
    now = 0.0
    policy = RebirthPolicy(lambda: now)
    data_topic = "spBv1.0/plant/DDATA/edge/pump"
    topics = ["spBv1.0/plant/NBIRTH/edge", "spBv1.0/plant/DBIRTH/edge/pump", data_topic, "spBv1.0/plant/NDEATH/edge"]
    assert not any(map(policy.observe_topic, topics))
    assert policy.observe_topic(data_topic)
    assert not policy.observe_topic(data_topic)
    now += REQUEST_INTERVAL_SECONDS + 1
    assert policy.observe_topic(data_topic)
