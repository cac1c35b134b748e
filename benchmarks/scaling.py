"""Measure restart time, memory growth and scale-out: deploy/with-services python -m benchmarks.scaling"""

import argparse
import os
import signal
import statistics
import time
from contextlib import contextmanager

from benchmarks.deployments import create_deployment
from benchmarks.processes import SINGLE_THREAD_BLAS, get_cpu_seconds
from tests.chaos.workload import SAMPLE_INTERVAL, SEGMENT_LENGTH, Workload
from tests.chaos.workload_deployment import WorkloadDeployment
from tests.support.deployment import encode_native_messages, wait_until
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import SECOND, get_current_timestamp
from worker.store import leases

PARTITION_COUNT = 12


@contextmanager
def deploy_workload(asset_count, record_count):
    """Yield a deployment of the chaos workload, with the worker's default Kafka timeouts."""
    workload = Workload(asset_count, max(1, round(record_count / asset_count / SEGMENT_LENGTH)))
    with create_deployment(WorkloadDeployment, workload, PARTITION_COUNT) as deployment:
        del deployment.settings["kafka"]
        yield deployment


class PacedPublisher:
    """Publishes one reading of every asset each SAMPLE_INTERVAL, as long as it is polled."""

    def __init__(self, deployment):
        self.sent_count = 0
        self._deployment = deployment
        self._next_due_at = 0.0
        runs = [simulate_pump(name, 600, sample_interval=SAMPLE_INTERVAL) for name in deployment.workload.asset_names]
        self._messages_by_tick = zip(*map(encode_native_messages, runs), strict=True)

    def publish_due(self):
        if time.monotonic() >= self._next_due_at:
            self._next_due_at = time.monotonic() + SAMPLE_INTERVAL / SECOND
            for key, value in next(self._messages_by_tick):
                self._deployment.producer.produce(self._deployment.sensor_topic, value, key)
                self.sent_count += 1

    def publish_until(self, worker, condition):
        def poll():
            self.publish_due()
            return condition()

        worker.wait_until(poll)

    def publish_for(self, worker, seconds):
        deadline = time.monotonic() + seconds
        self.publish_until(worker, lambda: time.monotonic() > deadline)

    def wait_until_scoring(self, worker):
        """Return once the worker has committed the next reading of every asset."""
        expected_count = self.sent_count + self._deployment.workload.asset_count
        self.publish_until(worker, lambda: self._deployment.count_committed_inputs() >= expected_count)


def measure_restart(scale):
    """Yield the time until scoring resumes after SIGKILL, and the time to exit after SIGTERM."""
    asset_count = round(1000 * scale)
    restart_times = []
    with deploy_workload(asset_count, 0) as deployment:
        publisher = PacedPublisher(deployment)
        worker = deployment.start_worker()
        publisher.wait_until_scoring(worker)
        for run_seconds in (30 * scale, 2, 2):  # the state topic grows meanwhile
            publisher.publish_for(worker, run_seconds)
            worker.stop(signal.SIGKILL)
            started_at = time.monotonic()
            worker = deployment.start_worker()
            publisher.wait_until_scoring(worker)
            restart_times.append(f"{time.monotonic() - started_at:.1f} s ({get_cpu_seconds(worker):.1f} s of CPU)")
        started_at = time.monotonic()
        assert worker.stop() == 0
        exit_seconds = time.monotonic() - started_at
    yield f"Scoring again after `kill -9`, {asset_count:,} assets", ", ".join(restart_times)
    yield "Exit after SIGTERM", f"{exit_seconds:.1f} s"


def measure_memory(scale):
    """Yield the RSS of the worker and its auditor under a constant backlog. The first decile is the warm-up."""
    megabytes_by_decile = [[] for _ in range(10)]
    with deploy_workload(200, 20_000_000 * scale) as deployment:
        worker = deployment.start_worker()
        message_count = deployment.message_count
        while (progress := deployment.count_committed_inputs() / message_count) < 1:
            assert worker.is_alive, worker.log
            rss_bytes = sum(process.memory_info().rss for process in worker.get_process_tree())
            megabytes_by_decile[int(10 * progress)].append(rss_bytes / 1e6)
            deployment.publish_workload(min(progress + 0.1, (deployment.sent_count + 200_000) / message_count))
            time.sleep(0.5)
    _, *sampled_deciles = filter(None, megabytes_by_decile)
    first = statistics.median(sampled_deciles[0])
    last = statistics.median(sampled_deciles[-1])
    peak = max(max(samples, default=0) for samples in megabytes_by_decile)
    yield (
        f"Resident memory over {message_count:,} records: second tenth, last tenth, peak",
        f"{first:.0f} MB, {last:.0f} MB ({last / first - 1:+.1%}), {peak:.0f} MB",
    )


def measure_scale_out(scale):
    """Yield the CPU time per record of groups of 1, 2 and 4 workers, and how the assets are distributed."""
    costs = []
    for worker_count in (1, 2, 4):
        with deploy_workload(200, 2_000_000 * scale) as deployment:
            workers = [deployment.start_worker() for _ in range(worker_count)]
            costs.append(_measure_microseconds_per_record(deployment, workers))
            assignments = [
                f"{worker.get_metric('plantwatch_models'):.0f}/{worker.get_metric('plantwatch_assets'):.0f}"
                for worker in workers
            ]
        yield f"CPU a record in a group of {worker_count}", f"{costs[-1]:.1f} µs ({costs[-1] / costs[0] - 1:+.0%})"
        yield "Models and assets of each worker", ", ".join(assignments)


def _measure_microseconds_per_record(deployment, workers):
    """Measure from the end of a warm-up until everything is scored, recorded and audited."""

    def count_recorded():
        time.sleep(0.5)  # each scrape costs the worker CPU time
        return sum(worker.get_metric("plantwatch_recorded_readings_total") for worker in workers)

    for worker in workers:
        worker.wait_until_ready()
    deployment.publish_workload(0.25)
    wait_until(lambda: count_recorded() >= deployment.sent_count - deployment.workload.malformed_count)
    idle_seconds = deployment.settings["storage"]["audit_idle"]
    wait_until(lambda: leases.count_due_windows(deployment.engine, get_current_timestamp(), idle_seconds) == 0)
    measured_count = deployment.message_count - deployment.sent_count
    initial_cpu_seconds = get_cpu_seconds(*workers)
    assert deployment.wait_until_drained()
    return 1e6 * (get_cpu_seconds(*workers) - initial_cpu_seconds) / measured_count


CASES = {"restart": measure_restart, "memory": measure_memory, "workers": measure_scale_out}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--scale", type=float, default=1.0, help="fraction of the full size")
    arguments = parser.parse_args()
    os.environ.update(SINGLE_THREAD_BLAS)
    print("| What | Measured |\n|---|---|")
    for name in arguments.cases or CASES:
        for title, result in CASES[name](arguments.scale):
            print(f"| {title} | {result} |", flush=True)


if __name__ == "__main__":
    main()
