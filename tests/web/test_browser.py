"""The console in Chromium."""

import re
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.console import make_drift_alert, record_asset
from tests.support.deployment import TIMEOUT_SECONDS, encode_native_messages
from tests.support.records import make_alert, make_command, write_records
from tests.support.requirements import require_service
from tests.support.tls_proxy import NGINX_PATH, TlsProxy
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.overrides import build_action_alert
from worker.readings import HOUR, SECOND, TimeRange, get_current_timestamp, to_datetime, to_timestamp
from worker.services.auditing import reaudit_windows
from worker.services.event_log import get_episode
from worker.store import database, models

UNSAFE_NAME = "<img src=x onerror=make_alert(1)>/../pump"
WAIT_OPTIONS = {"timeout": TIMEOUT_SECONDS * 1000}
TOKENS = {"day-shift": {"token": "the-day-shift-token", "role": "operator"}}
PAGE_PATHS = (
    "/",
    "/asset?name=pump",
    "/episodes",
    "/findings",
    "/finding?id=1",
    "/audits",
    "/actions",
    "/models",
    "/model?asset=pump&version=2",
)
LIST_CHART_RANGES = "[...plantwatchCharts.views].map((view) => view.range)"
HAS_LIGHT_PIXEL = """() => {
  const canvas = document.querySelector(".chart-plot canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.some((_, index) => index % 4 === 0 && Math.min(...data.subarray(index, index + 4)) > 200);
}"""


@pytest.fixture
def open_page(browser):
    """Opens a page in a new context with the given options. The test fails on an uncaught script error."""
    pages = []
    errors = []

    def create_page(**options):
        pages.append(browser.new_page(**options))
        pages[-1].set_default_timeout(WAIT_OPTIONS["timeout"])
        pages[-1].on("pageerror", lambda error: errors.append(error))
        return pages[-1]

    expect.set_options(**WAIT_OPTIONS)
    yield create_page
    for page in pages:
        page.close()
    assert errors == []


@pytest.fixture
def episode_path(sqlite_engine, model):
    """Record a pump with an episode, a drift, a finding, an action and a held model. Returns the episode's path."""
    episode = record_asset(sqlite_engine, "pump", -200)[0]
    reaudit_windows(sqlite_engine, "pump", TimeRange())
    models.save_model(sqlite_engine, "pump", model)
    shelve = make_command("shelved", episode=episode, sensor="flow", until=to_datetime(get_current_timestamp() + HOUR))
    write_records(sqlite_engine, alerts=[make_drift_alert("pump"), build_action_alert(shelve)])
    return f"/episode?id={episode.id}"


@pytest.fixture
def server(start_console, sqlite_engine, episode_path):
    return start_console(sqlite_engine)


def load_page(page, url):
    page.goto(url)
    if page.locator("#explorer").count():
        expect(page.get_by_role("img", name="Score")).to_be_visible()


def count_overflowing_pixels(page):
    """Return how much wider the content is than the page or any table's frame."""
    return page.locator("html, .table").evaluate_all(
        "(all) => Math.max(...all.map((e) => e.scrollWidth - e.clientWidth))"
    )


def test_keyboard_zooms_all_charts_adds_a_sensor_and_the_url_restores_both(open_page, server):
    page = open_page()
    load_page(page, f"{server.url}/asset?name=pump&last=600")
    expect(page.locator(".explorer-status")).to_contain_text("600 readings")
    page.get_by_role("img", name="flow").press("ArrowRight")
    expect(page.locator(".chart-readout").first).to_contain_text("score")  # the cursor is shared
    page.keyboard.press("+")
    expect(page.locator(".explorer-status")).to_contain_text(re.compile(r"^(299|30\d) readings"))
    page.get_by_role("checkbox", name="speed").press("Space")
    expect(page.get_by_role("img", name="speed")).to_be_visible()
    expect(page.get_by_role("checkbox", name="speed")).to_be_focused()
    [[start, end]] = {tuple(chart_range) for chart_range in page.evaluate(LIST_CHART_RANGES)}
    assert end - start == pytest.approx(300_000, abs=2)
    load_page(page, page.url)
    assert page.evaluate(LIST_CHART_RANGES) == [[start, end]] * 3


def test_refresh_keeps_keyboard_focus_and_typed_text(open_page, server, sqlite_engine, episode_path):
    page = open_page()
    page.clock.install()
    page.goto(server.url)
    page.get_by_role("link", name="pump").first.focus()
    record_asset(sqlite_engine, "worse", -2000)
    page.clock.fast_forward(5000)
    expect(page.locator("#assets tr")).to_have_count(3)
    expect(page.locator("#assets").get_by_role("link", name="pump")).to_be_focused()

    page.goto(server.url + episode_path)
    page.get_by_label("Note").fill("on my way")
    page.get_by_role("button", name="Acknowledge").focus()
    episode = get_episode(sqlite_engine, episode_path.partition("=")[2]).to_alert()
    write_records(sqlite_engine, alerts=[build_action_alert(make_command("acknowledged", episode=episode))])
    page.clock.fast_forward(5000)
    expect(page.get_by_text("Acknowledged by operator").first).to_be_visible()
    expect(page.get_by_role("button", name="Acknowledge")).to_be_focused()
    expect(page.get_by_label("Note")).to_have_value("on my way")


def test_enter_performs_no_action_and_a_double_click_performs_one(open_page, server, episode_path):
    page = open_page()
    page.goto(server.url + episode_path)
    page.get_by_label("Your name").fill("operator")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Label as fault").dblclick()
    expect(page.get_by_role("status")).to_contain_text("Sent")
    assert [command.action for command in server.sent_commands] == ["labelled"]


