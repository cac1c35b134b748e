"""Measure the worker's throughput and latency against its peers: deploy/with-services python -m benchmarks.stream"""

import argparse
import multiprocessing
import os
import signal
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
from confluent_kafka import Producer
from msgspec.structs import replace

from benchmarks.deployments import create_deployment, create_tail_consumer, start_peer
from benchmarks.plants import DEFAULT_DATA_DIRECTORY, load_dataset
from benchmarks.processes import SINGLE_THREAD_BLAS, get_cpu_seconds
from tests.support.deployment import CommittedReader, wait_until
from worker.monitoring.backtesting.simulation import HISTORY_ROW_COUNT, START, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND, to_timestamp
from worker.store import database, models
from worker.stream.replay import merge_readings
from worker.stream.serialization import NativeReading

LIVE_START = START + HISTORY_ROW_COUNT * SECOND
PARTITION_COUNT = 4
ROUND_COUNT = 6  # after one warm-up round
ROWS_PER_AUDIT_WINDOW = 3600
LATENCY_ASSET_COUNT = 10
TICKS_PER_SECOND = 1000  # each tick publishes one reading of every asset
LATENCY_WARM_UP_SECONDS = 10
LATENCY_SECONDS = 30
IDLE_SECONDS = 15


@dataclass(frozen=True)
class Case:
    title: str
    records_per_round: int = 360_000  # ten hours of ten assets, so that a round closes whole audit windows
    asset_count: int = 10
    peer: str | None = None  # a key of stream_peers.PEERS, or None for plantwatch
    peer_linger_seconds: float = 0.5
    agents: str | None = "scorer"  # None for the default agents
    is_faulty: bool = False


class Comparison(NamedTuple):
    dataset: str
    cases: list[Case]  # each is compared with SCORER


SCORER = Case("The scorer")
BATCHED_PEER = Case("A batched confluent-kafka, msgspec and LOF loop", peer="per-asset")
RELAY = Case("A relay that only copies each message", peer="relay", peer_linger_seconds=0.004)
COMPARISONS = {
    "pump": Comparison("pump", [BATCHED_PEER, RELAY]),
    "noise": Comparison("noise", [BATCHED_PEER, RELAY]),
    "frameworks": Comparison(
        "pump",
        [
            Case("A Faust agent calling LOF on each record", 10_000, peer="faust"),
            Case("A Quix Streams app calling LOF on each record", 10_000, peer="quix"),
        ],
    ),
    "loads": Comparison(
        "pump",
        [
            Case("The scorer, 1,000 assets", asset_count=1000),
            Case("Scorer, recorder and auditor, with PostgreSQL", agents="scorer,recorder,auditor"),
            Case("The scorer, every reading anomalous", is_faulty=True),
            RELAY,
        ],
    ),
}
if (DEFAULT_DATA_DIRECTORY / "plant/skab").is_dir():
    COMPARISONS["skab"] = Comparison("skab", [BATCHED_PEER, RELAY])


@cache
def load_skab_values():
    return np.vstack([asset.history.values for asset in load_dataset("skab")])


def generate_readings(dataset, asset, row_count, seed, start=START):
    """Seed 0 is the history. SKAB has too few healthy rows, so its even rows train and its odd rows are cycled."""
    readings = simulate_pump(asset, row_count, seed, start)
    if dataset == "noise":
        return replace(readings, values=np.random.default_rng(seed).normal(size=readings.values.shape).round(4))
    if dataset == "skab":
        skab_values = load_skab_values()
        values = skab_values[1::2].take(500 * seed + np.arange(row_count), 0, mode="wrap") if seed else skab_values[::2]
        return replace(readings, times=readings.times[: len(values)], values=values.copy())
    return readings


def generate_history(dataset):
    return generate_readings(dataset, "history", HISTORY_ROW_COUNT, 0)


@cache
def train_dataset_model(dataset):
    return train_model(generate_history(dataset), TrainingConfig())


def generate_runs(asset_count, row_count, is_faulty=False, dataset="pump"):
    runs = [
        generate_readings(dataset, f"pump-{index}", row_count, index + 1, LIVE_START) for index in range(asset_count)
    ]
    return [inject_fault(run, "flow", 0, row_count, -20) for run in runs] if is_faulty else runs


