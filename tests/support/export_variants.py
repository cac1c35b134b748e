"""The reference export in each supported file format and layout."""

import csv
import gzip
import io
import json
import unicodedata
from datetime import timedelta

import numpy as np
import polars as pl
import xlsxwriter

from tests.support.exports import (
    CLEAN_CSV,
    DATETIMES,
    HEADER,
    LONG_HEADER,
    SENSORS,
    TIMES,
    VALUES,
    build_csv_with_column,
    build_long_rows,
    build_rows,
    format_csv,
    format_decimal_comma,
)
from worker.readings import SECOND

NAIVE_DATETIMES = [time.replace(tzinfo=None) for time in DATETIMES]
UNIT_ROW = ["", "m3/h", "1/min", "°C"]
TITLE_ROWS = [["Pump 1, export of 14.03.2026 10:00"], ["From", "2026-03-11 08:00"], ["Rows", "80"], []]
DATE_AND_TIME_ROWS = [[*time.split(), *cells] for time, *cells in build_rows("%d.%m.%Y %H:%M")]


def build_parquet(**columns):
    output = io.BytesIO()
    pl.DataFrame(columns | dict(zip(SENSORS, VALUES.T, strict=True))).write_parquet(output, row_group_size=30)
    return output.getvalue()


def build_workbook(**sheets):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"default_date_format": "yyyy-mm-dd hh:mm:ss"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return output.getvalue()


def build_json_lines(build_record):
    records = (
        build_record(time, dict(zip(SENSORS, cells, strict=True))) for time, *cells in build_rows(format_number=float)
    )
    return "".join(json.dumps(record) + "\n" for record in records)


