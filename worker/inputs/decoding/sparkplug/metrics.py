"""Flattening of Sparkplug metrics, in any of their JSON forms, to records with a `name` and a `value`."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from worker.errors import InvalidInputError
from worker.inputs.decoding.sparkplug.certificates import Certificate
from worker.inputs.tags import MAX_NAME_BYTES
from worker.inputs.values import MAX_ARRAY_LENGTH, parse_number

type Metric = dict[str, Any]

SESSION_METRIC = "bdSeq"
_CONTROL_PREFIXES = ("Node Control/", "Device Control/")

# Each typed field in Protobuf's JSON spelling, and as it is declared.
_TYPE_NAMES = ("int", "long", "float", "double", "boolean", "string", "bytes", "template")
_TYPE_NAMES_BY_FIELD = frozendict({name + suffix: name for name in _TYPE_NAMES for suffix in ("Value", "_value")})

_DATATYPES_BY_NAME = frozendict(Int8=1, Int16=2, Int32=3, Int64=4, UInt8=5, UInt16=6, UInt32=7, UInt64=8, DateTime=13)
_SIMPLE_FIELDS_BY_DATATYPE = frozendict({9: "floatValue", 10: "doubleValue", 11: "booleanValue"})
_SIMPLE_METRIC_FIELDS = frozenset({"alias", "timestamp", "datatype", *_SIMPLE_FIELDS_BY_DATATYPE.values()})
_SIGNED_BITS_BY_DATATYPE = frozendict({1: 8, 2: 16, 3: 32, 4: 64})
_NON_NUMERIC_DATATYPES = frozenset({13, 16, 17, 18})  # DateTime, DataSet, Bytes and File
_BOOLEAN_ARRAY_DATATYPE = 32
_ARRAY_DTYPES_BY_DATATYPE = frozendict(
    enumerate(("<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8", "<f4", "<f8"), start=22)
)
_ARRAY_DATATYPES = frozenset({*_ARRAY_DTYPES_BY_DATATYPE, _BOOLEAN_ARRAY_DATATYPE})


class MetricFlattener:
    """Flattens the metrics of one message, and collects what they declare. `birth` is the one in effect, if known.

    With `should_keep_aliases`, a metric without a name is passed on as it is, for the tag table to name.
    """

    def __init__(self, birth: Certificate | None, should_keep_aliases: bool = False) -> None:
        self.names_by_alias: dict[int, str] = {}
        self.datatypes: dict[str, int] = {}
        self.session_number: int | None = None
        self._birth = birth
        self._should_keep_aliases = should_keep_aliases

    def flatten_metrics(self, metrics: list[Any], template: Metric | None = None) -> Iterator[Any]:
        """Yield a record for each sensor. `metrics` are modified. Raises InvalidInputError for an unknown alias."""
        for metric in metrics:
            if type(metric) is not dict:
                yield metric  # The mapping rejects it.
                continue
            if template:
                _inherit_fields(metric, template)
            elif self._birth and self._flatten_simple_metric(metric, self._birth):
                yield metric
                continue
            _flatten_quality(metric)
            name = self._resolve_name(metric, template)
            if (metric.get("isHistorical") or metric.get("is_historical")) and not metric.get("timestamp"):
                raise InvalidInputError(f"the historical metric {name!r} has no timestamp")
            datatype = _get_datatype(metric) or (self._birth.datatypes.get(name, 0) if self._birth else 0)
            value = _extract_value(metric, datatype)
            if name == SESSION_METRIC:
                self.session_number = _parse_unsigned(value)
            elif type(value) is dict and ("metrics" in value or "isDefinition" in value):
                if not (value.get("isDefinition") or value.get("is_definition")) and type(value.get("metrics")) is list:
                    yield from self.flatten_metrics(value["metrics"], metric)
            elif type(value) is list and 0 < len(value) <= MAX_ARRAY_LENGTH and datatype in _ARRAY_DATATYPES:
                self.datatypes[name] = datatype
                for index, element in enumerate(value):
                    self.datatypes[f"{name}[{index}]"] = 0
                    yield metric | {"name": f"{name}[{index}]", "value": element}
            elif not name.startswith(_CONTROL_PREFIXES):
                self.datatypes[name] = datatype
                yield metric

    def _flatten_simple_metric(self, metric: Metric, birth: Certificate) -> bool:
        """Flatten the usual data metric, a known alias with a float or a Boolean. Returns False for any other."""
        if self._should_keep_aliases or type(alias := metric.get("alias")) is not int:
            return False
        name = birth.names_by_alias.get(alias, "")
        value_field = _SIMPLE_FIELDS_BY_DATATYPE.get(birth.datatypes.get(name, 0), "")
        if value_field not in metric or not _SIMPLE_METRIC_FIELDS.issuperset(metric):
            return False
        metric["name"] = name
        metric["value"] = metric.pop(value_field)
        return True

    def _resolve_name(self, metric: Metric, template: Metric | None) -> str:
        """Set and return the metric's full name. It is empty if the metric has neither a name nor an alias."""
        name = metric.get("name")
        alias = _parse_unsigned(metric.get("alias"))
        if name and type(name) is str:
            name = f"{template.get('name') or template.get('alias')}/{name}" if template else name
            if len(name) > 2 * MAX_NAME_BYTES:  # Checked now, since a short alias can repeat it many times.
                raise InvalidInputError(f"a name is over {MAX_NAME_BYTES} bytes")
            if alias is not None:
                # Protobuf JSON can give every metric the default alias 0. An ambiguous alias must not be resolved.
                self.names_by_alias[alias] = "" if self.names_by_alias.get(alias, name) != name else name
        elif alias is None or self._should_keep_aliases:
            return ""
        elif self._birth is None:
            raise InvalidInputError(
                f"alias {alias} has no birth certificate: the key must be the MQTT topic, and the edge node must"
                " publish its births again (for an MQTT source, set rebirth = true)"
            )
        elif not (name := self._birth.names_by_alias.get(alias)):
            raise InvalidInputError(f"alias {alias} is not in the device's birth certificate exactly once")
        metric["name"] = name
        return name


