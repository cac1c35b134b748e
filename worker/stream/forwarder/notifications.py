"""The state machine that decides what a receiver is sent about each episode. It performs no I/O."""

from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from worker.monitoring.messages import NOTIFYING_EVENTS, TIERS, Alert, Tier
from worker.monitoring.overrides import OverrideRegistry
from worker.readings import to_timestamp

NOTICE_LIFETIME = timedelta(days=1)  # no alert clears a notice, so the forwarder does
MAX_NOTICE_AGE = timedelta(days=8)  # an audit window lasts up to a week; an older notice is about replayed history
RESOLVE_TIMEOUT = timedelta(minutes=15)  # Alertmanager resolves an alert that is not resent within this time
MAX_RESOLUTIONS = 20  # bounds the record of an episode that is replayed at high speed


class Resolution(msgspec.Struct, frozen=True):
    """A revision that has stopped firing. It is resent to Alertmanager for RESOLVE_TIMEOUT."""

    alert: Alert
    revision: int
    time: datetime


class Notification(msgspec.Struct, frozen=True, omit_defaults=True):
    """The forwarder's record of one episode. The encoded names are the stored keys of the `forwarded` topic."""

    alert: Alert = msgspec.field(name="alert")  # the episode's latest
    partition: int = msgspec.field(name="partition")  # of the alerts topic
    published_at: datetime = msgspec.field(name="published")  # Kafka timestamp of the episode's first alert
    # The last alert queued for the receiver. It is committed before it is sent, so a `cleared` always follows it.
    last_notified: Alert | None = msgspec.field(name="told", default=None)
    is_delivered: bool = msgspec.field(name="delivered", default=False)
    revision: int = msgspec.field(name="revision", default=0)  # the number of firing alerts queued
    resolutions: tuple[Resolution, ...] = msgspec.field(name="resolutions", default=())  # the oldest first
    position: tuple[int, int] | None = msgspec.field(name="position", default=None)  # Kafka offset and time of `alert`

    @property
    def is_firing(self) -> bool:
        return self.last_notified is not None and self.last_notified.event in NOTIFYING_EVENTS

    @property
    def is_pending(self) -> bool:
        """Whether an alert is queued that the receiver has not accepted."""
        return self.last_notified is not None and not self.is_delivered

    def has_applied(self, position: tuple[int, int]) -> bool:
        """Return whether the message at `position` is a replay. The timestamp excludes a topic that was recreated."""
        return self.position is not None and position[0] <= self.position[0] and position[1] <= self.position[1]

    def queue_alert(self, alert: Alert, now: datetime) -> Notification:
        """Return a copy with `alert` queued for delivery, in which the revision that was firing is resolved."""
        is_firing_alert = alert.event in NOTIFYING_EVENTS
        resolutions = self.resolutions
        if self.last_notified and self.is_firing:
            summary = f"superseded: {alert.summary}" if is_firing_alert else alert.summary
            resolved_alert = replace(self.last_notified, summary=summary, history=None, assets=(), similar=())
            resolutions = (*resolutions, Resolution(resolved_alert, self.revision, now))[-MAX_RESOLUTIONS:]
        revision = self.revision + is_firing_alert
        return replace(self, last_notified=alert, is_delivered=False, revision=revision, resolutions=resolutions)

    def end_continuation(self, ending: Alert) -> Notification:
        """Return a copy that no longer fires for its `continued_by` episode, with the text and time of `ending`."""
        return replace(self, alert=replace(self.alert, continued_by=None, summary=ending.summary, time=ending.time))


def advance_notification(
    notification: Notification, overrides: OverrideRegistry, min_tier: Tier, now: datetime, is_caught_up: bool
) -> Notification | None:
    """Return the next state: the same object if nothing changes, or None if the record can be deleted.

    An episode starts to fire only if `is_caught_up`, meaning that no backlog can still contain its `cleared` alert.
    One that was cleared with `continued_by` keeps firing until `end_continuation`.
    """
    if notification.resolutions and now - notification.resolutions[0].time > RESOLVE_TIMEOUT:
        notification = replace(notification, resolutions=notification.resolutions[1:])
    # `muted` reflects the overrides at the time of publication, which may have changed since.
    alert = replace(notification.alert, muted=None)
    last_notified = notification.last_notified
    if alert.notice and _is_notice_expired(notification, now):
        alert = replace(alert, event="cleared")
    is_continued = alert.continued_by is not None and notification.is_firing
    if alert.event == "cleared" and not is_continued:
        if last_notified and last_notified.event != "cleared":
            return notification.queue_alert(alert, now)
        return notification if notification.is_pending or notification.resolutions else None
    if mute_reason := overrides.get_mute_reason(alert, to_timestamp(now)):
        if not notification.is_firing:
            return notification
        event = "shelved" if mute_reason == "shelved" else "shadowed"
        return notification.queue_alert(replace(alert, event=event, muted=mute_reason), now)
    if not notification.is_firing:
        meets_min_tier = alert.tier is None or TIERS.index(alert.tier) >= TIERS.index(min_tier)
        if meets_min_tier and is_caught_up:
            return notification.queue_alert(replace(alert, event="raised"), now)
        return notification
    has_changed = last_notified and not is_continued and replace(last_notified, event=alert.event) != alert
    return notification.queue_alert(alert, now) if has_changed and notification.is_delivered else notification


def _is_notice_expired(notification: Notification, now: datetime) -> bool:
    published_at = notification.published_at
    return now - published_at > NOTICE_LIFETIME or published_at - notification.alert.time > MAX_NOTICE_AGE
