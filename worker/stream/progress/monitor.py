"""Exports a consumer group's lag, rebalances it if a partition has no owner, and reports a stall."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import structlog
from confluent_kafka import KafkaException

from worker.errors import TransientError
from worker.formatting import format_list
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.kafka.consumer import OFFSET_HEARTBEAT_SECONDS, trigger_rebalance
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import PartitionKey
from worker.stream.progress.sampler import GroupSampler, PartitionSample
from worker.stream.progress.stall_alert import StallAlertPublisher
from worker.stream.runner import PeriodicTaskSpec

log = structlog.get_logger()

type BacklogCallback = Callable[[float | None], None]

SAMPLE_INTERVAL_SECONDS = 3.0
STALL_TIMEOUT_SECONDS = 60.0  # Longer than a failover: a session timeout, a transaction timeout and a restore.
OWNER_TIMEOUT_SECONDS = 2 * OFFSET_HEARTBEAT_SECONDS
MAX_REBALANCE_BACKOFF_SECONDS = 300.0
ALERT_SYNC_SECONDS = 60.0  # Another worker may have raised or cleared the alert.
CHECK_TIMEOUT_SECONDS = 300.0
MAX_LISTED_PARTITIONS = 3


@dataclass
class PartitionProgress:
    """One partition's history. Times are monotonic seconds."""

    sample: PartitionSample
    committed_at: float  # When the offset or the heartbeat last changed.
    drained_offset: int = 0  # No message waits before this offset.
    waiting_since: float | None = None  # When a message was first seen to wait at the current offset.

    @property
    def position(self) -> int:
        return max(self.sample.next_offset, self.drained_offset)

    @property
    def lag(self) -> int:
        return max(0, self.sample.end_offset - self.position)


