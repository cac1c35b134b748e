"""The database, model file and state of each release load, and scoring resumes from them."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.records import select_rows
from worker.inputs.assembly import flush_rows
from worker.inputs.config import AssemblyConfig
from worker.monitoring.config import AlertingConfig
from worker.monitoring.model.serialization import serialize_model
from worker.monitoring.scoring.step import run_step
from worker.readings import Readings
from worker.services.model_files import read_model_file
from worker.store import actions, models, tables
from worker.store.readings import load_readings
from worker.stream.state_records import AssetCheckpoint, PartitionLedger, decode_state_record


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda directory: directory.name)
def source_directory(request):
    return request.param


@pytest.fixture
def checkpoint(stored_directory):
    return decode_state_record((stored_directory / "asset.msgpack").read_bytes(), AssetCheckpoint, "state")


def test_database_loads_readings_findings_episodes_and_overrides(stored_engine):
    assert len(load_readings(stored_engine, "pump").readings) == 200
    assert [row.top_sensor for row in select_rows(stored_engine, tables.findings)] == ["flow"]
    assert [(row.kind, row.ended) for row in select_rows(stored_engine, tables.episodes)] == [("process", None)]
    assert actions.load_overrides(stored_engine).get_asset_overrides("pump").budget == 2


def test_stored_and_exported_models_resume_from_stored_state(stored_directory, stored_engine, checkpoint):
    expected = json.loads((stored_directory / "next.json").read_text())
    readings = Readings("pump", tuple(expected["sensors"]), np.array(expected["times"]), np.array(expected["values"]))
    _, exported_model = read_model_file(stored_directory / "model.json")
    for model in (models.load_model_in_use(stored_engine, "pump"), exported_model):
        _, scores, alerts = run_step(model, checkpoint.state, readings, AlertingConfig())
        assert scores.score.tolist() == pytest.approx(expected["scores"])
        assert scores.alarm.all()
        assert alerts == []


def test_pending_samples_are_restored(checkpoint):
    _, rows = flush_rows(checkpoint.assembly, AssemblyConfig())
    assert rows.values.tolist() == [[1.5, 2.5]]


def test_ledger_is_restored(stored_directory):
    ledger = decode_state_record((stored_directory / "ledger.msgpack").read_bytes(), PartitionLedger, "state")
    assert ledger.next_command_offset == 3
    assert ledger.outbox_cursor == (2, "abc")
    assert [alert.kind for alert in ledger.open_alerts] == ["input"]


def test_compressing_stored_models_loses_nothing(stored_engine):
    expected = serialize_model(models.load_model_in_use(stored_engine, "pump"))
    assert [models.compress_stored_models(stored_engine) for _ in range(2)] == [1, 0]
    assert serialize_model(models.load_model_in_use(stored_engine, "pump")) == expected
