"""Files with several assets, row assembly, and history sampling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.exports import (
    CLEAN_CSV,
    HEADER,
    LONG_HEADER,
    SENSORS,
    TIMES,
    VALUES,
    assert_reference_readings,
    build_long_rows,
    build_rows,
    format_csv,
)
from worker.errors import InvalidInputError
from worker.inputs.assembly import assemble_rows, flush_rows
from worker.inputs.config import AssemblyConfig, InputConfig
from worker.readings import SECOND, Samples, concatenate_readings

PUMPS = ("P1", "=1+1")


def build_fleet_csv(column_name, is_long=False):
    """Return the reference export once per pump, with the pump's index added to its values."""
    build_pump_rows = build_long_rows if is_long else build_rows
    rows = [[column_name, *(LONG_HEADER if is_long else HEADER)]]
    for offset, pump in enumerate(PUMPS):
        rows += [[pump, *row] for row in build_pump_rows(format_number=lambda value, offset=offset: value + offset)]
    return format_csv(rows)


@pytest.mark.parametrize("is_long", [False, True])
def test_asset_column_splits_readings_by_asset(read_content, is_long, small_chunks):
    export = read_content(build_fleet_csv("Asset ID", is_long))
    assert export.asset_names == list(PUMPS)
    assert sum(map(export.get_row_count, PUMPS)) == 160
    for offset, readings in enumerate(export.read_all()):
        assert_reference_readings(readings, values=VALUES + offset)


def test_asset_argument_selects_one_asset_of_fleet(read_content):
    assert_reference_readings(*read_content(build_fleet_csv("asset"), asset="=1+1").read_all(), values=VALUES + 1)
    with pytest.raises(InvalidInputError, match="none of its 2 assets is 'P3'"):
        read_content(build_fleet_csv("asset"), asset="P3")


@pytest.mark.parametrize("is_long", [False, True])
def test_unrecognized_asset_column_requires_option(read_content, is_long, small_chunks):
    with pytest.raises(InvalidInputError, match=r"'Anlage'.*--asset-column|--asset-column 'Anlage'"):
        read_content(build_fleet_csv("Anlage", is_long))
    assert read_content(build_fleet_csv("Anlage", is_long), asset_column="anlage").asset_names == list(PUMPS)


def test_asset_has_only_sensors_with_values(read_content):
    export = read_content("asset,time,flow,current\npump,2026-03-13,1.5,\nfan,2026-03-13,,2.5\n")
    assert (export.get_sensors("pump"), export.get_sensors("fan"), export.excluded_columns) == (
        ("flow",),
        ("current",),
        {},
    )


def test_split_tags_separates_asset_and_sensor(read_content):
    content = format_csv([f"{pump}:{tag}", *cells] for pump in ("a", "b") for tag, *cells in build_long_rows())
    with pytest.raises(InvalidInputError, match="--split-tags"):
        read_content(content)
    export = read_content(content, split_tags=":")
    assert export.asset_names == ["a", "b"]
    assert_reference_readings(export.read_all()[1])


@pytest.mark.parametrize("layout", ["long", "joined"])
@pytest.mark.parametrize("assembly_config", [AssemblyConfig(), AssemblyConfig(step=20, stale=30)])
def test_asynchronous_tags_assemble_like_topic_samples(read_content, layout, assembly_config, small_chunks):
    rng = np.random.default_rng(2)
    times = TIMES[0] + np.cumsum(rng.integers(1, 9, 300)) * SECOND
    columns = rng.integers(0, 3, 300).astype(np.int32)
    values = rng.normal(size=300)
    state, assembled = assemble_rows(None, Samples("pump", SENSORS, times, columns, values), assembly_config)
    expected = concatenate_readings([assembled, flush_rows(state, assembly_config)[1]])
    samples = list(zip(times, columns, values, strict=True))
    if layout == "long":
        rows = [LONG_HEADER, *sorted([SENSORS[index], time, value] for time, index, value in samples)]
    else:
        rows = [HEADER, *([time, *[""] * index, value] for time, index, value in samples)]
    assert_reference_readings(
        *read_content(format_csv(rows), config=InputConfig(assembly=assembly_config)).read_all(),
        expected.times,
        expected.select_columns(SENSORS),
    )


@given(st.lists(st.sampled_from([1000, 100_000, SECOND, 61 * SECOND, 10**7 * SECOND]), min_size=1, max_size=80))
def test_long_layout_keeps_every_row_for_any_intervals(read_content, gaps):
    times = TIMES[0] + np.cumsum(gaps)
    values = VALUES[: len(gaps)]
    rows = [[tag, *sample] for index, tag in enumerate(SENSORS) for sample in zip(times, values[:, index], strict=True)]
    assert_reference_readings(*read_content(format_csv([LONG_HEADER, *rows])).read_all(), times, values)


def test_empty_cell_is_missing_unless_hold_is_set(read_content):
    content = "time,flow,valve\n2026-03-13 10:00,1.5,7\n2026-03-13 10:01,2.5,\n"
    assert np.isnan(read_content(content).read_all()[0].values[1, 1])
    assert read_content(content, hold=True).read_all()[0].values[1, 1] == 7


def test_side_by_side_tables_with_different_times_are_rejected(read_content):
    rows = [
        [*HEADER, "time", "a", "b", "c"],
        *(left + right for left, right in zip(build_rows(), build_rows()[1:], strict=False)),
    ]
    with pytest.raises(InvalidInputError, match="2 tables side by side"):
        read_content(format_csv(rows))


def test_sample_history_is_bounded_and_evenly_spread(read_content):
    row_count = 20_000
    export = read_content(
        format_csv(
            [["time", "x"], *zip(TIMES[0] + np.arange(row_count) * SECOND, np.arange(row_count) / 2, strict=True)]
        )
    )
    row_indices = export.sample_history("pump", max_value_count=2560).values[:, 0] * 2
    assert 2500 < len(row_indices) <= 2560
    assert 0 < np.diff(row_indices).min() <= np.diff(row_indices, prepend=0, append=row_count).max() < row_count / 100
    assert (np.diff(row_indices) == 1).mean() > 0.89


@pytest.mark.parametrize(("start_row", "end_row"), [(0, 0), (0, 33), (40, 70)])
def test_sample_history_selects_half_open_range(read_content, start_row, end_row, small_chunks):
    history = read_content(CLEAN_CSV).sample_history("pump", start=TIMES[start_row], end=TIMES[end_row])
    assert_reference_readings(history, TIMES[start_row:end_row], VALUES[start_row:end_row])
