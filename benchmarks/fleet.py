"""Measure a live fleet in real time, on plantwatch and its peers: deploy/with-services python -m benchmarks.fleet

Each asset sends one reading of 8 sensors a second. The programs run one after another under the same load, and
plantwatch is driven only through its commands, with all its default agents.
"""

import argparse
import os
import time
from contextlib import closing
from datetime import datetime
from itertools import product
from typing import NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sql

from benchmarks.deployments import create_deployment, create_tail_consumer, start_peer
from benchmarks.fleet_load import MESSAGES_PER_READING, publish_load, simulate_reference_history, write_histories
from benchmarks.processes import PLANTWATCH_COMMAND, SINGLE_THREAD_BLAS, get_cpu_seconds, measure_command
from tests.support.deployment import CommittedReader, Deployment
from worker.stream.kafka.consumer import CONSUME_COUNT, MAX_BUSY_LINGER_SECONDS
from worker.stream.scorer.scorer import MAX_LINGER_SECONDS

PARTITION_COUNT = 4
MAX_TRAINED_ASSET_COUNT = 1000  # the other assets of a larger fleet get copies of these models
MAX_WARM_UP_SECONDS = 120  # a program that has not caught up by then is measured as it is
MAX_WARM_LATENCY_SECONDS = 10  # above the time that tag assembly waits
PEER_TITLES = {
    "relay": "A transactional relay (the limit)",
    "shared": "confluent-kafka with one LOF",
    "per-asset": "confluent-kafka with a LOF each",
    "quix": "Quix Streams with one LOF",
}
COLUMNS = (
    *("Assets", "Layout", "Program", "CPU µs a reading", "Of a core", "Resident MB"),
    *("p50, p99 ms", "Lag growth, s", "Normal", "State bytes a reading"),
)


class Shape(NamedTuple):
    asset_count: int
    layout: str  # a key of MESSAGES_PER_READING


class OutputMessage(msgspec.Struct, gc=False):
    """A score, or a reading or sample that the relay copied."""

    time: datetime | None = None
    timestamp_ms: int = 0
    status: str | None = None


class OutputSample(NamedTuple):
    """The outputs that arrived during an interval."""

    latencies: np.ndarray  # seconds since each reading was due, in order of arrival
    normal_count: int


class LiveResult(NamedTuple):
    reading_count: float
    wall_seconds: float
    cpu_seconds: float
    rss_megabytes: float
    outputs: OutputSample
    start_time: float  # Unix seconds


def receive_outputs(consumer, worker, seconds):
    """Consume for `seconds`. Messages are decoded afterwards, so that decoding delays no arrival."""
    arrivals = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert worker.is_alive, worker.log
        if messages := consumer.consume(10_000, 0.005):
            arrivals.append((time.time(), [message.value() for message in messages]))
    return arrivals


def summarize_outputs(arrivals):
    decode = msgspec.json.Decoder(OutputMessage).decode
    latencies = []
    normal_count = 0
    for arrived_at, values in arrivals:
        for output in map(decode, values):
            latencies.append(arrived_at - (output.time.timestamp() if output.time else output.timestamp_ms / 1000))
            normal_count += output.status == "normal"
    return OutputSample(np.array(latencies), normal_count)


def wait_until_caught_up(consumer, worker):
    deadline = time.monotonic() + MAX_WARM_UP_SECONDS
    while time.monotonic() < deadline:
        latencies = summarize_outputs(receive_outputs(consumer, worker, 1)[-1:]).latencies
        if len(latencies) and latencies.max() < MAX_WARM_LATENCY_SECONDS:
            return


