"""Accuracy of the default settings on public plant data."""

import numpy as np
import pytest

from benchmarks.detection import (
    compute_alarm_metrics,
    compute_attribution_accuracy,
    compute_ranking_metrics,
    count_process_episodes,
    create_plantwatch_detector,
    score_datasets,
    score_readings,
)
from benchmarks.plants import DATASET_NAMES, load_dataset
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import to_timestamp

BEST_UNSMOOTHED_PEER_METRICS = (0.646, 0.800, 0.416, 0.776)  # in the order of DATASET_NAMES
MIN_MEAN_METRIC = 0.75  # the best smoothed peer has 0.743


@pytest.fixture(scope="module")
def datasets(shared_directory):
    return {name: load_dataset(name, shared_directory / "data") for name in DATASET_NAMES}


def test_ranking_exceeds_unsmoothed_peers_on_every_dataset_and_smoothed_peers_on_average(datasets):
    metrics = compute_ranking_metrics(score_datasets(create_plantwatch_detector(), datasets), datasets)
    assert np.all(metrics > BEST_UNSMOOTHED_PEER_METRICS), metrics
    assert metrics.mean() >= MIN_MEAN_METRIC


def test_skab_f1_and_false_alarm_rate_meet_targets(datasets):
    f1, false_alarm_rate = compute_alarm_metrics(datasets["skab"])
    assert f1 >= 0.8
    assert false_alarm_rate <= 0.13


def test_tep_faults_raise_median_of_at_most_two_episodes(datasets):
    healthy_episode_count, *fault_episode_counts = count_process_episodes(datasets["tep"][0])
    detected_episode_counts = [count for count in fault_episode_counts if count]
    assert healthy_episode_count <= 1
    assert len(detected_episode_counts) >= 18
    assert np.median(detected_episode_counts) <= 2


def test_tep_cooling_water_fault_is_raised_within_five_rows_and_attributed(datasets):
    history, runs = datasets["tep"][0]
    _, alerts = score_readings(train_model(history, TrainingConfig()), runs[4].readings)
    assert to_timestamp(alerts[0].time) in runs[4].readings.times[160:165]
    assert alerts[0].sensors[0].name in ("XMV_10", "XMEAS_9")


@pytest.mark.parametrize("name", ["tep", "batadal"])
def test_biased_sensor_is_ranked_first(datasets, name):
    assert compute_attribution_accuracy(datasets[name][0]) >= 0.95
