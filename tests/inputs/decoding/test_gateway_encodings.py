"""The less common encodings of OPC UA PubSub, Telegraf and Kafka Connect, and the reporting of lost values."""

import json

import pytest
from confluent_kafka import Message
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from tests.support.layouts import build_message, collect_samples, create_decoder
from worker.inputs.config import SourceConfig
from worker.inputs.diagnostics import InputDiagnostics
from worker.stream.scorer.decoding_reporter import DecodingReporter

TIME_MS = 1_798_884_000_000
BAD_STATUS = 0x80310000
FLAT_BODY = {"timestamp": TIME_MS, "flow": 1}


def decode_values(*bodies, key=None, **source_settings):
    messages = [build_message(body, key) for body in bodies]
    decoded = create_decoder(SourceConfig(**source_settings)).decode_messages("sensors", messages)
    assert decoded.rejected == []
    return {asset: {name: value for _, name, value in samples} for asset, samples in collect_samples(decoded).items()}


def check_messages(messages, model_sensors=None, **source_settings):
    diagnostics = InputDiagnostics(create_decoder(SourceConfig(**source_settings)))
    return [*diagnostics.check_messages("sensors", messages, 0), *diagnostics.check_models(model_sensors or {})]


def build_metric(tags, fields, seconds=0):
    return {"name": "input", "tags": {"host": "gw"} | tags, "fields": fields, "timestamp": TIME_MS // 1000 + seconds}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"Type": 19, "Body": BAD_STATUS}, {}),
        ({"Value": {"Type": 19, "Body": BAD_STATUS}}, {}),
        ({"Code": BAD_STATUS, "Symbol": "BadNoCommunication"}, {}),
        ({"Type": 7, "Body": BAD_STATUS}, {"x": BAD_STATUS}),
        ({"UaType": 11}, {"x": 0}),
        ({"Value": {"Type": 1}}, {"x": 0}),
        ({"UaType": 11, "Status": {"Code": BAD_STATUS}}, {}),
        ({"SourceTimestamp": "2027-01-02T10:00:00Z"}, {}),
        ("Stopping_3", {"x": 3}),
        ({"UaType": 12, "Value": "Stopping_3"}, {}),
        ({"UaType": 6, "Value": "Batch_3"}, {"x": 3}),
        ("Batch_17", {}),
        ("WorkOrder_17", {}),
        ("Blend_0042", {}),
        ("Blend_20270102", {}),
        ({"recipeID": "Blend_4", "batchState": "Held_4"}, {"x/batchState": 4}),
        ({"left": 1, "right": [2, 3]}, {"x/left": 1, "x/right[0]": 2, "x/right[1]": 3}),
        ({"Type": 22, "Body": {"TypeId": {"Id": 5}, "Body": {"left": 1}}}, {"x/left": 1}),
        ({"Value": [1, 2], "Status": BAD_STATUS}, {}),
        ([1] * 65, {}),
    ],
)
def test_opc_ua_field_encodings(node, expected):
    body = {"DataSetWriterName": "pump", "Payload": {"x": node, "flow": 5}}
    assert decode_values(body, layout="opcua") == {"pump": expected | {"flow": 5}}


@pytest.mark.parametrize(
    "body",
    [
        {"flow": 5},
        {"MessageType": "ua-data", "Messages": [{"flow": 5}]},
        {"Messages": [{"Payload": {"flow": 5}}, {"DataSetWriterId": "2", "SequenceNumber": 4}]},
    ],
)
def test_opc_ua_optional_headers_and_untyped_keep_alive(body):
    assert decode_values(body, key="pump", layout="opcua") == {"pump": {"flow": 5}}


OPC_UA_TWINS = [{"PublisherId": name, "DataSetWriterName": "w", "Payload": {"flow": 1}} for name in ("a", "b")]
MODBUS_TWINS = [build_metric({"name": "bus", "slave_id": number}, {"flow": 1}) for number in "12"]


