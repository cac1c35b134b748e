import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.local_worker import LocalWorker
from tests.support.records import make_alert, make_scores, write_records
from worker.monitoring.auditing.records import AuditResult
from worker.monitoring.auditing.windows import get_window_length
from worker.monitoring.backtesting.simulation import NOISE_STD, SENSORS, START, inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.messages import SensorContribution
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.readings import HOUR, SECOND, Readings, TimeRange, get_current_timestamp
from worker.services.auditing import audit_due_windows
from worker.store import blocks, leases, outbox, tables
from worker.store.audits import WindowAudit, save_audits
from worker.store.readings import load_readings

LATE_ROWS = np.arange(1000, 1060)


@pytest.fixture
def worker(database_url):
    """A LocalWorker with a model, whose next reading starts an audit window."""
    worker = LocalWorker(database_url)
    worker.train_model(3600)
    yield worker
    worker.engine.dispose()


def generate_fault_in_late_rows(worker):
    return inject_fault(worker.generate_readings(3600), "flow", LATE_ROWS[0], LATE_ROWS[-1] + 1, -25)


def record_healthy_readings(worker, count, now=None):
    write_records(worker.engine, [make_scores(worker.generate_readings(count))], now=now)


def test_fault_in_late_readings_creates_revisions_and_one_alert(worker):
    readings = generate_fault_in_late_rows(worker)
    for rows in (np.setdiff1d(np.arange(len(readings)), LATE_ROWS), LATE_ROWS[:30], LATE_ROWS[30:]):
        assert worker.process_readings(readings.select_rows(rows)) == []
    revisions = [(row.revision, row.latest, row.late, row.missed) for row in worker.select_rows("audits")]
    assert revisions == [(1, False, 0, 0), (2, False, 30, 1), (3, True, 60, 1)]
    [finding] = worker.select_rows("findings", latest=True)
    assert (finding.status, finding.top_sensor, finding.readings) == ("missed", "flow", 60)
    [(_, alert)] = outbox.list_alerts_after(worker.engine, 0)
    assert (alert.kind, alert.notice, alert.sensors[0].name) == ("audit", True, "flow")


def test_entirely_faulty_window_confirms_its_episode(worker):
    worker.process_readings(inject_fault(worker.generate_readings(3600), "flow", 0, 3600, -20))
    assert [(row.status, row.readings) for row in worker.select_rows("findings")] == [("confirmed", 3600)]
    assert [row.audit for row in worker.select_rows("episodes")] == ["confirmed"]
    assert worker.select_rows("audits")[0].drift["flow"] < -10
    assert worker.select_rows("outbox") == []


def test_episode_without_finding_gets_its_status_once_its_window_is_audited(worker):
    times = {"started": START + HOUR + 9 * SECOND, "time": START + HOUR + 20 * SECOND}
    write_records(worker.engine, alerts=[make_alert(**times), make_alert("cleared", **times)])
    worker.audit_windows()
    assert [row.audit for row in worker.select_rows("episodes")] == [None]
    worker.process_readings(worker.generate_readings(3600))
    assert [row.audit for row in worker.select_rows("episodes")] == ["no finding"]


def test_stuck_sensor_episode_creates_no_finding(worker):
    readings = worker.generate_readings(3600)
    readings.values[400:2000, 2] = readings.values[400, 2]
    assert [alert.kind for alert in worker.process_readings(readings)] == ["sensor"]
    assert worker.select_rows("findings") == []


def test_late_readings_from_maintenance_are_not_audited(worker):
    readings = generate_fault_in_late_rows(worker)
    worker.apply_command("maintenance")
    worker.process_readings(readings.select_rows(slice(LATE_ROWS[0])))
    worker.apply_command("resumed", time=START + 1)
    worker.process_readings(readings.select_rows(slice(LATE_ROWS[-1] + 1, None)))
    worker.process_readings(readings.select_rows(LATE_ROWS))
    assert worker.select_rows("findings") == []


def test_window_closes_by_event_time_or_idle_timeout(worker):
    def audit_at(now_seconds):
        summaries = audit_due_windows(worker.engine, "one", now_seconds * SECOND, idle_seconds=60)
        return [summary.reading_count for summary in summaries]

    record_healthy_readings(worker, 3700, now=0)
    assert audit_at(1) == []
    record_healthy_readings(worker, 100, now=0)
    assert [audit_at(now_seconds) for now_seconds in (1, 59, 60, 61)] == [[3600], [], [200], []]


def test_audit_with_revoked_lease_is_not_stored(worker):
    record_healthy_readings(worker, 100)
    [stale_lease] = leases.acquire_due_leases(worker.engine, "one", 0, idle_seconds=0, limit=10)
    assert leases.acquire_due_leases(worker.engine, "two", leases.LEASE_DURATION - 1, idle_seconds=0, limit=10) == []
    assert len(audit_due_windows(worker.engine, "two", leases.LEASE_DURATION, idle_seconds=0)) == 1
    assert save_audits(worker.engine, [WindowAudit(stale_lease, 100, AuditResult("pump", 100))], 0) == []
    assert len(worker.select_rows("audits")) == 1


