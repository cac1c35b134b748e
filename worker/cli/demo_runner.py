"""Runs the demo's worker, and prints its alerts, its audits and which faults it detected."""

import asyncio
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress

import msgspec
from rich.console import Console
from rich.text import Text

from worker.cli.output import format_value, print_lines, print_table
from worker.formatting import format_timestamp
from worker.monitoring.backtesting.simulation import SimulatedFault
from worker.monitoring.messages import NOTIFYING_EVENTS, Alert
from worker.readings import SECOND, get_current_timestamp, to_timestamp
from worker.services.auditing import AuditSummary, audit_due_windows
from worker.services.database import Engine
from worker.settings import Settings
from worker.stream.app import Worker
from worker.stream.kafka.reader import TopicReader
from worker.stream.kafka.topics import DEFAULT_SENSOR_TOPIC
from worker.stream.replay import ReplayRow, apply_backpressure, publish_rows
from worker.web.console import install_console

DEMO_USER = "demo"
DEMO_AGENTS = ("scorer", "recorder", "auditor")
TIER_STYLES = frozendict({"weak": "yellow", "ordinary": "dark_orange", "strong": "bold red", None: ""})
POLL_TIMEOUT_SECONDS = 0.05
DRAIN_SECONDS = 1  # for the alerts of the last readings


class WorkerStoppedError(Exception):
    """The worker stopped before all readings were published."""


class DemoRunner:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings = settings
        self._engine = engine
        self._terminal = Console(soft_wrap=True)
        self._alerts: list[Alert] = []
        self._audited_windows: set[tuple[str, int]] = set()  # asset and start time
        self._published_count = 0
        self._last_published_time = 0

    async def run_worker(self, rows: Iterable[ReplayRow]) -> None:
        """Run the worker until it has processed all `rows`, or until Ctrl-C."""
        worker = Worker(self._settings, DEMO_USER, self._engine, DEMO_AGENTS)
        install_console(worker.web_app, self._settings, self._engine, worker.health)
        worker.on_audit = self._print_audit
        print_lines(f"The console is at http://{self._settings.web.host}:{worker.port}/ while the demo runs.", "")
        publisher = threading.Thread(target=self._publish_and_stop, args=(worker, rows), daemon=True)
        publisher.start()
        await worker.run()
        await asyncio.to_thread(publisher.join)

    def audit_remaining_windows(self) -> None:
        """Audit the windows that were still open when the worker stopped."""
        while audits := audit_due_windows(self._engine, DEMO_USER, get_current_timestamp(), idle_seconds=0):
            for audit in audits:
                self._print_audit(audit)

    def print_summary(self, faults: Sequence[SimulatedFault]) -> None:
        """Print the totals, and the first alert of each fault that had started when publishing ended."""
        raised_alerts = [alert for alert in self._alerts if alert.event == "raised" and not alert.notice]
        audit_count = len(self._audited_windows)
        print_lines("", f"{self._published_count:,} readings, {len(raised_alerts)} episodes, {audit_count} audits.")
        rows = []
        matched_alert_ids: set[str] = set()
        for fault in faults:
            fault_alerts = [
                alert
                for alert in self._alerts
                if alert.event in NOTIFYING_EVENTS
                and not alert.notice
                and alert.asset == fault.asset
                and fault.start <= to_timestamp(alert.time) <= fault.end
            ]
            matched_alert_ids.update(alert.id for alert in fault_alerts)
            if fault.start <= self._last_published_time:
                rows.append(_build_fault_row(fault, fault_alerts))
        if rows:
            print_lines("")
            print_table(rows, ("asset", "sensor", "caught", "blamed", "injected"))
            caught_count = sum(bool(row["blamed"]) for row in rows)
            false_alarm_count = sum(alert.id not in matched_alert_ids for alert in raised_alerts)
            print_lines("", f"Caught {caught_count} of {len(rows)} faults, with {false_alarm_count} false alarms.")

    def _publish_and_stop(self, worker: Worker, rows: Iterable[ReplayRow]) -> None:
        """Publish `rows` while printing the alerts, then stop the worker. Runs in its own thread."""

        def poll_alerts(timeout_seconds: float = POLL_TIMEOUT_SECONDS) -> None:
            if worker.stop_event.is_set():
                raise WorkerStoppedError
            for message in reader.poll(timeout_seconds):
                self._print_alert(msgspec.json.decode(message.value() or b"", type=Alert))

        def track_progress(rows: Iterable[ReplayRow]) -> Iterator[ReplayRow]:
            for row in rows:
                poll_alerts(0)
                self._published_count += 1
                self._last_published_time, _, _ = row
                yield row

        try:
            alerts_topic = self._settings.get_topic_name("alerts")
            with closing(TopicReader(self._settings, alerts_topic)) as reader, suppress(WorkerStoppedError):
                while not worker.runners or worker.health.get_readiness_failures():
                    poll_alerts()
                publish_rows(
                    self._settings, DEFAULT_SENSOR_TOPIC, track_progress(apply_backpressure(rows, poll_alerts))
                )
                deadline = time.monotonic() + DRAIN_SECONDS
                while time.monotonic() < deadline:
                    poll_alerts()
            worker.loop.call_soon_threadsafe(worker.stop_event.set)
        except Exception as error:
            worker.stop_with_error(error)

    def _print_alert(self, alert: Alert) -> None:
        self._alerts.append(alert)
        is_cleared = alert.event == "cleared"
        title = f"{alert.kind} {alert.event}" + (f", {alert.tier}" if alert.tier and not is_cleared else "")
        style = "green" if is_cleared and not alert.continued_by else TIER_STYLES[alert.tier]
        prefix = f"{format_value(alert.time)}  {format_value(alert.asset)}  "
        self._terminal.print(Text.assemble(prefix, (title, style), ": ", format_value(alert.summary)))

    def _print_audit(self, audit: AuditSummary) -> None:
        self._audited_windows.add((audit.asset, audit.started))
        if not audit.audited_count:
            result = "too few to audit"
        elif audit.finding_count:
            result = f"{audit.finding_count} found, {audit.missed_count} of them missed live"
        else:
            result = "nothing found"
        prefix = f"{format_timestamp(audit.ended)}  {format_value(audit.asset)}  "
        self._terminal.print(Text(f"{prefix}audit of {audit.reading_count:,} readings: {result}", "dim"))


def _build_fault_row(fault: SimulatedFault, fault_alerts: Sequence[Alert]) -> dict[str, str]:
    row = {"asset": fault.asset, "sensor": fault.sensor, "injected": fault.description}
    if not fault_alerts:
        return row | {"caught": "missed", "blamed": ""}
    first_alert = fault_alerts[0]
    delay_seconds = (to_timestamp(first_alert.time) - fault.start) // SECOND
    top_sensor = first_alert.sensors[0].name if first_alert.sensors else "-"
    return row | {"caught": f"{first_alert.kind} alert after {delay_seconds} s", "blamed": top_sensor}
