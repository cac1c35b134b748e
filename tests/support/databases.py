"""Fixtures for empty SQLite and PostgreSQL databases."""

import os
import uuid
from contextlib import contextmanager

import pytest
import sqlalchemy as sql

from tests.support.requirements import require_service
from worker.store.database import connect
lazy from tests.support.local_worker import LocalWorker


@contextmanager
def create_postgres_database(server_url, options=""):
    """Create a database with the SQL `options` on the server at `server_url`, yield its URL, and then drop it."""
    name = f"test_{uuid.uuid4().hex}"
    admin_engine = sql.create_engine(server_url, isolation_level="AUTOCOMMIT")
    with admin_engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} {options}")
        try:
            yield admin_engine.url.set(database=name).render_as_string(hide_password=False)
        finally:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    admin_engine.dispose()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/plantwatch.db"


@pytest.fixture
def postgres_url():
    server_url = os.environ.get("PLANTWATCH_DB", "")
    require_service(server_url.startswith("postgresql"), "real PostgreSQL: run the tests through deploy/with-services")
    with create_postgres_database(server_url) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """The URL of an empty database of each backend."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def engine(database_url):
    engine = connect(database_url)
    yield engine
    engine.dispose()


@pytest.fixture
def local_worker(sqlite_url):
    """A LocalWorker on SQLite."""
    return LocalWorker(sqlite_url)
