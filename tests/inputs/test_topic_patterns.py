import re
import subprocess

import pytest
from pydantic import ValidationError

from worker.inputs.config import SourceConfig
from worker.inputs.topic_patterns import translate_topic_pattern

TOPICS = [
    "plant.line1",
    "plant.line22.raw",
    "plant.lined",
    "plant-line1",
    "plant_a",
    "old.plant.line1",
    "site",
    "a.site",
]


@pytest.mark.parametrize(
    "pattern",
    [r"^plant\.line\d+", r"^plant[\-\_]\w+?$", r"^plant\.line[^\d]", r"^(?:old\.)?plant\.line\d{1,2}$", "^plant_|site"],
)
def test_translation_selects_same_topics_as_posix_search_and_as_full_match(pattern):
    expected = [topic for topic in TOPICS if re.match(pattern, topic)]
    translated = translate_topic_pattern(pattern)
    grep = subprocess.run(
        ["grep", "-E", translated], input="\n".join(TOPICS), capture_output=True, text=True, check=True
    )
    assert grep.stdout.split() == expected
    assert [topic for topic in TOPICS if re.fullmatch(translated, topic)] == expected


@pytest.mark.parametrize("pattern", ["^plant(?!-test)", r"^(a)\1", r"^plant\b", "^(?i:plant)"])
def test_pattern_without_kafka_equivalent_is_rejected(pattern):
    with pytest.raises(ValidationError, match="Kafka does not support"):
        SourceConfig(topic=pattern)
