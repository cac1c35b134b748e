"""The watchdog ends its process, so each test runs it in a child."""

import signal
import subprocess
import sys
import time

from worker.stream.watchdog import EXIT_MESSAGE, TIMEOUT_TICK_COUNT

TICK_SECONDS = 0.015
SETUP_CODE = f"""
import ctypes, sys, time
from worker.stream.health import HealthMonitor
from worker.stream.watchdog import start_watchdog
health = HealthMonitor()
start_watchdog(health, ["scorer"], lambda error: print(error, flush=True), {TICK_SECONDS})
print("started", flush=True)
"""


def start_child(code):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child = subprocess.Popen([sys.executable, "-c", SETUP_CODE + code], text=True, **pipes)
    assert child.stdout.readline() == "started\n"
    return child


def test_process_exits_when_a_native_call_holds_the_gil_but_not_when_it_is_suspended():
    child = start_child("input(); print('alive', flush=True); ctypes.PyDLL(None).sleep(100)")
    child.send_signal(signal.SIGSTOP)
    time.sleep(1.5 * TIMEOUT_TICK_COUNT * TICK_SECONDS)
    child.send_signal(signal.SIGCONT)
    output, errors = child.communicate("\n", timeout=60)
    assert (child.returncode, output) == (1, "alive\n")
    assert 'File "<string>"' in errors
    assert errors.endswith(EXIT_MESSAGE.decode())


def test_stuck_critical_agent_is_reported_and_ends_a_process_that_does_not_stop():
    child = start_child("""
health.record_heartbeat("recorder", timeout_seconds=0)
health.record_heartbeat("scorer", timeout_seconds=0)
time.sleep(100)
""")
    output, _ = child.communicate(timeout=60)
    assert (child.returncode, output) == (1, "agent scorer: stuck\n")
