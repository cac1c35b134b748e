"""The progress monitor on real Kafka, with a manual clock."""

import math
from contextlib import closing

import pytest
from confluent_kafka import Producer, TopicPartition

from deploy.services import find_free_port
from tests.support.deployment import wait_until
from tests.support.fake_kafka import FakeClock
from worker.errors import TransientError
from worker.settings import load_settings
from worker.stream import metrics
from worker.stream.kafka.clients import create_consumer
from worker.stream.kafka.consumer import join_group
from worker.stream.kafka.topics import prepare_topics
from worker.stream.progress import monitor as monitor_module
from worker.stream.progress.monitor import OWNER_TIMEOUT_SECONDS, STALL_TIMEOUT_SECONDS, create_progress_monitor


@pytest.fixture
def settings(deployment):
    deployment.create_topic()
    return prepare_topics(load_settings(**deployment.settings))


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def rebalance_groups(monkeypatch):
    """The group of each rebalance that a monitor requests."""
    groups = []
    monkeypatch.setattr(monitor_module, "trigger_rebalance", lambda settings, group: groups.append(group))
    return groups


def get_gauge(gauge):
    return next(sample.value for sample in gauge.collect()[0].samples if sample.labels == {"agent": "scorer"})


def check_repeatedly(monitors, clock, seconds):
    """Sample twice, advance `clock` by `seconds` and sample again. Returns the last sample's errors."""
    for step_seconds in (0, 0, seconds):
        clock.advance(step_seconds)
        errors = []
        for monitor in monitors:
            try:
                monitor.check_progress()
            except TransientError as error:
                errors.append(str(error))
    return errors


def commit_offset(settings, deployment, partition, offset):
    with closing(create_consumer(settings, "scorer")) as client:
        client.commit(offsets=[TopicPartition(deployment.sensor_topic, partition, offset)], asynchronous=False)


def test_stall_raises_one_alert_for_all_workers_and_clears_on_progress(deployment, settings, clock, rebalance_groups):
    deployment.produce([("pump", "reading")] * 10)
    [partition] = {message.partition() for message in deployment.read_messages("sensors")}
    monitors = [create_progress_monitor(settings, "scorer", clock) for _ in range(2)]
    assert check_repeatedly(monitors, clock, STALL_TIMEOUT_SECONDS - 1) == []
    errors = check_repeatedly(monitors, clock, 1)
    assert len(errors) == 2
    assert f"{deployment.sensor_topic} partition {partition}" in errors[0]
    assert (get_gauge(metrics.LAG), get_gauge(metrics.STALLED_PARTITIONS)) == (10, 1)

    restarted_monitor = create_progress_monitor(settings, "scorer", clock)
    check_repeatedly([restarted_monitor], clock, 1)
    [raised] = deployment.read_json("alerts")
    assert (raised["event"], raised["kind"], raised["summary"]) == ("raised", "input", errors[0])

    commit_offset(settings, deployment, partition, 10)
    assert check_repeatedly([restarted_monitor, *monitors], clock, 1) == []
    assert [(alert["id"], alert["event"]) for alert in deployment.read_json("alerts")[1:]] == [
        (raised["id"], "cleared")
    ]
    assert (get_gauge(metrics.LAG), get_gauge(metrics.STALLED_PARTITIONS)) == (0, 0)


def test_aborted_messages_are_no_stall_but_an_open_transaction_is(deployment, settings, clock, rebalance_groups):
    producer = Producer({"bootstrap.servers": deployment.brokers, "transactional.id": deployment.name})
    producer.init_transactions()
    monitor = create_progress_monitor(settings, "scorer", clock)
    producer.begin_transaction()
    producer.produce(deployment.sensor_topic, "reading", partition=0)
    producer.flush()
    assert check_repeatedly([monitor], clock, STALL_TIMEOUT_SECONDS)

    producer.abort_transaction()
    wait_until(lambda: not check_repeatedly([monitor], clock, STALL_TIMEOUT_SECONDS), "the abort marker")
    assert get_gauge(metrics.LAG) == 0


def test_idle_group_is_left_alone(deployment, settings, clock, rebalance_groups):
    commit_offset(settings, deployment, 0, 0)
    assert check_repeatedly([create_progress_monitor(settings, "scorer", clock)], clock, 3600) == []
    assert (rebalance_groups, deployment.read_json("alerts")) == ([], [])


def test_owner_that_commits_nothing_while_it_restores_is_left_alone(deployment, settings, clock, rebalance_groups):
    deployment.produce([("pump", "reading")])
    with closing(join_group(settings, "scorer", [deployment.sensor_topic], "one")) as member:
        while not member.has_joined:
            member.fetch_messages(0.01)
        check_repeatedly([create_progress_monitor(settings, "scorer", clock)], clock, 2 * OWNER_TIMEOUT_SECONDS)
    assert rebalance_groups == []


def test_lag_is_unknown_while_kafka_is_unreachable(settings, monkeypatch):
    monkeypatch.setattr("worker.stream.progress.sampler.REQUEST_TIMEOUT_SECONDS", 0.1)
    monitor = create_progress_monitor(
        settings.model_copy(update={"brokers": f"127.0.0.1:{find_free_port()}"}), "scorer"
    )
    with pytest.raises(TransientError):
        monitor.check_progress()
    assert math.isnan(get_gauge(metrics.LAG))


def test_partitions_orphaned_by_a_restart_between_rebalance_rounds_are_reassigned(deployment, settings, clock):
    def join_and_wait(instance):
        member = join_group(settings, "scorer", [deployment.sensor_topic], instance)
        while not member.has_joined:
            member.fetch_messages(0.01)
        return member

    def count_assigned_partitions():
        for member in (first, second):
            member.fetch_messages(0.05)
        return len(first.partitions) + len(second.partitions)

    with closing(join_and_wait("first")) as first:
        first.client.commit(offsets=[buffer.to_commit(0) for buffer in first.partitions.values()], asynchronous=False)
        second = join_and_wait("second")  # The first round ends here. `first` never serves its revocation.
    with closing(second), closing(join_and_wait("first")) as first:
        assert count_assigned_partitions() == 2
        check_repeatedly([create_progress_monitor(settings, "scorer", clock)], clock, OWNER_TIMEOUT_SECONDS)
        wait_until(lambda: count_assigned_partitions() == 4, "every partition to be assigned")
