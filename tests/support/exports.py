"""A small reference export, and functions that write it in other formats."""

import csv
import io
from datetime import UTC, datetime, timedelta

import numpy as np

from worker.readings import to_timestamp

SENSORS = ("flow", "speed", "température")
DATETIMES = [datetime(2026, 3, 11, 8, tzinfo=UTC) + timedelta(hours=hour) for hour in range(80)]
TIMES = np.array(list(map(to_timestamp, DATETIMES)))
VALUES = (np.random.default_rng(1).normal(size=(80, 3)) * [1, 200, 1] + [31, 1500, -1]).round(2)
HEADER = ["time", *SENSORS]
LONG_HEADER = ["tag", "time", "value"]


def build_rows(time_format="%Y-%m-%dT%H:%M:%SZ", format_number=str):
    """Return the reference rows in the wide layout. `time_format` is a strftime format or a function of a datetime."""
    format_time = time_format if callable(time_format) else lambda time: time.strftime(time_format)
    rows = zip(DATETIMES, VALUES.tolist(), strict=True)
    return [[format_time(time), *map(format_number, values)] for time, values in rows]


def build_long_rows(**formats):
    """Return the reference values as [tag, time, value] rows. `formats` are passed to `build_rows`."""
    return [
        [tag, time, cell] for time, *cells in build_rows(**formats) for tag, cell in zip(SENSORS, cells, strict=True)
    ]


def format_csv(rows, separator=",", line_terminator="\n", quoting=csv.QUOTE_MINIMAL):
    output = io.StringIO(newline="")
    csv.writer(output, delimiter=separator, lineterminator=line_terminator, quoting=quoting).writerows(rows)
    return output.getvalue()


def build_csv_with_column(name, get_cell):
    """Return the reference CSV with an additional column, whose cells are `get_cell(row_index)`."""
    return format_csv([[*HEADER, name], *([*row, get_cell(index)] for index, row in enumerate(build_rows()))])


def format_decimal_comma(value):
    return str(value).replace(".", ",")


def assert_reference_readings(readings, times=TIMES, values=VALUES):
    """Assert that `readings` has the reference sensors, in any order and case, with these `times` and `values`."""
    assert sorted(sensor.casefold() for sensor in readings.sensors) == sorted(SENSORS)
    np.testing.assert_array_equal(readings.times, times)
    np.testing.assert_array_equal(readings.select_columns(SENSORS), values)


CLEAN_CSV = format_csv([HEADER, *build_rows()])
