"""`plantwatch backtest`."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

from worker.cli.exits import append_hint
from worker.cli.file_options import add_file_options
from worker.cli.options import AssetSelectionOption, DatabaseOption, parse_optional_timestamp, parse_time_range
from worker.cli.output import print_lines
from worker.cli.output_directory import stage_outputs, validate_output_directory
from worker.cli.progress import print_event
from worker.cli.provenance import describe_source, list_report_options
from worker.cli.training_options import (
    BudgetOption,
    ContextOption,
    ExcludeOption,
    GraceOption,
    MethodOption,
    OffOption,
    RoleOption,
    apply_roles,
    parse_excluded_ranges,
)
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.cli.backtest_output import BacktestWriter, print_summaries, print_unused_faults
lazy from worker.formatting import parse_duration
lazy from worker.readings import MICROSECOND
lazy from worker.reports.pages import PageWriter
lazy from worker.services.backtest_targets import BacktestRequest, load_backtest_inputs
lazy from worker.services.backtesting import ReplayOptions, run_backtest
lazy from worker.services.errors import (
    EmptyDatabaseError,
    EmptyTimeRangeError,
    EmptyTrainingRangeError,
    NoModelInUseError,
)
lazy from worker.settings import load_settings

OUTPUT_NAMES = ("scores.csv", "alerts.jsonl", "summary.json", "report.html")
GC_ALLOCATION_THRESHOLD = 200_000


@add_file_options
def backtest_readings(
    command_context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="Readings to score.", show_default="the stored readings")] = None,
    training_path: Annotated[
        Path | None, typer.Option("--train", help="Healthy history to train on.", metavar="FILE")
    ] = None,
    training_end_text: Annotated[
        str | None,
        typer.Option("--train-until", help="Train on the readings before this, and score the rest.", metavar="DATE"),
    ] = None,
    model_version: Annotated[
        int | None, typer.Option("--model", help="A stored model to score with.", metavar="VERSION")
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for the results.", metavar="DIR")
    ] = Path("backtest"),
    labels_path: Annotated[
        Path | None,
        typer.Option("--labels", help="Known faults: work orders, or a label for each row.", metavar="FILE"),
    ] = None,
    lead_time_text: Annotated[
        str,
        typer.Option("--lead", help="An alert sent up to this long before a fault catches it.", metavar="SPAN"),
    ] = "0s",
    retraining_interval_text: Annotated[
        str | None,
        typer.Option(
            "--retrain-every", help="Replay `plantwatch retrain` on this schedule, such as 7d.", metavar="SPAN"
        ),
    ] = None,
    compare_budgets: Annotated[
        bool | None,
        typer.Option(
            "--compare-budgets/--no-compare-budgets",
            help="Replay under other budgets too.",
            show_default="up to 10,000 readings",
        ),
    ] = None,
    asset: AssetSelectionOption = None,
    start_text: Annotated[str | None, typer.Option("--from", help="Score from this time on.", metavar="DATE")] = None,
    end_text: Annotated[
        str | None, typer.Option("--until", help="Score what came before this time.", metavar="DATE")
    ] = None,
    method: MethodOption = None,
    budget: BudgetOption = None,
    off: OffOption = None,
    grace: GraceOption = None,
    context: ContextOption = None,
    role: RoleOption = None,
    exclude: ExcludeOption = None,
    database_url: DatabaseOption = None,
    *,
    file_options: FileOptions,
) -> None:
    """Show the scores and alerts that the worker would give past readings. A file needs no broker and no database."""
    _reduce_garbage_collection()
    training_overrides = {"method": method, "budget": budget, "off": off, "grace": grace, "context": context}
    model_source_count = sum(value is not None for value in (training_path, training_end_text, model_version))
    if model_source_count > 1 or (file and not model_source_count):
        raise InvalidInputError(
            "choose the model with one of --train FILE, --train-until DATE or a stored --model VERSION"
        )
    has_training_options = exclude or role or any(value is not None for value in training_overrides.values())
    if has_training_options and not (training_path or training_end_text):
        raise InvalidInputError(
            "a stored model keeps its own settings: to try others, give --train FILE or --train-until DATE"
        )
    validate_output_directory(output_directory, OUTPUT_NAMES, [file, training_path, labels_path])
    settings = apply_roles(load_settings(db=database_url, training=training_overrides), role)
    replay_options = ReplayOptions(
        lead_time=parse_duration(lead_time_text) // MICROSECOND,
        retraining_interval=_parse_retraining_interval(retraining_interval_text),
        compare_budgets=compare_budgets,
    )
    request = BacktestRequest(
        path=file,
        file_options=file_options,
        asset=asset,
        time_range=parse_time_range(start_text, end_text, file_options),
        training_path=training_path,
        training_end=parse_optional_timestamp(training_end_text, file_options),
        model_version=model_version,
        excluded_ranges=parse_excluded_ranges(exclude, file_options),
        labels_path=labels_path,
    )

    with (
        append_hint(EmptyDatabaseError, "give a FILE, or the worker's --db"),
        append_hint(EmptyTimeRangeError, "check --train-until, --from and --until"),
        append_hint(EmptyTrainingRangeError, "give a later --train-until"),
        append_hint(NoModelInUseError, "give --train-until DATE, or see `plantwatch train`"),
    ):
        inputs = load_backtest_inputs(request, settings, print_event)
        with stage_outputs(output_directory, OUTPUT_NAMES) as staging_directory:
            pages = PageWriter(
                staging_directory, inputs.clock, describe_source(file), list_report_options(command_context)
            )
            writer = BacktestWriter(pages, inputs)
            for result in run_backtest(inputs.targets, settings, replay_options, writer.write_batches, print_event):
                writer.write_asset(result)
            ranked_summaries = writer.write_summary()
    print_unused_faults(inputs.unused_faults)
    print_summaries(ranked_summaries)
    print_lines(f"Report: {output_directory / 'report.html'}")


def _parse_retraining_interval(text: str | None) -> int | None:
    if text is None:
        return None
    if not (interval := parse_duration(text) // MICROSECOND):
        raise InvalidInputError(f"--retrain-every must be longer than 0, got {text}")
    return interval


def _reduce_garbage_collection() -> None:
    """The imports allocate hundreds of thousands of objects, and collecting them takes a third of a small run."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
