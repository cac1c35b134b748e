"""Runs an agent's blocking I/O in its own thread, so that nothing blocks Faust's event loop."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import structlog
from confluent_kafka import KafkaException

from worker.errors import TransientError
from worker.stream.health import HealthMonitor
from worker.stream.kafka.errors import MemberFencedError, classify_kafka_error

log = structlog.get_logger()

RESTART_DELAY_SECONDS = 1.0
# Kafka stores a rejoined member's new id only when the rebalance completes, so a coordinator that fails before then
# fences it. A second worker with the same name fences it every few seconds.
MAX_FENCING_COUNT = 3
FENCING_WINDOW_SECONDS = 30.0


class Job(Protocol):
    """An agent's work. `poll`, `process` and `commit` are called in that order for each batch, never concurrently.

    After a TransientError or a retriable Kafka error, the job is closed, and a new one resumes from the last commit.
    Any other error stops the worker.
    """

    @property
    def is_ready(self) -> bool: ...

    def poll(self) -> Any:
        """Return the next batch, or None after at most about 0.5 s. Runs in the runner's thread."""

    def process(self, batch: Any) -> Any:
        """Return the result to commit. The Faust agent calls it."""

    def commit(self, result: Any) -> None:
        """Make `result` durable. Runs in the runner's thread."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class JobSpec:
    """An agent that consumes from Kafka. If `is_critical`, the worker exits when the agent's heartbeat times out."""

    name: str
    create_job: Callable[[], Job]
    is_critical: bool = False


@dataclass(frozen=True)
class PeriodicTaskSpec:
    """An agent that calls the blocking `run_once` every `interval_seconds`, and again at once while it returns True.

    After a TransientError it is retried at the next interval. Liveness fails if a call exceeds `timeout_seconds`.
    """

    name: str
    run_once: Callable[[], bool]
    interval_seconds: float
    timeout_seconds: float


class JobRunner(threading.Thread):
    """Runs the job of `spec` until `stop_event` is set, and recreates it after transient errors.

    `process_batch` passes a batch to the Faust agent and returns its result. `on_error` receives any fatal error.
    """

    def __init__(
        self,
        spec: JobSpec,
        process_batch: Callable[[Job, Any], Any],
        health: HealthMonitor,
        on_error: Callable[[Exception], None],
    ) -> None:
        super().__init__(name=spec.name, daemon=True)
        self.spec = spec
        self.stop_event = threading.Event()
        self._process_batch = process_batch
        self._health = health
        self._on_error = on_error
        health.record_heartbeat(spec.name, "starting")

    def run(self) -> None:
        fencing_times = deque[float](maxlen=MAX_FENCING_COUNT)
        try:
            while not self.stop_event.is_set():
                try:
                    self._run_job()
                except TransientError as error:
                    self._wait_before_restart(str(error))
                except MemberFencedError:
                    fencing_times.append(time.monotonic())
                    is_repeated = fencing_times[-1] - fencing_times[0] < FENCING_WINDOW_SECONDS
                    if is_repeated and len(fencing_times) == MAX_FENCING_COUNT:
                        raise
                    self._wait_before_restart("Kafka fenced this worker as a duplicate of its instance name")
        except Exception as error:
            self._health.record_heartbeat(self.name, "stopped by an error", timeout_seconds=0)
            self._on_error(error)

    def _wait_before_restart(self, cause: str) -> None:
        log.warning("restarting from the last commit", agent=self.name, problem=cause)
        self._health.record_heartbeat(self.name, cause)
        self.stop_event.wait(RESTART_DELAY_SECONDS)

    def _run_job(self) -> None:
        try:
            with closing(self.spec.create_job()) as job:
                while not self.stop_event.is_set():
                    if (batch := job.poll()) is not None:
                        job.commit(self._process_batch(job, batch))
                    cause = None if job.is_ready else "waiting for its partitions, state or models"
                    self._health.record_heartbeat(self.name, cause)
        except KafkaException as error:
            raise classify_kafka_error(error.args[0]) from None
