"""Alerts that the worker itself raises, timed by the wall clock: lost input, dead-letter floods, group silences."""

from datetime import UTC, datetime

from msgspec.structs import replace

from worker.monitoring.messages import Alert, AlertKind
from worker.monitoring.scoring.episodes import compute_episode_id
from worker.readings import to_timestamp
from worker.settings import Settings
from worker.stream.kafka.metadata import PartitionKey, Watermarks

TRANSACTIONAL_TOPICS = ("records", "alerts", "by_asset")


def build_raised_alert(kind: AlertKind, subject: str, detail: str, summary: str, assets: tuple[str, ...] = ()) -> Alert:
    """Return an alert that is raised now. `subject` is its `asset` field, and `detail` is hashed into its id."""
    now = datetime.now(UTC)
    return Alert(
        id=compute_episode_id(subject, kind, to_timestamp(now), detail),
        event="raised",
        kind=kind,
        asset=subject,
        started=now,
        time=now,
        score=None,
        incdgof=None,
        tier="strong",
        model=None,
        summary=summary,
        sensors=(),
        assets=assets,
    )


def build_notice(subject: str, detail: str, summary: str) -> Alert:
    """Return an `input` alert about a past event. It is never cleared."""
    return replace(build_raised_alert("input", subject, detail, summary), notice=True)


def build_cleared_alert(alert: Alert, summary: str) -> Alert:
    """Return the alert that clears the episode of `alert` now."""
    return replace(alert, event="cleared", time=datetime.now(UTC), summary=summary)


def resolve_start_offset(
    settings: Settings, agent_name: str, key: PartitionKey, committed_offset: int, watermarks: Watermarks
) -> tuple[int, Alert | None]:
    """Return the offset to resume from, and a notice if the partition no longer holds `committed_offset`."""
    topic, number = key
    low, high = watermarks
    if low <= committed_offset <= high:
        return committed_offset, None
    if low == committed_offset + 1 and topic in map(settings.get_topic_name, TRANSACTIONAL_TOPICS):
        return low, None  # Only the commit marker after the last message was deleted.
    partition_name = f"{topic} partition {number}"
    if committed_offset < low:
        summary = (
            f"{low - committed_offset} messages of {partition_name} were removed by retention"
            f" before the {agent_name} read them"
        )
    else:
        summary = (
            f"{partition_name} ends at offset {high}, before the {agent_name}'s {committed_offset}:"
            " it is read again from its start"
        )
    return low, build_notice(topic, f"{agent_name} {partition_name}", summary)
