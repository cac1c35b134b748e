from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec
import pytest
from confluent_kafka import TopicPartition
from structlog.testing import capture_logs

from deploy.services import find_free_port
from tests.support.deployment import wait_until
from tests.support.live_alerts import make_live_alert, make_live_command
from tests.support.receivers import ALERTMANAGER_PATH, AlertmanagerServer, WebhookServer
from tests.support.requirements import require_service
from worker.errors import InvalidInputError
from worker.settings import load_settings
from worker.stream.commands import send_command
from worker.stream.forwarder import forwarder as forwarder_module
from worker.stream.forwarder import lag_monitor, receivers
from worker.stream.forwarder.forwarder import Forwarder
from worker.stream.kafka.clients import create_consumer
from worker.stream.kafka.topics import prepare_topics

LAST_YEAR = datetime.now(UTC) - timedelta(days=365)


class ForwarderDriver:
    """Runs a Forwarder on real Kafka in the test's thread, one poll-process-commit cycle at a time."""

    def __init__(self, deployment, **forward_settings):
        self.deployment = deployment
        self.settings = load_settings(**deployment.settings, forward=forward_settings)
        prepare_topics(self.settings)
        self.job = Forwarder(self.settings, "one")

    def publish_alerts(self, *alerts):
        self.deployment.produce([(alert.asset, msgspec.json.encode(alert)) for alert in alerts], "alerts")

    def run_cycle(self):
        self.job.commit(self.job.process(self.job.poll()))

    def run_until(self, condition):
        return wait_until(lambda: self.run_cycle() or condition())

    def commit_scorer_offset(self, offset):
        with closing(create_consumer(self.settings, "scorer")) as consumer:
            consumer.commit(offsets=[TopicPartition(self.deployment.sensor_topic, 0, offset)], asynchronous=False)

    def restart(self):
        self.job.close()
        self.job = Forwarder(self.settings, "one")

    def close(self):
        self.job.close()


@pytest.fixture
def webhook():
    with WebhookServer() as server:
        yield server


@pytest.fixture
def forwarder(deployment, webhook):
    with closing(ForwarderDriver(deployment, webhook=webhook.url, token="hook-token")) as driver:
        yield driver


@pytest.fixture
def lagging_forwarder(forwarder):
    """A forwarder whose scorer has consumed 10 of 100 messages."""
    forwarder.deployment.create_topic(partitions=1)
    forwarder.deployment.produce([("pump-1", "{}")] * 100)
    forwarder.commit_scorer_offset(10)
    return forwarder


@pytest.fixture
def alertmanager():
    require_service(ALERTMANAGER_PATH, "Alertmanager")
    with AlertmanagerServer() as server:
        yield server


def test_webhook_receives_only_episode_changes(forwarder, webhook):
    forwarder.deployment.produce([("x", "not an alert"), ("x", None)], "alerts")
    forwarder.publish_alerts(make_live_alert("naive", time=datetime.now(UTC).replace(tzinfo=None)))
    changes = [
        make_live_alert("a"),
        make_live_alert("a", "escalated", tier="strong"),
        make_live_alert("a", "updated", tier="strong", score=9.0),
        make_live_alert("a", "cleared", tier="strong"),
    ]
    for count, change in enumerate(changes, 1):
        forwarder.publish_alerts(change, make_live_alert("a", "reading"), make_live_alert("a", "acknowledged"))
        forwarder.run_until(lambda count=count: len(webhook.accepted_alerts) >= count)
    assert webhook.accepted_alerts == msgspec.json.decode(msgspec.json.encode(changes))
    assert webhook.headers["Authorization"] == "Bearer hook-token"


def test_alertmanager_alert_is_replaced_on_escalation_and_resolved_on_clear_or_shelving(deployment, alertmanager):
    fields = {"asset": '<b>"pümpe"\n{}', "started": datetime.now(UTC) + timedelta(days=9)}
    get_firing_alerts = alertmanager.get_firing_alerts
    with closing(ForwarderDriver(deployment, alertmanager=alertmanager.url)) as forwarder:
        forwarder.publish_alerts(make_live_alert("a", **fields), make_live_alert("b"))
        forwarder.run_until(lambda: len(get_firing_alerts()) == 2)
        initial_alert = get_firing_alerts()["a"]
        assert initial_alert["labels"]["asset"] == fields["asset"]
        assert initial_alert["annotations"]["summary"] == "flow is 24.1, expected 31.8"
        forwarder.publish_alerts(make_live_alert("a", "escalated", tier="strong", **fields))
        forwarder.run_until(lambda: get_firing_alerts()["a"]["labels"]["tier"] == "strong")
        forwarder.publish_alerts(make_live_alert("a", "cleared", **fields))
        forwarder.run_until(lambda: list(get_firing_alerts()) == ["b"])
        send_command(forwarder.settings, make_live_command("shelved", until=datetime.now(UTC) + timedelta(hours=1)))
        forwarder.run_until(lambda: not get_firing_alerts())