def measure_live(deployment, worker, shape, options, outputs_per_reading=1):
    """Publish the load, wait for `worker` to catch up and warm up, and measure it for `options.seconds`."""
    with (
        closing(create_tail_consumer(deployment, "scores")) as consumer,
        publish_load(deployment.brokers, deployment.sensor_topic, shape.asset_count, shape.layout),
    ):
        wait_until_caught_up(consumer, worker)
        receive_outputs(consumer, worker, options.warm_up)
        start_time = time.time()
        initial_cpu_seconds = get_cpu_seconds(worker)
        arrivals = receive_outputs(consumer, worker, options.seconds)
        cpu_seconds = get_cpu_seconds(worker) - initial_cpu_seconds
        wall_seconds = time.time() - start_time
        rss_megabytes = sum(process.memory_info().rss for process in worker.get_process_tree()) / 1e6
    assert arrivals, f"no output in {options.seconds} s: {worker.log}"
    outputs = summarize_outputs(arrivals)
    reading_count = len(outputs.latencies) / outputs_per_reading
    return LiveResult(reading_count, wall_seconds, cpu_seconds, rss_megabytes, outputs, start_time)


def count_state_bytes(deployment, result):
    """Return the uncompressed size of the state records written during the measurement."""
    with closing(CommittedReader(deployment.brokers, deployment.get_topic_name("state"))) as reader:
        return sum(
            len(message.key() or b"") + len(message)
            for message in reader.read_new()
            if 0 <= message.timestamp()[1] / 1000 - result.start_time < result.wall_seconds
        )


