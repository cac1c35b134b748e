"""OPC UA sessions with a real asyncua server."""

from contextlib import closing

import numpy as np
import pytest
from asyncua import ua
from asyncua.crypto.permission_rules import User, UserRole

from tests.support.plant_servers import OpcUaServer, create_certificate, create_tail_reader, receive_until
from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.decoding.decoder import MessageDecoder
from worker.inputs.diagnostics import InputDiagnostics
from worker.inputs.files.options import FileOptions
from worker.inputs.files.reader import read_export
from worker.readings import HOUR, MINUTE, SECOND, TimeRange, get_current_timestamp
from worker.stream.connectors.connection import ConnectionFailedError
from worker.stream.connectors.opcua import subscription
from worker.stream.connectors.opcua.export import export_history
from worker.stream.connectors.opcua.samples import decode_samples
from worker.stream.connectors.preview import check_connector_source

START = get_current_timestamp() - HOUR


@pytest.fixture(scope="module")
def server():
    """Each test uses its own part of the address space."""
    with closing(OpcUaServer()) as new_server:
        yield new_server


def create_config(server, nodes, tags=None, **settings):
    source = SourceConfig(url=server.url, nodes=nodes, interval=0.02, kafka_topic="test", **settings)
    return InputConfig(sources=(source,), tags=tags)


def open_connection(server, nodes, written_messages=(), **settings):
    config = create_config(server, nodes, **settings)
    return closing(subscription.OpcUaConnection(config, config.sources[0], create_tail_reader(written_messages)))


def list_samples(messages):
    return [(sample.tag, sample.time, sample.value) for message in messages for sample in decode_samples(message.value)]


def receive_samples(connection, count):
    return list_samples(receive_until(connection, lambda messages: len(list_samples(messages)) >= count))


@pytest.fixture(scope="module")
def browsed_server(server):
    for path in ("site/a/flow", "site/a/heat", "site/b/flow", "site/b/_Statistics/reads", "twins/x", "twins/x#2"):
        server.add_variable(path)
    server.add_variable("site/a/label", "text")
    return server


@pytest.mark.parametrize(
    ("nodes", "expected_tags"),
    [
        (["site"], ["site/a/flow", "site/a/heat", "site/b/flow"]),
        (["Objects/site/b", "/Root/0:Objects/2:site/2:a/2:heat"], ["site/a/heat", "site/b/flow"]),
        (["ns=2;s=site/a/flow", "nsu=urn:plant;s=site/b/flow", "site/a/flow"], ["site/a/flow", "site/b/flow"]),
    ],
)
def test_variable_has_the_same_tag_however_it_is_listed(browsed_server, nodes, expected_tags):
    with open_connection(browsed_server, nodes) as connection:
        assert sorted(tag for tag, _, _ in receive_samples(connection, len(expected_tags))) == expected_tags
        assert connection.problems == []


def test_check_lists_the_sensors_and_each_node_that_cannot_be_read(browsed_server):
    config = create_config(browsed_server, ["site", "site/c", "ns=2;s=absent", "ns=2;i=x", "twins"])
    diagnostics = InputDiagnostics(MessageDecoder(config))
    results = list(check_connector_source(config, config.sources[0], diagnostics, 30, 1, 1))
    failures = [result.text for result in results if result.status == "FAIL"]
    expected_causes = ["not exactly one of: 2:a, 2:b", "BadNodeIdUnknown", "ns=2;i=x", "has the name of ns=2;s=twins/x"]
    assert [cause in failure for cause, failure in zip(expected_causes, failures, strict=True)] == [True] * 4
    assert results[-1].details == ["site/a: flow, heat", "site/b: flow", "twins: x"]
    with pytest.raises(ConnectionFailedError, match="gives no variable"):
        open_connection(browsed_server, ["absent"])


def test_values_have_their_source_timestamps_and_are_missing_unless_good(server):
    server.add_variable("status/flow")
    server.add_variable("status/phase", [0, 0])
    with open_connection(server, ["status"]) as connection:
        receive_samples(connection, 3)
        server.write_values([("status/flow", START, 1.5), ("status/phase", START + 1, [3, 4])])
        server.write_values([("status/flow", START + 2, 2.5)], ua.StatusCodes.UncertainLastUsableValue)
        server.write_values([("status/phase", START + 3, [5, 6])], ua.StatusCodes.BadSensorFailure)
        samples = [(tag[7:], time - START, value) for tag, time, value in receive_samples(connection, 6)]
    assert sorted(samples) == [
        *(("flow", 0, 1.5), ("flow", 2, None)),
        *(("phase[0]", 1, 3), ("phase[0]", 3, None), ("phase[1]", 1, 4), ("phase[1]", 3, None)),
    ]


