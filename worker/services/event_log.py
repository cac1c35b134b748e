"""Recorded episodes, operator actions, audits and findings."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from worker.monitoring.messages import MuteReason
from worker.readings import MAX_TIMESTAMP, MICROSECOND, TimeRange, to_timestamp
from worker.services.errors import NotFoundError
from worker.services.fleet import Shelf, select_shelves
from worker.store import Engine, event_queries
from worker.store.episodes import EpisodeRecord, list_episodes
from worker.store.event_queries import (
    MAX_ROW_ID,
    ActionQuery,
    ActionRecord,
    AuditQuery,
    AuditRecord,
    EpisodeQuery,
    FindingQuery,
    FindingRecord,
    load_episodes,
    query_actions,
    query_audits,
    query_episodes,
    query_findings,
)
from worker.store.fleet_queries import load_cached_overrides
from worker.store.paging import MAX_PAGE_SIZE, ListQuery, Page

# The listings need no logic beyond their queries, so the store's functions are the service.
__all__ = [
    "MAX_PAGE_SIZE",
    "MAX_ROW_ID",
    "ActionQuery",
    "ActionRecord",
    "AuditQuery",
    "AuditRecord",
    "EpisodeDetails",
    "EpisodeQuery",
    "EpisodeRecord",
    "FindingQuery",
    "FindingRecord",
    "ListQuery",
    "Page",
    "describe_episode",
    "get_episode",
    "get_finding",
    "list_episodes",
    "load_episodes",
    "query_actions",
    "query_audits",
    "query_episodes",
    "query_findings",
]

AuditStatus = Literal["confirmed", "no finding", "pending", "not audited"]


class EpisodeDetails(msgspec.Struct, frozen=True):
    """An episode, with the newest of its actions and of the findings that overlap it."""

    episode: EpisodeRecord
    audit_status: Annotated[AuditStatus | None, Meta(description="Null unless it is a process episode.")]
    mute_reason: Annotated[MuteReason | None, Meta(description="Why it notifies nobody now, if it is open.")]
    shelves: tuple[Shelf, ...]
    actions: list[ActionRecord]
    findings: list[FindingRecord]


def get_episode(engine: Engine, episode_id: str) -> EpisodeRecord:
    """Return the episode with exactly this id. Raises NotFoundError if there is none."""
    if episodes := load_episodes(engine, [episode_id]):
        return episodes[0]
    raise NotFoundError(f"No episode has the id {episode_id!r}. A new episode appears within seconds.")


def get_finding(engine: Engine, finding_id: int) -> FindingRecord:
    """Return a finding of any audit revision. Raises NotFoundError if there is none."""
    if finding := event_queries.load_finding(engine, finding_id):
        return finding
    raise NotFoundError(f"No finding has the id {finding_id}.")


def describe_episode(engine: Engine, episode_id: str, now: int) -> EpisodeDetails:
    """Return an episode's details at the timestamp `now`. Raises NotFoundError if there is none."""
    episode = get_episode(engine, episode_id)
    registry = load_cached_overrides(engine)
    member_shelves = (
        shelf
        for asset in episode.assets or [episode.asset]
        for shelf in select_shelves(registry.get_asset_overrides(asset), now)
        if shelf.sensor is None or not episode.assets
    )
    until = max(episode.ended, episode.started) + MICROSECOND if episode.ended else None
    return EpisodeDetails(
        episode=episode,
        audit_status=_get_audit_status(engine, episode),
        mute_reason=None if episode.ended else registry.get_mute_reason(episode.to_alert(), now),
        shelves=tuple({shelf.sensor: shelf for shelf in member_shelves}.values()),
        actions=query_actions(engine, ActionQuery(episode=episode.id)).items,
        findings=query_findings(engine, FindingQuery(asset=episode.asset, since=episode.started, until=until)).items,
    )


def _get_audit_status(engine: Engine, episode: EpisodeRecord) -> AuditStatus | None:
    if episode.kind != "process" or episode.audit:
        return episode.audit
    last_time = to_timestamp(episode.ended) if episode.ended else MAX_TIMESTAMP
    time_range = TimeRange.from_inclusive(to_timestamp(episode.started), last_time)
    is_pending = not episode.ended or event_queries.has_due_window(engine, episode.asset, time_range)
    return "pending" if is_pending else "not audited"
