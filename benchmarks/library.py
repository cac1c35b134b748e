"""Compare IncDGOF with scikit-learn, faiss and River. Run from the repository root: python -m benchmarks.library [DATA]

Peers get the same k, reference rows and thread count, and whichever of their settings is fastest in a trial. They
receive pre-scaled rows, and faiss performs only the search. Single-threaded runs are measured in CPU time and
multi-threaded runs in wall-clock time, as the minimum over interleaved rounds.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import pandas as pd
import sklearn
from river import anomaly, neighbors
from sklearn.neighbors import LocalOutlierFactor
from threadpoolctl import threadpool_limits

from detectors import IncDGOF
from detectors.incdgof.reference import find_distinct_rows
from detectors.neighbours.search import find_nearest
from detectors.neighbours.tree import LEAF_SIZE

type Scorer = Callable[[np.ndarray], object]

K = 20
RECORD_COUNT = 4000
TRIAL_RECORD_COUNT = 400
SINGLE_RECORD_COUNT = 500
ROUND_COUNT = 5
# In float32 operations: about 60 float64 ones, counting a square root and a division as 15 each.
EQUATION_OPERATIONS_PER_DISTANCE = 2 * 60
UNITS_PER_SECOND = frozendict({"µs": 1e6, "ms": 1e3})


class LibraryCase(NamedTuple):
    name: str
    training_points: np.ndarray
    records: np.ndarray
    extra_workloads: tuple[str, ...]  # of "single", "fit" and "all_cores"; batch scoring always runs


def make_gaussian_case(row_count: int, column_count: int, *extra_workloads: str) -> LibraryCase:
    points = np.random.default_rng(row_count + column_count).normal(size=(row_count + RECORD_COUNT, column_count))
    return LibraryCase("Gaussian", points[:row_count], points[row_count:], extra_workloads)


def make_plant_case(
    name: str, history: np.ndarray, test_rows: np.ndarray, row_count: int, *extra_workloads: str
) -> LibraryCase:
    """Standardize `row_count` evenly spaced distinct rows of `history`, and the last `test_rows`, faults included."""
    history = history[find_distinct_rows(history)]
    points = history[np.linspace(0, len(history) - 1, row_count).astype(int)]
    mean = points.mean(axis=0)
    scale = np.where(np.ptp(points, axis=0), points.std(axis=0), 1)
    return LibraryCase(name, (points - mean) / scale, (test_rows[-RECORD_COUNT:] - mean) / scale, extra_workloads)


def generate_cases(data_directory: Path) -> Iterator[LibraryCase]:
    def read_rows(pattern: str, max_rows: int | None = None) -> np.ndarray:
        paths = sorted((data_directory / "plant").glob(f"{pattern}.csv.gz"))
        return np.ascontiguousarray(pd.concat(pd.read_csv(path, nrows=max_rows) for path in paths).drop(columns="time"))

    smd_train = read_rows("smd/*/train")
    smd_test = read_rows("smd/*/test")
    high_cardinality_columns = np.argsort([-len(np.unique(column)) for column in smd_train.T])[:8]
    tep_train = np.vstack(
        [read_rows("tep/plant/train"), read_rows("tep/plant/fault00"), read_rows("tep/plant/fault??", 160)]
    )
    tep_test = read_rows("tep/plant/fault0[1-5]")
    yield make_gaussian_case(4096, 8, "single", "fit", "all_cores")
    yield make_plant_case("SKAB", read_rows("skab/*/train"), read_rows("skab/*/test"), 4096, "single", "fit")
    yield make_gaussian_case(40960, 8, "fit", "all_cores")
    yield make_plant_case(
        "SMD", smd_train[:, high_cardinality_columns], smd_test[:, high_cardinality_columns], 40960, "fit"
    )
    yield make_gaussian_case(4096, 52, "fit")
    yield make_plant_case("TEP", tep_train, tep_test, 4096, "fit")
    yield make_gaussian_case(500, 52)
    yield make_plant_case("TEP", tep_train[:500], tep_test, 500)
    # These cases were held out from tuning.
    yield make_gaussian_case(1500, 3)
    yield make_gaussian_case(12000, 17)
    yield make_gaussian_case(2500, 130)
    yield make_plant_case("BATADAL", read_rows("batadal/*/train"), read_rows("batadal/*/test"), 7000)
    yield make_plant_case("SMD", smd_train, smd_test, 15000)


def measure_seconds(
    functions: list[Callable[[], object]], thread_count: int, round_count: int = ROUND_COUNT
) -> list[float]:
    """Return each function's minimum duration over `round_count` interleaved rounds."""
    clock = time.process_time if thread_count == 1 else time.perf_counter
    min_seconds = [np.inf] * len(functions)
    for _ in range(round_count):
        for index, function in enumerate(functions):
            start_time = clock()
            function()
            min_seconds[index] = min(min_seconds[index], clock() - start_time)
    return min_seconds


