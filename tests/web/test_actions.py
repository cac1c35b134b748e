"""The buttons of the console's pages, and the delivery of actions."""

import html
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from tests.support.console import extract_text, make_drift_alert, record_asset
from tests.support.records import make_alert, write_records
from worker.errors import TransientError
from worker.monitoring.messages import SensorContribution
from worker.monitoring.overrides import build_action_alert
from worker.store import models

PAGES = {"/episode": {"id": "e1"}, "/asset": {"name": "pump"}, "/model": {"asset": "pump", "version": 2}}


@pytest.fixture
def server(start_console, sqlite_engine):
    record_asset(sqlite_engine, "pump")
    write_records(sqlite_engine, alerts=[make_alert(), make_drift_alert("pump")])
    return start_console(sqlite_engine)


def fill_form(server, path, button_text, **fields):
    """Return what a browser would post for the button on the page at `path`."""
    page = server.request(path, **PAGES[path]).text
    value = re.search(f'value="([^"]*)"[^>]*>{button_text}</button>', page)[1]
    key = re.search('name="key" value="(.*?)"', page)[1]
    return {"request": html.unescape(value), "key": key, "by": "operator", "sensor": "", "duration": "8h"} | fields


def press_button(server, path, button_text, **fields):
    response = server.request(path, fill_form(server, path, button_text, **fields), **PAGES[path])
    assert response.status == 303, extract_text(response.text)


def record_last_command(server, engine):
    write_records(engine, alerts=[build_action_alert(server.sent_commands[-1])])


@pytest.mark.parametrize(
    ("path", "button_text", "fields", "expected"),
    [
        ("/episode", "Acknowledge", {"note": "seen", "sensor": "flow"}, ("acknowledged", "e1", None, None, "seen")),
        ("/episode", "Label as normal", {}, ("labelled", "e1", None, "normal", "")),
        ("/asset", "Shelve", {"sensor": "speed"}, ("shelved", None, "speed", None, "")),
        ("/asset", "Start maintenance", {}, ("maintenance", None, None, None, "")),
        ("/asset", "Accept flow", {}, ("accepted", "drift-pump", "flow", None, "")),
    ],
)
def test_button_sends_its_command(server, path, button_text, fields, expected):
    press_button(server, path, button_text, **fields)
    [command] = server.sent_commands
    assert (
        command.action,
        command.episode and command.episode.id,
        command.sensor,
        command.label,
        command.note,
    ) == expected
    assert (command.asset, command.by) == ("pump", "operator")


def test_shelve_applies_to_the_sensor_that_was_shown_although_another_now_leads(server, sqlite_engine):
    assert '<option value="flow">' in server.request("/episode", id="e1").text
    form = fill_form(server, "/episode", "Shelve", sensor="flow")
    speed = SensorContribution("speed", 1.0, 2.0, 0.9, 3.0, "weak")
    write_records(sqlite_engine, alerts=[make_alert("updated", sensors=(speed,))])
    server.request("/episode", form, id="e1")
    [command] = server.sent_commands
    assert (command.sensor, command.until - command.time) == ("flow", timedelta(hours=8))


def test_each_shelf_is_ended_by_its_own_button_and_the_page_then_stops_saying_muted(server, sqlite_engine):
    write_records(sqlite_engine, alerts=[make_alert("escalated", muted="shelved")])
    for sensor in ("flow", ""):
        press_button(server, "/episode", "Shelve", sensor=sensor)
        record_last_command(server, sqlite_engine)
    for button_text, expected_sensor in [("Unshelve flow", "flow"), ("Unshelve the asset", None)]:
        assert "Paging is muted now: shelved" in server.request("/episode", id="e1").text
        press_button(server, "/episode", button_text)
        assert (server.sent_commands[-1].action, server.sent_commands[-1].sensor) == ("unshelved", expected_sensor)
        record_last_command(server, sqlite_engine)
    assert not re.search("muted|paged|Unshelve", extract_text(server.request("/episode", id="e1").text))


def test_models_are_promoted_and_a_stale_rollback_is_refused(server, sqlite_engine, model):
    for path in ("/model", "/asset"):
        version = models.save_model(sqlite_engine, "pump", model).version
        press_button(server, path, f"Promote model {version}")
    forms = [fill_form(server, "/asset", "Roll back to model 2") for _ in range(2)]
    statuses = [server.request("/asset", form, name="pump").status for form in (forms[0], forms[0], forms[1])]
    assert statuses == [303, 303, 409]
    assert models.get_versions_in_use(sqlite_engine) == {"pump": 2}


def test_actions_that_wait_for_kafka_delay_no_page_and_a_double_click_acts_once(server, monkeypatch):
    waiting_count = threading.Semaphore(0)
    is_kafka_ready = threading.Event()

    def send_slowly(_, command):
        waiting_count.release()
        assert is_kafka_ready.wait(60)
        server.sent_commands.append(command)

    monkeypatch.setattr("worker.stream.commands.send_command", send_slowly)
    forms = [fill_form(server, "/episode", "Acknowledge") for _ in range(4)]
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(server.request, "/episode", form, id="e1") for form in forms * 2]
        assert all(waiting_count.acquire(timeout=60) for _ in forms)
        statuses = {server.request(path, asset="pump").status for path in ("/", "/charts", "/api/v1/episodes")}
        assert (statuses, server.sent_commands) == ({200}, [])
        is_kafka_ready.set()
    locations = [future.result().headers["Location"] for future in futures]
    assert (len(server.sent_commands), locations[:4]) == (4, locations[4:])


def test_failed_request_can_be_retried_with_the_same_key_and_command_id(server, monkeypatch):
    def fail_once(_, command):
        server.sent_commands.append(command)
        if len(server.sent_commands) == 1:
            raise TransientError("Kafka is unavailable")

    monkeypatch.setattr("worker.stream.commands.send_command", fail_once)
    body = {"action": "maintenance", "asset": "pump", "by": "script"}
    statuses = [server.request("/api/v1/actions", None, {"Idempotency-Key": "1"}, body).status for _ in range(3)]
    assert statuses == [503, 202, 202]
    assert [command.id for command in server.sent_commands] == [server.sent_commands[0].id] * 2
