"""The settings of MQTT and OPC UA sources."""

import pytest

from worker.errors import InvalidInputError
from worker.settings import load_settings

MQTT_SOURCE = {"url": "mqtt://broker", "topic": "plant/#"}
OPC_UA_SOURCE = {"url": "opc.tcp://plc", "nodes": ["Objects"]}


def load_sources(*sources):
    return load_settings(name="site", inputs={"sources": list(sources)}).inputs


@pytest.mark.parametrize(
    ("source", "expected_reason"),
    [
        ({"url": "http://user:sesame@broker"}, "url must be mqtt://"),
        ({"url": "mqtt://user:sesame/x@broker"}, "url must be mqtt://"),
        ({"url": "mqtt://user:12/sesame@broker"}, "url must be mqtt://"),
        (MQTT_SOURCE | {"topic": "plant/#/flow"}, "not an MQTT filter"),
        (MQTT_SOURCE | {"ca_certificate": "ca.pem"}, "use mqtts://"),
        (MQTT_SOURCE | {"rebirth": True}, 'needs layout = "sparkplug"'),
        ({"url": "mqtt://user:sesame@broker", "nodes": ["a"]}, "`nodes` does not apply to the source mqtt://broker"),
        ({"password": "sesame"}, "`password` does not apply to a source without `url`"),
        ({"url": "opc.tcp://plc"}, "`nodes` must list"),
        (OPC_UA_SOURCE | {"password": "sesame"}, "a secure session needs"),
        (OPC_UA_SOURCE | {"certificate": "a", "private_key": "b"}, "a secure session needs"),
    ],
)
def test_invalid_source_is_refused_without_its_password(source, expected_reason):
    with pytest.raises(InvalidInputError, match=expected_reason) as error:
        load_sources(source)
    assert "sesame" not in str(error.value)


def test_kafka_topic_depends_on_the_filter_but_not_on_credentials_or_nodes():
    other_filter = MQTT_SOURCE | {"topic": "other/#"}
    topics = load_sources(MQTT_SOURCE, OPC_UA_SOURCE, other_filter).consumed_topics
    assert len(set(topics)) == 3
    assert topics[0].startswith("site.mqtt-broker-")
    changed = load_sources(MQTT_SOURCE | {"url": "mqtt://a:b@broker:1883"}, OPC_UA_SOURCE | {"nodes": ["i=85"]})
    assert changed.consumed_topics == topics[:2]


def test_two_sources_cannot_share_a_kafka_topic():
    with pytest.raises(InvalidInputError, match="give each its own kafka_topic"):
        load_sources(OPC_UA_SOURCE, OPC_UA_SOURCE | {"nodes": ["i=85"]})


def test_password_may_be_in_a_file_and_is_not_in_the_repr(tmp_path):
    (tmp_path / "secret").write_text("sesame\n")
    inputs = load_sources(MQTT_SOURCE | {"username": "me", "password": f"file:{tmp_path / 'secret'}"})
    assert inputs.sources[0].credentials == ("me", "sesame")
    assert "sesame" not in repr(inputs)


def test_topic_option_takes_the_mapping_without_the_connection():
    [source] = load_sources(MQTT_SOURCE | {"layout": "tag"}).with_topics(["bridge"]).sources
    assert (source.url, source.consumed_topic, source.layout) == ("", "bridge", "tag")
