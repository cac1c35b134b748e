"""The `episodes` table, recorded from the alerts topic."""

from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal

import msgspec
import sqlalchemy as sql
from sqlalchemy import ColumnCollection, Connection, Engine, Row

from worker.errors import InvalidInputError
from worker.monitoring.messages import (
    NOTIFYING_EVENTS,
    TIERS,
    Alert,
    AlertKind,
    Command,
    EpisodeHistory,
    EpisodeSnapshot,
    Label,
    MuteReason,
    SensorContribution,
    SimilarEpisode,
    Tier,
)
from worker.monitoring.overrides import is_acknowledgement_current, matches_pattern
from worker.readings import MAX_TIMESTAMP, TimeRange, to_datetime, to_timestamp
from worker.store.database import create_upsert
from worker.store.episode_sensors import upsert_episode_sensors
from worker.store.tables import actions, episodes

DESCRIPTION_COLUMNS = ("tier", "score", "incdgof", "model", "summary", "top_sensor", "sensors", "assets", "muted")
PHASES = ("onset", "peak", "present")
PHASE_FIELDS = ("at", "score", "sensor")
HISTORY_COLUMNS = ("history", *(f"{phase}_{field}" for phase in PHASES for field in PHASE_FIELDS))
# An open episode ranks by its present score, and one that has ended by its peak.
RANKING_SCORE = sql.case((episodes.c.ended.is_(None), episodes.c.present_score), else_=episodes.c.peak_score)


class EpisodeRecord(msgspec.Struct, frozen=True):
    """A row of `episodes`. docs/sql.md describes the columns."""

    id: str
    asset: str
    kind: AlertKind
    started: datetime
    ended: datetime | None
    tier: Tier | None
    score: float | None
    incdgof: float | None
    model: int | None
    summary: str
    ending: str | None
    top_sensor: str | None
    sensors: tuple[SensorContribution, ...]
    assets: tuple[str, ...]
    muted: MuteReason | None
    acknowledged_by: str | None
    acknowledged_at: datetime | None
    label: Label | None
    labelled_by: str | None
    labelled_at: datetime | None
    audit: Literal["confirmed", "no finding"] | None
    onset_at: datetime | None = None
    onset_score: float | None = None
    onset_sensor: str | None = None
    peak_at: datetime | None = None
    peak_score: float | None = None
    peak_sensor: str | None = None
    present_at: datetime | None = None
    present_score: float | None = None
    present_sensor: str | None = None
    continued_by: str | None = None
    history: EpisodeHistory | None = None
    similar: tuple[SimilarEpisode, ...] = msgspec.field(default=(), name="similar_episodes")  # SIMILAR is a keyword

    @property
    def ranking_score(self) -> float | None:
        """The score by which episodes are ranked, as in RANKING_SCORE."""
        return self.peak_score if self.ended else self.present_score

    @property
    def blamed_sensors(self) -> tuple[str, ...]:
        """The name of every sensor that was blamed, in order of first blame."""
        if self.history:
            return tuple(involvement.sensor.name for involvement in self.history.involved)
        return tuple(sensor.name for sensor in self.sensors)

    def to_alert(self) -> Alert:
        """Return the episode as the alert that a command on it carries."""
        return Alert(
            id=self.id,
            event="cleared" if self.ended else "raised",
            kind=self.kind,
            asset=self.asset,
            started=self.started,
            time=self.ended or self.started,
            score=self.score,
            incdgof=self.incdgof,
            tier=self.tier,
            model=self.model,
            summary=self.summary,
            sensors=self.sensors,
            assets=self.assets,
            history=self.history,
            continued_by=self.continued_by,
        )


class EpisodeInterval(msgspec.Struct, frozen=True):
    """The event-time extent and label of an episode."""

    id: str
    kind: AlertKind
    time_range: TimeRange  # includes MAX_TIMESTAMP while the episode is open
    label: Label | None
    labelled_at: int  # wall-clock time; the episode's start if it has no label


