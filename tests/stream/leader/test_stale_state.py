import pytest
from confluent_kafka import Message

from tests.support.records import make_alert
from worker.monitoring.scoring.state import AssetState, OpenEpisode
from worker.settings import Settings
from worker.stream.leader.stale_state import find_stale_records
from worker.stream.state_records import AssetCheckpoint, PartitionLedger, encode_state_record

STATE_PARTITION_COUNT = 4
CHECKPOINT = encode_state_record(AssetCheckpoint(AssetState("pump", open_episodes=(OpenEpisode(make_alert()),))))
LEDGER = encode_state_record(PartitionLedger(open_alerts=[make_alert()]))


@pytest.mark.parametrize(
    ("key", "value", "expected_summary"),
    [
        (b"old/1/pump", CHECKPOINT, "topic old is no longer read"),
        (b"old/1/", LEDGER, "topic old is no longer read"),
        (b"sensors/2/pump", CHECKPOINT, "its state has moved"),
    ],
    ids=["checkpoint", "ledger", "moved"],
)
def test_stale_record_clears_its_open_episodes(key, value, expected_summary):
    [record] = find_stale_records(Settings(), [Message(partition=1, key=key, value=value)], STATE_PARTITION_COUNT)
    assert (record.key, record.state_partition) == (key, 1)
    [alert] = record.cleared_alerts
    assert (alert.id, alert.event, alert.summary) == ("e1", "cleared", expected_summary)


def test_current_deleted_and_foreign_records_are_not_stale():
    messages = [
        Message(partition=1, key=b"sensors/5/pump", value=CHECKPOINT),
        Message(partition=0, key=b"plantwatch.by-asset/0/", value=LEDGER),
        Message(partition=1, key=b"old/1/pump", value=CHECKPOINT),
        Message(partition=1, key=b"old/1/pump", value=None),
        Message(partition=1, key=b"not a state key", value=b"invalid"),
    ]
    assert find_stale_records(Settings(), messages, STATE_PARTITION_COUNT) == []
