"""Data sets with labelled outliers: the tabular benchmark, the FOLOF paper's, and validation sets for the defaults."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from river.datasets import ImageSegments
from sklearn import datasets

DEFAULT_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
OUTLIER_RATIO = 0.03  # outliers per normal row, where a downsampled class provides the outliers


class LabelledDataset(NamedTuple):
    name: str
    points: np.ndarray
    is_outlier: np.ndarray


def load_tabular_datasets(data_directory: Path) -> list[LabelledDataset]:
    paths = sorted((data_directory / "tabular").glob("*.csv*"))
    tables = {path.name.split(".")[0]: _read_table(path) for path in paths}
    return [LabelledDataset(name, points, labels == "1") for name, (points, labels) in tables.items()]


def sample_paper_datasets(data_directory: Path, seed: int) -> dict[str, LabelledDataset]:
    """Sample the data sets of section 6.2.1. Wdbc's "randomly generated" outliers are uniform in each column."""
    rng = np.random.default_rng(seed)
    samples = []
    for name, file_stem, normal_classes, outlier_class, outlier_count in (
        ("Iris", "iris", ["Iris-setosa", "Iris-versicolor"], "Iris-virginica", 10),
        ("Wine", "wine", ["1", "2"], "3", 8),
        ("Yeast", "yeast", ["CYT", "NUC", "MIT"], "POX", 20),
        ("UKM", "ukm", ["High", "Middle"], "Low", 5),
        ("Seeds", "wheat-seeds", ["1", "3"], "2", 10),
    ):
        points, classes = _read_table(data_directory / "uci" / f"{file_stem}.csv")
        points = np.delete(points, 5, axis=1) if name == "Yeast" else points
        outliers = rng.permutation(points[classes == outlier_class])[:outlier_count]
        samples.append(_build_dataset(name, points[np.isin(classes, normal_classes)], outliers))
    points = _read_table(data_directory / "uci" / "wdbc.csv")[0]
    outliers = rng.uniform(points.min(axis=0), points.max(axis=0), (5, points.shape[1]))
    samples.append(_build_dataset("Wdbc", points, outliers))
    return {dataset.name: dataset for dataset in samples}


def generate_downsampled_datasets(data_directory: Path) -> Iterator[LabelledDataset]:
    """Yield classification data sets with each class in turn downsampled and labelled as the outliers."""
    rng = np.random.default_rng(0)
    segment_features, segment_classes = zip(*ImageSegments(), strict=True)
    uci_names = "iris", "phoneme", "ukm", "wheat-seeds", "yeast"
    tables = {name: _read_table(data_directory / "uci" / f"{name}.csv") for name in uci_names}
    tables["digits"] = datasets.load_digits(return_X_y=True)
    tables["segments"] = pl.DataFrame(segment_features).to_numpy().astype(float), np.array(segment_classes)
    for name, (points, classes) in tables.items():
        for outlier_class in np.unique(classes):
            inliers = points[classes != outlier_class]
            outlier_count = max(int(OUTLIER_RATIO * len(inliers)), 5)
            yield _build_dataset(name, inliers, rng.permutation(points[classes == outlier_class])[:outlier_count])


def generate_synthetic_datasets() -> Iterator[LabelledDataset]:
    """Yield three samples of each type of outlier, mostly among correlated Gaussian clusters."""
    rng = np.random.default_rng(1)

    def sample_clusters(cluster_count: int, column_count: int) -> np.ndarray:
        mixing_matrices = rng.normal(size=(cluster_count, column_count, column_count)) / column_count**0.5
        shape = (2400 // cluster_count, column_count)
        return np.vstack(
            [rng.normal(size=shape) @ matrix + rng.normal(0, 3, column_count) for matrix in mixing_matrices]
        )

    for _ in range(3):
        points = sample_clusters(4, 6)
        yield _build_dataset("scattered", points, rng.uniform(points.min(axis=0), points.max(axis=0), (70, 6)))
        points = sample_clusters(3, 10)
        yield _build_dataset("correlation violations", points, rng.permuted(points, axis=0)[:70])
        points = sample_clusters(3, 8)
        yield _build_dataset("compact group", points, points[0] + rng.normal(0, 2, 8) + rng.normal(0, 0.05, (70, 8)))
        points = rng.normal(size=(2400, 30))
        yield _build_dataset("1 of 30 columns", points, rng.normal(5 * np.eye(30)[0], size=(70, 30)))
        points = datasets.make_moons(2400, noise=0.05, random_state=int(rng.integers(1000)))[0]
        outliers = rng.uniform(points.min(axis=0) - 0.3, points.max(axis=0) + 0.3, (70, 2))
        yield _build_dataset("around two arcs", points, outliers)


def _read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the feature columns, and the last column as string labels."""
    table = pl.read_csv(path, infer_schema=False)
    return table[:, :-1].cast(pl.Float64).to_numpy(order="c"), table[:, -1].to_numpy()


def _build_dataset(name: str, inliers: np.ndarray, outliers: np.ndarray) -> LabelledDataset:
    points = np.vstack([inliers, outliers])
    return LabelledDataset(name, points, np.arange(len(points)) >= len(inliers))
