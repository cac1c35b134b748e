"""Selects a source's protocol. Each is imported only if a source uses it, since it needs an extra."""

from collections.abc import Callable
from functools import partial

from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig, SourceConfig
from worker.stream.connectors.connection import Connection, TailReader
lazy from worker.stream.connectors.mqtt import MqttConnection, create_tls_context
lazy from worker.stream.connectors.opcua.session import load_certificates
lazy from worker.stream.connectors.opcua.subscription import OpcUaConnection

# Without a TailReader the session is temporary: it resumes nothing and writes nothing to the plant.
type ConnectionFactory = Callable[[TailReader | None], Connection]


def create_connection_factory(config: InputConfig, source: SourceConfig) -> ConnectionFactory:
    """Raises InvalidInputError if the source's extra is not installed, or one of its certificates is invalid."""
    try:
        if source.transport_kind == "mqtt":
            create_tls_context(source)
            return partial(MqttConnection, source)
        load_certificates(source)
        return partial(OpcUaConnection, config, source)
    except ImportError:
        extra = source.transport_kind
        raise InvalidInputError(
            f"the source {source.public_url} needs an extra: run pip install '.[{extra}]' in plantwatch's checkout"
        ) from None
