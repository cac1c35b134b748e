"""The documentation agrees with the code."""

import json
import re
import typing

import jsonschema
import pytest

from tests.docs.reference import DOCS, generate_documents
from worker.monitoring.messages import OUTCOMES, Action, Alert, AlertKind
from worker.settings import load_settings
from worker.stream.serialization import Score

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
MESSAGES_PAGE_TEXT = (DOCS / "messages.md").read_text()


def test_generated_documents_are_current():
    for path, expected in generate_documents():
        assert path.read_text() == expected, "run python -m tests.docs.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_example_messages_match_their_schemas():
    examples = dict(re.findall(r"## ([\w ]+)\n\n```json\n(.*?)```", MESSAGES_PAGE_TEXT, re.DOTALL))
    assert len(examples) == 4
    for title, example in examples.items():
        schema = json.loads((DOCS / f"schemas/{title.lower().replace(' ', '-')}.json").read_text())
        jsonschema.validate(json.loads(example), schema)


def test_messages_page_describes_every_field_reason_kind_and_action():
    names = {*Score.__struct_fields__, *Alert.__struct_fields__, *OUTCOMES, *typing.get_args(AlertKind)}
    names |= set(typing.get_args(Action))
    assert [
        name for name in names if f"`{name}`" not in MESSAGES_PAGE_TEXT and f'"{name}"' not in MESSAGES_PAGE_TEXT
    ] == []


def test_example_settings_load(tmp_path, monkeypatch):
    [example] = re.findall(r"```toml\n(.*?)```", (DOCS / "settings.md").read_text(), re.DOTALL)
    (tmp_path / "kafka-password").write_text("sesame\n")
    (tmp_path / "plantwatch-db").write_text("sqlite://")
    (tmp_path / "plantwatch.toml").write_text(example.replace("/run/secrets", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    assert load_settings().kafka["sasl.password"] == "sesame"
