"""What the console's pages show."""

import html
import re
from urllib.parse import parse_qsl

import pytest
import sqlalchemy as sql

from tests.support.console import LIVE_START, extract_text, make_drift_alert, make_group_silence, record_asset
from tests.support.records import make_alert, make_command, make_scores, write_records
from worker.errors import TransientError
from worker.formatting import format_number
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.messages import (
    EpisodeHistory,
    EpisodeSnapshot,
    SensorContribution,
    SensorInvolvement,
    SimilarEpisode,
)
from worker.monitoring.overrides import build_action_alert
from worker.readings import HOUR, MINUTE, TimeRange, get_current_timestamp, to_datetime
from worker.services.auditing import reaudit_windows
from worker.store import models
from worker.web.views import VIEWS


@pytest.fixture
def server(start_console, sqlite_engine):
    return start_console(sqlite_engine)


def get_text(server, path, **query):
    response = server.request(path, **query)
    assert response.status == 200, response.text
    return extract_text(response.text)


def test_fleet_page_shows_each_state_the_real_silence_and_the_end_of_a_shelf(server, sqlite_engine):
    record_asset(sqlite_engine, "alarming", -200)
    record_asset(sqlite_engine, "stopped", age=5 * HOUR)
    record_asset(sqlite_engine, "serviced")
    until = to_datetime(get_current_timestamp() + HOUR)
    commands = [make_command("shelved", "serviced", until=until), make_command("maintenance", "serviced")]
    silence = make_alert(asset="stopped", kind="silence", summary="no readings for 60 s", sensors=())
    write_records(sqlite_engine, alerts=[silence, *map(build_action_alert, commands)])
    assert re.search(
        "alarming strong flow is .* stopped silent No new reading for 5 h .* "
        f"serviced maintenance shelved until {until:%Y-%m-%d %H:%M:%S} UTC",
        get_text(server, "/"),
    )
    assert "alarming" not in get_text(server, "/", state="shelved")


def test_fleet_page_names_the_sensor_that_deviates_now(server, sqlite_engine):
    record_asset(sqlite_engine, "pump")
    write_records(sqlite_engine, alerts=[make_alert()])
    with sqlite_engine.begin() as connection:
        connection.execute(sql.text("UPDATE episodes SET present_sensor = 'speed'"))
    assert "flow" not in get_text(server, "/", state="in alarm")
    assert "speed deviates most now" in get_text(server, "/", state="in alarm")


def test_fleet_page_has_no_severity_colour_after_an_episode_clears(server, sqlite_engine):
    record_asset(sqlite_engine, "pump")
    write_records(sqlite_engine, alerts=[make_alert(), make_alert("cleared")])
    page = server.request("/").text
    assert "flow is low" in page
    assert not re.search(r'class="[^"]*(weak|ordinary|strong|instrument|silent|drifting)[^"]*"(?![^>]*hidden)', page)


def test_episode_without_a_single_asset_shows_on_the_fleet_page_and_on_its_members_pages(server, sqlite_engine):
    record_asset(sqlite_engine, "stopped", age=HOUR)
    record_asset(sqlite_engine, "resumed")
    flood = make_alert(id="flood", asset="sensors", kind="input", summary="a flood", sensors=(), model=None)
    write_records(sqlite_engine, alerts=[make_group_silence("resumed", "stopped"), flood])
    banners = re.findall(r'class="banner \w+"><a href="episode\?id=(\w+)', server.request("/").text)
    assert sorted(banners) == ["flood", "group"]
    assert "a flood" in get_text(server, "/episode", id="flood")
    assert "asset?name=stopped" in server.request("/episode", id="group").text
    assert all("2 fell silent" in get_text(server, "/asset", name=name) for name in ("stopped", "resumed"))


def test_asset_page_shows_drifts_and_what_training_inferred(server, sqlite_engine, model):
    record_asset(sqlite_engine, "pump")
    write_records(sqlite_engine, alerts=[make_drift_alert("pump")])
    text = get_text(server, "/asset", name="pump")
    assert "flow +1.5 0.25 (0.2 to 0.3) 90 40 (33 or more)" in text
    [flow] = [sensitivity for sensitivity in model.report.sensitivities if sensitivity.name == "flow"]
    assert f"flow measurement {format_number(flow.step, 2)} {format_number(flow.ramp, 2)} " in text
    assert model.report.lines[0].partition(",")[0] in text


