"""Filtered, paged listings of episodes, actions, audits and findings. Each is in descending order of time."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated, Any, Literal

import msgspec
import sqlalchemy as sql
from msgspec import Meta
from sqlalchemy import ColumnElement, Engine, Select, Table

from worker.monitoring.messages import Action, AlertKind, SensorContribution, Tier
from worker.readings import TimeRange
from worker.store import tables
from worker.store.column_types import EscapedText
from worker.store.episodes import EpisodeRecord
from worker.store.paging import ListQuery, Page, fetch_newest_page, fetch_records
from worker.store.tables import actions, audits, episodes, findings
from worker.store.text_search import build_word_patterns
from worker.store.windows import build_overlap_filter

GROUP_ASSET = "*"  # the `asset` of an episode that lists its members in `assets`
MAX_ROW_ID = 2**63 - 1

type Condition = ColumnElement[bool]
AwareDatetime = Annotated[datetime, Meta(tz=True)]


def validate_time_bounds(**bounds: datetime | None) -> None:
    """Raise ValueError if one of `bounds` would overflow when converted to UTC, or they are not ascending."""
    for name, bound in bounds.items():
        if bound and not MINYEAR < bound.year < MAXYEAR:
            raise ValueError(f"{name} must be between the years {MINYEAR + 1} and {MAXYEAR - 1}, got {bound}")
    (start_name, start), (end_name, end) = bounds.items()
    if start and end and end <= start:
        raise ValueError(f"{end_name} must be after {start_name}, got {start} and {end}")


class EventQuery(ListQuery, frozen=True, kw_only=True):
    asset: Annotated[str | None, Meta(description="An asset's exact name.")] = None
    since: Annotated[AwareDatetime | None, Meta(description="Omit what ended before this time.")] = None
    until: Annotated[AwareDatetime | None, Meta(description="Omit what started at or after this time.")] = None

    def __post_init__(self) -> None:
        validate_time_bounds(since=self.since, until=self.until)


class LabelQuery(EventQuery, frozen=True, kw_only=True):
    label: Annotated[
        Literal["fault", "normal", "none"] | None,
        Meta(description="An episode's label. An audit or finding has the labels of the episodes that it overlaps."),
    ] = None


class EpisodeQuery(LabelQuery, frozen=True, kw_only=True):
    kind: AlertKind | None = None
    tier: Tier | None = None
    status: Literal["open", "ended"] | None = None


class FindingQuery(LabelQuery, frozen=True, kw_only=True):
    status: Annotated[Literal["confirmed", "missed"] | None, Meta(description="Whether it was alarmed live.")] = None
    tier: Tier | None = None
    audit: Annotated[Annotated[int, Meta(ge=0, le=MAX_ROW_ID)] | None, Meta(description="An audit's id.")] = None


class AuditQuery(LabelQuery, frozen=True, kw_only=True):
    result: Literal["findings", "clean", "not audited"] | None = None


class ActionQuery(EventQuery, frozen=True, kw_only=True):
    action: Action | None = None
    episode: Annotated[str | None, Meta(description="An episode's id.")] = None


class ActionRecord(msgspec.Struct, frozen=True):
    """A recorded operator action. `asset` is a name or a pattern."""

    id: int
    command_id: str
    action: Action
    asset: str
    episode: str | None
    by: str
    time: datetime
    summary: str


class AuditRecord(msgspec.Struct, frozen=True):
    """The latest revision of a window's audit. `audited` is 0 if no reading could be audited."""

    id: int
    asset: str
    started: datetime
    ended: datetime
    revision: int
    audited_at: datetime
    model: int | None
    reading_count: int = msgspec.field(name="readings")
    audited_count: int = msgspec.field(name="audited")
    late_count: int = msgspec.field(name="late")
    finding_count: int = msgspec.field(name="findings")
    missed_count: int = msgspec.field(name="missed")
    tier: Tier | None
    drift: dict[str, float | None]

    @property
    def largest_drift(self) -> tuple[str, float] | None:
        """The sensor with the largest absolute drift, and that drift in standard deviations."""
        drifts = [(sensor, drift) for sensor, drift in self.drift.items() if drift is not None]
        return max(drifts, key=lambda item: abs(item[1]), default=None)


