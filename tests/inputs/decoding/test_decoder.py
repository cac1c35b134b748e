"""Decoding of each layout as its vendor documents it, and rejection of invalid messages."""

import tracemalloc

import numpy as np
import pytest

from tests.support.layouts import (
    KAFKA_TIMESTAMP_MS,
    LAYOUTS,
    build_message,
    build_messages,
    collect_samples,
    create_decoder,
    decode_and_assemble,
)
from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.decoding import tag_resolver
from worker.inputs.decoding.decoder import MessageDecoder, format_layout_settings
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.readings import SECOND

ISO_TIME = "2027-01-02T10:00:00Z"
TIME_MS = 1_798_884_000_000
TIME = TIME_MS * 1000
VALID_BODY = {"asset": "pump", "time": ISO_TIME, "values": {"flow": 31.2}}
VALID_SAMPLES = {"pump": [(TIME, "flow", 31.2)]}


def decode_batch(*messages, **source_settings):
    return create_decoder(SourceConfig(**source_settings)).decode_messages("sensors", messages)


def decode_samples(body, key=None, **source_settings):
    decoded = decode_batch(build_message(body, key), **source_settings)
    assert decoded.rejected == []
    return collect_samples(decoded)


def get_rejection_reason(body, key=None, **source_settings):
    decoded = decode_batch(build_message(body, key), **source_settings)
    assert not decoded.keyed + decoded.unkeyed
    return decoded.rejected[0][1]


