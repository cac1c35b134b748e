import pytest

from worker.inputs.config import InputConfig
from worker.inputs.files import external_sort, table, text_chunks
from worker.inputs.files.options import FileOptions
from worker.inputs.files.reader import read_export


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    """A function that writes text or bytes to a temporary file and returns its path."""
    directory = tmp_path_factory.mktemp("exports")

    def write_content(content, name="pump.csv"):
        path = directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture(scope="module")
def read_content(write_file):
    """A function that reads `content` as the export pump.csv. Other keyword arguments are FileOptions fields."""

    def write_and_read(content, asset=None, config=None, **options):
        return read_export(write_file(content), FileOptions(**options), asset, config or InputConfig())

    return write_and_read


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a file of a few kilobytes take the code paths of one that is larger than memory."""
    monkeypatch.setattr(text_chunks, "DECODE_BLOCK_BYTES", 600)
    monkeypatch.setattr(table, "CHUNK_SIZE", 500)
    monkeypatch.setattr(external_sort, "MAX_BUFFER_BYTES", 1000)
    monkeypatch.setattr(external_sort, "VALUES_PER_CHUNK", 64)
    monkeypatch.setattr(external_sort, "INDEX_ENTRIES_PER_CHUNK", 4)
