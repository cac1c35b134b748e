"""The JSON API. Every response is validated against the OpenAPI document that the server publishes."""

import re
from pathlib import Path
from urllib.parse import quote

import jsonschema
import openapi_spec_validator
import pytest

from tests.support.console import make_drift_alert, make_group_silence, record_asset
from tests.support.records import make_alert, make_command, write_records
from worker.monitoring.backtesting.simulation import START
from worker.monitoring.overrides import build_action_alert
from worker.readings import HOUR, MINUTE, TimeRange, to_datetime
from worker.services.auditing import reaudit_windows
from worker.store import models
from worker.store.retrainings import save_retraining_outcome

ASSET = "line 1/{pümp}?"


class ApiClient:
    def __init__(self, server):
        self.server = server
        self.document = server.request("/api/v1/openapi.json").json
        self.operations = set()

    def call(self, path, body=None, expected_status=None, **parameters):
        """Return the JSON response of the operation at `path`, having checked it and the request."""
        operation = self.document["paths"][path]["get" if body is None else "post"]
        self.operations.add(operation["operationId"])
        url = re.sub(r"{(\w+)}", lambda match: quote(str(parameters.pop(match[1])), safe=""), path)
        response = self.server.request(f"/api/v1{url}", body=body, **parameters)
        assert response.status == (expected_status or int(min(operation["responses"]))), response.text
        if not expected_status:
            assert set(parameters) <= {parameter["name"] for parameter in operation["parameters"]}
            if body:
                self._validate(body, operation["requestBody"])
        self._validate(response.json, operation["responses"][str(response.status)])
        return response.json

    def list_ids(self, path, **parameters):
        return [item["id"] for item in self.call(path, **parameters)["items"]]

    def _validate(self, value, description):
        schema = description["content"]["application/json"]["schema"] | {"components": self.document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)


@pytest.fixture
def api(start_console, engine):
    return ApiClient(start_console(engine))


@pytest.fixture
def sqlite_api(start_console, sqlite_engine):
    return ApiClient(start_console(sqlite_engine))


def format_time(timestamp):
    return to_datetime(timestamp).isoformat()


def test_document_is_valid_openapi_and_the_manual_lists_its_operations(sqlite_api):
    openapi_spec_validator.validate(sqlite_api.document)
    operations = {(method.upper(), path) for path, item in sqlite_api.document["paths"].items() for method in item}
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert set(re.findall(r"^\| `(GET|POST) (\S+)`", manual, re.MULTILINE)) == operations


def test_every_operation_answers_as_documented(api, engine, model):
    episode_id = record_asset(engine, ASSET, -200)[0].id
    models.save_model(engine, ASSET, model)
    reaudit_windows(engine, ASSET, TimeRange())
    save_retraining_outcome(engine, ASSET, "held", None, "too few healthy readings")
    command = api.call("/actions", {"action": "labelled", "label": "fault", "episode": episode_id, "by": "script"})
    write_records(engine, alerts=[make_drift_alert(ASSET), *map(build_action_alert, api.server.sent_commands)])

    assert api.call("/assets")["items"] == [api.call("/assets/{asset}", asset=ASSET)]
    series = api.call("/assets/{asset}/series", asset=ASSET, sensor=["flow", "speed"], buckets=10)
    assert (series["readings"], [sensor["name"] for sensor in series["sensors"]]) == (600, ["flow", "speed"])
    details = api.call("/episodes/{id}", id=episode_id)
    assert api.call("/episodes", label="fault")["items"] == [details["episode"]]
    assert [action["command_id"] for action in details["actions"]] == [command["id"]]
    assert api.call("/actions")["items"] == details["actions"]
    [audit] = api.call("/audits", result="findings", label="fault", search="FLOW")["items"]
    [finding] = api.call("/findings", audit=audit["id"], label="fault", search="pump flow")["items"]
    assert [api.call("/findings/{id}", id=finding["id"])] == [finding] == details["findings"]
    assert episode_id in finding["episodes"]
    assert api.list_ids("/findings", label="none") == api.list_ids("/audits", result="clean") == []
    assert [hold["reason"] for hold in api.call("/holds")["items"]] == ["too few healthy readings"]
    assert [entry["status"] for entry in api.call("/models")["items"]] == ["held", "in use"]
    assert api.call("/assets/{asset}/models/{version}", asset=ASSET, version=2)["report"] == list(model.report.lines)
    promotion = {"action": "promote", "asset": ASSET, "version": 2, "by": "script"}
    assert api.call("/model-changes", promotion)["approved_by"] == "script"
    assert api.call("/holds")["items"] == []
    assert api.operations == {
        entry["operationId"] for item in api.document["paths"].values() for entry in item.values()
    }


