"""The checks of `plantwatch check`. They are not a service because they use `worker.stream`, a higher layer."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress

from confluent_kafka import KafkaException
from confluent_kafka.admin import ClusterMetadata

from worker.errors import FatalError, InvalidInputError, TransientError
from worker.formatting import format_list
from worker.inputs.decoding.decoder import MessageDecoder
from worker.inputs.diagnostics import CheckResult, InputDiagnostics
from worker.services.database import get_model_sensors
from worker.settings import Settings
from worker.stream.connectors.preview import check_connector_source
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import fetch_cluster_metadata
from worker.stream.kafka.reader import read_latest_messages
from worker.stream.kafka.topics import TOPIC_CONFIGS, find_topic_problems
from worker.stream.scorer.certificate_scanner import CertificateScanner
from worker.stream.source_log import SourceLog


def run_preflight_checks(
    settings: Settings, sample_size: int, example_count: int, listen_seconds: float
) -> Iterator[CheckResult]:
    """Check the database, Kafka and up to `sample_size` messages of each source, without writing."""
    decoder = MessageDecoder(settings.inputs)
    diagnostics = InputDiagnostics(decoder)
    yield CheckResult("ok", "settings", f"valid, for the deployment {settings.name}")
    database_result, model_sensors = _check_database(settings)
    yield database_result
    try:
        cluster = fetch_cluster_metadata(settings)
        yield CheckResult("ok", "Kafka", f"{settings.brokers} answers; brokers: {len(cluster.brokers)}")
        yield from _check_worker_topics(settings, cluster)
        partitions_by_topic = {name: list(topic.partitions) for name, topic in sorted(cluster.topics.items())}
        _load_certificates(settings, decoder, cluster.topics)
        yield from _check_sensor_topics(settings, partitions_by_topic, diagnostics, sample_size, example_count)
        is_kafka_checked = True
    except (InvalidInputError, TransientError, FatalError, KafkaException) as error:
        cause = classify_kafka_error(error.args[0]) if isinstance(error, KafkaException) else error
        yield CheckResult("FAIL", "Kafka", str(cause).removeprefix("Kafka: "))
        is_kafka_checked = False
    for source in settings.inputs.connector_sources:
        yield from check_connector_source(
            settings.inputs, source, diagnostics, listen_seconds, sample_size, example_count
        )
    if model_sensors is not None and is_kafka_checked:
        yield from diagnostics.check_models(model_sensors)


def _load_certificates(settings: Settings, decoder: MessageDecoder, existing_topics: Collection[str]) -> None:
    """Give `decoder` the Sparkplug births that a worker would have, since the sample seldom includes them."""
    with closing(SourceLog(settings)) as source_log:
        stored_log = source_log if source_log.topic in existing_topics else None
        for topic in existing_topics:
            if converter := decoder.get_sparkplug_converter(topic):
                registry = converter.registries[topic]
                scanner = CertificateScanner(settings, topic, decoder, registry, stored_log, is_read_only=True)
                with closing(scanner), suppress(TransientError):  # A long topic is scanned only in part.
                    scanner.scan_until(0, sys.maxsize)


def _check_database(settings: Settings) -> tuple[CheckResult, dict[str, tuple[str, ...]] | None]:
    """Return the result and the sensors of each model in use, which are None if the check failed."""
    try:
        model_sensors = get_model_sensors(settings)
    except (TransientError, FatalError) as error:
        return CheckResult("FAIL", "database", str(error).removeprefix("database ")), None
    if model_sensors is None:
        return CheckResult("ok", "database", "empty; `plantwatch train` or `run` sets it up"), {}
    return CheckResult("ok", "database", f"up to date; models in use: {len(model_sensors):,}"), model_sensors


def _check_worker_topics(settings: Settings, cluster: ClusterMetadata) -> list[CheckResult]:
    try:
        messages = [problem.message for problem in find_topic_problems(settings, cluster)]
    except FatalError as error:
        messages = [str(error)]
    if messages:
        return [CheckResult("FAIL", "topics", message) for message in messages]
    missing_topics = [topic for topic in map(settings.get_topic_name, TOPIC_CONFIGS) if topic not in cluster.topics]
    if missing_topics:
        return [CheckResult("note", "topics", f"`plantwatch run` will create {', '.join(missing_topics)}")]
    return [CheckResult("ok", "topics", "the worker's topics exist and are configured correctly")]


def _check_sensor_topics(
    settings: Settings,
    partitions_by_topic: Mapping[str, list[int]],
    diagnostics: InputDiagnostics,
    sample_size: int,
    example_count: int,
) -> Iterator[CheckResult]:
    for source in settings.inputs.sources:
        if source.url:
            continue
        topics = [topic for topic in partitions_by_topic if settings.inputs.find_source(topic) is source]
        if not topics:
            yield CheckResult("FAIL", source.topic, _describe_missing_topic(settings, partitions_by_topic))
        for topic in topics:
            messages = read_latest_messages(settings, topic, partitions_by_topic[topic], sample_size)
            if not messages:
                yield CheckResult("note", topic, "the topic holds no messages")
                continue
            try:
                yield from diagnostics.check_messages(topic, messages, example_count)
            except TransientError as error:
                yield CheckResult("FAIL", topic, str(error))


def _describe_missing_topic(settings: Settings, existing_topics: Collection[str]) -> str:
    message = "no such topic, or no permission to read it: name another with --topic"
    candidates = [topic for topic in existing_topics if not topic.startswith(("_", f"{settings.name}."))]
    return f"{message}, such as {format_list(candidates)}" if candidates else message
