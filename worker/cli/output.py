"""Printing text, tables and JSON to the terminal."""

import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

lazy import msgspec
lazy from rich.console import Console
lazy from rich.table import Column, Table
lazy from rich.text import Text

COLUMN_GAP = 2
MIN_WRAPPED_COLUMN_WIDTH = 30


def print_rows(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool, empty_message: str) -> None:
    """Print every key of `rows` as JSON, or `columns` as a table."""
    if as_json:
        print_json(rows)
    elif rows:
        print_table(rows, columns)
    else:
        print(empty_message)


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Print `columns` of at least one row. Only the last column wraps, since a truncated id or name is unusable."""
    cells = [[Text(format_value(row[name])) for name in columns] for row in rows]
    widths = [max(len(name), *(row[index].cell_len for row in cells)) for index, name in enumerate(columns)]
    table = Table(*(Column(name.replace("_", " ")) for name in columns), box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    for row in cells:
        table.add_row(*row)
    unwrapped_width = sum(widths) + COLUMN_GAP * len(widths)
    min_width = unwrapped_width - max(0, widths[-1] - MIN_WRAPPED_COLUMN_WIDTH)
    Console(width=max(Console().width, min_width) if sys.stdout.isatty() else unwrapped_width).print(table)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


def print_lines(*lines: str) -> None:
    """Print lines on stdout, with control characters escaped."""
    print("\n".join(map(format_value, lines)), flush=True)


def print_warning(line: str) -> None:
    """Print a line on stderr, with control characters escaped."""
    print(format_value(line), file=sys.stderr)


def convert_to_row(record: object) -> dict[str, Any]:
    """Return a record's fields under their published keys. Datetimes are not converted to text."""
    row: dict[str, Any] = msgspec.to_builtins(record, builtin_types=(datetime,))
    return row


def format_value(value: object) -> str:
    """Format a value for a terminal. Control characters are escaped, so that a name cannot inject commands."""
    match value:
        case None:
            return ""
        case list() | tuple():
            return ", ".join(map(format_value, value))
        case dict():
            return ", ".join(f"{format_value(key)} {format_value(element)}" for key, element in value.items())
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S}"
        case float():
            return f"{value:.3g}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