def test_episode_page_shows_its_course_sensors_label_and_similar_episodes(server, sqlite_engine):
    flow = SensorContribution("flow", 1.0, 2.0, 1.0, 12.0, "weak")
    temperature = SensorContribution("temperature", 50.004, 50.001, 1.0, 158.0, "strong")
    times = [to_datetime(START + minutes * MINUTE) for minutes in range(3)]
    history = EpisodeHistory(
        onset=EpisodeSnapshot(times[0], 12.0, "flow dips", (flow,)),
        peak=EpisodeSnapshot(times[1], 158.0, "temperature soars", (temperature,)),
        present=EpisodeSnapshot(times[2], 40.0, "temperature is high", (temperature,)),
        involved=(SensorInvolvement(*times[:1] * 3, flow), SensorInvolvement(*times, temperature)),
    )
    similar = SimilarEpisode("e0", "pump-2", times[0], "fault", "a blocked cooler", "operator", 0.9)
    alert = make_alert(history=history, similar=(similar,))
    write_records(sqlite_engine, alerts=[alert])
    assert "Not labelled Audit: still to come" in get_text(server, "/episode", id="e1")
    write_records(sqlite_engine, alerts=[build_action_alert(make_command("labelled", episode=alert, label="fault"))])
    assert re.search(
        "Labelled fault by operator .* onset 12 flow dips .* peak 158 temperature soars .* Now 40 temperature is high "
        ".* Sensors involved .* flow .* temperature .* 50.004 50.001 158 "
        ".* pump-2 fault, by operator a blocked cooler 90%",
        get_text(server, "/episode", id="e1"),
    )
    write_records(sqlite_engine, alerts=[make_alert("cleared", history=history)])
    assert "pump strong labelled fault temperature soars" in get_text(server, "/episode", id="e1")
    assert "temperature soars" in get_text(server, "/episodes", tier="strong")


def test_audit_of_an_ended_episode_is_to_come_only_while_its_window_is_due(server, sqlite_engine):
    write_records(sqlite_engine, alerts=[make_alert("cleared", time=START + MINUTE)])
    assert "Audit: not audited" in get_text(server, "/episode", id="e1")
    write_records(sqlite_engine, [make_scores(simulate_pump("pump", 100))])
    assert "Audit: still to come" in get_text(server, "/episode", id="e1")


def test_models_page_lists_a_hold_without_a_candidate_and_only_the_newest_candidate_waits(start_console, local_worker):
    server = start_console(local_worker.engine)
    for _ in range(3):
        local_worker.train_model(1000)
    write_records(local_worker.engine, [make_scores(local_worker.generate_readings(600))], [make_alert()])
    outcome = local_worker.run_retrain()
    assert (outcome["result"], outcome["version"]) == ("held", None)
    text = get_text(server, "/models")
    assert re.search(f"Held for approval .* Model 3 held .* no candidate .* {re.escape(outcome['reason'])}", text)
    assert "Model 2" not in text
    models.promote_model(local_worker.engine, "pump", 3, "engineer")
    text = get_text(server, "/models", asset="pump")
    assert ("Model 2 superseded" in text, "waits" in text, outcome["reason"] in text) == (True, False, False)


def test_charts_have_expected_values_a_band_and_linked_marks(server, sqlite_engine):
    episode_id = record_asset(sqlite_engine, "pump", -200)[0].id
    write_records(sqlite_engine, [make_scores(simulate_pump("pump", 30, 0, LIVE_START + 10 * MINUTE), "off", model=1)])
    reaudit_windows(sqlite_engine, "pump", TimeRange())
    score_chart, flow_chart = server.request("/charts", asset="pump", episode=episode_id, sensor="flow").json["charts"]
    assert [(line["label"], "band" in line) for line in flow_chart["lines"]] == [("actual", False), ("expected", True)]
    assert {mark["style"]: mark.get("href") for mark in score_chart["marks"]} == {
        "off": None,
        "finding": "finding?id=1",
        "strong": f"episode?id={episode_id}",
    }


@pytest.mark.parametrize("name", ["../x", "<script>&=1+1'; --\""])
def test_all_links_resolve_and_escape_asset_names(start_console, engine, name):
    episode = record_asset(engine, name, -200)[0]
    reaudit_windows(engine, name, TimeRange())
    write_records(engine, alerts=[build_action_alert(make_command("acknowledged", name, episode=episode, note=name))])
    server = start_console(engine)
    unvisited_links = {""}
    pages = {}
    while unvisited_links:
        link = unvisited_links.pop()
        path, _, query = link.partition("#")[0].partition("?")
        response = server.request(f"/{path}", **dict(parse_qsl(query)))
        assert response.status == 200, link
        assert "<script>" not in response.text
        pages[link] = response.text
        links = re.findall(r'(?:href|src)="(?!data:)(.*?)"', response.text) if f"/{path}" in VIEWS else []
        unvisited_links |= {html.unescape(href).removeprefix("./") for href in links} - set(pages)
    assert {"/" + link.partition("?")[0] for link, text in pages.items() if name in html.unescape(text)} == set(VIEWS)
    episode_link = f"episode?id={episode.id}"
    assert all(episode_link in pages[link] for link in ("findings", "finding?id=1", "actions"))
    assert "finding?id=1" in pages[episode_link]


def test_invalid_query_gives_an_error_page(server):
    assert server.request("/asset", name="no\0pe").status == server.request("/episode", id="\0").status == 404
    assert {server.request("/", cursor=cursor).status for cursor in ("-1", "²", "9" * 5000)} == {400}


def test_unavailable_database_gives_503(server, sqlite_engine):
    def raise_unavailable(*_):
        raise TransientError("the database is unavailable")

    sql.event.listen(sqlite_engine, "before_cursor_execute", raise_unavailable)
    for path in ("/", "/api/v1/assets"):
        response = server.request(path)
        assert (response.status, "the database is unavailable" in response.text) == (503, True)
