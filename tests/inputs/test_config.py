"""Validation of the `inputs` settings."""

import math

import pytest
from pydantic import ValidationError

from worker.errors import InvalidInputError
from worker.inputs.config import AssemblyConfig, InputConfig, LimitsConfig, SourceConfig


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"layout": "mqtt"}, "choose from"),
        ({"topic": "plant.*"}, "start a pattern with"),
        ({"topic": "^("}, "not a regular expression"),
        ({"zone": "Mars"}, "unknown time zone"),
        ({"tag_pattern": "(.*)"}, "needs a group"),
        ({"time": ""}, "needs `time`"),
        ({"values": ""}, "needs `values`"),
        ({"value": "v"}, "assemble = true"),
        ({"records": "a|b"}, "must be a single path"),
        ({"asset": "."}, "must name a field"),
    ],
)
def test_invalid_source_is_rejected(settings, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        SourceConfig(**settings)


@pytest.mark.parametrize(
    ("section_class", "name", "value"),
    [
        (AssemblyConfig, "step", 0),
        (AssemblyConfig, "step", math.nan),
        (AssemblyConfig, "lateness", -1),
        (AssemblyConfig, "stale", math.inf),
        (LimitsConfig, "message_bytes", 0),
        (LimitsConfig, "nesting", 201),
        (LimitsConfig, "sensors", 2001),
        (InputConfig, "sources", ()),
        (InputConfig, "sources", (SourceConfig(), SourceConfig())),
        (InputConfig, "registry", {"timeout": 1}),
    ],
)
def test_invalid_setting_is_rejected_by_name(section_class, name, value):
    with pytest.raises(ValidationError, match=name):
        section_class(**{name: value})


def test_with_topics_uses_matching_source_or_first_source():
    config = InputConfig(sources=(SourceConfig(layout="kepware"), SourceConfig(topic="^tags", layout="tag")))
    assert [source.layout for source in config.with_topics(["tags.1", "other"]).sources] == ["tag", "kepware"]


def test_with_topics_raises_input_error_for_invalid_topic():
    with pytest.raises(InvalidInputError, match="'a b' is not a valid topic name"):
        InputConfig().with_topics(["a b"])
