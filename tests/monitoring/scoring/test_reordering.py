import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.monitoring.scoring.reordering import (
    CONFIRMATION_READING_COUNT,
    MAX_PENDING_BYTES,
    ReorderState,
    flush_readings,
    reorder_readings,
)
from worker.readings import DAY, HOUR, SECOND, Readings

START = 20_000 * DAY


def build_readings(seconds):
    """Each value is its row's index."""
    times = START + np.rint(np.asarray(seconds) * SECOND).astype(np.int64)
    return Readings("pump", ("flow",), times, np.arange(len(times), dtype=float)[:, None])


def release_rows(seconds, batch_size=1, interval=SECOND, **options):
    """Return the input rows in order of release, and for each the number of rows that arrived while it waited."""
    readings = build_readings(seconds)
    state = ReorderState()
    rows = []
    waits = []
    for start in range(0, len(readings), batch_size):
        batch = readings.select_rows(slice(start, start + batch_size))
        state, released = reorder_readings(state, batch, interval, **options)
        assert len(state.times) + len(state.values) <= MAX_PENDING_BYTES
        released_rows = released.values[:, 0].astype(int).tolist()
        rows += released_rows
        waits += [start - row for row in released_rows]
    rows += flush_readings(state, "pump", interval)[1].values.ravel().astype(int).tolist()
    return np.array(rows), np.array(waits)


def shuffle_within(seconds, max_delay, seed):
    return seconds[np.argsort(seconds + np.random.default_rng(seed).uniform(0, max_delay, len(seconds)))]


def count_late(seconds, **options):
    released = seconds[release_rows(seconds, batch_size=100, **options)[0]]
    return int((released < np.maximum.accumulate(released)).sum())


@pytest.mark.parametrize("rate", [0.25, 1, 10])
@pytest.mark.parametrize("seed", range(5))
def test_readings_up_to_5_seconds_out_of_order_are_all_released_in_order(rate, seed):
    seconds = shuffle_within(np.arange(2000) / rate, 5, seed)
    assert count_late(seconds, interval=round(SECOND / rate)) == 0


def test_first_late_reading_of_an_ordered_stream_is_released_in_order():
    assert count_late(np.array([*range(500), *range(501, 506), 500, *range(506, 600)])) == 0


def test_bound_grows_to_the_disorder_that_the_asset_shows():
    assert count_late(shuffle_within(np.arange(5000.0), 25, 0)) < 10


def test_irregular_stream_is_reordered_once_it_has_shown_disorder():
    seconds = np.random.default_rng(0).exponential(1.4, 5000).cumsum().round(3)
    assert count_late(shuffle_within(seconds, 5, 0)) < 10


@pytest.mark.parametrize(
    "intervals",
    [np.ones(500), np.full(500, 0.1), np.full(500, 4.0), np.random.default_rng(0).exponential(1.4, 500) + 0.001],
    ids=["regular", "faster", "slower", "irregular"],
)
def test_ordered_stream_does_not_wait_after_its_first_readings(intervals):
    rows, waits = release_rows(intervals.cumsum())
    assert rows.tolist() == list(range(500))
    assert len(waits) == 500
    assert not waits[20:].any()


def test_duplicates_backfill_and_clock_jumps_do_not_delay_live_readings():
    live_with_backfill = [second for index in range(100) for second in (1000 + index, 100 + index)]
    seconds = [*range(100), *range(90, 100), *live_with_backfill, *range(5000, 5100), *range(1200, 1300)]
    rows, waits = release_rows(seconds)
    assert len(waits) == len(rows)
    assert np.count_nonzero(waits) <= 3 * CONFIRMATION_READING_COUNT
    assert waits.max() <= 2 * CONFIRMATION_READING_COUNT


def test_disorder_is_forgotten():
    irregular_seconds = np.random.default_rng(0).exponential(1.4, 4000).cumsum()
    _, waits = release_rows([*shuffle_within(irregular_seconds[:100], 5, 0), *irregular_seconds[100:]])
    assert waits[100:200].all()
    assert not waits[-500:].any()


def test_hole_waits_for_a_backlog_of_minutes_while_the_input_is_incomplete():
    seconds = np.array([*range(1, 600, 2), *range(0, 600, 2)])
    assert count_late(seconds, is_input_incomplete=True) == 0


def test_pending_readings_are_bounded():
    rows, _ = release_rows(np.arange(0, 20_000, 2), batch_size=1000, is_input_incomplete=True)
    assert rows.tolist() == list(range(10_000))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    steps=st.lists(
        st.sampled_from([1, 1, 1, 1, 0, 2, 4, -1, -3, 40, -40, HOUR // SECOND, -HOUR // SECOND]), min_size=1
    ),
    batch_size=st.integers(2, 20),
    is_input_incomplete=st.booleans(),
)
def test_each_reading_is_released_once_whatever_the_batching(steps, batch_size, is_input_incomplete):
    seconds = np.cumsum(steps)
    rows, _ = release_rows(seconds, is_input_incomplete=is_input_incomplete)
    assert sorted(rows) == list(range(len(seconds)))
    assert release_rows(seconds, batch_size, is_input_incomplete=is_input_incomplete)[0].tolist() == rows.tolist()
    assert release_rows(np.sort(seconds), batch_size)[0].tolist() == list(range(len(seconds)))
