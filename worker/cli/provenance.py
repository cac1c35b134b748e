"""What a report says that it was made from."""

import shlex
from pathlib import Path

import typer

OMITTED_OPTIONS = ("--db", "--out", "--json")  # a database URL may hold a password, and the others change no result


def describe_source(path: Path | None) -> str:
    """Name the readings: a file, or the stored readings if `path` is None."""
    return "the stored readings" if path is None else str(path)


def list_report_options(context: typer.Context) -> list[str]:
    """Return the options of the running command that differ from their defaults, quoted for a shell."""
    options = []
    for parameter in context.command.params:
        name = parameter.opts[0]
        value = context.params.get(parameter.name or "")
        if not name.startswith("--") or name in OMITTED_OPTIONS or value in (None, parameter.default):
            continue
        if isinstance(value, bool):
            options.append(name if value else parameter.secondary_opts[0])
        else:
            values = value if isinstance(value, tuple | list) else [value]
            options += [f"{name} {shlex.quote(str(item))}" for item in values]
    return options
