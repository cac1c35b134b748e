"""Time `plantwatch backtest`, and pandas with scikit-learn's LOF, as single-threaded processes."""

import argparse
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.plants import DEFAULT_DATA_DIRECTORY
from benchmarks.processes import PLANTWATCH_COMMAND, SINGLE_THREAD_ENVIRONMENT, ProcessUsage, measure_command
from worker.monitoring.backtesting.simulation import HISTORY_ROW_COUNT, SENSORS, START, inject_fault, simulate_pump
from worker.readings import SECOND, Readings

FAULT_COUNT = 20
FAULT_ROW_COUNT = 1000
PEER_ALGORITHMS = ("kd_tree", "brute", "kd_tree")  # the fastest run counts
SMALL_RUNS = {"SKAB, 8 sensors": "skab/valve1-0/test", "TEP, 52 sensors": "tep/plant/fault04"}

# The same k and reference size, and its fastest leaf size. It parses no timestamps and writes no explanation or report.
PEER_SCRIPT = """
import sys
import numpy as np
import pandas as pd
from sklearn.neighbors import LocalOutlierFactor

run_path, history_path, output_path, algorithm = sys.argv[1:]
history = pd.read_csv(history_path, index_col="time")
readings = pd.read_csv(run_path, index_col="time")
mean = history.mean()
std = history.std()
reference = ((history - mean) / std).sample(4096, random_state=0).to_numpy()
lof = LocalOutlierFactor(20, novelty=True, algorithm=algorithm, leaf_size=80).fit(reference)
scores = -lof.score_samples(((readings - mean) / std).to_numpy())
alarm = scores > np.quantile(-lof.negative_outlier_factor_, 0.999)
pd.DataFrame({"score": scores, "alarm": alarm.astype(int)}, readings.index).to_csv(output_path)
"""

# The lower bound: import the libraries, read the file and write two numbers a row, without scoring.
LOWER_BOUND_SCRIPT = """
import sys
import numba
import polars as pl

readings = pl.read_csv(sys.argv[1])
readings.select("time", score=pl.nth(1) / 7, incdgof=pl.nth(2) / 7).write_csv(sys.argv[2])
"""


def write_readings(readings: Readings, path: Path) -> None:
    frame = pl.DataFrame(readings.values, list(readings.sensors))
    frame.insert_column(0, pl.Series("time", readings.times).cast(pl.Datetime("us")))
    frame.write_csv(path, datetime_format="%Y-%m-%dT%H:%M:%SZ")


def simulate_faulty_run(row_count: int) -> Readings:
    """Return a run with FAULT_COUNT evenly spaced faults of increasing size."""
    readings = simulate_pump("pump", row_count, 1, START + HISTORY_ROW_COUNT * SECOND)
    spacing = row_count // FAULT_COUNT
    for index, start_row in enumerate(range(spacing // 2, row_count, spacing)):
        sensor = SENSORS[index % len(SENSORS)]
        readings = inject_fault(readings, sensor, start_row, start_row + FAULT_ROW_COUNT, 10 + 2 * index)
    return readings


def measure_backtest(run_path: Path, history_path: Path, directory: Path, run_count: int) -> ProcessUsage:
    """Return the fastest of `run_count` runs. The first may compile the kernels."""
    command = [*PLANTWATCH_COMMAND, "backtest", run_path, "--train", history_path, "--out", directory / "output"]
    return measure_command(command, SINGLE_THREAD_ENVIRONMENT, run_count)


def measure_peer(run_path: Path, history_path: Path, directory: Path) -> ProcessUsage:
    command = [sys.executable, "-c", PEER_SCRIPT, run_path, history_path, directory / "peer.csv"]
    return min(measure_command([*command, algorithm], SINGLE_THREAD_ENVIRONMENT) for algorithm in PEER_ALGORITHMS)


def measure_lower_bound(run_path: Path, directory: Path) -> ProcessUsage:
    command = [sys.executable, "-c", LOWER_BOUND_SCRIPT, run_path, directory / "lower_bound.csv"]
    return measure_command(command, SINGLE_THREAD_ENVIRONMENT, run_count=3)


def print_row(title: str, usage: ProcessUsage, lower_bound: ProcessUsage, peer: ProcessUsage | None = None) -> None:
    cells = [
        title,
        format_usage(usage),
        format_usage(peer) if peer else "",
        f"{peer.wall_seconds / usage.wall_seconds:.1f}×" if peer else "",
        f"{lower_bound.wall_seconds / usage.wall_seconds:.0%} ({lower_bound.wall_seconds:.2f} s)",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def format_usage(usage: ProcessUsage) -> str:
    return f"{usage.wall_seconds:.2f} s ({usage.cpu_seconds:.2f} s of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", nargs="?", type=Path, default=DEFAULT_DATA_DIRECTORY)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows in the simulated run")
    arguments = parser.parse_args()
    print("| Work | plantwatch | pandas and LOF | Ratio | Of the limit |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for title, run_name in SMALL_RUNS.items():
            run_path = arguments.data_directory / f"plant/{run_name}.csv.gz"
            if run_path.exists():
                usage = measure_backtest(run_path, run_path.with_name("train.csv.gz"), directory, run_count=4)
                print_row(f"A small backtest with imports: {title}", usage, measure_lower_bound(run_path, directory))

        run_path = directory / "pump.csv"
        history_path = directory / "train.csv"
        write_readings(simulate_faulty_run(arguments.rows), run_path)
        write_readings(simulate_pump("pump", HISTORY_ROW_COUNT), history_path)
        print_row(
            f"{arguments.rows:,} rows of 8 sensors, report included",
            measure_backtest(run_path, history_path, directory, run_count=2),
            measure_lower_bound(run_path, directory),
            measure_peer(run_path, history_path, directory),
        )


if __name__ == "__main__":
    main()
