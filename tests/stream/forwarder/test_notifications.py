from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.live_alerts import make_live_alert, make_live_command
from worker.monitoring.overrides import OverrideRegistry
from worker.stream.forwarder.notifications import Notification, advance_notification

NOW = datetime(2026, 5, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)


class NotificationDriver:
    """Drives one episode through `advance_notification`, with a receiver that accepts every alert."""

    def __init__(self, min_tier="weak", **alert_fields):
        self.alert_fields = {"time": NOW} | alert_fields
        self.min_tier = min_tier
        self.overrides = OverrideRegistry()
        self.notification = None
        self.delivered_alerts = []

    def publish_alert(self, event, **fields):
        alert = make_live_alert("e", event, **self.alert_fields | fields)
        self.notification = (
            replace(self.notification, alert=alert) if self.notification else Notification(alert, 0, NOW)
        )
        return self

    def apply_command(self, action, **fields):
        self.overrides.apply_command(make_live_command(action, time=NOW, **fields))
        return self

    def deliver_alerts(self, now=NOW, is_caught_up=True):
        """Advance until the state is stable, and return every event delivered so far."""
        while self.notification:
            updated = advance_notification(self.notification, self.overrides, self.min_tier, now, is_caught_up)
            if updated is self.notification:
                break
            self.notification = updated
            if updated and updated.is_pending:
                self.delivered_alerts.append(updated.last_notified)
                self.notification = replace(updated, is_delivered=True)
        return [alert.event for alert in self.delivered_alerts]


def test_episode_is_raised_when_it_reaches_min_tier():
    driver = NotificationDriver(min_tier="ordinary")
    assert driver.publish_alert("raised", tier="weak").deliver_alerts() == []
    driver.publish_alert("escalated", tier="ordinary").deliver_alerts()
    driver.publish_alert("escalated", tier="strong").deliver_alerts()
    driver.publish_alert("cleared", tier="strong").deliver_alerts()
    assert [(alert.event, alert.tier) for alert in driver.delivered_alerts] == [
        ("raised", "ordinary"),
        ("escalated", "strong"),
        ("cleared", "strong"),
    ]


def test_episode_without_tier_meets_any_min_tier():
    driver = NotificationDriver(min_tier="strong", kind="silence", tier=None)
    assert driver.publish_alert("raised").deliver_alerts() == ["raised"]


def test_episode_cleared_within_backlog_is_not_delivered():
    driver = NotificationDriver().publish_alert("raised")
    driver.deliver_alerts(is_caught_up=False)
    assert driver.publish_alert("cleared").deliver_alerts() == []
    assert driver.notification is None


def test_shelving_withdraws_firing_alert_until_it_expires():
    driver = NotificationDriver().publish_alert("raised")
    driver.deliver_alerts()
    assert driver.apply_command("shelved", until=NOW + HOUR).deliver_alerts() == ["raised", "shelved"]
    assert driver.deliver_alerts(NOW + 2 * HOUR) == ["raised", "shelved", "raised"]


def test_each_superseded_revision_is_resolved_and_resent_for_a_time():
    driver = NotificationDriver()
    for event, tier in (("raised", "weak"), ("escalated", "strong"), ("cleared", "strong")):
        driver.publish_alert(event, tier=tier).deliver_alerts()
    resolutions = driver.notification.resolutions
    assert [(resolution.revision, resolution.alert.tier) for resolution in resolutions] == [(1, "weak"), (2, "strong")]
    assert driver.deliver_alerts(NOW + HOUR) == ["raised", "escalated", "cleared"]
    assert driver.notification is None


def test_continued_episode_keeps_firing_but_can_be_shelved():
    driver = NotificationDriver().publish_alert("raised")
    driver.deliver_alerts()
    assert driver.publish_alert("cleared", continued_by="drift").deliver_alerts() == ["raised"]
    assert driver.apply_command("shelved", until=NOW + HOUR).deliver_alerts() == ["raised", "shelved", "cleared"]


def test_shadow_mode_suppresses_delivery():
    driver = NotificationDriver().apply_command("shadowed")
    assert driver.publish_alert("raised").deliver_alerts() == []
    assert driver.publish_alert("cleared").deliver_alerts() == []


@pytest.mark.parametrize(("age_days", "expected_events"), [(7, ["raised", "cleared"]), (9, [])])
def test_notice_fires_for_one_day_unless_older_than_max_age(age_days, expected_events):
    driver = NotificationDriver(kind="audit", notice=True, time=NOW - timedelta(days=age_days)).publish_alert("raised")
    assert driver.deliver_alerts(NOW + 23 * HOUR) == expected_events[:1]
    assert driver.deliver_alerts(NOW + 25 * HOUR) == driver.deliver_alerts(NOW + 26 * HOUR) == expected_events
    assert driver.notification is None


@given(st.lists(st.tuples(st.sampled_from(["weak", "strong", "shelved", "unshelved"]), st.booleans())))
def test_delivered_episode_is_always_cleared_exactly_once(steps):
    driver = NotificationDriver(min_tier="ordinary").publish_alert("raised", tier="weak")
    for change, is_caught_up in steps:
        if change in ("shelved", "unshelved"):
            driver.apply_command(change, until=NOW + HOUR)
        else:
            driver.publish_alert("escalated", tier=change)
        driver.deliver_alerts(is_caught_up=is_caught_up)
    events = driver.publish_alert("cleared").deliver_alerts()
    assert driver.deliver_alerts(NOW + HOUR) == events
    assert driver.notification is None
    assert not events or (events[0], events[-1], events.count("cleared")) == ("raised", "cleared", 1)
