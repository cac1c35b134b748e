"""Where a source's messages come from: a Kafka topic, an MQTT broker or an OPC UA server."""

import re
import zlib
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, model_validator

from worker.config_section import config_section
from worker.inputs.topic_patterns import translate_topic_pattern

type TransportKind = Literal["kafka", "mqtt", "opcua"]

DEFAULT_TOPIC = "sensors"
_DEFAULT_PORTS = frozendict({"mqtt": 1883, "mqtts": 8883, "opc.tcp": 4840})
_KAFKA_TOPIC_PATTERN = re.compile(r"[A-Za-z0-9._-]{1,249}")
_MQTT_FILTER_PATTERN = re.compile(r"(?:(?:\+|[^/+#\0]*)/)*(?:\+|#|[^/+#\0]*)")
_CONNECTION_SETTINGS = ("url", "kafka_topic", "username", "password", "certificate", "private_key")
_SETTINGS_BY_KIND = frozendict(
    kafka=("topic",),
    mqtt=(*_CONNECTION_SETTINGS, "topic", "ca_certificate", "mqtt_version", "client_id", "rebirth"),
    opcua=(*_CONNECTION_SETTINGS, "nodes", "server_certificate", "security", "interval"),
)


@config_section
class TransportConfig:
    """A Kafka topic. With `url`, a connector reads the plant and writes to `kafka_topic`."""

    url: str = field(default="", repr=False)
    """mqtt://, mqtts:// or opc.tcp://, with a host and optionally a port."""
    topic: str = DEFAULT_TOPIC
    """A Kafka topic, or a regular expression that starts with `^`. For MQTT, a topic filter."""
    kafka_topic: str = ""
    """The topic that the connector writes. By default it is derived from the deployment's name and the source."""
    username: str = ""
    password: str = field(default="", repr=False)
    certificate: Path | None = None
    """The client's certificate."""
    private_key: Path | None = None
    """The unencrypted key of `certificate`."""

    ca_certificate: Path | None = None
    """The authority that signed the MQTT broker's certificate. By default those that the system trusts."""
    mqtt_version: Literal["3.1.1", "5", 5] | None = None
    """By default 5, or 3.1.1 if the broker refuses 5."""
    client_id: str = ""
    """Identifies the MQTT session. By default it is derived from `kafka_topic` and `topic`."""
    rebirth: bool = False
    """Whether to ask a Sparkplug edge node for the birth certificates that were missed."""

    nodes: tuple[str, ...] = ()
    """OPC UA node ids or browse paths. An object stands for all the variables below it."""
    server_certificate: Path | None = None
    """The certificate that the OPC UA server must present."""
    security: Literal["none", "sign", "encrypt"] | None = None
    """By default `encrypt` if a certificate or a password is set, and otherwise `none`."""
    interval: Annotated[float, Field(ge=0.01, le=3600)] = 1.0
    """Seconds between the OPC UA server's samples of a variable."""

    @property
    def transport_kind(self) -> TransportKind:
        if not self.url:
            return "kafka"
        return "opcua" if urlsplit(self.url).scheme == "opc.tcp" else "mqtt"

    @property
    def consumed_topic(self) -> str:
        """The Kafka topic, or the pattern, that the scorer reads."""
        return self.kafka_topic if self.url else self.topic

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme]

    @property
    def public_url(self) -> str:
        """`url` with its port and without credentials."""
        parts = urlsplit(self.url)
        host, port = self.address
        return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}{parts.path}"

    @property
    def credentials(self) -> tuple[str, str]:
        """The username and the password, from their settings or else from `url`."""
        parts = urlsplit(self.url)
        return self.username or unquote(parts.username or ""), self.password or unquote(parts.password or "")

    @property
    def effective_security(self) -> str:
        is_protected = self.certificate or self.server_certificate or self.credentials[1]
        return self.security or ("encrypt" if is_protected else "none")

    def derive_kafka_topic(self, deployment_name: str) -> str:
        """Return a topic name that changes only with the address and the MQTT filter."""
        host = re.sub(r"[^a-z0-9]+", "-", self.address[0])[:60]
        checksum = zlib.crc32(f"{self.public_url} {self.topic}".encode())
        return f"{deployment_name}.{self.transport_kind}-{host}-{checksum:08x}"

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if self.url:
            self._validate_url()
        kind = self.transport_kind
        for setting in fields(TransportConfig):
            if setting.name not in _SETTINGS_BY_KIND[kind] and getattr(self, setting.name) != setting.default:
                source_description = f"the source {self.public_url}" if self.url else "a source without `url`"
                raise ValueError(f"`{setting.name}` does not apply to {source_description}")
        if self.kafka_topic and not _KAFKA_TOPIC_PATTERN.fullmatch(self.kafka_topic):
            raise ValueError(f"kafka_topic {self.kafka_topic!r} is not a valid topic name")
        if bool(self.certificate) != bool(self.private_key):
            raise ValueError("`certificate` and `private_key` must be set together")
        {"kafka": self._validate_kafka, "mqtt": self._validate_mqtt, "opcua": self._validate_opcua}[kind]()
        return self

    def _validate_url(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in _DEFAULT_PORTS and all(self.address) and "@" not in parts.path
        except ValueError:  # Its text can contain part of a password.
            is_valid = False
        if not is_valid or parts.query or parts.fragment:
            raise ValueError("url must be mqtt://HOST[:PORT], mqtts://HOST[:PORT] or opc.tcp://HOST[:PORT][/PATH]")

    def _validate_kafka(self) -> None:
        if self.topic.startswith("^") and len(self.topic) > 1:
            validate_pattern("topic", self.topic)
            translate_topic_pattern(self.topic)
        elif not _KAFKA_TOPIC_PATTERN.fullmatch(self.topic):
            raise ValueError(f"{self.topic!r} is not a valid topic name: start a pattern with ^")

    def _validate_mqtt(self) -> None:
        if not (self.topic and _MQTT_FILTER_PATTERN.fullmatch(self.topic)):
            raise ValueError(f"topic {self.topic!r} is not an MQTT filter: + must be a whole level, and # the last")
        if urlsplit(self.url).scheme == "mqtt" and (self.ca_certificate or self.certificate):
            raise ValueError(f"certificates need TLS, but the url is {self.public_url}: use mqtts://")

    def _validate_opcua(self) -> None:
        if not (self.nodes and all(self.nodes)):
            raise ValueError('`nodes` must list node ids or browse paths: "Objects" stands for all variables')
        if self.effective_security != "none" and not (self.certificate and self.server_certificate):
            raise ValueError(
                "a secure session needs `certificate`, `private_key` and `server_certificate`:"
                ' to connect without verifying the server, set security = "none"'
            )


def validate_pattern(setting_name: str, pattern: str | None, required_group: str | None = None) -> None:
    """Raise ValueError unless `pattern` is empty, or a regular expression that has `required_group`."""
    if not pattern:
        return
    try:
        group_names = re.compile(pattern).groupindex
    except re.PatternError as error:
        raise ValueError(f"{setting_name} {pattern!r} is not a regular expression: {error}") from None
    if required_group and required_group not in group_names:
        raise ValueError(f"{setting_name} {pattern!r} needs a group (?P<{required_group}>...)")
