"""Time `plantwatch train` on a large CSV, and pandas with scikit-learn's LOF: python -m benchmarks.large_file [MB]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.processes import PLANTWATCH_COMMAND, measure_command

SENSORS = [f"sensor_{index}" for index in range(8)]
LATENT_FACTOR_COUNT = 3
CHUNK_ROW_COUNT = 50_000

# It fits as many reference rows, but calibrates no threshold and stores nothing.
PEER_SCRIPT = """
import sys
import pandas as pd
from sklearn.neighbors import LocalOutlierFactor

frame = pd.read_csv(sys.argv[1], parse_dates=["time"])
frame = frame.pivot(index="time", columns="tag", values="value") if "tag" in frame else frame.set_index("time")
LocalOutlierFactor(20, novelty=True).fit((frame.sample(4096) - frame.mean()) / frame.std())
"""


def write_export(path: Path, min_bytes: int, is_long_layout: bool) -> None:
    """Write one reading a second from a linear factor model, in whole chunks, until the file has `min_bytes`."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(LATENT_FACTOR_COUNT, len(SENSORS)))
    row_count = 0
    with path.open("wb") as file:
        while file.tell() < min_bytes:
            factors = rng.normal(size=(CHUNK_ROW_COUNT, LATENT_FACTOR_COUNT))
            values = 50 + factors @ loadings + 0.1 * rng.normal(size=(CHUNK_ROW_COUNT, len(SENSORS)))
            times = np.datetime64("2026-01-01", "ms") + 1000 * np.arange(row_count, row_count + CHUNK_ROW_COUNT)
            frame = pl.DataFrame({"time": times} | dict(zip(SENSORS, values.T, strict=True)))
            if is_long_layout:
                frame = frame.unpivot(index="time", variable_name="tag").sort("time", maintain_order=True)
            frame.write_csv(file, include_header=row_count == 0, float_precision=4, datetime_format="%FT%TZ")
            row_count += CHUNK_ROW_COUNT


def main(megabytes: int = 1000) -> None:
    print(f"| {megabytes:,} MB of CSV | `plantwatch train` | pandas and LOF | Ratio |\n|---|---|---|---|")
    with TemporaryDirectory() as directory:
        path = Path(directory) / "pump.csv"
        train_command = [*PLANTWATCH_COMMAND, "train", path, "--db", f"sqlite:///{directory}/models.db"]
        for layout, is_long_layout in (("Wide layout", False), ("Long layout", True)):
            write_export(path, 1, is_long_layout)
            measure_command(train_command)  # compiles the kernels
            write_export(path, megabytes * 1_000_000, is_long_layout)
            usage = measure_command(train_command)
            peer_usage = measure_command([sys.executable, "-c", PEER_SCRIPT, path])
            for unit, value, peer_value in zip(("seconds", "CPU seconds", "peak GB"), usage, peer_usage, strict=True):
                print(f"| {layout}, {unit} | {value:.2f} | {peer_value:.2f} | {peer_value / value:.1f}× |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
