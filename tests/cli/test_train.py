"""`plantwatch train`."""

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.readings import SECOND
from worker.store import models


@pytest.fixture(autouse=True)
def use_small_references(monkeypatch):
    monkeypatch.setenv("PLANTWATCH_TRAINING__REFERENCE_ROWS", "512")


def write_export(directory, *histories, **columns):
    tables = [
        pl.DataFrame(readings.values, list(readings.sensors)).with_columns(
            time=pl.Series(readings.times).cast(pl.Datetime("us")), asset=pl.lit(readings.asset), **columns
        )
        for readings in histories
    ]
    pl.concat(tables).write_csv(directory / "history.csv")
    return directory / "history.csv"


def rescale_readings(readings):
    return replace(readings, values=readings.values * 3 + 10)


def test_later_model_is_held_unless_promoted(local_worker, tmp_path):
    file = write_export(tmp_path, simulate_pump("pump", 1000))
    assert "Model 1 is in use" in local_worker.run_successfully("train", file, "--asset", "a b")
    assert "models promote 'a b' 2" in local_worker.run_successfully("train", file, "--asset", "a b")
    assert models.get_versions_in_use(local_worker.engine) == {"a b": 1}
    local_worker.run_successfully("train", file, "--asset", "a b", "--promote", "--by", "engineer")
    assert [(row.status, row.approved_by) for row in local_worker.select_rows("models")][1:] == [
        ("held", None),
        ("in use", "engineer"),
    ]


def test_options_override_settings_and_select_time_range(local_worker, tmp_path):
    time_arguments = [
        "--from",
        "2026-01-01 00:10",
        "--until",
        "2026-01-01 00:40",
        "--exclude",
        "2026-01-01 00:20..2026-01-01 00:25",
    ]
    local_worker.run_successfully(
        "train",
        write_export(tmp_path, simulate_pump("pump", 3600)),
        "--budget",
        4,
        "--context",
        "speed",
        *time_arguments,
    )
    model = models.load_model(local_worker.engine, "pump", 1)
    assert (model.training_config.budget, model.training_config.reference_rows, model.context_sensors) == (
        4,
        512,
        ("speed",),
    )
    assert (model.first_time, model.last_time, model.report.usable_row_count) == (
        START + 600 * SECOND,
        START + 2399 * SECOND,
        1499,
    )


def test_rows_labelled_faulty_are_excluded(local_worker, tmp_path):
    local_worker.run_successfully(
        "train", write_export(tmp_path, simulate_pump("pump", 1000), anomaly=pl.Series(np.arange(1000) // 700))
    )
    assert models.load_model(local_worker.engine, "pump", 1).report.usable_row_count == 700


def test_untrainable_asset_does_not_stop_others(local_worker, tmp_path):
    exit_code, output = local_worker.run_command(
        "train", write_export(tmp_path, simulate_pump("a", 5), simulate_pump("b", 1000))
    )
    assert (exit_code, models.get_versions_in_use(local_worker.engine)) == (2, {"b": 1})
    assert "a has too little history" in output


def test_train_without_file_uses_stored_readings(local_worker):
    for asset in ("pump-1", "pump-2"):
        local_worker.process_readings(local_worker.generate_readings(3000, asset))
    assert [outcome["result"] for outcome in local_worker.run_json("retrain")] == ["skipped"] * 2
    local_worker.run_successfully("train")
    assert [
        alert.sensors[0].name
        for alert in local_worker.process_readings(local_worker.generate_fault(100, "flow", -10, "pump-2"))
    ] == ["flow"]


def test_stored_episodes_are_excluded(local_worker):
    local_worker.train_model()
    local_worker.process_readings(inject_fault(local_worker.generate_readings(4000), "flow", 2000, 4000, -10))
    local_worker.run_successfully("train", "--asset", "pump", "--promote")
    assert models.load_model(local_worker.engine, "pump", 2).report.usable_row_count < 2000


def test_fleet_shares_reference_with_per_asset_scaling(local_worker, tmp_path):
    dissimilar_readings = local_worker.generate_readings(2000, "pump-odd")
    dissimilar_readings.values[:, 1] = np.random.default_rng(0).permutation(dissimilar_readings.values[:, 1])
    histories = (
        rescale_readings(local_worker.generate_readings(2000, "pump-big")),
        local_worker.generate_readings(4000, "pump-1"),
        dissimilar_readings,
        local_worker.generate_readings(1000, "fan"),
    )
    assert "pump-odd gets a model of its own" in local_worker.run_successfully(
        "train", write_export(tmp_path, *histories), "--asset", "pump-*", "--fleet"
    )
    assert {row.asset: row.fleet for row in local_worker.select_rows("models")} == {
        "pump-1": "pump-*",
        "pump-big": "pump-*",
        "pump-odd": None,
    }
    fleet_model, adapted_model = (models.load_model(local_worker.engine, asset, 1) for asset in ("pump-1", "pump-big"))
    np.testing.assert_array_equal(fleet_model.reference.points, adapted_model.reference.points)
    assert fleet_model.threshold != adapted_model.threshold
    assert local_worker.process_readings(rescale_readings(local_worker.generate_readings(1000, "pump-big"))) == []
    assert (
        local_worker.process_readings(rescale_readings(local_worker.generate_fault(100, "flow", -10, "pump-big")))[0]
        .sensors[0]
        .name
        == "flow"
    )


def test_retrain_adds_only_similar_new_asset_to_fleet(local_worker, tmp_path):
    local_worker.run_successfully(
        "train", write_export(tmp_path, local_worker.generate_readings(4000, "pump-1")), "--asset", "pump-*", "--fleet"
    )
    dissimilar_readings = local_worker.generate_readings(2000, "pump-3")
    dissimilar_readings.values[:, 1] = np.random.default_rng(0).permutation(dissimilar_readings.values[:, 1])
    for readings in (
        rescale_readings(local_worker.generate_readings(2000, "pump-2")),
        dissimilar_readings,
        local_worker.generate_readings(2000, "fan"),
    ):
        local_worker.process_readings(readings)
    results = {outcome["asset"]: outcome["result"] for outcome in local_worker.run_json("retrain")}
    assert results == {"fan": "skipped", "pump-1": "skipped", "pump-2": "promoted", "pump-3": "held"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "give a FILE"),
        (["--fleet"], "needs a pattern"),
        (["--exclude", "2026-01-02"], "give two dates"),
        (["--exclude", "2026-01-02..2026-01-01"], "must end after"),
        (["--budget", "0"], "greater than 0"),
    ],
)
def test_invalid_arguments_print_one_line_with_a_hint(local_worker, arguments, expected_message):
    exit_code, output = local_worker.run_command("train", *arguments)
    assert (exit_code, output.count("\n")) == (2, 1)
    assert expected_message in output


def test_empty_time_range_error_gives_file_time_bounds(local_worker, tmp_path):
    exit_code, output = local_worker.run_command(
        "train", write_export(tmp_path, simulate_pump("pump", 100)), "--until", "2020-01-01"
    )
    assert exit_code == 2
    assert "the file runs from 2026-01-01 00:00:00 to 2026-01-01 00:01:39 UTC" in output
