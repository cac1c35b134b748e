"""The FOLOF paper's Tables 6 to 11, and an ablation of our defaults: python -m benchmarks.papers.folof [DATA]

The paper does not say which rows it sampled as outliers, so each figure is a mean over several samples.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cluster import DBSCAN
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import scale

from benchmarks.papers import folof_defaults
from benchmarks.papers.folof_datasets import DEFAULT_DATA_DIRECTORY, LabelledDataset, sample_paper_datasets
from benchmarks.papers.folof_defaults import ScoreFunction, print_table, score_isolation_forest
from detectors import FOLOF, measures

SAMPLE_COUNT = 10
K = 5
# Pruning accuracy of FCM and DBSCAN, then their candidate counts. The other tables have the same row order.
PUBLISHED_PRUNING = frozendict(
    Iris=(1, 0.85, 29, 35),
    Wine=(0.9, 0.9, 47, 52),
    Yeast=(1, 0.9, 472, 530),
    UKM=(1, 1, 81, 90),
    Seeds=(0.9, 0.8, 54, 68),
    Wdbc=(1, 0.9, 102, 125),
)
# FOLOF and LOF.
PUBLISHED_PRECISION = [(0.9, 0.6), (0.75, 0.625), (0.9, 0.75), (0.8, 0.8), (0.9, 0.7), (0.8, 0.6)]
# FOLOF, LOF and Isolation Forest.
PUBLISHED_AUC = [
    (0.9545, 0.7873, 0.9256),
    (0.8978, 0.7781, 0.8801),
    (0.9896, 0.8532, 0.9254),
    (0.8789, 0.8511, 0.8412),
    (0.9654, 0.8735, 0.9463),
    (0.8951, 0.8423, 0.8856),
]
# CH, Dunn, I and S before outlier removal, then after.
PUBLISHED_INDICES = [
    (512.642, 0.451, 21.203, 124.695, 548.865, 0.604, 20.930, 101.740),
    (50.390, 0.214, 4.963, 144.688, 50.647, 0.218, 5.295, 122.652),
    (194.378, 0.024, 0.013, 2.759, 189.394, 0.025, 0.013, 2.862),
    (92.189, 0.069, 0.076, 6.226, 92.560, 0.069, 0.079, 6.190),
    (155.975, 0.059, 9.097, 5.362, 172.956, 0.067, 7.964, 5.763),
    (232.061, 0.024, 4.298, 4.535, 276.768, 276.768, 4.328, 4.856),
]
METHODS = frozendict(
    {
        "As published": lambda points: FOLOF.paper().fit(points).decision_scores_,
        "LOF": lambda points: -LocalOutlierFactor(K).fit(scale(points)).negative_outlier_factor_,
        "Isolation Forest": score_isolation_forest,
        "Default": lambda points: FOLOF().fit(points).decision_scores_,
    }
)


def find_dbscan_candidates(points: np.ndarray, target_count: int) -> np.ndarray:
    """Return DBSCAN's noise rows at the radius that gives about `target_count` of them. The paper gives no radius."""
    scaled_points = scale(points)
    k_distances = np.unique(NearestNeighbors(n_neighbors=K).fit(scaled_points).kneighbors(scaled_points)[0][:, -1])
    radii = np.quantile(k_distances[k_distances > 0], np.linspace(0, 1, 21))
    noise_sets = [np.flatnonzero(DBSCAN(radius, min_samples=K).fit_predict(scaled_points) < 0) for radius in radii]
    return min(noise_sets, key=lambda rows: abs(len(rows) - target_count))


def evaluate_pruning(dataset: LabelledDataset) -> list[float]:
    """Return the pruning accuracy of three methods, then their candidate counts."""
    candidate_sets = [
        FOLOF.paper().fit(dataset.points).candidates_,
        find_dbscan_candidates(dataset.points, PUBLISHED_PRUNING[dataset.name][3]),
        FOLOF().fit(dataset.points).candidates_,
    ]
    accuracies = [measures.pruning_accuracy(dataset.is_outlier, candidates) for candidates in candidate_sets]
    return [*accuracies, *map(len, candidate_sets)]


def evaluate_ranking(score_points: ScoreFunction, dataset: LabelledDataset) -> list[float]:
    """Return precision, AUC and CPU milliseconds."""
    start_time = time.process_time()
    scores = score_points(dataset.points)
    milliseconds = 1000 * (time.process_time() - start_time)
    return [measures.precision(dataset.is_outlier, scores), measures.auc(dataset.is_outlier, scores), milliseconds]