@pytest.mark.parametrize("sample_interval", [SECOND // 10, 180 * SECOND])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_decodes_to_the_same_rows(layout, sample_interval):
    encode, source = LAYOUTS[layout]
    fleet = [simulate_pump(f"line.pump-{seed}", 60, seed, START + 250_000, sample_interval) for seed in range(3)]
    rows, rejected = decode_and_assemble(build_messages(encode, *fleet), source, batch_size=37)
    assert not rejected
    for expected in fleet:
        np.testing.assert_array_equal(rows[expected.asset].times, expected.times)
        np.testing.assert_array_equal(rows[expected.asset].select_columns(expected.sensors), expected.values)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_uniform_source_needs_no_fallback_parser_after_two_batches(layout, monkeypatch):
    encode, source = LAYOUTS[layout]
    decoder = create_decoder(source)
    messages = build_messages(encode, simulate_pump("line.pump", 20))
    for _ in range(2):
        decoder.decode_messages("sensors", messages)
    monkeypatch.delattr("worker.inputs.decoding.parsing.parse_lenient_json")
    assert not decoder.decode_messages("sensors", messages).rejected


def test_chunk_size_does_not_change_the_result(monkeypatch):
    messages = [
        build_message(VALID_BODY | {"time": TIME_MS + index, "asset": f"p{index % 7}"} if index % 40 else {})
        for index in range(200)
    ]
    expected = decode_batch(*messages)
    monkeypatch.setattr("worker.inputs.decoding.decoder.CHUNK_BYTES", 1)
    actual = decode_batch(*messages)
    assert collect_samples(actual) == collect_samples(expected)
    assert actual.rejected == expected.rejected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_mismatch_reason_names_the_matching_preset(layout):
    encode, matching_source = LAYOUTS[layout]
    message = build_messages(encode, simulate_pump("line.pump", 1))[0]
    for other_source in {source for _, source in LAYOUTS.values()} - {matching_source}:
        [(_, reason)] = create_decoder(other_source).decode_messages("sensors", [message]).rejected
        assert reason.endswith(format_layout_settings(matching_source)), format_layout_settings(other_source)


@pytest.mark.parametrize(
    "timestamp",
    [ISO_TIME, "2027-01-02T11:00:00+01:00", "2027-01-02 10:00:00", "2027-01-02T10:00:00.0000001Z", "20270102T100000Z"]
    + [convert(TIME_MS * factor // 1000) for factor in (1, 1000, 10**6, 10**9) for convert in (int, float, str)],
)
def test_timestamp_may_be_iso_8601_or_any_epoch_unit(timestamp):
    assert decode_samples(VALID_BODY | {"time": timestamp}) == VALID_SAMPLES


def test_source_zone_applies_only_to_timestamps_without_offset():
    assert decode_samples(VALID_BODY | {"time": "2027-01-02T11:00:00"}, zone="Europe/Oslo") == VALID_SAMPLES
    assert decode_samples(VALID_BODY, zone="Europe/Oslo") == VALID_SAMPLES


@pytest.mark.parametrize("timestamp", [None, True, -5, "01/02/2027 10:00", "", {"s": 1}])
def test_invalid_timestamp_rejects_the_message(timestamp):
    assert "no ISO 8601 or epoch time" in get_rejection_reason(VALID_BODY | {"time": timestamp})


@pytest.mark.parametrize(
    ("value", "expected"), [("31.2", 31.2), (" 1e3 ", 1000), (True, 1), ("ON", 1), ("off", 0), (7, 7)]
)
def test_value_may_be_a_numeric_string_or_a_boolean(value, expected):
    assert decode_samples(VALID_BODY | {"values": {"x": value}}) == {"pump": [(TIME, "x", expected)]}


@pytest.mark.parametrize(
    "value", [None, np.nan, np.inf, -np.inf, "NaN", 1e30, "1E+30", 3.4028235e38, "Calc Failed", "1,5", [1], "\ud800"]
)
def test_non_numeric_value_is_missing_and_the_record_is_kept(value):
    assert decode_samples(VALID_BODY | {"values": {"x": value, "flow": 31.2}}) == VALID_SAMPLES


@pytest.mark.parametrize("sensor", ["NaN", "-Infinity", 'a" NaN', "a\\", "\\ud800", "\N{GRINNING FACE}"])
def test_lenient_parsing_preserves_strings(sensor):
    body = VALID_BODY | {"values": {sensor: 1, "x": np.nan}}
    assert decode_samples(body) == {"pump": [(TIME, sensor, 1)]}


def test_lenient_parsing_accepts_byte_order_mark_invalid_utf8_and_float_overflow():
    payload = b'\xef\xbb\xbf{"asset":"pump","time":%d,"unit":"\xb0C","values":{"flow":31.2,"x":1e999}}' % TIME_MS
    assert decode_samples(payload) == VALID_SAMPLES


@pytest.mark.parametrize("token", [b"-NaN", b"1NaN", b"NaN1", b"1.Infinity", b"--Infinity", b"nan"])
def test_lenient_parsing_rejects_malformed_non_finite_numbers(token):
    assert "is not JSON" in get_rejection_reason(b'{"asset":"pump","time":1,"values":{"x":%s}}' % token)


@pytest.mark.parametrize(
    ("flag", "is_good"),
    [(flag, True) for flag in (None, True, 1, 192, "192", "Good", "OK (0x0)", "It succeeded. StatusGood (0x0)")]
    + [
        (flag, False)
        for flag in (False, 0, 64, 500, np.nan, "Bad", "not good", "Too few Good sources. StatusUncertain", {"a": 1})
    ],
)
def test_value_is_kept_only_with_good_quality(flag, is_good):
    body = {"timestamp_ms": TIME_MS, "value": 1, "quality": flag}
    assert bool(decode_samples(body, "pump.flow", layout="tag")) == is_good


def test_telegraf_renames_value_field_to_metric_name_and_applies_quality():
    metrics = [
        {"name": name, "tags": {"host": "edge", "machine": "pump"}, "fields": fields, "timestamp": TIME_MS // 1000}
        for name, fields in [
            ("flow", {"value": 3}),
            ("opcua", {"speed": 4, "Quality": "OK (0x0)"}),
            ("opcua", {"heat": 5, "Quality": "StatusBadNoCommunication (0x80310000)"}),
            ("opcua", {"Quality": "StatusBadNodeIdUnknown (0x80340000)"}),
        ]
    ]
    assert decode_samples({"metrics": metrics}, layout="telegraf") == {"pump": [(TIME, "flow", 3), (TIME, "speed", 4)]}


OPC_UA_PAYLOAD = {
    "scalar": 1,
    "timed": {"Value": 2, "SourceTimestamp": "2027-01-02T09:59:59.5000000Z"},
    "reversible": {"Value": {"Type": 11, "Body": 3}, "Status": 0},
    "bad": {"Value": 4, "StatusCode": {"Symbol": "BadNoCommunication", "Code": 0x80310000}},
    "uncertain": {"UaType": 11, "Value": 5, "Status": 0x40000000},
}
DATA_SET = {"DataSetWriterId": 7, "PublisherId": "plc", "Timestamp": ISO_TIME, "Payload": OPC_UA_PAYLOAD}
KEEP_ALIVE = {"DataSetWriterId": 8, "MessageType": "ua-keepalive"}


@pytest.mark.parametrize(
    "body",
    [
        {"MessageType": "ua-data", "Messages": [DATA_SET, KEEP_ALIVE]},
        {"MessageType": "ua-data", "Messages": DATA_SET},
        [{"MessageType": "ua-metadata", "MetaData": {}}, {"MessageType": "ua-data", "Messages": [DATA_SET]}],
        [DATA_SET],
        DATA_SET,
    ],
)
def test_opc_ua_decodes_with_or_without_network_header(body):
    expected = [(TIME - 500_000, "timed", 2), (TIME, "reversible", 3), (TIME, "scalar", 1)]
    assert decode_samples(body, layout="opcua") == {"plc/7": expected}


def test_opc_ua_keep_alive_is_accepted_without_samples():
    assert decode_samples({"MessageType": "ua-data", "Messages": [KEEP_ALIVE]}, layout="opcua") == {}


def test_kepware_message_may_contain_several_assets():
    qualities = {"c.d1.group.flow": True, "c.d2.flow": True, "c.d2.heat": False}
    records = [{"id": tag, "v": 1, "q": is_good, "t": TIME_MS} for tag, is_good in qualities.items()]
    samples = decode_samples({"timestamp": TIME_MS + 9, "values": records}, layout="kepware")
    assert samples == {"c.d1": [(TIME, "group.flow", 1)], "c.d2": [(TIME, "flow", 1)]}


def test_topic_pattern_selects_source_and_topic_name_provides_tag():
    sources = (SourceConfig(topic=r"^plant\.", layout="tag"), SourceConfig(topic="plant.rows"))
    decoder = MessageDecoder(InputConfig(sources=sources))
    decoded = decoder.decode_messages("plant.pump.flow", [build_message({"timestamp_ms": TIME_MS, "value": 31.2})])
    assert collect_samples(decoded) == {"plant.pump": [(TIME, "flow", 31.2)]}
    assert collect_samples(decoder.decode_messages("plant.rows", [build_message(VALID_BODY)])) == VALID_SAMPLES


def test_scalar_message_uses_kafka_timestamp():
    samples = decode_samples(b"31.2", "pump/flow", layout="tag", value=".", time="$time")
    assert samples == {"pump": [(KAFKA_TIMESTAMP_MS * 1000, "flow", 31.2)]}


def test_custom_mapping_reads_nested_paths():
    body = {"head": {"site": "a", "unit": 2}, "body": {"rows": [{"at": {"ms": TIME_MS}, "data": {"v": {"flow": 1}}}]}}
    samples = decode_samples(body, records="body.rows", asset="head.site+head.unit", time="at.ms", values="data.v")
    assert samples == {"a/2": [(TIME, "flow", 1)]}


def test_envelope_unwraps_message_list_and_key():
    body = {"schema": {}, "payload": [{"ts": TIME_MS, "flow": 1}, {"ts": TIME_MS + 1, "flow": 2}]}
    samples = decode_samples(body, '{"schema":{"type":"string"},"payload":"pump"}', envelope="payload")
    assert samples == {"pump": [(TIME, "flow", 1), (TIME + 1000, "flow", 2)]}


def test_names_are_normalized():
    assert decode_samples(VALID_BODY | {"asset": "pump ", "values": {" flow": 31.2}}) == VALID_SAMPLES


def test_block_is_keyed_only_if_key_equals_asset():
    decoded = decode_batch(
        build_message(VALID_BODY, "pump"),
        build_message(VALID_BODY | {"asset": "fan"}, "pump"),
        build_message(VALID_BODY | {"asset": "mill"}),
    )
    assert [block.asset for block in decoded.keyed] == ["pump"]
    assert [block.asset for block in decoded.unkeyed] == ["fan", "mill"]


@pytest.mark.parametrize("name_count", [1, 200])
def test_rows_with_different_sensors_keep_arrival_order(name_count):
    bodies = [
        {"time": TIME_MS - index, "values": {f"s{index // 2 % name_count}": index, f"t{index % 3}": index}}
        for index in range(400)
    ]
    rows = decode_and_assemble([build_message(VALID_BODY | body) for body in bodies])[0]["pump"]
    assert rows.times.tolist() == [TIME - 1000 * index for index in range(400)]
    assert np.nansum(rows.values, axis=1).tolist() == [2 * index for index in range(400)]


@pytest.mark.parametrize(
    ("invalid_body", "expected_reason"),
    [
        (None, "is empty"),
        (b"", "is empty"),
        (b"\xff\xfe garbage", "is not JSON"),
        (b'{"asset":"pump","time"', "is not JSON"),
        (b'[NaN,"' + b'\\"' * 400_000, "is not JSON"),
        (b"\x00\x00\x00\x00\x01\x02", "Schema Registry"),
        (b"42", "is not an object"),
        (b"[]", "no values"),
        (b"[" * 400_000, "nested over 64 deep"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested over 64 deep"),
        (VALID_BODY | {"note": "x" * 1_000_000}, "over 1,000,000 bytes"),
        (VALID_BODY | {"values": {f"s{index}": 1 for index in range(1001)}}, "over 1,000 sensors"),
        (VALID_BODY | {"values": {}}, "no values"),
        (VALID_BODY | {"values": {"flow": {"value": 1}}}, "objects where numbers should be"),
        (VALID_BODY | {"asset": "x" * 201}, "200 bytes"),
        (VALID_BODY | {"asset": "a\x1bb"}, "not printable"),
        (VALID_BODY | {"asset": "a\ud800"}, "not printable"),
        (VALID_BODY | {"asset": None}, "names no asset"),
        ([VALID_BODY, VALID_BODY | {"time": None}], "no ISO 8601"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_message_is_rejected_without_affecting_its_batch(invalid_body, expected_reason):
    decoded = decode_batch(*map(build_message, (VALID_BODY, invalid_body, VALID_BODY | {"time": TIME_MS + 1})))
    [(index, reason)] = decoded.rejected
    assert index == 1
    assert expected_reason in reason
    assert collect_samples(decoded) == {"pump": [(TIME, "flow", 31.2), (TIME + 1000, "flow", 31.2)]}


def test_nesting_limit_ignores_quoted_and_sibling_brackets():
    assert decode_samples(VALID_BODY | {"note": '\\"' + "[" * 100, "list": [[]] * 100}) == VALID_SAMPLES


@pytest.mark.parametrize("name_type", ["asset", "sensor"])
def test_memory_is_bounded_with_many_distinct_names(name_type, monkeypatch):
    monkeypatch.setattr(tag_resolver, "MAX_CACHE_BYTES", 500_000)
    decoder = create_decoder()
    batches = [
        [
            build_message(VALID_BODY | ({"asset": name} if name_type == "asset" else {"values": {name: 1}}))
            for name in map(str, numbers)
        ]
        for numbers in np.arange(10_000).reshape(10, -1)
    ]
    decoder.decode_messages("sensors", batches[0])
    tracemalloc.start()
    for batch in batches:
        assert sum(map(len, decoder.decode_messages("sensors", batch).unkeyed)) == 1000
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3_000_000


def test_signature_larger_than_cache_is_decoded(monkeypatch):
    monkeypatch.setattr(tag_resolver, "MAX_CACHE_BYTES", 1)
    assert decode_samples(VALID_BODY) == VALID_SAMPLES


@pytest.mark.parametrize("layout", ["native", "kepware"])
def test_message_with_two_tags_for_one_sensor_is_rejected_but_a_renamed_tag_is_read(tmp_path, layout):
    def build_body(*tags):
        if layout == "native":
            return VALID_BODY | {"values": dict.fromkeys(tags, 1)}
        return {"values": [{"id": tag, "v": 1, "q": True, "t": TIME_MS} for tag in tags]}

    (tmp_path / "tags.csv").write_text("tag,asset,sensor\nFT1,pump,flow\nFT2,pump,flow\n")
    decoder = MessageDecoder(InputConfig(sources=(SourceConfig(layout=layout),), tags=tmp_path / "tags.csv"))
    bodies = [build_body("FT1", "FT1"), build_body("FT1", "FT2"), build_body("FT2")]
    decoded = decoder.decode_messages("sensors", list(map(build_message, bodies)))
    [(index, reason)] = decoded.rejected
    assert index == 1
    assert reason.startswith("both 'FT1' and 'FT2' map to the sensor 'flow' of 'pump'")
    assert set(collect_samples(decoded)["pump"]) == {(TIME, "flow", 1)}
