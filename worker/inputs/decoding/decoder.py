"""The decoder of Kafka messages to readings and samples."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig, LimitsConfig, SourceConfig
from worker.inputs.decoding.batch import KafkaMessage, MessageBatch
from worker.inputs.decoding.grouping import RecordGrouper, UnreadableValue
from worker.inputs.decoding.kafka_connect import convert_decimals, decode_json_keys
from worker.inputs.decoding.line_protocol import LineProtocolConverter
from worker.inputs.decoding.mapping import LAYOUT_PRESETS
from worker.inputs.decoding.opcua_pubsub import find_incomplete_messages, normalize_payload
from worker.inputs.decoding.parsing import parse_payloads, starts_like_json
from worker.inputs.decoding.records import RecordColumns, extract_records
from worker.inputs.decoding.sparkplug.certificates import Certificate
from worker.inputs.decoding.sparkplug.converter import SparkplugConverter
from worker.inputs.decoding.structs import AdaptiveParsers
from worker.inputs.decoding.tag_resolver import TagResolver
from worker.inputs.tags import read_tag_table
from worker.inputs.values import to_index_array
from worker.readings import Readings, Samples
lazy from worker.inputs.decoding.registry import RegistryDeserializer

KAFKA_CONNECT_ENVELOPE = "payload"
MIN_RECORDS_TO_SPECIALIZE = 16
CHUNK_BYTES = 500_000  # parsed at a time, so that the nodes stay in the CPU cache
_CERTIFICATE_KEY_PATTERN = re.compile(rb"/[ND](?:BIRTH|DEATH)/")
_NO_INDICES = np.empty(0, np.intp)
_NO_FLAGS = np.empty(0, bool)
NO_RECORDS = RecordColumns(
    _NO_INDICES, _NO_INDICES, _NO_INDICES, _NO_INDICES, np.empty(0), np.empty(0, np.int64), _NO_FLAGS, _NO_FLAGS
)


@dataclass
class DecodedBatch:
    """The result of decoding. Each asset's blocks are in message order. In `Readings`, an absent sensor is NaN."""

    keyed: list[Readings | Samples] = field(default_factory=list)  # from messages whose Kafka key is the asset
    unkeyed: list[Readings | Samples] = field(default_factory=list)
    rejected: list[tuple[int, str]] = field(default_factory=list)  # message index and reason, in index order
    unreadable: list[UnreadableValue] = field(default_factory=list)


