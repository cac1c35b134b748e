"""Roles of single columns, and profiling of degenerate histories."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.real_plants import HISTORY_ROWS, build_plant_readings, generate_ar1_series, generate_pump
from tests.support.synthetic_asset import build_readings
from worker.monitoring.config import TrainingConfig
from worker.monitoring.profiling.inference import profile_readings

ROWS = np.arange(3000)
AR1_SERIES = generate_ar1_series(len(ROWS), 40, 0)
COLUMNS_AND_ROLES = {
    "noise": (AR1_SERIES, "measurement"),
    "coarsely rounded": ((generate_ar1_series(len(ROWS), 2000, 0) * 3).round(), "measurement"),
    "rising with noise": (ROWS / 100 + AR1_SERIES, "measurement"),
    "fills and drains": (np.abs(ROWS % 200 - 100.0), "measurement"),
    "runs near 360 or stops": (np.where(ROWS // 100 % 2, (352 + 3 * AR1_SERIES).clip(max=360), 0), "measurement"),
    "binary": (ROWS // 70 % 2, "switch"),
    "stepped": (np.array([60, 65, 80])[ROWS // 400 % 3], "set point"),
    "daily total": (ROWS % 24 * 3.0, "counter"),
    "whole hours": (ROWS // 6, "counter"),
    "degrees": (40 * AR1_SERIES % 360, "angle"),
    "signed degrees": (40 * AR1_SERIES % 360 - 180, "angle"),
    "radians": (AR1_SERIES % (2 * np.pi), "angle"),
}


@pytest.mark.parametrize(("column", "role"), COLUMNS_AND_ROLES.values(), ids=COLUMNS_AND_ROLES)
def test_role_is_inferred_from_values(column, role):
    assert profile_readings(build_readings(column[:, None]), TrainingConfig()).profile.sensors[0].role == role


def test_second_copy_of_a_column_is_a_duplicate():
    sensors = profile_readings(build_readings(np.c_[AR1_SERIES, AR1_SERIES]), TrainingConfig()).profile.sensors
    assert [(sensor.role, sensor.duplicate_of) for sensor in sensors] == [("measurement", None), ("duplicate", "s00")]


@pytest.mark.parametrize("seed", range(4))
def test_temperatures_that_follow_unmeasured_weather_and_load_are_not_context(seed):
    columns = generate_pump(HISTORY_ROWS, seed)
    del columns["ambient"]
    profile = profile_readings(build_plant_readings(columns), TrainingConfig()).profile
    assert all(sensor.can_drift for sensor in profile.sensors)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's garbage raises that
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    names=st.lists(st.sampled_from(list(COLUMNS_AND_ROLES)), min_size=1, max_size=6),
    row_count=st.sampled_from([1, 2, 25, 300, 3000]),
    fill_value=st.sampled_from([np.nan, 0.0, 7.0, np.inf, 1e300]),
    data=st.data(),
)
def test_any_history_gives_a_valid_profile_and_no_infinite_value(names, row_count, fill_value, data):
    values = np.column_stack([COLUMNS_AND_ROLES[name][0] for name in names])[:row_count].astype(float)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, row_count)] * 2)))
    values[start:stop, : data.draw(st.integers(1, len(names)))] = fill_value
    profiled = profile_readings(build_readings(values, interval_seconds=600), TrainingConfig())
    profiled.profile.validate(len(names))
    assert not np.isinf(profiled.values).any()
