"""Fixtures for the files that each release stored. Never regenerate those files: they stand for users' data.

Each numbered directory holds the output of a simulated pump with an open episode. Its `all_fields` directory holds
records in which no field has its default value, since a default would hide a key that is no longer read.
"""

import gzip

import pytest

from worker.store import database


@pytest.fixture
def stored_directory(source_directory, tmp_path):
    """A decompressed copy of the files in `source_directory`, a fixture that each test module defines."""
    for path in source_directory.iterdir():
        if path.is_file():
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            (tmp_path / path.name.removesuffix(".gz")).write_bytes(content)
    return tmp_path


@pytest.fixture
def stored_engine(stored_directory):
    """An engine for the stored database, migrated to the current schema."""
    engine = database.create_engine(f"sqlite:///{stored_directory}/plantwatch.sqlite")
    database.upgrade_schema(engine)
    yield engine
    engine.dispose()
