"""Time formats, time zones and daylight saving time."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tests.support.exports import (
    HEADER,
    LONG_HEADER,
    SENSORS,
    TIMES,
    VALUES,
    assert_reference_readings,
    build_rows,
    format_csv,
)
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
from worker.inputs.files.timezones import parse_option_timestamp
from worker.readings import SECOND, to_timestamp


def build_dst_end_rows(minutes):
    """Return rows in Berlin local time, `minutes` apart across the end of DST, and their UTC timestamps."""
    datetimes = [datetime(2026, 10, 24, 20, tzinfo=UTC) + timedelta(minutes=minutes * row) for row in range(80)]
    local_times = [time.astimezone(ZoneInfo("Europe/Berlin")).strftime("%d.%m.%Y %H:%M") for time in datetimes]
    return [[time, *values] for time, values in zip(local_times, VALUES, strict=True)], list(
        map(to_timestamp, datetimes)
    )


def test_ambiguous_day_and_month_require_date_order(read_content):
    content = format_csv([HEADER, *build_rows("%d/%m/%Y %H:%M")[:30]])
    with pytest.raises(InvalidInputError, match=r"could be 2026-03-11 or 2026-11-03.*--date-order dmy or mdy"):
        read_content(content)
    assert_reference_readings(*read_content(content, date_order="dmy").read_all(), TIMES[:30], VALUES[:30])


@pytest.mark.parametrize("minutes", [10, 60])
@pytest.mark.parametrize("direction", [1, -1])
def test_repeated_hour_requires_timezone_and_is_resolved_by_row_order(read_content, minutes, direction, small_chunks):
    rows, times = build_dst_end_rows(minutes)
    content = format_csv([HEADER, *rows[::direction]])
    with pytest.raises(InvalidInputError, match=r"occurs twice.*--timezone"):
        read_content(content)
    assert_reference_readings(*read_content(content, timezone="Europe/Berlin").read_all(), times)


def test_repeated_hour_is_resolved_per_tag(read_content):
    rows, times = build_dst_end_rows(10)
    long_rows = [[tag, row[0], row[1 + index]] for index, tag in enumerate(SENSORS) for row in rows]
    assert_reference_readings(
        *read_content(format_csv([LONG_HEADER, *long_rows]), timezone="Europe/Berlin").read_all(), times
    )


def test_nonexistent_local_time_is_rejected(read_content):
    with pytest.raises(
        InvalidInputError, match="row 3: the local time 2026-03-29 02:30:00 does not exist in Europe/Berlin"
    ):
        read_content("time,flow\n2026-03-29 01:30,1.5\n2026-03-29 02:30,2.5\n", timezone="Europe/Berlin")


@pytest.mark.parametrize("time_format", ["%d-%H:%M", "%d März %Y %H:%M", "%Y-%m-%d %H:%M Europe/Oslo"])
def test_unsupported_time_format_is_rejected(read_content, time_format):
    content = format_csv([["Observation", *SENSORS], *build_rows(time_format)])
    with pytest.raises(InvalidInputError, match=r"--time-format.*--every"):
        read_content(content)
    assert_reference_readings(*read_content(content, every="1h", start="2026-03-11 08:00").read_all())


def test_time_format_option_parses_custom_format(read_content):
    assert_reference_readings(
        *read_content(format_csv([HEADER, *build_rows("%Hh%M, %j/%Y")]), time_format="%Hh%M, %j/%Y").read_all()
    )


@pytest.mark.parametrize(
    ("name", "units_per_hour"), [("time", 3600), ("Time (ms)", 3_600_000), ("Time [h]", 1), ("t", 3600)]
)
def test_elapsed_time_uses_unit_in_column_name(read_content, name, units_per_hour):
    rows = [[name, *SENSORS], *([row * units_per_hour, *values] for row, values in enumerate(VALUES))]
    assert_reference_readings(*read_content(format_csv(rows), start="2026-03-11T08:00:00Z").read_all())


def test_column_named_t_is_sensor(read_content):
    assert read_content(format_csv([["T", "P", "F"], *VALUES.tolist()])).get_sensors("pump") == ("T", "P", "F")


def test_times_of_day_require_start_option(read_content):
    content = format_csv([HEADER, *build_rows("%H:%M:%S")[:10]])
    with pytest.raises(InvalidInputError, match="no date: specify --start"):
        read_content(content)
    assert_reference_readings(*read_content(content, start="2026-03-11").read_all(), TIMES[:10], VALUES[:10])


def test_rounded_times_require_every_option(read_content):
    content = format_csv([HEADER, *build_rows("%Y-%m-%d")])
    with pytest.raises(InvalidInputError, match=r"have a duplicate timestamp.*--every"):
        read_content(content)
    assert set(np.diff(read_content(content, every="1h").read_all()[0].times)) == {3600 * SECOND}


def test_option_timestamp_uses_file_timezone():
    assert parse_option_timestamp("2026-03-11 09:00", FileOptions(timezone="Europe/Berlin")) == TIMES[0]
    assert parse_option_timestamp("13.03.2026", FileOptions()) == parse_option_timestamp("2026-03-13", FileOptions())
    with pytest.raises(InvalidInputError, match="not an unambiguous date"):
        parse_option_timestamp("11/03/2026", FileOptions())


@pytest.mark.parametrize("option", ["timezone", "date_order", "every", "decimal", "encoding"])
def test_invalid_option_error_names_option_and_value(option):
    with pytest.raises(InvalidInputError, match=f"--{option.replace('_', '-')} must be .*, got 'hex'"):
        FileOptions(**{option: "hex"})
