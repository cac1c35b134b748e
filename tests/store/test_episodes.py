"""The course of an episode in `episodes` and `episode_sensors`."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.records import make_alert, make_command, make_scores, select_rows, write_records
from worker.monitoring.backtesting.simulation import START
from worker.monitoring.messages import EpisodeHistory, EpisodeSnapshot, Estimate, SensorContribution, SensorInvolvement
from worker.monitoring.overrides import build_action_alert
from worker.readings import SECOND, Readings, to_datetime
from worker.store import episodes, tables

FLOW = SensorContribution("flow", 20.0, 30.0, 1.0, 12.0, "ordinary")
TEMPERATURE = SensorContribution("temperature", 100.0, 60.0, 0.9, 150.0, "strong")


def get_time(second):
    return to_datetime(START + second * SECOND)


def make_snapshot(second, score, sensor):
    return EpisodeSnapshot(get_time(second), score, f"{sensor.name} deviates", (sensor,))


def make_history_alert(event, peak, present, involved, **fields):
    history = EpisodeHistory(ONSET, peak, present, involved)
    alert = make_alert(event, score=present.score, summary=present.summary, sensors=present.sensors, history=history)
    return replace(alert, time=present.time, **fields)


def make_alarm_scores(first_second, scores, top_sensors, alarm=True):
    times = START + SECOND * (first_second + np.arange(len(scores)))
    readings = Readings("pump", ("flow", "temperature"), times, np.ones((len(scores), 2)))
    return replace(
        make_scores(readings),
        sensors=readings.sensors,
        score=np.array(scores, float),
        top_sensor=np.array(top_sensors, np.int32),
        alarm=np.broadcast_to(alarm, len(scores)),
    )


def load_episode(engine):
    [episode] = episodes.list_episodes(engine, "*", only_open=False, limit=2, kind="process")
    return episode


ONSET = make_snapshot(0, 6.0, FLOW)
SECOND_FAULT = make_snapshot(10, 90.0, TEMPERATURE)
INVOLVED = (
    SensorInvolvement(get_time(0), get_time(5), get_time(2), FLOW),
    SensorInvolvement(get_time(10), get_time(50), get_time(20), TEMPERATURE),
)
RAISED = make_history_alert("raised", ONSET, ONSET, INVOLVED[:1])
UPDATED = make_history_alert("updated", SECOND_FAULT, SECOND_FAULT, INVOLVED)
CLEARED = make_history_alert(
    "cleared", make_snapshot(20, 158.0, TEMPERATURE), make_snapshot(60, 0.5, FLOW), INVOLVED, continued_by="drift-1"
)


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_episode_keeps_onset_peak_present_and_every_blamed_sensor(engine, is_one_batch):
    alerts = [RAISED, UPDATED, CLEARED]
    for batch in [alerts] if is_one_batch else [[alert] for alert in alerts]:
        write_records(engine, alerts=batch)
    episode = load_episode(engine)
    assert (episode.top_sensor, episode.summary) == ("temperature", "temperature deviates")
    assert (episode.onset_at, episode.onset_score, episode.onset_sensor) == (get_time(0), 6, "flow")
    assert (episode.peak_at, episode.peak_score, episode.peak_sensor) == (get_time(20), 158, "temperature")
    assert (episode.present_score, episode.ranking_score, episode.continued_by) == (0.5, 158, "drift-1")
    assert episode.to_alert().history == CLEARED.history
    assert [
        (row.sensor, row.first_at, row.last_at, row.factor) for row in select_rows(engine, tables.episode_sensors)
    ] == [
        ("flow", get_time(0), get_time(5), 12),
        ("temperature", get_time(10), get_time(50), 150),
    ]


def test_recorded_scores_advance_an_open_episode_and_an_older_alert_does_not_revert_it(engine):
    write_records(engine, [make_alarm_scores(11, [95, 120, 40, np.nan], [1, 1, 0, -1])], [RAISED])
    write_records(engine, alerts=[UPDATED])
    episode = load_episode(engine)
    assert (episode.present_at, episode.present_score, episode.present_sensor) == (get_time(13), 40, "flow")
    assert (episode.peak_at, episode.peak_score, episode.peak_sensor) == (get_time(12), 120, "temperature")
    assert episode.ranking_score == 40


def test_scores_of_other_episodes_do_not_change_an_episode(engine):
    write_records(engine, [make_alarm_scores(-9, [500], [1])], [RAISED])
    write_records(engine, [make_alarm_scores(-2, [500, 0.1, 6, 3], [1, 1, 0, 0], [True, False, True, True])])
    assert (load_episode(engine).peak_score, load_episode(engine).present_score) == (6, 3)
    write_records(engine, [make_alarm_scores(70, [900], [0])])
    write_records(engine, alerts=[CLEARED])
    write_records(engine, [make_alarm_scores(71, [900], [0])])
    assert (load_episode(engine).peak_score, load_episode(engine).present_score) == (158, 0.5)


def test_drift_episode_records_its_offset_and_ignores_scores(engine):
    sensor = replace(FLOW, offset=-10.0, rate=Estimate(-0.5, -0.7, -0.3), days_to_limit=Estimate(8, 6, None))
    write_records(engine, [make_alarm_scores(1, [50], [1])], [replace(RAISED, kind="drift", sensors=(sensor,))])
    [row] = select_rows(engine, tables.episode_sensors)
    assert (row.drift_offset, row.drift_rate, row.days_to_limit) == (-10, -0.5, 8)
    assert select_rows(engine, tables.episodes)[0].present_score == 6


def test_worst_first_ranks_by_present_score_while_open_and_then_by_peak(engine):
    recovering = replace(CLEARED, id="recovering", event="updated")
    alerts = [recovering, replace(RAISED, id="open"), CLEARED, make_alert(id="silence", kind="silence", score=None)]
    write_records(engine, alerts=alerts)
    ranked_episodes = episodes.list_episodes(engine, "*", only_open=False, limit=9, worst_first=True)
    assert [episode.id for episode in ranked_episodes] == ["e1", "open", "recovering", "silence"]


@pytest.mark.parametrize(
    ("later_alert", "expected_user"),
    [
        (replace(RAISED, event="updated", score=13.0), "operator"),
        (replace(RAISED, event="escalated", tier="strong"), None),
        (UPDATED, None),
    ],
)
def test_acknowledgement_covers_neither_a_new_sensor_nor_a_higher_tier(engine, later_alert, expected_user):
    for episode_id, is_recorded_late in (("in order", False), ("late", True)):
        raised = replace(RAISED, id=episode_id)
        later_alerts = [
            build_action_alert(make_command("acknowledged", episode=raised)),
            replace(later_alert, id=episode_id),
        ]
        for alert in [raised, *(reversed(later_alerts) if is_recorded_late else later_alerts)]:
            write_records(engine, alerts=[alert])
    assert [row.acknowledged_by for row in select_rows(engine, tables.episodes)] == [expected_user] * 2
