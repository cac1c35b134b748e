"""Injects seeded random process, server and network failures while the workers are under load."""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

from tests.chaos.recovery import RecoveryProbe
from tests.chaos.workload_deployment import SESSION_TIMEOUT_SECONDS, TRANSACTION_TIMEOUT_SECONDS
from tests.support.deployment import PLANTWATCH_COMMAND, wait_until
from worker.settings import load_settings
from worker.stream.kafka.consumer import join_group

# Each list is reshuffled whenever it is used up.
WORKER_FAULTS = ("kill", "kill", "kill and stay down", "pause", "join", "leave", "rebalance storm", "delete offsets")
BROKER_FAULTS = ("broker", "group coordinator", "transaction coordinator")
OTHER_FAULTS = ("network delay", "database")
WORKER_FAULTS_PER_STEP = 2
STEP_LEAD_SECONDS = (0.5, 2.0)  # the range of the time under load before each fault
PUBLISH_INTERVAL_SECONDS = 0.4
STEP_PUBLISH_SECONDS = 10.0
STEP_LOAD_FRACTION = 0.6  # of a step's messages, which are published before its faults end
STORM_SECONDS = 8.0
STORM_ROUND_TRIP_SECONDS = 0.02


def schedule_faults(seed, fault_count):
    """Return steps, each a tuple of the faults that overlap: worker faults, a broker's, and one other.

    Deleting the offsets stops every worker, so it is a step of its own.
    """
    rng = random.Random(seed)

    def generate_faults(kinds):
        while True:
            yield from rng.sample(kinds, len(kinds))

    worker_faults, broker_faults, other_faults = map(generate_faults, (WORKER_FAULTS, BROKER_FAULTS, OTHER_FAULTS))
    steps = []
    overlapping_faults = []
    while (remaining_count := fault_count - sum(map(len, steps))) > 0:
        if (kind := next(worker_faults)) == "delete offsets":
            steps.append((kind,))
            continue
        overlapping_faults.append(kind)
        if len(overlapping_faults) == WORKER_FAULTS_PER_STEP:
            steps.append((*overlapping_faults, next(broker_faults), next(other_faults))[:remaining_count])
            overlapping_faults = []
    return steps


def compute_coordinator_partition(key, partition_count):
    """Return the partition of an internal topic that holds `key`. Kafka uses Java's String.hashCode."""
    code = 0
    for character in key:
        code = (31 * code + ord(character) + 2**31) % 2**32 - 2**31
    return abs(code) % partition_count


