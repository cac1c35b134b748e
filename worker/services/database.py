"""Connecting to the database, inspecting it and upgrading its schema."""

from pathlib import Path

import msgspec

from worker.settings import Settings
from worker.store import Engine, database, models, tables

__all__ = ["Engine", "SchemaUpgrade", "connect_database", "get_model_sensors", "upgrade_database"]


class SchemaUpgrade(msgspec.Struct, frozen=True):
    """The schema revision before and after an upgrade. `previous_revision` is None for an empty database."""

    previous_revision: str | None
    revision: str


def connect_database(settings: Settings) -> Engine:
    """Return the engine that the other services take. An empty database gets the schema."""
    return database.connect(settings.db)


def upgrade_database(settings: Settings) -> SchemaUpgrade:
    """Create the schema, or migrate it to this version's revision."""
    engine = database.create_engine(settings.db)
    previous_revision = database.get_schema_revision(engine)
    database.upgrade_schema(engine)
    return SchemaUpgrade(previous_revision, tables.SCHEMA_REVISION)


def get_model_sensors(settings: Settings) -> dict[str, tuple[str, ...]] | None:
    """Return the sensors of each asset's model in use, or None if the database has no schema. Creates nothing."""
    engine = database.create_engine(settings.db)
    # Connecting to a missing SQLite file would create it.
    is_file_missing = engine.name == "sqlite" and not Path(engine.url.database or "").exists()
    is_empty = is_file_missing or database.get_schema_revision(engine) is None
    engine.dispose()
    if is_empty:
        return None
    engine = database.connect(settings.db)
    model_sensors = {entry.asset: entry.sensors for entry in models.list_models(engine, status="in use")}
    engine.dispose()
    return model_sensors