def test_alertmanager_routes_by_tier_and_notifies_of_each_change_before_its_repeat_interval(deployment, webhook):
    require_service(ALERTMANAGER_PATH, "Alertmanager")
    route = {"receiver": "ticket", "group_by": ["asset"], "group_wait": "10ms", "group_interval": "100ms"}
    config = {
        "route": route | {"routes": [{"receiver": "pager", "matchers": ['tier="strong"']}]},
        "receivers": [
            {"name": name, "webhook_configs": [{"url": webhook.url, "send_resolved": name == "pager"}]}
            for name in ("ticket", "pager")
        ],
    }
    changes = [
        ("raised", "weak", ("ticket", "firing", ["raised"])),
        ("escalated", "strong", ("pager", "firing", ["escalated"])),
        ("updated", "strong", ("pager", "firing", ["updated"])),
        ("cleared", "strong", ("pager", "resolved", [])),
    ]

    def list_notifications():
        return [
            (
                body["receiver"],
                body["status"],
                [alert["annotations"]["summary"] for alert in body["alerts"] if alert["status"] == "firing"],
            )
            for body in webhook.accepted_alerts
        ]

    with (
        AlertmanagerServer(config) as server,
        closing(ForwarderDriver(deployment, alertmanager=server.url)) as forwarder,
    ):
        for event, tier, expected in changes:
            assert ("pager", "resolved", []) not in list_notifications()
            forwarder.publish_alerts(make_live_alert("a", event, tier=tier, summary=event))
            forwarder.run_until(lambda expected=expected: expected in list_notifications())


@pytest.mark.parametrize(("max_clock_skew", "resend_seconds"), [(receivers.MAX_CLOCK_SKEW, 3600), (timedelta(0), 0.1)])
def test_clear_resolves_although_the_workers_clock_is_ahead(
    deployment, alertmanager, monkeypatch, max_clock_skew, resend_seconds
):
    class AheadDatetime(datetime):
        @classmethod
        def now(cls, timezone):
            return datetime.now(timezone) + timedelta(seconds=1)

    for module in (forwarder_module, receivers):
        monkeypatch.setattr(module, "datetime", AheadDatetime)
    monkeypatch.setattr(AheadDatetime, "fromtimestamp", datetime.fromtimestamp)
    monkeypatch.setattr(receivers, "MAX_CLOCK_SKEW", max_clock_skew)
    monkeypatch.setattr(receivers, "RESEND_INTERVAL_SECONDS", resend_seconds)
    with closing(ForwarderDriver(deployment, alertmanager=alertmanager.url)) as forwarder:
        forwarder.publish_alerts(make_live_alert("a"))
        forwarder.run_until(alertmanager.get_firing_alerts)
        forwarder.publish_alerts(make_live_alert("a", "cleared"))
        forwarder.run_until(lambda: not alertmanager.get_firing_alerts())


def test_each_alertmanager_is_sent_to_and_a_stopped_one_blocks_no_other(deployment, alertmanager, monkeypatch):
    monkeypatch.setattr(receivers, "RESEND_INTERVAL_SECONDS", 0.1)
    with AlertmanagerServer() as peer:
        peer.stop()
        with closing(ForwarderDriver(deployment, alertmanager=f"{peer.url}, {alertmanager.url}")) as forwarder:
            forwarder.publish_alerts(make_live_alert("a"))
            forwarder.run_until(alertmanager.get_firing_alerts)
            forwarder.publish_alerts(make_live_alert("a", "escalated", tier="strong"))
            forwarder.run_until(lambda: alertmanager.get_firing_alerts()["a"]["labels"]["tier"] == "strong")
            peer.start()
            assert forwarder.run_until(peer.get_firing_alerts)["a"]["labels"]["tier"] == "strong"


