from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from tests.support.fake_kafka import FakeClock, FakeKafka, FakeTopicReader
from tests.support.records import make_alert, make_command
from worker.store import database, outbox
from worker.stream.commands import CommandLog
from worker.stream.leader.outbox_reader import OutboxReader
from worker.stream.leader.stale_state import StaleRecord
from worker.stream.leader.tasks import CLEANUP_DELAY_SECONDS, LeaderTasks
from worker.stream.state_records import PartitionLedger


@pytest.fixture
def leader(sqlite_engine):
    kafka = FakeKafka(FakeClock())
    command_log = CommandLog(FakeTopicReader(kafka, "commands"))
    outbox_reader = OutboxReader(sqlite_engine)
    start_stale_scan = Mock(return_value=Future())
    return SimpleNamespace(
        kafka=kafka,
        command_log=command_log,
        outbox_reader=outbox_reader,
        start_stale_scan=start_stale_scan,
        tasks=LeaderTasks(command_log, outbox_reader, start_stale_scan),
    )


def enqueue_alert(engine, episode_id):
    with database.begin_transaction(engine) as connection:
        outbox.enqueue_alerts(connection, [make_alert(id=episode_id)])


def collect_alert_ids(leader, ledger):
    return [alert.id for alert in leader.tasks.collect_output(ledger, 0).alerts]


def test_valid_commands_from_the_ledger_offset_are_published_once(leader):
    leader.kafka.append_message("commands", "pump", msgspec.json.encode(make_command("maintenance")))
    leader.kafka.append_message("commands", "pump", b"invalid")
    leader.kafka.append_message("commands", "pump", msgspec.json.encode(make_command("resumed")))
    leader.command_log.refresh()
    ledger = PartitionLedger(next_command_offset=1)
    assert [alert.event for alert in leader.tasks.collect_output(ledger, 0).alerts] == ["resumed"]
    assert ledger.next_command_offset == 3
    assert collect_alert_ids(leader, ledger) == []


def test_outbox_rows_are_relayed_once(leader, sqlite_engine):
    enqueue_alert(sqlite_engine, "first")
    ledger = PartitionLedger()
    assert collect_alert_ids(leader, ledger) == []
    leader.outbox_reader.refresh()
    assert collect_alert_ids(leader, ledger) == ["first"]
    assert ledger.outbox_cursor == (1, "first")
    assert collect_alert_ids(leader, ledger) == []


def test_outbox_rows_of_an_aborted_transaction_are_relayed_again_in_order(leader, sqlite_engine):
    enqueue_alert(sqlite_engine, "first")
    aborted_ledger = PartitionLedger()
    collect_alert_ids(leader, aborted_ledger)
    leader.outbox_reader.refresh()
    assert collect_alert_ids(leader, aborted_ledger) == ["first"]
    enqueue_alert(sqlite_engine, "second")
    leader.outbox_reader.refresh()

    restored_ledger = PartitionLedger()
    assert collect_alert_ids(leader, restored_ledger) == []
    leader.outbox_reader.refresh()
    assert collect_alert_ids(leader, restored_ledger) == ["first", "second"]


def test_stale_state_is_scanned_once_per_assignment_after_the_delay(leader):
    ledger = PartitionLedger()
    leader.tasks.collect_output(ledger, CLEANUP_DELAY_SECONDS - 1)
    assert leader.start_stale_scan.call_count == 0
    for _ in range(2):
        assert leader.tasks.collect_output(ledger, CLEANUP_DELAY_SECONDS) == ([], [])

    record = StaleRecord(b"old/0/pump", 0, [make_alert("cleared")])
    leader.start_stale_scan.return_value.set_result([record])
    assert leader.tasks.collect_output(ledger, CLEANUP_DELAY_SECONDS) == (record.cleared_alerts, [record])
    assert leader.tasks.collect_output(ledger, CLEANUP_DELAY_SECONDS) == ([], [])
    assert leader.start_stale_scan.call_count == 1

    leader.tasks.collect_output(PartitionLedger(), CLEANUP_DELAY_SECONDS)
    assert leader.start_stale_scan.call_count == 2