def test_reading_that_arrives_during_an_audit_keeps_the_window_due(worker):
    record_healthy_readings(worker, 100)
    [lease] = leases.acquire_due_leases(worker.engine, "one", 0, idle_seconds=0, limit=10)
    record_healthy_readings(worker, 1)
    save_audits(worker.engine, [WindowAudit(lease, 100, AuditResult("pump", 100))], 0)
    assert [(summary.revision, summary.reading_count) for summary in worker.audit_windows()] == [(2, 101)]


def test_compaction_preserves_values_and_exclusions(worker):
    readings = worker.generate_readings(60)
    readings.values[20, 3] = np.nan
    for rows in np.split(np.arange(60), 3):
        worker.process_readings(readings.select_rows(rows))
    stored = load_readings(worker.engine, "pump")
    np.testing.assert_array_equal(stored.readings.values, readings.values)
    assert len(worker.select_rows("blocks")) == 1
    assert np.argwhere(stored.excluded_mask).tolist() == [[20, 3]]


@pytest.mark.parametrize("records", [b"\x01corrupt", b"\x03"])
def test_unreadable_window_is_stored_as_unaudited_without_blocking_others(worker, records):
    record_healthy_readings(worker, 7200)
    with worker.engine.begin() as connection:
        connection.execute(tables.blocks.update().filter_by(started=START + HOUR).values(records=records))
    assert [summary.audited_count for summary in worker.audit_windows()] == [0, 3600]


@pytest.mark.parametrize(
    "sample_interval", [SECOND // 100, SECOND // 10, SECOND, 7 * SECOND, 60 * SECOND, 900 * SECOND, HOUR]
)
def test_window_reading_count_is_bounded_at_any_sample_interval(sample_interval):
    assert 100 <= get_window_length(sample_interval) / sample_interval <= 10_000


@pytest.mark.parametrize(("has_alarm", "expected_status"), [(False, "missed"), (True, "confirmed")])
def test_anomalous_scores_confirm_a_finding_only_with_an_episode(worker, has_alarm, expected_status):
    readings = generate_fault_in_late_rows(worker)
    is_faulty = np.isin(np.arange(len(readings)), LATE_ROWS)
    scores = replace(
        make_scores(readings),
        model=1,
        sensors=SENSORS,
        score=np.where(is_faulty, 3.0, 0.5),
        alarm=is_faulty & has_alarm,
    )
    write_records(worker.engine, [scores])  # the episode's own alert is not recorded yet
    worker.audit_windows()
    assert [row.status for row in worker.select_rows("findings")] == [expected_status]
    assert len(worker.select_rows("outbox")) == (expected_status == "missed")


def record_faulty_window(worker, sensor):
    readings = inject_fault(worker.generate_readings(3600), sensor, 0, 3600, 20)
    write_records(worker.engine, [replace(make_scores(readings), model=1)])
    return [summary.finding_count for summary in worker.audit_windows()]


def test_lasting_offset_is_a_finding_only_in_its_first_window(worker):
    assert [record_faulty_window(worker, sensor) for sensor in ("flow", "flow", "vibration")] == [[1], [0], [1]]


def test_offset_of_an_open_drift_is_no_finding(worker):
    offset = 20 * float(NOISE_STD[SENSORS.index("flow")])
    sensor = SensorContribution("flow", 30 + offset, 30, 1.0, 2.0, "weak", offset=offset)
    write_records(worker.engine, alerts=[make_alert(kind="drift", sensors=(sensor,))])
    assert record_faulty_window(worker, "flow") == [0]


def test_missed_alert_names_the_sensors_of_every_finding(worker):
    readings = inject_fault(generate_fault_in_late_rows(worker), "vibration", 2000, 2010, 60)
    write_records(worker.engine, [replace(make_scores(readings), model=1)])
    worker.audit_windows()
    [(_, alert)] = outbox.list_alerts_after(worker.engine, 0)
    assert [(sensor.name, sensor.row_count) for sensor in alert.sensors] == [("vibration", 10), ("flow", 60)]


def test_unique_sensor_name_in_each_reading_is_bounded_in_memory_and_stays_stored(local_worker, monkeypatch):
    monkeypatch.setattr(blocks, "MIN_CELL_LIMIT", 0)
    readings = simulate_pump("pump", 300)
    single_rows = [
        Readings("pump", (f"new-{row}", *readings.sensors), readings.times[[row]], np.r_[1, readings.values[row]][None])
        for row in range(300)
    ]
    write_records(local_worker.engine, map(make_scores, single_rows))
    assert [summary.audited_count for summary in local_worker.audit_windows()] == [300]
    merged = load_readings(local_worker.engine, "pump").readings
    assert len(merged.sensors) == 36
    np.testing.assert_array_equal(merged.select_columns(readings.sensors), readings.values)
    assert "new-299" in load_readings(local_worker.engine, "pump", TimeRange(readings.times[-1])).readings.sensors


def test_other_workers_assets_are_audited_only_after_the_takeover_delay(database_url):
    worker = LocalWorker(database_url)
    for asset in ("local", "remote"):
        result = run_step(None, AssetState(asset), worker.generate_readings(50, asset), AlertingConfig())
        write_records(worker.engine, [result.scores])
    for delay, expected_asset in ((0, "local"), (leases.TAKEOVER_DELAY, "remote")):
        summaries = audit_due_windows(worker.engine, "one", get_current_timestamp() + delay, 0, local_assets={"local"})
        assert [summary.asset for summary in summaries] == [expected_asset]
    worker.engine.dispose()