class MessageDecoder:
    """Decodes the messages of every source. A message's result never depends on how messages are batched.

    Construction raises InvalidInputError for an invalid tag table or Schema Registry configuration.
    """

    def __init__(self, config: InputConfig) -> None:
        tag_table = read_tag_table(config.tags)
        limits = config.limits
        self._config = config
        self._readers = {source.consumed_topic: _RecordReader(source, limits) for source in config.sources}
        self._resolvers = {
            topic: TagResolver(reader.mapping, tag_table, limits.sensors) for topic, reader in self._readers.items()
        }
        self._registry = _create_registry_deserializer(config) if config.registry else None
        self._preset_readers = [
            _RecordReader(SourceConfig(layout=layout, envelope=envelope), limits)
            for envelope in (None, KAFKA_CONNECT_ENVELOPE)
            for layout in LAYOUT_PRESETS
            if layout != "flat"  # "native" also decodes flat messages
        ]

    def find_source(self, topic: str) -> SourceConfig | None:
        return self._config.find_source(topic)

    def decode_messages(self, topic: str, messages: Sequence[KafkaMessage]) -> DecodedBatch:
        """Decode `messages`, which are all of one class. Each is either accepted or rejected in its entirety.

        Raises only TransientError, if Schema Registry is unavailable.
        """
        source = self.find_source(topic)
        if source is None or not messages:
            reason = f"no source reads the topic {topic}"
            return DecodedBatch(rejected=[(index, reason) for index in range(len(messages))])
        batch, raw_keys = self._create_batch(topic, messages)
        reader = self._readers[source.consumed_topic]
        records, layout_mismatches = reader.read_normalized_records(batch)
        self._suggest_layouts(source, batch, layout_mismatches)
        grouper = RecordGrouper(records, self._resolvers[source.consumed_topic], batch, raw_keys)
        unkeyed, keyed = grouper.group_samples() if reader.mapping.assemble else grouper.group_rows()
        return DecodedBatch(keyed, unkeyed, sorted(batch.rejected.items()), grouper.list_unreadable_values())

    def get_sparkplug_converter(self, topic: str) -> SparkplugConverter | None:
        """Return the converter of the source that reads `topic`, if its layout is `sparkplug`."""
        source = self.find_source(topic)
        converter = source and self._readers[source.consumed_topic].converter
        return converter if isinstance(converter, SparkplugConverter) else None

    def parse_certificates(self, topic: str, messages: Sequence[KafkaMessage]) -> list[Certificate]:
        """Return the Sparkplug births and deaths among `messages`, without registering them."""
        source = self.find_source(topic)
        converter = self.get_sparkplug_converter(topic)
        candidates = [message for message in messages if _CERTIFICATE_KEY_PATTERN.search(message.key() or b"")]
        if not (source and converter and candidates):
            return []
        batch, _ = self._create_batch(topic, candidates)
        self._readers[source.consumed_topic].unwrap_keys(batch)
        return list(converter.parse_certificates(batch))

    def _create_batch(self, topic: str, messages: Sequence[KafkaMessage]) -> tuple[MessageBatch, list[Any]]:
        """Return the batch without Schema Registry's framing, and the keys as they were received."""
        message_class = type(messages[0])
        payloads = list(map(message_class.value, messages))
        raw_keys = list(map(message_class.key, messages))
        batch = MessageBatch(topic, messages, payloads, raw_keys)
        if self._registry:
            batch.payloads, batch.rejected = self._registry.convert_values(topic, messages)
            batch.keys = self._registry.convert_keys(topic, messages)
        return batch, raw_keys

    def _suggest_layouts(self, source: SourceConfig, batch: MessageBatch, message_indices: list[int]) -> None:
        """Append to each message's rejection reason the first other preset that accepts the message."""
        if not message_indices:
            return
        json_indices = {index for index in message_indices if starts_like_json(batch.payloads[index] or b"{")}
        for reader in self._preset_readers:
            layout_settings = format_layout_settings(reader.source)
            reads_other_encodings = reader.converter and not reader.source.envelope
            trial_indices = [index for index in message_indices if reads_other_encodings or index in json_indices]
            if not trial_indices or layout_settings == format_layout_settings(source):
                continue
            if isinstance(reader.converter, SparkplugConverter):
                reader.converter.registries.clear()  # A trial must not depend on earlier ones.
            trial_batch = batch.select_messages(trial_indices)
            reader.read_records(trial_batch)
            accepted = {index for position, index in enumerate(trial_indices) if position not in trial_batch.rejected}
            for index in accepted:
                batch.rejected[index] += f"; to read it, give its source {layout_settings}"
            message_indices = [index for index in message_indices if index not in accepted]


def format_layout_settings(source: SourceConfig) -> str:
    """Format the `layout` and `envelope` of `source` in TOML syntax."""
    if source.transport_kind == "opcua":
        return "the OPC UA connector's layout"
    return f'layout = "{source.layout}"' + (f', envelope = "{source.envelope}"' if source.envelope else "")


def _may_be_other_encoding(payload: bytes | None, limits: LimitsConfig) -> bool:
    return bool(payload and len(payload) <= limits.message_bytes and not starts_like_json(payload))


def _create_registry_deserializer(config: InputConfig) -> RegistryDeserializer:
    try:
        deserializer_class = RegistryDeserializer  # triggers the lazy import
    except ImportError:
        raise InvalidInputError("inputs.registry needs an extra: pip install 'plantwatch[registry]'") from None
    return deserializer_class(config.registry, config.limits.message_bytes)


