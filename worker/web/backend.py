"""Runs the services for the console and the API, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from cachetools import TTLCache

from worker.errors import FatalError, InvalidInputError, TransientError
from worker.monitoring.messages import Command
from worker.services.actions import ActionRequest, ModelRequest, change_model, compute_request_id, prepare_command
from worker.services.database import Engine
from worker.services.errors import ConflictError, NotFoundError
from worker.services.model_overview import ModelVersion
from worker.settings import Settings
from worker.stream import commands
from worker.web.auth import PRINCIPAL_KEY, resolve_author

SERVICE_ERRORS = (InvalidInputError, TransientError, FatalError)
MAX_REMEMBERED_REQUESTS = 10_000
REQUEST_MEMORY_SECONDS = 3600


def get_error_status(error: Exception) -> int:
    """Return the HTTP status for one of SERVICE_ERRORS."""
    match error:
        case NotFoundError():
            return 404
        case ConflictError():
            return 409
        case InvalidInputError():
            return 400
        case _:
            return 503


class Backend:
    """Each kind of work has its own pool: neither a long series nor a wait for Kafka delays a page or an agent."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings = settings
        self.engine = engine
        self._read_executor = ThreadPoolExecutor(3, "console")
        self._series_executor = ThreadPoolExecutor(2, "console-series")
        self._action_executor = ThreadPoolExecutor(8, "console-action")
        self._results: TTLCache[str, asyncio.Future[Any]] = TTLCache(MAX_REMEMBERED_REQUESTS, REQUEST_MEMORY_SECONDS)

    async def run_read[T](self, read: Callable[[], T], *, is_series: bool = False) -> T:
        return await asyncio.wrap_future((self._series_executor if is_series else self._read_executor).submit(read))

    async def submit_request(
        self, request: web.Request, body: ActionRequest | ModelRequest, idempotency_key: str
    ) -> Command | ModelVersion:
        """Apply `body` under the author that `request` authenticates.

        An equal request with an equal, non-empty `idempotency_key` gets the first one's result, unless that failed.
        """
        body = msgspec.structs.replace(body, by=resolve_author(self.settings.web, request[PRINCIPAL_KEY], body.by))
        request_id = compute_request_id(body, idempotency_key)
        future = self._results.get(request_id)
        if future is None or (future.done() and future.exception()):
            apply_request = partial(self._apply_request, body, request_id)
            future = self._results[request_id] = asyncio.wrap_future(self._action_executor.submit(apply_request))
        # A browser aborts the first request of a double click, which must not cancel the second.
        result: Command | ModelVersion = await asyncio.shield(future)
        return result

    async def close(self, _: web.Application) -> None:
        for executor in (self._read_executor, self._series_executor, self._action_executor):
            executor.shutdown(wait=False, cancel_futures=True)

    def _apply_request(self, body: ActionRequest | ModelRequest, request_id: str) -> Command | ModelVersion:
        if isinstance(body, ModelRequest):
            return change_model(self.engine, body)
        command = prepare_command(self.engine, body, request_id)
        commands.send_command(self.settings, command)
        return command
