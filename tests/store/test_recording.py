from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.records import make_alert, make_chunks, make_command, make_scores, select_rows, write_records
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.messages import OUTCOMES
from worker.monitoring.overrides import build_action_alert
from worker.readings import SECOND, Readings, to_datetime
from worker.store import actions, assets, episodes, outbox, tables
from worker.store.readings import load_readings
from worker.store.recording import load_offsets, prepare_batch, write_batch


def test_write_batch_stores_nothing_if_an_offset_differs_from_expected(engine):
    chunks = make_chunks(make_scores(simulate_pump("pump", 10)))
    batch = prepare_batch(chunks, [make_alert()], [make_alert(id="outbox")])
    first_partition = ("scores", 0)
    second_partition = ("scores", 1)
    assert write_batch(engine, batch, "recorder", {second_partition: (None, 10)})
    assert not write_batch(engine, batch, "recorder", {first_partition: (None, 5), second_partition: (None, 10)})
    assert not write_batch(engine, batch, "recorder", {first_partition: (None, 5), second_partition: (9, 20)})
    assert load_offsets(engine, "recorder") == {second_partition: 10}
    assert len(load_readings(engine, "pump").readings) == 10


def test_only_one_of_two_concurrent_writes_succeeds(engine):
    batch = prepare_batch(make_chunks(make_scores(simulate_pump("pump", 10))), [])
    for offset_change in ((None, 10), (10, 20)):
        offsets = {("scores", 0): offset_change}
        with ThreadPoolExecutor(2) as executor:
            futures = [executor.submit(write_batch, engine, batch, "recorder", offsets) for _ in range(2)]
        assert sorted(future.result() for future in futures) == [False, True]


def test_latest_timestamp_ignores_out_of_order_readings(engine):
    readings = simulate_pump("pump", 4)
    write_records(
        engine,
        [
            make_scores(readings.select_rows(slice(2)), ["normal", "ahead of time"]),
            make_scores(readings.select_rows(slice(2, 3)), "late"),
        ],
    )
    write_records(
        engine, [make_scores(readings.select_rows(slice(3, 4)), "repeated")], [make_alert(asset="*", kind="silence")]
    )
    assert assets.get_latest_timestamps(engine, ["pump", "other"]) == {"pump": START}
    [row] = select_rows(engine, tables.assets)
    assert (row.asset, OUTCOMES[row.outcome], row.score) == ("pump", "repeated", None)


def test_names_with_special_characters_round_trip(engine):
    names = ["a\0b", "a\uffff0000b", "'; --", "%s :x", "{NULL}", 'q"\\', "😀" * 500]
    for name in names:
        readings = Readings(name, (name,), np.array([START]), np.ones((1, 1)))
        alert = make_alert(id=name[:20], asset=name, summary=name)
        command = make_command("shelved", name, until=to_datetime(START + 1), note=name)
        write_records(engine, [make_scores(readings)], [alert, build_action_alert(command)])
        assert load_readings(engine, name).readings.sensors == (name,)
        assert episodes.find_episode(engine, name[:20]) == alert
        assert actions.load_overrides(engine).get_mute_reason(alert, START) == "shelved"
    assert assets.list_assets(engine) == sorted(names)


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_episode_is_one_row_with_the_description_of_its_last_escalation(engine, is_one_batch):
    raised = make_alert()
    end_time = START + 9 * SECOND
    alerts = [
        raised,
        make_alert("reading", score=99.0),
        make_alert("escalated", tier="strong", score=9.0, summary="flow is very low"),
        build_action_alert(make_command("acknowledged", episode=make_alert("escalated", tier="strong"))),
        make_alert("cleared", time=end_time, tier=None, summary="back to normal", sensors=()),
        build_action_alert(make_command("labelled", episode=raised, label="fault", time=end_time)),
    ]
    for batch in [alerts] if is_one_batch else [[alert] for alert in alerts]:
        write_records(engine, alerts=batch)
    [row] = select_rows(engine, tables.episodes)
    assert (row.tier, row.score, row.summary, row.top_sensor) == ("strong", 9.0, "flow is very low", "flow")
    assert (row.started, row.ended, row.ending) == (to_datetime(START), to_datetime(end_time), "back to normal")
    assert (row.acknowledged_by, row.label, row.labelled_at) == ("operator", "fault", to_datetime(end_time))
    assert [(row.action, row.episode) for row in select_rows(engine, tables.actions)] == [
        ("acknowledged", "e1"),
        ("labelled", "e1"),
    ]


def test_notice_is_stored_as_a_closed_episode(engine):
    write_records(engine, alerts=[make_alert(kind="audit", notice=True)])
    assert episodes.list_episodes(engine, "*", only_open=True, limit=5) == []


def test_outbox_deduplicates_alerts_and_assigns_consecutive_ids(engine):
    def enqueue_alert(index):
        write_batch(engine, prepare_batch([], [], [make_alert(id=f"n{index // 2}")]), "recorder", {})

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(enqueue_alert, range(20)))
    assert [row_id for row_id, _ in outbox.list_alerts_after(engine, 3)] == list(range(4, 11))
    expected_alerts = {make_alert(id=f"n{index}") for index in range(10)}
    assert {alert for _, alert in outbox.list_alerts_after(engine, 0)} == expected_alerts
