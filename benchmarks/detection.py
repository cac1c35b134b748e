"""Compare detection accuracy with standard detectors on labelled plant data: python -m benchmarks.detection [DATA]

Every detector is fitted on the history alone and scores causally. There is no point adjustment.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

from benchmarks.detection_peers import MIN_STD, PEERS, READING_FILTERS, SCORE_FILTERS, Detector, create_peer_detector
from benchmarks.plants import DATASET_NAMES, DEFAULT_DATA_DIRECTORY, LabelledAsset, load_dataset
from benchmarks.seasons import LOAD_PROFILES, inject_wear, simulate_seasons
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.messages import TIERS, Alert, Scores
from worker.monitoring.model import Model
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training import score_fitting
from worker.monitoring.training.trainer import train_model
from worker.readings import BoolArray, Float64Array, Readings, to_timestamp

type Datasets = Mapping[str, Sequence[LabelledAsset]]
type DatasetScores = Mapping[str, Sequence[Float64Array]]  # by data set, the scores of each run of each asset

HISTORY_DAY_COUNTS = (14, 30, 60, 365)


def score_readings(model: Model, readings: Readings) -> tuple[Scores, list[Alert]]:
    """Return the scores, and the alerts that raised an episode."""
    _, scores, alerts = run_step(model, AssetState(readings.asset), readings, AlertingConfig())
    assert scores
    return scores, [alert for alert in alerts if alert.event == "raised"]


def replay_alerts(model: Model, readings: Readings) -> list[tuple[int, Alert]]:
    """Return every alert with the row that caused it."""
    alerts = run_step(model, AssetState(readings.asset), readings, AlertingConfig()).alerts
    rows = np.searchsorted(readings.times, [to_timestamp(alert.time) for alert in alerts]).clip(max=len(readings) - 1)
    return list(zip(rows.tolist(), alerts, strict=True))


def get_episode_mask(alerts: list[tuple[int, Alert]], kind: str, row_count: int) -> BoolArray:
    """Return the rows at which an episode of `kind` is open. An asset has at most one at a time."""
    changes = np.zeros(row_count, np.intp)
    for row, alert in alerts:
        if alert.kind == kind:
            changes[row] += (alert.event == "raised") - (alert.event == "cleared")
    return np.cumsum(changes) > 0


def create_plantwatch_detector(method: str = "default", **weight_overrides: float) -> Detector:
    """`weight_overrides` replace the weights of the score components of `method`."""
    component_weights = {method: {**score_fitting.COMPONENT_WEIGHTS[method], **weight_overrides}}

    def score_runs(asset: LabelledAsset) -> list[Float64Array]:
        with patch.object(score_fitting, "COMPONENT_WEIGHTS", {**score_fitting.COMPONENT_WEIGHTS, **component_weights}):
            model = train_model(asset.history, TrainingConfig(method=method))
        return [np.nan_to_num(score_readings(model, run.readings)[0].score) for run in asset.runs]

    return score_runs


def compute_exact_incdgof(asset: LabelledAsset) -> list[Float64Array]:
    """Return the `incdgof` that the default model publishes for each run."""
    model = train_model(asset.history, TrainingConfig())
    return [np.nan_to_num(score_readings(model, run.readings)[0].incdgof) for run in asset.runs]


def create_ablation_detectors() -> dict[str, Detector]:
    """Return detectors with one component of the joint score removed."""
    component_names = score_fitting.COMPONENT_WEIGHTS["default"]
    return {f"without `{name}`": create_plantwatch_detector(**{name: 0.0}) for name in component_names}


def compute_ranking_metric(dataset_name: str, assets: Sequence[LabelledAsset], scores: Sequence[Float64Array]) -> float:
    """Return the mean average precision; for TEP, the detection rate at 1% false alarms on its healthy run."""
    labels = [run.is_anomalous for asset in assets for run in asset.runs]
    labelled_scores = list(zip(labels, scores, strict=True))
    if dataset_name == "tep":
        threshold = np.quantile(scores[0], 0.99)
        return float(np.mean([np.mean(run_scores[mask] > threshold) for mask, run_scores in labelled_scores[1:]]))
    return float(np.mean([average_precision_score(mask, run_scores) for mask, run_scores in labelled_scores]))


def score_datasets(detector: Detector, datasets: Datasets) -> DatasetScores:
    return {name: [scores for asset in assets for scores in detector(asset)] for name, assets in datasets.items()}


def compute_ranking_metrics(scores: DatasetScores, datasets: Datasets) -> Float64Array:
    """Return the ranking metric on each data set."""
    return np.array([compute_ranking_metric(name, assets, scores[name]) for name, assets in datasets.items()])


def evaluate_smoothing(detectors: Mapping[str, Detector], datasets: Datasets) -> dict[tuple[str, str], Float64Array]:
    """Return the ranking metrics by (reading filter, score filter). `detectors` is keyed by its reading filter."""
    metrics = {}
    for reading_filter_title, detector in detectors.items():
        scores = score_datasets(detector, datasets)
        for score_filter_title, score_filter in SCORE_FILTERS.items():
            filtered_scores = {name: list(map(score_filter, run_scores)) for name, run_scores in scores.items()}
            metrics[reading_filter_title, score_filter_title] = compute_ranking_metrics(filtered_scores, datasets)
    return metrics


def format_best_smoothing(metrics: Mapping[tuple[str, str], Float64Array]) -> list[str]:
    """Return the two filters with the highest mean metric, their metrics, and the mean metric without filters."""
    best_filters = max(metrics, key=lambda filters: metrics[filters].mean())
    return [*best_filters, *format_metrics(metrics[best_filters]), f"{metrics['none', 'none'].mean():.3f}"]


def generate_peer_rows(datasets: Datasets) -> Iterator[list[str]]:
    for title, fit in PEERS.items():
        detectors = {name: create_peer_detector(fit, filter_values) for name, filter_values in READING_FILTERS.items()}
        yield [title, *format_best_smoothing(evaluate_smoothing(detectors, datasets))]


def generate_incdgof_rows(datasets: Datasets) -> Iterator[list[str]]:
    detectors = {
        "IncDGOF alone, `--method paper`": create_plantwatch_detector("paper"),
        "IncDGOF alone, the default model's `incdgof`": compute_exact_incdgof,
    }
    for title, detector in detectors.items():
        yield [title, *format_best_smoothing(evaluate_smoothing({"none": detector}, datasets))]


def compute_alarm_metrics(assets: Sequence[LabelledAsset]) -> tuple[float, float]:
    """Return F1 and the false alarm rate, pooled over all readings, by whether an episode is open at each."""
    alarms = []
    for asset in assets:
        model = train_model(asset.history, TrainingConfig())
        alarms += [score_readings(model, run.readings)[0].alarm for run in asset.runs]
    is_alarm = np.concatenate(alarms)
    is_anomalous = np.concatenate([run.is_anomalous for asset in assets for run in asset.runs])
    f1 = 2 * (is_alarm & is_anomalous).sum() / (is_alarm.sum() + is_anomalous.sum())
    return float(f1), float(is_alarm[~is_anomalous].mean())


def count_process_episodes(asset: LabelledAsset) -> NDArray[np.int64]:
    """Return the number of process episodes in each run."""
    model = train_model(asset.history, TrainingConfig())
    alerts_by_run = [score_readings(model, run.readings)[1] for run in asset.runs]
    return np.array([sum(alert.kind == "process" for alert in alerts) for alerts in alerts_by_run])


def compute_attribution_accuracy(asset: LabelledAsset) -> float:
    """Return how often a sensor biased by ±3 standard deviations, or a near-duplicate of it, is the top sensor."""
    model = train_model(asset.history, TrainingConfig())
    bias_signs = np.repeat([0, 1, 0, -1], [160, 320, 160, 320])
    healthy = asset.runs[0].readings.select_rows(slice(len(bias_signs)))
    history = asset.history.select_columns(model.sensors)
    varying_columns = np.flatnonzero(history.std(0) > MIN_STD)
    is_duplicate = np.abs(np.corrcoef(history[:, varying_columns].T)) > 0.999
    accuracies = []
    for column, duplicate_mask in zip(varying_columns, is_duplicate, strict=True):
        values = healthy.select_columns(model.sensors).copy()
        values[:, column] += 3 * history[:, column].std() * bias_signs
        scores, _ = score_readings(model, Readings("biased", model.sensors, healthy.times, values))
        accuracies.append(np.isin(scores.top_sensor[bias_signs != 0], varying_columns[duplicate_mask]).mean())
    return float(np.mean(accuracies))


def count_peak_tiers(assets: Sequence[LabelledAsset]) -> NDArray[np.int64]:
    """Return the number of labelled faults by the highest tier reached in alarm. Index 0 counts the missed faults."""
    peak_tiers = []
    for asset in assets:
        model = train_model(asset.history, TrainingConfig())
        for run in asset.runs:
            scores, _ = score_readings(model, run.readings)
            peak_tiers += [(scores.tier * scores.alarm)[start:end].max() for start, end in run.fault_bounds]
    return np.bincount(peak_tiers, minlength=len(TIERS))


def generate_alarm_rows(datasets: Datasets) -> Iterator[tuple[str, str]]:
    for name in ("skab", "batadal", "smd"):
        f1, false_alarm_rate = compute_alarm_metrics(datasets[name])
        yield f"{name.upper()}: F1, false alarms", f"{f1:.3f}, {false_alarm_rate:.1%}"
    healthy_count, *fault_counts = count_process_episodes(datasets["tep"][0])
    detected_counts = [count for count in fault_counts if count]
    yield "TEP: episodes in the healthy run", str(healthy_count)
    yield (
        "TEP: faults that raise one, and their median episodes",
        f"{len(detected_counts)} of {len(fault_counts)}, {np.median(detected_counts):g}",
    )
    for name in ("tep", "batadal"):
        accuracy = compute_attribution_accuracy(datasets[name][0])
        yield f"{name.upper()}: a biased sensor is named first", f"{accuracy:.1%}"
    for name, assets in datasets.items():
        counts = count_peak_tiers(assets)
        tier_counts = ", ".join(f"{count} {tier}" for tier, count in zip(TIERS[1:], counts[1:], strict=True))
        yield f"{name.upper()}: faults caught, by highest tier", f"{counts[1:].sum()} of {counts.sum()}: {tier_counts}"


def evaluate_healthy_year(load_profile: str, history_days: int) -> str:
    """Return the year's false episodes for three seeds, and the mean wear from which an episode stays open."""
    false_episode_counts = []
    detection_wears = []
    for seed in range(3):
        history, year = simulate_seasons(load_profile, history_days, seed)
        model = train_model(history, TrainingConfig(context=("ambient",)))
        false_episode_counts.append(len(score_readings(model, year)[1]))
        worn_readings, wear = inject_wear(year)
        alerts = replay_alerts(model, worn_readings)
        open_mask = get_episode_mask(alerts, "process", len(wear)) | get_episode_mask(alerts, "drift", len(wear))
        detection_wears.append(wear[~open_mask].max())
    return f"{', '.join(map(str, false_episode_counts))} ({np.mean(detection_wears):.1f}σ)"


