"""Loading of the settings from overrides, environment variables and the settings file."""

import os

import pytest

from worker.errors import InvalidInputError
from worker.settings import load_settings


@pytest.fixture(autouse=True)
def settings_path(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PLANTWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "plantwatch.toml"


def test_precedence_is_overrides_then_variables_then_file(settings_path, monkeypatch):
    settings_path.write_text('name = "file"\nbrokers = "file"\ndb = "file"\n[training]\nk = 7\nbudget = 2')
    monkeypatch.setenv("PLANTWATCH_BROKERS", "variable")
    monkeypatch.setenv("PLANTWATCH_DB", "variable")
    settings = load_settings(db="override", brokers=None, training={"budget": 3, "k": None})
    assert (settings.name, settings.brokers, settings.db) == ("file", "variable", "override")
    assert (settings.training.k, settings.training.budget) == (7, 3)


def test_variables_set_nested_sections_and_json_lists(monkeypatch):
    monkeypatch.setenv("PLANTWATCH_INPUTS__LIMITS__ASSETS", "5")
    monkeypatch.setenv("PLANTWATCH_INPUTS__SOURCES", '[{"topic": "gateway", "layout": "kepware"}]')
    monkeypatch.setenv("PLANTWATCH_TRAINING__CONTEXT", '["ambient"]')
    settings = load_settings()
    assert settings.inputs.limits.assets == 5
    assert settings.inputs.find_source("gateway").layout == "kepware"
    assert settings.training.context == ("ambient",)


@pytest.mark.parametrize("line", ['"sasl.username" = "file"', 'sasl.username = "file"', 'sasl_username = "file"'])
def test_kafka_property_names_are_normalized(settings_path, monkeypatch, line):
    settings_path.write_text(f"[kafka]\n{line}")
    assert load_settings().kafka == {"sasl.username": "file"}
    monkeypatch.setenv("PLANTWATCH_KAFKA__SASL_USERNAME", "variable")
    assert load_settings().kafka == {"sasl.username": "variable"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_file_may_have_crlf_and_byte_order_mark(settings_path, encoding):
    settings_path.write_text('[training]\r\noff = "Drehzahl_ü < 5"\r\n', encoding)
    assert load_settings().training.off == "Drehzahl_ü < 5"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b'broker = "x"', "setting broker: no such setting"),
        (b"[training]\nbugdet = 2", "setting training.bugdet: no such setting"),
        (b"[training]\nbudget = 0", "setting training.budget: input should be greater than 0, got 0"),
        (b'[[inputs.sources]]\nlayout = "x"', "setting inputs.sources.0.layout: unknown layout 'x'"),
        (b"brokers = kafka:9092", "plantwatch.toml: .*line 1"),
        ('name = "x"'.encode("utf-16"), "plantwatch.toml: the encoding must be UTF-8"),
        (b'db = "file:/no/such/secret"', "cannot read /no/such/secret"),
    ],
)
def test_invalid_file_error_names_the_cause(settings_path, content, expected_message):
    settings_path.write_bytes(content)
    with pytest.raises(InvalidInputError, match=expected_message):
        load_settings()


def test_unknown_variable_in_section_is_rejected(monkeypatch):
    monkeypatch.setenv("PLANTWATCH_WEB__PROT", "80")
    with pytest.raises(InvalidInputError, match=r"web\.prot: no such setting"):
        load_settings()


def test_sensor_topic_pattern_must_not_match_output_topics():
    with pytest.raises(InvalidInputError, match=r"matches plantwatch\.scores"):
        load_settings().with_sensor_topics(["^plant"])


def test_repr_and_errors_omit_secrets():
    secret = "open-sesame-open-sesame"
    assert secret not in repr(load_settings(db=secret, kafka={"sasl.password": secret}, web={"token": secret}))
    with pytest.raises(InvalidInputError) as error_info:
        load_settings(forward={"webhook": f"ftp://me:{secret}@host"})
    assert secret not in str(error_info.value)
