"""Creates the worker's topics, and validates those that already exist."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import structlog
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource, NewTopic

from worker.errors import FatalError
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_admin_client
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import fetch_cluster_metadata

log = structlog.get_logger()

type TopicConfig = Mapping[str, str]

DEFAULT_SENSOR_TOPIC = "sensors"
MAX_REPLICATION_FACTOR = 3
MIN_MESSAGE_BYTES = 256 << 10  # Blocks of readings are split to fit this.
DEFAULT_BATCH_BYTES = 1_000_000  # librdkafka's `batch.size`.

_COMPACTED = frozendict({"cleanup.policy": "compact"})
_UNCOMPACTED = frozendict({"cleanup.policy": "delete"})  # Compaction would keep one message for each asset.
# With any other value, Kafka deletes data that the worker needs.
TOPIC_CONFIGS: Mapping[str, TopicConfig] = frozendict(
    scores=frozendict(),
    alerts=_UNCOMPACTED,
    dead_letters=_UNCOMPACTED,
    by_asset=_UNCOMPACTED,
    records=_UNCOMPACTED,
    commands=_UNCOMPACTED | {"retention.ms": "-1", "retention.bytes": "-1"},  # Every worker replays the whole log.
    forwarded=_COMPACTED,
    state=_COMPACTED,
)
SOURCES_CONFIG = _COMPACTED  # That topic is created only if a source needs it.
# Small segments that are compacted early keep a restore short. The first of these that the cluster accepts is used.
STATE_TUNINGS: tuple[TopicConfig, ...] = (
    frozendict({"segment.bytes": str(16 << 20), "min.cleanable.dirty.ratio": "0.1"}),
    frozendict({"segment.bytes": str(50 << 20)}),  # Confluent Cloud's minimum.
)
# The other topics have little traffic, and a single partition keeps each of them ordered.
PARTITIONED_TOPICS = frozenset({"scores", "records", "by_asset", "state"})
REJECTED_CONFIG_CODES = frozenset({KafkaError.INVALID_CONFIG, KafkaError.POLICY_VIOLATION, KafkaError.INVALID_REQUEST})


class Replication(NamedTuple):
    factor: int
    min_insync_replicas: int

    def __str__(self) -> str:
        return f"replication.factor={self.factor}, min.insync.replicas={self.min_insync_replicas}"


class TopicProblem(NamedTuple):
    message: str
    is_fatal: bool  # It loses data even if nothing fails, so a worker refuses to start.


def select_replication(cluster: ClusterMetadata) -> Replication:
    """Return the strongest replication, up to MAX_REPLICATION_FACTOR, that accepts writes with one broker down."""
    factor = min(MAX_REPLICATION_FACTOR, len(cluster.brokers))
    return Replication(factor, max(1, factor - 1))


def prepare_topics(settings: Settings, sensor_topics: Iterable[str] = ()) -> Settings:
    """Create the missing internal topics, and the default sensor topic if it is among `sensor_topics`.

    Returns `settings` with the size limits that the topics impose.
    Raises FatalError if another sensor topic is missing, or an internal topic is misconfigured or cannot be created.
    """
    cluster = fetch_cluster_metadata(settings)
    existing_topics = cluster.topics
    admin_client = create_admin_client(settings)
    for topic in sensor_topics:
        if topic.startswith("^") or topic in existing_topics:
            continue
        if topic != DEFAULT_SENSOR_TOPIC:
            raise FatalError(
                f"topic {topic} does not exist, or may not be read: create it, or name another with --topic"
            )
        create_topic(admin_client, topic, settings.topics.partitions, {})
        log.warning(f"topic {topic} did not exist and was created empty: publish to it, or name another with --topic")
    for topic_key, config in TOPIC_CONFIGS.items():
        topic = settings.get_topic_name(topic_key)
        if topic not in existing_topics:
            partition_count = settings.topics.partitions if topic_key in PARTITIONED_TOPICS else 1
            create_topic(admin_client, topic, partition_count, config, STATE_TUNINGS if topic_key == "state" else ())
    for problem in find_topic_problems(settings, cluster):
        if problem.is_fatal:
            raise FatalError(problem.message)
        log.warning(problem.message)
    limits = {
        topic_key: _get_message_limit(_fetch_topic_config(admin_client, settings.get_topic_name(topic_key)))
        for topic_key in TOPIC_CONFIGS
    }
    return _apply_message_limits(settings, limits)


def create_topic(
    admin_client: AdminClient,
    topic: str,
    partition_count: int,
    config: TopicConfig,
    tunings: Iterable[TopicConfig] = (),
) -> None:
    """Create `topic` unless it exists, and wait until it appears in the metadata. Raises FatalError on failure.

    `config` is required. The first of `tunings` that the cluster accepts is added to it.
    """
    replication = select_replication(admin_client.list_topics(timeout=REQUEST_TIMEOUT_SECONDS))
    durable_config = {**config, "min.insync.replicas": str(replication.min_insync_replicas)}
    # Some managed services fix min.insync.replicas, and reject any request that sets it.
    for candidate in (*({**durable_config, **tuning} for tuning in tunings), durable_config, dict(config)):
        new_topic = NewTopic(topic, partition_count, replication.factor, config=candidate)
        try:
            admin_client.create_topics([new_topic], request_timeout=REQUEST_TIMEOUT_SECONDS)[topic].result()
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() in REJECTED_CONFIG_CODES and candidate != config:
                continue
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                config_text = "".join(f", {key}={value}" for key, value in config.items())
                raise FatalError(
                    f"cannot create topic {topic} ({error.str()}):"
                    f" create it with partitions={partition_count}{config_text}"
                ) from None
        break
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while topic not in admin_client.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics and time.monotonic() < deadline:
        time.sleep(0.05)


def find_topic_problems(settings: Settings, cluster: ClusterMetadata) -> Iterator[TopicProblem]:
    """Yield the problems of the internal topics in `cluster`. An entry that it does not report is not checked."""
    admin_client = create_admin_client(settings)
    expected_replication = select_replication(cluster)
    for topic_key, required_config in {**TOPIC_CONFIGS, "sources": SOURCES_CONFIG}.items():
        if (topic := settings.get_topic_name(topic_key)) not in cluster.topics:
            continue
        config = _fetch_topic_config(admin_client, topic)
        for name, expected in required_config.items():
            if (actual := config.get(name, expected)) != expected:
                consequence = f"so Kafka would delete what plantwatch needs: set it to {expected}"
                yield TopicProblem(f"topic {topic} has {name}={actual}, {consequence}", is_fatal=True)

        replication = Replication(
            min((len(partition.replicas) for partition in cluster.topics[topic].partitions.values()), default=0),
            int(config.get("min.insync.replicas", expected_replication.min_insync_replicas)),
        )
        if not (
            replication.factor >= expected_replication.factor
            and expected_replication.min_insync_replicas <= replication.min_insync_replicas
            and replication.min_insync_replicas <= max(1, replication.factor - 1)
        ):
            consequence = f"so the loss of one broker can stop scoring or lose data: set {expected_replication}"
            yield TopicProblem(f"topic {topic} has {replication}, {consequence}", is_fatal=False)

        if topic_key != "dead_letters" and (limit := _get_message_limit(config)) < MIN_MESSAGE_BYTES:
            consequence = f"so a large batch can stop the worker: set it to at least {MIN_MESSAGE_BYTES}"
            yield TopicProblem(f"topic {topic} has max.message.bytes={limit}, {consequence}", is_fatal=False)


def _fetch_topic_config(admin_client: AdminClient, topic: str) -> TopicConfig:
    resource = ConfigResource("topic", topic)
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while True:
        future = admin_client.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS)[resource]
        try:
            return {name: entry.value for name, entry in future.result().items()}
        except KafkaException as exception:
            error = exception.args[0]
            # A new topic reaches each broker at a different time.
            if error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART or time.monotonic() > deadline:
                raise classify_kafka_error(error, topic) from None
        time.sleep(0.05)


def _get_message_limit(config: TopicConfig) -> int:
    return int(config.get("max.message.bytes", DEFAULT_BATCH_BYTES))


def _apply_message_limits(settings: Settings, limits: Mapping[str, int]) -> Settings:
    """A topic's `max.message.bytes` limits each batch of messages, and lz4 expands random bytes by up to 0.4%."""
    batch_bytes = min(int(settings.kafka.get("batch.size", DEFAULT_BATCH_BYTES)), *limits.values())
    dead_letter_bytes = min(
        settings.topics.dead_letter_bytes,
        limits["dead_letters"],
        int(settings.kafka.get("message.max.bytes", DEFAULT_BATCH_BYTES)),
    )
    return settings.model_copy(
        update={
            "kafka": settings.kafka | {"batch.size": batch_bytes - batch_bytes // 200},
            "topics": replace(settings.topics, dead_letter_bytes=dead_letter_bytes),
        }
    )
