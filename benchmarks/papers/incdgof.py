"""The IncDGOF paper's Table 3, and its sweeps of k, α and SS (Figures 2 to 4).

Each data set is randomly subsampled to the paper's size. The training rows are normal, and the test rows arrive after
them. The paper's top lists are longer than its test sets, so all rows are ranked. Incremental LOF and COF end with
the static algorithms' factors, so they are computed by scikit-learn and PyOD on the whole set.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pyod.models.cof import COF
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import StandardScaler, minmax_scale, scale

from detectors import IncDGOF
from detectors.incdgof.reference import compute_measures, fit_reference
from detectors.measures import auc, precision, rank_power, recall

K_VALUES = (2, 3, 5, 10, 15, 20, 30, 40, 50)  # PyOD's COF rejects 1


class PaperExperiment(NamedTuple):
    relative_path: str
    normal_class: object  # a value of the last column
    outlier_class: object
    row_count: int
    training_row_count: int
    outlier_count: int
    k: int
    sample_count: int
    published_aucs: tuple[float, float, float]  # IncLOF, IncCOF and IncDGOF


EXPERIMENTS = frozendict(
    Wine=PaperExperiment("uci/wine.csv", 2, 1, 81, 65, 10, 4, 20, (0.68, 0.83, 0.84)),
    Ionosphere=PaperExperiment("uci/ionosphere.csv", "g", "b", 245, 196, 20, 12, 20, (0.88, 0.94, 0.98)),
    Phoneme=PaperExperiment("uci/phoneme.csv", 0, 1, 500, 400, 50, 25, 20, (0.59, 0.59, 0.87)),
    Vowel=PaperExperiment("tabular/vowels.csv.gz", 0, 1, 1456, 1167, 50, 73, 10, (0.74, 0.86, 0.98)),
    Smtp=PaperExperiment("tabular/smtp.csv.gz", 0, 1, 5000, 4000, 30, 250, 2, (0.87, 0.78, 0.92)),
)


class ExperimentSample(NamedTuple):
    points: np.ndarray  # standardized by the training rows, which come first
    labels: np.ndarray
    training_row_count: int
    unscaled_points: np.ndarray

    @property
    def training_points(self) -> np.ndarray:
        return self.points[: self.training_row_count]

    @property
    def test_points(self) -> np.ndarray:
        return self.points[self.training_row_count :]


def draw_sample(table: pd.DataFrame, experiment: PaperExperiment, seed: int) -> ExperimentSample:
    rng = np.random.default_rng(seed)
    values = table.iloc[:, :-1].to_numpy(float)
    classes = table.iloc[:, -1]
    inlier_count = experiment.row_count - experiment.outlier_count
    inliers = rng.permutation(values[classes == experiment.normal_class])[:inlier_count]
    outliers = rng.permutation(values[classes == experiment.outlier_class])[: experiment.outlier_count]
    points = np.vstack([inliers, outliers])
    scaled_points = StandardScaler().fit(points[: experiment.training_row_count]).transform(points)
    labels = np.arange(len(points)) >= len(inliers)
    return ExperimentSample(scaled_points, labels, experiment.training_row_count, points)


def score_incdgof(sample: ExperimentSample, k: int, **parameters: float) -> np.ndarray:
    detector = IncDGOF(k, **parameters).fit(sample.training_points)
    return np.append(detector.decision_scores_, detector.decision_function(sample.test_points))


def score_novelty_lof(sample: ExperimentSample, k: int) -> np.ndarray:
    """Score with LOF under IncDGOF's protocol: test rows are compared only with the training rows."""
    lof = LocalOutlierFactor(k, novelty=True).fit(sample.training_points)
    return -np.append(lof.negative_outlier_factor_, lof.score_samples(sample.test_points))


METHODS = frozendict(
    {
        "IncLOF": lambda sample, k: -LocalOutlierFactor(k).fit(sample.points).negative_outlier_factor_,
        "IncCOF": lambda sample, k: COF(n_neighbors=k).fit(sample.points).decision_scores_,
        "IncDGOF": score_incdgof,
        "LOF, novelty mode": score_novelty_lof,
    }
)


