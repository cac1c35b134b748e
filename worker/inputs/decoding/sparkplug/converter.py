"""Conversion of Sparkplug messages: births and deaths are recorded, and aliases are resolved from them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import msgspec

from worker.errors import InvalidInputError
from worker.inputs.config import LimitsConfig
from worker.inputs.decoding.batch import ConvertedMessage, KafkaMessage, MessageBatch
from worker.inputs.decoding.mapping import MessageMapping, get_field_names, parse_paths
from worker.inputs.decoding.nodes import extract_column
from worker.inputs.decoding.parsing import parse_payload, starts_like_json, validate_payload_size
from worker.inputs.decoding.sparkplug.certificates import Certificate, CertificateRegistry, MessagePosition
from worker.inputs.decoding.sparkplug.metrics import SESSION_METRIC, MetricFlattener, list_sensors
from worker.inputs.decoding.sparkplug.topics import SparkplugTopic, parse_topic
from worker.inputs.values import parse_number
lazy from worker.inputs.decoding.sparkplug.binary import parse_binary_payload

# The tags of Payload's five fields. No JSON object or list starts with one.
_BINARY_FIRST_BYTES = (b"\x08", b"\x12", b"\x18", b"\x22", b"\x2a")
_CERTIFICATE_KINDS = ("BIRTH", "DEATH")


class _PlainProperties(msgspec.Struct, gc=False):
    keys: None = None


class _PlainMetric(msgspec.Struct, gc=False):
    name: str
    value: float | bool | str
    properties: _PlainProperties | None = None


class _PlainPayload(msgspec.Struct, gc=False):
    """JSON that the mapping can read as it is. Checking for that is several times as fast as converting it."""

    metrics: list[_PlainMetric]


class SparkplugConverter:
    """Converts the messages of one source. `registries` holds the certificates that it has seen, by Kafka topic.

    A device's birth and its data have different keys, and so can be on different partitions. `load_certificates`,
    if set, is called with a topic and a batch's range of Kafka timestamps (ms), and must register all up to its end.
    """

    def __init__(self, mapping: MessageMapping, limits: LimitsConfig) -> None:
        self.registries: dict[str, CertificateRegistry] = defaultdict(CertificateRegistry)
        self.load_certificates: Callable[[str, int, int], None] | None = None
        self._limits = limits
        self._envelope_path = next(iter(parse_paths(mapping.envelope)), ())
        self._should_keep_aliases = "alias" in get_field_names(mapping.tag)
        plain_type: Any = _PlainPayload
        for name in reversed(self._envelope_path):
            plain_type = msgspec.defstruct("Envelope", [("content", plain_type)], rename={"content": name}, gc=False)
        self._parse_plain_payload = msgspec.json.Decoder(plain_type).decode

    def needs_conversion(self, batch: MessageBatch) -> bool:
        """Return False if `convert_messages` would yield every message unchanged."""
        try:
            topics = filter(None, map(parse_topic, set(batch.keys)))
            return any(topic.message_kind != "DATA" for topic in topics) or not self._are_plain(batch.payloads)
        except TypeError:  # A key is a JSON object, or a message is a tombstone.
            return True

    def convert_messages(self, batch: MessageBatch) -> Iterator[ConvertedMessage]:
        """Yield the JSON of each message that has values, and add the invalid ones to `batch.rejected`."""
        get_topic = cache(parse_topic)
        has_loaded_certificates = False
        for index, (key, payload) in enumerate(zip(batch.keys, batch.payloads, strict=True)):
            topic = get_topic(key) if isinstance(key, bytes | str) else None
            message_kind = topic.message_kind if topic else "DATA"
            if index in batch.rejected or message_kind in ("CMD", "STATE"):
                continue
            try:
                validate_payload_size(payload, self._limits)
                if message_kind == "DATA" and starts_like_json(payload) and self._are_plain([payload]):
                    yield index, key, payload
                    continue
                if topic and self.load_certificates and not has_loaded_certificates:
                    timestamps = [message.timestamp()[1] for message in batch.messages]
                    self.load_certificates(batch.topic, min(timestamps), max(timestamps))
                    has_loaded_certificates = True
                position = get_position(batch.messages[index])
                for output_key, root in self._convert_message(batch.topic, topic, position, payload):
                    yield index, output_key or key, msgspec.json.encode(root)
            except InvalidInputError as error:
                batch.rejected[index] = str(error)

    def parse_certificates(self, batch: MessageBatch) -> Iterator[Certificate]:
        """Yield the valid births and deaths in `batch`, without registering them."""
        for message, key, payload in zip(batch.messages, batch.keys, batch.payloads, strict=True):
            if (topic := parse_topic(key)) and topic.message_kind in _CERTIFICATE_KINDS:
                try:
                    validate_payload_size(payload, self._limits)
                    yield self._parse_certificate(topic, get_position(message), self._parse_root(payload))
                except InvalidInputError:
                    continue  # The owner of its partition makes it a dead letter.

    def _are_plain(self, payloads: list[bytes]) -> bool:
        try:
            deque(map(self._parse_plain_payload, payloads), maxlen=0)
        except msgspec.DecodeError, UnicodeError, RecursionError:
            return False
        content = b"".join(payloads)
        return b" Control" not in content and SESSION_METRIC.encode() not in content

    def _convert_message(
        self, kafka_topic: str, topic: SparkplugTopic | None, position: MessagePosition, payload: bytes
    ) -> list[tuple[str | None, Any]]:
        """Return the messages for the mapping to read, each with its key if that differs."""
        root = self._parse_root(payload)
        registry = self.registries[kafka_topic]
        if topic and topic.message_kind in _CERTIFICATE_KINDS:
            certificate = self._parse_certificate(topic, position, root)
            ended_births = registry.find_ended_births(certificate) if certificate.is_death else []
            registry.add_certificate(certificate)
            if certificate.is_death:
                return [self._build_stale_values(birth, position) for birth in ended_births if list_sensors(birth)]
        else:
            birth = topic and registry.find_birth(topic.device_id, position)
            self._flatten_documents(root, MetricFlattener(birth, self._should_keep_aliases))
        documents = self._list_documents(root)
        has_only_control_metrics = topic and all(document.get("metrics") == [] for document in documents)
        return [] if documents and has_only_control_metrics else [(None, root)]

    def _parse_root(self, payload: bytes) -> Any:
        if payload.startswith(_BINARY_FIRST_BYTES):
            return self._add_envelope(parse_binary_payload(payload, self._limits.message_bytes))
        return parse_payload(payload, self._limits)

    def _parse_certificate(self, topic: SparkplugTopic, position: MessagePosition, root: Any) -> Certificate:
        """Flatten `root` in place, and return what it declares."""
        flattener = MetricFlattener(None, self._should_keep_aliases)
        self._flatten_documents(root, flattener)
        if topic.message_kind == "DEATH":
            return Certificate(topic.device_id, position, is_death=True, session_number=flattener.session_number)
        timestamps = [parse_number(document.get("timestamp")) for document in self._list_documents(root)]
        timestamp_ms = next((round(timestamp) for timestamp in timestamps if 1e11 < timestamp < 1e14), None)
        return Certificate(
            topic.device_id,
            position,
            is_death=False,
            session_number=flattener.session_number,
            clock_offset_ms=timestamp_ms - position.timestamp_ms if timestamp_ms else 0,
            names_by_alias=flattener.names_by_alias,
            datatypes=flattener.datatypes,
        )

    def _flatten_documents(self, root: Any, flattener: MetricFlattener) -> None:
        for document in self._list_documents(root):
            if type(document.get("metrics")) is list:
                document["metrics"] = list(flattener.flatten_metrics(document["metrics"]))

    def _list_documents(self, root: Any) -> list[dict[str, Any]]:
        """Return the Sparkplug payloads in `root`, which may be a list of messages or have an envelope."""
        nodes = _flatten_lists(extract_column(_flatten_lists([root]), self._envelope_path))
        return [node for node in nodes if type(node) is dict]

    def _build_stale_values(self, birth: Certificate, death_position: MessagePosition) -> tuple[str, Any]:
        """Return a message that makes each sensor of `birth` missing, so that no value is held past a death."""
        # A will carries the time when its session began, so Kafka's time is converted to the device's clock.
        document = {
            "timestamp": death_position.timestamp_ms + birth.clock_offset_ms,
            "metrics": [{"name": name, "value": None} for name in list_sensors(birth)],
        }
        return birth.device_id.format_topic("DATA"), self._add_envelope(document)

    def _add_envelope(self, document: Any) -> Any:
        for name in reversed(self._envelope_path):
            document = {name: document}
        return document


def get_position(message: KafkaMessage) -> MessagePosition:
    return MessagePosition(message.timestamp()[1], message.partition() or 0, message.offset() or 0)


def _flatten_lists(nodes: list[Any]) -> list[Any]:
    return [child for node in nodes for child in (node if type(node) is list else [node])]
