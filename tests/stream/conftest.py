import pytest

from worker.store import database


@pytest.fixture
def sqlite_engine(sqlite_url):
    engine = database.connect(sqlite_url)
    yield engine
    engine.dispose()
