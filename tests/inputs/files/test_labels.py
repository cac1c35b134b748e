"""Fault labels from a label column, a label file and work orders."""

import pytest

from tests.support.exports import (
    LONG_HEADER,
    SENSORS,
    TIMES,
    build_csv_with_column,
    build_long_rows,
    build_rows,
    format_csv,
)
from worker.errors import InvalidInputError
from worker.inputs.files.label_files import read_labels
from worker.inputs.files.labels import FaultLabel
from worker.inputs.files.options import FileOptions
from worker.readings import DAY, HOUR, SECOND

EXPECTED_LABELS = [FaultLabel(TIMES[10], TIMES[49]), FaultLabel(TIMES[79], TIMES[79])]
FAULT_FLAGS = [int(10 <= row < 50 or row == 79) for row in range(80)]


@pytest.fixture
def read_label_content(write_file):
    return lambda content, assets=("pump",), **options: read_labels(write_file(content), FileOptions(**options), assets)


@pytest.mark.parametrize(
    "label_values", [(0, 1), ("0,0", "1,0"), (-999, 1), ("Normal", "Attack"), ("", "leak"), (False, True)]
)
def test_label_column_yields_fault_intervals(read_content, label_values, small_chunks):
    assert read_content(build_csv_with_column("anomaly", lambda row: label_values[FAULT_FLAGS[row]])).labels == {
        "pump": EXPECTED_LABELS
    }


def test_absent_label_column_differs_from_no_faults(read_content):
    assert read_content(build_csv_with_column("note", lambda row: "x")).labels == {}
    assert read_content(build_csv_with_column("anomaly", lambda row: 0)).labels == {"pump": []}


def test_long_layout_reads_labels_from_tag_or_column(read_content):
    label_tag_rows = [["anomaly", row[0], flag] for row, flag in zip(build_rows(), FAULT_FLAGS, strict=True)]
    labelled_rows = [[*row, FAULT_FLAGS[index // 3]] for index, row in enumerate(build_long_rows())]
    for rows in (
        [LONG_HEADER, *build_long_rows(), *label_tag_rows],
        [["tag", "time", "value", "anomaly"], *labelled_rows],
    ):
        export = read_content(format_csv(rows))
        assert (export.get_sensors("pump"), export.labels) == (SENSORS, {"pump": EXPECTED_LABELS})


def test_label_file_without_asset_column_applies_to_all_assets(read_label_content):
    rows = [
        ["time", "anomaly", "culprits"],
        *([row[0], flag, ""] for row, flag in zip(build_rows(), FAULT_FLAGS, strict=True)),
    ]
    assert read_label_content(format_csv(rows), ("a", "b"), time_format="%d.%m.%Y") == {
        "a": EXPECTED_LABELS,
        "b": EXPECTED_LABELS,
    }


@pytest.mark.parametrize(
    "content",
    [
        "asset,start,end,description\nPUMP,2026-03-11T18:00:00Z,2026-03-13T09:00:00Z,Seal\n",
        "Work orders\n\nEquipment;Order;From;To;Title\npump;4711;11.03.2026 18:00;13.03.2026 09:00;Seal\n",
        "asset,Start date,Start time,End date,End time,cause\npump,2026-03-11,18:00,2026-03-13,09:00,Seal\n",
        f"asset,start,end,notes\npump,{TIMES[10] // SECOND},{TIMES[49] // SECOND},Seal\n",
    ],
)
def test_work_orders_yield_faults_per_asset(read_label_content, content):
    assert read_label_content(content, ("pump", "fan")) == {
        "pump": [FaultLabel(TIMES[10], TIMES[49], "Seal")],
        "fan": [],
    }


@pytest.mark.parametrize(("end", "day_count"), [("2026-03-13", 2), ("", 1)])
def test_work_order_date_covers_whole_local_day(read_label_content, end, day_count):
    labels = read_label_content(f"start,end\n2026-03-12,{end}\n", timezone="Europe/Berlin")
    assert labels == {"pump": [FaultLabel(TIMES[15], TIMES[15] + day_count * DAY - 1)]}


@pytest.mark.parametrize(
    "content",
    [
        "asset,date,description\npump,2026-03-29,Seal\npump,2026-04-20,Seal\n",
        "Order,Completion date,Title\n4711,29.03.2026,Seal\n4712,20.04.2026,Seal\n",
        "date,failure\n2026-03-29,Seal\n2026-04-20,Seal\n",
        "date\n2026-03-29\n2026-04-20\n",
        "start,end\n2026-03-29 00:00:00,\n2026-04-20 00:00:00,2026-04-20 00:00:00\n",
        "date,anomaly\n2026-03-29,1\n2026-03-30,0\n2026-04-20,1\n",
    ],
)
def test_date_covers_its_day_across_a_clock_change(read_label_content, content):
    labels = read_label_content(content, timezone="Europe/Berlin")["pump"]
    assert [label.last_time + 1 - label.first_time for label in labels] == [23 * HOUR, 24 * HOUR]


def test_work_orders_match_assets_in_any_spelling_and_keep_other_assets(read_label_content):
    names = ["Pump 1", "pump_01", "PUMP-11", "pump 1-1", "Fan"]
    content = "asset,start,description\n" + "".join(f"{name},2026-03-12,{name}\n" for name in names)
    labels = read_label_content(content, ("pump-1", "pump-11"))
    assert {asset: [label.description for label in asset_labels] for asset, asset_labels in labels.items()} == {
        "pump-1": ["Pump 1", "pump_01"],
        "pump-11": ["PUMP-11"],
        "pump 1-1": ["pump 1-1"],
        "Fan": ["Fan"],
    }


@pytest.mark.parametrize(
    ("content", "expected_description"),
    [
        ("start,sensor,description\n2026-03-12,flow,Seal\n", "flow: Seal"),
        (
            "time,anomaly,sensor\n2026-03-12 10:00,0,\n2026-03-12 10:01,1,flow\n2026-03-12 10:02,1,speed\n",
            "flow, speed",
        ),
    ],
)
def test_sensor_column_is_part_of_the_description(read_label_content, content, expected_description):
    assert [label.description for label in read_label_content(content)["pump"]] == [expected_description]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "asset,start,end\nfan,2026-03-12,2026-03-13\n",
            r"labels are for \['fan'\] but the readings are for \['pump'\]",
        ),
        ("start,end\n2026-03-14,2026-03-12\n", "row 2 ends before it starts"),
        ("start,end\n2026-03-12,2026-03-13\n2026-03-14,later\n", "row 3: 'later' is not a time"),
        ("start,end\nlater,\n2026-03-12,2026-03-13\n2026-03-14,2026-03-15\n", "row 2: 'later' is not a time"),
        ("start,end\n01/03/2026,02/03/2026\n", "--date-order"),
        ("time,flow,speed\n2026-03-12,1.5,2.5\n", "need the columns time and anomaly"),
        ("anomaly\n0\n1\n", "no time column"),
    ],
)
def test_invalid_label_file_is_rejected(read_label_content, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_label_content(content)
