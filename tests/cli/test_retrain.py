"""`plantwatch retrain`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.local_worker import LocalWorker
from worker.monitoring.backtesting.simulation import NOISE_STD, inject_fault
from worker.monitoring.config import TrainingConfig
from worker.monitoring.overrides import AssetOverrides
from worker.monitoring.training import retraining
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND, Readings, to_datetime
from worker.services.retraining import retrain_asset
from worker.store import models
from worker.store.config import RetrainingConfig

# A lower load, with a pressure and a current that the known relations do not predict.
NEW_MODE_MEANS = [666, 14.4, 2.2, 5.5, 1.43, 45.65, 50.265, 1.499]


@pytest.fixture
def local_worker(local_worker):
    local_worker.train_model()
    return local_worker


def generate_new_mode(local_worker, row_count):
    readings = local_worker.generate_readings(row_count + 200)
    readings.values[100:-100] = (
        NEW_MODE_MEANS + np.random.default_rng(readings.times[0]).normal(size=(row_count, 8)) * NOISE_STD
    )
    return readings


def add_offset(readings, sensor, size):
    return inject_fault(readings, sensor, 0, len(readings), size)


def test_healthy_asset_is_promoted_and_second_run_is_skipped(database_url):
    local_worker = LocalWorker(database_url)
    local_worker.train_model()
    local_worker.process_readings(local_worker.generate_readings(4000))
    assert local_worker.run_successfully("retrain").startswith("pump: promoted model 2")
    assert local_worker.run_retrain()["result"] == "skipped"
    assert [(row.status, row.approved_by) for row in local_worker.select_rows("models")] == [
        ("replaced", "engineer"),
        ("in use", None),
    ]
    local_worker.engine.dispose()


def test_gradual_wear_is_held_by_drift_gate(sqlite_url):
    local_worker = LocalWorker(sqlite_url, sample_interval=1200 * SECOND)
    outcomes = []
    local_worker.train_model()
    for week in range(10):
        local_worker.process_readings(add_offset(local_worker.generate_readings(504), "vibration", 0.3 * week))
        outcomes.append(local_worker.run_retrain())
    assert "promoted" in [outcome["result"] for outcome in outcomes[:4]]
    assert [outcome["result"] for outcome in outcomes[7:]] == ["held"] * 3
    assert "vibration has moved" in outcomes[7]["reason"]
    assert "since model 1," in outcomes[7]["reason"]
    assert local_worker.run_command("retrain")[0] == 3


def test_promoting_held_model_resets_drift_baseline(local_worker):
    local_worker.process_readings(add_offset(local_worker.generate_readings(4000), "vibration", 1.4))
    assert local_worker.run_retrain()["failed"] == local_worker.run_retrain()["failed"] == ["drift"]
    assert len(local_worker.select_rows("models")) == 2
    local_worker.run_successfully("models", "promote", "pump")
    local_worker.process_readings(add_offset(local_worker.generate_readings(2000), "vibration", 1.4))
    assert local_worker.run_retrain()["result"] == "promoted"


def test_candidates_after_a_rollback_are_held_until_a_person_promotes(local_worker):
    local_worker.process_readings(local_worker.generate_readings(3000))
    assert local_worker.run_retrain()["result"] == "promoted"
    local_worker.run_successfully("models", "rollback", "pump", "--by", "engineer")
    for _ in range(2):
        local_worker.process_readings(local_worker.generate_readings(500))
        assert local_worker.run_retrain()["reason"].startswith("rollback: engineer rolled back model 2")
    assert models.get_versions_in_use(local_worker.engine) == {"pump": 1}
    local_worker.run_successfully("models", "promote", "pump", 1)
    local_worker.process_readings(local_worker.generate_readings(500))
    assert local_worker.run_retrain()["result"] == "promoted"


def test_normal_label_is_trained_on_and_labelled_fault_is_still_detected(local_worker):
    local_worker.process_readings(local_worker.generate_readings(3000))
    [fault] = local_worker.process_readings(local_worker.generate_fault(200, "flow", -10))
    [mode] = local_worker.process_readings(generate_new_mode(local_worker, 500))
    local_worker.run_successfully("alerts", "label", fault.id, "fault")
    local_worker.run_successfully("alerts", "label", mode.id, "normal")
    outcome = local_worker.run_retrain()
    assert (outcome["result"], outcome["gates"][1]["detail"]) == ("promoted", "catches 1 of 1")
    assert local_worker.process_readings(generate_new_mode(local_worker, 2000)) == []
    assert [
        alert.sensors[0].name for alert in local_worker.process_readings(local_worker.generate_fault(200, "flow", -10))
    ] == ["flow"]
    assert local_worker.run_retrain()["result"] == "promoted"  # the mode labelled normal does not row_count as drift


def test_unlabelled_episode_is_excluded(local_worker):
    local_worker.process_readings(generate_new_mode(local_worker, 1500))
    local_worker.process_readings(local_worker.generate_readings(3000))
    assert local_worker.run_retrain()["result"] == "promoted"
    assert local_worker.process_readings(generate_new_mode(local_worker, 100))


def test_fault_after_normal_label_in_same_episode_is_excluded(local_worker):
    local_worker.process_readings(local_worker.generate_readings(3000))
    readings = inject_fault(generate_new_mode(local_worker, 1000), "vibration", 700, 1100, 20)
    [episode] = local_worker.process_readings(readings)
    local_worker.apply_command("labelled", episode=episode, label="normal", time=int(readings.times[600]))
    assert local_worker.run_retrain()["result"] == "promoted"
    assert local_worker.process_readings(generate_new_mode(local_worker, 300)) == []
    assert local_worker.process_readings(
        add_offset(generate_new_mode(local_worker, 300).select_rows(slice(100, 400)), "vibration", 20)
    )


def test_mode_absent_from_recent_readings_is_retained(local_worker):
    readings = local_worker.generate_readings(8000)
    local_worker.process_readings(readings.select_rows(readings.values[:, 0] > 1250))
    assert local_worker.run_retrain()["result"] == "promoted"
    assert local_worker.process_readings(local_worker.generate_readings(1000)) == []


def test_candidate_missing_labelled_fault_is_held(local_worker):
    local_worker.process_readings(local_worker.generate_readings(3000))
    [fault] = local_worker.process_readings(local_worker.generate_fault(100, "flow", -10))
    [same_fault] = local_worker.process_readings(local_worker.generate_fault(1500, "flow", -10))
    local_worker.run_successfully("alerts", "label", fault.id, "fault")
    local_worker.run_successfully("alerts", "label", same_fault.id, "normal")
    assert local_worker.run_retrain()["failed"] == ["labelled faults"]
    assert models.get_versions_in_use(local_worker.engine) == {"pump": 1}


def test_relabelling_normal_as_fault_fails_labelled_faults_gate(local_worker):
    local_worker.process_readings(local_worker.generate_readings(3000))
    [episode] = local_worker.process_readings(generate_new_mode(local_worker, 500))
    local_worker.run_successfully("alerts", "label", episode.id, "normal")
    assert local_worker.run_retrain()["result"] == "promoted"
    local_worker.run_successfully("alerts", "label", episode.id, "fault")
    assert "labelled faults" in local_worker.run_retrain()["failed"]


def test_asset_that_was_off_is_skipped(local_worker):
    models.save_model(
        local_worker.engine,
        "spare",
        train_model(local_worker.generate_readings(1000, "spare"), TrainingConfig(off="speed < 5")),
        "engineer",
    )
    idle_readings = local_worker.generate_readings(2000, "spare")
    idle_readings.values[:, 0] = 0
    local_worker.process_readings(idle_readings)
    assert local_worker.run_retrain("--asset", "spare")["result"] == "skipped"


def test_candidate_with_more_false_alarms_is_held(local_worker, monkeypatch):
    def train_oversensitive_model(*arguments, **keywords):
        model = train_model(*arguments, **keywords)
        vars(model)["threshold"] = 1.3 * model.peak_distribution.median
        return model

    monkeypatch.setattr(retraining, "train_model", train_oversensitive_model)
    local_worker.process_readings(local_worker.generate_readings(4000))
    assert local_worker.run_retrain()["failed"] == ["false alarms"]


def test_candidate_losing_a_sensor_is_held(local_worker):
    readings = local_worker.generate_readings(3000)
    readings.values[:, 2] = 3.3  # stuck
    local_worker.process_readings(readings)
    assert local_worker.run_retrain()["reason"] == "sensors: loses pressure"


def test_new_sensor_is_added_and_its_drift_is_measured(local_worker):
    def generate_with_oil_sensor(level):
        readings = local_worker.generate_readings(3000)
        oil = level + np.random.default_rng(readings.times[0]).normal(size=3000)
        return Readings("pump", (*readings.sensors, "oil"), readings.times, np.c_[readings.values, oil])

    local_worker.process_readings(generate_with_oil_sensor(50))
    assert local_worker.run_retrain()["gates"][2] == {"name": "sensors", "passed": True, "detail": "gains oil"}
    local_worker.process_readings(generate_with_oil_sensor(51.6))
    assert "oil has moved" in local_worker.run_retrain("--days", 3000 / 86_400)["reason"]


def test_asset_always_in_alarm_is_held(local_worker):
    local_worker.process_readings(add_offset(local_worker.generate_readings(2000), "flow", -20))
    exit_code, output = local_worker.run_command("retrain")
    assert exit_code == 3
    assert "outside episodes" in output


def test_concurrent_runs_store_one_model(database_url):
    local_worker = LocalWorker(database_url)
    local_worker.train_model()
    local_worker.process_readings(local_worker.generate_readings(3000))
    with ThreadPoolExecutor(3) as executor:
        futures = [
            executor.submit(retrain_asset, local_worker.engine, "pump", AssetOverrides(), {}, RetrainingConfig())
            for _ in range(3)
        ]
    assert sorted(future.result().result for future in futures) == ["promoted", "skipped", "skipped"]
    assert len(local_worker.select_rows("models")) == 2
    local_worker.engine.dispose()


def test_failing_asset_does_not_stop_others(local_worker):
    local_worker.train_model(asset="broken")
    local_worker.process_readings(local_worker.generate_readings(3000))
    with local_worker.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE models SET checksum = '' WHERE asset = 'broken'")
    exit_code, output = local_worker.run_command("retrain")
    assert exit_code == 1
    assert "model 1 is corrupt" in output
    assert "pump: promoted" in output


@pytest.mark.parametrize("sensor", [None, "flow"])
def test_relearning_lasts_until_promotion(local_worker, sensor):
    local_worker.process_readings(local_worker.generate_readings(1000))
    readings = add_offset(local_worker.generate_readings(4000), "flow", 12)
    local_worker.run_successfully(
        "assets", "relearn", "pump", "--since", to_datetime(readings.times[0]), *["--sensor", sensor] * bool(sensor)
    )
    assert local_worker.process_readings(readings) == []
    assert local_worker.run_retrain()["failed"] == ["approval"]
    assert local_worker.run_json("assets", "list")[0]["standing"] == f"learning {sensor or ''}".strip()
    local_worker.run_successfully("models", "promote", "pump")
    assert local_worker.run_json("assets", "list")[0]["standing"] == "watched"
    assert local_worker.process_readings(add_offset(local_worker.generate_readings(2000), "flow", 12)) == []
    assert local_worker.run_retrain()["result"] == "promoted"
    assert (
        local_worker.process_readings(local_worker.generate_readings(100))[0].sensors[0].name == "flow"
    )  # the old level is now the fault


def test_model_trained_before_relearn_command_does_not_end_relearning(local_worker):
    relearning_start = local_worker.select_rows("models")[0].trained_at
    local_worker.process_readings(local_worker.generate_readings(3000))
    assert local_worker.run_retrain()["result"] == "promoted"
    local_worker.apply_command(
        "relearning", time=models.load_model(local_worker.engine, "pump", 1).trained_at + 1, since=relearning_start
    )
    assert local_worker.run_json("assets", "list")[0]["standing"] == "learning"


@pytest.mark.parametrize("action", ["maintenance", "retire"])
def test_suspended_asset_is_skipped_and_its_readings_are_excluded(local_worker, action):
    local_worker.process_readings(add_offset(local_worker.generate_readings(100), "flow", -20))
    local_worker.run_successfully("assets", action, "pu*")
    assert local_worker.process_readings(generate_new_mode(local_worker, 2000)) == []
    assert local_worker.run_json("alerts", "list", "--open") == []
    assert local_worker.run_retrain()["result"] == "skipped"
    local_worker.run_successfully("assets", "resume", "pump")
    local_worker.process_readings(local_worker.generate_readings(3000))
    assert local_worker.run_retrain()["result"] == "promoted"
    assert local_worker.process_readings(generate_new_mode(local_worker, 100))
