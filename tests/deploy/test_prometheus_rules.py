"""Each rule fires on the metrics that the worker's own code exports during the failure that the rule is for.

PlantwatchNotReady is tested on a worker process, in tests/chaos/test_delivery.py.
"""

import time
from contextlib import closing, suppress

import msgspec
import pytest
from prometheus_client import REGISTRY, Gauge
from prometheus_client.samples import Sample

from deploy.services import find_free_port
from tests.support.deployment import wait_until
from tests.support.fake_kafka import FakeClock
from tests.support.live_alerts import make_live_alert
from tests.support.prometheus import CUMULATIVE_SUFFIXES, assert_alerts_fire, build_series
from tests.support.records import make_scores, write_records
from tests.support.scorer_harness import TRAINING_END, ScorerHarness
from worker.errors import TransientError
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import DAY, get_current_timestamp, to_datetime
from worker.settings import load_settings
from worker.store import database, tables
from worker.stream import metrics
from worker.stream.auditor import MAX_BATCH_WINDOW_COUNT, Auditor
from worker.stream.forwarder.forwarder import Forwarder
from worker.stream.kafka.topics import prepare_topics
from worker.stream.progress.monitor import STALL_TIMEOUT_SECONDS, create_progress_monitor

READY_SCORER = Sample("plantwatch_agent_ready", {"agent": "scorer"}, 1)


def collect_samples():
    return [sample for family in REGISTRY.collect() for sample in family.samples]


@pytest.fixture
def assert_alerts(monkeypatch):
    """Return a function that checks the alerts, if what the test has done so far is repeated every minute."""
    monkeypatch.setattr("worker.stream.progress.monitor.trigger_rebalance", lambda settings, group: None)
    for gauge in vars(metrics).values():
        if isinstance(gauge, Gauge):
            gauge.clear() if gauge._labelnames else gauge.set(0)
    initial_values = {(sample.name, str(sample.labels)): sample.value for sample in collect_samples()}

    def check_alerts(expected_by_minute):
        samples = [READY_SCORER]
        for sample in collect_samples():
            is_cumulative = sample.name.endswith(CUMULATIVE_SUFFIXES)
            initial_value = initial_values.get((sample.name, str(sample.labels)), 0) if is_cumulative else 0
            samples.append(sample._replace(value=sample.value - initial_value))
        assert_alerts_fire(build_series(samples, max(expected_by_minute)), expected_by_minute)

    return check_alerts


@pytest.fixture
def harness(sqlite_url):
    """A scorer with a new model, whose messages carry the current time."""
    engine = database.connect(sqlite_url)
    harness = ScorerHarness(engine)
    harness.clock.seconds = time.time()
    harness.save_models("pump")
    yield harness
    engine.dispose()


def score_readings(harness, asset="pump", is_recorded=True):
    harness.publish_readings(simulate_pump(asset, 50, 1, TRAINING_END))
    harness.run_until_caught_up()
    metrics.RECORDED.inc(50 * is_recorded)


def test_healthy_worker_fires_nothing(assert_alerts, harness):
    score_readings(harness)
    assert_alerts({180: []})


def test_down_fires_under_any_job_name_and_for_one_of_two_deployments():
    assert_alerts_fire([], {3: ["PlantwatchDown"]})
    series = build_series([READY_SCORER], 10, "north") + build_series([READY_SCORER], 30, "south")
    assert_alerts_fire(series, {10: [], 20: ["PlantwatchDown"]})


def test_not_recording_fires_without_a_recorder(assert_alerts, harness):
    score_readings(harness, is_recorded=False)
    assert_alerts({12: ["PlantwatchNotRecording"]})


def test_slow_fires_on_an_old_backlog(assert_alerts, harness):
    harness.publish_readings(simulate_pump("pump", 50))
    harness.run_until_caught_up()
    harness.clock.advance(-100)
    score_readings(harness)
    assert_alerts({17: ["PlantwatchSlow"]})


def test_unscored_fires_for_an_asset_without_a_model(assert_alerts, harness):
    score_readings(harness, "untrained")
    assert_alerts({32: ["PlantwatchUnscored"]})


def test_dead_letters_fires_on_invalid_messages(assert_alerts, harness):
    harness.kafka.append_message("sensors", "pump", "not JSON")
    score_readings(harness)
    assert_alerts({32: ["PlantwatchDeadLetters"]})


def test_model_old_fires_after_180_days(assert_alerts, harness):
    with harness.engine.begin() as connection:
        connection.execute(tables.models.update().values(trained_at=to_datetime(get_current_timestamp() - 181 * DAY)))
    score_readings(harness)
    assert_alerts({61: ["PlantwatchModelOld"]})


@pytest.mark.parametrize(("agent_name", "suffix"), [("scorer", "sensors"), ("recorder", "records")])
def test_stalled_and_behind_fire_while_an_agent_is_blocked(assert_alerts, deployment, agent_name, suffix):
    deployment.create_topic()
    settings = prepare_topics(load_settings(**deployment.settings))
    deployment.produce([("pump", "x")] * 100_001, suffix)
    clock = FakeClock()
    monitor = create_progress_monitor(settings, agent_name, clock)
    for _ in range(3):
        with suppress(TransientError):
            monitor.check_progress()
        clock.advance(STALL_TIMEOUT_SECONDS)
    assert_alerts({2: ["PlantwatchStalled"], 16: ["PlantwatchStalled", "PlantwatchBehind"]})


def test_not_forwarding_fires_while_the_receiver_is_down(assert_alerts, deployment):
    settings = load_settings(**deployment.settings, forward={"webhook": f"http://127.0.0.1:{find_free_port()}"})
    prepare_topics(settings)
    deployment.produce([("pump-1", msgspec.json.encode(make_live_alert("a")))], "alerts")
    with closing(Forwarder(settings, "one")) as job:
        wait_until(
            lambda: job.commit(job.process(job.poll())) or REGISTRY.get_sample_value("plantwatch_undelivered_alerts")
        )
    assert_alerts({6: ["PlantwatchNotForwarding"]})


def test_audits_behind_fires_after_two_hours(assert_alerts, sqlite_url):
    engine = database.connect(sqlite_url)
    readings = simulate_pump("pump", 2 * MAX_BATCH_WINDOW_COUNT, sample_interval=DAY)
    write_records(engine, [make_scores(readings)], now=get_current_timestamp() - DAY)
    engine.dispose()
    with closing(Auditor(load_settings(db=sqlite_url), "one", lambda: None, lambda audit: None)) as auditor:
        auditor.audit_batch()
    assert_alerts({119: [], 121: ["PlantwatchAuditsBehind"]})