def test_unchanged_value_is_repeated_with_its_timestamp(server, monkeypatch):
    monkeypatch.setattr(subscription, "OVERLAP_SECONDS", 0)
    monkeypatch.setattr(subscription, "REFRESH_INTERVAL_SECONDS", 0.01)
    server.add_variable("constant/level")
    server.write_values([("constant/level", START, 7.0)])
    with open_connection(server, ["constant"]) as connection:
        assert set(receive_samples(connection, 2)) == {("constant/level", START, 7)}


def test_gap_is_filled_from_history_once_and_in_order(server):
    tags = ["gap/flow", "gap/heat"]
    samples = [(tag, START + index * 5 * SECOND, float(index)) for index in range(400) for tag in tags]
    for tag in tags:
        server.add_variable(tag, is_historized=True)
    server.add_variable("gap/plain")
    server.write_values([*samples[:2], ("gap/plain", START, 1.0)])
    with open_connection(server, ["gap"]) as connection:
        written = receive_until(connection, lambda messages: len(list_samples(messages)) == 3)
        server.stop_listening()
        with pytest.raises(ConnectionFailedError):
            receive_samples(connection, 1)
    server.write_values(samples[2:-2])
    server.start_listening()
    with open_connection(server, ["gap"], written) as connection:
        server.write_values(samples[-2:])
        assert receive_samples(connection, len(samples) - 2) == samples[2:]
        server.write_values([("gap/flow", START + HOUR, -1.0)])
        assert receive_samples(connection, 1) == [("gap/flow", START + HOUR, -1)]
        assert connection.gap_warning == "the server has no history of gap/plain to fill the gap"


def test_exported_history_reads_back_as_the_workers_assets_and_sensors(server, tmp_path):
    (tmp_path / "tags.csv").write_text('tag,asset,sensor,scale\n"ns=2;s=past/a/raw",past/a,level,10\nheat,,,2\n')
    times = START + MINUTE * np.arange(30)
    for tag in ("past/a/heat", "past/a/raw", "past/b/heat"):
        server.add_variable(tag, is_historized=True)
        server.write_values([(tag, time, float(index)) for index, time in enumerate(times.tolist())])
    server.add_variable("past/b/plain")
    config = create_config(server, ["past"], tmp_path / "tags.csv")
    path = tmp_path / "history.parquet"

    summary = export_history(config, config.sources, TimeRange(START, int(times[-1])), path)

    assert summary.warnings == [f"{server.url} has no history of past/b/plain"]
    export = read_export(path, FileOptions(), None, config)
    assert export.asset_names == ["past/a", "past/b"]
    readings = export.sample_history("past/a")
    np.testing.assert_array_equal(readings.times, times[:-1])
    np.testing.assert_array_equal(readings.select_columns(("heat", "level")), np.outer(np.arange(29), [2, 10]))
    with pytest.raises(InvalidInputError, match="has no value"):
        export_history(config, config.sources, TimeRange(START - HOUR, START), path)


class SingleUserManager:
    def get_user(self, iserver, username=None, password=None, certificate=None):
        return User(UserRole.User) if (username, password) == ("worker", "sesame") else None


def test_secure_session_needs_the_configured_server_certificate_and_the_password(tmp_path):
    server_certificate, server_key = create_certificate(tmp_path, "server", "URI:urn:freeopcua:python:server")
    certificate, key = create_certificate(tmp_path, "client", "URI:urn:plantwatch:test")
    settings = {"certificate": certificate, "private_key": key, "server_certificate": server_certificate}
    settings |= {"username": "worker", "password": "sesame"}
    with closing(OpcUaServer(server_certificate, server_key, SingleUserManager())) as server:
        server.add_variable("pump/flow", 2.0)
        for security in (None, "sign"):
            with open_connection(server, ["pump"], security=security, **settings) as connection:
                assert receive_samples(connection, 1)[0][2] == 2
        for override, expected_cause in [
            ({"server_certificate": certificate}, "the server's certificate is not"),
            ({"password": "wrong"}, "BadUserAccessDenied"),
            ({"security": "none"}, r"the server offers encrypt \(Basic256Sha256\), sign"),
        ]:
            with pytest.raises(ConnectionFailedError, match=expected_cause):
                open_connection(server, ["pump"], **settings | override)
