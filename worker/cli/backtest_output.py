"""The output of `plantwatch backtest`: its files, its progress bar and its summary on the terminal."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
import typer

from worker.cli.output import print_lines, print_warning
from worker.formatting import format_count, format_list, format_percent
from worker.monitoring.backtesting.evaluation import BacktestSummary
from worker.monitoring.backtesting.trace import ReplayBatch
from worker.reports.asset_report import write_asset_report
from worker.reports.backtest import get_asset_report_path, write_backtest_summary, write_batches
from worker.reports.pages import PageWriter
from worker.services.backtest_targets import BacktestInputs, BacktestTarget, UnusedFault
from worker.services.backtesting import AssetBacktest

MAX_PRINTED_ASSETS = 10


class BacktestWriter:
    """Writes the results of one backtest as they are produced. `write_summary` is called last."""

    def __init__(self, pages: PageWriter, inputs: BacktestInputs) -> None:
        self._pages = pages
        self._is_fleet = len(inputs.targets) > 1
        self._unused_faults = inputs.unused_faults
        self._summaries: list[BacktestSummary] = []

    def write_batches(self, target: BacktestTarget, batches: Iterator[ReplayBatch]) -> Iterator[ReplayBatch]:
        """Yield each batch after appending it to scores.csv and alerts.jsonl."""
        batches = _show_progress(batches, target.estimate_row_count())
        return write_batches(self._pages.output_directory, batches, self._is_fleet)

    def write_asset(self, result: AssetBacktest) -> None:
        """Print an asset's notes, and write its report."""
        summary = result.summary
        for note in summary.notes:
            print_warning(note)
        unused_faults = self._unused_faults
        if self._is_fleet:
            report_path = get_asset_report_path(len(self._summaries) + 1, summary.asset)
            summary = msgspec.structs.replace(summary, report_path=report_path)
            unused_faults = [fault for fault in unused_faults if fault.asset == summary.asset]
        write_asset_report(self._pages, msgspec.structs.replace(result, summary=summary), unused_faults)
        self._summaries.append(summary)

    def write_summary(self) -> list[BacktestSummary]:
        """Write the ranking of all assets, and return their summaries, worst first."""
        ranked_summaries = sorted(self._summaries, key=lambda summary: summary.sort_key)
        write_backtest_summary(self._pages, ranked_summaries, self._unused_faults)
        return ranked_summaries


def print_summaries(ranked_summaries: Sequence[BacktestSummary]) -> None:
    """Print one line for each of the worst assets."""
    print_lines("", *map(_describe_summary, ranked_summaries[:MAX_PRINTED_ASSETS]))
    if len(ranked_summaries) > MAX_PRINTED_ASSETS:
        print_lines(f"and {len(ranked_summaries) - MAX_PRINTED_ASSETS:,} more")


def print_unused_faults(unused_faults: Sequence[UnusedFault]) -> None:
    """Print, for each reason, how many known faults are not counted and whose they are."""
    for reason, count in Counter(fault.reason for fault in unused_faults).items():
        assets = list(dict.fromkeys(fault.asset for fault in unused_faults if fault.reason == reason))
        print_warning(f"{format_count(count, 'known fault')} of {format_list(assets)} not counted: {reason}.")


def _show_progress(batches: Iterator[ReplayBatch], estimated_row_count: int) -> Iterator[ReplayBatch]:
    is_hidden = not sys.stderr.isatty()
    with typer.progressbar(length=estimated_row_count, label="  Scoring", file=sys.stderr, hidden=is_hidden) as bar:
        for batch in batches:
            bar.update(len(batch.scores.outcome) if batch.scores else 0)
            yield batch
        bar.update(estimated_row_count)  # completes the bar if the estimate was too high


def _describe_summary(summary: BacktestSummary) -> str:
    metrics = summary.metrics
    if not metrics:
        return f"{summary.asset}: nothing was scored ({', '.join(summary.outcome_counts) or 'no reading'})."
    scored_clause = f"{summary.scored_count:,} of {format_count(summary.reading_count, 'reading')} scored"
    if summary.is_partly_scored:
        scored_clause += f" (only {format_percent(summary.coverage)} of the time)"
    clauses = [scored_clause, format_count(metrics.episode_count, "process episode")]
    clauses += [
        format_count(count, f"{kind} episode") for kind, count in summary.episode_counts.items() if kind != "process"
    ]
    if "drift" in summary.episode_counts:
        clauses.append(f"{format_percent(metrics.flagged_fraction)} in alarm or drifting")
    clauses.append(f"{format_percent(metrics.alarm_fraction)} in alarm")
    if metrics.false_episode_count is not None:
        clauses.append(f"{metrics.caught_count} of {format_count(summary.scored_fault_count, 'fault')} caught")
        clauses.append(format_count(metrics.false_episode_count, "false episode"))
    if unscored_fault_count := len(summary.faults or ()) - summary.scored_fault_count:
        clauses.append(f"{format_count(unscored_fault_count, 'fault')} not scored")
    sentences = [f"{summary.asset}: {', '.join(clauses)}."]
    if open_count := sum(fault.open_episode is not None for fault in summary.faults or ()):
        sentences.append(
            f"{format_count(open_count, 'fault')} began in an open episode that sent nothing new: see --lead."
        )
    if summary.retraining_runs is not None:
        result_counts = Counter(run.result for run in summary.retraining_runs)
        results = ", ".join(f"{count} {result}" for result, count in result_counts.items())
        sentences.append(f"Retraining: {results or 'no run was due'}.")
    if summary.worst_summary:
        sentences.append(f"Worst: {summary.worst_summary}")
    return " ".join(sentences)
