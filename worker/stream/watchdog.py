"""Ends a worker that is stuck, since few supervisors act on /healthz."""

import faulthandler
import signal
import threading
import time
from collections.abc import Callable, Container

import numpy as np
from numba import typeof, types
from numpy.typing import NDArray

from detectors.arrays import Int64Array
from detectors.jit.decorators import kernel
from worker.errors import FatalError
from worker.stream.health import HealthMonitor

TICK_SECONDS = 0.5
TIMEOUT_TICK_COUNT = 60
RESET_TICK_COUNT = 10
STACK_DUMP_SIGNAL = int(signal.SIGUSR1)
EXIT_MESSAGE = b"plantwatch: the watchdog timed out: the interpreter is blocked, or the worker did not stop\n"

_usleep = types.ExternalFunction("usleep", types.intc(types.uintc))
_raise = types.ExternalFunction("raise", types.intc(types.intc))
_write = types.ExternalFunction("write", types.intp(types.intc, types.uintp, types.uintp))
_exit = types.ExternalFunction("_exit", types.void(types.intc))


def start_watchdog(
    health: HealthMonitor,
    critical_names: Container[str],
    on_error: Callable[[Exception], None],
    tick_seconds: float = TICK_SECONDS,
) -> None:
    """Call `on_error` when an agent in `critical_names` is stuck.

    If the process still runs TIMEOUT_TICK_COUNT ticks later, or no Python thread can take the GIL for that long, every
    thread's stack is written to stderr and the process exits with 1.
    """
    elapsed_ticks = np.zeros(1, np.int64)

    def reset_until_stuck() -> None:
        # A single failure may only mean that the whole process was suspended.
        previous_failures: set[str] = set()
        while True:
            elapsed_ticks[0] = 0
            failures = {failure for name, failure in health.get_expired_agents().items() if name in critical_names}
            if repeated_failures := failures & previous_failures:
                on_error(FatalError(f"agent {min(repeated_failures)}"))
                return
            previous_failures = failures
            time.sleep(RESET_TICK_COUNT * tick_seconds)

    faulthandler.register(STACK_DUMP_SIGNAL)
    arguments = (elapsed_ticks, round(tick_seconds * 1e6), np.frombuffer(EXIT_MESSAGE, np.uint8))
    _exit_after_timeout.compile(tuple(map(typeof, arguments)))  # type: ignore[attr-defined]  # Loading needs the GIL.
    threading.Thread(target=_exit_after_timeout, args=arguments, name="watchdog-timer", daemon=True).start()
    threading.Thread(target=reset_until_stuck, name="watchdog", daemon=True).start()


@kernel
def _exit_after_timeout(elapsed_ticks: Int64Array, tick_microseconds: int, message: NDArray[np.uint8]) -> None:
    """Runs without the GIL. It counts ticks instead of reading a clock, so that a suspended process is not ended."""
    while elapsed_ticks[0] < TIMEOUT_TICK_COUNT:
        _usleep(tick_microseconds)
        elapsed_ticks[0] += 1
    _raise(STACK_DUMP_SIGNAL)
    _write(2, message.ctypes.data, len(message))
    _exit(1)