class FindingRecord(msgspec.Struct, frozen=True):
    """A finding. `episodes` has the ids of those that it overlaps; `latest` is false once its audit is revised."""

    id: int
    audit: int
    is_latest: bool = msgspec.field(name="latest")
    asset: str
    started: datetime
    ended: datetime
    reading_count: int = msgspec.field(name="readings")
    factor: float
    tier: Tier
    status: Literal["confirmed", "missed"]
    summary: str
    sensors: tuple[SensorContribution, ...]
    episode_ids: tuple[str, ...] = msgspec.field(name="episodes", default=())


def query_episodes(engine: Engine, query: EpisodeQuery) -> Page[EpisodeRecord]:
    """List episodes. An asset's include the group silences of which it is a member."""
    columns = episodes.c
    select = episodes.select().where(
        *_match_values(episodes, kind=query.kind, tier=query.tier),
        *_match_time(columns.started, columns.ended, query),
    )
    if query.asset is not None:
        select = select.where((columns.asset == query.asset) | _has_member(query.asset))
    if query.label:
        select = select.where(columns.label.is_(None) if query.label == "none" else columns.label == query.label)
    if query.status:
        select = select.where(columns.ended.is_(None) if query.status == "open" else columns.ended.is_not(None))
    for pattern in build_word_patterns(query.search):
        blamed_sensors = tables.episode_sensors.c
        select = select.where(
            _match_pattern(pattern, columns.asset, columns.summary)
            | sql.cast(columns.assets, EscapedText).regexp_match(f'"[^"]*{pattern}.*"')
            | columns.id.in_(sql.select(blamed_sensors.episode).where(blamed_sensors.sensor.regexp_match(pattern)))
            | columns.id.in_(sql.select(actions.c.episode).where(actions.c.summary.regexp_match(pattern)))
            | (columns.id == query.search)
        )
    return fetch_newest_page(engine, select, "started", EpisodeRecord, query)


def query_actions(engine: Engine, query: ActionQuery) -> Page[ActionRecord]:
    columns = actions.c
    select = sql.select(
        *columns["id", "action", "asset", "episode", "time", "summary"],
        columns.who.label("by"),
        columns.command["id"].as_string().label("command_id"),
    ).where(
        *_match_values(actions, asset=query.asset, action=query.action, episode=query.episode),
        *_match_time(columns.time, columns.time, query),
        *(_match_pattern(pattern, columns.asset, columns.summary) for pattern in build_word_patterns(query.search)),
    )
    return fetch_newest_page(engine, select, "time", ActionRecord, query)


def query_audits(engine: Engine, query: AuditQuery) -> Page[AuditRecord]:
    select = _select_latest_revisions(audits, query)
    if query.result:
        conditions = {
            "findings": audits.c.findings > 0,
            "clean": (audits.c.findings == 0) & (audits.c.audited > 0),
            "not audited": audits.c.audited == 0,
        }
        select = select.where(conditions[query.result])
    for pattern in build_word_patterns(query.search):
        matching_audits = sql.select(findings.c.audit).where(_match_finding(pattern))
        select = select.where(audits.c.asset.regexp_match(pattern) | audits.c.id.in_(matching_audits))
    return fetch_newest_page(engine, select, "started", AuditRecord, query)


def query_findings(engine: Engine, query: FindingQuery) -> Page[FindingRecord]:
    select = _select_latest_revisions(findings, query).where(
        *_match_values(findings, status=query.status, tier=query.tier, audit=query.audit),
        *map(_match_finding, build_word_patterns(query.search)),
    )
    page = fetch_newest_page(engine, select, "started", FindingRecord, query)
    return Page(_add_episode_ids(engine, page.items), page.next_cursor)


