"""The files that a backtest writes: scores.csv, alerts.jsonl, summary.json and the fleet's report."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from worker.monitoring.backtesting.evaluation import BacktestSummary
from worker.monitoring.backtesting.trace import ReplayBatch
from worker.monitoring.messages import OUTCOME_STATUSES, TIERS, Scores
from worker.reports.asset_report import MAX_LISTED_ROWS
from worker.reports.csv_format import CSV_TIMESTAMP_FORMAT, escape_formula
from worker.reports.pages import PageWriter
from worker.services.backtest_targets import UnusedFault


def write_batches(output_directory: Path, batches: Iterable[ReplayBatch], is_fleet: bool) -> Iterator[ReplayBatch]:
    """Append each of `batches` to scores.csv and alerts.jsonl, then yield it. `is_fleet` adds an `asset` column."""
    with (
        (output_directory / "scores.csv").open("ab") as scores_file,
        (output_directory / "alerts.jsonl").open("ab") as alerts_file,
    ):
        include_header = not scores_file.tell()
        for batch in batches:
            if batch.scores:
                frame = _build_score_frame(batch.scores, is_fleet)
                frame.write_csv(scores_file, include_header=include_header, datetime_format=CSV_TIMESTAMP_FORMAT)
                include_header = False
            alerts_file.write(msgspec.json.Encoder().encode_lines(batch.alerts))
            yield batch


def get_asset_report_path(number: int, asset: str) -> str:
    """Return the relative path of a fleet member's report. Only ASCII letters and digits of `asset` are safe in it."""
    return f"assets/{number}-{re.sub(r'[^A-Za-z0-9]+', '-', asset).strip('-')[:40]}.html"


def write_backtest_summary(
    pages: PageWriter, ranked_summaries: Sequence[BacktestSummary], unused_faults: Sequence[UnusedFault]
) -> None:
    """Write summary.json and, for more than one asset, the fleet's report.html."""
    scored_count = sum(summary.scored_count for summary in ranked_summaries)
    alarm_count = sum(
        summary.metrics.alarm_fraction * summary.scored_count for summary in ranked_summaries if summary.metrics
    )
    totals = {
        "readings": sum(summary.reading_count for summary in ranked_summaries),
        "scored": scored_count,
        "episodes": sum(len(summary.episodes) for summary in ranked_summaries),
        "in_alarm": alarm_count / scored_count if scored_count else None,
        "assets": ranked_summaries,
        "unused_faults": unused_faults,
    }
    summary_json = msgspec.json.format(msgspec.json.encode(totals), indent=2)
    (pages.output_directory / "summary.json").write_bytes(summary_json + b"\n")
    if len(ranked_summaries) > 1:
        pages.write_page(
            "report.html",
            "backtest/fleet.html",
            summaries=ranked_summaries,
            totals=totals,
            unused_faults=unused_faults,
            max_listed_rows=MAX_LISTED_ROWS,
        )


def _build_score_frame(scores: Scores, is_fleet: bool) -> pl.DataFrame:
    frame = pl.DataFrame(
        {
            "time": pl.Series(scores.readings.times).cast(pl.Datetime("us")),
            "status": _decode_names(OUTCOME_STATUSES, scores.outcome),
            "score": scores.score,
            "incdgof": scores.incdgof,
            "tier": _decode_names(TIERS, scores.tier),
            "alarm": scores.alarm.view(np.uint8),
            "top_sensor": _decode_names([None, *map(escape_formula, scores.sensors)], scores.top_sensor + 1),
        },
        nan_to_null=True,
    )
    return frame.with_columns(asset=pl.lit(escape_formula(scores.readings.asset))) if is_fleet else frame


def _decode_names(names: Sequence[str | None], indices: NDArray[Any]) -> pl.Series:
    return pl.Series(names, dtype=pl.String).gather(indices)
