"""The Protobuf encoding of Sparkplug B. Fields have their Protobuf JSON names, and unused ones are not declared."""

import zlib
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError

from worker.errors import InvalidInputError

COMPRESSED_UUID = "SPBV1.0_COMPRESSED"
_ZLIB_OR_GZIP_HEADER = 32 + zlib.MAX_WBITS

# message -> field -> its number, and its scalar or message type. `[]` marks a repeated field.
_SCHEMA = frozendict(
    Payload=frozendict(
        timestamp=(1, "uint64"), metrics=(2, "Metric[]"), seq=(3, "uint64"), uuid=(4, "string"), body=(5, "bytes")
    ),
    Metric=frozendict(
        name=(1, "string"),
        alias=(2, "uint64"),
        timestamp=(3, "uint64"),
        datatype=(4, "uint32"),
        isHistorical=(5, "bool"),
        isNull=(7, "bool"),
        properties=(9, "PropertySet"),
        intValue=(10, "uint32"),
        longValue=(11, "uint64"),
        floatValue=(12, "float"),
        doubleValue=(13, "double"),
        booleanValue=(14, "bool"),
        stringValue=(15, "string"),
        bytesValue=(16, "bytes"),
        templateValue=(18, "Template"),
    ),
    Template=frozendict(metrics=(2, "Metric[]"), isDefinition=(5, "bool")),
    PropertySet=frozendict(keys=(1, "string[]"), values=(2, "PropertyValue[]")),
    PropertyValue=frozendict(
        intValue=(3, "uint32"), longValue=(4, "uint64"), booleanValue=(7, "bool"), stringValue=(8, "string")
    ),
)


def _build_payload_class() -> Any:
    file = FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, declared_type) in fields.items():
            label = "LABEL_REPEATED" if declared_type.endswith("[]") else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=number, label=label)
            if (type_name := declared_type.removesuffix("[]")) in _SCHEMA:
                field.type = FieldDescriptorProto.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = getattr(FieldDescriptorProto, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


_Payload = _build_payload_class()


def parse_binary_payload(payload: bytes, max_bytes: int) -> dict[str, Any]:
    """Return `payload` as JSON nodes. Raises InvalidInputError if it is malformed or inflates beyond `max_bytes`."""
    try:
        message = _Payload.FromString(payload)
        if message.uuid == COMPRESSED_UUID:
            decompressor = zlib.decompressobj(_ZLIB_OR_GZIP_HEADER)
            content = decompressor.decompress(message.body, max_bytes)
            if not decompressor.eof:
                raise InvalidInputError(
                    f"the compressed payload is truncated, or over {max_bytes:,} bytes (inputs.limits.message_bytes)"
                )
            message = _Payload.FromString(content)
    except (DecodeError, zlib.error) as error:
        raise InvalidInputError(f"the message is neither JSON nor binary Sparkplug B: {error}") from None
    return {"timestamp": message.timestamp or None, "metrics": list(map(_convert_metric, message.metrics))}


def encode_rebirth_request(timestamp_ms: int) -> bytes:
    """Return the payload of the NCMD that asks an edge node to publish its birth certificates again."""
    metric = {"name": "Node Control/Rebirth", "timestamp": timestamp_ms, "datatype": 11, "booleanValue": True}
    return bytes(_Payload(timestamp=timestamp_ms, metrics=[metric]).SerializeToString())


def _convert_metric(metric: Any) -> dict[str, Any]:
    fields = _convert_fields(metric)
    if (properties := fields.get("properties")) is not None:
        fields["properties"] = {"keys": list(properties.keys), "values": list(map(_convert_fields, properties.values))}
    if (template := fields.get("templateValue")) is not None:
        members = list(map(_convert_metric, template.metrics))
        fields["templateValue"] = {"metrics": members, "isDefinition": template.isDefinition}
    return fields


def _convert_fields(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
