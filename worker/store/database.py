"""Engines, transactions and schema migrations, with the same behaviour on SQLite and PostgreSQL."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy import URL, Connection, Engine, Insert, Table, event, exc
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import ExceptionContext

# Alembic is slow to import and rarely needed.
lazy from alembic.command import upgrade as run_alembic_upgrade
lazy from alembic.config import Config

from worker.errors import FatalError, InvalidInputError, TransientError
from worker.store.tables import SCHEMA_REVISION
lazy from worker.store import postgres  # psycopg is optional

DEFAULT_CONNECT_ARGUMENTS = frozendict(
    sqlite=frozendict(timeout=30),
    postgresql=frozendict(connect_timeout=5, keepalives_idle=10, tcp_user_timeout=20_000),
)
SQLITE_PRAGMAS = ("PRAGMA journal_mode = WAL", "PRAGMA synchronous = NORMAL")


def connect(url: str) -> Engine:
    """Return an engine for a database at SCHEMA_REVISION. An empty database is migrated to it.

    Raises FatalError for any other revision. This call and every use of the engine raise TransientError while the
    database is unavailable.
    """
    engine = create_engine(url)
    try:
        revision = get_schema_revision(engine)
        if revision is None:
            upgrade_schema(engine)
        elif revision != SCHEMA_REVISION:
            advice = "run `plantwatch db upgrade`" if revision < SCHEMA_REVISION else "upgrade plantwatch"
            raise FatalError(
                f"database {_redact_url(engine.url)} has schema {revision}, "
                f"but this version uses {SCHEMA_REVISION}: {advice}"
            )
    except BaseException:
        engine.dispose()
        raise
    return engine


def create_engine(url: str) -> Engine:
    """Return an engine without connecting or checking the schema.

    Raises InvalidInputError for an invalid `url`. The message omits it, since it may contain a password.
    """
    # After an unescaped @, the rest of a password would be parsed, and logged, as the host name.
    if url.count("@") > 1 and not url.startswith("sqlite"):
        raise InvalidInputError("--db has more than one @: write an @ in a user name or password as %40")
    try:
        parsed_url = sql.make_url(url)
        if parsed_url.drivername in ("postgres", "postgresql"):
            parsed_url = parsed_url.set(drivername="postgresql+psycopg")
        backend = parsed_url.get_backend_name()
        default_arguments = DEFAULT_CONNECT_ARGUMENTS[backend]
        engine = sql.create_engine(
            parsed_url,
            connect_args={name: value for name, value in default_arguments.items() if name not in parsed_url.query},
            json_serializer=lambda value: msgspec.json.encode(value).decode(),
            json_deserializer=msgspec.json.decode,
            hide_parameters=True,
        )
    except exc.ArgumentError, ValueError, KeyError:
        raise InvalidInputError(
            "--db must look like sqlite:///plant.db or postgresql://user:password@host/name"
        ) from None
    except ImportError as error:
        raise InvalidInputError(f"the database needs {error.name}: install plantwatch[postgres]") from None
    if backend == "sqlite" and not Path(parsed_url.database or "").parent.is_dir():
        raise InvalidInputError(f"database {_redact_url(parsed_url)}: no such directory")

    # `insert` runs it before SQLAlchemy's own first queries, which need a known encoding.
    @event.listens_for(engine, "connect", insert=True)
    def configure_session(driver_connection: Any, connection_record: object) -> None:
        if backend == "postgresql":
            postgres.configure_session(driver_connection, engine.dialect)
        else:
            for pragma in SQLITE_PRAGMAS:
                driver_connection.execute(pragma)
        driver_connection.commit()

    if backend == "postgresql":
        event.listen(engine, "before_cursor_execute", postgres.request_binary_results)
    event.listen(engine, "handle_error", _raise_classified_error)
    return engine


def get_schema_revision(engine: Engine) -> str | None:
    """Return the database's Alembic revision, or None if it has no schema."""
    with engine.connect() as connection:
        if not sql.inspect(connection).has_table("alembic_version"):
            return None
        revision: str | None = connection.scalar(sql.text("SELECT version_num FROM alembic_version"))
        return revision


def upgrade_schema(engine: Engine) -> None:
    """Migrate to SCHEMA_REVISION. Safe to call from several processes at once. Raises FatalError for a newer schema."""
    revision = get_schema_revision(engine)
    if revision and revision > SCHEMA_REVISION:
        raise FatalError(
            f"database {_redact_url(engine.url)} has schema {revision}, "
            f"newer than {SCHEMA_REVISION}: upgrade plantwatch"
        )
    config = create_alembic_config()
    with begin_transaction(engine) as connection:
        if engine.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")  # another process may be migrating
        acquire_advisory_lock(connection, "schema")
        config.attributes["connection"] = connection
        run_alembic_upgrade(config, "head")


def create_alembic_config() -> Config:
    """Return a configuration for the migrations of the installed wheel, or else of the source checkout."""
    directory = Path(__file__).with_name("migrations")
    if not directory.is_dir():
        directory = Path(__file__).parents[2] / "migrations"
    config = Config()
    config.set_main_option("script_location", str(directory).replace("%", "%%"))
    return config


@contextmanager
def begin_transaction(engine: Engine, lock_name: str | None = None) -> Iterator[Connection]:
    """Begin a write transaction. Transactions with the same `lock_name` are serialized."""
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        if lock_name:
            acquire_advisory_lock(connection, lock_name)
        yield connection


def acquire_advisory_lock(connection: Connection, lock_name: str) -> None:
    """Block until this transaction holds the named lock. Does nothing on SQLite, which serializes all writers."""
    if connection.dialect.name == "postgresql":
        lock_key = zlib.crc32(f"plantwatch {lock_name}".encode())
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(lock_key)))


def create_upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT in the connection's dialect, which accepts an ON CONFLICT clause."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def insert_rows(connection: Connection, insert: Insert, rows: Sequence[Mapping[str, Any]]) -> None:
    """Execute `insert` for `rows`, which must be non-empty and have the same keys."""
    if connection.dialect.name == "sqlite":
        connection.execute(insert, rows)
        return
    # On PostgreSQL, one statement with an array for each column is much faster than a statement for each row.
    column_names = list(rows[0])
    arrays = [
        sql.bindparam(f"{name}_array", type_=sql.ARRAY(insert.table.c[name].type, dimensions=1))
        for name in column_names
    ]
    statement = insert.from_select(column_names, sql.select(*map(sql.func.unnest, arrays)))
    connection.execute(statement, {f"{name}_array": [row[name] for row in rows] for name in column_names})


def _raise_classified_error(context: ExceptionContext) -> None:
    """Replace a driver error with TransientError if the database is unavailable, and otherwise with FatalError."""
    error = context.sqlalchemy_exception
    if not isinstance(error, exc.DBAPIError) or context.engine is None:
        return
    cause = str(context.original_exception).partition("\n")[0]
    if context.engine.name == "postgresql" and postgres.is_lock_timeout(context.original_exception):
        cause += f", and {postgres.terminate_frozen_sessions(context.engine)} frozen sessions were terminated"
    is_unavailable = context.is_disconnect or isinstance(
        error, exc.OperationalError | exc.InterfaceError | exc.InternalError
    )
    error_type = TransientError if is_unavailable else FatalError
    raise error_type(f"database {_redact_url(context.engine.url)}: {cause}") from None


def _redact_url(url: URL) -> str:
    """Return `url` without its user name, password and query."""
    return str(URL.create(url.get_backend_name(), host=url.host, port=url.port, database=url.database))
