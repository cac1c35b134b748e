"""Regression bounds for the default alarms on long recordings from real plants."""

import numpy as np

from benchmarks.field import FieldMetrics, evaluate_asset, load_field_assets
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model


def test_field_recordings_are_rarely_in_alarm_and_their_faults_are_detected(shared_directory):
    metrics = [
        evaluate_asset(train_model(asset.history, TrainingConfig()), asset, copy_count=1)
        for asset in load_field_assets(shared_directory / "data")
    ]
    mean = FieldMetrics(*np.nanmean(metrics, axis=0))
    assert mean.alarm_fraction <= 0.03
    assert max(asset.alarm_fraction for asset in metrics) <= 0.08
    assert mean.flagged_fraction <= 0.2
    assert mean.pages_per_month <= 3.0
    assert mean.injected_recall >= 0.45
    assert mean.labelled_recall >= 0.8
