import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from worker.errors import FatalError, InvalidInputError, TransientError
from worker.store import database, recording, tables


def test_migrations_create_the_declared_tables(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
    assert ScriptDirectory.from_config(database.create_alembic_config()).get_current_head() == tables.SCHEMA_REVISION


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO offsets VALUES ('recorder', 'records', 0, 5) ON CONFLICT DO NOTHING",
        "UPDATE offsets SET position = 5",
        "UPDATE windows SET owner = 'auditor'",
    ],
)
def test_recorder_and_auditor_of_the_previous_release_get_a_transient_error(engine, statement):
    with engine.connect() as connection, pytest.raises(TransientError, match="view"):
        connection.exec_driver_sql(statement)


def test_concurrent_processes_can_initialize_an_empty_database(database_url):
    script = f"from worker.store.database import connect; connect({database_url!r}).dispose()"
    with ProcessPoolExecutor(3, get_context("spawn")) as executor:
        list(executor.map(exec, [script] * 3))
    engine = database.create_engine(database_url)
    assert database.get_schema_revision(engine) == tables.SCHEMA_REVISION
    engine.dispose()


@pytest.mark.parametrize(("revision", "expected_advice"), [("0000", "db upgrade"), ("9999", "upgrade plantwatch")])
def test_connect_rejects_another_schema_revision(sqlite_url, revision, expected_advice):
    with database.connect(sqlite_url).begin() as connection:
        connection.exec_driver_sql(f"UPDATE alembic_version SET version_num = '{revision}'")
    with pytest.raises(FatalError, match=f"schema {revision}.*{expected_advice}"):
        database.connect(sqlite_url)


def test_unavailable_database_raises_transient_error_without_password():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        _, port = unlistening_socket.getsockname()
        with pytest.raises(TransientError, match="refused") as error:
            database.connect(f"postgresql://me:hunter2@127.0.0.1:{port}/db?password=hunter2")
    assert "hunter2" not in str(error.value)


def test_lost_connection_raises_transient_error_and_then_reconnects(postgres_url):
    engine = database.connect(postgres_url)
    admin_engine = database.connect(postgres_url)
    with engine.connect() as connection:
        backend_pid = connection.scalar(sql.text("SELECT pg_backend_pid()"))
    with admin_engine.connect() as connection:
        connection.execute(sql.select(sql.func.pg_terminate_backend(backend_pid, 5000)))
    with pytest.raises(TransientError):
        recording.load_offsets(engine, "recorder")
    assert recording.load_offsets(engine, "recorder") == {}
    engine.dispose()
    admin_engine.dispose()


@pytest.mark.parametrize("url", ["plant.db", "mysql://me:hunter2@host/db", "postgresql://me:hunter2@host:port/db"])
def test_invalid_url_is_rejected_without_password(url):
    with pytest.raises(InvalidInputError, match="must look like") as error:
        database.connect(url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("path", "expected_message"), [("notes.txt", "not a database"), ("missing/plant.db", "no such directory")]
)
def test_unusable_sqlite_path_is_not_a_transient_error(tmp_path, path, expected_message):
    (tmp_path / "notes.txt").write_text("notes " * 100)
    with pytest.raises((FatalError, InvalidInputError), match=expected_message):
        database.connect(f"sqlite:///{tmp_path / path}")


def test_unescaped_at_sign_in_password_is_rejected():
    with pytest.raises(InvalidInputError, match="%40") as error:
        database.create_engine("postgresql://me:P@hunter2@127.0.0.1/db")
    assert "hunter2" not in str(error.value)


def test_importing_engine_type_and_config_does_not_load_sqlalchemy():
    script = "import sys, worker.store.config; from worker.store import Engine; assert 'sqlalchemy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
