import msgspec
import pytest

from tests.support.records import make_alert
from worker.errors import FatalError
from worker.monitoring.scoring.state import AssetState
from worker.stream.state_records import (
    AssetCheckpoint,
    PartitionLedger,
    decode_state_record,
    encode_state_record,
    format_state_key,
    parse_state_key,
)


def test_checkpoint_is_encoded_with_the_format_1_keys():
    checkpoint = AssetCheckpoint(AssetState("pump"), group_silence_id="e1", resume_count=2)
    version, fields = msgspec.msgpack.decode(encode_state_record(checkpoint))
    assert version == 1
    assert fields.pop("state")["asset"] == "pump"
    assert fields.items() >= {"assembly": None, "silent_with": "e1", "resumes": 2}.items()


def test_ledger_is_encoded_with_the_format_1_keys():
    ledger = PartitionLedger(next_command_offset=3, outbox_cursor=(2, "e0"), open_alerts=[make_alert(id="e1")])
    _, fields = msgspec.msgpack.decode(encode_state_record(ledger))
    assert [alert["id"] for alert in fields.pop("open")] == ["e1"]
    assert fields == {"commands": 3, "outbox": [2, "e0"], "position": None, "outages": []}


@pytest.mark.parametrize("name", ["pump", "site/line/pump", ""])
def test_state_key_round_trips(name):
    assert parse_state_key(format_state_key("sensors", 3, name).encode()) == ("sensors", 3, name, None)


@pytest.mark.parametrize(
    ("value", "expected_message"), [(msgspec.msgpack.encode((2, {})), "format 2"), (b"x", "not plantwatch's state")]
)
def test_decode_state_record_rejects_newer_and_malformed_records(value, expected_message):
    with pytest.raises(FatalError, match=expected_message):
        decode_state_record(value, PartitionLedger, "state")
