"""Decoding of Avro, Protobuf and JSON Schema, written by confluent-kafka's serializers with its mock registry."""

import json
import struct
from datetime import UTC, datetime
from decimal import Decimal

import httpx2
import numpy as np
import pytest
from confluent_kafka import Message
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tests.support.layouts import build_message, create_decoder, decode_and_assemble
from worker.errors import InvalidInputError, TransientError
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import to_datetime

MOCK_REGISTRY = {"url": "mock://registry"}
SERIALIZER_CONFIG = {"subject.name.strategy.type": "TOPIC"}
VALUE_CONTEXT = SerializationContext("sensors", MessageField.VALUE)
KEY_CONTEXT = SerializationContext("sensors", MessageField.KEY)
PUMP = simulate_pump("pump", 20)
PUMP.values[3, 1] = 0  # proto3 omits a zero
ROWS = [
    {"time": to_datetime(timestamp), **dict(zip(PUMP.sensors, row.tolist(), strict=True))}
    for timestamp, row in zip(PUMP.times, PUMP.values, strict=True)
]


@pytest.fixture
def client(monkeypatch):
    """One mock client for the serializers and the decoder, since each mock has its own schemas."""
    client = SchemaRegistryClient.new_client(MOCK_REGISTRY)
    monkeypatch.setattr(SchemaRegistryClient, "new_client", lambda _: client)
    return client