def test_process_alert_fires_until_the_drift_that_continues_it_clears(deployment, alertmanager):
    def get_alert_names():
        return {name: alert["labels"]["alertname"] for name, alert in alertmanager.get_firing_alerts().items()}

    with closing(ForwarderDriver(deployment, alertmanager=alertmanager.url, min_drift_tier="strong")) as forwarder:
        forwarder.publish_alerts(make_live_alert("first"))
        forwarder.run_until(get_alert_names)
        forwarder.publish_alerts(
            make_live_alert("drift", kind="drift"),
            make_live_alert("first", "cleared", continued_by="drift"),
            make_live_alert("second"),
        )
        forwarder.run_until(lambda: "second" in get_alert_names())
        assert get_alert_names() == {"first": "PlantwatchProcess", "second": "PlantwatchProcess"}

        forwarder.restart()
        forwarder.publish_alerts(
            make_live_alert("drift", "escalated", kind="drift", tier="strong"),
            make_live_alert("second", "cleared", continued_by="drift"),
        )
        forwarder.run_until(lambda: get_alert_names() == {"second": "PlantwatchProcess", "drift": "PlantwatchDrift"})
        forwarder.publish_alerts(make_live_alert("drift", "cleared", kind="drift"))
        forwarder.run_until(lambda: not get_alert_names())


def test_shelved_outage_is_resolved_in_alertmanager_and_another_outage_fires(deployment, alertmanager):
    outage_fields = {"kind": "silence", "asset": "*", "sensors": ()}
    outage = make_live_alert("pumps", assets=tuple(f"pump-{index}" for index in range(5000)), **outage_fields)
    with closing(ForwarderDriver(deployment, alertmanager=alertmanager.url)) as forwarder:
        forwarder.publish_alerts(outage)
        forwarder.run_until(alertmanager.get_firing_alerts)
        until = datetime.now(UTC) + timedelta(hours=1)
        send_command(forwarder.settings, make_live_command("shelved", asset="*", episode=outage, until=until))
        forwarder.run_until(lambda: not alertmanager.get_firing_alerts())
        forwarder.publish_alerts(make_live_alert("fans", assets=("fan-1", "fan-2", "fan-3"), **outage_fields))
        assert list(forwarder.run_until(alertmanager.get_firing_alerts)) == ["fans"]


def test_replay_after_the_groups_offsets_expire_sends_nothing(forwarder, webhook):
    for count, alert in enumerate([make_live_alert("a"), make_live_alert("a", "escalated", tier="strong")], 1):
        forwarder.publish_alerts(alert)
        forwarder.run_until(lambda count=count: len(webhook.events) == count)
    forwarder.run_cycle()
    start = TopicPartition(forwarder.deployment.get_topic_name("alerts"), 0, 0)
    forwarder.job.consumer.client.commit(offsets=[start], asynchronous=False)
    forwarder.restart()
    forwarder.job.consumer.fetch_messages = partial(forwarder.job.consumer.fetch_messages, max_count=1)
    forwarder.publish_alerts(make_live_alert("b"))
    forwarder.run_until(lambda: ("b", "raised") in webhook.events)
    assert webhook.events == [("a", "raised"), ("a", "escalated"), ("b", "raised")]


@pytest.mark.parametrize(
    "urls", ["http://u:p,w@a:9093, https://b", "http://u:p,w@a:9093,https://b", ["http://u:p,w@a:9093", "https://b"]]
)
def test_alertmanager_urls_are_a_list_or_separated_by_commas(urls):
    assert load_settings(forward={"alertmanager": urls}).forward.alertmanager_urls == (
        "http://u:p,w@a:9093",
        "https://b",
    )


def test_open_episode_survives_restarts_and_topic_retention(deployment, alertmanager, monkeypatch):
    monkeypatch.setattr(receivers, "RESEND_INTERVAL_SECONDS", 0)
    with closing(ForwarderDriver(deployment, alertmanager=alertmanager.url)) as forwarder:
        forwarder.publish_alerts(make_live_alert("a"))
        forwarder.run_until(alertmanager.get_firing_alerts)
        end_position = TopicPartition(deployment.get_topic_name("alerts"), 0, -1)
        [deletion] = deployment.admin.delete_records([end_position]).values()
        deletion.result()
        for restarts_forwarder in (True, False):
            if restarts_forwarder:
                forwarder.restart()
            alertmanager.stop()
            alertmanager.start()
            assert not alertmanager.get_firing_alerts()
            assert list(forwarder.run_until(alertmanager.get_firing_alerts)) == ["a"]


def test_cleared_is_delivered_after_restart_even_if_raised_was_unconfirmed(forwarder, webhook):
    # After a gateway timeout, the receiver may have processed the alert.
    webhook.get_status = lambda alert: 504 if alert["event"] == "raised" else 200
    forwarder.publish_alerts(make_live_alert("a"))
    forwarder.run_until(lambda: webhook.rejected_alerts)
    forwarder.restart()
    forwarder.publish_alerts(make_live_alert("a", "cleared"))
    forwarder.run_until(lambda: ("a", "cleared") in webhook.events)


