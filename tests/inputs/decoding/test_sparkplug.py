"""Sparkplug B, binary and JSON."""

import gzip
import json
import math
import struct
import zlib

import pytest
from confluent_kafka import Message
from hypothesis import given
from hypothesis import strategies as st

from tests.support import sparkplug
from tests.support.layouts import create_decoder
from tests.support.sparkplug import (
    TIME_MS,
    encode_birth,
    encode_data,
    encode_field,
    encode_metric,
    encode_payload,
    encode_quality,
    encode_template,
)
from worker.inputs.config import LimitsConfig, SourceConfig
from worker.inputs.diagnostics import SPARKPLUG_PATTERN_WITHOUT_GROUP

BIRTH = "spBv1.0/plant/DBIRTH/edge/pump"
DATA = "spBv1.0/plant/DDATA/edge/pump"
NODE_BIRTH = "spBv1.0/plant/NBIRTH/edge"
NODE_DEATH = "spBv1.0/plant/NDEATH/edge"
KAFKA_DELAY_MS = 60_000  # Kafka's clock is ahead of the device's.


def build_messages(*pairs):
    """Return a message for each (key, body), one second apart on one partition."""
    return [
        Message(
            key=key.encode(),
            value=body if isinstance(body, bytes) else json.dumps(body).encode(),
            partition=0,
            offset=offset,
            timestamp=(1, TIME_MS + KAFKA_DELAY_MS + 1000 * offset),
        )
        for offset, (key, body) in enumerate(pairs)
    ]


