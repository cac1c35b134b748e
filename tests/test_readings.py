"""Time ranges and the selection of readings."""

import numpy as np
import pytest

from worker.readings import Readings, TimeRange, compute_range_mask


def test_time_range_includes_start_and_excludes_end():
    times = np.array([9, 10, 19, 20])
    time_range = TimeRange(10, 20)
    assert [timestamp in time_range for timestamp in times] == [False, True, True, False]
    assert time_range.compute_mask(times).tolist() == [False, True, True, False]
    assert time_range.find_slice(times) == slice(1, 3)


def test_time_range_constructors_convert_bounds():
    assert TimeRange.from_inclusive(10, 19) == TimeRange(10, 20)
    assert TimeRange.from_inclusive(10, 19).last == 19
    assert TimeRange.from_optional(0, None) == TimeRange(start=0)
    assert TimeRange.from_optional(None, None) == TimeRange()


def test_adjacent_time_ranges_do_not_overlap():
    assert not TimeRange(0, 10).overlaps(TimeRange(10, 20))
    assert TimeRange(0, 11).overlaps(TimeRange(10, 20))
    assert TimeRange(0, 11).intersect(TimeRange(10, 20)) == TimeRange(10, 11)


@pytest.mark.parametrize("times", [[0, 1, 2, 3, 4, 5], [5, 0, 3, 1, 4, 2], []])
def test_range_mask_is_union_for_any_time_order(times):
    mask = compute_range_mask(np.array(times, np.int64), [TimeRange(1, 3), TimeRange(start=5), TimeRange(4, 0)])
    assert mask.tolist() == [timestamp in (1, 2, 5) for timestamp in times]


def test_select_columns_prefers_exact_name_and_fills_absent_sensors():
    readings = Readings("pump", ("Flow", "Speed"), np.array([0]), np.array([[1.0, 2.0]]))
    values = readings.select_columns(("speed", "flow", "Flow", "heat"))
    np.testing.assert_array_equal(values, [[2, np.nan, 1, np.nan]])