class ProgressMonitor:
    """Monitors the group of `agent_name`. `rebalance` forces a rebalance of it. `clock` returns monotonic seconds.

    After each sample, `on_backlog` receives the time since which the group has had messages left from an earlier
    sample, or None.
    """

    def __init__(
        self,
        agent_name: str,
        sampler: GroupSampler,
        alert_publisher: StallAlertPublisher,
        rebalance: Callable[[], None],
        on_backlog: BacklogCallback,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._agent_name = agent_name
        self._sampler = sampler
        self._alert_publisher = alert_publisher
        self._rebalance = rebalance
        self._clock = clock
        self._partitions: dict[PartitionKey, PartitionProgress] = {}
        self._end_offsets: dict[PartitionKey, int] = {}
        self._rebalance_backoff_seconds = OWNER_TIMEOUT_SECONDS
        self._next_rebalance_at = -math.inf
        self._is_alert_open = False
        self._alert_synced_at = -math.inf
        self._on_backlog = on_backlog
        self._backlog_since: float | None = None
        self._report_backlog(True)  # Assumed until the first samples.

    def check_progress(self) -> bool:
        """Take one sample and act on it. Raises TransientError if the group is stalled or Kafka is unavailable."""
        is_first_sample = not self._partitions
        try:
            self._update_partitions()
            stalled_keys = self._list_waiting_partitions(STALL_TIMEOUT_SECONDS)
            metrics.LAG.labels(self._agent_name).set(sum(progress.lag for progress in self._partitions.values()))
            metrics.STALLED_PARTITIONS.labels(self._agent_name).set(len(stalled_keys))
            self._rebalance_if_unowned()
            if not is_first_sample:
                self._sync_alert(stalled_keys)
        except KafkaException as error:
            self._report_backlog(True)
            metrics.LAG.labels(self._agent_name).set(math.nan)
            raise classify_kafka_error(error.args[0]) from None
        if stalled_keys:
            raise TransientError(self._describe_stall(stalled_keys))
        return False

    def _update_partitions(self) -> None:
        samples = self._sampler.fetch_samples()
        now = self._clock()
        partitions = {}
        unverified_samples = {}
        for key, sample in samples.items():
            progress = self._partitions.get(key)
            if progress is None or progress.sample.committed_offset != sample.committed_offset:
                progress = PartitionProgress(sample, now)
            elif progress.lag:  # Unconsumed since the previous sample.
                unverified_samples[key] = progress.sample
            if progress.sample.heartbeat != sample.heartbeat:
                progress.committed_at = now
            progress.sample = sample
            partitions[key] = progress
        earlier_end_offsets = {key: self._end_offsets.get(key, sample.end_offset) for key, sample in samples.items()}
        self._end_offsets = {key: sample.end_offset for key, sample in samples.items()}
        self._partitions = partitions

        drained_keys = self._sampler.find_drained(unverified_samples)
        for key, progress in partitions.items():
            if key in drained_keys:
                progress.drained_offset = unverified_samples[key].end_offset
            if key in drained_keys or not progress.lag:
                progress.waiting_since = None
            elif key in unverified_samples and progress.waiting_since is None:
                progress.waiting_since = now
        self._report_backlog(any(progress.position < earlier_end_offsets[key] for key, progress in partitions.items()))

    def _report_backlog(self, has_backlog: bool) -> None:
        self._backlog_since = (self._backlog_since or self._clock()) if has_backlog else None
        self._on_backlog(self._backlog_since)

    def _list_waiting_partitions(self, min_seconds: float) -> list[PartitionKey]:
        now = self._clock()
        return sorted(
            key
            for key, progress in self._partitions.items()
            if progress.waiting_since is not None and now - progress.waiting_since >= min_seconds
        )

    def _rebalance_if_unowned(self) -> None:
        """A cooperative rebalance takes two rounds. Kafka never runs the second if a static member restarts between."""
        now = self._clock()
        # Without a heartbeat, as from the forwarder or release 0.1.0, only waiting input shows that there is no owner.
        suspect_keys = {
            key
            for key, progress in self._partitions.items()
            if progress.sample.heartbeat and now - progress.committed_at >= OWNER_TIMEOUT_SECONDS
        }
        suspect_keys.update(
            key
            for key in self._list_waiting_partitions(OWNER_TIMEOUT_SECONDS)
            if not self._partitions[key].sample.heartbeat
        )
        if not suspect_keys:
            self._rebalance_backoff_seconds = OWNER_TIMEOUT_SECONDS
            self._next_rebalance_at = min(self._next_rebalance_at, now + OWNER_TIMEOUT_SECONDS)
        # An owner that is still restoring commits nothing either, and a rebalance could make it start again.
        elif now >= self._next_rebalance_at and (unowned_keys := self._sampler.find_unassigned(suspect_keys)):
            problem = f"no worker is assigned {_format_partitions(sorted(unowned_keys))}"
            log.warning("forcing a rebalance", agent=self._agent_name, problem=problem)
            self._rebalance()
            self._next_rebalance_at = self._clock() + self._rebalance_backoff_seconds
            self._rebalance_backoff_seconds = min(2 * self._rebalance_backoff_seconds, MAX_REBALANCE_BACKOFF_SECONDS)

    def _sync_alert(self, stalled_keys: list[PartitionKey]) -> None:
        is_stalled = bool(stalled_keys)
        if is_stalled == self._is_alert_open and self._clock() - self._alert_synced_at < ALERT_SYNC_SECONDS:
            return
        if is_stalled:
            self._alert_publisher.raise_alert(stalled_keys[0][0], self._describe_stall(stalled_keys))
        elif self._list_waiting_partitions(0):
            return  # A worker that has watched for longer may have raised the alert for these.
        else:
            self._alert_publisher.clear_alert()
        self._is_alert_open = is_stalled
        self._alert_synced_at = self._clock()

    def _describe_stall(self, stalled_keys: list[PartitionKey]) -> str:
        return (
            f"the {self._agent_name} agent has made no progress for {STALL_TIMEOUT_SECONDS:g} s,"
            f" although messages wait in {_format_partitions(stalled_keys)}"
        )


def create_progress_monitor(
    settings: Settings,
    agent_name: str,
    clock: Callable[[], float] = time.monotonic,
    on_backlog: BacklogCallback | None = None,
) -> ProgressMonitor:
    """Return the monitor of the consumer group of `agent_name`."""
    sampler = GroupSampler(settings, agent_name, _get_topics_by_group(settings)[agent_name])
    rebalance = partial(trigger_rebalance, settings, agent_name)
    alert_publisher = StallAlertPublisher(settings, agent_name)
    return ProgressMonitor(agent_name, sampler, alert_publisher, rebalance, on_backlog or (lambda since: None), clock)


def build_progress_tasks(
    settings: Settings, agent_names: Collection[str], on_scorer_backlog: BacklogCallback
) -> list[PeriodicTaskSpec]:
    """Return a task for each of `agent_names` that has a consumer group."""
    return [
        PeriodicTaskSpec(
            f"{name}-progress",
            create_progress_monitor(
                settings, name, on_backlog=on_scorer_backlog if name == "scorer" else None
            ).check_progress,
            SAMPLE_INTERVAL_SECONDS,
            CHECK_TIMEOUT_SECONDS,
        )
        for name in _get_topics_by_group(settings)
        if name in agent_names
    ]


def _get_topics_by_group(settings: Settings) -> dict[str, list[str]]:
    return {
        "scorer": settings.inputs.consumed_topics,
        "by-asset": [settings.get_topic_name("by_asset")],
        "recorder": [settings.get_topic_name("records"), settings.get_topic_name("alerts")],
        "forwarder": [settings.get_topic_name("alerts")],
    }


def _format_partitions(keys: list[PartitionKey]) -> str:
    return format_list([f"{topic} partition {number}" for topic, number in keys], MAX_LISTED_PARTITIONS)
