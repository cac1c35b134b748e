"""What only PostgreSQL needs: session settings, binary transfer, and the release of a frozen worker's locks."""

import json
import re
from typing import Any

import msgspec
import psycopg
import sqlalchemy as sql
from psycopg.pq import Format
from psycopg.types.array import ListBinaryDumper
from psycopg.types.json import set_json_dumps
from sqlalchemy import Connection, Dialect, Engine

from worker.store.column_types import legacy_encodings

NON_ASCII_TEXT = re.compile("[^\0-\x7f]+")
APPLICATION_NAME = "plantwatch"
LOCK_TIMEOUT_SECONDS = 10.0
# They override the defaults of the server, the database and the role.
SESSION_SETTINGS = frozendict(
    application_name=APPLICATION_NAME,
    TimeZone="UTC",
    DateStyle="ISO",
    extra_float_digits="3",
    default_transaction_isolation="read committed",
    # Releases the locks of a worker that is frozen between two statements.
    idle_in_transaction_session_timeout="10s",
)
# No timeout of the server covers a client that is frozen while it sends a statement or receives its result.
TERMINATE_FROZEN_SESSIONS = sql.text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = :application_name
      AND wait_event_type = 'Client' AND extract(epoch FROM clock_timestamp() - state_change) > :min_seconds
      AND pid IN (SELECT pid FROM pg_locks WHERE granted AND locktype IN ('transactionid', 'advisory'))
""")


def configure_session(driver_connection: psycopg.Connection, dialect: Dialect) -> None:
    """Make a new connection independent of the server's locale. The caller commits."""
    server_encoding = driver_connection.info.parameter_status("server_encoding")
    # SQL_ASCII stores any bytes unchanged.
    client_encoding = "UTF8" if server_encoding == "SQL_ASCII" else server_encoding
    settings = {"client_encoding": client_encoding, "lock_timeout": f"{LOCK_TIMEOUT_SECONDS}s", **SESSION_SETTINGS}
    driver_connection.execute("; ".join(f"SET {name} = '{value}'" for name, value in settings.items()).encode())
    if client_encoding != "UTF8":
        legacy_encodings[dialect] = driver_connection.info.encoding
        set_json_dumps(_encode_ascii_json, driver_connection)
    # The text protocol would hex-encode arrays of blocks.
    driver_connection.adapters.register_dumper(list, ListBinaryDumper)


def request_binary_results(
    connection: Connection, cursor: Any, statement: str, parameters: object, context: Any, is_executemany: bool
) -> None:
    """Fetch binary columns with the binary protocol. Hex text is twice the size and slow to decode."""
    columns = getattr(context.invoked_statement, "selected_columns", ())
    if any(isinstance(column.type, sql.LargeBinary) for column in columns):
        cursor.format = Format.BINARY


def is_lock_timeout(error: BaseException) -> bool:
    return isinstance(error, psycopg.errors.LockNotAvailable)


def terminate_frozen_sessions(engine: Engine) -> int:
    """Terminate this deployment's sessions that hold write locks and wait for their client. Returns their count."""
    parameters = {"application_name": APPLICATION_NAME, "min_seconds": 0.8 * LOCK_TIMEOUT_SECONDS}
    with engine.connect() as connection:
        return sum(connection.scalars(TERMINATE_FROZEN_SESSIONS, parameters))


def _encode_ascii_json(value: object) -> str:
    return NON_ASCII_TEXT.sub(lambda match: json.dumps(match[0])[1:-1], msgspec.json.encode(value).decode())
