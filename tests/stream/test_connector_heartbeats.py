from tests.support.deployment import wait_until
from tests.support.fake_kafka import FakeClock
from worker.settings import load_settings
from worker.stream.connector_heartbeats import MAX_INTERRUPTION_SECONDS, HeartbeatGroup, HeartbeatMonitor


def test_topic_is_interrupted_from_a_missed_heartbeat_until_the_next_or_the_limit():
    clock = FakeClock()
    heartbeats = {"plant": 0, "removed": 0}
    monitor = HeartbeatMonitor(["plant"], lambda: heartbeats, clock)

    def count_interrupted_seconds(seconds, is_connected):
        results = []
        for _ in range(seconds):
            clock.advance(1)
            heartbeats["plant"] += is_connected
            results.append(monitor.list_interrupted_topics())
        return results.count({"plant"})

    assert count_interrupted_seconds(5, is_connected=True) == 0
    assert count_interrupted_seconds(5, is_connected=False) == 4
    assert count_interrupted_seconds(5, is_connected=True) == 0
    assert count_interrupted_seconds(600, is_connected=False) == MAX_INTERRUPTION_SECONDS - 2


def test_heartbeats_reach_another_client(deployment):
    deployment.create_topic()
    settings = load_settings(**deployment.settings)
    writer = HeartbeatGroup(settings)
    reader = HeartbeatGroup(settings)

    def exchange_heartbeat():
        writer.send_heartbeat(deployment.sensor_topic)
        return reader.poll_heartbeats().get(deployment.sensor_topic, 0)

    first_heartbeat = wait_until(exchange_heartbeat, "a heartbeat")
    wait_until(lambda: exchange_heartbeat() > first_heartbeat, "a later heartbeat")
