"""The inputs of the fleet's status. They are loaded for every asset, so they hold only plain columns."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import starmap
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy import ColumnElement, Engine

from worker.monitoring.messages import AlertKind, Tier
from worker.monitoring.overrides import OverrideRegistry
from worker.store.actions import load_overrides
from worker.store.event_queries import GROUP_ASSET
from worker.store.models import APPROVED_TRAINING_TIME, IS_IN_USE
from worker.store.tables import actions, assets, episodes, models


class LastReading(msgspec.Struct, frozen=True, gc=False):
    """A row of `assets`."""

    asset: str
    latest_time: int | None  # event time of the newest reading that was not late, repeated or ahead of time
    last_interval: int | None  # between the two newest such readings
    previous_interval: int | None  # between the second and the third
    arrival_time: int  # this and the following fields describe the last reading to arrive
    outcome: int  # index into OUTCOMES
    score: float | None
    tier: int  # index into TIERS


class ActiveModel(msgspec.Struct, frozen=True, gc=False):
    asset: str
    version: int
    sample_interval: int


class OpenEpisode(msgspec.Struct, frozen=True, gc=False):
    """An open episode, in brief. `summary` and `top_sensor` are of its last alert, and `present_*` are newer."""

    id: str
    asset: str
    kind: AlertKind
    started: datetime
    tier: Tier | None
    summary: str
    top_sensor: str | None
    present_score: float | None
    present_sensor: str | None
    acknowledged_by: str | None


class FleetSnapshot(msgspec.Struct, frozen=True):
    last_readings: dict[str, LastReading]  # by asset
    models: dict[str, ActiveModel]  # by asset
    open_episodes: list[OpenEpisode]
    group_members: dict[str, list[str]]  # by the id of an open episode


def load_fleet_snapshot(engine: Engine, asset: str | None = None) -> FleetSnapshot:
    """Load the snapshot of `asset`, or of all assets, in four queries."""

    def match_asset(column: ColumnElement[Any]) -> ColumnElement[bool]:
        return sql.true() if asset is None else column == asset

    select_readings = sql.select(
        *assets.c["asset", "latest"],
        assets.c.latest - assets.c.second_latest,
        assets.c.second_latest - assets.c.third_latest,
        *assets.c["arrived", "outcome", "score", "tier"],
    ).where(match_asset(assets.c.asset))
    select_models = sql.select(*models.c["asset", "version", "step"]).where(IS_IN_USE, match_asset(models.c.asset))
    is_open = episodes.c.ended.is_(None)
    is_group = episodes.c.asset == GROUP_ASSET
    select_episodes = sql.select(*episodes.c[OpenEpisode.__struct_fields__])
    select_episodes = select_episodes.where(is_open, match_asset(episodes.c.asset) | is_group)
    select_members = sql.select(episodes.c.id, episodes.c.assets).where(is_open, is_group)
    with engine.connect() as connection:

        def fetch_rows(select: sql.Executable) -> Sequence[Any]:
            return connection.execute(select).all()

        return FleetSnapshot(
            last_readings={reading.asset: reading for reading in starmap(LastReading, fetch_rows(select_readings))},
            models={model.asset: model for model in starmap(ActiveModel, fetch_rows(select_models))},
            open_episodes=list(starmap(OpenEpisode, fetch_rows(select_episodes))),
            group_members={row.id: row.assets for row in connection.execute(select_members)},
        )


def load_cached_overrides(engine: Engine) -> OverrideRegistry:
    """Return the result of `load_overrides`, which callers must not modify. It is replayed only after a new action."""
    with engine.connect() as connection:
        action_count = connection.scalar(sql.select(sql.func.count()).select_from(actions))
    return _load_overrides_at(engine, action_count)


@lru_cache(1)
def _load_overrides_at(engine: Engine, action_count: int) -> OverrideRegistry:
    """`action_count` is only a cache key: rows of `actions` are never changed or deleted."""
    return load_overrides(engine)


def load_approval_time(engine: Engine, asset: str) -> datetime | None:
    """Return when the last model of `asset` that a person approved was trained, or None if it has no model."""
    with engine.connect() as connection:
        approval_time: datetime | None = connection.scalar(
            sql.select(APPROVED_TRAINING_TIME).where(IS_IN_USE, models.c.asset == asset)
        )
        return approval_time
