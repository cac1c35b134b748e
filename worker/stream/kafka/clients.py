"""Creates Kafka clients from the settings, and commits transactions."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

import structlog
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from worker.errors import InvalidInputError, TransientError
from worker.settings import Settings
from worker.stream.kafka.errors import REBALANCE_CODES, CommitRejectedError

log = structlog.get_logger()

REQUEST_TIMEOUT_SECONDS = 10.0
COMMIT_TIMEOUT_SECONDS = REQUEST_TIMEOUT_SECONDS + 2  # For both requests, of which only one is ever slow.
DISABLED_LOGGER = logging.Logger("librdkafka", logging.CRITICAL + 1)


def uses_consumer_protocol(settings: Settings) -> bool:
    """Return whether groups use `group.protocol=consumer`, in which the broker assigns partitions and sets timeouts."""
    return settings.kafka.get("group.protocol") == "consumer"


def create_consumer(settings: Settings, group: str, **properties: Any) -> Consumer:
    """Create a read_committed consumer of group `<settings.name>.<group>` that never commits automatically.

    `properties` are librdkafka properties with `_` in place of `.`. They override `settings.kafka`.
    """
    defaults: dict[str, Any] = {
        "fetch.queue.backoff.ms": 10,  # A full queue would otherwise stall fetching for one second.
        "fetch.wait.max.ms": 250,
        "topic.metadata.refresh.interval.ms": 15_000,  # The delay before new partitions and matching topics are read.
    }
    required = {
        "group_id": f"{settings.name}.{group}",
        "enable_auto_commit": False,
        "enable_auto_offset_store": False,
        "isolation_level": "read_committed",
    }
    if not uses_consumer_protocol(settings):
        defaults |= {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 1_000}
        required["partition_assignment_strategy"] = "cooperative-sticky"
    return _create_client(Consumer, settings, defaults, required | properties)


def create_producer(settings: Settings, **properties: Any) -> Producer:
    """Create an idempotent producer with the Java client's partitioner. `properties` are as in `create_consumer`."""
    defaults = {"compression.type": "lz4", "partitioner": "murmur2_random", "retry.backoff.ms": 10}
    if "transactional_id" in properties:
        defaults["transaction.timeout.ms"] = 15_000  # Bounds how long a dead worker blocks read_committed consumers.
        defaults["linger.ms"] = 100  # The commit flushes everything, and fewer wake-ups cost less CPU.
        defaults["metadata.recovery.strategy"] = "none"  # Otherwise a broker restart blocks a commit indefinitely.
    return _create_client(Producer, settings, defaults, {"enable_idempotence": True} | properties)


def create_admin_client(settings: Settings, **properties: Any) -> AdminClient:
    """Create an admin client. `properties` are as in `create_consumer`."""
    return _create_client(AdminClient, settings, {}, properties)


def _create_client[Client: (Consumer, Producer, AdminClient)](
    client_class: type[Client], settings: Settings, defaults: dict[str, Any], required: dict[str, Any]
) -> Client:
    """`settings.kafka` overrides `defaults`. `required`, on which the delivery guarantees depend, overrides both."""
    if not settings.brokers:
        raise InvalidInputError("no Kafka address: give --brokers HOST:PORT or set PLANTWATCH_BROKERS")
    _validate_sasl_mechanism(settings)
    properties: dict[str, Any] = {
        "bootstrap.servers": settings.brokers,
        "client.id": settings.name,
        "reconnect.backoff.max.ms": 1_000,
        "error_cb": lambda error: log.warning("kafka", problem=error.str()),
    }
    if "debug" not in settings.kafka:
        properties |= {"log_level": 0, "logger": DISABLED_LOGGER}  # Errors reach error_cb or are raised.
    properties |= defaults | settings.kafka
    # Callback properties, such as error_cb, are spelt with an underscore.
    properties |= {name if callable(value) else name.replace("_", "."): value for name, value in required.items()}
    try:
        return client_class(properties)
    except KafkaException as error:
        raise InvalidInputError(f"setting kafka: {error.args[0].str()}") from None


def _validate_sasl_mechanism(settings: Settings) -> None:
    """Reject the settings of AWS IAM, with which a client would wait indefinitely for a token from a callback."""
    mechanism = str(settings.kafka.get("sasl.mechanism") or settings.kafka.get("sasl.mechanisms")).upper()
    has_token_source = (
        str(settings.kafka.get("sasl.oauthbearer.method")).lower() == "oidc"
        or "enable.sasl.oauthbearer.unsecure.jwt" in settings.kafka
    )
    if mechanism == "AWS_MSK_IAM" or (mechanism == "OAUTHBEARER" and not has_token_source):
        raise InvalidInputError(
            f"setting kafka: sasl.mechanism={mechanism} needs a token callback, as Amazon MSK's IAM does, and"
            " plantwatch has none: use SCRAM-SHA-512, a client certificate, or sasl.oauthbearer.method=oidc"
        )


def run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` in a daemon thread. An executor's thread is joined at exit, and a Kafka call may never return."""
    future: Future[Result] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=resolve_future, daemon=True).start()
    return future


def commit_transaction(producer: Producer, client: Consumer, offsets: list[TopicPartition]) -> None:
    """Add `offsets` of `client`'s group to the producer's open transaction, and commit it.

    Raises CommitRejectedError if a rebalance intervened, KafkaException on another error, and TransientError if it
    times out.
    """
    group_metadata = client.consumer_group_metadata()

    def send_offsets_and_commit() -> None:
        try:
            producer.send_offsets_to_transaction(offsets, group_metadata, REQUEST_TIMEOUT_SECONDS)
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() not in REBALANCE_CODES:
                raise
            raise CommitRejectedError(f"Kafka: {error.str()}") from None
        producer.commit_transaction(REQUEST_TIMEOUT_SECONDS)

    try:
        run_in_background(send_offsets_and_commit).result(COMMIT_TIMEOUT_SECONDS)
    except TimeoutError:
        # librdkafka ignores its timeout when the coordinator has gone. The next producer fences this one.
        raise TransientError(f"Kafka: the commit timed out after {COMMIT_TIMEOUT_SECONDS:g} s") from None
