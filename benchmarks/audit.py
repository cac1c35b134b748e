"""Measure audit findings on public plant data and simulated healthy plants: python -m benchmarks.audit [DATA]

Each run is audited twice: in the worker's windows against a model of its history, and as one window without a model.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.plants import (
    DATASET_NAMES,
    DEFAULT_DATA_DIRECTORY,
    LabelledAsset,
    LabelledRun,
    load_asset,
    load_dataset,
)
from tests.support.healthy_plants import GENERATORS, make_readings
from worker.monitoring.auditing.audit import audit_window
from worker.monitoring.auditing.records import Finding, WindowContext
from worker.monitoring.auditing.windows import get_window_length, list_preceding_windows
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model import Model
from worker.monitoring.training.trainer import train_model
from worker.readings import Readings, TimeRange

HISTORY_ROW_COUNTS = (1000, 3000, 12_000)
WINDOW_ROW_COUNT = 3600
MODELS_PER_PLANT = 4
WINDOWS_PER_MODEL = 25


def iterate_findings(readings: Readings, model: Model | None) -> Iterator[Finding]:
    if not model:
        yield from audit_window(readings, None).findings
        return
    length = get_window_length(model.sample_interval)
    for start in np.unique(readings.times // length * length).tolist():
        window_range = TimeRange(start, start + length)
        context = WindowContext([*map(readings.select_range, list_preceding_windows(window_range))])
        yield from audit_window(readings.select_range(window_range), model, lambda _: context).findings  # noqa: B023


def count_findings(run: LabelledRun, model: Model | None) -> Counter[str]:
    """Return the findings by tier, and the faults and healthy rows that they cover."""
    counts = Counter[str]()
    is_in_finding = np.zeros(len(run.readings), np.bool_)
    for finding in iterate_findings(run.readings, model):
        is_in_finding[TimeRange.from_inclusive(finding.started, finding.ended).find_slice(run.readings.times)] = True
        counts[finding.tier] += 1
    is_healthy = ~run.is_anomalous & ~np.isnan(run.readings.values).all(axis=1)
    counts.update(
        faults=len(run.fault_bounds),
        detected_faults=sum(int(is_in_finding[start:end].any()) for start, end in run.fault_bounds),
        healthy_rows=int(is_healthy.sum()),
        false_positive_rows=int((is_in_finding & is_healthy).sum()),
    )
    return counts


def print_dataset_rows(name: str, assets: list[LabelledAsset]) -> None:
    counts_by_baseline = {"a model": Counter[str](), "its own rows": Counter[str]()}
    for asset in assets:
        model = train_model(asset.history, TrainingConfig())
        for run in asset.runs:
            counts_by_baseline["a model"].update(count_findings(run, model))
            counts_by_baseline["its own rows"].update(count_findings(run, None))
    for baseline, counts in counts_by_baseline.items():
        detected = f"{counts['detected_faults']} of {counts['faults']}" if counts["faults"] else "no labels"
        false_positive_rate = counts["false_positive_rows"] / counts["healthy_rows"]
        tiers = f"{counts['weak']}, {counts['ordinary']}, {counts['strong']}"
        print(f"| {name} | {baseline} | {detected} | {false_positive_rate:.1%} | {tiers} |", flush=True)


def count_windows_with_findings(plant: str, history_row_count: int | None) -> int:
    """Count the healthy windows of `plant` that have a finding. Without a history they are their own baseline."""
    generate_values = GENERATORS[plant]
    count = 0
    for seed in range(MODELS_PER_PLANT):
        rng = np.random.default_rng([seed, 1])
        model = None
        if history_row_count:
            model = train_model(make_readings(generate_values(rng, history_row_count)), TrainingConfig())
        for _ in range(WINDOWS_PER_MODEL):
            count += bool(audit_window(make_readings(generate_values(rng, WINDOW_ROW_COUNT)), model).findings)
    return count


def main(data_directory: Path = DEFAULT_DATA_DIRECTORY) -> None:
    print("| Set | Baseline | Faults with a finding | Healthy rows inside findings | Weak, ordinary, strong |")
    print("|---|---|---|---|---|")
    for name in DATASET_NAMES:
        print_dataset_rows(name.upper(), load_dataset(name, data_directory))
    for directory in sorted((data_directory / "field").iterdir()):
        print_dataset_rows(directory.name, [load_asset(directory)])
    print(f"\nHealthy windows with a finding, of {MODELS_PER_PLANT * WINDOWS_PER_MODEL}, by rows of history:\n")
    print(f"| Plant | {' | '.join(f'{count:,}' for count in HISTORY_ROW_COUNTS)} | No model |")
    print("|---|---|---|---|---|")
    for plant in GENERATORS:
        counts = [count_windows_with_findings(plant, row_count) for row_count in (*HISTORY_ROW_COUNTS, None)]
        print(f"| {plant} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
