"""Exports in which series could be merged, or values lost or invented, without a message."""

import io
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig
from worker.inputs.files.label_files import read_labels
from worker.inputs.files.options import MAX_LINE_LENGTH, FileOptions
from worker.readings import MINUTE, SECOND, to_timestamp

START = datetime(2026, 5, 4, tzinfo=UTC)
START_TIME = to_timestamp(START)


def format_time(minutes):
    return f"{START + timedelta(minutes=minutes):%F %T}"


def build_csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def test_long_values_that_share_a_time_are_all_kept(read_content, small_chunks):
    rows = [(tag, format_time(index // 4), index * sign) for tag, sign in (("a", 1), ("b", -1)) for index in range(80)]
    export = read_content(build_csv("tag,time,value", rows))
    [readings] = export.read_all()
    assert readings.values.tolist() == [[index, -index] for index in range(80)]
    assert set(np.diff(readings.times)) == {15 * SECOND}
    assert "120 values repeat" in export.notes[-1]


def test_exact_duplicates_add_no_rows(read_content):
    rows = [("a", format_time(index), index) for index in range(10)] * 2
    assert len(read_content(build_csv("Series,Time,Value", rows)).read_all()[0]) == 10


@pytest.mark.parametrize("header", ["_time,_value,_field,_measurement,rack", "time,value,tag,unit,location"])
def test_dimension_that_changes_after_first_chunk_separates_sensors(read_content, small_chunks, header):
    rows = [
        (format_time(index), level, "heat", "x", name) for name, level in (("n", 1), ("s", 2)) for index in range(60)
    ]
    [readings] = read_content(build_csv(header, rows)).read_all()
    assert readings.sensors == ("n/heat", "s/heat")
    assert readings.values.tolist() == [[1, 2]] * 60


def test_unknown_column_that_interleaves_series_is_reported(read_content):
    rows = [(format_time(index), "heat", "ns"[index % 2], index % 2 * 50 + index % 3) for index in range(60)]
    with pytest.raises(InvalidInputError, match="--asset-column 'cell'"):
        read_content(build_csv("time,tag,cell,value", rows))
    assert "alternate with 'cell'" in read_content(build_csv("time,kind,cell,heat", rows)).notes[-1]


def test_text_values_of_long_file_are_counted_by_tag(read_content):
    rows = [
        (tag, format_time(index), "Shutdown" if tag == "b" and index < 3 else 1) for tag in "ab" for index in range(9)
    ]
    assert "missing values: 3 in b, such as 'Shutdown'" in read_content(build_csv("tag,time,value", rows)).notes


def test_niagara_status_marks_missing_values(read_content):
    flags = ["{ok}", "{down}", "{alarm}", "{overridden} ", "{fault stale}"]
    rows = [(format_time(index), flag, index) for index, flag in enumerate(flags)]
    [readings] = read_content(build_csv("Timestamp,Status,Value", rows)).read_all()
    np.testing.assert_array_equal(readings.values[:, 0], [0, np.nan, 2, 3, np.nan])


def test_zone_abbreviation_resolves_repeated_hour(read_content):
    content = "Timestamp,flow\n01-Nov-26 1:30:00 AM EST,2\n01-Nov-26 1:30:00 AM EDT,1\n"
    [readings] = read_content(content, timezone="America/New_York").read_all()
    assert readings.times.tolist() == [to_timestamp(datetime(2026, 11, 1, hour, 30, tzinfo=UTC)) for hour in (5, 6)]
    with pytest.raises(InvalidInputError, match="times in EST: specify the --timezone"):
        read_content(content)


@pytest.mark.parametrize("origin_year", [1, 1601])
def test_windows_ticks_are_read(read_content, origin_year):
    ticks = (START - datetime(origin_year, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) * 10
    [readings] = read_content(f"time,flow\n{ticks},1\n{ticks + 10},2\n").read_all()
    assert readings.times.tolist() == [START_TIME, START_TIME + 1]


def test_two_digit_year_comes_first_if_it_would_otherwise_change_daily(read_content):
    rows = [(f"{START + timedelta(days=index):%y.%m.%d %T}", 0.5) for index in range(50)]
    assert read_content(build_csv("time,flow", rows)).read_all()[0].times[0] == START_TIME


def test_repeated_names_are_numbered(read_content):
    [readings] = read_content(build_csv("time,EMPTY,flow,EMPTY", [(format_time(0), 1, 2, 3)] * 2)).read_all()
    assert readings.sensors == ("EMPTY 1", "flow", "EMPTY 2")


@pytest.mark.parametrize("has_x_values", [False, True])
def test_labview_header_gives_start_and_interval(read_content, has_x_values):
    header = "LabVIEW Measurement\t\n***End_of_Header***\t\nDate\t2026/05/04\nTime\t00:01:00,25\nDelta_X\t0,5\n"
    rows = "".join(f"{index / 2 if has_x_values else ''}\t{index}.5\n" for index in range(9))
    [readings] = read_content(f"{header}***End_of_Header***\t\nX_Value\tforce\tComment\n{rows}").read_all()
    assert readings.times.tolist() == [START_TIME + MINUTE + 250_000 + index * 500_000 for index in range(9)]


@pytest.mark.parametrize("cell", ["#REF!", "#DIV/0!", "#NAME?", "Bad Input"])
def test_error_cell_neither_starts_nor_ends_a_fault(write_file, cell):
    rows = [(format_time(index), label) for index, label in enumerate([0, cell, 0, 1, cell, 1, 0])]
    [label] = read_labels(write_file(build_csv("time,anomaly", rows)), FileOptions(), ["pump"])["pump"]
    assert label[:2] == (START_TIME + 3 * MINUTE, START_TIME + 5 * MINUTE)


@pytest.mark.parametrize(
    ("header", "label_column"),
    [
        ("turbine_num,code,time_on,time_off", ()),
        ("wtg,start,tripped,reset", ("asset=wtg", "start=tripped", "end=reset")),
    ],
)
def test_event_file_columns_are_detected_or_named(write_file, header, label_column):
    path = write_file(build_csv(header, [(7, 40, format_time(0), format_time(5))]))
    labels = read_labels(path, FileOptions(label_column=label_column), ["7", "8"])
    assert labels == {"7": [(START_TIME, START_TIME + 5 * MINUTE, "")], "8": []}


@pytest.mark.parametrize("line_index", [0, 1, 300])
def test_overlong_line_error_names_the_limit(read_content, line_index):
    lines = ["a,b", *["1,2"] * 400]
    lines[line_index] += "2" * MAX_LINE_LENGTH
    with pytest.raises(InvalidInputError, match="limit of 1,000,000 characters"):
        read_content("\n".join(lines))


def test_line_within_the_limit_is_read(read_content):
    assert read_content(f"a,b\n1,{'x' * 200_000}\n2,y\n").read_all()[0].values.tolist() == [[1], [2]]


def test_corrupt_byte_leaves_accented_names_intact(read_content):
    content = "time,Süd\n2026-05-04 00:00,1\n2026-05-04 00:01,".encode() + b"\xfc\n"
    assert read_content(content).read_all()[0].sensors == ("Süd",)


def build_parquet(values):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"flow": values}), buffer, write_page_checksum=True)
    return buffer.getvalue()


def build_workbook(values):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        workbook.add_worksheet().write_column(0, 0, ["flow", *values])
    return buffer.getvalue()


@pytest.mark.parametrize("build_file", [build_parquet, build_workbook])
def test_file_with_one_changed_byte_is_rejected_or_read_correctly(read_content, build_file):
    random = np.random.default_rng(0)
    values = random.normal(size=300).round(6)
    content = build_file(values)
    rejected_count = 0
    for offset in random.integers(len(content), size=70):
        corrupted = bytearray(content)
        corrupted[offset] ^= int(random.integers(1, 256))
        try:
            [readings] = read_content(bytes(corrupted)).read_all()
        except InvalidInputError:
            rejected_count += 1
        else:
            np.testing.assert_array_equal(readings.values[:, 0], values)
    assert rejected_count > 35


def test_repeated_parquet_names_are_numbered(read_content):
    buffer = io.BytesIO()
    pq.write_table(pa.table([[1.5], [2.5]], names=["flow", "flow"]), buffer)
    assert read_content(buffer.getvalue()).get_sensors("pump") == ("flow 1", "flow 2")


def test_replay_scales_tags_that_are_prefixed_with_a_dimension(read_content, write_file):
    rows = [(index, format_time(index // 2), "heat", "ns"[index % 2], 1.5) for index in range(8)]
    config = InputConfig(tags=write_file("tag,scale\nheat,10\n", "tags.csv"))
    [chunk, *_] = read_content(build_csv("line,time,tag,room,value", rows), config=config).iter_raw_chunks("pump")
    assert chunk.sensors == ("n/heat", "s/heat")
    assert (chunk.values == 15).all()