def print_result(title, shape, result, state_bytes=None):
    latencies = result.outputs.latencies
    p50, p99 = 1000 * np.percentile(latencies, [50, 99])
    first_tenth, *_, last_tenth = np.array_split(latencies, 10)
    cells = [
        f"{shape.asset_count:,}",
        shape.layout,
        title,
        f"{1e6 * result.cpu_seconds / result.reading_count:,.0f}",
        f"{result.cpu_seconds / result.wall_seconds:.1%}",
        f"{result.rss_megabytes:,.0f}",
        f"{p50:,.0f}, {p99:,.0f}",
        f"{np.median(last_tenth) - np.median(first_tenth):+.1f}",
        f"{result.outputs.normal_count / len(latencies):.1%}" if result.outputs.normal_count else "",
        "" if state_bytes is None else f"{state_bytes / result.reading_count:,.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def create_topics(deployment, layout):
    deployment.settings["inputs"]["sources"][0]["layout"] = layout
    deployment.create_topic("sensors", PARTITION_COUNT)
    deployment.create_topic("scores", PARTITION_COUNT)


def compute_linger_seconds(shape):
    """Return about the time for which plantwatch collects a batch under this load."""
    fill_seconds = CONSUME_COUNT / (shape.asset_count * MESSAGES_PER_READING[shape.layout])
    return min(max(fill_seconds, MAX_BUSY_LINGER_SECONDS), MAX_LINGER_SECONDS)


def measure_peer(peer, shape, options):
    with create_deployment() as deployment:
        create_topics(deployment, shape.layout)
        linger_seconds = options.linger or compute_linger_seconds(shape)
        rows_per_call = max(1, round(shape.asset_count * linger_seconds)) if peer == "shared" else 1
        peer_options = "--layout", shape.layout, "--linger", linger_seconds, "--rows-per-call", rows_per_call
        worker = start_peer(deployment, peer, simulate_reference_history(), *peer_options)
        outputs_per_reading = MESSAGES_PER_READING[shape.layout] if peer == "relay" else 1
        print_result(PEER_TITLES[peer], shape, measure_live(deployment, worker, shape, options, outputs_per_reading))


def get_database_megabytes(database_url):
    with sql.create_engine(database_url, poolclass=sql.NullPool).connect() as connection:
        return connection.scalar(sql.text("SELECT pg_database_size(current_database())")) / 1e6


def copy_models(database_url, trained_count, asset_count):
    """Give each asset from index `trained_count` a copy of a trained asset's row, which a worker loads separately."""
    with sql.create_engine(database_url, poolclass=sql.NullPool).begin() as connection:
        names = [column["name"] for column in sql.inspect(connection).get_columns("models")]
        columns = ", ".join(f'"{name}"' for name in names if name != "asset")
        statement = f"""
            INSERT INTO models (asset, {columns}) SELECT 'pump-' || copy_index, {columns}
            FROM generate_series({trained_count}, {asset_count - 1}) AS copy_index
            JOIN models ON asset = 'pump-' || mod(copy_index, {trained_count})
        """
        connection.execute(sql.text(statement))


def measure_page_milliseconds(worker):
    started_at = time.perf_counter()
    status, _ = worker.get("/")
    return f"{1000 * (time.perf_counter() - started_at):,.0f} ms" if status == 200 else f"failed with status {status}"


def measure_plantwatch(title, program, asset_count, shares_reference, options):
    """Train the fleet once, and print a row for each layout. Returns a sentence with the other measurements."""
    title += ", a fleet model" if shares_reference else ", a model each"
    with create_deployment() as training:
        database_url = training.settings["db"]
        environment = training.build_environment()
        history_path = training.directory / "histories.parquet"
        trained_count = min(asset_count, MAX_TRAINED_ASSET_COUNT)
        write_histories(history_path, trained_count, shares_reference)
        measure_command([*program, "db", "upgrade"], environment)
        schema_megabytes = get_database_megabytes(database_url)
        fleet_options = ("--asset", "pump-*", "--fleet") if shares_reference else ()
        usage = measure_command([*program, "train", history_path, *fleet_options], environment)
        results = [
            f"`train` of {trained_count:,} {usage.wall_seconds:.1f} s ({usage.cpu_seconds:.0f} CPU-s)",
            f"stored models {get_database_megabytes(database_url) - schema_megabytes:,.0f} MB",
        ]
        copy_models(database_url, trained_count, asset_count)
        for layout in options.layouts:
            shape = Shape(asset_count, layout)
            with Deployment(training.brokers, training.directory, database_url) as deployment:
                create_topics(deployment, layout)
                worker = deployment.start_worker(program=program).wait_until_ready()
                result = measure_live(deployment, worker, shape, options)
                page_time = measure_page_milliseconds(worker)
                worker.stop()
                print_result(title, shape, result, count_state_bytes(deployment, result))
        results.append(f"fleet page {page_time}")
        if options.retrain:
            results.append(f"`retrain` {measure_command([*program, 'retrain'], environment).wall_seconds:.1f} s")
    return f"{title}, {asset_count:,} assets: {', '.join(results)}."


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assets", nargs="+", type=int, default=[100, 1000, 10_000])
    parser.add_argument("--layouts", nargs="+", choices=MESSAGES_PER_READING, default=list(MESSAGES_PER_READING))
    parser.add_argument("--models", nargs="*", choices=("fleet", "each"), default=["fleet", "each"])
    parser.add_argument("--peers", nargs="*", choices=PEER_TITLES, default=list(PEER_TITLES))
    parser.add_argument("--baseline", metavar="EXECUTABLE", help="also measure this other version of plantwatch")
    parser.add_argument("--seconds", type=float, default=30, help="duration of each measurement")
    parser.add_argument("--warm-up", type=float, default=10, help="seconds between catching up and measuring")
    parser.add_argument("--linger", type=float, help="seconds that a peer collects a batch (default: as plantwatch)")
    parser.add_argument("--retrain", action="store_true", help="also time `retrain` on the recorded readings")
    return parser.parse_args()


def main():
    options = parse_options()
    os.environ.update(SINGLE_THREAD_BLAS)
    programs = {"plantwatch": PLANTWATCH_COMMAND} | ({"The baseline": (options.baseline,)} if options.baseline else {})
    summaries = []
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for asset_count in options.assets:
        for (title, program), models in product(programs.items(), options.models):
            if models == "fleet" or asset_count <= MAX_TRAINED_ASSET_COUNT:
                summaries.append(measure_plantwatch(title, program, asset_count, models == "fleet", options))
        for layout, peer in product(options.layouts, options.peers):
            measure_peer(peer, Shape(asset_count, layout), options)
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    main()
