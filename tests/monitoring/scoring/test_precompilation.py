from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.scoring.detector import detect_spans
from worker.monitoring.scoring.precompilation import compile_detector
from worker.monitoring.training.trainer import train_model


def test_compiles_the_signature_that_training_uses():
    train_model(simulate_pump("pump", 200), TrainingConfig())
    expected_signatures = detect_spans.signatures
    compile_detector()
    assert detect_spans.signatures == expected_signatures