def list_sensors(birth: Certificate) -> list[str]:
    """Return the sensors that `birth` declares. An array is represented by its elements."""
    return [name for name, datatype in birth.datatypes.items() if name and datatype not in _ARRAY_DATATYPES]


def _inherit_fields(member: Metric, template: Metric) -> None:
    member["timestamp"] = member.get("timestamp") or template.get("timestamp")
    member["properties"] = member.get("properties") or template.get("properties")


def _flatten_quality(metric: Metric) -> None:
    """Rewrite a property set of parallel `keys` and `values` to the form that the mapping reads."""
    match metric.get("properties"):
        case {"keys": list(keys), "values": list(values)}:
            metric["properties"] = {
                key: {"value": _extract_value(value, datatype=0) or 0}
                for key, value in zip(keys, values, strict=False)
                if key == "Quality" and type(value) is dict  # Proto3 JSON omits a zero, which is the code for bad.
            }


def _get_datatype(metric: Metric) -> int:
    datatype = metric.get("datatype") or metric.get("dataType") or metric.get("type")
    if type(datatype) is str:
        return _DATATYPES_BY_NAME.get(datatype, 0)
    return datatype if type(datatype) is int and 0 < datatype < 256 else 0


def _extract_value(metric: Metric, datatype: int) -> Any:
    """Replace the metric's typed field with `value`, and return that."""
    for field_name in [name for name in metric if name in _TYPE_NAMES_BY_FIELD]:
        if (raw_value := metric.pop(field_name)) is not None:
            metric["value"] = _convert_typed_value(raw_value, _TYPE_NAMES_BY_FIELD[field_name], datatype)
    if metric.get("isNull") is True or metric.get("is_null") is True or datatype in _NON_NUMERIC_DATATYPES:
        metric["value"] = None
    return metric.get("value")


def _convert_typed_value(raw_value: Any, type_name: str, datatype: int) -> Any:
    if type_name == "bytes":
        return _unpack_array(raw_value, datatype)
    if type_name not in ("int", "long") or (number := _parse_unsigned(raw_value)) is None:
        return None if type(raw_value) is bytes else raw_value  # Protobuf returns invalid UTF-8 as bytes.
    # The integer fields are unsigned, and carry a negative number in two's complement.
    if bit_count := _SIGNED_BITS_BY_DATATYPE.get(datatype):
        sign_bit = 1 << (bit_count - 1)
        return (number + sign_bit) % (2 * sign_bit) - sign_bit
    is_sign_unknown = not datatype and number >= 1 << (31 if type_name == "int" else 63)
    return None if is_sign_unknown else number


def _unpack_array(raw_value: Any, datatype: int) -> list[Any] | None:
    """Return the elements of a packed array, or None if it is malformed or longer than MAX_ARRAY_LENGTH."""
    with suppress(ValueError, TypeError, KeyError):
        content = base64.b64decode(raw_value) if type(raw_value) is str else raw_value
        if datatype == _BOOLEAN_ARRAY_DATATYPE:  # A 4-byte count, and then the bits, the most significant first.
            elements = np.unpackbits(np.frombuffer(content, np.uint8, offset=4))[
                : int.from_bytes(content[:4], "little")
            ]
        else:
            elements = np.frombuffer(content, _ARRAY_DTYPES_BY_DATATYPE[datatype])
        if len(elements) <= MAX_ARRAY_LENGTH:
            return list(map(parse_number, elements.tolist()))
    return None


def _parse_unsigned(value: Any) -> int | None:
    """Parse a uint64, which Protobuf JSON writes as a string."""
    if type(value) is str and len(value) <= 20 and value.isdecimal():
        value = int(value)
    return value if type(value) is int and 0 <= value < 1 << 64 else None
