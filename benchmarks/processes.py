"""Time and memory measurements of whole processes."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

PLANTWATCH_COMMAND = (sys.executable, "-c", "from worker.cli.main import main; main()")
SINGLE_THREAD_BLAS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Bytecode caching is enabled, because an installed package has its bytecode.
SINGLE_THREAD_ENVIRONMENT = os.environ | SINGLE_THREAD_BLAS | {"POLARS_MAX_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


class ProcessUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_rss_gigabytes: float


def measure_command(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None, run_count: int = 1
) -> ProcessUsage:
    """Run `command` `run_count` times and return the fastest run. Exits with its stderr if it fails."""
    usages = []
    for _ in range(run_count):
        started_at = time.perf_counter()
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            error_output = process.stderr.read()
            _, wait_status, usage = os.wait4(process.pid, 0)
        if wait_status:
            raise SystemExit(error_output)
        wall_seconds = time.perf_counter() - started_at
        usages.append(ProcessUsage(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9))
    return min(usages)


def get_cpu_seconds(*workers) -> float:
    """Return the user and system time of these WorkerProcesses and their live children."""
    cpu_times = [process.cpu_times() for worker in workers for process in worker.get_process_tree()]
    return sum(times.user + times.system for times in cpu_times)
