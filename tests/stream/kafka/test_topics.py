"""Topic creation and validation."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException

from worker.errors import FatalError, InvalidInputError
from worker.settings import load_settings
from worker.stream.kafka.clients import create_admin_client
from worker.stream.kafka.metadata import fetch_cluster_metadata
from worker.stream.kafka.topics import STATE_TUNINGS, TOPIC_CONFIGS, create_topic, find_topic_problems, prepare_topics


class RestrictedAdminClient:
    """The admin client of a cluster whose policy rejects a topic unless `is_allowed(config)`."""

    def __init__(self, broker_count, is_allowed=lambda config: True):
        self.topics = {}
        self.brokers = range(broker_count)
        self.is_allowed = is_allowed

    def list_topics(self, timeout):
        return self

    def create_topics(self, new_topics, request_timeout):
        [new_topic] = new_topics
        future = Future()
        if self.is_allowed(new_topic.config):
            self.topics[new_topic.topic] = new_topic
            future.set_result(None)
        else:
            future.set_exception(KafkaException(KafkaError(KafkaError.POLICY_VIOLATION)))
        return {new_topic.topic: future}


def create_state_topic(admin_client):
    create_topic(admin_client, "state", 12, TOPIC_CONFIGS["state"], STATE_TUNINGS)
    return admin_client.topics["state"]


def create_existing_topic(deployment, suffix, config):
    deployment.create_topic(suffix, **config)
    return load_settings(**deployment.settings)


@pytest.mark.parametrize(("broker_count", "expected"), [(1, (1, "1")), (2, (2, "1")), (3, (3, "2")), (9, (3, "2"))])
def test_replication_follows_the_broker_count(broker_count, expected):
    topic = create_state_topic(RestrictedAdminClient(broker_count))
    assert (topic.replication_factor, topic.config["min.insync.replicas"]) == expected


def test_state_topic_gets_50_mib_segments_where_smaller_ones_are_rejected():
    topic = create_state_topic(RestrictedAdminClient(3, lambda config: int(config["segment.bytes"]) >= 52_428_800))
    assert topic.config == {"cleanup.policy": "compact", "min.insync.replicas": "2", "segment.bytes": "52428800"}


def test_state_topic_is_created_where_only_its_cleanup_policy_may_be_set():
    topic = create_state_topic(RestrictedAdminClient(3, lambda config: set(config) == {"cleanup.policy"}))
    assert topic.config == {"cleanup.policy": "compact"}


def test_advice_for_a_rejected_topic_lists_only_the_required_configuration():
    with pytest.raises(FatalError, match=r"create it with partitions=12, cleanup\.policy=compact$"):
        create_state_topic(RestrictedAdminClient(3, lambda config: False))


@pytest.mark.parametrize(
    ("suffix", "config", "expected_text"),
    [
        ("commands", {"cleanup.policy": "compact", "retention.ms": -1}, "cleanup.policy=compact"),
        ("commands", {"retention.ms": -1, "retention.bytes": 1000}, "retention.bytes=1000"),
        ("by-asset", {"cleanup.policy": "compact,delete"}, "cleanup.policy=compact,delete"),
        ("state", {}, "cleanup.policy=delete"),
        ("sources", {}, "cleanup.policy=delete"),
    ],
)
def test_topic_that_would_lose_data_is_refused(deployment, suffix, config, expected_text):
    with pytest.raises(FatalError, match=f"{suffix} has {expected_text}"):
        prepare_topics(create_existing_topic(deployment, suffix, config))


def test_single_replica_is_a_problem_only_on_several_brokers(deployment):
    settings = create_existing_topic(deployment, "scores", {})
    cluster = fetch_cluster_metadata(settings)
    assert not list(find_topic_problems(settings, cluster))
    [problem] = find_topic_problems(settings, SimpleNamespace(topics=cluster.topics, brokers=range(3)))
    assert "has replication.factor=1, min.insync.replicas=1" in problem.message
    assert "set replication.factor=3, min.insync.replicas=2" in problem.message
    assert not problem.is_fatal


@pytest.mark.parametrize("mechanism", ["AWS_MSK_IAM", "OAUTHBEARER"])
def test_msk_iam_settings_are_refused_with_the_alternatives(mechanism):
    settings = load_settings(brokers="127.0.0.1:1", kafka={"sasl.mechanism": mechanism})
    with pytest.raises(InvalidInputError, match=r"IAM.*SCRAM-SHA-512"):
        create_admin_client(settings)