def test_restart_does_not_redeliver(forwarder, webhook):
    forwarder.publish_alerts(make_live_alert("a"))
    forwarder.run_until(lambda: webhook.accepted_alerts)
    forwarder.restart()
    forwarder.publish_alerts(make_live_alert("b"))
    forwarder.run_until(lambda: ("b", "raised") in webhook.events)
    assert webhook.events == [("a", "raised"), ("b", "raised")]


@pytest.mark.parametrize("status", [302, 503])
def test_rejected_alert_is_retried_without_blocking_others(forwarder, webhook, status):
    webhook.get_status = lambda alert: status if alert["id"] == "a" else 200
    forwarder.publish_alerts(make_live_alert("a"))
    forwarder.run_until(lambda: webhook.rejected_alerts)
    forwarder.publish_alerts(make_live_alert("b"))
    forwarder.run_until(lambda: webhook.accepted_alerts)
    webhook.get_status = lambda _: 200
    forwarder.restart()
    forwarder.run_until(lambda: len(webhook.accepted_alerts) == 2)
    assert webhook.events == [("b", "raised"), ("a", "raised")]


def test_episodes_cleared_within_alerts_backlog_are_not_delivered(forwarder, webhook, monkeypatch):
    # With small fetches, each `cleared` is consumed several cycles after its `raised`.
    fetch_messages = forwarder.job.consumer.fetch_messages
    monkeypatch.setattr(forwarder.job.consumer, "fetch_messages", partial(fetch_messages, max_count=20))
    closed_episode_alerts = [
        make_live_alert(f"closed-{index}", event, time=LAST_YEAR)
        for event in ("raised", "cleared")
        for index in range(100)
    ]
    forwarder.publish_alerts(make_live_alert("open", time=LAST_YEAR), *closed_episode_alerts)
    forwarder.run_until(lambda: webhook.accepted_alerts and len(forwarder.job.notifications) == 1)
    assert webhook.events == [("open", "raised")]


def test_episodes_cleared_within_scorer_backlog_are_not_delivered(lagging_forwarder, webhook):
    lagging_forwarder.publish_alerts(make_live_alert("closed", time=LAST_YEAR), make_live_alert("open", time=LAST_YEAR))
    lagging_forwarder.run_until(lambda: lagging_forwarder.job.notifications)
    for _ in range(4):
        lagging_forwarder.run_cycle()
    lagging_forwarder.publish_alerts(make_live_alert("closed", "cleared", time=LAST_YEAR))
    lagging_forwarder.commit_scorer_offset(100)
    lagging_forwarder.run_until(lambda: webhook.accepted_alerts)
    assert webhook.events == [("open", "raised")]


def test_backlog_delays_only_old_alerts_until_scorer_stalls(lagging_forwarder, webhook, monkeypatch):
    monkeypatch.setattr("worker.stream.forwarder.forwarder.MAX_LIVE_DELAY_SECONDS", 0)
    lagging_forwarder.publish_alerts(make_live_alert("old", time=LAST_YEAR), make_live_alert("live"))
    lagging_forwarder.run_until(lambda: webhook.accepted_alerts)
    assert webhook.events == [("live", "raised")]
    monkeypatch.setattr(lag_monitor, "STALL_TIMEOUT_SECONDS", 0)
    lagging_forwarder.run_until(lambda: ("old", "raised") in webhook.events)


def test_receiver_url_secrets_are_not_logged(deployment):
    url = f"http://user:hunter2@127.0.0.1:{find_free_port()}/hook/hunter2"
    with closing(ForwarderDriver(deployment, webhook=url)) as forwarder, capture_logs() as logs:
        forwarder.publish_alerts(make_live_alert("a"))
        forwarder.run_until(lambda: "cannot connect" in str(logs))
        assert "hunter2" not in str(logs) + repr(forwarder.settings)


@pytest.mark.parametrize(
    "forward_settings",
    [
        {"webhook": "localhost:9000/hunter2"},
        {"webhook": "http://a/hunter2", "alertmanager": "http://b"},
        {"webhook": "http://user:hunter2@a", "token": "t"},
        {"alertmanager": "http://a, hunter2:9093"},
        {"alertmanager": ["http://a", "http://user:hunter2@b"], "token": "t"},
        {"webhook": "http://a", "token": "hunter2\r\nX: y"},
        {"webhook": "http://a", "min_tier": "hunter2"},
    ],
)
def test_invalid_forward_settings_are_rejected_without_their_values(forward_settings):
    with pytest.raises(InvalidInputError, match="setting forward") as error:
        load_settings(forward=forward_settings)
    assert "hunter2" not in str(error.value)
