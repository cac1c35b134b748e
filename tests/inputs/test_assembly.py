"""Assembly of samples into rows. A sample is `(seconds, tag, value)`, and a row is `(seconds, {tag: value})`."""

import math

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.inputs.assembly import AssemblyState, assemble_rows, flush_rows
from worker.inputs.config import AssemblyConfig
from worker.monitoring.backtesting.simulation import START
from worker.readings import SECOND, Samples, concatenate_readings

YEAR_SECONDS = 365 * 86400
TAGS = ("a", "b", "c", "d")
DEFAULT_CONFIG = AssemblyConfig()


def build_block(samples):
    sensors = tuple(sorted({tag for _, tag, _ in samples}))
    times = np.array([START + round(seconds * SECOND) for seconds, _, _ in samples], np.int64)
    columns = np.array([sensors.index(tag) for _, tag, _ in samples], np.int32)
    return Samples("pump", sensors, times, columns, np.array([value for *_, value in samples], float))


def list_rows(readings):
    """Convert `readings` to rows, without the missing values."""
    return [
        (
            (timestamp - START) / SECOND,
            {tag: value for tag, value in zip(readings.sensors, row, strict=True) if not math.isnan(value)},
        )
        for timestamp, row in zip(readings.times.tolist(), readings.values.tolist(), strict=True)
    ]


def run_assembly(samples, config=DEFAULT_CONFIG, batch_size=10**9, should_flush=True):
    """Assemble `samples`, with the state serialized and deserialized after every batch."""
    state = None
    chunks = []
    for start in range(0, len(samples), batch_size):
        state, closed_rows = assemble_rows(state, build_block(samples[start : start + batch_size]), config)
        state = msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=AssemblyState)
        chunks.append(closed_rows)
    if should_flush:
        chunks.append(flush_rows(state, config)[1])
    return list_rows(concatenate_readings(chunks))


def build_scans(times, tags=TAGS):
    """Return a sample of each tag at each time, whose value is that time."""
    return [(time, tag, time) for time in times for tag in tags]


def build_expected_rows(times):
    return [(time, dict.fromkeys(TAGS, time)) for time in times]


def test_state_is_encoded_with_the_stored_keys():
    stored = {"asset": "pump", "sensors": ["a"], "marks": b"1", "tags": b"2", "waiting": b"3", "refused": 4}
    state = AssemblyState("pump", ("a",), progress=b"1", tag_states=b"2", pending_samples=b"3", rejected_sample_count=4)
    assert msgspec.msgpack.encode(state) == msgspec.msgpack.encode(stored)


@pytest.mark.parametrize("interval", [0.001, 0.125, 1, 180, 86400 * 7])
def test_tags_with_equal_timestamps_give_one_row_per_timestamp(interval):
    times = [round(0.25 + index * interval, 6) for index in range(3000)]
    assert run_assembly(build_scans(times)) == build_expected_rows(times)


@pytest.mark.parametrize("interval", [0.1, 1, 60])
def test_tags_milliseconds_apart_give_one_row_per_scan(interval):
    samples = [
        (0.995 + scan_index * interval + tag_index * 0.003, tag, scan_index)
        for scan_index in range(50)
        for tag_index, tag in enumerate(TAGS)
    ]
    expected = [dict.fromkeys(TAGS, scan_index) for scan_index in range(1, 50)]
    assert [values for _, values in run_assembly(samples[2:])][1:] == expected


def test_value_is_held_until_stale():
    rows = run_assembly([(0, "slow", 7), *build_scans(range(20), ["fast"])], AssemblyConfig(stale=10))
    assert [values.get("slow") for _, values in rows] == [7] * 11 + [None] * 9


def test_missing_value_replaces_held_value():
    rows = run_assembly([(0, "a", 1), (0, "b", 1), (1, "a", np.nan), (2, "b", 2)])
    assert rows == [(0, {"a": 1, "b": 1}), (1, {"b": 1}), (2, {"b": 2})]


def test_step_fills_short_gaps_but_not_outages():
    rows = run_assembly([(1, "a", 1), (9, "a", 2), (35, "a", 3), (5000, "a", 4)], AssemblyConfig(step=10))
    assert rows == [(10, {"a": 2}), (20, {"a": 2}), (30, {"a": 2}), (40, {"a": 3}), (5000, {"a": 4})]


def test_rows_close_after_lateness():
    assert run_assembly(build_scans(range(20)), should_flush=False) == build_expected_rows(range(13))


@pytest.mark.parametrize("active_tags", [["a"], ["a", "b"]])
def test_minority_of_active_tags_advances_watermark(active_tags):
    samples = build_scans([0], [*TAGS, *"efgh"]) + build_scans(range(1, 30), active_tags)
    assert run_assembly(samples, should_flush=False)[-1][0] >= 20


def test_minority_of_active_tags_advances_watermark_one_minute_after_outage():
    samples = build_scans([0, 1], [*TAGS, *"efgh"]) + build_scans(range(3000, 3070), "ab")
    assert run_assembly(samples, should_flush=False)[-1][0] >= 3060


