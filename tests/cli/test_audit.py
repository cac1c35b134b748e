"""`plantwatch audit`."""

import csv

import polars as pl
import pytest

from tests.support.local_worker import LocalWorker
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump

FAULTY_READINGS = inject_fault(
    inject_fault(simulate_pump("pump", 2000), "flow", 300, 320, -12), "vibration", 1200, 1201, 80
)


@pytest.fixture
def local_worker(sqlite_url):
    return LocalWorker(sqlite_url)


def to_data_frame(readings):
    times = pl.Series("time", readings.times, pl.Datetime("us", "UTC"))
    return pl.DataFrame(readings.values, list(readings.sensors)).insert_column(0, times)


def write_export(directory, table):
    table.write_csv(directory / "pump.csv")
    return directory / "pump.csv"


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_file_audit_prints_findings_and_writes_self_contained_report(local_worker, tmp_path):
    output = local_worker.run_successfully(
        "audit", write_export(tmp_path, to_data_frame(FAULTY_READINGS)), "--out", tmp_path / "out"
    )
    findings = read_csv_rows(tmp_path / "out" / "findings.csv")
    report = (tmp_path / "out" / "report.html").read_text()
    assert [(row["started"], row["rows"], row["top_sensor"], row["tier"]) for row in findings] == [
        ("2026-01-01T00:20:00Z", "1", "vibration", "strong"),
        ("2026-01-01T00:05:00Z", "20", "flow", "weak"),
    ]
    assert all(row["summary"] in output and row["summary"] in report for row in findings)
    assert all(part in report for part in ("Elbow curve", "Pruning", "Tier map", "badge strong"))
    assert not any(reference in report for reference in (" src=", "url(", 'href="http'))
    assert [
        (row["sensor"], row["started"], row["rows"]) for row in read_csv_rows(tmp_path / "out" / "finding_sensors.csv")
    ] == [(row["top_sensor"], row["started"], row["rows"]) for row in findings]
    assert sum(float(row["factor"]) > 1 for row in read_csv_rows(tmp_path / "out" / "factors.csv")) == 21


def test_range_without_findings_replaces_earlier_findings(local_worker, tmp_path):
    command = ("audit", write_export(tmp_path, to_data_frame(FAULTY_READINGS)), "--out", tmp_path)
    local_worker.run_successfully(*command)
    assert "No finding in 840 rows" in local_worker.run_successfully(
        *command, "--from", "2026-01-01 00:06", "--until", "2026-01-01 00:20"
    )
    assert read_csv_rows(tmp_path / "findings.csv") == []


def test_names_are_escaped_and_short_asset_is_reported_unaudited(local_worker, tmp_path):
    table = to_data_frame(FAULTY_READINGS).rename({"vibration": "<script>"})
    fleet = pl.concat([table.with_columns(asset=pl.lit("=1+1")), table.head(5).with_columns(asset=pl.lit("short"))])
    output = local_worker.run_successfully("audit", write_export(tmp_path, fleet), "--out", tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert {row["asset"] for name in ("findings.csv", "factors.csv") for row in read_csv_rows(tmp_path / name)} == {
        "'=1+1"
    }
    assert "<script>" not in report
    assert "not audited" in report
    assert "short: 5 of 5 rows not audited" in output


def test_invalid_arguments_are_rejected_with_a_hint(local_worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("worker.services.file_auditing.MAX_VALUES_PER_ASSET", 10_000)
    file = write_export(tmp_path, to_data_frame(FAULTY_READINGS))
    (tmp_path / "findings.csv").write_text("mine")
    for arguments, expected_message in (
        ((), "give a FILE"),
        ((file,), "--from and --until"),
        ((file, "--until", "2026-01-01 00:00:10"), "at least 30 rows"),
        ((file, "--out", file), "give a directory"),
        (("findings.csv", "--out", "."), "another --out"),
        (("--asset", "nobody"), "no readings of nobody"),
    ):
        exit_code, output = local_worker.run_command("audit", *arguments)
        assert exit_code == 2, output
        assert expected_message in output
    assert not (tmp_path / "audit").exists()


def test_stored_audit_adds_revision_and_reports_drift(local_worker, tmp_path):
    local_worker.train_model(3600)
    local_worker.process_readings(local_worker.generate_fault(50, "flow", 20))
    [window] = local_worker.run_json("audit", "--asset", "pump")
    assert (window["revision"], window["findings"], window["missed"]) == (2, 1, 0)
    local_worker.run_successfully("audit", "--asset", "pump", "--out", tmp_path)
    assert [row["top_sensor"] for row in read_csv_rows(tmp_path / "findings.csv")] == ["flow"]
    assert "Drift from the model" in (tmp_path / "report.html").read_text()


def test_stored_audit_excludes_the_window_that_starts_at_until(local_worker, tmp_path):
    local_worker.train_model(3600)
    local_worker.process_readings(local_worker.generate_readings(7200))
    command = ("audit", "--asset", "pump", "--until", "2026-01-01 02:00", "--out", tmp_path)
    local_worker.run_successfully(*command)
    assert [row.revision for row in local_worker.select_rows("audits")] == [1, 1, 2]
    assert read_csv_rows(tmp_path / "factors.csv")[-1]["time"] == "2026-01-01T01:59:59Z"