def format_metrics(metrics: Float64Array) -> list[str]:
    """Return each data set's metric, then their mean."""
    return [f"{metric:.3f}" for metric in (*metrics, metrics.mean())]


def generate_plantwatch_rows(datasets: Datasets) -> Iterator[list[str]]:
    for title, detector in {"default": create_plantwatch_detector(), **create_ablation_detectors()}.items():
        yield [title, *format_metrics(compute_ranking_metrics(score_datasets(detector, datasets), datasets))]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main(data_directory: Path = DEFAULT_DATA_DIRECTORY) -> None:
    datasets = {name: load_dataset(name, data_directory) for name in DATASET_NAMES}
    metric_headers = [*map(str.upper, DATASET_NAMES), "Mean"]
    print_table(
        ["Detector", "Reading filter", "Score filter", *metric_headers, "Mean, unsmoothed"],
        chain(generate_peer_rows(datasets), generate_incdgof_rows(datasets)),
    )
    print_table(["plantwatch's score", *metric_headers], generate_plantwatch_rows(datasets))
    print_table(["Alarms", "Result"], generate_alarm_rows(datasets))
    print_table(
        ["Load", *(f"{days} days" for days in HISTORY_DAY_COUNTS)],
        ([load, *(evaluate_healthy_year(load, days) for days in HISTORY_DAY_COUNTS)] for load in LOAD_PROFILES),
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
