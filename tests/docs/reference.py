"""The documentation that is generated from the code. `python -m tests.docs.reference` rewrites it."""

import json
import re
from pathlib import Path

import msgspec

from worker.monitoring.messages import Alert, Command
from worker.settings import Settings
from worker.stream.serialization import DeadLetter, NativeReading, Score

DOCS = Path(__file__).parents[2] / "docs"
MESSAGE_TYPES = frozendict(
    {"reading": NativeReading, "score": Score, "alert": Alert, "dead-letter": DeadLetter, "command": Command}
)
# Generated clients name their types after the schemas' titles, so a title stays when its class is renamed.
PUBLISHED_TITLES = frozendict(NativeReading="Native", SensorContribution="Blame")
SETTINGS_ROWS_PATTERN = re.compile(r"(?<=\| Meaning \|\n\|---\|---\|---\|\n)(\|.*\n)*")


def render_schema(message_type):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(message_type)
    text = json.dumps(schema, indent=2) + "\n"
    for class_name, title in PUBLISHED_TITLES.items():
        text = re.sub(rf"\b{class_name}\b", title, text)
    return text


def render_settings_rows(section, definitions, prefix=""):
    """Yield a Markdown table row for each setting in the JSON Schema `section`, including nested sections."""
    for name, field in section["properties"].items():
        if "$ref" in field:
            yield from render_settings_rows(definitions[field["$ref"].split("/")[-1]], definitions, f"{prefix}{name}.")
        else:
            default = field.get("default")
            is_default_shown = default not in (None, "") and not isinstance(default, list | dict)
            default_cell = f"`{json.dumps(default)}`" if is_default_shown else ""
            yield f"| `{prefix}{name}` | {default_cell} | {field['description']} |\n"


def generate_documents():
    """Yield the path and the expected text of each generated file."""
    for name, message_type in MESSAGE_TYPES.items():
        yield DOCS / f"schemas/{name}.json", render_schema(message_type)
    schema = Settings.model_json_schema()
    rows = "".join(render_settings_rows(schema, schema["$defs"]))
    page = DOCS / "settings.md"
    yield page, SETTINGS_ROWS_PATTERN.sub(lambda _: rows, page.read_text())


if __name__ == "__main__":
    for path, text in list(generate_documents()):
        path.write_text(text)
