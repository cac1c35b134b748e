"""The encodings of Kafka Connect's JsonConverter: keys as JSON, and decimals as base64."""

import base64
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from worker.errors import InvalidInputError
from worker.inputs.config import LimitsConfig
from worker.inputs.decoding.mapping import parse_paths
from worker.inputs.decoding.nodes import extract_column
from worker.inputs.decoding.parsing import parse_payload

_JSON_KEY_PREFIXES = (b"{", b'"')
_DECIMAL_SCHEMA = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_SCALE_SCHEMA = "io.debezium.data.VariableScaleDecimal"
_MAX_DECIMAL_BYTES = 128  # The conversion of a longer integer takes quadratic time, and it overflows a float.


def decode_json_keys(keys: list[Any], envelope: str | None, limits: LimitsConfig) -> list[Any]:
    """Return `keys` with each JSON string unquoted, and each object replaced by its values joined with slashes."""
    decoded_keys = {}
    for key in set(keys):
        if key and key[:1] in _JSON_KEY_PREFIXES and len(key) <= limits.message_bytes:
            with suppress(InvalidInputError):  # A key that is not JSON is plain text.
                decoded_keys[key] = _format_key(parse_payload(key, limits), envelope)
    return list(map(decoded_keys.get, keys, keys, strict=True)) if decoded_keys else keys


def _format_key(node: Any, envelope: str | None) -> bytes | None:
    if isinstance(node, dict) and node.keys() == {"schema", "payload"}:
        node = node["payload"]
    elif envelope and (content := extract_column([node], parse_paths(envelope)[0])[0]) is not None:
        node = content
    parts = list(node.values()) if isinstance(node, dict) else [node]
    return "/".join(map(str, parts)).encode() if all(type(part) in (str, int) for part in parts) else None


def convert_decimals(payload: bytes | None, limits: LimitsConfig) -> bytes | None:
    """Return a message of `schema` and `payload` with its decimals as numbers. Any other message is unchanged."""
    if payload and b'Decimal"' in payload and len(payload) <= limits.message_bytes:
        with suppress(InvalidInputError):  # The parser of the batch rejects the message with the same reason.
            return msgspec.json.encode(_convert_envelopes(parse_payload(payload, limits)))
    return payload


def decode_decimal(unscaled_base64: str, scale: int) -> float | str:
    """Decode a big-endian two's-complement integer times 10^-`scale`. Invalid input gives text that is no number."""
    with suppress(ValueError, TypeError, ArithmeticError):
        unscaled = base64.b64decode(unscaled_base64, validate=True)
        if len(unscaled) <= _MAX_DECIMAL_BYTES:
            return float(Decimal(int.from_bytes(unscaled, signed=True)).scaleb(-int(scale)))
    return "invalid decimal"


def _convert_envelopes(root: Any) -> Any:
    match root:
        case list():
            return list(map(_convert_envelopes, root))
        case {"schema": schema, "payload": content}:
            return root | {"payload": _convert_node(content, schema)}
    return root


def _convert_node(node: Any, schema: Any) -> Any:
    match node, schema:
        case str(), {"name": name, "parameters": {"scale": scale}} if name == _DECIMAL_SCHEMA:
            return decode_decimal(node, scale)
        case {"value": unscaled, "scale": scale}, {"name": name} if name == _VARIABLE_SCALE_SCHEMA:
            return decode_decimal(unscaled, scale)
        case dict(), {"fields": list(fields)}:
            schemas = {str(field.get("field")): field for field in fields if isinstance(field, dict)}
            return {name: _convert_node(child, schemas.get(name)) for name, child in node.items()}
        case dict(), {"values": value_schema}:
            return {name: _convert_node(child, value_schema) for name, child in node.items()}
        case list(), {"items": item_schema}:
            return [_convert_node(child, item_schema) for child in node]
    return node
