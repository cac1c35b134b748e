"""Every variant of the reference export yields the same readings."""

import csv
import gzip
import re
from datetime import timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.export_variants import EXPORT_VARIANTS, SHEET_ROWS, TITLE_ROWS, UNIT_ROW, build_workbook
from tests.support.exports import (
    HEADER,
    SENSORS,
    TIMES,
    VALUES,
    assert_reference_readings,
    build_rows,
    format_csv,
    format_decimal_comma,
)
from worker.errors import InvalidInputError
from worker.readings import SECOND

TIME_FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%d %H:%M:%S.000",
    "%Y-%m-%d %H:%M:%S,000",
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y-%m-%dT%H:%M:%S.0000000+00:00",
    "%Y/%m/%d %H:%M",
    "%Y%m%d%H%M%S",
    "%Y%m%dT%H%M%SZ",
    "%d/%m/%Y %H:%M",
    "%d.%m.%Y %H:%M:%S",
    "%d.%m.%y %H:%M",
    "%d-%m-%Y %H.%M.%S",
    "%m/%d/%Y %H:%M:%S",
    "%-m/%-d/%Y %-I:%M:%S %p",
    "%-m/%-d/%y %-H:%M",
    "%d-%b-%y %H:%M:%S",
    "%d %B %Y %H:%M",
    "%d/%m/%y %H",
    "%d%b%Y:%H:%M:%S",
    "%H:%M:%S %d/%m/%Y",
    "%a %b %d %H:%M:%S %Y",
    "%d-%b-%y %I.%M.%S.000000 %p",
    "%b %d, %Y %I:%M %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    lambda time: time.astimezone(timezone(timedelta(hours=5, minutes=30))).isoformat(),
    lambda time: time.strftime("%d/%m/%Y %H:%M").removesuffix(" 00:00"),
    lambda time: int(time.timestamp()),
    lambda time: time.timestamp() * 1000,
    lambda time: int(time.timestamp()) * 10**9,
    lambda time: time.timestamp() / 86400 + 25569,
]


@pytest.mark.parametrize("variant", EXPORT_VARIANTS)
def test_variant_yields_reference_readings(read_content, variant):
    (readings,) = read_content(EXPORT_VARIANTS[variant]).read_all()
    assert readings.asset == "pump"
    assert_reference_readings(readings)


@pytest.mark.parametrize("variant", EXPORT_VARIANTS)
def test_variant_yields_reference_readings_when_spilled_to_disk(read_content, variant, small_chunks):
    export = read_content(EXPORT_VARIANTS[variant])
    assert len(list(export.iter_chunks("pump"))) > 1
    assert_reference_readings(*export.read_all())


@pytest.mark.parametrize("time_format", TIME_FORMATS, ids=lambda time_format: str(build_rows(time_format)[0][0]))
def test_common_time_format_is_parsed(read_content, time_format):
    assert_reference_readings(*read_content(format_csv([HEADER, *build_rows(time_format)])).read_all())


@pytest.mark.parametrize("time_format", TIME_FORMATS, ids=lambda time_format: str(build_rows(time_format)[0][0]))
def test_timezone_applies_only_to_formats_without_zone(read_content, time_format):
    rows = build_rows(time_format)
    has_zone = re.search(r"(Z|UTC|GMT|\+\d\d:\d\d)$|^1\d{9}", str(rows[0][0]))
    assert_reference_readings(
        *read_content(format_csv([HEADER, *rows]), timezone="Asia/Tokyo").read_all(),
        TIMES - (0 if has_zone else 9 * 3600 * SECOND),
    )


@pytest.mark.parametrize("leading_rows", [[], TITLE_ROWS])
def test_rows_without_times_are_one_second_apart(read_content, leading_rows):
    rows = [*leading_rows, SENSORS, UNIT_ROW[1:], *VALUES[:9].tolist(), SENSORS, *VALUES[9:].tolist(), ["(80 rows)"]]
    assert_reference_readings(*read_content(format_csv(rows)).read_all(), times=(946_684_800 + np.arange(80)) * SECOND)


def test_numbered_column_header_is_not_data(read_content):
    (readings,) = read_content(format_csv([range(3), *VALUES.tolist()])).read_all()
    np.testing.assert_array_equal(readings.values, VALUES)


def test_multiple_data_sheets_require_sheet_option(read_content):
    workbook = build_workbook(old=SHEET_ROWS[:40], new=SHEET_ROWS)
    with pytest.raises(InvalidInputError, match=r"--sheet with one of \['old', 'new'\]"):
        read_content(workbook)
    assert_reference_readings(*read_content(workbook, sheet="new").read_all())


def test_json_key_first_seen_on_later_line_is_sensor(read_content):
    (readings,) = read_content('{"time": 1800000000, "a": 1}\n{"time": 1800000001, "b": 3, "a": NaN}\n').read_all()
    np.testing.assert_array_equal(readings.select_columns(("a", "b")), [[1, np.nan], [np.nan, 3]])


def test_json_nan_is_missing_value_and_not_fault_label(read_content):
    export = read_content(
        '{"time": 1800000000, "a": 1.5, "anomaly": 0}\n{"time": 1800000001, "a": NaN, "anomaly": NaN}'
    )
    np.testing.assert_array_equal(export.read_all()[0].values[:, 0], [1.5, np.nan])
    assert export.labels == {"pump": []}


@st.composite
def generate_mixed_variant(draw):
    """Draw (file content, expected values): any mix of format variations, with values of any magnitude or missing."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = (rng.normal(size=VALUES.shape) * 10.0 ** rng.integers(-1, 6, 3)).round(draw(st.sampled_from([2, 4])))
    values[rng.random(values.shape) < draw(st.sampled_from([0, 0.1]))] = np.nan
    format_number = draw(st.sampled_from([str, format_decimal_comma]))
    missing_cell = draw(st.sampled_from(["Bad", "NaN", "1E+30", "Calc Failed", ""]))
    cells = [[missing_cell if np.isnan(value) else format_number(value) for value in row] for row in values.tolist()]
    times = [row[0] for row in build_rows(draw(st.sampled_from(TIME_FORMATS)))]
    header = HEADER
    body = [[time, *row] for time, row in zip(times, cells, strict=True)]
    if is_long := draw(st.booleans()):
        header = ["time", "tag", "value"]
        body = [[row[0], *pair] for row in body for pair in zip(SENSORS, row[1:], strict=True)]
    body = body[:: draw(st.sampled_from([1, -1]))]
    rows = [header, *[UNIT_ROW] * (not is_long and draw(st.booleans())), *body]
    if draw(st.booleans()):
        rows = [[*row, "operator" if row is header else 'Ann; "B", shift'] for row in rows]
    column_order = draw(st.permutations(range(len(rows[0]))))
    trailing_cells = [""] * draw(st.booleans())
    rows = [[row[column] for column in column_order] + trailing_cells for row in rows]
    rows.insert(draw(st.integers(0, len(rows))), [])
    rows = TITLE_ROWS[draw(st.integers(0, 4)) :] + rows
    separator = draw(st.sampled_from(",;\t"))
    line_terminator = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text = format_csv(rows, separator, line_terminator, draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])))
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    return gzip.compress(content) if draw(st.booleans()) else content, values


@given(generate_mixed_variant())
def test_mixed_variations_yield_reference_readings(read_content, variant):
    content, values = variant
    assert_reference_readings(*read_content(content).read_all(), values=values)
