"""What a worker determines before it joins its groups: its instance name, and a new group's start offsets."""

import fcntl
import itertools
import os
import socket
import tempfile
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec

from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_consumer
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import PartitionKey, fetch_cluster_metadata, fetch_offsets, match_partitions
from worker.stream.kafka.reader import TopicReader

type StartPosition = Literal["earliest", "latest"] | datetime


def acquire_instance_name(deployment_name: str) -> str:
    """Return `<hostname>-<n>` for the lowest n that is not locked on this host, and lock it until the process exits.

    A restarted worker therefore gets the same name, and regains its partitions without a rebalance.
    """
    for number in itertools.count(1):
        lock_path = Path(tempfile.gettempdir(), f"plantwatch-{deployment_name}-{number}.lock")
        with suppress(BlockingIOError, PermissionError):
            descriptor = os.open(lock_path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
    return f"{socket.gethostname()}-{number}"


def initialize_group_offsets(settings: Settings, topics: list[str], start_position: StartPosition) -> None:
    """Commit `start_position` as the scorer group's offsets, unless one of `topics` has an offset or state."""
    if start_position == "earliest":
        return
    keys = match_partitions(fetch_cluster_metadata(settings), topics)
    specs = [OffsetSpec.latest()]
    if isinstance(start_position, datetime):
        specs.append(OffsetSpec.for_timestamp(int(start_position.timestamp() * 1000)))
    with closing(create_consumer(settings, "scorer")) as client:
        try:
            committed = client.committed([TopicPartition(*key) for key in keys], timeout=3 * REQUEST_TIMEOUT_SECONDS)
            if keys and all(partition.offset < 0 for partition in committed) and not _has_state(settings, keys):
                # A partition with no message after the timestamp returns -1, and starts at its end.
                start_offsets = [
                    TopicPartition(*key, min(offset for offset in offsets if offset >= 0))
                    for key, offsets in fetch_offsets(settings, keys, *specs).items()
                ]
                client.commit(offsets=start_offsets, asynchronous=False)
        except KafkaException as error:
            raise classify_kafka_error(error.args[0]) from None


def _has_state(settings: Settings, keys: list[PartitionKey]) -> bool:
    """Return whether the partitions' topics were scored before. Kafka expires a group's offsets, but not its state."""
    key_prefixes = tuple({f"{topic}/".encode() for topic, _ in keys})
    with closing(TopicReader(settings, settings.get_topic_name("state"))) as reader:
        has_value = {message.key() or b"": bool(message.value()) for message in reader.read_to_end()}
    return any(is_live and key.startswith(key_prefixes) for key, is_live in has_value.items())