def encode_messages(runs):
    """Return the (key, value) of every reading, in time order."""
    return [(asset, value) for _, asset, value in merge_readings([run] for run in runs)]


@contextmanager
def deploy_models(asset_count, dataset="pump"):
    """Yield a deployment in which each asset has its own stored copy of one model."""
    with create_deployment() as deployment:
        engine = database.connect(deployment.settings["db"])
        for index in range(asset_count):
            models.save_model(engine, f"pump-{index}", train_dataset_model(dataset))
        engine.dispose()
        deployment.create_topic("sensors", PARTITION_COUNT)
        deployment.create_topic("scores", PARTITION_COUNT)
        yield deployment


def start_case(deployment, case, dataset="pump"):
    if case.peer:
        return start_peer(deployment, case.peer, generate_history(dataset), "--linger", case.peer_linger_seconds)
    return deployment.start_worker(*(("--agents", case.agents) if case.agents else ())).wait_until_ready()


def run_rounds(case, dataset, scale):
    """Yield, for each round's backlog, the worker's CPU seconds per record and its main process's RSS in MB."""
    rows_per_round = max(1, round(scale * case.records_per_round / case.asset_count))
    runs = generate_runs(case.asset_count, rows_per_round * (1 + ROUND_COUNT), case.is_faulty, dataset)
    with deploy_models(0 if case.peer else case.asset_count, dataset) as deployment:
        worker = start_case(deployment, case, dataset)
        sent_count = 0

        def is_drained():
            assert worker.is_alive, worker.log
            if case.agents == "scorer":
                return deployment.count_committed_inputs() >= sent_count
            time.sleep(0.5)  # each scrape costs the worker CPU time
            window_count = sent_count // case.asset_count // ROWS_PER_AUDIT_WINDOW * case.asset_count
            is_recorded = worker.get_metric("plantwatch_recorded_readings_total") >= sent_count
            return is_recorded and worker.get_metric("plantwatch_audits_total") >= window_count

        for start_row in range(0, len(runs[0]), rows_per_round):
            backlog = encode_messages(run.select_rows(slice(start_row, start_row + rows_per_round)) for run in runs)
            # The worker is suspended while publishing, so that it gets a whole backlog and both cores.
            worker.process.send_signal(signal.SIGSTOP)
            deployment.produce(backlog)
            sent_count += len(backlog)
            initial_cpu_seconds = get_cpu_seconds(worker)
            worker.process.send_signal(signal.SIGCONT)
            wait_until(is_drained, case.title, 600)
            cpu_seconds = get_cpu_seconds(worker) - initial_cpu_seconds
            yield cpu_seconds / len(backlog), psutil.Process(worker.process.pid).memory_info().rss / 1e6
        verify_scores(deployment, case, sent_count)


def verify_scores(deployment, case, expected_count):
    """Assert that every record has a score, and that at least 90% have the status that `case` is meant to cause."""
    expected_text = b'"values"' if case is RELAY else b'"anomalous"' if case.is_faulty else b'"normal"'
    with closing(CommittedReader(deployment.brokers, deployment.get_topic_name("scores"))) as reader:
        matches = [expected_text in message.value() for message in reader.read_new()]
    assert len(matches) == expected_count, f"{len(matches)} scores for {expected_count} records"
    assert sum(matches) > 0.9 * expected_count


