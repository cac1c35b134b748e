"""Maps librdkafka's error codes to the project's error classes."""

from confluent_kafka import KafkaError

from worker.errors import FatalError, TransientError

# Retrying cannot fix these: they need a change of credentials, ACLs or configuration.
NON_RETRIABLE_CODES = frozenset(
    {
        KafkaError._AUTHENTICATION,
        KafkaError.SASL_AUTHENTICATION_FAILED,
        KafkaError.TOPIC_AUTHORIZATION_FAILED,
        KafkaError.GROUP_AUTHORIZATION_FAILED,
        KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
        KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        KafkaError.MSG_SIZE_TOO_LARGE,
        KafkaError.INVALID_SESSION_TIMEOUT,
        KafkaError.INVALID_TRANSACTION_TIMEOUT,
    }
)
REBALANCE_CODES = frozenset(
    {KafkaError.ILLEGAL_GENERATION, KafkaError.REBALANCE_IN_PROGRESS, KafkaError.UNKNOWN_MEMBER_ID}
)


class CommitRejectedError(TransientError):
    """A rebalance overlapped a commit. The producer must be replaced, but the consumer remains usable."""


class MemberFencedError(FatalError):
    """The group coordinator has fenced this consumer, because it has another member id for its `group.instance.id`."""


def classify_kafka_error(error: KafkaError, topic: str | None = None) -> TransientError | FatalError:
    """Return the exception to raise for `error`. Its message names `topic`, if one is given."""
    error_class = FatalError if error.code() in NON_RETRIABLE_CODES else TransientError
    prefix = f"Kafka: topic {topic}" if topic else "Kafka"
    return error_class(f"{prefix}: {error.str()}")


def classify_group_error(error: KafkaError, is_static_member: bool) -> TransientError | FatalError:
    """Return the exception to raise for an error event of a group member."""
    # librdkafka reports FENCED_INSTANCE_ID as _FATAL, and the Python client cannot read the original code.
    # It is the only broker error that is fatal to a consumer under the classic group protocol.
    if error.code() == KafkaError._FATAL and not is_static_member:
        return FatalError(f"Kafka: {error.str()}")
    if error.code() == KafkaError._FATAL:
        return MemberFencedError(
            f"another worker has the same instance name: give each its own --instance (Kafka: {error.str()})"
        )
    return classify_kafka_error(error)
