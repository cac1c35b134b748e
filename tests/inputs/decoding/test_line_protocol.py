"""InfluxDB line protocol in the `telegraf` layout."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.layouts import KAFKA_TIMESTAMP_MS, build_message, collect_samples, create_decoder
from worker.inputs.config import SourceConfig

TIME = 1_798_884_000_000_000
LINE = b"modbus,host=gw,name=pump flow=31.2 1798884000000000000\n"


def decode_bodies(*bodies):
    return create_decoder(SourceConfig(layout="telegraf")).decode_messages("sensors", list(map(build_message, bodies)))


def test_field_types_escapes_comments_and_line_endings():
    body = (
        b'# a="comment\r\n\r\n'
        b'modbus,name=pump\\ 1 flow\\,in=-3e1,speed=1480i,count=2u,on=t,state="OFF" 1798884000000000000\r\n'
        b'log,name=pump\\ 1 text="a \\"b\\"\nc=1",code=7 1798884001000\n'
    )
    decoded = decode_bodies(body)
    assert decoded.rejected == []
    values = {"count": 2, "flow,in": -30, "on": 1, "speed": 1480, "state": 0}
    expected = [(TIME, sensor, value) for sensor, value in values.items()] + [(TIME + 1_000_000, "code", 7)]
    assert collect_samples(decoded) == {"pump 1": expected}


def test_line_without_a_time_takes_kafkas_and_json_is_read_beside_it():
    json_body = {"name": "heat", "tags": {"name": "fan"}, "fields": {"value": 2}, "timestamp": TIME}
    samples = collect_samples(decode_bodies(b"flow,name=pump value=1", json_body))
    assert samples == {"pump": [(KAFKA_TIMESTAMP_MS * 1000, "flow", 1)], "fan": [(TIME, "heat", 2)]}


@pytest.mark.parametrize("invalid_line", [b"m flow=", b"m flow=1x", b'm flow="a', b"m flow=1 soon", b"m", b"m a=1\0"])
def test_invalid_line_rejects_only_its_message(invalid_line):
    decoded = decode_bodies(LINE + invalid_line, LINE)
    [(index, reason)] = decoded.rejected
    assert index == 0
    assert "neither JSON nor line protocol: line 2" in reason
    assert collect_samples(decoded) == {"pump": [(TIME, "flow", 31.2)]}


def test_line_protocol_in_another_layout_suggests_telegraf():
    [(_, reason)] = create_decoder().decode_messages("sensors", [build_message(LINE)]).rejected
    assert reason.endswith('layout = "telegraf"')


@given(st.lists(st.sampled_from([*(bytes([byte]) for byte in b'm,= "\\\n#1i\xff'), b"m x=1"])).map(b"".join))
def test_arbitrary_text_does_not_affect_the_next_message(body):
    assert collect_samples(decode_bodies(body, LINE))["pump"] == [(TIME, "flow", 31.2)]
