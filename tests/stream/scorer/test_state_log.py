"""Restoring from checkpoints and logged readings, on FakeKafka."""

from itertools import pairwise

import msgspec
import numpy as np
import pytest

from tests.support.scorer_harness import TRAINING_END, ScorerHarness
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.store import models
from worker.stream import serialization
from worker.stream.scorer import state_log
from worker.stream.state_records import parse_state_key

ASSETS = ("pump-1", "pump-2", "pump-3")
ROW_COUNT = 160


@pytest.fixture
def create_harness(sqlite_engine):
    ScorerHarness(sqlite_engine).save_models(*ASSETS)
    return lambda **settings: ScorerHarness(sqlite_engine, **settings)


def list_live_log_keys(harness):
    values = {message.key(): message.value() for message in harness.kafka.read_messages("plantwatch.state")}
    return [key for key, value in values.items() if value and parse_state_key(key).log_sequence is not None]


def get_checkpoints(harness):
    [state] = harness.scorers["scorer"]._assignment.restored_states
    return {
        asset: (checkpoint.state, checkpoint.reorder, checkpoint.assembly) for asset, checkpoint in state.assets.items()
    }


def build_messages(layout, seed):
    """Return the messages of a fleet with a fault, swapped and absent rows, and rows that lack a sensor."""
    rng = np.random.default_rng(seed)
    fleet = [simulate_pump(asset, ROW_COUNT, index, TRAINING_END) for index, asset in enumerate(ASSETS)]
    fleet[0] = inject_fault(fleet[0], "flow", 60, 100, -20)
    messages = []
    for readings in fleet:
        arrival_times = np.arange(ROW_COUNT) + 1.5 * (rng.random(ROW_COUNT) < 0.03)
        for row in np.flatnonzero(rng.random(ROW_COUNT) > 0.02):
            values = dict(
                zip(readings.sensors[: 8 - (rng.random() < 0.05)], readings.values[row].tolist(), strict=False)
            )
            time = int(readings.times[row]) // 1000
            bodies = [{"asset": readings.asset, "time": time, "values": values}]
            if layout == "tag":
                bodies = [
                    {"tag": f"{readings.asset}.{name}", "timestamp_ms": time, "value": value}
                    for name, value in values.items()
                ]
            messages += [(arrival_times[row], readings.asset, msgspec.json.encode(body)) for body in bodies]
    return [(key, value) for _, key, value in sorted(messages)]


@pytest.mark.parametrize(("layout", "seed"), [("native", 0), ("native", 1), ("tag", 2)])
def test_restarts_change_neither_the_state_nor_the_output(create_harness, monkeypatch, layout, seed):
    monkeypatch.setattr(state_log, "MAX_ROWS_PER_CHECKPOINT", 25)
    monkeypatch.setattr(serialization, "MAX_PART_BYTES", 300)
    steady, restarted = (create_harness(inputs={"sources": [{"layout": layout}]}) for _ in range(2))
    messages = build_messages(layout, seed)
    rng = np.random.default_rng(seed)
    replay_count = 0
    for start, end in pairwise([0, *np.sort(rng.choice(len(messages), 90)), len(messages)]):
        if rng.random() < 0.2:
            replay_count += bool(list_live_log_keys(restarted))
            restarted.restart_worker()
        for harness in (steady, restarted):
            for key, value in messages[start:end]:
                harness.kafka.append_message("sensors", key, value, 0)
            harness.run_until_caught_up()
        if start < end:
            assert get_checkpoints(restarted) == get_checkpoints(steady)
    assert replay_count >= 10
    assert len(steady.read_json("scores")) > 0.9 * len(ASSETS) * ROW_COUNT
    assert {"raised", "cleared"} <= {alert["event"] for alert in steady.read_json("alerts")}
    for topic_key in ("scores", "alerts"):
        assert sorted(restarted.read_json(topic_key), key=str) == sorted(steady.read_json(topic_key), key=str)


def publish_row_by_row(harness, row_count):
    fleet = [simulate_pump(asset, row_count, index, TRAINING_END) for index, asset in enumerate(ASSETS)]
    harness.run_until_caught_up()
    for row in range(row_count):
        for readings in fleet:
            harness.publish_readings(readings.select_rows(slice(row, row + 1)))
        harness.run_cycle()


def test_checkpoints_are_written_in_turn_and_bound_the_log(create_harness, monkeypatch):
    monkeypatch.setattr(state_log, "MAX_ROWS_PER_CHECKPOINT", 20)
    harness = create_harness()
    publish_row_by_row(harness, 200)
    keys = [message.key() for message in harness.kafka.read_messages("plantwatch.state")]
    assert all(10 <= keys.count(f"sensors/0/{asset}".encode()) <= 13 for asset in ASSETS)
    assert 0 < len(list_live_log_keys(harness)) <= 21


def test_log_of_idle_assets_is_replaced_by_checkpoints(create_harness, monkeypatch):
    monkeypatch.setattr(state_log, "MAX_RECORD_AGE_SECONDS", 5)
    harness = create_harness()
    publish_row_by_row(harness, 10)
    expected = get_checkpoints(harness)
    assert list_live_log_keys(harness)
    harness.run_for(15)
    assert not list_live_log_keys(harness)
    harness.restart_worker()
    harness.run_until_caught_up()
    assert get_checkpoints(harness) == expected


def test_replay_under_a_new_model_publishes_no_score_again(create_harness):
    harness = create_harness()
    publish_row_by_row(harness, 10)
    [(state, _, _), *_] = get_checkpoints(harness).values()
    harness.save_models(state.asset)
    models.promote_model(harness.engine, state.asset, 2, "engineer")
    harness.restart_worker()
    harness.run_for(6)
    restored, _, _ = get_checkpoints(harness)[state.asset]
    assert (restored.model_version, restored.watermark) == (2, state.watermark)
    assert len(harness.read_json("scores")) == 10 * len(ASSETS)
