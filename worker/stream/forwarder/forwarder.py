"""The forwarder job: it consumes the alerts topic and notifies a receiver of open episodes. It needs no database.

Its state is stored in a compacted topic, because an episode can outlast the alerts topic's retention.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
import structlog
from confluent_kafka import Message
from msgspec.structs import replace

from worker.monitoring.messages import NOTIFYING_EVENTS, Alert
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.commands import open_command_log
from worker.stream.forwarder import receivers
from worker.stream.forwarder.lag_monitor import LagMonitor
from worker.stream.forwarder.notifications import Notification, advance_notification
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, commit_transaction, create_producer
from worker.stream.kafka.consumer import PartitionBuffer, join_group
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import fetch_watermarks
from worker.stream.kafka.reader import TopicReader

log = structlog.get_logger()

POLL_TIMEOUT_SECONDS = 0.25
INITIAL_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 30.0
# An alert whose event time is within MAX_LIVE_AGE is live, not replayed. A backlog in another partition delays it by
# at most MAX_LIVE_DELAY_SECONDS.
MAX_LIVE_AGE = timedelta(minutes=1)
MAX_LIVE_DELAY_SECONDS = 5.0


class DeliverySchedule(NamedTuple):
    """When an episode's alert may next be sent, on the monotonic clock. The default is immediately."""

    next_attempt_time: float = 0.0
    backoff_seconds: float = 0.0  # 0 unless the last attempt failed


class DrainCheck(NamedTuple):
    """A running `LagMonitor.poll_until_drained`, and the monotonic time at which it started."""

    start_time: float
    progress: Iterator[bool]


