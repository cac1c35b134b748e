"""Compare FOLOF with scikit-learn's LOF, and time an audit. Run from the repository root: python -m benchmarks.folof

All durations are CPU time on one thread, and include the elbow rule. LOF uses k = 20 and whichever search algorithm
is fastest in a trial. The rows are simulated, so a DATA argument is ignored.
"""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from detectors import FOLOF
from worker.monitoring.auditing.audit import audit_window
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model

ROW_COUNT = 100_000
TRIAL_ROW_COUNT = 20_000
WINDOW_ROW_COUNT = 3600
POINT_GENERATORS = frozendict(
    Gaussian=lambda row_count: np.random.default_rng(0).normal(size=(row_count, 8)),
    pump=lambda row_count: simulate_pump("pump", row_count).values,
)


def measure_seconds(function: Callable[..., object], *arguments: object, round_count: int = 1) -> float:
    """Return the minimum CPU time of `round_count` calls."""
    durations = []
    for _ in range(round_count):
        start_time = time.process_time()
        function(*arguments)
        durations.append(time.process_time() - start_time)
    return min(durations)


def measure_lof_seconds(points: np.ndarray) -> float:
    scaled_points = scale(points)
    estimators = [LocalOutlierFactor(algorithm=algorithm) for algorithm in ("kd_tree", "brute")]
    # Extrapolate the trial to ROW_COUNT: brute force is quadratic, and a tree is subquadratic.
    growth_factors = (ROW_COUNT / TRIAL_ROW_COUNT) ** np.array([1.5, 2])
    trial_seconds = [measure_seconds(estimator.fit, scaled_points[:TRIAL_ROW_COUNT]) for estimator in estimators]
    return measure_seconds(estimators[int(np.argmin(growth_factors * trial_seconds))].fit, scaled_points)


def measure_peak_megabytes(points: np.ndarray) -> float:
    """Return the peak memory of a fit, including `points`."""
    tracemalloc.start()
    FOLOF().fit(points)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak_bytes + points.nbytes) / 1e6


def benchmark_fit(name: str, generate_points: Callable[[int], np.ndarray]) -> None:
    points = generate_points(ROW_COUNT)
    seconds = measure_seconds(FOLOF().fit, points, round_count=3)
    lof_seconds = measure_lof_seconds(points)
    print(
        f"| `FOLOF().fit`, {name} 100,000 × 8 | {seconds:.2f} s "
        f"| LOF {lof_seconds:.1f} s | {lof_seconds / seconds:.0f}× |"
    )
    large_points = generate_points(10 * ROW_COUNT)
    large_seconds = measure_seconds(FOLOF().fit, large_points, round_count=2)
    print(
        f"| A million rows | {large_seconds:.2f} s, {measure_peak_megabytes(large_points):.0f} MB "
        f"| its own 100,000 | {large_seconds / seconds:.1f}× as long |"
    )


def benchmark_audit() -> None:
    model = train_model(simulate_pump("pump", 20_000), TrainingConfig())
    healthy_window = simulate_pump("pump", WINDOW_ROW_COUNT, 1)
    faulty_window = inject_fault(healthy_window, "flow", 0, WINDOW_ROW_COUNT, 20)
    for name, *arguments in (
        ("healthy", healthy_window, model),
        ("faulty", faulty_window, model),
        ("no model", healthy_window, None),
    ):
        microseconds_per_row = 1e6 * measure_seconds(audit_window, *arguments, round_count=10) / WINDOW_ROW_COUNT
        print(f"| The audit of {WINDOW_ROW_COUNT:,} × 8, {name} | {microseconds_per_row:.2f} µs a row | | |")


def main() -> None:
    print("| Work | Ours | Peer | Ratio |\n|---|---|---|---|")
    with threadpool_limits(1):
        for name, generate_points in POINT_GENERATORS.items():
            benchmark_fit(name, generate_points)
        benchmark_audit()


if __name__ == "__main__":
    main()
