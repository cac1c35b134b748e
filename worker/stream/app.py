"""The worker: a Faust app whose agents receive their batches from job runners, through in-memory channels."""

import asyncio
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import faust
import structlog
from aiohttp.web import Application

from worker.errors import FatalError, TransientError
from worker.settings import Settings, WebConfig
from worker.store import Engine
from worker.store.audits import AuditSummary
from worker.stream import metrics
from worker.stream.agents import AGENTS, AgentContext
from worker.stream.health import HealthMonitor
from worker.stream.progress.monitor import build_progress_tasks
from worker.stream.runner import Job, JobRunner, JobSpec, PeriodicTaskSpec
from worker.stream.runtime import tune_interpreter
from worker.stream.watchdog import start_watchdog

log = structlog.get_logger()

SHUTDOWN_TIMEOUT_SECONDS = 3.5  # For the agents to commit. Uncommitted work is repeated after a restart.
FAUST_STOP_TIMEOUT_SECONDS = 0.5


class WorkItem(NamedTuple):
    function: Callable[[], Any]
    future: Future[Any]


class FaustApp(faust.App):
    class BootStrategy(faust.app.base.BootStrategy):
        enable_kafka = False  # confluent-kafka does the I/O. Faust's costs 60 times more, and is not transactional.
        enable_sensors = False