def test_paging_neither_repeats_nor_skips_episodes_while_new_ones_arrive(api, engine):
    expected_ids = [f"e_{number:02}" for number in range(25)]
    write_records(engine, alerts=[make_alert(id=id, started=START + int(id[2:]) // 4) for id in expected_ids])
    ids = []
    page = {"next_cursor": ""}
    while page["next_cursor"] is not None:
        page = api.call("/episodes", limit=5, cursor=page["next_cursor"])
        ids += [episode["id"] for episode in page["items"]]
        write_records(engine, alerts=[make_alert(id=f"new-{len(ids)}", started=START + HOUR)])
    assert ids == expected_ids[::-1]


def test_episodes_are_filtered(api, engine):
    ended = make_alert("cleared", id="ended", started=START - HOUR, time=START - 30 * MINUTE, sensors=())
    label = make_command("labelled", episode=ended, label="normal", note="Kühlwasser")
    alerts = [ended, build_action_alert(label), make_drift_alert("fan"), make_group_silence("Fan", "pump", 'a"b')]
    write_records(engine, alerts=alerts)
    for parameters, expected_ids in [
        ({"asset": "pump"}, ["group", "ended"]),
        ({"asset": "fan"}, ["drift-fan"]),
        ({"asset": 'a"b'}, ["group"]),
        ({"kind": "drift"}, ["drift-fan"]),
        ({"label": "normal"}, ["ended"]),
        ({"label": "none", "tier": "weak"}, ["drift-fan"]),
        ({"status": "ended"}, ["ended"]),
        ({"search": "kuhlwasser"}, ["ended"]),
        ({"search": "group"}, ["group"]),
        ({"since": format_time(START - 29 * MINUTE)}, ["group", "drift-fan"]),
        ({"since": format_time(START - 45 * MINUTE), "until": format_time(START)}, ["ended"]),
    ]:
        assert api.list_ids("/episodes", **parameters) == expected_ids, parameters


def test_invalid_request_gets_an_error_that_names_its_cause(api, engine):
    record_asset(engine, "pump")
    for path, parameters, expected_status, expected_text in [
        ("/episodes", {"knd": "drift"}, 400, "'knd'"),
        ("/episodes", {"kind": "drifting"}, 400, "kind"),
        ("/episodes", {"kind": ["drift", "audit"]}, 400, "one value"),
        ("/episodes", {"limit": 1001}, 400, "limit"),
        ("/episodes", {"since": "2027-01-01T00:00:00"}, 400, "timezone"),
        ("/episodes", {"since": "0001-01-01T00:00:00+05:00"}, 400, "since"),
        ("/episodes", {"search": "x" * 201}, 400, "search"),
        ("/episodes", {"cursor": "9" * 30}, 400, "cursor"),
        ("/audits", {"cursor": "1_x"}, 400, "cursor"),
        ("/assets", {"cursor": "-1"}, 400, "cursor"),
        ("/findings/{id}", {"id": 2**63}, 400, "id"),
        ("/findings/{id}", {"id": 7}, 404, "7"),
        ("/episodes/{id}", {"id": "\0"}, 404, "No episode"),
        ("/assets/{asset}", {"asset": "fan"}, 404, "fan"),
        ("/assets/{asset}/models/{version}", {"asset": "pump", "version": 2}, 404, "no model 2"),
        ("/assets/{asset}/series", {"asset": "pump", "sensor": "flwo"}, 404, "flwo"),
        ("/assets/{asset}/series", {"asset": "pump", "start": format_time(1), "end": format_time(0)}, 400, "after"),
    ]:
        assert expected_text in api.call(path, expected_status=expected_status, **parameters)["error"]
    widest_range = {"start": "0002-01-01T00:00:00Z", "end": "9998-01-01T00:00:00Z"}
    assert api.call("/assets/{asset}/series", asset="pump", **widest_range)["readings"] == 600
    assert api.server.request("/api/v1/elsewhere").json == {"error": "404: Not Found"}


def test_invalid_action_is_refused_and_not_sent(sqlite_api, sqlite_engine):
    for asset in ("pump", "p*"):
        record_asset(sqlite_engine, asset)
    shelve = {"action": "shelved", "asset": "pump", "duration": "8h", "by": "script"}
    for change, expected_status, expected_text in [
        ({"by": " "}, 400, "name"),
        ({"duration": None}, 400, "requires a duration"),
        ({"duration": "0h"}, 400, "future"),
        ({"action": "maintenance"}, 400, "duration applies to shelved"),
        ({"action": "acknowledged", "duration": None}, 400, "requires an episode"),
        ({"asset": None}, 400, "exactly one"),
        ({"asset": "*"}, 404, "No asset"),
        ({"asset": "p*"}, 400, "matches pump"),
        ({"sensor": "flwo"}, 400, "no sensor"),
        ({"note": "x" * 1001}, 400, "note"),
        ({"hours": 8}, 400, "hours"),
    ]:
        assert expected_text in sqlite_api.call("/actions", shelve | change, expected_status)["error"]
    assert sqlite_api.server.sent_commands == []
