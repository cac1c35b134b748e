"""The lifecycle of the auditor's child process, in a real worker."""

import json
import signal

import psutil
import pytest

from tests.support.deployment import wait_until
from tests.support.records import make_scores, write_records
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.readings import DAY
from worker.store import database
from worker.stream.auditor import CHILD_NICENESS


def wait_for_audit_process(worker):
    def find_audit_processes():
        return [process for process in worker.get_process_tree()[1:] if process.nice() >= CHILD_NICENESS]

    return worker.wait_until(find_audit_processes, "the audit process")[-1]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_killed_audit_process_is_replaced(deployment):
    worker = deployment.start_worker("--agents", "auditor")
    wait_for_audit_process(worker).kill()
    engine = database.connect(deployment.settings["db"])
    write_records(engine, [make_scores(simulate_pump("pump", 600))], now=START + DAY)
    engine.dispose()
    worker.wait_until(lambda: worker.get_metric("plantwatch_audits_total"), "an audit")


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_child_processes_exit_with_the_worker_and_log_only_json(deployment, stop_signal):
    worker = deployment.start_worker("--agents", "auditor").wait_until_ready()
    wait_for_audit_process(worker)
    children = worker.get_process_tree()[1:]
    worker.process.send_signal(stop_signal)
    worker.process.wait()
    wait_until(lambda: all(map(has_exited, children)), "the child processes to exit")
    assert all(json.loads(line)["event"] for line in worker.log.splitlines())
