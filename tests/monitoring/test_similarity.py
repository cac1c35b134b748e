"""Deviation patterns, and their matching to labelled episodes."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.records import make_command
from worker.monitoring import similarity
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.overrides import OverrideRegistry
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training.trainer import train_model


@pytest.fixture(scope="module")
def model():
    return train_model(simulate_pump("pump", 3000), TrainingConfig())


def score_fault(model, asset, sensor, size, batch_count=1):
    """Return the process alerts of one fault."""
    readings = inject_fault(simulate_pump(asset, 300, len(asset)), sensor, 100, 160, size)
    state = AssetState(asset)
    alerts = []
    for rows in np.array_split(np.arange(300), batch_count):
        state, _, new_alerts = run_step(model, state, readings.select_rows(rows), AlertingConfig())
        alerts += new_alerts
    return [alert for alert in alerts if alert.kind == "process"]


def create_registry(*episodes, label="fault"):
    registry = OverrideRegistry()
    for episode in episodes:
        registry.apply_command(make_command("labelled", episode=episode, label=label, note=episode.sensors[0].name))
    return registry


def test_first_alert_names_only_the_labelled_episode_of_the_same_fault(model):
    flow, vibration = (score_fault(model, "p1", sensor, 30)[-1] for sensor in ("flow", "vibration"))
    registry = create_registry(flow, replace(vibration, id="other"))
    [match] = registry.labelled_episodes.find_similar(score_fault(model, "pump-2", "vibration", 45)[0])
    assert (match.id, match.asset, match.label, match.note) == ("other", "p1", "fault", "vibration")


@pytest.mark.parametrize(("sensor", "size"), [("suction", 30), ("vibration", -30)])
def test_unseen_fault_has_no_match(model, sensor, size):
    registry = create_registry(score_fault(model, "p1", "vibration", 30)[-1])
    assert registry.labelled_episodes.find_similar(score_fault(model, "pump-2", sensor, size)[-1]) == ()


def test_episode_matches_neither_itself_nor_another_fleet(model):
    episode = score_fault(model, "p1", "flow", 30)[-1]
    find_similar = create_registry(episode).labelled_episodes.find_similar
    foreign_history = replace(episode.history, pattern=replace(episode.history.pattern, fleet="boilers"))
    assert len(find_similar(replace(episode, id="new"))) == 1
    assert find_similar(episode) == find_similar(replace(episode, id="new", history=foreign_history)) == ()


def test_new_label_replaces_the_old_one_and_the_oldest_example_is_evicted(model, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_EXAMPLES_PER_FLEET", 2)
    episode = score_fault(model, "p1", "flow", 30)[-1]
    registry = create_registry(*(replace(episode, id=name) for name in "abc"))
    registry.apply_command(make_command("labelled", episode=replace(episode, id="c"), label="normal"))
    assert {match.id: match.label for match in registry.labelled_episodes.find_similar(episode)} == {
        "b": "fault",
        "c": "normal",
    }


def test_patterns_do_not_depend_on_batching(model):
    alerts = score_fault(model, "p1", "flow", 30)
    assert all(alert.history.pattern for alert in alerts)
    assert score_fault(model, "p1", "flow", 30, batch_count=43) == alerts
