import json
from functools import cache

import polars as pl
import pytest

from tests.support.local_worker import LocalWorker
from tests.support.records import make_alert, make_command, make_scores, select_rows, write_records
from worker.errors import InvalidInputError
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.overrides import build_action_alert
from worker.monitoring.training.trainer import train_model
from worker.readings import DAY, HOUR, get_current_timestamp, to_datetime
from worker.services.retention import RetentionResult, apply_retention
from worker.store import models, retention, tables
from worker.store.config import StorageConfig


@cache
def train_small_model(seed):
    return train_model(simulate_pump("pump", 300, seed), TrainingConfig())


def save_candidate(engine, seed=0, passed=True):
    gates = [GateResult("drift", passed, "")]
    candidate = models.CandidateModel(train_small_model(seed), gates, None, 1, "", to_datetime(START), {})
    models.save_candidate(engine, "pump", candidate, models.list_models(engine, "pump"))


def list_pruned_versions(engine):
    return [entry.version for entry in models.list_models(engine) if entry.pruned_at]


@pytest.fixture
def history_engine(engine):
    """Version 1 is approved, 2 to 10 were promoted in turn, and 11 and 12 are held. Version 2 has its own reference."""
    models.save_model(engine, "pump", train_small_model(0), "engineer")
    for version in range(2, 13):
        save_candidate(engine, seed=int(version == 2), passed=version <= 10)
    return engine


def test_default_settings_delete_no_model(history_engine):
    assert apply_retention(history_engine, StorageConfig(), get_current_timestamp() + 9999 * DAY) == RetentionResult(0)


def test_pruning_keeps_what_rollbacks_gates_and_episodes_need(history_engine):
    labelled = make_alert("cleared", "labelled", model=4, started=START - DAY, time=START - DAY)
    alerts = [
        make_alert("cleared", "old", model=2, started=START - DAY, time=START - DAY),
        make_alert("raised", "open", model=3, started=START + DAY),
        labelled,
        build_action_alert(make_command("labelled", episode=labelled, label="fault")),
        make_alert("cleared", "with readings", model=5),
    ]
    write_records(history_engine, [make_scores(simulate_pump("pump", 1))], alerts)
    retention.prune_models(history_engine, get_current_timestamp())
    assert list_pruned_versions(history_engine) == [2, 6, 11]
    assert len(select_rows(history_engine, tables.model_references)) == 1
    with pytest.raises(InvalidInputError, match="model 6 was deleted on"):
        models.promote_model(history_engine, "pump", 6, "engineer")
    assert [models.roll_back_model(history_engine, "pump", "engineer") for _ in range(7)] == [9, 8, 7, 5, 4, 3, 1]


def test_age_of_a_model_counts_from_its_last_use(history_engine):
    promoted_at = models.list_models(history_engine)[3].promoted_at
    retention.prune_models(history_engine, int(promoted_at.timestamp() * 1e6) - 1)
    assert list_pruned_versions(history_engine) == [2]


def test_old_audits_are_deleted_unless_they_have_readings_or_overlap_an_episode(database_url):
    worker = LocalWorker(database_url)
    now = get_current_timestamp()
    for hour, arrival_time in ((0, now - 99 * DAY), (0, now - 99 * DAY), (1, now - 99 * DAY), (2, now)):
        readings = simulate_pump("pump", 5, start=START + hour * HOUR)
        write_records(worker.engine, [make_scores(readings)], now=arrival_time)
        worker.audit_windows()
    write_records(worker.engine, alerts=[make_alert("cleared")])
    assert apply_retention(worker.engine, StorageConfig(keep_audit_days=2), now + DAY).audit_count == 0
    assert apply_retention(worker.engine, StorageConfig(keep_audit_days=2), now + 3 * DAY).audit_count == 2
    assert [(row.started.hour, row.revision) for row in worker.select_rows("audits")] == [(0, 2), (2, 1)]
    worker.engine.dispose()


def test_archived_audits_and_findings_keep_every_value_and_stay_if_they_cannot_be_written(database_url, tmp_path):
    worker = LocalWorker(database_url)
    worker.train_model(1000)
    worker.process_readings(inject_fault(worker.generate_readings(300), "flow", 100, 150, 40))
    worker.process_readings(worker.generate_readings(10))  # It supersedes the window's first revision.
    expected_rows = {name: worker.select_rows(name, latest=False) for name in ("audits", "findings")}
    arguments = ("db", "archive", "--older-than", "0.000001s", "--out")
    (tmp_path / "file").touch()
    assert worker.run_command(*arguments, tmp_path / "file")[0] == 2
    assert "Moved 1 audit" in worker.run_successfully(*arguments, tmp_path / "archive")
    for name, json_column in (("audits", "drift"), ("findings", "sensors")):
        rows = pl.read_parquet(tmp_path / f"archive/{name}-*.parquet").to_dicts()
        decoded_rows = [row | {json_column: json.loads(row[json_column])} for row in rows]
        assert decoded_rows == [row._asdict() for row in expected_rows[name]]
        assert {row.latest for row in worker.select_rows(name)} == {True}
    worker.engine.dispose()
