"""An encoder of binary Sparkplug B that shares no code with the decoder."""

import struct

TIME_MS = 1_798_884_000_000
INT8, INT16, INT32, INT64, UINT32, FLOAT, DOUBLE, BOOLEAN, STRING, TEMPLATE = 1, 2, 3, 4, 7, 9, 10, 11, 12, 19

_METRIC_FIELD_NUMBERS = frozendict(
    name=1,
    alias=2,
    timestamp=3,
    datatype=4,
    is_historical=5,
    is_null=7,
    properties=9,
    int_value=10,
    long_value=11,
    double_value=13,
    boolean_value=14,
    string_value=15,
    bytes_value=16,
    template_value=18,
)


def _encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode_varint(number >> 7)


def encode_field(number, value):
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value)
    if isinstance(value, float):
        return _encode_varint(number << 3 | 1) + struct.pack("<d", value)
    content = value.encode() if isinstance(value, str) else value
    return _encode_varint(number << 3 | 2) + _encode_varint(len(content)) + content


def encode_metric(**fields):
    return b"".join(encode_field(_METRIC_FIELD_NUMBERS[name], value) for name, value in fields.items())


def encode_quality(code):
    return encode_field(1, "Quality") + encode_field(2, encode_field(1, INT32) + encode_field(3, code))


def encode_template(*metrics, is_definition=False):
    return b"".join(encode_field(2, metric) for metric in metrics) + encode_field(5, is_definition)


def encode_payload(*metrics, timestamp=TIME_MS, seq=0):
    return encode_field(1, timestamp) + b"".join(encode_field(2, metric) for metric in metrics) + encode_field(3, seq)


def encode_birth(*names, timestamp=TIME_MS):
    """Declare `names` as doubles of value 0, with the aliases 1, 2 and so on."""
    metrics = [
        encode_metric(name=name, alias=alias, datatype=DOUBLE, double_value=0.0) for alias, name in enumerate(names, 1)
    ]
    return encode_payload(*metrics, timestamp=timestamp)


def encode_data(*values, timestamp=TIME_MS, seq=0):
    """Send `values` under the aliases 1, 2 and so on."""
    metrics = [encode_metric(alias=alias, double_value=float(value)) for alias, value in enumerate(values, 1)]
    return encode_payload(*metrics, timestamp=timestamp, seq=seq)
