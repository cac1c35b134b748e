"""`plantwatch audit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from worker.cli.exits import append_hint
from worker.cli.file_options import add_file_options
from worker.cli.options import DatabaseOption, JsonOption, parse_time_range
from worker.cli.output import convert_to_row, print_rows, print_warning
from worker.cli.output_directory import stage_outputs, validate_output_directory
from worker.cli.progress import print_event
from worker.cli.provenance import describe_source, list_report_options
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.formatting import format_count
lazy from worker.inputs.files.file_clock import FileClock
lazy from worker.monitoring.auditing.records import AuditResult
lazy from worker.readings import to_datetime
lazy from worker.reports.audit import list_findings, write_audit_report
lazy from worker.reports.pages import PageWriter
lazy from worker.services.auditing import audit_time_range, reaudit_windows
lazy from worker.services.database import connect_database
lazy from worker.services.errors import OversizedTimeRangeError
lazy from worker.services.exports import load_export
lazy from worker.services.file_auditing import audit_export
lazy from worker.settings import load_settings

DEFAULT_OUTPUT_DIRECTORY = Path("audit")
OUTPUT_NAMES = ("findings.csv", "finding_sensors.csv", "factors.csv", "report.html")
MAX_PRINTED_FINDINGS = 40
FINDING_COLUMNS = ("started", "ended", "rows", "factor", "tier", "summary")
WINDOW_COLUMNS = ("started", "ended", "revision", "readings", "audited", "findings", "missed", "tier", "summary")


@add_file_options
def audit_readings(
    command_context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="Readings to audit.", show_default="the stored readings")] = None,
    asset: Annotated[str | None, typer.Option(help="The asset's name.", show_default="all in the file")] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="The directory for the report.", metavar="DIR", show_default="audit, for a file"),
    ] = None,
    start_text: Annotated[str | None, typer.Option("--from", help="Audit from this time on.", metavar="DATE")] = None,
    end_text: Annotated[
        str | None, typer.Option("--until", help="Audit what came before this time.", metavar="DATE")
    ] = None,
    database_url: DatabaseOption = None,
    as_json: JsonOption = False,
    *,
    file_options: FileOptions,
) -> None:
    """Find the outliers in a file with FOLOF, or audit an asset's stored windows again."""
    time_range = parse_time_range(start_text, end_text, file_options)
    if time_range.is_empty:
        raise InvalidInputError(f"--until must come after --from, got {end_text} and {start_text}")
    if file:
        output_directory = output_directory or DEFAULT_OUTPUT_DIRECTORY
    if output_directory:
        validate_output_directory(output_directory, OUTPUT_NAMES, [file])
    settings = load_settings(db=database_url)

    def write_report(directory: Path, audits: Sequence[AuditResult], clock: FileClock) -> None:
        with stage_outputs(directory, OUTPUT_NAMES) as staging_directory:
            pages = PageWriter(staging_directory, clock, describe_source(file), list_report_options(command_context))
            write_audit_report(pages, audits)

    if file and output_directory:
        export = load_export(file, file_options, settings.inputs, print_event, asset)
        with append_hint(OversizedTimeRangeError, "audit a part of it with --from and --until"):
            audits = audit_export(export, time_range)
        _warn_of_unaudited_rows(audits)
        write_report(output_directory, audits, export.clock)
        _print_findings(audits, as_json)
    elif asset:
        engine = connect_database(settings)
        if output_directory:
            _, audit = audit_time_range(engine, asset, time_range)
            write_report(output_directory, [audit], FileClock.from_timezone(file_options.timezone))
        rows = [
            convert_to_row(summary) | {"started": to_datetime(summary.started), "ended": to_datetime(summary.ended)}
            for summary in reaudit_windows(engine, asset, time_range)
        ]
        print_rows(rows, WINDOW_COLUMNS, as_json, "No window was audited: a worker is auditing them now.")
    else:
        raise InvalidInputError("give a FILE to audit, or --asset NAME for its stored readings")
    if output_directory:
        print_warning(f"Report: {output_directory / 'report.html'}")


def _warn_of_unaudited_rows(audits: Sequence[AuditResult]) -> None:
    for audit in audits:
        if audit.off_count:
            print_warning(
                f"{audit.asset}: {audit.off_count:,} of {audit.row_count:,} rows not audited: off or starting up"
            )
        incomplete_count = audit.row_count - audit.audited_count - audit.off_count
        if incomplete_count or not audit.row_count:
            print_warning(
                f"{audit.asset}: {incomplete_count:,} of {audit.row_count:,} rows not audited: too few values"
            )


def _print_findings(audits: Sequence[AuditResult], as_json: bool) -> None:
    findings = list_findings(audits)
    printed_findings = findings if as_json else findings[:MAX_PRINTED_FINDINGS]
    columns = FINDING_COLUMNS if len(audits) == 1 else ("asset", *FINDING_COLUMNS)
    audited_count = sum(audit.audited_count for audit in audits)
    print_rows(printed_findings, columns, as_json, f"No finding in {format_count(audited_count, 'row')}.")
    if len(printed_findings) < len(findings):
        print_warning(f"These are the worst of {len(findings):,} findings: findings.csv has them all.")
    print_warning(
        "The rows were compared only with each other, so a lasting fault looks like a mode: `backtest` finds those."
    )
