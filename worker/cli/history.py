"""`plantwatch history`."""

from pathlib import Path
from typing import Annotated

import typer

from worker.cli.options import parse_time_range
from worker.cli.output import print_lines, print_warning
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.formatting import format_list
lazy from worker.readings import TimeRange, get_current_timestamp
lazy from worker.settings import load_settings
lazy from worker.stream.connectors.opcua.export import export_history
lazy from worker.stream.connectors.protocols import create_connection_factory


def save_history(
    start_text: Annotated[str, typer.Option("--from", help="Read from this time on, in UTC.", metavar="DATE")],
    end_text: Annotated[
        str | None, typer.Option("--until", help="Read what came before this time.", metavar="DATE", show_default="now")
    ] = None,
    output_path: Annotated[Path, typer.Option("--out", help="The Parquet file to write.", metavar="FILE")] = Path(
        "history.parquet"
    ),
) -> None:
    """Save the history that the OPC UA sources keep, as a file for `train` and `backtest`."""
    if output_path.suffix != ".parquet" or not output_path.parent.is_dir():
        raise InvalidInputError(f"--out must be a .parquet file in a directory that exists, got {output_path}")
    requested_range = parse_time_range(start_text, end_text, FileOptions())
    time_range = TimeRange(requested_range.start, min(requested_range.end, get_current_timestamp()))
    config = load_settings().inputs
    sources = [source for source in config.sources if source.transport_kind == "opcua"]
    if not sources:
        raise InvalidInputError("inputs.sources has no source with an opc.tcp:// url")
    for source in sources:
        create_connection_factory(config, source)  # Names a missing extra or an invalid certificate.
    summary = export_history(config, sources, time_range, output_path)
    for warning in summary.warnings:
        print_warning(f"plantwatch: {warning}")
    print_lines(f"{output_path}: {summary.value_count:,} values of {format_list(sorted(summary.assets))}")
