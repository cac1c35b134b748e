"""Printing the progress events and results that several commands get from the services."""

import shlex
import sys

from worker.cli.output import print_lines
lazy from worker.formatting import format_list
lazy from worker.services import events
lazy from worker.services.models import StoredVersion

MAX_LISTED_NAMES = 60


def print_event(event: events.ProgressEvent) -> None:
    match event:
        case events.ExportLoaded():
            _print_export(event)
        case events.SuspectReadingsExcluded(asset, reading_count):
            print_lines(
                f"{asset} has {reading_count:,} readings in episodes and findings, "
                "which are trained on only if labelled normal."
            )
        case events.FleetReferenceRejected(asset, reason):
            print_lines(f"{asset} gets a model of its own: {reason}.")
        case events.ModelTrained(asset, report_lines):
            print_lines(f"{asset}:", *(f"  {line}" for line in report_lines))


def describe_stored_version(stored: StoredVersion) -> str:
    """Return a sentence that gives a new model's status and, if it is held, the command that promotes it."""
    if stored.is_in_use:
        return f"Model {stored.version} is in use."
    command = f"plantwatch models promote {shlex.quote(stored.asset)} {stored.version}"
    return f"Model {stored.version} is held, as another is in use: `{command}` replaces that."


def _print_export(event: events.ExportLoaded) -> None:
    lines = [f"sensors: {format_list(event.sensors, MAX_LISTED_NAMES)}"]
    if len(event.assets) > 1:
        lines.append(f"assets: {format_list(event.assets, MAX_LISTED_NAMES)}")
    excluded_columns = [f"{name} ({reason})" for name, reason in event.excluded_columns.items()]
    lines.append(f"left out: {format_list(excluded_columns, MAX_LISTED_NAMES) or 'nothing'}")
    print(f"Read {event.path}", *lines, *event.notes, sep="\n  ", file=sys.stderr)
