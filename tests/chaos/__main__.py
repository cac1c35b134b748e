"""Runs a workload twice on three Kafka brokers and PostgreSQL, once with random faults, and compares all outputs.

It then upgrades a smaller deployment from release 0.1.0 while it runs.
"""

import argparse
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
import time

from deploy.services import KafkaServer, PostgresServer, run_kafka_cluster
from tests.chaos.fault_injection import build_faulty_command
from tests.chaos.output_comparison import compare_outputs, find_mismatches
from tests.chaos.random_faults import ChaosRunner, schedule_faults
from tests.chaos.recovery import MAX_RECOVERY_SECONDS
from tests.chaos.rolling_upgrade import find_upgrade_errors, run_rolling_upgrade
from tests.chaos.workload import SEGMENT_LENGTH, Workload
from tests.chaos.workload_deployment import SESSION_TIMEOUT_SECONDS, WorkloadDeployment, run_baseline
from tests.support.delay_proxy import create_kafka_proxy
from tests.support.deployment import PLANTWATCH_COMMAND

PARTITION_COUNT = 6
BASELINE_NICENESS = 5
UPGRADE_ASSET_COUNT = 12
UPGRADE_SEGMENT_COUNT = 6
DEFAULTS = {"records": 5_000_000, "assets": 200, "topics": 2, "workers": 3, "brokers": 3, "faults": 100}
BROKER_PROPERTIES = {
    # A killed broker keeps its partitions, and cannot register again, until its session has timed out.
    "broker.session.timeout.ms": 1000 * SESSION_TIMEOUT_SECONDS,
    "broker.heartbeat.interval.ms": 500,
    # After a kill, a broker verifies every segment from the last one that it has flushed.
    "log.segment.bytes": 4 << 20,
    "log.flush.offset.checkpoint.interval.ms": 5000,
}
STARTED_AT = time.monotonic()


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--seed",
        dest="seeds",
        type=int,
        nargs="+",
        default=[1],
        help="one run with faults for each; they share the readings of the first, and its baseline (default: 1)",
    )
    parser.add_argument("--only", choices=["faults", "upgrade"], help="run one of the two parts")
    parser.add_argument("--no-transactions", action="store_true", help="disable them, to see the comparison fail")
    return parser.parse_args()


def report_progress(text):
    print(f"{time.monotonic() - STARTED_AT:4.0f} s  {text}", file=sys.stderr)


def check_recovery(recovery_seconds):
    print(f"\nEvery asset was scored at most {max(recovery_seconds):.0f} s after each step.\n")
    return [
        f"an asset went unscored for {seconds:.0f} s" for seconds in recovery_seconds if seconds > MAX_RECOVERY_SECONDS
    ]


def build_workload(arguments):
    segment_count = math.ceil(arguments.records / arguments.assets / SEGMENT_LENGTH)
    return Workload(arguments.assets, segment_count, arguments.seeds[0], arguments.topics, has_time_faults=True)


def run_isolated_baseline(workload, directory):
    """Return the outputs of a run without faults. It has its own servers, so it can overlap the run with faults."""
    os.nice(BASELINE_NICENESS)
    with (
        PostgresServer() as postgres,
        KafkaServer() as broker,
        WorkloadDeployment(broker.address, directory, postgres.url, workload, PARTITION_COUNT) as deployment,
    ):
        del deployment.settings["kafka"]  # The other run's load could exceed the short timeouts.
        outputs = run_baseline(deployment)
    report_progress("the baseline run is done")
    return outputs


def run_faults(arguments, seed, brokers, create_deployment, wait_for_baseline):
    """Print the comparison, and return the errors."""
    workload = build_workload(arguments)
    with (
        create_kafka_proxy(brokers) as proxy,
        PostgresServer() as postgres,
        create_deployment(postgres.url, workload) as deployment,
    ):
        program = build_faulty_command(use_transactions=False) if arguments.no_transactions else PLANTWATCH_COMMAND
        runner = ChaosRunner(deployment, brokers, proxy, postgres, seed, program)
        actual = runner.run_workload(arguments.workers, schedule_faults(seed, arguments.faults), report_progress)
    report_progress("the run with faults is done")
    expected = wait_for_baseline()

    faults = ", ".join(f"{count} {kind}" for kind, count in runner.fault_counts.most_common())
    size = f"{deployment.message_count:,} records, {workload.asset_count} assets, {arguments.workers} workers"
    print(f"Seed {seed}: {size}; faults: {faults}\n")
    print("| Output | Count | Lost | Duplicated | Differing |\n|---|--:|--:|--:|--:|")
    actual_by_kind = actual.deterministic | actual.timing_dependent
    for kind, difference in compare_outputs(expected, actual).items():
        print(f"| {kind} | {len(actual_by_kind[kind]):,} | {' | '.join(map(str, difference))} |")
    return [f"the {kind} differ" for kind in find_mismatches(expected, actual)] + check_recovery(
        runner.recovery_seconds
    )


def run_upgrade(arguments, create_deployment):
    """Return the errors."""
    workload = Workload(UPGRADE_ASSET_COUNT, UPGRADE_SEGMENT_COUNT, arguments.seeds[0], arguments.topics)
    with (
        PostgresServer() as postgres,
        create_deployment(postgres.url, workload, saves_models=False) as deployment,
    ):
        outputs, recovery_seconds = run_rolling_upgrade(deployment, arguments.workers, report_progress)
        print(f"Rolling upgrade: {deployment.message_count:,} records, {arguments.workers} workers")
        return find_upgrade_errors(deployment, outputs) + check_recovery(recovery_seconds)


def main():
    arguments = parse_arguments()
    sys.setswitchinterval(0.0005)  # The proxy's thread shares the GIL with the workload's generator.
    directory = tempfile.mkdtemp(prefix="plantwatch-chaos-")
    report_progress(f"the workers' logs are in {directory}, which is kept if the run fails")
    errors = []
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,  # Outputs are compared by hash(), whose seed a fork keeps.
        run_kafka_cluster(arguments.brokers, BROKER_PROPERTIES, listeners=("PROXIED",)) as brokers,
    ):

        def create_deployment(database_url, workload, saves_models=True):
            addresses = ",".join(broker.address for broker in brokers)
            return WorkloadDeployment(addresses, directory, database_url, workload, PARTITION_COUNT, saves_models)

        if arguments.only != "upgrade":
            baseline = pool.apply_async(run_isolated_baseline, (build_workload(arguments), directory))
            for seed in arguments.seeds:
                errors += run_faults(arguments, seed, brokers, create_deployment, baseline.get)
        if arguments.only != "faults":
            errors += run_upgrade(arguments, create_deployment)
    if errors:
        sys.exit(f"failed: {'; '.join(errors)}")
    shutil.rmtree(directory)


main()