def upsert_episodes(connection: Connection, alerts: Sequence[Alert]) -> None:
    """Apply the `alerts` that raise, describe or clear an episode. Clearing gives it its peak's tier."""
    alerts = [alert for alert in alerts if alert.event in (*NOTIFYING_EVENTS, "cleared")]
    # All recorders lock rows in the same order, which prevents deadlocks. The sort is stable.
    alerts.sort(key=attrgetter("id"))
    for (is_cleared, has_history), run in groupby(
        alerts, lambda alert: (alert.event == "cleared", bool(alert.history))
    ):
        insert = create_upsert(connection, episodes)
        changes = _build_changes(insert.excluded, is_cleared, has_history)
        upsert = insert.on_conflict_do_update(index_elements=["id"], set_=changes)
        connection.execute(upsert, [_build_episode_row(alert) for alert in run])
    upsert_episode_sensors(connection, alerts)
    if changed_ids := {alert.id for alert in alerts if alert.event in ("escalated", "updated")}:
        expire_acknowledgements(connection, changed_ids)


def expire_acknowledgements(connection: Connection, episode_ids: Collection[str]) -> None:
    """Remove the acknowledgement of each of these episodes that has since gained a sensor or a higher tier."""
    query = episodes.select().where(episodes.c.id.in_(episode_ids), episodes.c.acknowledged_by.is_not(None))
    for episode in map(convert_episode_row, connection.execute(query).all()):
        commands = sql.select(actions.c.command).filter_by(episode=episode.id, action="acknowledged")
        command = msgspec.convert(connection.scalar(commands.order_by(actions.c.id.desc()).limit(1)), Command)
        if command.episode and not is_acknowledgement_current(command.episode, episode.to_alert()):
            connection.execute(
                episodes.update().filter_by(id=episode.id).values(acknowledged_by=None, acknowledged_at=None)
            )


def list_episodes(
    engine: Engine, pattern: str, only_open: bool, limit: int, kind: str | None = None, worst_first: bool = False
) -> list[EpisodeRecord]:
    """Return up to `limit` episodes of the assets that match `pattern`, newest first or by RANKING_SCORE."""
    ranking = [RANKING_SCORE.desc().nulls_last()] if worst_first else []
    query = episodes.select().order_by(*ranking, episodes.c.started.desc(), episodes.c.id).limit(limit)
    if kind:
        query = query.where(episodes.c.kind == kind)
    if only_open:
        query = query.where(episodes.c.ended.is_(None))
    with engine.connect() as connection:
        if pattern != "*":
            assets = connection.scalars(sql.select(episodes.c.asset).distinct())
            query = query.where(episodes.c.asset.in_([asset for asset in assets if matches_pattern(pattern, asset)]))
        return [convert_episode_row(row) for row in connection.execute(query)]


def find_episode(engine: Engine, id_prefix: str) -> Alert:
    """Return the episode whose id starts with `id_prefix`. Raises InvalidInputError unless exactly one does."""
    query = episodes.select().where(episodes.c.id.startswith(id_prefix, autoescape=True)).limit(2)
    with engine.connect() as connection:
        rows = connection.execute(query).all()
    if len(rows) != 1:
        problem = "several episodes have" if rows else "no episode has"
        raise InvalidInputError(f"{problem} the id {id_prefix!r}: see `plantwatch alerts list`")
    return convert_episode_row(rows[0]).to_alert()


def list_episode_intervals(engine: Engine, asset: str, min_end_time: int) -> list[EpisodeInterval]:
    """Return the process, drift, audit and sensor episodes that are labelled, open or end from `min_end_time`.

    The newest is first.
    """
    columns = episodes.c
    query = (
        sql.select(columns.id, columns.kind, columns.started, columns.ended, columns.label, columns.labelled_at)
        .where(
            columns.asset == asset,
            columns.kind.in_(["process", "drift", "audit", "sensor"]),
            columns.label.is_not(None) | columns.ended.is_(None) | (columns.ended >= to_datetime(min_end_time)),
        )
        .order_by(columns.started.desc())
    )
    with engine.connect() as connection:
        return [
            EpisodeInterval(
                id=row.id,
                kind=row.kind,
                time_range=_to_time_range(row.started, row.ended),
                label=row.label,
                labelled_at=to_timestamp(row.labelled_at or row.started),
            )
            for row in connection.execute(query)
        ]


