"""`plantwatch replay`."""

import pytest

from worker.cli.main import app
from worker.errors import InvalidInputError


def test_replay_rejects_topic_pattern(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLANTWATCH_BROKERS", raising=False)
    (tmp_path / "plantwatch.toml").write_text('[[inputs.sources]]\ntopic = "^line-.*"')
    with pytest.raises(InvalidInputError, match="is a pattern: name the topic"):
        app(["replay", "pump.csv"])
