"""Normalization of the OPC UA PubSub JSON forms (Part 14, 7.2.5) that the `opcua` mapping cannot express.

The mapping reads scalars and DataValues under `Payload`. Only the messages that it does not read in full come here.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from worker.errors import InvalidInputError
from worker.inputs.config import LimitsConfig
from worker.inputs.decoding.mapping import LAYOUT_PRESETS, FieldPath, get_reserved_fields, parse_paths
from worker.inputs.decoding.parsing import parse_payload
from worker.inputs.decoding.records import RecordColumns
from worker.inputs.values import MAX_ARRAY_LENGTH, is_good_quality

_HEADER_FIELDS = frozenset({
    "MessageId", "MessageType", "PublisherId", "WriterGroupName", "DataSetClassId", "DataSetWriterId",
    "DataSetWriterName", "SequenceNumber", "MetaDataVersion", "MinorVersion", "Timestamp", "Status",
})  # fmt: skip
_WRITER_FIELDS = frozenset({"MessageId", "MessageType", "DataSetWriterId", "DataSetWriterName", "SequenceNumber"})
_OTHER_LAYOUT_FIELDS = frozenset(get_reserved_fields(LAYOUT_PRESETS["native"], ()))
_ATTRIBUTE_FIELDS = ("Status", "StatusCode", "SourceTimestamp", "ServerTimestamp")
# The fields of a DataValue, a Variant or an ExtensionObject. An object with any other field is a structure.
_WRAPPER_FIELDS = frozenset({
    *_ATTRIBUTE_FIELDS, "SourcePicoseconds", "ServerPicoseconds", "Value", "Body", "Type", "UaType", "Dimensions",
    "TypeId", "UaTypeId", "Encoding",
})  # fmt: skip

# Built-in type ids (Part 6, 5.1.2).
_NUMERIC_TYPES = range(1, 12)  # Boolean to Double
_STRING_TYPE = 12
_STATUS_CODE_TYPE = 19
_MIN_UNCERTAIN_STATUS = 2**30
_ENUMERATION_PATTERN = re.compile(r"([^\W\d].*)_(0|-?[1-9][0-9]{0,9})")  # The verbose encoding: <name>_<value>
# Without a type, only the words and the size of its number tell an identifier from an enumeration.
_IDENTIFIER_WORDS = frozenset({
    "barcode", "batch", "campaign", "id", "item", "job", "lot", "material", "name", "no", "nr", "number",
    "operator", "order", "pallet", "part", "po", "product", "program", "recipe", "serial", "sku", "sn", "user", "wo",
})  # fmt: skip
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MAX_UNTYPED_ENUMERATION = 1024


def find_incomplete_messages(records: RecordColumns) -> list[int]:
    """Return the messages with an unparsed value, or with a number that may be a status code."""
    is_suspect = records.is_unparsed | (records.values >= _MIN_UNCERTAIN_STATUS)
    return (
        np.unique(records.message_indices.repeat(records.value_counts)[is_suspect]).tolist() if is_suspect.any() else []
    )


def normalize_payload(payload: bytes | None, envelope: str | None, limits: LimitsConfig) -> bytes | None:
    """Return the message with a flat `Payload` in each data set. One that is not JSON within `limits` is unchanged."""
    if payload and len(payload) <= limits.message_bytes:
        with suppress(InvalidInputError):
            root = parse_payload(payload, limits)
            if (normalized := normalize_message(root, *parse_paths(envelope))) != root:
                return msgspec.json.encode(normalized)
    return payload


def normalize_message(node: Any, envelope_path: FieldPath = ()) -> Any:
    """Normalize a NetworkMessage, a DataSetMessage, or a list of either."""
    if isinstance(node, list):
        return [normalize_message(child, envelope_path) for child in node]
    if not isinstance(node, dict) or not node:
        return node
    if envelope_path:
        return node | {envelope_path[0]: normalize_message(node.get(envelope_path[0]), envelope_path[1:])}
    if node.get("Messages") is not None:
        return node | {"Messages": normalize_message(node["Messages"])}
    if isinstance(node.get("Payload"), dict):
        return node | {"Payload": _flatten_fields(node["Payload"])}
    if node.keys() <= _HEADER_FIELDS:  # In version 1.04, a keep-alive has no MessageType.
        return {"MessageType": "ua-keepalive"} | node
    if node.keys().isdisjoint(_WRITER_FIELDS | _OTHER_LAYOUT_FIELDS):  # Without its header, a data set is its fields.
        return {"Payload": _flatten_fields(node)}
    return node


def _flatten_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return dict(scalar for name, node in fields.items() for scalar in _iter_scalars(name, node, {}, None))


def _iter_scalars(name: str, node: Any, attributes: dict[str, Any], type_id: Any) -> Iterator[tuple[str, Any]]:
    """Yield each scalar below `node`, with the `attributes` and the `type_id` of the wrappers around it."""
    if isinstance(node, dict) and node.keys() <= _WRAPPER_FIELDS:
        attributes = attributes | {field: node[field] for field in _ATTRIBUTE_FIELDS if field in node}
        type_id = node.get("UaType", node.get("Type"))
        default = 0 if type_id in _NUMERIC_TYPES else None  # The compact encoding omits 0 and false.
        yield from _iter_scalars(name, node.get("Value", node.get("Body", default)), attributes, type_id)
    elif type_id == _STATUS_CODE_TYPE or (isinstance(node, dict) and node.keys() <= {"Code", "Symbol"}):
        # A publisher sends a bad status in place of the value.
        is_good = not isinstance(node, dict) and is_good_quality(node, is_opc_ua=True)
        yield name, attributes | {"Value": node if is_good else None}
    elif isinstance(node, dict):
        if "Value" in node:  # a structure with a Value member, or a DataValue with a vendor's own fields
            attributes = attributes | {field: node[field] for field in _ATTRIBUTE_FIELDS if field in node}
            yield from _iter_scalars(name, node["Value"], attributes, node.get("UaType"))
            return
        for member, child in node.items():
            if member not in ("UaTypeId", "UaType", "EncodingMask", "SwitchField"):
                yield from _iter_scalars(f"{name}/{member}", child, attributes, None)
    elif isinstance(node, list) and 0 < len(node) <= MAX_ARRAY_LENGTH:
        for index, child in enumerate(node):
            yield from _iter_scalars(f"{name}[{index}]", child, attributes, type_id)
    else:
        yield name, attributes | {"Value": _parse_enumeration(name, node, type_id) if isinstance(node, str) else node}


def _parse_enumeration(field_name: str, text: str, type_id: Any) -> int | str:
    """Return the value of an enumeration such as `Running_2`, or else `text`, such as the identifier `Batch_17`."""
    if type_id == _STRING_TYPE or not (match := _ENUMERATION_PATTERN.fullmatch(text)):
        return text
    value = int(match[2])
    if type_id in _NUMERIC_TYPES:
        return value
    last_words = {word.lower() for name in (field_name, match[1]) for word in _WORD_PATTERN.findall(name)[-1:]}
    return value if abs(value) <= _MAX_UNTYPED_ENUMERATION and last_words.isdisjoint(_IDENTIFIER_WORDS) else text
