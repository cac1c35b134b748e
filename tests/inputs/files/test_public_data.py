"""Public data sets and third-party exports, compared with pandas given explicit format arguments."""

import numpy as np
import pandas as pd
import pytest

from worker.errors import InvalidInputError
from worker.inputs.files.label_files import read_labels
from worker.inputs.files.options import FileOptions
from worker.inputs.files.reader import read_export


def assert_matches_frame(readings, frame, times=None):
    assert readings.sensors == tuple(frame.columns.str.strip())
    np.testing.assert_allclose(readings.values, frame.to_numpy(float), rtol=1e-12)
    if times is not None:
        np.testing.assert_array_equal(readings.times, pd.DatetimeIndex(times).as_unit("us").asi8)


@pytest.mark.parametrize("name", ["skab", "tep", "batadal", "smd"])
def test_plant_data_sets_need_no_options(shared_directory, name):
    labels_path = sorted((shared_directory / "data/plant" / name).glob("*/*.labels.csv.gz"))[-1]
    path = labels_path.with_name(labels_path.name.replace(".labels", ""))
    frame = pd.read_csv(path, index_col="time")
    (readings,) = read_export(path).read_all()
    assert_matches_frame(readings, frame, frame.index)
    fault_mask = np.zeros(len(readings), bool)
    for start, end, _ in read_labels(labels_path, FileOptions(), ["any"])["any"]:
        fault_mask |= (start <= readings.times) & (readings.times <= end)
    np.testing.assert_array_equal(fault_mask, pd.read_csv(labels_path)["anomaly"])


def test_tabular_data_sets_exclude_only_label_column(shared_directory):
    for path in [*(shared_directory / "data/tabular").iterdir(), *(shared_directory / "data/uci").iterdir()]:
        assert_matches_frame(*read_export(path).read_all(), pd.read_csv(path).iloc[:, :-1])


@pytest.mark.parametrize("name", ["skab-other-1.csv", "skab-valve1-0.csv"])
def test_skab_label_columns_are_excluded(shared_directory, name):
    frame = pd.read_csv(shared_directory / "data/wild" / name, sep=";", index_col=0).drop(
        columns=["anomaly", "changepoint"]
    )
    assert_matches_frame(*read_export(shared_directory / "data/wild" / name).read_all(), frame, frame.index)


def test_canary_dates_are_month_first(shared_directory):
    frame = pd.read_csv(path := shared_directory / "data/wild/canary-station-b.csv", index_col=0)
    assert_matches_frame(*read_export(path).read_all(), frame, pd.to_datetime(frame.index, format="%m/%d/%Y %H:%M:%S"))
    assert len(read_export(path, FileOptions(timezone="America/New_York")).read_all()[0]) == len(frame) - 3


def test_pi_error_cells_are_missing_values(shared_directory):
    frame = pd.read_csv(path := shared_directory / "data/wild/made-pi.csv", index_col=0, skiprows=1)
    frame = frame.apply(pd.to_numeric, errors="coerce")
    assert_matches_frame(
        *read_export(path).read_all(), frame[frame < 1e29], pd.to_datetime(frame.index, format="%d-%b-%y %H:%M:%S")
    )


def test_wincc_log_is_assembled_without_marker_rows(shared_directory):
    log = pd.read_csv(path := shared_directory / "data/wild/made-wincc.csv", sep=";", decimal=",").query(
        "Validity == 1"
    )
    log["time"] = pd.to_datetime(log["TimeString"], dayfirst=True)
    frame = log.pivot(index="time", columns="VarName", values="VarValue")
    assert_matches_frame(*read_export(path).read_all(), frame, frame.index)


@pytest.mark.parametrize(
    ("name", "option", "value", "shape", "last_value"),
    [
        ("kamyr-digester.csv", "every", "1h", (1, 301, 22), 21.4),
        ("ufl-matrix.csv", "start", "2016-11-11", (1, 12, 5), 1),
        ("ufl-long.dat", "split_tags", ":", (5, 1, 3), 3258),
    ],
)
def test_ambiguous_export_error_names_required_option(shared_directory, name, option, value, shape, last_value):
    with pytest.raises(InvalidInputError, match=f"--{option.replace('_', '-')}"):
        read_export(shared_directory / "data/wild" / name)
    assets = read_export(shared_directory / "data/wild" / name, FileOptions(**{option: value})).read_all()
    assert (len(assets), *assets[0].values.shape) == shape
    assert assets[0].values[-1, 0] == last_value


def test_utf8_name_after_long_ascii_prefix_is_decoded(shared_directory):
    assert "Pumpe-Süd" in read_export(shared_directory / "cases/files/late-accent.csv.gz").asset_names