SHEET_ROWS = [HEADER, *([time, *values] for time, values in zip(NAIVE_DATETIMES, VALUES, strict=True))]
EXPORT_VARIANTS = {
    "clean": CLEAN_CSV,
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "tabs": format_csv([HEADER, *build_rows()], "\t"),
    "pipes": format_csv([HEADER, *build_rows()], "|"),
    "decimal commas": format_csv([HEADER, *build_rows(format_number=format_decimal_comma)], ";"),
    "quoted decimal commas": format_csv([HEADER, *build_rows(format_number=format_decimal_comma)]),
    "thousands": format_csv([HEADER, *build_rows(format_number="{:,}".format)]),
    "thousands in points": format_csv(
        [HEADER, *build_rows(format_number=lambda value: format_decimal_comma(f"{value:_}").replace("_", "."))], ";"
    ),
    "thousands in spaces": format_csv(
        [HEADER, *build_rows(format_number=lambda value: format_decimal_comma(f"{value:_}").replace("_", "\u202f"))],
        ";",
    ),
    "exponents": format_csv([HEADER, *build_rows(format_number="{:+.6E}".format)]),
    "units in cells": format_csv([HEADER, *build_rows(format_number="{} kPa".format)]),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "UTF-16": CLEAN_CSV.encode("utf-16"),
    "UTF-16 without byte-order mark": CLEAN_CSV.encode("utf-16-le"),
    "Windows-1252": CLEAN_CSV.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.rstrip(),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "all quoted": format_csv([HEADER, *build_rows()], quoting=csv.QUOTE_ALL),
    "titles": format_csv([*TITLE_ROWS, HEADER, *build_rows()]),
    "padded titles": format_csv([*([*row, "", "", "", ""][:4] for row in TITLE_ROWS), HEADER, *build_rows()]),
    "hint for Excel": "sep=;\n" + format_csv([HEADER, *build_rows()], ";"),
    "units row": format_csv([HEADER, UNIT_ROW, *build_rows()]),
    "descriptions row": format_csv([HEADER, ["", "Feed flow", "Shaft speed", "Inlet"], UNIT_ROW, *build_rows()]),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n  \n"),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "trailing separator under the header": format_csv([HEADER, *([*row, ""] for row in build_rows())]),
    "totals": CLEAN_CSV + "Average,31,1500,-1\n",
    "two exports joined": format_csv([HEADER, *build_rows()[:30], HEADER, *build_rows()[30:]]),
    "other case": format_csv([[f" {name.upper()} " for name in HEADER], *build_rows()]),
    "other order": format_csv([row[::-1] for row in [HEADER, *build_rows()]]),
    "notes": build_csv_with_column("note", lambda row: ["", "checked, fine", 'a 2" pipe', "two\nlines"][row % 4]),
    "inches": build_csv_with_column("note", lambda row: "in").replace(",in\n", ',a 2" pipe\n'),
    "newest first": format_csv([HEADER, *build_rows()[::-1]]),
    "shuffled": format_csv([HEADER, *np.random.default_rng(0).permutation(build_rows())]),
    "separate date and time": format_csv([["Date", "Time", *SENSORS], *DATE_AND_TIME_ROWS]),
    "year, month, day and hour": format_csv(
        [
            ["year", "month", "day", "hour", *SENSORS],
            *([*time.split(), *cells] for time, *cells in build_rows("%Y %-m %-d %-H")),
        ]
    ),
    "a zone in the heading": format_csv(
        [["Date Time, GMT-05:00", *SENSORS], *build_rows(lambda time: f"{time - timedelta(hours=5):%F %T}")]
    ),
    "local time beside UTC": format_csv(
        [
            ["Time (local)", *HEADER],
            *([time + timedelta(hours=1), *row] for time, row in zip(NAIVE_DATETIMES, build_rows(), strict=True)),
        ]
    ),
    "a status after each sensor": format_csv(
        [["time", *(name for sensor in SENSORS for name in (sensor, "Status"))]]
        + [[time, *(cell for value in cells for cell in (value, "Good"))] for time, *cells in build_rows()]
    ),
    "a serial date and a time": format_csv(
        [
            ["Date", "Time", *SENSORS],
            *([time // 86_400 // SECOND + 25_569, *row] for time, row in zip(TIMES, build_rows("%T"), strict=True)),
        ]
    ),
    "unnamed time": format_csv([["", *SENSORS], *build_rows()]),
    "epoch with an unrecognized name": format_csv(
        [["stamp", *SENSORS], *build_rows(lambda time: int(time.timestamp()))]
    ),
    "long": format_csv([LONG_HEADER, *build_long_rows()]),
    "long by tag": format_csv([["TagName", "DateTime", "Value"], *sorted(build_long_rows())]),
    "long, newest first": format_csv([LONG_HEADER, *build_long_rows()[::-1]]),
    "long with no header": format_csv(build_long_rows(format_number=format_decimal_comma), ";"),
    "long with quality and unit": format_csv(
        [["tag", "time", "value", "quality", "unit"], *([*row, 192, "x"] for row in build_long_rows())]
    ),
    "long with another name for the value": format_csv([["Signal", "Zeit", "Messwert"], *build_long_rows()]),
    "a time for each sensor": format_csv(
        [[name for sensor in SENSORS for name in ("Time", sensor)]]
        + [[cell for value in cells for cell in (time, value)] for time, *cells in build_rows()]
    ),
    "Parquet": build_parquet(time=DATETIMES),
    "Parquet with no zone": build_parquet(__index_level_0__=range(80), time=NAIVE_DATETIMES, note=["x"] * 80),
    "Parquet with nanoseconds": build_parquet(timestamp=TIMES * 1000),
    "Parquet with date and time": build_parquet(
        date=[time.date() for time in NAIVE_DATETIMES], time=[time.time() for time in NAIVE_DATETIMES]
    ),
    "xlsx": build_workbook(data=SHEET_ROWS),
    "xlsx with a cover and titles": build_workbook(
        cover=[["Pump 1"]], data=[*TITLE_ROWS, HEADER, UNIT_ROW, *SHEET_ROWS[1:]]
    ),
    "JSON Lines": build_json_lines(lambda time, values: {"time": time} | values),
    "native messages": build_json_lines(lambda time, values: {"asset": "pump", "time": time, "values": values}),
}
