import numpy as np
from msgspec.structs import replace

from worker.monitoring.backtesting import replay
from worker.monitoring.backtesting.evaluation import evaluate_backtest
from worker.monitoring.backtesting.replay import replay_readings
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.backtesting.trace import collect_trace
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND, Readings

LIVE_START = START + 3000 * SECOND


def run_backtest(readings, known_faults, config=None, lead_time=0):
    model = train_model(simulate_pump("pump", 3000), config or TrainingConfig(reference_rows=512))
    trace = collect_trace(replay_readings(model, "pump", [readings], AlertingConfig()))
    return evaluate_backtest("pump", model, trace, known_faults, lead_time)


def make_known_fault(first_second, last_second):
    return LIVE_START + first_second * SECOND, LIVE_START + last_second * SECOND, ""


def test_alert_before_a_shutdown_catches_the_repair_only_within_the_lead():
    readings = inject_fault(simulate_pump("pump", 1500, 1, LIVE_START), "vibration", 400, 600, 30)
    readings.values[600:1200, 0] = 0
    config = TrainingConfig(reference_rows=512, off="speed < 5")
    assert run_backtest(readings, [make_known_fault(900, 1100)], config).faults[0].result == "not scored"
    summary = run_backtest(readings, [make_known_fault(900, 1100)], config, lead_time=600 * SECOND)
    assert 497 <= summary.faults[0].warning_seconds <= 500


def test_reading_ahead_of_time_is_counted_but_does_not_extend_the_trace():
    readings = simulate_pump("pump", 100, 1, LIVE_START)
    readings.times[-1] += 70 * 365 * 86400 * SECOND
    summary = run_backtest(readings, None)
    assert (summary.reading_count, summary.scored_count, summary.end.year, summary.episode_counts) == (
        100,
        99,
        2026,
        {},
    )


def test_sort_key_ranks_tier_above_time_in_alarm():
    summary = run_backtest(inject_fault(simulate_pump("pump", 1500, 1, LIVE_START), "flow", 700, 720, -200), None)
    long_weak_alarm = replace(summary, tier="weak", metrics=replace(summary.metrics, alarm_fraction=0.9))
    assert summary.sort_key < long_weak_alarm.sort_key < replace(summary, tier="weak").sort_key


def test_summary_does_not_depend_on_batch_size(monkeypatch):
    readings = inject_fault(simulate_pump("pump", 1500, 1, LIVE_START), "flow", 700, 800, -20).select_rows(
        np.r_[:210, 400:1500]
    )
    expected = run_backtest(readings, [make_known_fault(700, 800)])
    monkeypatch.setattr(replay, "BATCH_ROW_COUNT", 7)
    assert run_backtest(readings, [make_known_fault(700, 800)]) == expected
    assert expected.episode_counts == {"process": 1, "silence": 1}
    assert expected.episodes[0].summary == "no reading for 3.2 minutes"


def test_slow_sample_rate_does_not_raise_silence_after_every_reading():
    readings = simulate_pump("pump", 300, 1, LIVE_START)
    slow_readings = Readings(
        "pump", readings.sensors, LIVE_START + 100 * (readings.times - LIVE_START), readings.values
    )
    assert run_backtest(slow_readings, None).episode_counts["silence"] < 30
