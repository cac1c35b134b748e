"""Exactly-once delivery: after any worker or server failure, the outputs equal those of the baseline run."""

import signal

import pytest

from deploy.services import KafkaServer
from tests.chaos.conftest import WORKLOAD
from tests.chaos.fault_injection import INJECTION_LOG_PREFIX, build_faulty_command
from tests.chaos.output_comparison import OutputHashes, RunOutputs, find_mismatches
from tests.chaos.random_faults import ChaosRunner
from tests.chaos.workload_deployment import WorkloadDeployment
from tests.support.delay_proxy import create_kafka_proxy
from tests.support.deployment import TIMEOUT_SECONDS, wait_until
from tests.support.prometheus import assert_alerts_fire, build_series

pytestmark = pytest.mark.timeout(400)
INJECTION_POINTS = {
    "scorer": ("scored", "outputs sent", "offsets sent", "committed"),
    "recorder": ("recording", "recorded"),
    "auditor": ("auditing",),
}


def test_find_mismatches_counts_lost_duplicated_and_differing_outputs():
    baseline_outputs = RunOutputs({"scores": OutputHashes(zip("abcdd", "11111", strict=True))}, {})
    actual = RunOutputs(
        {"scores": OutputHashes(zip("bbbcd", "11121", strict=True))}, {"silences": OutputHashes(["a1", "a2", "b1"])}
    )
    assert find_mismatches(baseline_outputs, actual) == {"scores": (2, 2, 1), "silences": (0, 1, 0)}
    assert not find_mismatches(baseline_outputs, baseline_outputs)


def test_random_worker_and_server_faults_preserve_outputs(baseline_outputs, private_postgres, tmp_path):
    steps = [("kill", "broker"), ("pause", "database"), ("rebalance storm",), ("delete offsets",)]
    with (
        KafkaServer(listeners=("PROXIED",)) as kafka,
        create_kafka_proxy([kafka]) as proxy,
        WorkloadDeployment(kafka.address, tmp_path, private_postgres.url, WORKLOAD) as system,
    ):
        runner = ChaosRunner(system, [kafka], proxy, private_postgres, seed=1)
        assert not find_mismatches(baseline_outputs, runner.run_workload(2, steps))


def test_kill_at_each_injection_point_preserves_outputs(system, baseline_outputs):
    steps = [(agent, point) for agent, points in INJECTION_POINTS.items() for point in points]
    for number, (agent, point) in enumerate(steps, 1):
        system.publish_workload(number / len(steps))
        agents = "scorer,recorder,auditor" if agent == "auditor" else agent
        worker = system.start_worker("--agents", agents, program=build_faulty_command(point), instance="one")
        assert worker.process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    system.start_worker(instance="one")
    assert not find_mismatches(baseline_outputs, system.drain_and_collect())


def test_kill_without_transactions_duplicates_outputs(system, baseline_outputs):
    system.publish_workload()
    worker = system.start_worker(
        "--agents", "scorer", program=build_faulty_command("outputs sent", use_transactions=False), instance="one"
    )
    assert worker.process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    system.start_worker(instance="one")
    differences = find_mismatches(baseline_outputs, system.drain_and_collect())
    assert differences["scores"].duplicated == differences["stored readings"].duplicated > 0


@pytest.mark.parametrize(("agents", "point"), [("scorer", "scored"), ("scorer,recorder", "recording")])
def test_worker_paused_past_session_timeout_is_fenced_and_recovers(system, baseline_outputs, agents, point):
    system.publish_workload(0.3)
    paused_worker = system.start_worker("--agents", agents, program=build_faulty_command(point, "pause"))
    wait_until(lambda: INJECTION_LOG_PREFIX in paused_worker.log, "the pause")
    successor = system.start_worker()
    system.publish_workload(0.6)
    if agents == "scorer":
        successor.wait_until(lambda: system.has_scored(0.6), "the successor to score")
    else:
        successor.wait_until(
            lambda: successor.get_metric("plantwatch_recorded_readings_total"), "the successor to record"
        )
    paused_worker.send_signal(signal.SIGCONT)
    paused_worker.wait_until(lambda: "restarting from the last commit" in paused_worker.log, "the worker to be fenced")
    paused_worker.wait_until_ready()
    assert not find_mismatches(baseline_outputs, system.drain_and_collect())