def select_fastest(
    scorers: dict[str, Scorer], run_workload: Callable, records: np.ndarray, thread_count: int
) -> dict[str, Scorer]:
    """Return the one entry of `scorers` for which `run_workload(scorer, records)` is fastest."""
    durations = measure_seconds(
        [partial(run_workload, scorer, records) for scorer in scorers.values()], thread_count, 2
    )
    name = list(scorers)[np.argmin(durations)]
    return {name: scorers[name]}


def score_batch(scorer: Scorer, records: np.ndarray) -> None:
    scorer(records)


def score_individually(scorer: Scorer, records: np.ndarray) -> None:
    for row in range(len(records)):
        scorer(records[row : row + 1])


def build_faiss_scorers(training_points: np.ndarray) -> dict[str, Scorer]:
    index = faiss.IndexFlatL2(training_points.shape[1])
    index.add(training_points.astype(np.float32))

    def search_index(blas_threshold: int, records: np.ndarray) -> object:
        faiss.cvar.distance_compute_blas_threshold = blas_threshold
        return index.search(records.astype(np.float32), K)

    return {"faiss, BLAS": partial(search_index, 1), "faiss, direct": partial(search_index, 2**30)}


def build_river_scorer(training_points: np.ndarray) -> Scorer:
    lof = anomaly.LocalOutlierFactor(K, neighbors.LazySearch(window_size=len(training_points)))
    for row in training_points.tolist():
        lof.learn_one(dict(enumerate(row)))
    return lambda record: lof.score_one(dict(enumerate(record[0].tolist())))


def measure_peak_rate() -> float:
    """Return BLAS's float32 multiply-adds per second on one core."""
    matrix = np.ones((1024, 1024), np.float32)
    return 1024**3 / measure_seconds([lambda: matrix @ matrix], 1, 10)[0]


