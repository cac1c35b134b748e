"""The step's alerts under a backfill and under a clock that jumps ahead."""

import numpy as np
import pytest

from tests.support.scorer_harness import TRAINING_END, train_pump_model
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.readings import HOUR


def score_in_batches(readings, batch_size):
    state = AssetState("pump")
    scores = []
    alerts = []
    for start in range(0, len(readings), batch_size):
        batch = readings.select_rows(slice(start, start + batch_size))
        state, batch_scores, batch_alerts = run_step(train_pump_model(), state, batch, AlertingConfig())
        scores.append(batch_scores.score)
        alerts += batch_alerts
    return np.concatenate(scores), alerts


@pytest.mark.parametrize("batch_size", [7, 5000])
def test_live_fault_alarms_as_if_there_were_no_backfill(batch_size):
    readings = inject_fault(simulate_pump("pump", 2500, 1, TRAINING_END), "flow", 1600, 2200, 14)
    live_rows = np.array([*range(500), *range(1500, 2500)])
    interleaved_rows = np.column_stack([np.arange(1503, 2500), np.arange(500, 1497)]).ravel()
    rows = np.concatenate([live_rows[:503], interleaved_rows])
    expected_scores, expected_alerts = score_in_batches(readings.select_rows(live_rows), batch_size)
    scores, alerts = score_in_batches(readings.select_rows(rows), batch_size)
    assert [alert.event for alert in expected_alerts].count("raised") == 1
    assert alerts == expected_alerts
    np.testing.assert_array_equal(scores[np.isin(rows, live_rows)], expected_scores)


@pytest.mark.parametrize("batch_size", [7, 5000])
def test_clock_that_returns_raises_an_input_notice_and_a_later_fault_alarms(batch_size):
    readings = inject_fault(simulate_pump("pump", 1500, 1, TRAINING_END), "flow", 900, 1200, 14)
    readings.times[500:800] += HOUR
    scores, [notice, raised, *_] = score_in_batches(readings, batch_size)
    assert np.isfinite(scores).all()
    assert (notice.kind, notice.notice) == ("input", True)
    assert "clock was 60 minutes ahead" in notice.summary
    assert (raised.kind, raised.event) == ("process", "raised")
