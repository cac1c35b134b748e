"""The help of every command."""

import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from worker.cli.main import app

SLOW_IMPORTS = {"confluent_kafka", "faust", "numba", "numpy", "polars", "pydantic_settings", "sqlalchemy"}
IMPORT_LISTING_SCRIPT = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from worker.cli.main import main
main()
"""


def list_command_paths(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_paths(subcommand, (*path, name))


@pytest.mark.parametrize("path", list(list_command_paths(typer.main.get_command(app))), ids=" ".join)
def test_help_shows_no_value_type_for_flags(path):
    result = CliRunner().invoke(app, [*path, "--help"])
    assert result.exit_code == 0
    assert "--help" in result.stdout
    assert "<bool>" not in result.stdout


@pytest.mark.parametrize("arguments", [["--help"], ["backtest", "--help"]], ids=" ".join)
def test_help_loads_no_slow_library(arguments):
    command = [sys.executable, "-c", IMPORT_LISTING_SCRIPT, *arguments]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())
    assert "worker.cli.main" in modules
    assert not modules & SLOW_IMPORTS
