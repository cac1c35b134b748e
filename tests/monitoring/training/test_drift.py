import numpy as np
import pytest

from worker.monitoring.backtesting.simulation import SENSORS, inject_fault, simulate_pump
from worker.monitoring.training.drift import measure_drift

OLD_READINGS = simulate_pump("a", 4000)
NEW_READINGS = simulate_pump("a", 4000, 1)
VIBRATION_COLUMN = SENSORS.index("vibration")
HIGH_DUTY_MASK = np.arange(4000) // 500 % 2 == 1


def test_change_in_mode_proportions_is_not_drift():
    assert measure_drift(OLD_READINGS.values, NEW_READINGS.values[HIGH_DUTY_MASK]).max() < 0.5


def test_drift_in_one_mode_is_measured_in_full():
    biased_values = inject_fault(NEW_READINGS, "vibration", 0, 4000, 2).values
    drifts = measure_drift(OLD_READINGS.values, np.where(HIGH_DUTY_MASK[:, None], biased_values, NEW_READINGS.values))
    assert drifts.argmax() == VIBRATION_COLUMN
    assert drifts[VIBRATION_COLUMN] == pytest.approx(2, abs=0.5)
