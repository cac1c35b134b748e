"""The options of the commands that read a file, and what those commands print about the file."""

from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from tests.support.exports import build_csv_with_column
from worker.cli.file_options import FILE_OPTION_DEFINITIONS, add_file_options
from worker.cli.progress import print_event
from worker.inputs.config import InputConfig
from worker.inputs.files.options import FileOptions
from worker.services.exports import load_export


@pytest.fixture
def load_csv(tmp_path):
    """A function that runs a command that only loads `content`, and returns the command's result."""
    app = typer.Typer()
    path = tmp_path / "pump.csv"

    @app.command()
    @add_file_options
    def load_file(file_options: FileOptions) -> None:
        load_export(path, file_options, InputConfig(), print_event)

    def invoke_command(content, *arguments):
        path.write_text(content, "utf-8")
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return invoke_command


def test_every_file_options_field_has_an_option():
    assert set(FILE_OPTION_DEFINITIONS) == {field.name for field in fields(FileOptions)}


def test_load_prints_included_and_excluded_columns_on_stderr(load_csv):
    result = load_csv(build_csv_with_column("anomaly", lambda row: 0), "--ignore", "flow", "--ignore", "speed")
    assert result.stdout == ""
    assert result.stderr.splitlines()[1:] == [
        "  sensors: température",
        "  left out: flow (--ignore), speed (--ignore), anomaly (a label)",
        "  time: time, 2026-03-11 08:00:00 to 2026-03-14 15:00:00 UTC",
    ]


def test_load_prints_no_control_characters_from_the_file(load_csv):
    assert "\x1b" not in load_csv(build_csv_with_column("note\x1b[2J", lambda row: "x\x1b[31m")).stderr
