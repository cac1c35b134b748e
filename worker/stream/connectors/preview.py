"""What `plantwatch check` shows of an MQTT or OPC UA source. It uses a temporary session, and writes nothing."""

import time
from collections.abc import Iterator
from contextlib import closing

from confluent_kafka import TIMESTAMP_CREATE_TIME, Message

from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.diagnostics import CheckResult, InputDiagnostics
from worker.stream.connectors.connection import Connection, ConnectionFailedError
from worker.stream.connectors.protocols import create_connection_factory

PREVIEW_PARTITION = -1  # No stored birth is on it, so the messages are ordered after those by their timestamps.


def check_connector_source(
    config: InputConfig,
    source: SourceConfig,
    diagnostics: InputDiagnostics,
    listen_seconds: float,
    sample_size: int,
    example_count: int,
) -> Iterator[CheckResult]:
    """Connect, and check the first `sample_size` messages that arrive within `listen_seconds`."""
    url = source.public_url
    try:
        with closing(create_connection_factory(config, source)(None)) as connection:
            messages = _collect_messages(connection, source.kafka_topic, listen_seconds, sample_size)
    except (ConnectionFailedError, InvalidInputError) as error:
        yield CheckResult("FAIL", url, str(error))
        return
    yield CheckResult("ok", url, f"connected; `plantwatch run` writes its messages to {source.kafka_topic}")
    for problem in connection.problems:
        yield CheckResult("FAIL", url, f"cannot read {problem}")
    if not messages:
        yield CheckResult("note", url, f"no message in {listen_seconds:g} s: check the source, or raise --listen")
        return
    yield from diagnostics.check_messages(source.kafka_topic, messages, example_count, subject=url)
    if sensor_lines := diagnostics.list_sensors(source.kafka_topic, messages):
        yield CheckResult("ok", url, "assets and their sensors", sensor_lines)


def _collect_messages(connection: Connection, topic: str, listen_seconds: float, max_count: int) -> list[Message]:
    messages: list[Message] = []
    deadline = time.monotonic() + listen_seconds
    while time.monotonic() < deadline and len(messages) < max_count:
        for key, value, _ in connection.receive_messages(0.1):
            timestamp = (TIMESTAMP_CREATE_TIME, time.time_ns() // 1_000_000)
            messages.append(
                Message(topic, PREVIEW_PARTITION, offset=len(messages), key=key, value=value, timestamp=timestamp)
            )
        connection.acknowledge_messages()
    return messages[:max_count]