def get_labelled_ranges(connection: Connection) -> dict[str, list[TimeRange]]:
    """Return the time ranges of the labelled episodes, by asset."""
    query = sql.select(episodes.c.asset, episodes.c.started, episodes.c.ended).where(episodes.c.label.is_not(None))
    ranges_by_asset: dict[str, list[TimeRange]] = {}
    for row in connection.execute(query):
        ranges_by_asset.setdefault(row.asset, []).append(_to_time_range(row.started, row.ended))
    return ranges_by_asset


def convert_episode_row(row: Row[*tuple[Any, ...]]) -> EpisodeRecord:
    """Convert a row that has every column of `episodes`."""
    return msgspec.convert(row._mapping, EpisodeRecord, from_attributes=True)


def _to_time_range(started: datetime, ended: datetime | None) -> TimeRange:
    return TimeRange.from_inclusive(to_timestamp(started), to_timestamp(ended) if ended else MAX_TIMESTAMP)


def _build_changes(new: ColumnCollection[str, Any], is_cleared: bool, has_history: bool) -> dict[str, Any]:
    """Return the SET clause that applies an alert's row, `new`, to its stored episode."""
    if is_cleared:
        names = ("ended", "audit", "ending", "continued_by", *(("tier", *HISTORY_COLUMNS) if has_history else ()))
        return {name: new[name] for name in names}
    changes = {name: new[name] for name in ("ended", "audit", "history", "similar_episodes", *DESCRIPTION_COLUMNS)}
    # The recorded scores may already have advanced these columns past the alert.
    stored = episodes.c
    is_stored_kept = {
        "onset": stored.onset_at.is_not(None),
        "peak": stored.peak_score > new.peak_score,
        "present": stored.present_at > new.present_at,
    }
    for phase, condition in is_stored_kept.items():
        for name in (f"{phase}_{field}" for field in PHASE_FIELDS):
            changes[name] = sql.case((condition, stored[name]), else_=new[name])
    return changes


def _build_episode_row(alert: Alert) -> dict[str, Any]:
    is_cleared = alert.event == "cleared"
    # An episode usually fades before it clears, so its last alert's tier would understate it.
    peak_tiers = [sensor.tier for sensor in alert.history.peak.sensors] if is_cleared and alert.history else []
    return {
        "id": alert.id,
        "asset": alert.asset,
        "kind": alert.kind,
        "started": alert.started,
        "ended": alert.time if is_cleared or alert.notice else None,
        "tier": max([alert.tier, *peak_tiers], key=TIERS.index),
        "score": alert.score,
        "incdgof": alert.incdgof,
        "model": alert.model,
        "summary": alert.summary,
        "ending": alert.summary if is_cleared else None,
        "top_sensor": alert.sensors[0].name if alert.sensors else None,
        "sensors": alert.sensors,
        "assets": alert.assets,
        "muted": alert.muted,
        "audit": None,
        "continued_by": alert.continued_by,
        "history": alert.history,
        "similar_episodes": alert.similar,
        **_build_phase_columns(alert),
    }


def _build_phase_columns(alert: Alert) -> dict[str, Any]:
    """Return the onset, peak and present columns. An alert without a history stands for all three."""
    columns: dict[str, Any] = {}
    for phase in PHASES:
        snapshot: EpisodeSnapshot | Alert = getattr(alert.history, phase) if alert.history else alert
        columns[f"{phase}_at"] = snapshot.time
        columns[f"{phase}_score"] = snapshot.score
        columns[f"{phase}_sensor"] = snapshot.sensors[0].name if snapshot.sensors else None
    return columns