def evaluate_clustering(dataset: LabelledDataset) -> list[float]:
    """Return the validity indices before, then after, removing the detected outliers and clustering again."""
    detector = FOLOF.paper().fit(dataset.points)
    inlier_rows = np.delete(np.arange(len(dataset.points)), detector.top(dataset.is_outlier.sum()).rows)
    refitted = FOLOF.paper(clusters=len(detector.centres_)).fit(dataset.points[inlier_rows])
    scaled_points = scale(dataset.points)
    return [
        *measures.indices(scaled_points, detector.clusters_),
        *measures.indices(scaled_points[inlier_rows], refitted.clusters_),
    ]


def format_comparison(measured: np.ndarray, published: tuple[float, ...], format_spec: str) -> list[str]:
    """Format the measured values, each followed by its published value in brackets if there is one."""
    return [
        f"{value:{format_spec}}" + (f" ({published[index]:{format_spec}})" if index < len(published) else "")
        for index, value in enumerate(measured)
    ]


def format_index_changes(measured: np.ndarray, published: tuple[float, ...]) -> list[str]:
    return [
        f"{measured[index]:.3g} to {measured[index + 4]:.3g} ({published[index]:.3g} to {published[index + 4]:.3g})"
        for index in range(4)
    ]


def print_dataset_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    print_table(title, ["Set", *columns], [[name, *row] for name, row in zip(PUBLISHED_PRUNING, rows, strict=True)])


def main(data_directory: Path = DEFAULT_DATA_DIRECTORY) -> None:
    samples = [sample_paper_datasets(data_directory, seed) for seed in range(SAMPLE_COUNT)]

    def average_samples(evaluate: Callable[[LabelledDataset], list[float]]) -> list[np.ndarray]:
        return [np.mean([evaluate(datasets[name]) for datasets in samples], axis=0) for name in PUBLISHED_PRUNING]

    print(f"FOLOF: means of {SAMPLE_COUNT} samples, with the paper's figures in brackets.")
    print("Not run: the Speech set, which we lack; PMLDOF, BLDOD and PEHS, for which we know no public code.")
    pruning_methods = ["As published", "DBSCAN", "Default"]
    pruning_results = list(zip(average_samples(evaluate_pruning), PUBLISHED_PRUNING.values(), strict=True))
    rows = [format_comparison(measured[:3], published[:2], ".2f") for measured, published in pruning_results]
    print_dataset_table("Table 6: pruning accuracy", pruning_methods, rows)
    rows = [format_comparison(measured[3:], published[2:], ".0f") for measured, published in pruning_results]
    print_dataset_table("Table 7: rows left after pruning", pruning_methods, rows)

    FOLOF().fit(samples[0]["Iris"].points)  # compile the kernels before timing
    ranking_results = [average_samples(partial(evaluate_ranking, score_points)) for score_points in METHODS.values()]
    precisions, aucs, durations = np.stack(ranking_results, axis=1).transpose(2, 0, 1)
    rows = [format_comparison(*pair, ".2f") for pair in zip(precisions, PUBLISHED_PRECISION, strict=True)]
    print_dataset_table("Table 8: precision (the noise factor is 1 minus this)", list(METHODS), rows)
    rows = [format_comparison(measured, (), ".1f") for measured in durations]
    print_dataset_table("Table 8: CPU milliseconds", list(METHODS), rows)

    rows = list(map(format_index_changes, average_samples(evaluate_clustering), PUBLISHED_INDICES, strict=True))
    print_dataset_table("Table 9: cluster indices before and after removal", ["CH", "Dunn", "I", "S"], rows)
    rows = [format_comparison(*pair, ".3f") for pair in zip(aucs, PUBLISHED_AUC, strict=True)]
    print_dataset_table("Table 10: AUC", list(METHODS), rows)

    method_aucs = dict(zip(METHODS, aucs.T, strict=True))
    rows = []
    for variant in ("As published", "Default"):
        for baseline in ("LOF", "Isolation Forest"):
            result = measures.wilcoxon(method_aucs[variant], method_aucs[baseline])
            rows.append([f"{variant} against {baseline}", *(f"{value:.3g}" for value in result)])
    title = "Table 11: Wilcoxon's test on those (28, 0 and 0.0156 on seven sets)"
    print_table(title, ["Methods", "R+", "R-", "p"], rows)
    folof_defaults.main(data_directory)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
