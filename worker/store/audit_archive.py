"""Moves old audits and their findings from SQL to Parquet files, which take a small fraction of the space."""

import hashlib
import io
import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy import Engine
lazy import polars as pl

from worker.errors import InvalidInputError
from worker.store.column_types import UtcDateTime
from worker.store.retention import AUDITS_PER_TRANSACTION, delete_audits, list_old_audits
from worker.store.tables import audits, findings

AUDITS_PER_FILE = 50_000


def archive_old_audits(engine: Engine, audited_before: int, output_directory: Path) -> int:
    """Write the audits that retention would delete to `output_directory`, then delete them. Returns their count.

    Raises InvalidInputError if a file cannot be written. Its audits then stay in the database.
    """
    audit_ids = sorted(list_old_audits(engine, audited_before))
    for batch in batched(audit_ids, AUDITS_PER_FILE, strict=False):
        for id_column in (audits.c.id, findings.c.audit):
            table = _load_rows(engine, id_column, batch)
            try:
                _write_file(table, output_directory, id_column.table.name)
            except OSError as error:
                raise InvalidInputError(f"cannot write to {output_directory}: {error.strerror or error}") from None
        delete_audits(engine, batch)
    return len(audit_ids)


def _load_rows(engine: Engine, id_column: sql.Column[Any], audit_ids: Sequence[int]) -> pl.DataFrame:
    """Return the rows of the table of `id_column`, with each JSON value as text."""
    table = id_column.table
    rows: list[sql.Row[Any]] = []
    with engine.connect() as connection:
        for batch in batched(audit_ids, AUDITS_PER_TRANSACTION, strict=False):
            rows += connection.execute(table.select().where(id_column.in_(batch)).order_by(table.c.id))
    columns = []
    for index, column in enumerate(table.c):
        values = [row[index] for row in rows]
        if isinstance(column.type, sql.JSON):
            values = [msgspec.json.encode(value).decode() for value in values]
        columns.append(pl.Series(column.name, values, _get_data_type(column)))
    return pl.DataFrame(columns)


def _get_data_type(column: sql.Column[Any]) -> pl.DataType:
    data_types = {
        UtcDateTime: pl.Datetime("us", "UTC"),
        sql.Boolean: pl.Boolean(),
        sql.Integer: pl.Int64(),
        sql.Double: pl.Float64(),
    }
    return next((dtype for sql_type, dtype in data_types.items() if isinstance(column.type, sql_type)), pl.String())


def _write_file(table: pl.DataFrame, output_directory: Path, table_name: str) -> None:
    """The name includes a digest of the content, so that no other archive is overwritten."""
    if table.is_empty():
        return
    buffer = io.BytesIO()
    table.write_parquet(buffer, compression="zstd", compression_level=12)
    output_directory.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(buffer.getbuffer()).hexdigest()[:12]
    path = output_directory / f"{table_name}-{table['id'][0]:012}-{digest}.parquet"
    partial_path = path.with_suffix(".partial")
    with partial_path.open("wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)
