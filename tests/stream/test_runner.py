"""Kafka fences a member when another joins under its instance name, and sometimes when a broker restarts."""

from contextlib import closing

from tests.support.deployment import encode_native_messages, wait_until
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.settings import load_settings
from worker.stream.kafka.consumer import join_group


def test_worker_that_is_fenced_once_rejoins(deployment):
    deployment.create_topic()
    worker = deployment.start_worker("--agents", "scorer", instance="one").wait_until_ready()
    settings = load_settings(**deployment.settings)
    with closing(join_group(settings, "scorer", [deployment.sensor_topic], "one")) as duplicate_member:
        while not duplicate_member.has_joined:
            duplicate_member.fetch_messages(0.01)
    worker.wait_until(lambda: "duplicate of its instance name" in worker.log)
    deployment.produce(encode_native_messages(simulate_pump("pump", 20)))
    worker.wait_until(lambda: deployment.count_committed_inputs() == 20)
    assert len(deployment.read_json("scores")) == 20


def test_one_of_two_workers_with_the_same_instance_name_exits_with_the_cause(deployment):
    deployment.create_topic()
    workers = [deployment.start_worker("--agents", "scorer", instance="one").wait_until_ready()]
    workers.append(deployment.start_worker("--agents", "scorer", instance="one"))
    [exited_worker] = wait_until(lambda: [worker for worker in workers if not worker.is_alive], "a worker to exit")
    assert exited_worker.process.returncode == 1
    assert "give each its own --instance" in exited_worker.log
