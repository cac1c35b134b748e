"""Options that several commands share, and the parsing of their values.

These are plain aliases because Typer does not resolve `type` statements.
"""

import getpass
import os
from typing import Annotated

import typer

from worker.inputs.files.options import FileOptions
lazy from worker.inputs.files.timezones import parse_option_timestamp
lazy from worker.readings import TimeRange

ASSET_PATTERN_HELP = "A name, or a pattern with * and ?."

BrokersOption = Annotated[
    str | None, typer.Option("--brokers", help="Kafka's address, as host:port.", show_default=False)
]
DatabaseOption = Annotated[
    str | None, typer.Option("--db", help="SQLAlchemy URL of the database.", show_default="plantwatch.db")
]
TopicsOption = Annotated[
    list[str] | None, typer.Option("--topic", help="A sensor topic; repeat it for more.", show_default="sensors")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
UserOption = Annotated[str | None, typer.Option("--by", help="Who does this.", show_default="your login name")]
NoteOption = Annotated[str, typer.Option("--note", help="The reason, which is recorded.", show_default=False)]
PromoteOption = Annotated[bool, typer.Option("--promote", help="Put it in use, even if the asset has a model.")]
AssetFilterOption = Annotated[str, typer.Option("--asset", help=ASSET_PATTERN_HELP)]
AssetSelectionOption = Annotated[str | None, typer.Option("--asset", help=ASSET_PATTERN_HELP, show_default="all")]
AssetPatternArgument = Annotated[str, typer.Argument(metavar="ASSET", help=ASSET_PATTERN_HELP, show_default=False)]


def resolve_user(user: str | None) -> str:
    """Return the value of `--by`, or else the login name."""
    try:
        return user or getpass.getuser()
    except OSError:  # a container's user often has no name
        return f"uid {os.getuid()}"


def parse_optional_timestamp(text: str | None, file_options: FileOptions) -> int | None:
    """Parse a date option to microseconds since 1970. One without a zone is in `--timezone`, or else in UTC."""
    return None if text is None else parse_option_timestamp(text, file_options)


def parse_time_range(start_text: str | None, end_text: str | None, file_options: FileOptions) -> TimeRange:
    """Parse `--from` and `--until`. An omitted option leaves that side unbounded."""
    start = parse_optional_timestamp(start_text, file_options)
    end = parse_optional_timestamp(end_text, file_options)
    return TimeRange.from_optional(start, end)
