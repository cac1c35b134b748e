"""Temporary deployments on the Kafka and PostgreSQL servers that deploy/with-services started."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from tests.support.databases import create_postgres_database
from tests.support.deployment import TIMEOUT_SECONDS, Deployment, WorkerProcess
from worker.readings import Readings

FRAMEWORK_PEERS = ("faust", "quix")
# These peers need older libraries than plantwatch, so `make bench` installs them in an environment of their own.
FRAMEWORKS_PYTHON = Path(os.environ.get("FRAMEWORKS_PYTHON", Path(__file__).parents[1] / ".venv/frameworks/bin/python"))


@contextmanager
def create_deployment[T: Deployment](deployment_class: type[T] = Deployment, *arguments: object) -> Iterator[T]:
    """Yield a deployment with its own directory, database and topics. `arguments` go to `deployment_class`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        create_postgres_database(os.environ["PLANTWATCH_DB"]) as database_url,
        deployment_class(os.environ["PLANTWATCH_BROKERS"], directory, database_url, *arguments) as deployment,
    ):
        yield deployment


def start_peer(deployment: Deployment, peer: str, history: Readings, *options: object) -> WorkerProcess:
    """Start `benchmarks.stream_peers` with this `peer` and these command-line `options`."""
    history_path = deployment.directory / "history.npy"
    np.save(history_path, history.values)
    python = FRAMEWORKS_PYTHON if peer in FRAMEWORK_PEERS else sys.executable
    command = [python, Path(__file__).with_name("stream_peers.py")]
    arguments = [peer, deployment.brokers, deployment.name, history_path, *options]
    return deployment.start_worker(program=[*map(str, command + arguments)])


def create_tail_consumer(deployment: Deployment, suffix: str) -> Consumer:
    """Return a low-latency read_committed consumer at the beginning of every partition of an existing topic."""
    consumer = Consumer(
        {
            "bootstrap.servers": deployment.brokers,
            "group.id": "benchmark",
            "enable.auto.commit": False,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 100,
        }
    )
    topic = deployment.get_topic_name(suffix)
    partitions = consumer.list_topics(topic, TIMEOUT_SECONDS).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    return consumer