def compare_throughput(comparison, scale):
    """Print a row for each case. Their rounds are interleaved, because a machine's speed drifts."""
    cases = [SCORER, *comparison.cases]
    with ExitStack() as stack:
        rounds_by_case = [stack.enter_context(closing(run_rounds(case, comparison.dataset, scale))) for case in cases]
        _warm_up, *rounds = zip(*rounds_by_case, strict=True)
    costs_by_case, megabytes_by_case = np.array(rounds).T
    scorer_costs = costs_by_case[0]
    for case, costs, megabytes in zip(cases, costs_by_case, megabytes_by_case, strict=True):
        ratio = costs.sum() / scorer_costs.sum()
        round_ratios = costs / scorer_costs
        cells = [
            case.title,
            comparison.dataset,
            f"{1 / costs.mean():,.0f}",
            "" if case.peer else f"{1 / ratio:.0%}",
            f"{ratio:.2f}× ({round_ratios.min():.2f} to {round_ratios.max():.2f})" if case.peer else "",
            f"{megabytes.max():,.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def publish_ticks(brokers, topic, sent_times):
    """Publish one reading of every asset each tick, and store the tick's monotonic time in `sent_times`."""
    producer = Producer({"bootstrap.servers": brokers, "linger.ms": 1, "partitioner": "murmur2_random"})
    producer.list_topics(topic)
    messages = iter(encode_messages(generate_runs(LATENCY_ASSET_COUNT, len(sent_times))))
    started_at = time.monotonic()
    for tick in range(len(sent_times)):
        time.sleep(max(0, started_at + tick / TICKS_PER_SECOND - time.monotonic()))
        sent_times[tick] = time.monotonic()
        for key, value in islice(messages, LATENCY_ASSET_COUNT):
            producer.produce(topic, value, key)
        producer.poll(0)
    producer.flush()


def receive_scores(deployment, worker, expected_count):
    """Return (monotonic arrival time, message values) for each batch that a read_committed consumer receives."""
    consumer = create_tail_consumer(deployment, "scores")
    arrivals = []
    received_count = 0
    with closing(consumer):
        while received_count < expected_count:
            assert worker.is_alive, worker.log
            if batch := [message.value() for message in consumer.consume(10_000, 0.002)]:
                arrivals.append((time.monotonic(), batch))
                received_count += len(batch)
    return arrivals


def measure_latency(case, scale):
    """Print the latency from producing a reading to consuming its score, and the CPU use when idle afterwards."""
    warm_up_tick_count = round(scale * LATENCY_WARM_UP_SECONDS * TICKS_PER_SECOND)
    tick_count = warm_up_tick_count + round(scale * LATENCY_SECONDS * TICKS_PER_SECOND)
    context = multiprocessing.get_context("spawn")
    sent_times = context.RawArray("d", tick_count)
    with deploy_models(LATENCY_ASSET_COUNT) as deployment:
        worker = start_case(deployment, case)
        context.Process(target=publish_ticks, args=(deployment.brokers, deployment.sensor_topic, sent_times)).start()
        arrivals = receive_scores(deployment, worker, LATENCY_ASSET_COUNT * tick_count)
        audit_count = worker.get_metric("plantwatch_audits_total")
        time.sleep(scale * 5)  # pending audits finish
        initial_cpu_seconds = get_cpu_seconds(worker)
        time.sleep(scale * IDLE_SECONDS)
        idle_utilization = (get_cpu_seconds(worker) - initial_cpu_seconds) / (scale * IDLE_SECONDS)

    decoder = msgspec.json.Decoder(NativeReading)
    latencies = []
    for arrived_at, batch in arrivals:
        ticks = ((to_timestamp(decoder.decode(score).time) - LIVE_START) // SECOND for score in batch)
        latencies += [1000 * (arrived_at - sent_times[tick]) for tick in ticks if tick >= warm_up_tick_count]
    p50, p99, maximum = np.percentile(latencies, [50, 99, 100])
    print(
        f"{case.title}, at {LATENCY_ASSET_COUNT * TICKS_PER_SECOND:,} records a second with {audit_count:.0f} audits: "
        f"p50 {p50:.0f} ms, p99 {p99:.0f} ms, max {maximum:.0f} ms. Idle: {idle_utilization:.1%} of a core.\n"
    )


def main():
    all_names = ["latency", *COMPARISONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=all_names)
    parser.add_argument("--scale", type=float, default=1.0, help="fraction of the full size")
    arguments = parser.parse_args()
    names = arguments.names or all_names
    os.environ.update(SINGLE_THREAD_BLAS)
    if "latency" in names:  # first, before the broker has gigabytes to flush and delete
        for case in (Case("The worker", agents=None), RELAY):
            measure_latency(case, arguments.scale)
    print("| Work | Data | Records a CPU-second | Of the scorer's | Scorer's speed-up (by round) | Resident MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name in names:
        if name in COMPARISONS:
            compare_throughput(COMPARISONS[name], arguments.scale)


if __name__ == "__main__":
    main()
