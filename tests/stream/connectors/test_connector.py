"""The connector's ownership, acknowledgements and outage reports, on a fake clock."""

from types import SimpleNamespace

import pytest

from tests.support.fake_kafka import FakeClock
from worker.errors import TransientError
from worker.inputs.config import SourceConfig
from worker.stream.connectors.connection import ConnectionFailedError, PlantMessage
from worker.stream.connectors.connector import OUTAGE_SECONDS, Connector
from worker.stream.connectors.outages import ConnectionReport


class FakePlant:
    """The connection, the writer and the consumer group of `connector`. `events` lists what it did with them."""

    gap_warning = ""
    problems = ()
    has_joined = True

    def __init__(self):
        self.clock = FakeClock()
        self.events = []
        self.reports = []
        self.heartbeat_count = 0
        self.partitions = {("test", 0): object()}
        self.is_reachable = True
        self.is_kafka_up = True
        writer = SimpleNamespace(write_messages=self._write_messages)
        source = SourceConfig(url="mqtt://broker", kafka_topic="test")
        self.connector = Connector(
            source, self, self._open_connection, writer, self.reports.append, self._send_heartbeat, self.clock
        )

    def run_connector(self, seconds):
        deadline = self.clock() + seconds
        while self.clock() < deadline:
            if (report := self.connector.poll()) is not None:
                self.connector.commit(self.connector.process(report))

    def fetch_messages(self, timeout_seconds):
        self.clock.advance(timeout_seconds)

    def receive_messages(self, timeout_seconds):
        self.clock.advance(timeout_seconds)
        if not self.is_reachable:
            raise ConnectionFailedError("lost")
        return [PlantMessage(None, b"1")]

    def acknowledge_messages(self):
        self.events.append("acknowledge")

    def close(self):
        self.events.append("close")

    def _open_connection(self):
        if not self.is_reachable:
            raise ConnectionFailedError("refused")
        self.events.append("open")
        return self

    def _send_heartbeat(self):
        self.heartbeat_count += 1

    def _write_messages(self, messages):
        if not self.is_kafka_up:
            raise TransientError("Kafka is down")
        self.events.append("write")


def test_message_is_acknowledged_only_after_kafka_has_it():
    plant = FakePlant()
    plant.run_connector(0.1)
    assert plant.events[:3] == ["open", "write", "acknowledge"]
    plant.events.clear()
    plant.is_kafka_up = False
    with pytest.raises(TransientError):
        plant.run_connector(1)
    assert plant.events == []


def test_only_the_owner_of_the_partition_is_connected():
    plant = FakePlant()
    plant.run_connector(1)
    plant.partitions = {}
    plant.events.clear()
    plant.run_connector(60)
    assert (plant.events, plant.reports) == (["close"], [])


@pytest.mark.parametrize(("seconds", "expected"), [(OUTAGE_SECONDS - 1, []), (600, [("refused", ""), ("", "")])])
def test_outage_is_reported_once_unless_it_is_short(seconds, expected):
    plant = FakePlant()
    plant.run_connector(10)
    assert plant.reports == [ConnectionReport()]  # It clears any alert of the previous owner.
    plant.is_reachable = False
    plant.run_connector(seconds)
    plant.is_reachable = True
    plant.run_connector(10)
    assert plant.reports[1:] == expected


def test_connection_that_keeps_dropping_is_one_outage():
    plant = FakePlant()
    for _ in range(20):
        plant.is_reachable = not plant.is_reachable
        plant.run_connector(1)
    assert [bool(report.failure) for report in plant.reports] == [True]
    assert plant.heartbeat_count == 0

    plant.run_connector(10)
    assert plant.heartbeat_count > 0