def test_rebalance_moves_state_and_models_with_partitions(system, baseline_outputs):
    def get_worker_metrics(metric):
        return [worker.get_metric(metric) for worker in (first, second)]

    first = system.start_worker()
    system.publish_workload(0.1)  # episodes are open
    first.wait_until(lambda: system.has_scored(0.1))
    second = system.start_worker("--agents", "scorer,recorder").wait_until_ready()
    second.wait_until(lambda: all(get_worker_metrics("plantwatch_models")), "each to hold some models")
    second.wait_until(
        lambda: sum(get_worker_metrics("plantwatch_models")) == WORKLOAD.asset_count - 1, "no model to be held twice"
    )
    system.publish_workload(0.45)
    second.wait_until(lambda: second.get_metric("plantwatch_readings_total"))
    assert second.stop() == 0
    assert not find_mismatches(baseline_outputs, system.drain_and_collect())


def test_scoring_continues_during_database_outage_and_recorder_catches_up(
    brokers, private_postgres, baseline_outputs, tmp_path
):
    with WorkloadDeployment(brokers, tmp_path, private_postgres.url, WORKLOAD) as system:
        worker = system.start_worker()
        system.publish_workload(0.2)
        worker.wait_until(lambda: len({score["asset"] for score in system.read_json("scores")}) == WORKLOAD.asset_count)
        private_postgres.stop()
        alert_count = len(system.read_messages("alerts"))
        system.publish_workload()
        worker.wait_until(lambda: len(system.read_messages("scores")) == WORKLOAD.reading_count, "every score")
        assert len(system.read_messages("alerts")) > alert_count
        worker.wait_until(lambda: "recorder" in worker.get("/readyz")[1], "readiness to name the recorder")
        assert worker.get("/healthz")[0] == 200
        worker.wait_until(lambda: worker.get_metric("plantwatch_lag_messages", agent="recorder") > 0, "its lag")
        samples = worker.get_metric_samples()
        assert_alerts_fire(build_series(samples, 6), {6: ["PlantwatchNotReady"]})
        private_postgres.start()
        assert not find_mismatches(baseline_outputs, system.drain_and_collect())


def test_agent_exception_stops_worker_without_committing_offsets(system, baseline_outputs):
    system.publish_workload()
    for agent, point in (("scorer", "scored"), ("scorer,recorder", "recording")):
        worker = system.start_worker("--agents", agent, program=build_faulty_command(point, "raise"), instance="one")
        assert worker.process.wait(TIMEOUT_SECONDS) == 1
        assert "injected agent failure" in worker.log
    system.start_worker(instance="one")
    assert not find_mismatches(baseline_outputs, system.drain_and_collect())


def test_sigterm_does_not_wait_for_hung_agent_and_work_is_repeated(system, baseline_outputs):
    system.publish_workload()
    worker = system.start_worker(program=build_faulty_command("offsets sent", "hang"), instance="one")
    worker.wait_until(lambda: INJECTION_LOG_PREFIX in worker.log)
    processes = worker.get_process_tree()
    assert worker.stop() == 0
    wait_until(
        lambda: not any(process.is_running() and process.status() != "zombie" for process in processes),
        "its children to end",
    )
    system.start_worker(instance="one")
    assert not find_mismatches(baseline_outputs, system.drain_and_collect())


def test_two_deployments_share_input_topic_without_interference(system, baseline_outputs, tmp_path):
    with WorkloadDeployment(system.brokers, tmp_path, None, WORKLOAD) as other_system:
        other_system.settings["inputs"] = system.settings["inputs"]
        # A busy machine can exceed the short timeouts, which also restarts an agent.
        other_system.settings["kafka"] = system.settings["kafka"] = {}
        other_worker = other_system.start_worker("--agents", "scorer", instance="same")
        worker = system.start_worker(instance="same").wait_until_ready()
        other_worker.wait_until_ready()
        assert not find_mismatches(baseline_outputs, system.drain_and_collect())
        other_worker.wait_until(other_system.has_scored)
        other_worker.wait_until(lambda: len(other_system.read_messages("scores")) == WORKLOAD.reading_count)
        assert "restarting from" not in worker.log + other_worker.log
