import numpy as np

from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.sensor_thresholds import SensorThresholds
from worker.monitoring.scoring.detector import run_detector
from worker.monitoring.scoring.detector_parameters import DetectorParameters
from worker.monitoring.scoring.detector_state import deserialize_alarm_state, deserialize_test_states
from worker.monitoring.scoring.joint_score import create_window
from worker.monitoring.training.cross_validation import cross_validate
from worker.monitoring.training.history import prepare_history
from worker.monitoring.training.joint_components import JointInput, compute_components, compute_raw_scores
from worker.monitoring.training.scaled_history import scale_history
from worker.monitoring.training.score_fitting import fit_score_parameters, select_detector_input


def test_components_and_scores_equal_those_of_the_detector():
    config = TrainingConfig(reference_rows=256)
    readings = simulate_pump("pump", 600)
    readings.values[np.random.default_rng(0).random(readings.values.shape) < 0.03] = np.nan
    history = prepare_history(readings, config, (), {})
    scaled_history = scale_history(history, config)
    out_of_fold = cross_validate(history, scaled_history)
    parameters, _ = fit_score_parameters(out_of_fold, scaled_history, "default")
    detector_parameters = DetectorParameters.create_uncalibrated(
        parameters, SensorThresholds.create_empty(), scaled_history.projection.precision, history.sample_interval
    )
    expected, _ = run_detector(
        detector_parameters._replace(joint_threshold=1e6),
        deserialize_alarm_state(b""),
        deserialize_test_states(b"", 0),
        create_window(history.monitored_count),
        select_detector_input(out_of_fold, scaled_history, slice(None)),
    )

    components = compute_components(
        parameters, JointInput(out_of_fold.features, out_of_fold.missing_mask, out_of_fold.continuity)
    )
    np.testing.assert_allclose(components, expected.components, rtol=1e-9)
    np.testing.assert_allclose(compute_raw_scores(components, parameters.weights), 1e6 * expected.scores, rtol=1e-9)