def test_late_sample_gets_separate_row_and_changes_no_other():
    rows = run_assembly([*build_scans(range(20)), (2.5, "a", -1), *build_scans(range(20, 30))])
    rows.remove((2.5, {"a": -1}))
    assert rows == build_expected_rows(range(30))


def test_key_frame_refreshes_held_value_and_is_not_late():
    samples = [sample for time in range(100) for sample in [(-YEAR_SECONDS, "setpoint", 5), *build_scans([time])]]
    rows = run_assembly(samples, AssemblyConfig(stale=20))
    assert rows[1:] == [(time, values | {"setpoint": 5}) for time, values in build_expected_rows(range(100))]


def test_repeated_key_frames_flush_pending_rows():
    assert run_assembly(build_scans([0, 1, 1, 1, 1, 1, 1, 1, 1]), should_flush=False) == build_expected_rows([0, 1])


@pytest.mark.parametrize("interval", [1, 3600])
@pytest.mark.parametrize("affected", ["one sample", "one scan", "three scans", "one tag"])
def test_far_future_timestamps_do_not_make_other_samples_late(affected, interval):
    times = range(0, 60 * interval, interval)
    future_time = 70 * YEAR_SECONDS
    if affected == "one tag":
        samples = [sample for time in times for sample in [*build_scans([time]), (future_time + time, "x", 0)]]
    else:
        sample_count = {"one sample": 1, "one scan": 4, "three scans": 12}[affected]
        samples = build_scans(times)
        samples[80:80] = build_scans([future_time + index * interval for index in range(3)])[:sample_count]
    rows = [row for row in run_assembly(samples) if row[0] < YEAR_SECONDS]
    assert [time for time, _ in rows] == list(times)
    assert rows[-20:] == build_expected_rows(times)[-20:]


def test_flush_emits_each_row_once():
    state = None
    rows = []
    for time in range(0, 1800, 180):
        state, closed_rows = assemble_rows(state, build_block(build_scans([time])), DEFAULT_CONFIG)
        state, flushed_rows = flush_rows(state, DEFAULT_CONFIG)
        rows += list_rows(closed_rows) + list_rows(flushed_rows) + list_rows(flush_rows(state, DEFAULT_CONFIG)[1])
    assert rows == build_expected_rows(range(0, 1800, 180))


def test_samples_over_sensor_limit_are_counted_and_existing_sensors_continue():
    state, _ = assemble_rows(None, build_block(build_scans([0])), DEFAULT_CONFIG, max_sensor_count=6)
    tags = [*(f"new{index}" for index in range(50)), *TAGS]
    state, _ = assemble_rows(state, build_block(build_scans([1], tags)), DEFAULT_CONFIG, max_sensor_count=6)
    assert len(state.sensors) == 6
    assert state.rejected_sample_count == 48
    assert list_rows(flush_rows(state, DEFAULT_CONFIG)[1])[-1] == (1, dict.fromkeys([*TAGS, "new0", "new1"], 1))


def test_state_size_is_bounded_for_any_lateness():
    state, closed_rows = assemble_rows(None, build_block(build_scans(range(20_000))), AssemblyConfig(lateness=1e9))
    assert len(msgspec.msgpack.encode(state)) < 200_000
    assert list_rows(closed_rows) == build_expected_rows(range(len(closed_rows)))


CONFIG_STRATEGY = st.builds(
    AssemblyConfig,
    step=st.sampled_from([None, 0.5, 3]),
    lateness=st.sampled_from([0, 2, 5]),
    stale=st.sampled_from([0, 4, 86400]),
)


@given(CONFIG_STRATEGY, st.integers(0, 2**32), st.integers(1, 40))
def test_rows_do_not_depend_on_batch_size_or_restarts(config, seed, batch_size):
    random = np.random.default_rng(seed)
    times = np.cumsum(random.choice([0, 0.01, 1, 500], 150, p=[0.5, 0.2, 0.28, 0.02]))
    times += random.choice([0, -1, -30, YEAR_SECONDS], 150, p=[0.8, 0.1, 0.05, 0.05])
    samples = list(zip(times, random.choice(TAGS, 150).tolist(), random.choice([1, 2, 3, np.nan], 150), strict=True))
    assert run_assembly(samples, config, batch_size) == run_assembly(samples, config)


@given(CONFIG_STRATEGY, st.integers(0, 2**32))
def test_rows_hold_latest_values_when_reordered_within_lateness(config, seed):
    random = np.random.default_rng(seed)
    samples = [
        (tick / 4, tag, random.random()) for tick in range(100) for tag in TAGS if not tick or random.random() < 0.3
    ]
    rows = run_assembly(sorted(samples, key=lambda sample: sample[0] + random.uniform(0, config.lateness)), config)
    assert rows == run_assembly(samples, config)
    max_age = max(config.stale, config.step or 1)
    for row_time, values in rows:
        latest = {tag: (row_time - time, value) for time, tag, value in samples if time <= row_time}
        required_values = {tag: value for tag, (age, value) in latest.items() if age <= config.stale}
        allowed_values = {tag: value for tag, (age, value) in latest.items() if age <= max_age}
        assert required_values.items() <= values.items() <= allowed_values.items()
    if not config.step:
        assert {value for *_, value in samples} == {value for _, values in rows for value in values.values()}
