import joblib

from worker.inputs.tags import TagTable
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.serialization import serialize_model
from worker.services import training_tasks
from worker.services.histories import AssetHistory
from worker.services.training_tasks import TrainedAsset, create_task, run_tasks


def train_fleet(row_counts):
    histories = [AssetHistory(simulate_pump(f"pump-{seed}", count, seed)) for seed, count in enumerate(row_counts)]
    tasks = (create_task(history, TrainingConfig(reference_rows=512), TagTable()) for history in histories)
    return [
        (result.asset, result.shares_reference, result.events, result.model.profile, serialize_model(result.model)[1])
        if isinstance(result, TrainedAsset)
        else (result.asset, None)
        for result in run_tasks(tasks, len(histories), share_reference=True)
    ]


def test_worker_processes_give_the_same_results_in_order(monkeypatch):
    row_counts = (5, 1000, 1000, 5, 1000)
    expected = train_fleet(row_counts)
    assert [result[1] for result in expected] == [None, True, True, None, True]
    monkeypatch.setattr(training_tasks, "MIN_ASSETS_PER_PROCESS", 2)
    monkeypatch.setattr(training_tasks, "MAX_PENDING_RESULTS_PER_PROCESS", 1)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    assert train_fleet(row_counts) == expected
