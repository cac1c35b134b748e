"""The files that an audit writes: findings.csv, finding_sensors.csv, factors.csv and report.html."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from worker.monitoring.auditing.records import AuditDiagnostics, AuditResult
from worker.readings import Float64Array, TimeRange, to_datetime
from worker.reports.chart_data import SCORE_DIGITS, Chart, ChartLine, ChartMark, build_score_chart, round_significant
from worker.reports.csv_format import CSV_TIMESTAMP_FORMAT, escape_formula
from worker.reports.pages import PageWriter

# The report shows the worst assets and findings, up to these limits.
MAX_CHARTED_ASSETS = 30
MAX_LISTED_FINDINGS = 100  # for each asset
MAX_TIER_MAP_SENSORS = 24
FINDING_COLUMNS = ("asset", "started", "ended", "peak", "rows", "factor", "tier", "top_sensor", "sensors", "summary")
SENSOR_COLUMNS = (
    "asset",
    "finding",
    "sensor",
    "started",
    "ended",
    "peak",
    "rows",
    "factor",
    "tier",
    "value",
    "expected",
)


def list_findings(audits: Sequence[AuditResult]) -> list[dict[str, Any]]:
    """Return all findings in descending order of factor, under the keys of findings.csv and `--json`."""
    rows: list[dict[str, Any]] = [
        {
            "asset": audit.asset,
            "started": to_datetime(finding.started),
            "ended": to_datetime(finding.ended),
            "peak": to_datetime(finding.peak),
            "rows": finding.row_count,
            "factor": finding.factor,
            "tier": finding.tier,
            "sensors": finding.sensors,
            "summary": finding.summary,
            "top_sensor": finding.sensors[0].name,
        }
        for audit in audits
        for finding in audit.findings
    ]
    return sorted(rows, key=lambda row: -row["factor"])


def write_audit_report(pages: PageWriter, audits: Sequence[AuditResult]) -> None:
    """Write the four files into `pages.output_directory`, which must exist."""
    output_directory = pages.output_directory
    rows = [_to_csv_row(finding) for finding in list_findings(audits)]
    findings = pl.DataFrame(rows, FINDING_COLUMNS, infer_schema_length=1)
    findings.write_csv(output_directory / "findings.csv", datetime_format=CSV_TIMESTAMP_FORMAT)
    _write_finding_sensors(output_directory / "finding_sensors.csv", audits)
    _write_factors(output_directory / "factors.csv", audits)
    ranked = sorted(audits, key=lambda audit: -audit.worst_finding.factor if audit.worst_finding else 0)
    charted = [(audit, audit.diagnostics) for audit in ranked if audit.diagnostics][:MAX_CHARTED_ASSETS]
    sections = {
        audit.asset: _build_section(audit, diagnostics, f"asset-{number}")
        for number, (audit, diagnostics) in enumerate(charted, 1)
    }
    pages.write_page("report.html", "audit/report.html", audits=ranked, sections=sections)


def _to_csv_row(finding: dict[str, Any]) -> dict[str, Any]:
    sensors = "; ".join(f"{sensor.name} ({sensor.tier})" for sensor in finding["sensors"])
    row = finding | {"sensors": sensors, "factor": round(finding["factor"], 4)}
    return {name: escape_formula(value) if isinstance(value, str) else value for name, value in row.items()}


def _write_finding_sensors(path: Path, audits: Sequence[AuditResult]) -> None:
    rows = [
        {
            "asset": escape_formula(finding["asset"]),
            "finding": finding["started"],
            "sensor": escape_formula(sensor.name),
            "started": sensor.started,
            "ended": sensor.ended,
            "peak": sensor.peak,
            "rows": sensor.row_count,
            "factor": round(sensor.factor, 4),
            "tier": sensor.tier,
            "value": sensor.value,
            "expected": sensor.expected,
        }
        for finding in list_findings(audits)
        for sensor in finding["sensors"]
    ]
    pl.DataFrame(rows, SENSOR_COLUMNS, infer_schema_length=1).write_csv(path, datetime_format=CSV_TIMESTAMP_FORMAT)


def _write_factors(path: Path, audits: Sequence[AuditResult]) -> None:
    with path.open("wb") as file:
        file.write(b"asset,time,factor\n")
        for audit in audits:
            if diagnostics := audit.diagnostics:
                rows = pl.select(
                    asset=pl.lit(escape_formula(audit.asset)),
                    time=pl.Series(diagnostics.times, dtype=pl.Datetime("us", "UTC")),
                    factor=pl.Series(diagnostics.factors.round(4)),
                )
                rows.write_csv(file, include_header=False, datetime_format=CSV_TIMESTAMP_FORMAT)


def _build_section(audit: AuditResult, diagnostics: AuditDiagnostics, anchor: str) -> dict[str, Any]:
    """Return the template context of one asset. `anchor` is the prefix of its element ids."""
    ranked_findings = sorted(audit.findings, key=lambda finding: -finding.factor)
    worst_findings = ranked_findings[:MAX_LISTED_FINDINGS]
    contributing_sensors = dict.fromkeys(sensor.name for finding in worst_findings for sensor in finding.sensors)
    weights = dict(zip(diagnostics.sensors, diagnostics.sensor_weights, strict=True))
    marks = [
        ChartMark.from_range(
            TimeRange.from_inclusive(finding.started, finding.ended),
            finding.tier,
            finding.summary,
            f"#{anchor}-finding-{number}" if number <= MAX_LISTED_FINDINGS else None,
        )
        for number, finding in enumerate(ranked_findings, 1)
    ]
    return {
        "anchor": anchor,
        "audit": audit,
        "diagnostics": diagnostics,
        "findings": [(finding, {sensor.name: sensor for sensor in finding.sensors}) for finding in worst_findings],
        "sensor_weights": list((contributing_sensors | weights).items())[:MAX_TIER_MAP_SENSORS],
        "factor_chart": build_score_chart(
            "Outlier factor", diagnostics.times, diagnostics.factors, marks[::-1], label="factor"
        ),
        "elbow_chart": _build_elbow_chart(diagnostics.elbow_costs, audit.cluster_count),
        "pruning_chart": _build_pruning_chart(diagnostics),
    }


def _build_elbow_chart(costs: Float64Array, cluster_count: int) -> Chart:
    relative_costs = 100 * costs / (costs[0] or 1)
    return Chart(
        title="Elbow curve",
        x_label="clusters",
        x=list(range(1, len(costs) + 1)),
        x_range=(0.5, len(costs) + 0.5),
        lines=[ChartLine("cost, as % of one cluster's", round_significant(relative_costs, SCORE_DIGITS))],
        marks=[ChartMark(cluster_count, cluster_count, "chosen")],
    )


def _build_pruning_chart(diagnostics: AuditDiagnostics) -> Chart:
    """Return the quantile function of DOF."""
    percentiles = np.linspace(0, 100, 201)
    threshold = np.full(len(percentiles), diagnostics.pruning_threshold)
    return Chart(
        title="Pruning",
        x_label="% of rows",
        x=percentiles.tolist(),
        lines=[
            ChartLine("DOF / average", round_significant(np.percentile(diagnostics.dof, percentiles), SCORE_DIGITS)),
            ChartLine("candidates above", round_significant(threshold, SCORE_DIGITS), "threshold"),
        ],
        is_logarithmic=True,
    )
