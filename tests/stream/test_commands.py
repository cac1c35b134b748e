import msgspec
from msgspec.structs import replace

from tests.support.fake_kafka import FakeClock, FakeKafka, FakeTopicReader
from tests.support.records import make_alert, make_command
from worker.readings import to_datetime
from worker.stream.commands import CommandLog


def test_command_log_skips_a_repeat_but_not_another_command_with_the_same_id():
    first = make_command("acknowledged", episode=make_alert())
    repeat = replace(first, time=to_datetime(0), episode=make_alert(summary="flow is lower"))
    others = [replace(first, note="seen"), replace(first, note="seen", episode=make_alert(id="e2"))]
    kafka = FakeKafka(FakeClock())
    for command in (first, repeat, *others):
        kafka.append_message("commands", "pump", msgspec.json.encode(command))
    assert [command for _, command in CommandLog(FakeTopicReader(kafka, "commands")).commands] == [first, *others]