class ChaosRunner:
    """Runs the workers of `deployment` against the KafkaServers `brokers`, through the DelayProxy `proxy`."""

    def __init__(self, deployment, brokers, proxy, postgres, seed, program=PLANTWATCH_COMMAND):
        self.fault_counts = Counter()
        self.recovery_seconds = []  # for each step, until the last asset was scored again
        self._deployment = deployment
        self._brokers = brokers
        self._proxy = proxy
        self._postgres = postgres
        self._program = program
        self._worker_rng = random.Random(seed)
        self._server_rng = random.Random(-seed)
        self._lead_rng = random.Random(f"lead {seed}")
        self._instance_names = map("worker-{}".format, itertools.count(1))
        self._running_workers = {}  # by instance name, without those that a fault has taken
        self._selection_lock = threading.Lock()
        self._injectors = {
            "kill": self._kill_worker,
            "kill and stay down": lambda: self._kill_worker(SESSION_TIMEOUT_SECONDS + 4),
            "pause": self._pause_worker,
            "join": self._add_temporary_worker,
            "leave": self._replace_worker,
            "rebalance storm": self._run_rebalance_storm,
            "delete offsets": self._delete_offsets,
            "broker": lambda: self._kill_broker(self._server_rng.choice(brokers)),
            "group coordinator": self._kill_group_coordinator,
            "transaction coordinator": self._kill_transaction_coordinator,
            "network delay": lambda: self._delay_network(self._server_rng.uniform(0.02, 0.2), 8),
            "database": self._interrupt_database,
        }

    def run_workload(self, worker_count, steps, report_progress=lambda text: None):
        """Process the whole workload under the faults of `steps`, and return the outputs."""
        for name in itertools.islice(self._instance_names, worker_count):
            self._start_worker(name)
        for worker in self._running_workers.values():
            worker.wait_until_ready()
        step_fraction = 1 / (len(steps) + 1)
        with closing(RecoveryProbe(self._deployment)) as probe:
            self._deployment.publish_workload(step_fraction)
            probe.wait_for_every_asset(0, self._supervise_workers)
            for number, step in enumerate(steps, 1):
                started_at = time.time()
                self._run_step(step, number * step_fraction, step_fraction)
                ended_at = time.time()
                self._deployment.publish_workload((number + 1) * step_fraction)
                self.recovery_seconds.append(probe.wait_for_every_asset(ended_at, self._supervise_workers))
                self.fault_counts.update(step)
                report_progress(
                    f"{self.fault_counts.total()} faults, {self._deployment.sent_count:,} records:"
                    f" {' and '.join(step)} for {ended_at - started_at:.0f} s;"
                    f" every asset scored {self.recovery_seconds[-1]:.0f} s later"
                )
        return self._deployment.drain_and_collect(self._supervise_workers)

    def _run_step(self, step, start_fraction, step_fraction):
        """Run the faults of `step` to their end, while gradually publishing a part of the step's messages."""
        started_at = time.monotonic()
        with ThreadPoolExecutor() as executor:
            futures = [
                executor.submit(self._inject_fault, kind, self._lead_rng.uniform(*STEP_LEAD_SECONDS)) for kind in step
            ]
            while wait(futures, PUBLISH_INTERVAL_SECONDS).not_done:
                progress = min(1, (time.monotonic() - started_at) / STEP_PUBLISH_SECONDS)
                self._deployment.publish_workload(start_fraction + step_fraction * STEP_LOAD_FRACTION * progress)
                self._supervise_workers()
        for future in futures:
            future.result()

    def _inject_fault(self, kind, lead_seconds):
        time.sleep(lead_seconds)
        self._injectors[kind]()

    def _supervise_workers(self):
        """Restart the workers that failed to start during a server outage. Any other exit fails the run."""
        for name, worker in self._running_workers.copy().items():
            if not worker.is_alive and self._running_workers.get(name) is worker and self._postgres.process:
                failed_to_start = not worker.has_started and "plantwatch: " in worker.log
                assert failed_to_start, f"{name} exited with code {worker.process.returncode}:\n{worker.log[-3000:]}"
                self._start_worker(name)

    def _start_worker(self, name):
        self._running_workers[name] = self._deployment.start_worker(
            program=self._program, instance=name, brokers=self._proxy.addresses
        )

    def _take_random_worker(self):
        def list_started_workers():
            return sorted(name for name, worker in self._running_workers.copy().items() if worker.has_started)

        with self._selection_lock:
            names = wait_until(list_started_workers, "a worker to start")
            name = names[int(self._worker_rng.random() * len(names))]
            return name, self._running_workers.pop(name)

    def _kill_worker(self, downtime_seconds=0):
        name, worker = self._take_random_worker()
        worker.stop(signal.SIGKILL)
        time.sleep(downtime_seconds)
        self._start_worker(name)

    def _pause_worker(self):
        name, worker = self._take_random_worker()
        worker.send_signal(signal.SIGSTOP)
        time.sleep(self._worker_rng.uniform(SESSION_TIMEOUT_SECONDS + 1, TRANSACTION_TIMEOUT_SECONDS + 4))
        worker.send_signal(signal.SIGCONT)
        self._running_workers[name] = worker

    def _add_temporary_worker(self):
        self._start_worker(next(self._instance_names))
        time.sleep(self._worker_rng.uniform(6, 10))
        self._take_random_worker()[1].stop()

    def _replace_worker(self):
        self._take_random_worker()[1].stop()
        self._start_worker(next(self._instance_names))

    def _run_rebalance_storm(self):
        """Other consumers keep joining and leaving the scorers' groups, while the network is slow."""
        settings = load_settings(**self._deployment.settings)
        topics_by_group = {
            "scorer": self._deployment.sensor_topics,
            "by-asset": [self._deployment.get_topic_name("by-asset")],
        }
        deadline = time.monotonic() + STORM_SECONDS
        self._proxy.round_trip_seconds += STORM_ROUND_TRIP_SECONDS
        while time.monotonic() < deadline:
            members = [join_group(settings, group, topics, None) for group, topics in topics_by_group.items()]
            time.sleep(random.uniform(0.1, 1.5))
            for member in members:
                member.close()
        self._proxy.round_trip_seconds -= STORM_ROUND_TRIP_SECONDS

    def _delete_offsets(self):
        """Kafka deletes or expires offsets only while their group is empty."""
        names = list(self._running_workers)
        for name in names:
            self._running_workers.pop(name).stop(signal.SIGKILL)
        for group in ("scorer", "by-asset", "recorder"):
            self._deployment.delete_group(group)
        for name in names:
            self._start_worker(name)

    def _kill_broker(self, broker):
        broker.stop()
        time.sleep(self._server_rng.uniform(2, 12))
        broker.start()
        wait_until(self._are_replicas_in_sync, "the replicas to catch up")

    def _are_replicas_in_sync(self):
        topics = self._deployment.fetch_topics().values()
        return all(len(state.isrs) == len(state.replicas) for topic in topics for state in topic.partitions.values())

    def _kill_group_coordinator(self):
        group = self._server_rng.choice(["scorer", "by-asset"])
        self._kill_coordinator("__consumer_offsets", f"{self._deployment.name}.{group}")

    def _kill_transaction_coordinator(self):
        instance = min(self._running_workers.copy(), default="worker-1")
        self._kill_coordinator("__transaction_state", f"{self._deployment.name}.by-asset.{instance}")

    def _kill_coordinator(self, internal_topic, key):
        partitions = self._deployment.fetch_topics()[internal_topic].partitions
        self._kill_broker(self._brokers[partitions[compute_coordinator_partition(key, len(partitions))].leader - 1])

    def _delay_network(self, round_trip_seconds, duration_seconds):
        self._proxy.round_trip_seconds += round_trip_seconds
        time.sleep(duration_seconds)
        self._proxy.round_trip_seconds -= round_trip_seconds

    def _interrupt_database(self):
        self._postgres.stop()
        time.sleep(self._server_rng.uniform(2, 8))
        self._postgres.start()
