"""Runs the scorers' database queries in a background thread, so that an outage does not stop the scoring."""

import threading
from collections.abc import Callable

import structlog

from worker.errors import TransientError

log = structlog.get_logger()

POLL_INTERVAL_SECONDS = 1.0
REFRESH_TIMEOUT_SECONDS = 0.25


class DatabasePoller:
    """Calls `refresh` every POLL_INTERVAL_SECONDS, on request, and again at once while it returns True."""

    def __init__(self, refresh: Callable[[], bool]) -> None:
        self.is_database_available = True
        self._refresh = refresh
        self._wake_event = threading.Event()
        self._waiters: list[threading.Event] = []

    def start(self, on_error: Callable[[Exception], None]) -> None:
        """Start the daemon thread. An error other than TransientError ends it, and is passed to `on_error`."""
        threading.Thread(target=self._run_loop, args=(on_error,), name="database-poller", daemon=True).start()

    def request_refresh(self) -> None:
        self._wake_event.set()

    def wait_for_refresh(self) -> None:
        """Wait at most REFRESH_TIMEOUT_SECONDS for a refresh that starts after this call. No wait during an outage."""
        if self.is_database_available:
            waiter = threading.Event()
            self._waiters.append(waiter)
            self.request_refresh()
            waiter.wait(REFRESH_TIMEOUT_SECONDS)

    def poll_once(self) -> None:
        """Refresh in the calling thread, and release the waiters that were queued before it."""
        waiters = [self._waiters.pop() for _ in range(len(self._waiters))]
        try:
            if self._refresh():
                self.request_refresh()
            self.is_database_available = True
        except TransientError as error:
            log.warning("scoring continues with the models in memory", problem=str(error))
            self.is_database_available = False
        for waiter in waiters:
            waiter.set()

    def _run_loop(self, on_error: Callable[[Exception], None]) -> None:
        try:
            while True:
                self._wake_event.clear()
                self.poll_once()
                self._wake_event.wait(POLL_INTERVAL_SECONDS)
        except Exception as error:
            on_error(error)