def print_header(title: str, *columns: object) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_table_3(samples_by_name: dict[str, list[ExperimentSample]]) -> None:
    multiples = range(1, 5)
    top_columns = [f"Pr, Re, RP in the top {multiple} × outliers" for multiple in multiples]
    print_header("Table 3, as means over the samples", "Set", "Method", "AUC published", "AUC", "Range", *top_columns)
    for name, experiment in EXPERIMENTS.items():
        labels = samples_by_name[name][0].labels
        top_counts = [multiple * experiment.outlier_count for multiple in multiples]
        published_aucs = (*experiment.published_aucs, "")
        for (method_name, score_sample), published_auc in zip(METHODS.items(), published_aucs, strict=True):
            sample_scores = [score_sample(sample, experiment.k) for sample in samples_by_name[name]]
            aucs = [auc(labels, scores) for scores in sample_scores]
            cells = [
                ", ".join(
                    f"{np.mean([metric(labels, scores, top_count) for scores in sample_scores]):.2f}"
                    for metric in (precision, recall, rank_power)
                )
                for top_count in top_counts
            ]
            print_row(name, method_name, published_auc, np.mean(aucs), f"{min(aucs):.2f} to {max(aucs):.2f}", *cells)


def compute_test_only_auc(sample: ExperimentSample, k: int) -> float:
    return auc(sample.labels[sample.training_row_count :], score_incdgof(sample, k)[sample.training_row_count :])


def compute_prescaled_auc(sample: ExperimentSample, points: np.ndarray, k: int) -> float:
    """Return IncDGOF's AUC on `points`, without further scaling."""
    reference = fit_reference(points[: sample.training_row_count], k)
    return auc(sample.labels, compute_measures(reference, points).incdgof)


def print_alternative_protocols(samples_by_name: dict[str, list[ExperimentSample]]) -> None:
    protocols: dict[str, Callable[[ExperimentSample, int], float]] = {
        "Only test rows are ranked": compute_test_only_auc,
        "Test rows are kept": lambda sample, k: auc(sample.labels, IncDGOF(k).fit(sample.points).decision_scores_),
        "No scaling": lambda sample, k: compute_prescaled_auc(sample, sample.unscaled_points, k),
        "Columns scaled from 0 to 1": lambda sample, k: compute_prescaled_auc(
            sample, minmax_scale(sample.unscaled_points), k
        ),
        "Each row scaled by its own mean and variance": lambda sample, k: compute_prescaled_auc(
            sample, scale(sample.unscaled_points, axis=1), k
        ),
        "Test rows scaled by their own mean and variance": lambda sample, k: compute_prescaled_auc(
            sample, np.vstack([sample.training_points, scale(sample.unscaled_points[sample.training_row_count :])]), k
        ),
    }
    print_header("IncDGOF's AUC under other interpretations of the protocol", "Protocol", *EXPERIMENTS)
    for description, compute_auc in protocols.items():
        mean_aucs = [
            np.mean([compute_auc(sample, EXPERIMENTS[name].k) for sample in samples])
            for name, samples in samples_by_name.items()
        ]
        print_row(description, *mean_aucs)


def sweep_k(
    samples: list[ExperimentSample], score_sample: Callable[..., np.ndarray], **parameters: float
) -> list[float]:
    """Return the mean AUC for each of K_VALUES."""
    return [
        np.mean([auc(sample.labels, score_sample(sample, k, **parameters)) for sample in samples]) for k in K_VALUES
    ]


def main(data_directory: Path) -> None:
    samples_by_name = {}
    for name, experiment in EXPERIMENTS.items():
        table = pd.read_csv(data_directory / experiment.relative_path)
        samples_by_name[name] = [draw_sample(table, experiment, seed) for seed in range(experiment.sample_count)]
    sample_counts = ", ".join(f"{name} {len(samples)}" for name, samples in samples_by_name.items())
    print(f"## IncDGOF\n\nSamples of each set: {sample_counts}")
    with warnings.catch_warnings(action="ignore"):  # the baselines warn about duplicate rows
        print_table_3(samples_by_name)
        print_alternative_protocols(samples_by_name)
        print_header("Figure 2: AUC by k, over the first quarter of the samples", "Set", "Method", *K_VALUES)
        for name, samples in samples_by_name.items():
            for method_name, score_sample in METHODS.items():
                print_row(name, method_name, *sweep_k(samples[: max(1, len(samples) // 4)], score_sample))
    for figure, parameter, values in ((3, "alpha", (0.1, 0.3, 0.5, 0.7, 0.9)), (4, "scales", (1, 2, 3, 4, 5))):
        print_header(f"Figure {figure}: IncDGOF's AUC by {parameter} and k", "Set", parameter, *K_VALUES)
        for name in ("Ionosphere", "Vowel"):
            for value in values:
                print_row(name, str(value), *sweep_k(samples_by_name[name], score_incdgof, **{parameter: value}))
