"""Selection of sensor columns, and parsing of their values."""

import numpy as np
import pytest

from tests.support.exports import (
    HEADER,
    LONG_HEADER,
    SENSORS,
    VALUES,
    assert_reference_readings,
    build_csv_with_column,
    build_long_rows,
    build_rows,
    format_csv,
)
from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig


def read_single_column(read_content, cells, separator=",", **options):
    rows = [["time", "x"], *([row[0], cell] for row, cell in zip(build_rows(), cells, strict=False))]
    return read_content(format_csv(rows, separator), **options).read_all()[0].values[:, 0]


@pytest.mark.parametrize(
    "name",
    ["anomaly", "ATT_FLAG", "changepoint", "Label", "is_anomaly", "Normal/Attack", "attack_P1", "faultNumber", "y"],
)
def test_label_column_is_excluded_unless_kept(read_content, name):
    content = build_csv_with_column(name, lambda row: row % 2)
    export = read_content(content)
    assert (export.get_sensors("pump"), export.excluded_columns) == (SENSORS, {name: "a label"})
    assert name in read_content(content, keep=(name,)).get_sensors("pump")


@pytest.mark.parametrize(("name", "step"), [("index", 7), ("Unnamed: 0", 3), ("ID", 2), ("#", 1), ("counter", 1)])
def test_row_number_column_is_excluded(read_content, name, step):
    export = read_content(build_csv_with_column(name, lambda row: step * row))
    assert (export.get_sensors("pump"), export.excluded_columns) == (SENSORS, {name: "a row number"})


@pytest.mark.parametrize("name", ["NO", "ID", "turbine", "fault current", "angle of attack", "V", "Value", "Tmin"])
def test_sensor_with_role_like_name_is_included(read_content, name):
    assert read_content(build_csv_with_column(name, lambda row: row % 7 + 0.5)).get_sensors("pump") == (*SENSORS, name)


def test_voltage_and_name_columns_do_not_imply_long_layout(read_content):
    rows = [["name", "time", "V", "I", "P"], *(["Feeder", *row] for row in build_rows())]
    assert read_content(format_csv(rows)).get_sensors("pump") == ("V", "I", "P")


def test_ignored_column_is_excluded(read_content):
    assert read_content(
        build_csv_with_column("Run hours", lambda row: row / 2), ignore=("run hours",)
    ).excluded_columns == {"Run hours": "--ignore"}


def test_unknown_column_in_option_is_reported(read_content):
    assert "no column or tag is named 'flw'" in read_content(format_csv([HEADER, *build_rows()]), ignore=("flw",)).notes


def test_invalid_cell_becomes_missing_value(read_content):
    cells = ["1.5", "Calc Failed", "", "null", "NaN", "1E+30", "-inf", "#DIV/0!", "ON", "false", "\u22122", "(3)"]
    np.testing.assert_array_equal(read_single_column(read_content, cells), [1.5, *[np.nan] * 7, 1, 0, -2, -3])


def test_mostly_null_column_is_sensor(read_content):
    assert "lab" in read_content(build_csv_with_column("lab", lambda row: "NULL" if row % 40 else 2.5)).get_sensors(
        "pump"
    )


def test_value_in_different_unit_is_missing(read_content):
    np.testing.assert_array_equal(read_single_column(read_content, ["900 W", "950 W", "1.1 kW"]), [900, 950, np.nan])


def test_ambiguous_comma_requires_decimal_option(read_content):
    with pytest.raises(InvalidInputError, match=r"'1,234' in column 'x'.*--decimal"):
        read_single_column(read_content, ["1,234", "2,500"])
    assert read_single_column(read_content, ["1,234"], decimal="comma") == 1.234
    assert read_single_column(read_content, ["1,234"], decimal="point") == 1234


def test_decimal_mark_is_inferred_from_other_cells(read_content):
    assert read_single_column(read_content, ["1,234", "2,5"]).tolist() == [1.234, 2.5]
    assert read_single_column(read_content, ["1,234", "1,000.5"]).tolist() == [1234, 1000.5]
    assert read_single_column(read_content, ["1.234", "2,500"], ";").tolist() == [1234, 2.5]


@pytest.mark.parametrize("name", ["flow_quality", "Flow Status"])
def test_bad_quality_flag_makes_value_missing(read_content, name):
    values = VALUES.copy()
    values[5, 0] = np.nan
    assert_reference_readings(
        *read_content(build_csv_with_column(name, lambda row: "Bad" if row == 5 else "Good")).read_all(), values=values
    )


def test_zero_as_good_flag_requires_option(read_content):
    rows = [
        ["tag", "time", "value", "quality"],
        *([*row, 3 * (index == 4)] for index, row in enumerate(build_long_rows())),
    ]
    with pytest.raises(InvalidInputError, match=r"marks most values as bad.*--good 0"):
        read_content(format_csv(rows))
    values = VALUES.copy()
    values[1, 1] = np.nan
    assert_reference_readings(*read_content(format_csv(rows), good=("0",)).read_all(), values=values)


@pytest.mark.parametrize("header", [["time", "FLOW", "speed", "température"], LONG_HEADER])
def test_tag_table_renames_scales_and_ignores_in_both_layouts(read_content, write_file, header):
    tags_path = write_file(
        "tag,asset,sensor,scale,ignore\nflow,feed,litres,1000,\nspeed,,,,yes\ntempérature,oven,,,\n", "tags.csv"
    )
    export = read_content(
        format_csv([header, *(build_long_rows() if "tag" in header else build_rows())]),
        config=InputConfig(tags=tags_path),
    )
    feed, oven = export.read_all()
    assert (feed.asset, feed.sensors, oven.asset, oven.sensors) == ("feed", ("litres",), "oven", ("température",))
    np.testing.assert_array_equal(feed.values[:, 0], VALUES[:, 0] * 1000)
    assert export.excluded_columns == {"speed": "ignored in the tag table"}
    np.testing.assert_array_equal(next(export.iter_raw_chunks("feed")).select_columns(("flow",))[:5], VALUES[:5, :1])


def test_encoding_option_decodes_other_code_page(read_content):
    content = format_csv([["time", "Расход", "Скорость", "Давление"], *build_rows()]).encode("cp1251")
    assert read_content(content, encoding="cp1251").get_sensors("pump") == ("Расход", "Скорость", "Давление")


def test_header_row_option_selects_header(read_content):
    content = format_csv([["time", "a", "b", "c"], HEADER, *build_rows()])
    assert read_content(content, header_row=1).get_sensors("pump") == ("a", "b", "c")
    assert_reference_readings(*read_content(content, header_row=2).read_all())
