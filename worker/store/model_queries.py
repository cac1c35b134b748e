"""Paged listings of model versions, and of the assets that retraining held."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
import sqlalchemy as sql
from msgspec import Meta
from sqlalchemy import ColumnElement, Engine

from worker.monitoring.model.gate_result import GateResult
from worker.store.models import IS_IN_USE
from worker.store.paging import ListQuery, Page, fetch_offset_page, fetch_records
from worker.store.tables import models, retrainings
from worker.store.text_search import build_word_patterns

VersionStatus = Literal["in use", "held", "superseded", "replaced", "rolled back"]

_other = models.alias("other")
# A held version awaits approval only while it is the asset's newest.
_HAS_NEWER_VERSION = sql.exists().where(_other.c.asset == models.c.asset, _other.c.version > models.c.version)
_STATUS = sql.case(((models.c.status == "held") & _HAS_NEWER_VERSION, "superseded"), else_=models.c.status)


class AssetListQuery(ListQuery, frozen=True, kw_only=True):
    asset: Annotated[str | None, Meta(description="An asset's exact name.")] = None


class ModelQuery(AssetListQuery, frozen=True, kw_only=True):
    status: VersionStatus | None = None


class ModelVersion(msgspec.Struct, frozen=True):
    """A stored model. A `held` one awaits approval; a `superseded` one was held, and a newer one exists."""

    asset: str
    version: int
    status: VersionStatus
    origin: str
    trained_at: datetime
    trained_by: str | None
    promoted_at: datetime | None
    promoted_by: str | None
    approved_by: str | None
    replaces: int | None
    started: datetime
    ended: datetime
    sensors: tuple[str, ...]
    gates: tuple[GateResult, ...]


class RetrainingHold(msgspec.Struct, frozen=True):
    """The last retraining of an asset, which was held or failed before it had a candidate."""

    asset: str
    time: datetime
    result: str
    reason: str


_SELECT_VERSIONS = sql.select(
    *(_STATUS.label(name) if name == "status" else models.c[name] for name in ModelVersion.__struct_fields__)
)


def load_version(engine: Engine, asset: str, version: int) -> ModelVersion | None:
    select = _SELECT_VERSIONS.where(models.c.asset == asset, models.c.version == version)
    return next(iter(fetch_records(engine, select, ModelVersion)), None)


def query_models(engine: Engine, query: ModelQuery) -> Page[ModelVersion]:
    """List versions by asset, the newest first."""
    select = _SELECT_VERSIONS.where(*_match_assets(models.c.asset, query))
    if query.status:
        select = select.where(_STATUS.in_([query.status]))
    return fetch_offset_page(engine, select.order_by(models.c.asset, models.c.version.desc()), ModelVersion, query)


def query_holds(engine: Engine, query: AssetListQuery) -> Page[RetrainingHold]:
    """List holds by asset. A hold ends when a model is next put in use."""
    columns = retrainings.c
    is_resolved = sql.exists().where(models.c.asset == columns.asset, models.c.promoted_at > columns.time)
    select = sql.select(*columns[RetrainingHold.__struct_fields__]).where(
        columns.result.in_(["held", "failed"]),
        columns.version.is_(None),
        ~is_resolved,
        *_match_assets(columns.asset, query),
    )
    return fetch_offset_page(engine, select.order_by(columns.asset), RetrainingHold, query)


def _match_assets(column: ColumnElement[Any], query: AssetListQuery) -> list[ColumnElement[bool]]:
    conditions = [column.regexp_match(pattern) for pattern in build_word_patterns(query.search)]
    return conditions if query.asset is None else [*conditions, column == query.asset]


def get_versions_listing(engine: Engine) -> str | None:
    """Return one string that changes whenever a version in use does. For a large fleet it is cheap enough to poll."""
    entry = sql.cast(models.c.version, sql.Text) + ":" + sql.cast(models.c.asset, sql.Text)
    with engine.connect() as connection:
        return connection.scalar(sql.select(sql.func.aggregate_strings(entry, ",")).where(IS_IN_USE))