def estimate_min_operations(detector: IncDGOF, records: np.ndarray, updated_point_count: int) -> float:
    """Return a lower bound on the float32 multiply-adds per record.

    It counts the distances to the leaves whose bounding boxes are within the record's k-distance, and equations
    2 to 8 for the K + 1 distances of each updated point.
    """
    points = detector.reference_.points
    queries = (records[:: len(records) // 100] - detector.mean_) / detector.scale_
    k_distances = find_nearest(detector.reference_.tree, queries, K)[0][:, -1]
    leaf_starts = np.arange(0, len(points), LEAF_SIZE)
    box_minima = np.minimum.reduceat(points, leaf_starts)
    box_maxima = np.maximum.reduceat(points, leaf_starts)
    box_distances = np.linalg.norm(np.clip(queries[:, None], box_minima, box_maxima) - queries[:, None], axis=2)
    search_operations = float((box_distances <= k_distances[:, None]).mean() * points.size)
    return search_operations + updated_point_count * (K + 1) * EQUATION_OPERATIONS_PER_DISTANCE


def run_case(case: LibraryCase, thread_count: int, peak_rate: float) -> None:
    points = case.training_points
    records = case.records
    detector = IncDGOF(K, n_jobs=thread_count).fit(points)
    lof_settings = {"brute": {"algorithm": "brute"}}
    if case.name != "Gaussian" or points.shape[1] <= 8:  # a k-d tree is far slower on high-dimensional noise
        lof_settings |= {f"k-d tree of {size}": {"algorithm": "kd_tree", "leaf_size": size} for size in (30, 80)}
    lof_models = {}
    lof_fit_seconds = {}
    for setting_name, parameters in lof_settings.items():
        name = f"scikit-learn, {setting_name}"
        lof_models[name] = LocalOutlierFactor(K, novelty=True, n_jobs=thread_count, **parameters)
        (lof_fit_seconds[name],) = measure_seconds([partial(lof_models[name].fit, points)], thread_count, 1)
    lof_scorers = {name: lof.score_samples for name, lof in lof_models.items()}

    def print_row(
        workload: str, peer_name: str, seconds: float, peer_seconds: float, min_operations: float, unit: str
    ) -> None:
        multiplier = UNITS_PER_SECOND[unit]
        efficiency = min_operations / peak_rate / thread_count / seconds
        print(
            f"| {workload} | {case.name}, {len(points):,} × {points.shape[1]} | {thread_count} "
            f"| {seconds * multiplier:,.1f} {unit} | {peer_name} | {peer_seconds * multiplier:,.1f} {unit} "
            f"| {peer_seconds / seconds:,.1f}× | {efficiency:.0%} |",
            flush=True,
        )

    def compare_scorers(
        workload: str,
        peers: dict[str, Scorer],
        run_workload: Callable,
        record_count: int,
        round_count: int = ROUND_COUNT,
    ) -> None:
        scorers = (detector.decision_function, *peers.values())
        functions = [partial(run_workload, scorer, records[:record_count]) for scorer in scorers]
        seconds, *peer_durations = np.array(measure_seconds(functions, thread_count, round_count)) / record_count
        min_operations = estimate_min_operations(detector, records, K + 2)
        for peer_name, peer_seconds in zip(peers, peer_durations, strict=True):
            print_row(workload, peer_name, seconds, peer_seconds, min_operations, "µs")

    peers = select_fastest(lof_scorers, score_batch, records[:TRIAL_RECORD_COUNT], thread_count)
    peers |= select_fastest(build_faiss_scorers(points), score_batch, records[:TRIAL_RECORD_COUNT], thread_count)
    compare_scorers("A record in a batch", peers, score_batch, len(records))
    if "single" in case.extra_workloads and thread_count == 1:
        peers = select_fastest(lof_scorers, score_individually, records[:50], thread_count)
        compare_scorers("One record a call", peers, score_individually, SINGLE_RECORD_COUNT)
        compare_scorers("One record a call", {"River": build_river_scorer(points)}, score_individually, 20, 2)
    if "fit" in case.extra_workloads:
        peer_name = min(lof_fit_seconds, key=lof_fit_seconds.__getitem__)
        functions = [partial(estimator.fit, points) for estimator in (detector, lof_models[peer_name])]
        seconds, peer_seconds = measure_seconds(functions, thread_count, 2)
        min_operations = len(points) * estimate_min_operations(detector, points, 1)
        print_row("Fit", peer_name, seconds, min(peer_seconds, lof_fit_seconds[peer_name]), min_operations, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    data_directory = parser.parse_args().data
    if not (data_directory / "plant").is_dir():
        parser.error(f"data must be a directory that contains plant/, got {data_directory}")
    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    with threadpool_limits(1):
        peak_rate = measure_peak_rate()
    print(f"BLAS performs {peak_rate / 1e9:.0f} billion float32 multiply-adds per second on one core. The last column")
    print("is the time that the minimum arithmetic would take at that rate, as a fraction of our time.\n")
    print("| Work | Reference | Threads | Ours | Peer | Theirs | Ratio | Of the limit |\n" + "|---" * 8 + "|")
    for case in generate_cases(data_directory):
        thread_counts = (1, os.cpu_count() or 1) if "all_cores" in case.extra_workloads else (1,)
        for thread_count in thread_counts:
            with threadpool_limits(thread_count):
                run_case(case, thread_count, peak_rate)


if __name__ == "__main__":
    main()