def test_times_and_time_filters_are_in_the_viewers_zone(open_page, server, sqlite_engine):
    started = to_timestamp(datetime(2020, 7, 1, 8, tzinfo=UTC))
    write_records(sqlite_engine, alerts=[make_alert("cleared", summary="old fault", started=started, time=started)])
    page = open_page(timezone_id="Europe/Berlin")
    page.goto(f"{server.url}/episodes")
    expect(page.locator("tr", has_text="old fault")).to_contain_text("2020-07-01 10:00:00 CEST")
    expect(page.locator("footer")).to_contain_text("Times are in Europe/Berlin")
    for until, expected_count in (("2020-07-01T09:59:59", 0), ("2020-07-01T10:00:01", 1)):
        page.get_by_label("to", exact=True).fill(until)
        with page.expect_navigation():
            page.get_by_role("button", name="Filter").click()
        expect(page.get_by_label("to", exact=True)).to_have_value(until)
        expect(page.locator("td.long")).to_have_count(expected_count)


def test_every_page_fits_a_phone_and_a_sheet_of_a4(open_page, server, episode_path):
    page = open_page()
    for path in (*PAGE_PATHS, episode_path):
        page.set_viewport_size({"width": 360, "height": 700})
        page.emulate_media(media="screen")
        load_page(page, server.url + path)
        assert count_overflowing_pixels(page) == 0, path
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 718, "height": 1000})  # A4 with margins of 1 cm
        assert count_overflowing_pixels(page) == page.locator("button:visible, nav:visible").count() == 0, path


def test_charts_are_light_on_dark_in_dark_mode_and_dark_on_paper(open_page, server, episode_path):
    page = open_page(color_scheme="dark")
    load_page(page, server.url + episode_path)
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 25, 29)")
    page.wait_for_function(HAS_LIGHT_PIXEL)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.wait_for_function(f"() => !({HAS_LIGHT_PIXEL})()")


def test_operator_signs_in_and_acts_behind_a_tls_proxy_under_a_path(open_page, start_console, sqlite_engine):
    require_service(NGINX_PATH, "nginx")
    record_asset(sqlite_engine, UNSAFE_NAME, -200)
    server = start_console(sqlite_engine, tokens=TOKENS)
    with TlsProxy(server.url) as proxy:
        assert open_page(ignore_https_errors=True).request.get(proxy.url).status == 401
        credentials = {"username": "anybody", "password": TOKENS["day-shift"]["token"]}
        page = open_page(ignore_https_errors=True, http_credentials=credentials)
        responses = []
        page.on("response", lambda response: responses.append(response))
        page.goto(proxy.url)
        page.get_by_role("link", name=UNSAFE_NAME).first.click()
        expect(page.get_by_role("img", name="flow")).to_be_visible()
        page.get_by_role("button", name="Start maintenance").click()
        expect(page.get_by_role("status")).to_contain_text("Sent")
        assert (
            page.request.get(f"{proxy.url}api/v1/assets/{quote(UNSAFE_NAME, safe='')}").json()["asset"] == UNSAFE_NAME
        )
        assert [response.url for response in responses if response.status >= 400 or proxy.url not in response.url] == []
    assert [(command.action, command.by) for command in server.sent_commands] == [("maintenance", "day-shift")]


def test_operator_navigates_from_the_fleet_to_an_episode_and_acknowledges_it(deployment, open_page, model):
    page = open_page()
    engine = database.connect(deployment.settings["db"])
    for asset in ("a-pump", UNSAFE_NAME):
        models.save_model(engine, asset, model)
    engine.dispose()
    deployment.create_topic()
    worker = deployment.start_worker("--agents", "scorer,recorder", alerting={"silence": 3600}).wait_until_ready()
    errors = []
    requested_urls = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(worker.url)
    expect(page.locator("#assets")).to_contain_text("no readings yet")

    live_start = START + 3000 * SECOND
    deployment.produce(encode_native_messages(simulate_pump("a-pump", 300, 1, live_start)))
    deployment.produce(
        encode_native_messages(inject_fault(simulate_pump(UNSAFE_NAME, 300, 2, live_start), "flow", 200, 300, -60))
    )
    first_row = page.locator("#assets tr").nth(1)
    expect(first_row).to_contain_text("flow is")  # without a reload
    first_row.get_by_role("link", name=UNSAFE_NAME).click()
    expect(page.get_by_role("img", name="Score")).to_be_visible()
    page.get_by_role("link", name="flow is").first.click()
    expect(page.get_by_role("img", name="flow")).to_be_visible()
    page.get_by_label("Your name").fill("operator")
    with page.expect_response(page.url):  # a refresh must preserve form input
        page.get_by_label("Note").fill("<b>on my way</b>")
    page.get_by_role("button", name="Acknowledge").click()

    [action] = worker.wait_until(
        lambda: [alert for alert in deployment.read_json("alerts") if "by" in alert], "the action"
    )
    assert (action["event"], action["by"], action["asset"]) == ("acknowledged", "operator", UNSAFE_NAME)
    assert action["id"] == deployment.read_json("alerts")[0]["id"]
    expect(page.get_by_text("acknowledged by operator: <b>on my way</b>")).to_be_visible()

    assert errors == []
    assert all(url.startswith(worker.url) for url in requested_urls)

    worker.stop()
    expect(page.get_by_role("alert")).to_contain_text("out of date")
