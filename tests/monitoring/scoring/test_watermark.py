"""Backfills and wrong clocks. Times are in seconds, at one reading a second."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.monitoring.messages import NORMAL
from worker.monitoring.scoring.watermark import (
    BACKFILL_READING_COUNT,
    CONSECUTIVE,
    ROLLBACK_READING_COUNT,
    classify_timestamps,
    create_watermark_state,
)
from worker.readings import DAY, SECOND

START = 20_000 * DAY
OUTAGE = range(1000, 4600)
LIVE = range(4600, 6000)


def classify(seconds, state=None):
    """Return whether each reading is accepted, its continuity code, and the clock offsets reported, in seconds."""
    state = create_watermark_state() if state is None else state
    outcomes, continuity, intervals, _ = classify_timestamps(state, SECOND, START + np.array(seconds) * SECOND)
    return outcomes == NORMAL, continuity, (-intervals[intervals < 0] // SECOND).tolist()


def interleave(backfill, first_live_count, live_count, backfill_count):
    """Return the readings up to the outage, and then bursts of LIVE and `backfill` in turn."""
    seconds = [*range(OUTAGE.start), *LIVE[:first_live_count]]
    for index, live_start in enumerate(range(first_live_count, len(LIVE), live_count)):
        seconds += backfill[index * backfill_count : (index + 1) * backfill_count]
        seconds += LIVE[live_start : live_start + live_count]
    return np.array(seconds)


@pytest.mark.parametrize("backfill", [OUTAGE, OUTAGE[::-1], OUTAGE[1800:]], ids=["oldest", "newest", "partial"])
@pytest.mark.parametrize("first_live_count", [1, 2, 5, 300])
@pytest.mark.parametrize(("live_count", "backfill_count"), [(1, 1), (1, 5), (1, 50), (10, 100), (60, 3600), (5, 1)])
def test_backfill_does_not_disturb_live_readings(backfill, first_live_count, live_count, backfill_count):
    seconds = interleave(backfill, first_live_count, live_count, backfill_count)
    is_accepted, continuity, offsets = classify(seconds)
    is_live = seconds >= LIVE.start
    assert is_accepted[is_live].all()
    # A burst that follows a single live reading looks like the readings after one wrong timestamp, and is scored.
    first_row = np.flatnonzero(seconds == LIVE[2 if first_live_count == 1 else 1])[0]
    assert is_accepted[first_row:].tolist() == is_live[first_row:].tolist()
    assert set(continuity[first_row:][is_live[first_row:]]) == {CONSECUTIVE}
    assert offsets == []


@pytest.mark.parametrize("offset", [120, 3600, 3 * 86_400, 400 * 86_400])
@pytest.mark.parametrize("duration", [3, 60, 600, 5000])
def test_readings_are_accepted_at_once_when_the_clock_returns(offset, duration):
    seconds = np.arange(7000)
    seconds[1000 : 1000 + duration] += offset
    is_accepted, _, offsets = classify(seconds)
    assert is_accepted[1001:].all()
    assert offsets == [offset - 1]


def test_clock_that_jumps_repeatedly_and_has_dropouts_is_followed():
    seconds = np.arange(5000)
    for start in (500, 1500, 2500):
        seconds[start : start + 400] += 3600
    seconds = np.delete(seconds, [*range(100, 300), *range(1600, 1700)])
    is_accepted, _, offsets = classify(seconds)
    assert is_accepted.all()
    assert len(offsets) == 3


@pytest.mark.parametrize("period", [2, 5, 100])
def test_single_wrong_timestamps_make_nothing_late_and_raise_no_alert(period):
    seconds = np.arange(1000)
    seconds[100::period] += 3600
    is_accepted, _, offsets = classify(seconds)
    assert (is_accepted.all(), offsets) == (True, [])


def test_clock_that_returns_after_a_reboot_is_followed_once_confirmed():
    is_accepted, _, offsets = classify([*range(1000), *range(4600, 4900), *range(1420, 2000)])
    assert (np.count_nonzero(~is_accepted), len(offsets)) == (ROLLBACK_READING_COUNT - 1, 1)


def test_replay_of_scored_readings_stays_late():
    seconds = [*range(1000), *range(1600, 3000)]
    is_accepted, _, _ = classify(seconds + seconds)
    assert not is_accepted[len(seconds) :].any()


def test_readings_in_a_gap_are_accepted_when_no_others_come():
    state = create_watermark_state()
    assert not classify([*range(1000), *range(90_000, 90_005), *range(1000, 1100)], state)[0][1005:].any()
    state["is_stalled"] = True
    assert classify(range(1100, 1200), state)[0][BACKFILL_READING_COUNT:].all()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 1, 1, 0, 2, -1, 3600, -3598, -3600, 10**6, -(10**6)]), min_size=2), st.data())
def test_outcomes_do_not_depend_on_batching(steps, data):
    seconds = np.cumsum(steps)
    split = data.draw(st.integers(1, len(seconds) - 1))
    state = create_watermark_state()
    parts = [classify(part, state)[0] for part in (seconds[:split], seconds[split:])]
    assert np.concatenate(parts).tolist() == classify(seconds)[0].tolist()
