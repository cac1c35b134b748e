"""Queries on the `assets` table."""

from collections.abc import Collection

import sqlalchemy as sql
from sqlalchemy import Engine

from worker.store import tables

MAX_BOUND_PARAMETERS = 10_000  # below the limit of both databases for one statement


def list_assets(engine: Engine) -> list[str]:
    """Return the sorted names of the assets that have readings or a model."""
    query = sql.select(tables.assets.c.asset).union(sql.select(tables.models.c.asset))
    with engine.connect() as connection:
        return sorted(connection.scalars(query))


def get_latest_timestamps(engine: Engine, assets: Collection[str] | None = None) -> dict[str, int]:
    """Return the event time of each asset's newest reading that was not late, repeated or ahead of time.

    `assets` restricts the result. An asset without such a reading is omitted.
    """
    columns = tables.assets.c
    query = sql.select(columns.asset, columns.latest).where(columns.latest.is_not(None))
    if assets is not None and len(assets) <= MAX_BOUND_PARAMETERS:
        query = query.where(columns.asset.in_(assets))
    with engine.connect() as connection:
        timestamps = {row.asset: row.latest for row in connection.execute(query)}
    if assets is None:
        return timestamps
    return {asset: timestamps[asset] for asset in assets if asset in timestamps}
