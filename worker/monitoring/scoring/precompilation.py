"""A program that compiles the detector, the largest kernel, into the disk cache."""

import numpy as np

from worker.monitoring.model.score_parameters import ScoreParameters
from worker.monitoring.model.sensor_thresholds import SensorThresholds
from worker.monitoring.scoring.detector import run_detector
from worker.monitoring.scoring.detector_arrays import DetectorInput
from worker.monitoring.scoring.detector_parameters import DetectorParameters
from worker.monitoring.scoring.detector_state import deserialize_alarm_state, deserialize_test_states
from worker.monitoring.scoring.joint_score import create_window
from worker.readings import SECOND


def compile_detector() -> None:
    """Run the detector on no readings. Only the types of the arguments matter."""
    vector = np.empty(0)
    matrix = np.empty((0, 0))
    codes = np.empty(0, np.uint8)
    joint = ScoreParameters(np.empty((0, 0, 0)), vector, vector, vector, vector)
    parameters = DetectorParameters.create_uncalibrated(joint, SensorThresholds.create_empty(), matrix, SECOND)
    readings = DetectorInput(
        times=np.empty(0, np.int64),
        points=matrix,
        features=matrix,
        compensated_features=matrix,
        missing_mask=np.empty((0, 0), np.bool_),
        continuity=codes,
        outcomes=codes,
        inhibited_mask=np.empty(0, np.bool_),
    )
    states = (deserialize_alarm_state(b""), deserialize_test_states(b"", 0), create_window(0))
    run_detector(parameters._replace(median_score=1.0), *states, readings)


if __name__ == "__main__":
    compile_detector()