def serialize_avro(client, rows=ROWS, value_type=("null", "double")):
    fields = [{"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}}]
    fields += [{"name": name, "type": value_type} for name in rows[0] if name != "time"]
    schema = json.dumps({"type": "record", "name": "Row", "fields": fields})
    serialize = AvroSerializer(client, schema, conf=SERIALIZER_CONFIG)
    return [serialize(row, VALUE_CONTEXT) for row in rows]


def serialize_json_schema(client):
    schema = json.dumps({"title": "Row", "type": "object", "required": ["time"]})
    serialize = JSONSerializer(schema, client, conf=SERIALIZER_CONFIG)
    return [serialize(row | {"time": row["time"].isoformat()}, VALUE_CONTEXT) for row in ROWS]


def serialize_protobuf(client):
    fields = "".join(
        f'field {{name: "{name}" number: {number} type: TYPE_DOUBLE}}' for number, name in enumerate(PUMP.sensors, 2)
    )
    schema = f"""name: "row.proto" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
        message_type {{name: "Other"}}
        message_type {{name: "Row"
            field {{name: "time" number: 1 type_name: ".google.protobuf.Timestamp"}} {fields}}}"""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    file_descriptor = pool.AddSerializedFile(text_format.Parse(schema, FileDescriptorProto()).SerializeToString())
    row_class = message_factory.GetMessageClass(file_descriptor.message_types_by_name["Row"])
    serialize = ProtobufSerializer(row_class, client, SERIALIZER_CONFIG)
    return [serialize(row_class(**row), VALUE_CONTEXT) for row in ROWS]


SERIALIZERS = [serialize_avro, serialize_json_schema, serialize_protobuf]


def decode_payloads(payloads, key="pump"):
    return decode_and_assemble([build_message(payload, key) for payload in payloads], registry=MOCK_REGISTRY)


@pytest.mark.parametrize("serialize", SERIALIZERS)
def test_every_format_decodes_to_the_same_rows(client, serialize):
    rows, rejected = decode_payloads(serialize(client))
    assert not rejected
    np.testing.assert_array_equal(rows["pump"].times, PUMP.times)
    np.testing.assert_array_equal(rows["pump"].select_columns(PUMP.sensors), PUMP.values)


def test_framed_key_and_avro_decimal_are_decoded(client):
    row = {"time": datetime(2027, 1, 2, tzinfo=UTC), "flow": Decimal("31.25")}
    payloads = serialize_avro(client, [row], {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2})
    key = AvroSerializer(client, '"string"', conf=SERIALIZER_CONFIG)("pump", KEY_CONTEXT)
    rows, _ = decode_payloads(payloads, key)
    assert rows["pump"].values.tolist() == [[31.25]]


@pytest.mark.parametrize("serialize", SERIALIZERS)
def test_corrupt_payloads_are_rejected_without_affecting_their_batch(client, serialize):
    payloads = serialize(client)
    payloads[1] = payloads[1][:-3]
    payloads[2] = b"\0\0\0\1\7" + payloads[2][5:]
    payloads[3] = b"\0\1"
    rows, rejected = decode_payloads(payloads)
    assert "does not fit its schema" in rejected[1]
    assert "has no schema 263" in rejected[2]
    assert len(rejected) == 3
    assert len(rows["pump"]) == 17


@pytest.mark.parametrize("serialize", SERIALIZERS)
def test_single_byte_corruption_never_raises(client, serialize):
    payload = serialize(client)[0]
    random = np.random.default_rng(0)
    corrupted = [
        payload[:offset] + random.bytes(1) + payload[offset + 1 :] for offset in range(len(payload)) for _ in range(2)
    ]
    rows, rejected = decode_payloads(corrupted)
    assert len(rows["pump"]) + len(rejected) == len(corrupted)


@pytest.mark.parametrize(
    "error", [ConnectionError(), SchemaRegistryError(401, 401, "no"), SchemaRegistryError(404, 404, "")]
)
def test_failed_schema_lookup_raises_transient_error(client, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    payloads = serialize_avro(client)
    monkeypatch.setattr(client, "get_schema", raise_error)
    with pytest.raises(TransientError, match="Schema Registry is unavailable"):
        decode_payloads(payloads[:1])


@pytest.mark.parametrize("error", [httpx2.ConnectTimeout("timeout"), SchemaRegistryError(500, 50001, "store error")])
def test_failed_request_during_deserialization_raises_transient_error(client, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    payloads = serialize_avro(client)
    monkeypatch.setattr(AvroDeserializer, "__call__", raise_error)
    with pytest.raises(TransientError, match="Schema Registry is unavailable"):
        decode_payloads(payloads[:1])


def test_invalid_url_error_omits_password():
    with pytest.raises(InvalidInputError) as error_info:
        create_decoder(registry={"url": "ftp://user:hunter2@registry"})
    assert "hunter2" not in str(error_info.value)


def test_protobuf_text_with_references_and_decimal_is_compiled(client):
    units = 'syntax = "proto3"; package google.api; message Unit { string name = 1; }'
    client.register_schema("units", Schema(units, "PROTOBUF"))
    text = """syntax = "proto3";
        import "google/api/units.proto";
        import "confluent/type/decimal.proto";
        // import "unused.proto";
        message Row { fixed64 time = 1; confluent.type.Decimal flow = 2; double heat = 3; google.api.Unit unit = 4; }"""
    schema_id = client.register_schema(
        "row", Schema(text, "PROTOBUF", [SchemaReference("google/api/units.proto", "units", 1)])
    )
    decimal = b"\x0a\x02" + (-1250).to_bytes(2, signed=True) + b"\x18\x02"
    payload = struct.pack(">BIB", 0, schema_id, 0) + struct.pack("<BQBB", 9, 1_798_884_000, 18, len(decimal)) + decimal
    rows, rejected = decode_payloads([payload])
    assert not rejected
    assert rows["pump"].select_columns(("flow", "heat")).tolist() == [[-12.5, 0]]


def test_record_key_and_guid_in_headers_are_decoded(client):
    headers = []
    config = SERIALIZER_CONFIG | {"schema.id.serializer": header_schema_id_serializer}

    def serialize_record(record, message_field):
        fields = [{"name": name, "type": ["string", "long"]} for name in record]
        serialize = AvroSerializer(client, json.dumps({"type": "record", "name": "Row", "fields": fields}), conf=config)
        return serialize(record, SerializationContext("sensors", message_field, headers))

    key = serialize_record({"site": "oslo", "unit": 2}, MessageField.KEY)
    value = serialize_record({"time": 1_798_884_000, "flow": 7}, MessageField.VALUE)
    rows, _ = decode_and_assemble([Message(key=key, value=value, headers=headers)], registry=MOCK_REGISTRY)
    assert rows["oslo/2"].values.tolist() == [[7]]


@pytest.mark.parametrize("known_subject", ["sensors-value", None])
def test_lookup_tries_topic_subject_first(client, monkeypatch, known_subject):
    get_schema = client.get_schema
    subjects = []

    def get_schema_of_subject(schema_id, subject=None):
        subjects.append(subject)
        if subject != known_subject:
            raise SchemaRegistryError(404, 40403, "Schema not found")
        return get_schema(schema_id)

    payloads = serialize_avro(client)
    monkeypatch.setattr(client, "get_schema", get_schema_of_subject)
    assert not decode_payloads(payloads)[1]
    assert subjects == list(dict.fromkeys(["sensors-value", known_subject]))


def test_numeric_property_may_be_a_string():
    create_decoder(registry={"url": "http://127.0.0.1:1", "timeout": "10", "max_retries": "2"})
    with pytest.raises(InvalidInputError, match="timeout must be a number, got 'long'"):
        create_decoder(registry={"url": "http://127.0.0.1:1", "timeout": "long"})