class _RecordReader:
    """Parses messages and extracts their records with one source's mapping."""

    def __init__(self, source: SourceConfig, limits: LimitsConfig) -> None:
        self.source = source
        self.mapping = source.resolve_mapping()
        self.converter: SparkplugConverter | LineProtocolConverter | None = None
        if source.transport_kind != "opcua" and source.layout == "sparkplug":
            self.converter = SparkplugConverter(self.mapping, limits)
        elif source.transport_kind != "opcua" and source.layout == "telegraf":
            self.converter = LineProtocolConverter(limits)
        is_preset_structure = source.values is source.value is source.records is None
        self._reads_pubsub = source.transport_kind != "opcua" and source.layout == "opcua" and is_preset_structure
        self._limits = limits
        # A converter checks the size of the original message, which its JSON can exceed.
        self._converted_limits = replace(limits, message_bytes=sys.maxsize)
        self._zone = ZoneInfo(source.zone)
        self._parsers = AdaptiveParsers(self.mapping)

    def read_normalized_records(self, batch: MessageBatch) -> tuple[RecordColumns, list[int]]:
        """Like `read_records`, but also read the encodings of values that the mapping alone cannot."""
        if self.mapping.envelope:
            batch.payloads = [convert_decimals(payload, self._limits) for payload in batch.payloads]
        if not self._reads_pubsub:
            return self.read_records(batch)
        first_pass = replace(batch, rejected=dict(batch.rejected))
        records, layout_mismatches = self.read_records(first_pass)
        payloads = list(batch.payloads)
        for index in {*layout_mismatches, *find_incomplete_messages(records)}:
            payloads[index] = normalize_payload(payloads[index], self.mapping.envelope, self._limits)
        if payloads == batch.payloads:
            batch.rejected = first_pass.rejected
            return records, layout_mismatches
        for index, reason in first_pass.rejected.items():
            if payloads[index] is batch.payloads[index]:  # The rejection stands.
                batch.rejected[index] = reason
                payloads[index] = None
        # The copy shares `rejected`. The first pass has checked the sizes.
        records, _ = self._read_json_records(replace(batch, payloads=payloads), self._converted_limits)
        return records, [index for index in layout_mismatches if index in batch.rejected]

    def read_records(self, batch: MessageBatch) -> tuple[RecordColumns, list[int]]:
        """Return the records, and the indices of the messages that were rejected and may have another layout."""
        self.unwrap_keys(batch)
        if not (self.converter and self.converter.needs_conversion(batch)):
            return self._read_json_records(batch, self._limits)
        previously_rejected = set(batch.rejected)
        converted = list(self.converter.convert_messages(batch))
        message_indices = [index for index, _, _ in converted]
        json_batch = MessageBatch(
            batch.topic,
            [batch.messages[index] for index in message_indices],
            [payload for _, _, payload in converted],
            [key for _, key, _ in converted],
            name_encoder=batch.name_encoder,
        )
        records = self._read_json_records(json_batch, self._converted_limits)[0] if converted else NO_RECORDS
        for json_index, reason in json_batch.rejected.items():
            batch.rejected.setdefault(message_indices[json_index], reason)
        records = records._replace(message_indices=to_index_array(message_indices)[records.message_indices])
        return records, sorted(batch.rejected.keys() - previously_rejected)

    def unwrap_keys(self, batch: MessageBatch) -> None:
        batch.keys = decode_json_keys(batch.keys, self.mapping.envelope, self._limits)

    def _read_json_records(self, batch: MessageBatch, limits: LimitsConfig) -> tuple[RecordColumns, list[int]]:
        record_chunks = []
        layout_mismatches: list[int] = []
        estimated_message_bytes = max(50, len(batch.payloads[0] or b""))
        chunk_size = max(MIN_RECORDS_TO_SPECIALIZE, CHUNK_BYTES // estimated_message_bytes)
        for start in range(0, len(batch.payloads), chunk_size):
            chunk = batch.slice_chunk(slice(start, start + chunk_size))
            roots, message_indices = parse_payloads(chunk.payloads, limits, self._parsers, chunk.rejected)
            # What is not JSON can be line protocol or binary Sparkplug.
            unparsed_indices = {
                index for index in chunk.rejected if not _may_be_other_encoding(chunk.payloads[index], limits)
            }
            records, schema = extract_records(self.mapping, self._zone, chunk, roots, message_indices)
            del roots  # lets the next chunk reuse this memory while it is in the CPU cache
            if len(records.message_indices) >= MIN_RECORDS_TO_SPECIALIZE:
                self._parsers.specialize_for_batch(schema, batch.name_encoder.list_names())
            record_chunks.append(records._replace(message_indices=records.message_indices + start))
            layout_mismatches += sorted(start + index for index in chunk.rejected.keys() - unparsed_indices)
            for index, reason in chunk.rejected.items():
                batch.rejected.setdefault(start + index, reason)
        if len(record_chunks) == 1:
            return record_chunks[0], layout_mismatches
        return RecordColumns(*map(np.concatenate, zip(*record_chunks, strict=True))), layout_mismatches
