"""The input diagnostics of `plantwatch check`."""

from tests.support.layouts import build_message, build_messages, create_decoder, encode_kepware, encode_telegraf
from worker.inputs.config import SourceConfig
from worker.inputs.diagnostics import InputDiagnostics
from worker.monitoring.backtesting.simulation import SENSORS, simulate_pump


def run_checks(messages, model_sensors, **source_settings):
    """Return the text of the last result with each status."""
    diagnostics = InputDiagnostics(create_decoder(SourceConfig(**source_settings)))
    results = [*diagnostics.check_messages("sensors", messages, 0), *diagnostics.check_models(model_sensors)]
    return {result.status: result.text for result in results}


def test_two_machines_mapped_to_one_asset_fail():
    messages = build_messages(encode_telegraf, simulate_pump("a", 5, 1), simulate_pump("b", 5, 2))
    assert "FAIL" not in run_checks(messages, {}, layout="telegraf")
    assert "edge: a sensor has several values" in run_checks(messages, {}, layout="telegraf", asset="tags.host")["FAIL"]


def test_missing_tag_fails_only_if_an_unknown_tag_is_present():
    messages = build_messages(encode_kepware, simulate_pump("c.d", 5))
    assert "expects valve" in run_checks(messages, {"c.d": (*SENSORS, "valve")}, layout="kepware")["note"]
    assert "expects valve" in run_checks(messages, {"c.d": (*SENSORS[1:], "valve")}, layout="kepware")["FAIL"]


def test_tag_without_asset_fails():
    messages = [build_message({"time": 1, "value": 2}, "FT101")]
    assert "no asset for FT101" in run_checks(messages, {}, layout="tag")["FAIL"]


def test_model_named_without_the_sparkplug_group_fails_with_the_upgrade_step():
    message = build_message({"timestamp": 1, "metrics": [{"name": "flow", "value": 1}]}, "spBv1.0/a/DDATA/edge/pump")
    assert "asset_pattern = " in run_checks([message], {"edge/pump": ("flow",)}, layout="sparkplug")["FAIL"]
