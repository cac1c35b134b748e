"""`plantwatch alerts accept`, from the drift alert to the retrained model."""

import numpy as np
import pytest

from tests.support.local_worker import LocalWorker
from worker.monitoring.backtesting.simulation import NOISE_STD, SENSORS
from worker.readings import SECOND
from worker.store import models

OFFSET = 8  # noise standard deviations


@pytest.fixture
def worker(sqlite_url):
    worker = LocalWorker(sqlite_url, sample_interval=300 * SECOND)
    worker.train_model()
    process_offsets(worker, 2000)
    return worker


def process_offsets(worker, row_count, **offsets):
    """Process readings with an offset, or an array of offsets, on some sensors. Returns the `raised` alerts."""
    readings = worker.generate_readings(row_count)
    for sensor, offset in offsets.items():
        readings.values[:, SENSORS.index(sensor)] += offset * NOISE_STD[SENSORS.index(sensor)]
    return worker.process_readings(readings)


def accept_open_drift(worker, *arguments):
    [drift] = worker.run_json("alerts", "list", "--open", "--kind", "drift")
    worker.run_successfully("alerts", "accept", drift["id"], *arguments)


def get_learnt_offsets(worker):
    [entry] = models.list_models(worker.engine, status="in use")
    return {sensor: offset / NOISE_STD[SENSORS.index(sensor)] for sensor, offset in entry.accepted_offsets.items()}


@pytest.mark.parametrize(("ramp_row_count", "later_row_count"), [(0, 1), (1500, 1500)])
def test_accepted_drift_is_learnt(worker, ramp_row_count, later_row_count):
    process_offsets(worker, 2000, vibration=np.minimum(OFFSET, OFFSET * np.arange(1, 2001) / max(ramp_row_count, 1)))
    accept_open_drift(worker)
    assert process_offsets(worker, later_row_count, vibration=OFFSET) == []
    assert worker.run_json("alerts", "list", "--open") == []
    assert worker.run_retrain()["reason"] == "it passed every gate"
    assert get_learnt_offsets(worker) == {"vibration": pytest.approx(OFFSET, abs=0.5)}

    assert process_offsets(worker, 1000, vibration=OFFSET) == []
    assert worker.run_retrain()["reason"] == "it passed every gate"
    assert get_learnt_offsets(worker) == {}
    worker.states.clear()  # the model alone must now tell the levels apart
    assert process_offsets(worker, 300, vibration=OFFSET) == []
    assert process_offsets(worker, 100)[0].sensors[0].name == "vibration"


def test_unaccepted_drift_is_not_learnt(worker):
    process_offsets(worker, 3000, vibration=OFFSET)
    assert worker.run_retrain()["result"] == "promoted"
    process_offsets(worker, 500, vibration=OFFSET)
    assert [episode["kind"] for episode in worker.run_json("alerts", "list", "--open")] == ["drift"]
    worker.states.clear()
    assert process_offsets(worker, 100, vibration=OFFSET)[0].sensors[0].name == "vibration"


@pytest.mark.parametrize("later_offsets", [{"vibration": OFFSET + 1.8}, {"vibration": OFFSET, "flow": 1.8}])
def test_wear_beyond_an_accepted_drift_is_held(worker, later_offsets):
    process_offsets(worker, 1000, vibration=OFFSET)
    accept_open_drift(worker)
    process_offsets(worker, 100, vibration=OFFSET)
    assert worker.run_retrain()["result"] == "promoted"
    process_offsets(worker, 4000, **later_offsets)
    assert worker.run_retrain("--days", 13)["result"] == "held"


def test_accepting_one_sensor_leaves_the_other_drifting(worker):
    process_offsets(worker, 1000, vibration=OFFSET, flow=-OFFSET)
    accept_open_drift(worker, "--sensor", "flow")
    process_offsets(worker, 500, vibration=OFFSET, flow=-OFFSET)
    assert worker.run_retrain()["result"] == "promoted"
    assert get_learnt_offsets(worker) == {"flow": pytest.approx(-OFFSET, abs=0.7)}
    worker.states.clear()
    [alert] = process_offsets(worker, 100, vibration=OFFSET, flow=-OFFSET)
    assert [sensor.name for sensor in alert.sensors] == ["vibration"]
