"""The examples in docs/inputs.md."""

import re
import tomllib
from dataclasses import fields
from pathlib import Path

from tests.support.layouts import build_message, collect_samples, create_decoder
from worker.inputs.config import SourceConfig
from worker.inputs.decoding.mapping import LAYOUT_PRESETS, MessageMapping

PAGE_TEXT = (Path(__file__).parents[2] / "docs/inputs.md").read_text()
EXPECTED_SAMPLES = [(1_798_884_000_000_000, "flow", 31.2)]


def decode_example(source, body, key=None):
    return collect_samples(create_decoder(source).decode_messages(source.topic, [build_message(body.encode(), key)]))


def test_layout_examples_decode_as_documented():
    examples = re.findall(r"^\| `(\w+)` \|(?: `(.+?)`)? \| `(\{.+)` \| `(.+)` \|$", PAGE_TEXT, re.MULTILINE)
    assert {layout for layout, *_ in examples} == set(LAYOUT_PRESETS)
    for layout, key, body, asset in examples:
        assert decode_example(SourceConfig(layout=layout), body, key) == {asset: EXPECTED_SAMPLES}


def test_custom_mapping_example_decodes_its_message():
    toml_text, body = re.search(r"```toml\n(# (\{.+?)\n.+?)```", PAGE_TEXT, re.DOTALL).groups()
    source = SourceConfig(**tomllib.loads(toml_text)["inputs"]["sources"][0])
    assert decode_example(source, body) == {"oslo/2": EXPECTED_SAMPLES}


def test_every_mapping_field_is_documented():
    assert [field.name for field in fields(MessageMapping) if f"`{field.name}`" not in PAGE_TEXT] == []