class Worker:
    """Runs the agents of `AGENTS` that `agent_names` lists.

    Construct it inside the event loop, add routes to `web_app`, optionally set `on_audit`, and then await `run`.
    `on_audit` is called from the auditor's thread.
    """

    def __init__(self, settings: Settings, instance: str, engine: Engine, agent_names: Collection[str]) -> None:
        self.settings = settings
        self.instance = instance
        self.engine = engine
        self.agent_names = agent_names
        self.loop = asyncio.get_running_loop()
        self.health = HealthMonitor()
        self.runners: list[JobRunner] = []
        self.on_audit: Callable[[AuditSummary], None] = lambda audit: None
        self.stop_event = asyncio.Event()
        self.port = _select_port(settings.web)
        self._error: Exception | None = None
        self._exit_stack = ExitStack()
        self._app = FaustApp(
            settings.name,
            broker="confluent://unused",  # The default driver fails on import.
            datadir=self._exit_stack.enter_context(tempfile.TemporaryDirectory()),  # Required, though it has no tables.
            web_bind=settings.web.host,
            web_port=self.port,
            web_in_thread=False,
            web_router_enabled=False,
            web_tables_enabled=False,
            loop=self.loop,
        )
        self._app.finalize()
        self.web_app: Application = self._app.web.web_app  # type: ignore[attr-defined]

    async def run(self, detect_stalls: bool = False) -> None:
        """Run until SIGINT, SIGTERM or `stop_event`. Raises the error that stopped an agent, if any.

        `detect_stalls` needs a real broker. It also starts the watchdog, so the process must exit after this returns.
        """
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            self.loop.add_signal_handler(signal_number, self.stop_event.set)
        context = self._register_agents()
        if detect_stalls:
            self._start_stall_detection(context)
        tune_interpreter()
        await self._app.start()
        self._app.flow_control.resume()  # Otherwise a send to a channel blocks.
        for runner in self.runners:
            runner.start()
        log.info("started", instance=self.instance, agents=list(self.agent_names), port=self.port)
        await self.stop_event.wait()
        await self._shut_down()
        if self._error:
            raise self._error

    def stop_with_error(self, error: Exception) -> None:
        """Stop the worker, and make `run` raise the first such `error`. Any thread may call it."""
        self._error = self._error or error
        self.loop.call_soon_threadsafe(self.stop_event.set)

    async def _shut_down(self) -> None:
        for runner in self.runners:
            runner.stop_event.set()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while any(runner.is_alive() for runner in self.runners) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._app.stop(), FAUST_STOP_TIMEOUT_SECONDS)
        self._exit_stack.close()

    def _register_agents(self) -> AgentContext:
        context = AgentContext(
            self.settings, self.instance, self.engine, self.stop_with_error, self.on_audit, self._exit_stack
        )
        for name, build_specs in AGENTS.items():
            if name not in self.agent_names:
                continue
            for spec in build_specs(context):
                if isinstance(spec, JobSpec):
                    self._register_job(spec)
                else:
                    self._register_periodic_task(spec)
        return context

    def _start_stall_detection(self, context: AgentContext) -> None:
        job_names = [runner.name for runner in self.runners]
        for spec in build_progress_tasks(self.settings, job_names, context.on_scorer_backlog):
            self._register_periodic_task(spec)
        # Only the scorers are critical: a database that hangs must not stop the scoring.
        critical_names = {runner.name for runner in self.runners if runner.spec.is_critical}
        start_watchdog(self.health, critical_names, self.stop_with_error)

    def _export_readiness(self, agent_name: str) -> None:
        metrics.AGENT_READY.labels(agent_name).set_function(partial(self.health.is_agent_ready, agent_name))

    def _register_job(self, spec: JobSpec) -> None:
        channel = self._app.channel()
        executor = ThreadPoolExecutor(1, spec.name)

        async def run_work_items(stream: faust.StreamT[WorkItem]) -> None:
            async for item in stream:
                try:
                    item.future.set_result(await self.loop.run_in_executor(executor, item.function))
                except Exception as error:  # Faust would discard it, and the runner would block indefinitely.
                    item.future.set_exception(error)
                del item  # Release the batch now, since the next one may not come soon.

        def process_batch(job: Job, batch: Any) -> Any:
            item = WorkItem(partial(job.process, batch), Future())
            asyncio.run_coroutine_threadsafe(channel.send(value=item), self.loop).result()
            return item.future.result()

        self._app.agent(channel, name=spec.name)(run_work_items)
        self.runners.append(JobRunner(spec, process_batch, self.health, self.stop_with_error))
        self._export_readiness(spec.name)

    def _register_periodic_task(self, spec: PeriodicTaskSpec) -> None:
        channel = self._app.channel()
        executor = ThreadPoolExecutor(1, spec.name)
        is_running = False
        self.health.record_heartbeat(spec.name, timeout_seconds=spec.timeout_seconds)
        self._export_readiness(spec.name)

        async def send_trigger() -> None:
            nonlocal is_running
            if not is_running:
                is_running = True
                await channel.send(value=spec.name)

        async def run_on_trigger(stream: faust.StreamT[str]) -> None:
            nonlocal is_running
            async for _ in stream:
                await self._run_until_idle(spec, executor)
                is_running = False

        self._app.agent(channel, name=spec.name)(run_on_trigger)
        self._app.timer(spec.interval_seconds, name=f"{spec.name} timer", max_drift_correction=0)(send_trigger)

    async def _run_until_idle(self, spec: PeriodicTaskSpec, executor: ThreadPoolExecutor) -> None:
        has_more_work = True
        try:
            while has_more_work and not self.stop_event.is_set():
                has_more_work = await self.loop.run_in_executor(executor, spec.run_once)
                self.health.record_heartbeat(spec.name, timeout_seconds=spec.timeout_seconds)
        except TransientError as error:
            log.warning("retrying at the next interval", agent=spec.name, problem=str(error))
            self.health.record_heartbeat(spec.name, str(error), spec.timeout_seconds)
        except Exception as error:
            self.stop_with_error(error)


def _select_port(config: WebConfig) -> int:
    """Return the console's port. If the default port is in use, any free port is taken; any other must be free."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    candidate_ports = (config.port, 0) if config.port == WebConfig().port else (config.port,)
    for port in candidate_ports:
        try:
            with socket.create_server((config.host, port), family=family) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            cause = error.strerror
    raise FatalError(
        f"the console cannot listen on {config.host}:{config.port} ({cause}): see the web.host and web.port settings"
    )
