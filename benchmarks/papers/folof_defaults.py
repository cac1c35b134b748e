"""Compare FOLOF's defaults with other detectors, and ablate them: python -m benchmarks.papers.folof_defaults [DATA]"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import scale

from benchmarks.papers.folof_datasets import (
    DEFAULT_DATA_DIRECTORY,
    LabelledDataset,
    generate_downsampled_datasets,
    generate_synthetic_datasets,
    load_tabular_datasets,
)
from detectors import FOLOF
from detectors.measures import auc

type ScoreFunction = Callable[[np.ndarray], np.ndarray]

# Description -> the parameters that the step sets to their defaults. Steps are cumulative.
ABLATION_STEPS = frozendict(
    {
        "As published": [],
        "Neighbours from the whole batch": ["window"],
        "k is a fifth of the rows": ["k"],
        "Small means under a tenth": ["small"],
        "m falls as columns are added": ["m"],
        "The score is graded by DOF": ["graded"],
        "Clusters have covariances": ["shape"],
        "Fitted on a sample": ["sample"],
    }
)


def score_isolation_forest(points: np.ndarray) -> np.ndarray:
    return -IsolationForest(random_state=0).fit(points).score_samples(points)


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def compute_aucs(datasets: list[LabelledDataset], score_points: ScoreFunction) -> dict[str, float]:
    """Return the AUC by data set name, averaged over the data sets that share a name."""
    aucs_by_name: dict[str, list[float]] = {}
    for dataset in datasets:
        aucs_by_name.setdefault(dataset.name, []).append(auc(dataset.is_outlier, score_points(dataset.points)))
    return {name: float(np.mean(aucs)) for name, aucs in aucs_by_name.items()}


def main(data_directory: Path = DEFAULT_DATA_DIRECTORY) -> None:
    groups = {
        "Benchmark": load_tabular_datasets(data_directory),
        "Downsampled classes": list(generate_downsampled_datasets(data_directory)),
        "Synthetic": list(generate_synthetic_datasets()),
    }
    methods: dict[str, ScoreFunction] = {
        "Default": lambda points: FOLOF().fit(points).decision_scores_,
        "As published": lambda points: FOLOF.paper().fit(points).decision_scores_,
        "Isolation Forest": score_isolation_forest,
        "LOF, k = 20": lambda points: -LocalOutlierFactor().fit(scale(points)).negative_outlier_factor_,
    }
    for group_name, datasets in groups.items():
        method_aucs = [compute_aucs(datasets, score_points) for score_points in methods.values()]
        rows = [[name, *(f"{aucs[name]:.3f}" for aucs in method_aucs)] for name in method_aucs[0]]
        rows.append(["**Mean**", *(f"**{np.mean([*aucs.values()]):.3f}**" for aucs in method_aucs)])
        print_table(f"{group_name}: AUC", ["Set", *methods], rows)

    def format_mean_aucs(score_points: ScoreFunction) -> list[str]:
        return [f"{np.mean([*compute_aucs(datasets, score_points).values()]):.3f}" for datasets in groups.values()]

    detector = FOLOF.paper()
    defaults = FOLOF().get_params()
    rows = []
    for description, names in ABLATION_STEPS.items():
        detector.set_params(**{name: defaults[name] for name in names})
        assignments = ", ".join(f"`{name}={defaults[name]}`" for name in names)
        rows.append([description, assignments, *format_mean_aucs(lambda points: detector.fit(points).decision_scores_)])
    assert detector.get_params() == defaults
    rows.append(["The default's DOF alone", "", *format_mean_aucs(lambda points: FOLOF().fit(points).dof_)])
    rows.append(["Its weighted LOF alone", "", *format_mean_aucs(lambda points: FOLOF(T=0).fit(points).factors_)])
    print_table("Ablation: mean AUC", ["Step", "Parameter", *groups], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
