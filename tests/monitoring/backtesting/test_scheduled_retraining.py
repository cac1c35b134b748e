import numpy as np

from tests.support.local_worker import LocalWorker
from worker.monitoring.backtesting import scheduled_retraining
from worker.monitoring.backtesting.replay import replay_readings
from worker.monitoring.backtesting.scheduled_retraining import RetrainingSchedule, ScheduledRetraining
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.backtesting.trace import collect_trace
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import DAY, MINUTE, SECOND, concatenate_readings, to_datetime
from worker.store import models

WEEK_ROW_COUNT = 504  # at 20 minutes


def replay_with_retraining(model, readings, interval):
    retraining = ScheduledRetraining(model, "pump", RetrainingSchedule(interval, 28 * DAY, 1.0, {}))
    trace = collect_trace(replay_readings(model, "pump", [readings], AlertingConfig(), retraining=retraining))
    return retraining, trace


def train_small_model():
    return train_model(simulate_pump("pump", 1500), TrainingConfig(reference_rows=256))


def test_replayed_retraining_equals_the_retrain_command(sqlite_url, monkeypatch):
    local_worker = LocalWorker(sqlite_url, sample_interval=20 * MINUTE)
    monkeypatch.setattr(local_worker, "audit_windows", lambda: None)
    local_worker.train_model(2000)
    first_model = models.load_model_in_use(local_worker.engine, "pump")
    weeks = [local_worker.generate_readings(WEEK_ROW_COUNT) for _ in range(7)]
    weeks[1] = inject_fault(weeks[1], "flow", 100, 120, -20)
    weeks[2].values[100:300, 2] = weeks[2].values[100, 2]  # stuck
    for week in range(2, 7):
        weeks[week] = inject_fault(weeks[week], "vibration", 0, WEEK_ROW_COUNT, 0.6 * (week - 1))
    expected_alerts = []
    expected_outcomes = []
    for readings in weeks:
        expected_alerts += local_worker.process_readings(readings)
        expected_outcomes.append(local_worker.run_retrain())

    retraining, trace = replay_with_retraining(first_model, concatenate_readings(weeks), 7 * DAY)
    assert [(run.result, run.version, run.reason) for run in retraining.runs] == [
        (outcome["result"], outcome["version"], outcome["reason"]) for outcome in expected_outcomes[:-1]
    ]
    assert [run.time for run in retraining.runs] == [to_datetime(readings.times[0]) for readings in weeks[1:]]
    assert {"promoted", "held"} <= {run.result for run in retraining.runs}
    assert [(episode.id, episode.model) for episode in trace.episodes] == [
        (alert.id, alert.model) for alert in expected_alerts
    ]


def test_gap_has_one_run_and_too_few_new_readings_are_skipped():
    readings = simulate_pump("pump", 5000, 1, START + 1500 * SECOND).select_rows(np.r_[:1005, 4000:4010])
    retraining, _ = replay_with_retraining(train_small_model(), readings, 1000 * SECOND)
    assert [run.version for run in retraining.runs] == [1, None]
    assert retraining.runs[1].reason == "too few new readings since model 1"


def test_long_history_is_sampled(monkeypatch):
    monkeypatch.setattr(scheduled_retraining, "get_max_reading_count", lambda _: 1000)
    monkeypatch.setattr(scheduled_retraining, "SAMPLED_SEGMENT_COUNT", 50)
    readings = simulate_pump("pump", 5001, 1, START + 1500 * SECOND)
    retraining, _ = replay_with_retraining(train_small_model(), readings, 5000 * SECOND)
    held_out_count = int(retraining.runs[0].gates[0].detail.split(" on ")[1].split()[0])
    assert 180 <= held_out_count <= 220
