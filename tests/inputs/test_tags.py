"""Parsing and application of the tag table."""

import math

import pytest

from tests.support.layouts import (
    PLAIN_LAYOUTS,
    build_message,
    build_messages,
    collect_samples,
    create_decoder,
    decode_and_assemble,
)
from worker.errors import InvalidInputError
from worker.inputs.tags import read_tag_table
from worker.monitoring.backtesting.simulation import simulate_pump

TABLE_TEXT = """tag,asset,sensor,scale,offset,low,high,context,ignore
FT101,pump,flow,0.5,,0,80,,
TT101,pump,heat,,-273,,,,
FT201,fan,flow,,,,,,
ambient,,,,,,60,yes,
counter,,,,,,,,yes
"""


@pytest.fixture
def write_table(tmp_path):
    def write_text(text, encoding="utf-8"):
        path = tmp_path / "tags.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write_text


def decode_values(table_path, values, **fields):
    """Decode one native message, and return its values by asset and sensor."""
    message = build_message({"time": 1, "values": values, **fields})
    samples_by_asset = collect_samples(create_decoder(tags=table_path).decode_messages("sensors", [message]))
    return {asset: {sensor: value for _, sensor, value in samples} for asset, samples in samples_by_asset.items()}


def test_table_splits_one_message_among_assets(write_table):
    values = decode_values(write_table(TABLE_TEXT), {"ft101": 10, "TT101": 300, "FT201": 3, "counter": 9, "new": 1})
    assert values == {"pump": {"flow": 5, "heat": 27}, "fan": {"flow": 3}, "unassigned": {"new": 1}}


def test_definition_does_not_apply_to_another_asset(write_table):
    assert decode_values(write_table(TABLE_TEXT), {"FT101": 10, "counter": 9}, asset="mill") == {"mill": {"FT101": 10}}


@pytest.mark.parametrize("layout", PLAIN_LAYOUTS)
def test_table_applies_in_every_layout(write_table, layout):
    encode, source = PLAIN_LAYOUTS[layout]
    readings = simulate_pump("line.pump", 20)
    path = write_table("tag,sensor,scale,ignore\nflow,litres,1000,\nspeed,,,yes\n")
    rows = decode_and_assemble(build_messages(encode, readings), source, tags=path)[0]["line.pump"]
    assert set(rows.sensors) == {"litres", *readings.sensors[2:]}
    assert (rows.select_columns(("litres",)) == 1000 * readings.select_columns(("flow",))).all()


def test_limits_and_context_include_definitions_for_every_asset(write_table):
    tag_table = read_tag_table(write_table(TABLE_TEXT))
    assert tag_table.get_sensor_limits("pump") == {"flow": (0, 80), "ambient": (-math.inf, 60)}
    assert tag_table.get_context_sensors("fan") == ("ambient",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_spreadsheet_export_is_parsed(write_table, encoding):
    text = '\r\nTag ;Sensor;Scale;Unit;Description\r\nFT101;Wärme;0,5;°C;"two\r\nlines"\r\n;;;;\r\n'
    assert decode_values(write_table(text, encoding), {"FT101": 10}, asset="pump") == {"pump": {"Wärme": 5}}


@pytest.mark.parametrize("table_tag", ["Wärme", "Wa\N{COMBINING DIAERESIS}rme"])
@pytest.mark.parametrize("message_tag", ["Wärme", "Wa\N{COMBINING DIAERESIS}rme"])
def test_tag_matches_in_any_unicode_normal_form(write_table, table_tag, message_tag):
    path = write_table(f"tag,scale\n{table_tag},0.5")
    assert decode_values(path, {message_tag: 10}, asset="pump") == {"pump": {"Wärme": 5}}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no column 'tag'"),
        ("tag,scael\na,2", "has an unknown column 'scael'"),
        ("tag,scale,scale\na,2,3", "has the column 'scale' twice"),
        ("tag,scale\na,fast", "line 2: scale is 'fast'"),
        ("tag,scale\na,yes", "line 2: scale is 'yes'"),
        ("tag;high\na;1,000", "line 2: high is '1,000'"),
        ("tag,scale\na,0,5", "more cells"),
        ("tag,scale\na,0", "must not be 0"),
        ("tag,low,high\na,2,1", "low must be less than high, got 2 and 1"),
        ("tag\na\nA", "line 3: the tag 'A' is listed twice"),
        ("tag,sensor\n,flow", "the column 'tag' is empty"),
    ],
)
def test_invalid_table_is_rejected_with_its_location(write_table, text, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        read_tag_table(write_table(text))


def test_roles_and_rules_are_read_by_sensor(write_table):
    text = "tag,sensor,role,direction,min_deviation,process_high\nTT1,heat,,High,2.5,90\nSP1,,Setpoint,,,\nFT1,,,,,\n"
    assert read_tag_table(write_table(text)).get_sensor_rules("pump") == {
        "heat": {"direction": "high", "min_deviation": 2.5, "process_high": 90},
        "SP1": {"role": "set point"},
    }


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("tag,role\na,meter\n", "line 2: role is 'meter', not one of measurement, switch"),
        ("tag,direction\na,up\n", "line 2: direction is 'up', not one of both, high, low"),
        ("tag,min_deviation\na,-1\n", "line 2: min_deviation must be at least 0, got -1"),
        ("tag,process_low,process_high\na,5,5\n", "line 2: process_low must be less than process_high"),
    ],
)
def test_invalid_rule_is_rejected_with_its_location(write_table, text, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        read_tag_table(write_table(text))


@pytest.mark.parametrize("preamble", ["sep=;\n", "Tag list, line 2\n# exported: 2026-05-04\n\n"])
@pytest.mark.parametrize("high", ["1,800.5", "1.800,5", "1 800,5"])
def test_title_rows_and_grouped_digits_are_read(write_table, preamble, high):
    tag_table = read_tag_table(write_table(f"{preamble}tag;low;high\nflow;\N{MINUS SIGN}1.250;{high}\n"))
    assert tag_table.get_sensor_limits("pump") == {"flow": (-1.25, 1800.5)}
