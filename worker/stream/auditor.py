"""The auditor agent: FOLOF on each closed window, in a child process so that scoring never waits for it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import NamedTuple

import structlog

from worker.errors import FatalError, TransientError
from worker.logs import configure_logging
from worker.readings import get_current_timestamp
from worker.settings import Settings
from worker.store import database
from worker.store.audits import AuditSummary
from worker.stream import metrics

# Only the child process loads these.
lazy from worker.services.auditing import audit_due_windows, count_pending_windows
lazy from worker.services.retention import apply_retention

AUDIT_INTERVAL_SECONDS = 2.0
AUDIT_TIMEOUT_SECONDS = 900.0  # For one batch of windows.
MAX_BATCH_WINDOW_COUNT = 50
RETENTION_INTERVAL_SECONDS = 300
CHILD_NICENESS = 10
# When the worker is killed, multiprocessing's resource tracker removes the pool's semaphores, and would write a
# warning that is not JSON to the log. It inherits sys.warnoptions.
RESOURCE_TRACKER_WARNING_FILTER = "ignore:resource_tracker:UserWarning"


class AuditBatchResult(NamedTuple):
    audits: list[AuditSummary]
    pending_window_count: int


class Auditor:
    """Audits windows under leases held by `owner`. If an audit fails, its lease expires and the window is retried.

    `get_local_assets` returns the assets to audit first, or None for no preference. `on_audit` receives each audit.
    """

    def __init__(
        self,
        settings: Settings,
        owner: str,
        get_local_assets: Callable[[], Collection[str] | None],
        on_audit: Callable[[AuditSummary], None],
    ) -> None:
        self._settings = settings
        self._owner = owner
        self._get_local_assets = get_local_assets
        self._on_audit = on_audit
        self._retention_due_at = time.monotonic()
        self._executor = _create_executor()

    def audit_batch(self) -> bool:
        """Audit up to MAX_BATCH_WINDOW_COUNT due windows, and return whether more may be due.

        Raises TransientError if an audit fails, the database is unavailable or the child process dies.
        """
        applies_retention = time.monotonic() >= self._retention_due_at
        try:
            result = self._submit_batch(applies_retention).result()
        except BrokenProcessPool:
            raise TransientError("the audit process has died") from None
        if applies_retention:
            self._retention_due_at = time.monotonic() + RETENTION_INTERVAL_SECONDS
        metrics.AUDITS.inc(len(result.audits))
        metrics.AUDIT_BACKLOG.set(result.pending_window_count)
        for audit in result.audits:
            self._on_audit(audit)
        return len(result.audits) == MAX_BATCH_WINDOW_COUNT

    def close(self) -> None:
        self._executor.kill_workers()  # Leases and transactions make this safe at any point.

    def _submit_batch(self, applies_retention: bool) -> Future[AuditBatchResult]:
        arguments = (self._settings, self._owner, self._get_local_assets(), applies_retention)
        try:
            return self._executor.submit(_run_audit_batch, *arguments)
        except BrokenProcessPool:
            self._executor = _create_executor()
            return self._executor.submit(_run_audit_batch, *arguments)


def _create_executor() -> ProcessPoolExecutor:
    if RESOURCE_TRACKER_WARNING_FILTER not in sys.warnoptions:
        sys.warnoptions.append(RESOURCE_TRACKER_WARNING_FILTER)
    context = multiprocessing.get_context("spawn")  # A fork would inherit locks that librdkafka's threads hold.
    other_children = set(multiprocessing.active_children())
    executor = ProcessPoolExecutor(1, context, initializer=_initialize_child)
    executor.submit(os.getpid)  # The pool starts its process on the first task. Let its imports run during startup.
    # The initializer runs only after those imports, which would delay the scorer's own start.
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + CHILD_NICENESS
    for child in set(multiprocessing.active_children()) - other_children:
        if child.pid:
            os.setpriority(os.PRIO_PROCESS, child.pid, niceness)
    return executor


def _initialize_child() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # The parent handles those that are sent to the process group.
    configure_logging()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's process would otherwise outlive a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


_get_engine = cache(database.connect)


def _run_audit_batch(
    settings: Settings, owner: str, local_assets: Collection[str] | None, applies_retention: bool
) -> AuditBatchResult:
    """Runs in the child process. With `applies_retention`, it also deletes what has expired."""
    try:
        engine = _get_engine(settings.db)
        audits = audit_due_windows(
            engine, owner, get_current_timestamp(), settings.storage.audit_idle, MAX_BATCH_WINDOW_COUNT, local_assets
        )
        if applies_retention:
            apply_retention(engine, settings.storage, get_current_timestamp())
        return AuditBatchResult(audits, count_pending_windows(engine))
    except TransientError, FatalError:
        raise
    except Exception as error:
        structlog.get_logger().exception("an audit failed")
        raise TransientError(f"an audit failed with {type(error).__name__}") from None
