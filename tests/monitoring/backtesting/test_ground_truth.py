import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.monitoring.backtesting.ground_truth import match_faults
from worker.monitoring.backtesting.trace import BacktestEpisode, BacktestTrace, Notification
from worker.readings import to_datetime

ALERT_TIME_LISTS = st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3).map(sorted), max_size=5)
FAULT_LISTS = st.lists(st.tuples(st.integers(0, 80), st.integers(0, 19)), max_size=6)


def make_episode(alert_times, kind="process", episode_id="a"):
    """Return an episode of the sensor `bearing_temp` that never ends."""
    raised = to_datetime(alert_times[0])
    notifications = [Notification(to_datetime(time), "updated", "", ("bearing_temp",)) for time in alert_times]
    return BacktestEpisode(
        id=episode_id, kind=kind, model=1, started=raised, raised=raised, notifications=notifications
    )


def make_trace(episodes, times=range(100)):
    times = np.array(times)
    return BacktestTrace(times, np.ones(len(times)), times % 4 == 0, np.zeros(len(times), bool), {}, episodes)


@given(ALERT_TIME_LISTS, FAULT_LISTS, st.integers(0, 10))
def test_match_faults_equals_brute_force_comparison(alert_time_lists, fault_spans, lead_time):
    episodes = [make_episode(times, episode_id=str(index)) for index, times in enumerate(alert_time_lists)]
    faults = [(start, start + duration, "") for start, duration in fault_spans]
    matches = match_faults(make_trace(episodes), faults, lead_time)
    for (start, end, _), result in zip(faults, matches.faults, strict=True):
        catching_times = [time for times in alert_time_lists for time in times if start - lead_time <= time <= end]
        assert result.result == ("caught" if catching_times else "missed")
        assert result.raised == (to_datetime(min(catching_times)) if catching_times else None)
        assert result.in_alarm == (0.25 if catching_times else None)
    assert matches.false_episode_ids == [
        str(index)
        for index, times in enumerate(alert_time_lists)
        if not any(start - lead_time <= time <= end for time in times for start, end, _ in faults)
    ]


def test_episode_that_was_long_open_does_not_catch_a_fault():
    [fault] = match_faults(make_trace([make_episode([5])]), [(50, 60, "")], 10).faults
    assert (fault.result, fault.episode, fault.open_episode) == ("missed", None, "a")


@pytest.mark.parametrize(
    ("kind", "description", "expected_result"),
    [
        ("drift", "", "caught"),
        ("sensor", "Replaced the Bearing-Temp probe", "caught"),
        ("sensor", "Replaced the bearing", "missed"),
        ("sensor", "bearing temperature", "missed"),
        ("silence", "bearing_temp", "missed"),
        ("input", "bearing_temp", "missed"),
    ],
)
def test_alert_kind_and_description_decide_the_result(kind, description, expected_result):
    [fault] = match_faults(make_trace([make_episode([55], kind)]), [(50, 60, description)], 0).faults
    assert fault.result == expected_result


@pytest.mark.parametrize(
    ("first_time", "last_time", "lead_time", "expected_result"),
    [
        (400, 500, 0, "not scored"),  # inside the gap
        (400, 500, 250, "caught"),
        (400, 700, 0, "missed"),
        (101, 102, 0, "missed"),  # between two consecutive readings
        (2000, 2100, 0, "not scored"),
    ],
)
def test_fault_without_readings_in_its_window_is_not_scored(first_time, last_time, lead_time, expected_result):
    trace = make_trace([make_episode([190])], np.r_[0:200:10, 600:800:10])
    assert match_faults(trace, [(first_time, last_time, "")], lead_time).faults[0].result == expected_result