def list_samples(decoded):
    """Return each (asset, milliseconds after TIME_MS, sensor, value or None)."""
    return [
        (block.asset, time // 1000 - TIME_MS, block.sensors[column], None if math.isnan(value) else value)
        for block in decoded.keyed + decoded.unkeyed
        for time, column, value in zip(block.times.tolist(), block.columns, block.values.tolist(), strict=True)
    ]


def decode_pairs(*pairs, **source_settings):
    decoder = create_decoder(SourceConfig(layout="sparkplug", **source_settings))
    return decoder.decode_messages("sensors", build_messages(*pairs))


def decode_values(*pairs, **source_settings):
    """Return the last value of each sensor."""
    decoded = decode_pairs(*pairs, **source_settings)
    assert decoded.rejected == []
    return {sensor: value for _, _, sensor, value in list_samples(decoded)}


def build_json(*metrics):
    return {"timestamp": TIME_MS, "metrics": metrics}


def encode_session(number):
    return encode_payload(encode_metric(name="bdSeq", datatype=sparkplug.INT64, long_value=number))


def test_asset_includes_the_group_unless_the_pattern_of_the_first_release_is_set():
    pairs = [(key, build_json({"name": "flow", "value": 1})) for key in (DATA, DATA.replace("plant", "oslo"), "p")]
    assert [sample[0] for sample in list_samples(decode_pairs(*pairs))] == ["p", "plant/edge/pump", "oslo/edge/pump"]
    decoded = decode_pairs(*pairs, asset_pattern=SPARKPLUG_PATTERN_WITHOUT_GROUP)
    assert {sample[0] for sample in list_samples(decoded)} == {"p", "edge/pump"}


def test_json_values_nulls_and_quality():
    body = build_json(
        {"name": "flow", "value": 1},
        {"name": "speed", "value": "2", "properties": {"Quality": {"type": "Int32", "value": 192}}},
        {"name": "stale", "value": 3, "properties": {"Quality": {"type": "Int32", "value": 500}}},
        {"name": "null", "isNull": True, "doubleValue": 0},
        {"name": "good", "double_value": 4, "properties": {"keys": ["Quality"], "values": [{"intValue": 192}]}},
        {"name": "bad", "doubleValue": 5, "properties": {"keys": ["Quality"], "values": [{"intValue": 0}]}},
        {"name": "omitted", "doubleValue": 6, "properties": {"keys": ["Quality"], "values": [{"type": 3}]}},
        {"name": "long", "datatype": 4, "longValue": str(2**64 - 7)},
        {"name": "running", "dataType": "Boolean", "booleanValue": False},
    )
    expected = {"flow": 1, "speed": 2, "good": 4, "long": -7, "running": 0}
    expected |= dict.fromkeys(("stale", "null", "bad", "omitted"))
    assert decode_values((DATA, body)) == expected
    assert decode_values((DATA, body), value="doubleValue|floatValue") == expected
    assert decode_values((DATA, {"payload": body}), envelope="payload") == expected


@pytest.mark.parametrize(
    ("datatype", "fields", "expected"),
    [
        (sparkplug.INT8, {"int_value": 251}, -5),
        (sparkplug.INT8, {"int_value": 2**32 - 5}, -5),
        (sparkplug.INT16, {"int_value": 2**16 - 5}, -5),
        (sparkplug.INT32, {"int_value": 2**32 - 5}, -5),
        (sparkplug.INT64, {"long_value": 2**64 - 5}, -5),
        (sparkplug.UINT32, {"int_value": 2**32 - 5}, 2**32 - 5),
        (sparkplug.BOOLEAN, {"boolean_value": False}, 0),
        (sparkplug.STRING, {"string_value": "ON"}, 1),
        (sparkplug.STRING, {"string_value": b"\xff"}, None),
        (sparkplug.DOUBLE, {"double_value": math.nan}, None),
        (sparkplug.DOUBLE, {"is_null": True}, None),
        (sparkplug.DOUBLE, {"double_value": 2.0, "properties": encode_quality(192)}, 2),
        (sparkplug.DOUBLE, {"double_value": 2.0, "properties": encode_quality(0)}, None),
    ],
)
def test_binary_value_is_read_with_the_datatype_of_its_birth(datatype, fields, expected):
    birth = encode_payload(encode_metric(name="x", alias=0, datatype=datatype, is_null=True))
    for identity in ({"alias": 0}, {"name": "x"}):
        assert decode_values((BIRTH, birth), (DATA, encode_payload(encode_metric(**identity, **fields)))) == {
            "x": expected
        }


def test_integer_of_unknown_sign_is_missing():
    metrics = encode_metric(name="small", int_value=5), encode_metric(name="large", int_value=2**32 - 5)
    assert decode_values((DATA, encode_payload(*metrics))) == {"small": 5, "large": None}


def test_arrays_become_one_sensor_an_element():
    payload = encode_payload(
        encode_metric(name="phase", datatype=23, bytes_value=struct.pack("<2h", -3, 4)),
        encode_metric(name="flag", datatype=32, bytes_value=b"\x02\0\0\0\x40"),
        encode_metric(name="waveform", datatype=31, bytes_value=bytes(8 * 65)),
    )
    expected = {"phase[0]": -3, "phase[1]": 4, "flag[0]": 0, "flag[1]": 1, "waveform": None}
    assert decode_values((DATA, payload)) == expected


def test_template_members_are_sensors_and_definitions_and_controls_are_not():
    member = encode_metric(name="rpm", datatype=sparkplug.INT16, int_value=1)
    birth = encode_payload(
        encode_metric(name="bdSeq", long_value=1),
        encode_metric(name="Node Control/Rebirth", boolean_value=False),
        encode_metric(name="Motor", template_value=encode_template(member, is_definition=True)),
        encode_metric(name="motor", alias=9, datatype=sparkplug.TEMPLATE, template_value=encode_template(member)),
    )
    update = encode_template(encode_metric(name="rpm", int_value=2**16 - 2))
    data = encode_payload(encode_metric(alias=9, timestamp=TIME_MS + 5, template_value=update))
    samples = list_samples(decode_pairs((NODE_BIRTH, birth), ("spBv1.0/plant/NDATA/edge", data)))
    assert samples == [("plant/edge", 0, "motor/rpm", 1), ("plant/edge", 5, "motor/rpm", -2)]


def test_json_template_is_read():
    template = {"isDefinition": False, "metrics": [{"name": "rpm", "value": 1480}]}
    assert decode_values((DATA, build_json({"name": "motor", "value": template}))) == {"motor/rpm": 1480}


def test_historical_value_keeps_its_time_and_needs_one():
    historical = {"name": "flow", "is_historical": True, "double_value": 1.0}
    decoded = decode_pairs(
        (DATA, encode_payload(encode_metric(**historical, timestamp=TIME_MS - 9000))),
        (DATA, encode_payload(encode_metric(**historical))),
    )
    assert list_samples(decoded) == [("plant/edge/pump", -9000, "flow", 1)]
    assert decoded.rejected == [(1, "the historical metric 'flow' has no timestamp")]


@given(st.lists(st.integers(1, 4), min_size=4, max_size=4))
def test_alias_has_the_meaning_of_the_preceding_birth_in_any_batching(batch_sizes):
    messages = build_messages(
        (BIRTH, encode_birth("flow", "heat")),
        (DATA, encode_data(1, 2)),
        (BIRTH, encode_birth("heat", "flow")),
        (DATA, encode_data(3, 4)),
    )
    decoder = create_decoder(SourceConfig(layout="sparkplug"))
    for _ in range(2):  # The scorer decodes a batch again after an aborted transaction.
        samples = []
        remaining = messages
        for size in batch_sizes:
            samples += list_samples(decoder.decode_messages("sensors", remaining[:size]))
            remaining = remaining[size:]
        assert [sample[2:] for sample in samples if sample[3]] == [("flow", 1), ("heat", 2), ("heat", 3), ("flow", 4)]


def test_unknown_alias_is_rejected_unless_the_mapping_reads_aliases():
    decoded = decode_pairs((DATA, encode_data(1)), (BIRTH, encode_birth("flow")), (DATA, encode_data(1, 2)))
    assert "alias 1 has no birth certificate" in dict(decoded.rejected)[0]
    assert "alias 2 is not in the device's birth" in dict(decoded.rejected)[2]
    assert decode_values((DATA, build_json({"alias": 3, "value": 1})), tag="name|alias") == {"3": 1}


@pytest.mark.parametrize("death", [(NODE_DEATH, encode_session(7)), (DATA.replace("DATA", "DEATH"), encode_payload())])
def test_death_makes_sensors_missing_in_device_time_and_ends_their_aliases(death):
    birth = encode_birth("flow", timestamp=TIME_MS + 1000)
    decoded = decode_pairs((NODE_BIRTH, encode_session(7)), (BIRTH, birth), death, (DATA, encode_data(1)))
    assert list_samples(decoded) == [("plant/edge/pump", 1000, "flow", 0), ("plant/edge/pump", 2000, "flow", None)]
    assert [index for index, _ in decoded.rejected] == [3]


def test_will_of_an_earlier_session_is_ignored():
    pairs = [(NODE_BIRTH, encode_session(8)), (BIRTH, encode_birth("flow")), (NODE_DEATH, encode_session(7))]
    samples = list_samples(decode_pairs(*pairs, (DATA, encode_data(1))))
    assert [sample[3] for sample in samples] == [0, 1]


def test_commands_and_host_state_are_skipped():
    command = (DATA.replace("DATA", "CMD"), build_json({"name": "flow", "value": 1}))
    assert decode_values(command, ("spBv1.0/STATE/scada", {"online": True}), ("STATE/scada", b"ONLINE")) == {}


@pytest.mark.parametrize("compress", [zlib.compress, gzip.compress])
def test_compressed_payload_is_read_within_the_size_limit(compress):
    def encode_compressed(content):
        return encode_field(4, "SPBV1.0_COMPRESSED") + encode_field(5, compress(content))

    assert decode_values((BIRTH, encode_compressed(encode_birth("flow")))) == {"flow": 0}
    assert "over 1,000,000 bytes" in decode_pairs((DATA, encode_compressed(bytes(2_000_000)))).rejected[0][1]


def test_size_limit_applies_to_the_message_and_not_to_its_json():
    payload = encode_birth("flow")
    for limit, is_rejected in ((len(payload), False), (len(payload) - 1, True)):
        decoder = create_decoder(SourceConfig(layout="sparkplug"), limits=LimitsConfig(message_bytes=limit))
        assert bool(decoder.decode_messages("sensors", build_messages((BIRTH, payload))).rejected) == is_rejected


def test_binary_payload_in_another_layout_suggests_sparkplug():
    [(_, reason)] = create_decoder().decode_messages("sensors", build_messages((BIRTH, encode_birth("flow")))).rejected
    assert reason.endswith('layout = "sparkplug"')


JSON_FIELDS = ["name", "alias", "value", "datatype", "intValue", "bytesValue", "templateValue", "metrics", "properties"]
JSON_FIELDS += ["keys", "values", "isHistorical", "timestamp"]
JSON_NODES = st.recursive(
    st.sampled_from([None, True, 0, 3, 32, -1, 2**70, 1.5, "", "x", "Quality", "bdSeq", "²", "AAAA"]),
    lambda nodes: st.lists(nodes, max_size=3) | st.dictionaries(st.sampled_from(JSON_FIELDS), nodes, max_size=5),
)
MALFORMED_BODIES = st.one_of(
    st.lists(st.dictionaries(st.sampled_from(JSON_FIELDS), JSON_NODES), max_size=3).map(lambda m: build_json(*m)),
    st.tuples(st.integers(0, 50), st.binary(max_size=3)).map(
        lambda edit: encode_birth("a", "b")[: edit[0]] + edit[1] + encode_birth("a", "b")[edit[0] + 1 :]
    ),
)


@given(st.lists(st.tuples(st.sampled_from([BIRTH, DATA, NODE_BIRTH, NODE_DEATH]), MALFORMED_BODIES), max_size=6))
def test_malformed_messages_do_not_affect_another_node(pairs):
    birth = ("spBv1.0/other/NBIRTH/edge", encode_birth("flow"))
    samples = list_samples(decode_pairs(birth, *pairs, ("spBv1.0/other/NDATA/edge", encode_data(7))))
    assert [sample[3] for sample in samples if sample[0] == "other/edge"] == [0, 7]
