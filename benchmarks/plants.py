"""Loaders for the public plant data sets, as healthy histories and labelled runs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from worker.readings import BoolArray, IndexArray, Readings

DEFAULT_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
DATASET_NAMES = ("batadal", "skab", "smd", "tep")


class LabelledRun(NamedTuple):
    name: str
    readings: Readings
    is_anomalous: BoolArray  # (rows,)

    @property
    def fault_bounds(self) -> IndexArray:
        """The start row and the exclusive end row of each labelled fault, shape (faults, 2)."""
        return np.flatnonzero(np.diff(self.is_anomalous, prepend=False, append=False)).reshape(-1, 2)


class LabelledAsset(NamedTuple):
    history: Readings
    runs: list[LabelledRun]


def load_dataset(name: str, data_directory: Path = DEFAULT_DATA_DIRECTORY) -> list[LabelledAsset]:
    """Return the assets of the data set `name`, one of DATASET_NAMES."""
    return [load_asset(directory) for directory in sorted((data_directory / "plant" / name).iterdir())]


def load_asset(asset_directory: Path) -> LabelledAsset:
    """Return an asset's history and runs. A run without a labels file is presumed healthy."""
    runs = []
    for path in sorted(asset_directory.glob("*.csv.gz")):
        run_name = path.name.removesuffix(".csv.gz")
        if run_name == "train" or run_name.endswith(".labels"):
            continue
        readings = _read_readings(path)
        is_anomalous = np.zeros(len(readings), np.bool_)
        if (labels_path := asset_directory / f"{run_name}.labels.csv.gz").exists():
            is_anomalous = (pl.read_csv(labels_path, infer_schema=False)["anomaly"] == "1").to_numpy()
        runs.append(LabelledRun(run_name, readings, is_anomalous))
    return LabelledAsset(_read_readings(asset_directory / "train.csv.gz"), runs)


def _read_readings(path: Path) -> Readings:
    table = pl.read_csv(path, infer_schema=False)
    times = table["time"].str.to_datetime("%Y-%m-%dT%H:%M:%SZ").dt.epoch("us").to_numpy()
    values = table.drop("time").cast(pl.Float64)
    return Readings(path.parent.name, tuple(values.columns), times, values.to_numpy(order="c"))
