"""`plantwatch models`."""

import json

import pytest

from tests.support.local_worker import LocalWorker
from worker.monitoring.backtesting.simulation import inject_fault
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.store import models, tables


@pytest.fixture
def local_worker(local_worker):
    local_worker.train_model(1000)
    local_worker.train_model(1000)
    return local_worker


def get_statuses(local_worker):
    return [entry["status"] for entry in local_worker.run_json("models", "list")]


def test_rollback_reverses_promotions_in_order(database_url):
    local_worker = LocalWorker(database_url)
    for _ in range(3):
        local_worker.train_model(300)
    local_worker.run_successfully("models", "promote", "pump", 2)
    local_worker.run_successfully("models", "promote", "pump")
    assert get_statuses(local_worker) == ["replaced", "replaced", "in use"]
    local_worker.run_successfully("models", "rollback", "pump")
    local_worker.run_successfully("models", "rollback", "pump", "--by", "operator")
    assert get_statuses(local_worker) == ["in use", "rolled back", "rolled back"]
    assert local_worker.run_json("models", "show", "pump")["promoted_by"] == "operator"
    assert local_worker.run_command("models", "rollback", "pump")[0] == 2
    local_worker.engine.dispose()


def test_diff_reports_changed_setting_and_shifted_sensor(local_worker):
    shifted_readings = inject_fault(local_worker.generate_readings(1000), "suction", 0, 1000, 4)
    models.save_model(
        local_worker.engine,
        "pump",
        train_model(shifted_readings, TrainingConfig(budget=3, reference_rows=512)),
        "engineer",
    )
    comparison = local_worker.run_json("models", "diff", "pump")
    assert {"what": "budget", "old": 1, "new": 3} in comparison["changes"]
    assert next(iter(comparison["drift"])) == "suction"
    local_worker.run_successfully("models", "promote", "pump")
    assert local_worker.run_json("models", "diff", "pump")["drift"] == comparison["drift"]


def test_import_restores_exported_model(local_worker, tmp_path):
    local_worker.run_successfully("models", "export", "pump", tmp_path / "model.json", "--version", 2)
    assert "Model 1 is in use" in local_worker.run_successfully(
        "models", "import", tmp_path / "model.json", "--asset", "twin"
    )
    assert (
        local_worker.select_rows("models", asset="twin")[0].checksum
        == local_worker.select_rows("models", version=2)[0].checksum
    )


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        (lambda text: text[: len(text) // 2], "not a complete file"),
        (lambda text: "[" * 100_000, "not a complete file"),
        (lambda text: text.replace('"budget":1', '"budget":2'), "checksum"),
        (lambda text: json.dumps({"plantwatch_model": 2}), "newer plantwatch"),
    ],
)
def test_import_rejects_corrupt_file(local_worker, tmp_path, corrupt_text, expected_message):
    file = tmp_path / "model.json"
    local_worker.run_successfully("models", "export", "pump", file)
    file.write_text(corrupt_text(file.read_text()))
    exit_code, output = local_worker.run_command("models", "import", file)
    assert exit_code == 2
    assert expected_message in output
    assert len(local_worker.select_rows("models")) == 2


@pytest.mark.parametrize("expected_message", ["corrupt", "newer plantwatch"])
def test_unloadable_model_is_rejected_and_previous_version_is_used(local_worker, expected_message):
    local_worker.run_successfully("models", "promote", "pump", 2)
    [row] = local_worker.select_rows("models", version=2)
    meta = row.meta | {"format": 99}
    corrupt_columns = (
        {"arrays": row.arrays[::-1]}
        if expected_message == "corrupt"
        else {"meta": meta, "checksum": models.compute_checksum(meta, row.arrays)}
    )
    with local_worker.engine.begin() as connection:
        connection.execute(tables.models.update().filter_by(version=2), corrupt_columns)
    assert models.load_model_in_use(local_worker.engine, "pump").version == 1
    local_worker.run_successfully("models", "rollback", "pump")
    exit_code, output = local_worker.run_command("models", "promote", "pump", 2)
    assert exit_code == 2
    assert "pump: model 2" in output
    assert expected_message in output
    assert models.get_versions_in_use(local_worker.engine) == {"pump": 1}


def test_list_escapes_markup_and_control_characters(local_worker):
    local_worker.train_model(300, "[red]\x1b[2J")
    assert "[red]\\x1b[2J" in local_worker.run_successfully("models", "list")