def load_episodes(engine: Engine, episode_ids: Sequence[str]) -> list[EpisodeRecord]:
    """Return those of the episodes that exist, in order of start."""
    select = episodes.select().where(episodes.c.id.in_(episode_ids)).order_by(episodes.c.started)
    return fetch_records(engine, select, EpisodeRecord)


def load_finding(engine: Engine, finding_id: int) -> FindingRecord | None:
    records = fetch_records(engine, findings.select().filter_by(id=finding_id), FindingRecord)
    return next(iter(_add_episode_ids(engine, records)), None)


def has_due_window(engine: Engine, asset: str, time_range: TimeRange) -> bool:
    """Return whether a window that overlaps `time_range` has readings that no audit includes yet."""
    windows = tables.windows
    select = sql.select(windows.c.started).where(build_overlap_filter(windows, asset, time_range), windows.c.due)
    with engine.connect() as connection:
        return connection.scalar(select.limit(1)) is not None


def _select_latest_revisions(table: Table, query: LabelQuery) -> Select[*tuple[Any, ...]]:
    select = table.select().where(
        table.c.latest, *_match_values(table, asset=query.asset), *_match_time(table.c.started, table.c.ended, query)
    )
    if query.label == "none":
        return select.where(~sql.exists().where(_overlaps_episode(table), episodes.c.label.is_not(None)))
    if query.label:
        return select.where(sql.exists().where(_overlaps_episode(table), episodes.c.label == query.label))
    return select


def _add_episode_ids(engine: Engine, records: Sequence[FindingRecord]) -> list[FindingRecord]:
    select = (
        sql.select(findings.c.id, episodes.c.id)
        .join_from(findings, episodes, _overlaps_episode(findings))
        .where(findings.c.id.in_([record.id for record in records]))
        .order_by(episodes.c.started)
    )
    episode_ids: dict[int, list[str]] = {record.id: [] for record in records}
    with engine.connect() as connection:
        for finding_id, episode_id in connection.execute(select):
            episode_ids[finding_id].append(episode_id)
    return [msgspec.structs.replace(record, episode_ids=tuple(episode_ids[record.id])) for record in records]


def _overlaps_episode(table: Table) -> Condition:
    return sql.and_(
        episodes.c.asset == table.c.asset,
        episodes.c.started <= table.c.ended,
        episodes.c.ended.is_(None) | (episodes.c.ended >= table.c.started),
    )


def _has_member(asset: str) -> Condition:
    # LIKE would ignore case on SQLite. A database with a legacy encoding stores JSON as ASCII.
    encodings = "|".join(re.escape(json.dumps(asset, ensure_ascii=is_ascii)) for is_ascii in (False, True))
    json_element = rf"[\[,](?:{encodings})[\],]"
    return (episodes.c.asset == GROUP_ASSET) & sql.cast(episodes.c.assets, EscapedText).regexp_match(json_element)


def _match_finding(pattern: str) -> Condition:
    has_sensor = sql.cast(findings.c.sensors, EscapedText).regexp_match(f'"name":"[^"]*{pattern}')
    return _match_pattern(pattern, findings.c.asset, findings.c.summary) | has_sensor


def _match_pattern(pattern: str, *columns: ColumnElement[str]) -> Condition:
    return sql.or_(*(column.regexp_match(pattern) for column in columns))


def _match_values(table: Table, **values: object) -> list[Condition]:
    """Return an equality for each of `values` that is not None."""
    return [table.c[name] == value for name, value in values.items() if value is not None]


def _match_time(started: ColumnElement[Any], ended: ColumnElement[Any], query: EventQuery) -> Iterator[Condition]:
    if query.since:
        yield ended.is_(None) | (ended >= query.since)
    if query.until:
        yield started < query.until
