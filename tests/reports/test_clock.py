from datetime import timedelta

import numpy as np
import pytest

from worker.inputs.files.options import FileOptions
from worker.inputs.files.reader import read_export
from worker.reports.chart_data import build_score_chart
from worker.reports.clock import ClockFormatter


@pytest.fixture
def read_times(tmp_path):
    """A function that writes a file with the given time cells, and returns its timestamps and its formatter."""

    def read_file(header, cells, **options):
        path = tmp_path / "pump.csv"
        path.write_text(f"{header},flow\n" + "".join(f"{cell},{row}.5\n" for row, cell in enumerate(cells)))
        export = read_export(path, FileOptions(**options))
        return export.read_all()[0].times, ClockFormatter(export.clock)

    return read_file


@pytest.mark.parametrize(
    ("header", "suffixes", "timezone", "expected_zone_name"),
    [
        ("time", ("", ""), None, "UTC"),
        ("time", ("Z", "Z"), None, "UTC"),
        ("time", ("", ""), "Europe/Berlin", "Europe/Berlin"),
        ("time", ("-03:30", "-03:30"), None, "UTC-03:30"),
        ("time", ("+01:00", "+02:00"), None, "UTC+01:00 or UTC+02:00"),
        ("time (UTC+2)", ("", ""), None, "UTC+02:00"),
    ],
)
def test_times_are_shown_as_the_file_has_them(read_times, header, suffixes, timezone, expected_zone_name):
    local_times = ["2026-01-15 10:00:00", "2026-07-15 10:00:00.25"]
    times, clock = read_times(header, map(str.__add__, local_times, suffixes, strict=True), timezone=timezone)
    assert list(map(clock.format_time, times)) == local_times
    assert clock.describe() == f"Times are in {expected_zone_name}."


@pytest.mark.parametrize("options", [{}, {"every": "10m", "timezone": "Asia/Tokyo"}])
def test_file_without_times_has_row_numbers(read_times, options):
    times, clock = read_times("speed", [3.5, 1.5, 2.5], **options)
    assert list(map(clock.format_time, times)) == ["row 1", "row 2", "row 3"]
    assert clock.format_duration(timedelta(microseconds=int(times[2] - times[0]))) == "2 rows"
    chart = clock.localize_chart(build_score_chart("Score", times, np.ones(3)))
    assert (chart.x_label, chart.x) == ("row", [1, 2, 3])


def test_elapsed_times_are_shown_in_the_unit_of_the_file(read_times):
    times, clock = read_times("time_min", [0, 1.5, 3])
    assert list(map(clock.format_time, times)) == ["time_min 0", "time_min 1.5", "time_min 3"]


def test_localize_text_converts_utc_times(read_times):
    _, clock = read_times("time", ["2026-01-15 10:00:00"], timezone="Europe/Berlin")
    assert clock.localize_text("2026-01-15 09:00:00 to 2026-07-15 09:00:00 UTC, in all") == (
        "2026-01-15 10:00:00 to 2026-07-15 11:00:00, in all"
    )