class Forwarder:
    """Implements `runner.Job`. Its tables are keyed by episode id, and its times are on the monotonic clock."""

    def __init__(self, settings: Settings, instance: str) -> None:
        self.settings = settings
        self.state_topic = settings.get_topic_name("forwarded")
        self.notifications: dict[str, Notification] = {}
        self.uncommitted_ids: set[str] = set()
        self.first_read_times: dict[str, float] = {}
        self.schedules: dict[str, DeliverySchedule] = {}
        self.drained_until = -math.inf  # the backlog that existed at this time has been processed
        self.drain_check: DrainCheck | None = None
        with ExitStack() as stack:
            self.command_log = stack.enter_context(closing(open_command_log(settings)))
            self.lag_monitor = stack.enter_context(closing(LagMonitor(settings)))
            self.producer = create_producer(settings, transactional_id=f"{settings.name}.forwarder.{instance}")
            self.producer.init_transactions(REQUEST_TIMEOUT_SECONDS)
            topics = [settings.get_topic_name("alerts")]
            self.consumer = stack.enter_context(closing(join_group(settings, "forwarder", topics, instance)))
            self._resources = stack.pop_all()

    @property
    def is_ready(self) -> bool:
        """Whether the consumer has joined its group. An unavailable receiver shows only in the metrics."""
        return self.consumer.has_joined

    def poll(self) -> list[PartitionBuffer]:
        """Fetch alerts, apply any change of assignment, and return the partitions with pending messages."""
        self.consumer.fetch_messages(POLL_TIMEOUT_SECONDS)
        partitions = list(self.consumer.partitions.values())
        restored_numbers = {partition.number for partition in partitions if partition.offset is not None}
        for episode_id, notification in list(self.notifications.items()):
            if notification.partition not in restored_numbers:
                self._remove_episode(episode_id)
                self.uncommitted_ids.discard(episode_id)
        if new_partitions := [partition for partition in partitions if partition.offset is None]:
            self._restore_partitions(new_partitions)
        self.command_log.refresh()
        self._advance_drain_check()
        return [partition for partition in partitions if partition.pending]

    def process(self, batch: list[PartitionBuffer]) -> bool:
        """Apply the fetched alerts and advance every notification. Returns whether there is anything to commit."""
        for partition in batch:
            for message in partition.pending:
                self._apply_message(message, partition.number)
            partition.mark_processed(len(partition.pending))
        self._advance_notifications()
        return bool(batch or self.uncommitted_ids)

    def commit(self, result: bool) -> None:
        """Commit the queued alerts if `result` is True, send those that are due, and commit their delivery."""
        if result:
            self._commit_state()
        self._send_due_alerts()
        if self.uncommitted_ids:
            self._commit_state()

    def close(self) -> None:
        self._resources.close()

    def _restore_partitions(self, partitions: list[PartitionBuffer]) -> None:
        """Load the committed offsets and notifications of newly assigned `partitions`, and start fetching them."""
        # Offsets are fetched first, because that request blocks until the previous owner's transaction has ended.
        positions = self.consumer.client.committed(
            [partition.to_topic_partition(0) for partition in partitions], REQUEST_TIMEOUT_SECONDS
        )
        watermarks = fetch_watermarks(self.settings, [partition.key for partition in partitions])
        with closing(TopicReader(self.settings, self.state_topic)) as reader:
            latest_values = {message.key(): message.value() for message in reader.read_to_end()}
        notifications = [msgspec.json.decode(value, type=Notification) for value in latest_values.values() if value]
        for partition, position in zip(partitions, positions, strict=True):
            if position.error:
                raise classify_kafka_error(position.error)
            for notification in notifications:
                if notification.partition == partition.number:
                    self.notifications[notification.alert.id] = notification
            low_offset, high_offset = watermarks[partition.key]
            partition.offset = position.offset if low_offset <= position.offset <= high_offset else low_offset
            self.consumer.set_fetching(partition, True)

    def _advance_drain_check(self) -> None:
        """Poll the drain check once. A new one starts if an episode was first read after the previous one started."""
        if not self.drain_check and any(read_time > self.drained_until for read_time in self.first_read_times.values()):
            self.drain_check = DrainCheck(time.monotonic(), self.lag_monitor.poll_until_drained())
        if self.drain_check and not next(self.drain_check.progress, False):
            self.drained_until = self.drain_check.start_time
            self.drain_check = None

    def _apply_message(self, message: Message, partition_number: int) -> None:
        try:
            alert = msgspec.json.decode(message.value() or b"", type=Alert)
            if not (alert.started.tzinfo and alert.time.tzinfo):
                raise ValueError("`started` and `time` must have a UTC offset")
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            log.error("invalid alert not forwarded", problem=str(error))
            return
        if alert.event not in (*NOTIFYING_EVENTS, "cleared"):
            return
        _, timestamp_milliseconds = message.timestamp()
        position = (message.offset() or 0, timestamp_milliseconds)
        published_at = datetime.fromtimestamp(timestamp_milliseconds / 1000, UTC)
        notification = self.notifications.get(alert.id) or Notification(alert, partition_number, published_at)
        if notification.has_applied(position):  # the topic is read from its start if the group's offsets expired
            return
        self._store_notification(replace(notification, alert=alert, position=position))
        if alert.event == "cleared" and (alert.continued_by or alert.kind == "drift"):
            self._end_continuations(alert)

    def _end_continuations(self, cleared: Alert) -> None:
        """Stop the process episodes that fire for a drift, if `cleared` ends that drift or takes their place."""
        drift_id = cleared.continued_by or cleared.id
        drift = self.notifications.get(drift_id)
        is_drift_open = drift is not None and drift.alert.event != "cleared"
        if is_drift_open and not self.notifications[cleared.id].is_firing:
            return
        for episode_id, notification in list(self.notifications.items()):
            if notification.alert.continued_by == drift_id and not (is_drift_open and episode_id == cleared.id):
                self._store_notification(notification.end_continuation(cleared))

    def _store_notification(self, notification: Notification) -> None:
        self.notifications[notification.alert.id] = notification
        self.uncommitted_ids.add(notification.alert.id)

    def _advance_notifications(self) -> None:
        now = datetime.now(UTC)
        monotonic_now = time.monotonic()
        for episode_id, notification in list(self.notifications.items()):
            first_read_time = self.first_read_times.setdefault(episode_id, monotonic_now)
            is_live = abs(now - notification.alert.time) < MAX_LIVE_AGE
            is_caught_up = first_read_time <= self.drained_until or (
                is_live and monotonic_now - first_read_time > MAX_LIVE_DELAY_SECONDS
            )
            min_tier = self.settings.forward.get_min_tier(notification.alert.kind)
            updated = advance_notification(notification, self.command_log.overrides, min_tier, now, is_caught_up)
            if updated is notification:
                continue
            self.uncommitted_ids.add(episode_id)
            self.schedules.pop(episode_id, None)
            if updated:
                self.notifications[episode_id] = updated
            else:
                self._remove_episode(episode_id)

    def _remove_episode(self, episode_id: str) -> None:
        for table in (self.notifications, self.first_read_times, self.schedules):
            table.pop(episode_id, None)

    def _commit_state(self) -> None:
        """Commit the changed notifications and the consumer's offsets in one transaction."""
        self.producer.begin_transaction()
        for episode_id in self.uncommitted_ids:
            notification = self.notifications.get(episode_id)
            value = None if notification is None else msgspec.json.encode(notification)
            self.producer.produce(self.state_topic, value, episode_id)
        # Unchanged offsets are included too, because committing them fences a forwarder that has been replaced.
        offsets = [
            partition.to_topic_partition(partition.offset or 0) for partition in self.consumer.partitions.values()
        ]
        commit_transaction(self.producer, self.consumer.client, offsets)
        self.uncommitted_ids.clear()

    def _send_due_alerts(self) -> None:
        start_time = time.monotonic()
        notifications = self._select_due_notifications(start_time)
        errors = receivers.deliver_notifications(self.settings, notifications) if notifications else []
        for notification, error in zip(notifications, errors, strict=True):
            metrics.FORWARDED.labels("failed" if error else "delivered").inc()
            if error:
                self._schedule_retry(notification.alert.id)
            else:
                self._mark_delivered(notification.alert.id, start_time)
        if failures := [error for error in errors if error]:
            log.warning("alert delivery failed and will be retried", alerts=len(failures), problem=failures[0])
        metrics.UNDELIVERED.set(sum(notification.is_pending for notification in self.notifications.values()))

    def _select_due_notifications(self, monotonic_now: float) -> list[Notification]:
        """Return undelivered alerts before resends, the longest overdue first, so that no alert starves the others."""
        is_resending = bool(self.settings.forward.alertmanager_urls)
        queue = []
        for episode_id, notification in self.notifications.items():
            if notification.is_pending or (is_resending and (notification.is_firing or notification.resolutions)):
                due_time = self.schedules.get(episode_id, DeliverySchedule()).next_attempt_time
                if due_time <= monotonic_now:
                    queue.append((notification.is_delivered, due_time, episode_id))
        batch_size = receivers.get_batch_size(self.settings)
        return [self.notifications[episode_id] for *_, episode_id in sorted(queue)[:batch_size]]

    def _schedule_retry(self, episode_id: str) -> None:
        previous_backoff = self.schedules.get(episode_id, DeliverySchedule()).backoff_seconds
        backoff_seconds = min(MAX_BACKOFF_SECONDS, 2 * previous_backoff or INITIAL_BACKOFF_SECONDS)
        self.schedules[episode_id] = DeliverySchedule(time.monotonic() + backoff_seconds, backoff_seconds)

    def _mark_delivered(self, episode_id: str, send_time: float) -> None:
        self.schedules[episode_id] = DeliverySchedule(send_time + receivers.RESEND_INTERVAL_SECONDS)
        notification = self.notifications[episode_id]
        if not notification.is_delivered:
            self._store_notification(replace(notification, is_delivered=True))
