"""Publishes operators' actions, relays the outbox and deletes stale state."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from msgspec.structs import replace

from worker.monitoring.messages import Alert
from worker.monitoring.overrides import build_action_alert
from worker.settings import Settings
from worker.stream.commands import CommandLog
from worker.stream.kafka.metadata import PartitionKey
from worker.stream.leader.outbox_reader import OutboxReader
from worker.stream.leader.stale_state import StaleRecord
from worker.stream.state_records import PartitionLedger
from worker.stream.stream_alerts import build_cleared_alert

LOST_OUTAGE_SUMMARY = "the database was replaced; assets that are still silent get a new alert"
CLEANUP_DELAY_SECONDS = 20.0  # Every worker has restored its partitions by then.


class LeaderOutput(NamedTuple):
    alerts: list[Alert]
    stale_records: list[StaleRecord]


def get_leader_partition(settings: Settings) -> PartitionKey:
    """Return the partition whose owner is the leader."""
    return settings.get_topic_name("by_asset"), 0


class LeaderTasks:
    """The cursors are in the leader partition's ledger, so they commit atomically with the alerts that they pass.

    `start_stale_scan` starts a scan of the state topic in the background.
    """

    def __init__(
        self,
        command_log: CommandLog,
        outbox_reader: OutboxReader,
        start_stale_scan: Callable[[], Future[list[StaleRecord]]],
    ) -> None:
        self._command_log = command_log
        self._outbox_reader = outbox_reader
        self._start_stale_scan = start_stale_scan
        self._cleanup_ledger: PartitionLedger | None = None  # Identifies the assignment that started the last scan.
        self._cleanup_future: Future[list[StaleRecord]] | None = None

    def collect_output(self, ledger: PartitionLedger, caught_up_seconds: float) -> LeaderOutput:
        """Return what is due to be published, and advance the cursors in `ledger` past it. Never blocks.

        `ledger` and `caught_up_seconds` are the leader partition's. Commit `ledger` with any non-empty output.
        """
        alerts = self._collect_action_alerts(ledger) + self._collect_outbox_alerts(ledger)
        stale_records = self._collect_stale_records(ledger, caught_up_seconds)
        alerts += [alert for record in stale_records for alert in record.cleared_alerts]
        return LeaderOutput(alerts, stale_records)

    def _collect_action_alerts(self, ledger: PartitionLedger) -> list[Alert]:
        alerts = []
        for offset, command in self._command_log.commands:
            if offset >= ledger.next_command_offset:
                alerts.append(build_action_alert(command))
                ledger.next_command_offset = offset + 1
        return alerts

    def _collect_outbox_alerts(self, ledger: PartitionLedger) -> list[Alert]:
        outages = {alert.id: alert for alert in ledger.relayed_outages}
        lost_ids = outages.keys() & self._outbox_reader.get_lost_outage_ids(ledger.outbox_cursor)
        alerts = [build_cleared_alert(outages.pop(outage_id), LOST_OUTAGE_SUMMARY) for outage_id in sorted(lost_ids)]
        for row_id, alert in self._outbox_reader.get_rows(ledger.outbox_cursor):
            alerts.append(alert)
            ledger.outbox_cursor = (row_id, alert.id)
            if alert.kind == "silence" and alert.event == "raised":
                outages[alert.id] = replace(alert, assets=())
            else:
                outages.pop(alert.id, None)
        ledger.relayed_outages = list(outages.values())
        self._outbox_reader.seek(ledger.outbox_cursor, frozenset(outages))
        return alerts

    def _collect_stale_records(self, ledger: PartitionLedger, caught_up_seconds: float) -> list[StaleRecord]:
        """Scan once for each assignment of the leader partition, each of which restores a new ledger object."""
        if ledger is not self._cleanup_ledger:
            if caught_up_seconds >= CLEANUP_DELAY_SECONDS:
                self._cleanup_ledger = ledger
                self._cleanup_future = self._start_stale_scan()
        elif (future := self._cleanup_future) and future.done():
            self._cleanup_future = None
            return future.result()
        return []