@pytest.mark.parametrize(
    ("layout", "bodies", "key", "expected_assets", "previous_name"),
    [
        ("opcua", OPC_UA_TWINS, None, {"a/w", "b/w"}, "w"),
        ("telegraf", MODBUS_TWINS, None, {"bus/1", "bus/2"}, "bus"),
        ("flat", [FLAT_BODY], '"pump"', {"pump"}, '"pump"'),
    ],
)
def test_check_gives_setting_that_restores_previous_asset_name(layout, bodies, key, expected_assets, previous_name):
    assert set(decode_values(*bodies, key=key, layout=layout)) == expected_assets
    results = check_messages([build_message(body, key) for body in bodies], {previous_name: ["flow"]}, layout=layout)
    [failure] = [result for result in results if result.status == "FAIL"]
    asset_setting = json.loads(failure.text.partition("asset = ")[2])
    assert set(decode_values(*bodies, key=key, layout=layout, asset=asset_setting)) == {previous_name}


def test_telegraf_topic_separates_sensors_unless_it_names_the_asset():
    metrics = [build_metric({"topic": "a/flow"}, {"value": 1}), build_metric({"topic": "b"}, {"flow": 2})]
    assert decode_values(*metrics, layout="telegraf") == {"gw": {"a/flow": 1, "b/flow": 2}}
    assert decode_values(metrics[1], layout="telegraf", asset="tags.topic") == {"b": {"flow": 2}}


def test_check_fails_for_telegraf_series_that_are_merged_at_different_times():
    messages = [build_message(build_metric({"probe": f"p{index % 2}"}, {"heat": index}, index)) for index in range(6)]
    [failure] = [result for result in check_messages(messages, layout="telegraf") if result.status == "FAIL"]
    assert failure.details == ["heat of gw: tags.probe"]
    assert "FAIL" not in [result.status for result in check_messages(messages, layout="telegraf", series="tags.probe")]


@pytest.mark.parametrize(("encoded", "expected"), [("BOI=", 12.5), ("+x4=", -12.5), ("1234", -26588.24), (7.5, 7.5)])
def test_connect_decimal_is_read_with_schema_scale(encoded, expected):
    field = {"field": "flow", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    body = {"schema": {"type": "struct", "fields": [field]}, "payload": FLAT_BODY | {"flow": encoded}}
    assert decode_values(body, key="pump", envelope="payload") == {"pump": {"flow": pytest.approx(expected)}}


@pytest.mark.parametrize(
    ("key", "expected"),
    [('{"id":"pump"}', "pump"), ('{"schema":{},"payload":{"site":"a","unit":2}}', "a/2"), ('"pump', '"pump')],
)
def test_json_key_names_the_asset(key, expected):
    assert set(decode_values(FLAT_BODY, key=key)) == {expected}


def test_unreadable_values_are_counted_by_sensor_once():
    values = ["Calc Failed", None, 1, {"a": 1}]
    bodies = [json.dumps(FLAT_BODY | {"heat": value}).encode() for value in values]
    messages = [Message(partition=0, offset=index, key=b"counted", value=body) for index, body in enumerate(bodies)]
    assert check_messages(messages)[1].details == ["2: heat of counted"]
    reporter = DecodingReporter(create_decoder())
    for batch in (messages[:1], messages):
        reporter.report_batch("sensors", batch, create_decoder().decode_messages("sensors", batch))
    assert REGISTRY.get_sample_value("plantwatch_unreadable_values_total", {"asset": "counted", "sensor": "heat"}) == 2


@pytest.mark.parametrize(("interval", "expected_event"), [(0, "several values for one time"), (1, "series are merged")])
def test_worker_logs_merged_series_once_per_interval(interval, expected_event):
    metrics = [build_metric({"probe": f"p{index % 2}"}, {"heat": index}, index * interval) for index in range(6)]
    messages = list(map(build_message, metrics))
    decoder = create_decoder(SourceConfig(layout="telegraf"))
    reporter = DecodingReporter(decoder, clock=lambda: 0)
    with capture_logs() as entries:
        for _ in range(2):
            reporter.report_batch("sensors", messages, decoder.decode_messages("sensors", messages))
    [entry] = entries
    assert expected_event in entry["event"]
