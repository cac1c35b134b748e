from worker.settings import load_settings
from worker.stream.kafka.reader import read_latest_messages


def test_read_latest_messages_returns_the_end_of_the_non_empty_partition(deployment):
    deployment.create_topic(partitions=2)
    deployment.read_messages("sensors")  # Waits until each partition has a leader.
    settings = load_settings(**deployment.settings)
    assert read_latest_messages(settings, deployment.sensor_topic, [0, 1], 3) == []

    deployment.produce(("key", str(number)) for number in range(100))
    messages = read_latest_messages(settings, deployment.sensor_topic, [0, 1], 3)
    assert [message.value() for message in messages] == [b"97", b"98", b"99"]
