"""`plantwatch db`."""

from pathlib import Path
from typing import Annotated

import typer

from worker.cli.command_group import CommandGroup
from worker.cli.options import DatabaseOption
lazy from worker.formatting import format_count, parse_duration
lazy from worker.readings import SECOND, get_current_timestamp
lazy from worker.services.database import connect_database, upgrade_database
lazy from worker.services.retention import apply_retention, archive_old_audits, compress_stored_models
lazy from worker.settings import load_settings

app = CommandGroup("Maintain the database.")


@app.register("upgrade")
def upgrade_schema(database_url: DatabaseOption = None) -> None:
    """Create the schema, or migrate it to this version's."""
    upgrade = upgrade_database(load_settings(db=database_url))
    is_unchanged = upgrade.previous_revision == upgrade.revision
    print(f"The schema {'was already' if is_unchanged else 'is now'} at revision {upgrade.revision}.")


@app.register("compact")
def compact_database(database_url: DatabaseOption = None) -> None:
    """Apply the `storage` retention settings now, and compress the models that release 0.1.0 stored."""
    settings = load_settings(db=database_url)
    engine = connect_database(settings)
    deleted = apply_retention(engine, settings.storage, get_current_timestamp())
    print(
        f"Deleted {format_count(deleted.window_count, 'window')} of readings, "
        f"{format_count(deleted.model_count, 'model')} and {format_count(deleted.audit_count, 'audit')}."
    )
    print(f"Compressed {format_count(compress_stored_models(engine), 'model')}.")


@app.register("archive")
def archive_audits(
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for the Parquet files.")],
    age_text: Annotated[str, typer.Option("--older-than", help="The age of the audits to move, such as 90d.")],
    database_url: DatabaseOption = None,
) -> None:
    """Move old audits and their findings to compressed Parquet files."""
    audited_before = get_current_timestamp() - round(parse_duration(age_text).total_seconds() * SECOND)
    engine = connect_database(load_settings(db=database_url))
    audit_count = archive_old_audits(engine, audited_before, output_directory)
    print(f"Moved {format_count(audit_count, 'audit')} to {output_directory}.")
