"""Report files in Chromium."""

import sys
from unittest.mock import patch

import polars as pl
import pytest
from playwright.sync_api import expect

from worker.cli.main import main
from worker.monitoring.backtesting.simulation import SENSORS, inject_fault, simulate_pump
from worker.reports import asset_report

PAGE_PATHS = ["backtest/report.html", "backtest/assets/1-pump.html", "audit/report.html"]
A4_CONTENT_WIDTH = 688  # CSS pixels between the page margins
GET_RANGES = "[...plantwatchCharts.views].map((view) => [view.plot.scales.x.min, view.plot.scales.x.max])"
LIST_OVERFLOWING = """(exceptions) => [...document.querySelectorAll("main *")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth && !element.closest(exceptions))
    .map((element) => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """A fleet's backtest and audit, from local times in Berlin. The first fault is at 01:00:00."""
    directory = tmp_path_factory.mktemp("reports")
    readings = simulate_pump("pump", 5000)
    for start_row in range(3600, 4800, 300):
        readings = inject_fault(readings, "flow", start_row, start_row + 20, -30)
        readings = inject_fault(readings, "current", start_row, start_row + 20, 30)
    frame = pl.DataFrame(readings.values, [f"{name} of the second stage, as in the historian" for name in SENSORS])
    frame = frame.with_columns(time=pl.Series(readings.times).cast(pl.Datetime("us")), asset=pl.lit("pump"))
    pl.concat([frame, frame.head(3300).with_columns(asset=pl.lit("spare"))]).write_csv(directory / "fleet.csv")
    (directory / "orders.csv").write_text(
        "asset,start,end,description\n"
        + "".join(f"pump,2026-01-01 01:{minute:02}:00,2026-01-01 01:{minute:02}:30,Seal\n" for minute in (0, 5, 10))
        + "fan,2026-01-01 01:00:00,,Belt\n"
    )
    backtest_arguments = ["backtest", "--train-until", "2026-01-01 00:50", "--labels", str(directory / "orders.csv")]
    for command, *options in (backtest_arguments, ["audit"]):
        argv = ["plantwatch", command, str(directory / "fleet.csv"), "--out", str(directory / command), *options]
        with (
            patch.object(sys, "argv", [*argv, "--timezone", "Europe/Berlin"]),
            patch.multiple(asset_report, MAX_LISTED_ROWS=3, MAX_CHARTED_EPISODES=2),
            pytest.raises(SystemExit, match="0"),
        ):
            main()
    return directory


@pytest.fixture
def open_report(browser, report_directory):
    """A function that opens a report in another time zone. The test fails on a script error or a second request."""
    page = browser.new_page(timezone_id="America/Chicago")
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))

    def open_page(path="backtest/assets/1-pump.html", width=1200):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((report_directory / path).as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


@pytest.mark.parametrize("path", PAGE_PATHS)
def test_page_names_its_origin_and_has_no_dead_link(open_report, report_directory, path):
    page = open_report(path)
    expect(page.locator("#provenance")).to_contain_text("fleet.csv, with")
    expect(page.locator("#provenance")).to_contain_text("Times are in Europe/Berlin.")
    hrefs = page.evaluate(
        """[...document.querySelectorAll("a")].map((link) => link.getAttribute("href")).concat(
            [...globalThis.plantwatchCharts?.views ?? []].flatMap((view) => view.chart.marks ?? [])
                .flatMap((mark) => mark.href ?? []))"""
    )
    element_ids = page.evaluate("[...document.querySelectorAll('[id]')].map((element) => `#${element.id}`)")
    assert len(set(element_ids)) == len(element_ids)
    assert hrefs
    assert [
        href
        for href in hrefs
        if href not in element_ids and not (report_directory / path).parent.joinpath(href).is_file()
    ] == []


@pytest.mark.parametrize("path", PAGE_PATHS)
def test_page_fits_a_phone_and_a4(open_report, path):
    page = open_report(path, width=360)
    assert page.evaluate(LIST_OVERFLOWING, ".tier-map") == []  # the map scrolls sideways
    assert page.locator(".stacked td.numeric:not([data-label])").count() == 0
    page.set_viewport_size({"width": A4_CONTENT_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate(LIST_OVERFLOWING, "nothing") == []
    assert page.locator("th:not(:visible)").count() == 0


def test_long_report_says_what_it_omits(open_report):
    expect(open_report().locator("main")).to_contain_text("3 are listed and 2 are charted")


def test_charts_of_an_episode_share_zoom_and_cursor(open_report):
    page = open_report()
    initial_ranges = page.evaluate(GET_RANGES)
    episode = page.locator(".episode").first
    plot = episode.get_by_role("img").first
    plot.hover(position={"x": 120, "y": 60})
    page.mouse.down()
    plot.hover(position={"x": 220, "y": 60})
    page.mouse.up()
    score_range, first_range, second_range, *_ = page.evaluate(GET_RANGES)
    assert score_range == initial_ranges[0]
    assert first_range == second_range
    assert initial_ranges[1][0] < first_range[0] < first_range[1] < initial_ranges[1][1]
    plot.hover(position={"x": 150, "y": 60})
    expect(episode.locator(".chart-readout").nth(1)).to_contain_text("expected")
    plot.dblclick(position={"x": 70, "y": 60})
    assert page.evaluate(GET_RANGES) == initial_ranges


def test_keyboard_reads_zooms_and_pans_on_the_clock_of_the_file(open_report):
    page = open_report()
    start, end = page.evaluate(GET_RANGES)[0]
    page.get_by_role("img", name="Score").press("ArrowRight")
    expect(page.locator(".chart-readout").first).to_contain_text("2026-01-01 00:50:00 · score")
    page.keyboard.press("+")
    page.keyboard.press("Shift+ArrowRight")
    assert page.evaluate(GET_RANGES)[0] == pytest.approx(
        [start + (end - start) / 8, start + (end - start) * 5 / 8], abs=1
    )
    page.keyboard.press("0")
    assert page.evaluate(GET_RANGES)[0] == [start, end]


def test_chart_follows_dark_mode_and_prints_in_light_colours(open_report):
    page = open_report()
    line_colour = "[...plantwatchCharts.views][0].plot.series[1].stroke()"
    light_colour = page.evaluate(line_colour)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"(colour) => {line_colour} !== colour", arg=light_colour)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(line_colour) == light_colour


def test_chart_fetches_the_zoomed_range(open_report):
    page = open_report()
    page.evaluate(
        """() => {
            const figure = document.body.appendChild(document.createElement("figure"));
            figure.className = "plot";
            const build = (start, end) => ({title: "", x: [start, end], lines: [{label: "flow", values: [1, 2]}]});
            const fetchRange = async (start, end) => build(start, end);
            globalThis.view = new plantwatchCharts.ChartView(figure, build(0, 9000), {fetchRange});
            view.setRange(8000, 12000);
        }"""
    )
    page.wait_for_function("view.plot.data[0].join() === '8000,12000'")


def test_elbow_axis_fits_its_data(open_report):
    page = open_report("audit/report.html")
    costs, axis_min, axis_max = page.evaluate(
        """() => {
            const {plot} = [...plantwatchCharts.views].find((view) => view.chart.title === "Elbow curve");
            return [plot.data[1], plot.scales.y.min, plot.scales.y.max];
        }"""
    )
    assert axis_min <= min(costs) < max(costs) <= axis_max
    assert axis_max - axis_min < 1.3 * (max(costs) - min(costs))
