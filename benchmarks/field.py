"""Measure the default alarms on long recordings from real plants: python -m benchmarks.field [DATA]

Each recording is scored as it is, and again with faults added to single sensors.
"""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.detection import get_episode_mask, print_table, replay_alerts
from benchmarks.plants import DEFAULT_DATA_DIRECTORY, LabelledAsset, LabelledRun, load_asset
from worker.monitoring.config import TrainingConfig
from worker.monitoring.messages import Alert
from worker.monitoring.model import Model
from worker.monitoring.training.trainer import train_model
from worker.readings import DAY, Float64Array, Readings

MARGIN_SCALES = (0.7, 0.85, 1.0, 1.2, 1.5)  # the candidates of the leave-one-out selection
COPY_COUNT = 4  # of each recording, with faults
MAX_FAULTS_PER_COPY = 16
MIN_FAULT_SPACING = 800  # rows
MIN_LEVEL_COUNT = 30  # a sensor with fewer distinct values gets no fault
# A step, a ramp, an oscillation and a burst, in standard deviations of the sensor's history.
FAULT_SHAPES = (np.full(60, 2.0), np.linspace(0, 3, 200), 2 * np.sin(np.arange(60)), np.full(8, 4.0))


class FieldMetrics(NamedTuple):
    alarm_fraction: float  # of the healthy readings
    flagged_fraction: float
    pages_per_month: float  # of healthy time
    alerts_per_month: float
    injected_recall: float
    labelled_recall: float  # NaN without labels


TARGETS = FieldMetrics(0.03, 0.15, 1.5, 3.0, 0.65, 0.8)
IS_UPPER_BOUND = np.array([True, True, True, True, False, False])
HEADERS = ("In alarm", "Flagged", "Pages a month", "Alerts a month", "Injected faults", "Labelled faults")


class InjectedFault(NamedTuple):
    sensor: str
    start_row: int
    end_row: int


def inject_faults(history: Readings, run: LabelledRun, seed: int) -> tuple[Readings, list[InjectedFault]]:
    """Return a copy of `run` with evenly spread faults, in healthy rows at which the chosen sensor has values."""
    generator = np.random.default_rng(seed)
    values = run.readings.values.copy()
    columns = [index for index, column in enumerate(history.values.T) if len(np.unique(column)) >= MIN_LEVEL_COUNT]
    spacing = max(MIN_FAULT_SPACING, len(values) // MAX_FAULTS_PER_COPY)
    faults = []
    for index in range(len(values) // spacing):
        shape = FAULT_SHAPES[(index + seed) % len(FAULT_SHAPES)]
        start_row = index * spacing + int(generator.integers(spacing // 2, spacing - len(shape)))
        rows = slice(start_row, start_row + len(shape))
        column = generator.choice(columns)
        if not run.is_anomalous[rows].any() and np.isfinite(values[rows, column]).mean() > 0.9:
            values[rows, column] += generator.choice([-1, 1]) * np.nanstd(history.values[:, column]) * shape
            faults.append(InjectedFault(history.sensors[column], rows.start, rows.stop))
    return copy.replace(run.readings, values=values), faults


def is_fault_named(alerts: list[tuple[int, Alert]], fault: InjectedFault) -> bool:
    return any(
        fault.start_row <= row <= fault.end_row and alert.sensors[0].name == fault.sensor
        for row, alert in alerts
        if alert.kind == "process" and alert.event != "cleared"
    )


def evaluate_asset(model: Model, asset: LabelledAsset, copy_count: int = COPY_COUNT) -> FieldMetrics:
    [run] = asset.runs
    alerts = replay_alerts(model, run.readings)
    healthy_mask = ~run.is_anomalous & np.isfinite(run.readings.values).any(1)
    months = healthy_mask.sum() * model.sample_interval / (30 * DAY)
    notifications = [(row, alert) for row, alert in alerts if alert.event != "cleared" and alert.kind != "silence"]
    false_alerts = [alert for row, alert in notifications if not run.is_anomalous[row]]
    detection_rows = np.array([row for row, alert in notifications if alert.kind in ("process", "drift")])
    labelled_results = [((detection_rows >= start) & (detection_rows <= end)).any() for start, end in run.fault_bounds]
    injected_results = []
    for seed in range(copy_count):
        readings, faults = inject_faults(asset.history, run, seed)
        faulty_alerts = replay_alerts(model, readings)
        injected_results += [
            is_fault_named(faulty_alerts, fault) for fault in faults if not is_fault_named(alerts, fault)
        ]
    alarm_mask = get_episode_mask(alerts, "process", len(run.readings))
    drift_mask = get_episode_mask(alerts, "drift", len(run.readings))
    page_count = sum(alert.event == "raised" and alert.kind in ("process", "sensor") for alert in false_alerts)
    return FieldMetrics(
        alarm_fraction=alarm_mask[healthy_mask].mean(),
        flagged_fraction=(alarm_mask | drift_mask)[healthy_mask].mean(),
        pages_per_month=page_count / months,
        alerts_per_month=len(false_alerts) / months,
        injected_recall=float(np.mean(injected_results)),
        labelled_recall=float(np.mean(labelled_results)) if labelled_results else np.nan,
    )


def load_field_assets(data_directory: Path) -> list[LabelledAsset]:
    return [load_asset(directory) for directory in sorted((data_directory / "field").iterdir())]


def scale_margins(model: Model, scale: float) -> Model:
    thresholds = model.sensor_thresholds
    return copy.replace(model, sensor_thresholds=thresholds._replace(margins=thresholds.margins * scale))


def select_by_leave_one_out(metrics: Float64Array) -> Iterator[Float64Array]:
    """For each asset of `metrics` (candidates, assets, metrics), yield its row of the best candidate on the others."""
    for asset_index in range(metrics.shape[1]):
        log_ratios = np.log(np.nanmean(np.delete(metrics, asset_index, axis=1), axis=1) / TARGETS)
        shortfalls = np.maximum(np.where(IS_UPPER_BOUND, log_ratios, -log_ratios), 0).sum(1)
        yield metrics[shortfalls.argmin(), asset_index]


def format_row(title: str, values: Float64Array) -> list[str]:
    formats = (".1%", ".1%", ".1f", ".1f", ".0%", ".0%")
    return [title, *("" if np.isnan(value) else f"{value:{spec}}" for value, spec in zip(values, formats, strict=True))]


def main(data_directory: Path = DEFAULT_DATA_DIRECTORY) -> None:
    assets = load_field_assets(data_directory)
    models = [train_model(asset.history, TrainingConfig()) for asset in assets]
    metrics = np.array(
        [
            [evaluate_asset(scale_margins(model, scale), asset) for model, asset in zip(models, assets, strict=True)]
            for scale in MARGIN_SCALES
        ]
    )
    default_metrics = metrics[MARGIN_SCALES.index(1.0)]
    rows = [format_row(asset.history.asset, row) for asset, row in zip(assets, default_metrics, strict=True)]
    rows.append(format_row("Mean", np.nanmean(default_metrics, axis=0)))
    held_out_metrics = np.nanmean(list(select_by_leave_one_out(metrics)), axis=0)
    rows.append(format_row("Mean, with margins chosen on the other assets", held_out_metrics))
    print_table(["Asset", *HEADERS], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
