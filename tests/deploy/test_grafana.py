"""Runs the queries of the Grafana dashboard, on PostgreSQL and in Prometheus's query engine."""

import json
import shutil
import subprocess
from pathlib import Path

import sqlalchemy as sql
from prometheus_client.metrics import MetricWrapperBase

from tests.support.console import make_drift_alert, make_group_silence
from tests.support.local_worker import LocalWorker
from tests.support.records import make_alert, write_records
from tests.support.requirements import require_service
from worker.monitoring.backtesting.simulation import inject_fault
from worker.store.retrainings import save_retraining_outcome
from worker.stream import metrics

PANELS = json.loads((Path(__file__).parents[2] / "deploy/grafana-dashboard.json").read_text())["panels"]


def list_queries(field_name):
    return [
        (panel["title"], target[field_name]) for panel in PANELS for target in panel["targets"] if field_name in target
    ]


def list_exported_series():
    """Return one series of each metric, with the names of its real labels."""
    series = []
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            [family] = metric.describe()
            labels = ",".join(f'{name}="value"' for name in metric._labelnames)
            if family.type == "histogram":
                series += [f'{family.name}_bucket{{le="{bound}"}}' for bound in ("1", "+Inf")]
            else:
                series.append(f"{family.name}{'_total' * (family.type == 'counter')}{{{labels}}}")
    return series


def test_every_sql_query_returns_the_recorded_rows(postgres_url):
    worker = LocalWorker(postgres_url)
    worker.train_model(1000)
    late_readings = inject_fault(worker.generate_readings(100), "flow", 0, 100, 30)
    worker.process_readings(worker.generate_readings(200))
    worker.process_readings(late_readings)
    silence = make_alert(id="silence", asset="fan", kind="silence")
    write_records(worker.engine, alerts=[make_alert(), make_drift_alert("pump"), make_group_silence("a", "b"), silence])
    save_retraining_outcome(worker.engine, "pump", "held", None, "too few healthy readings")
    with worker.engine.connect() as connection:
        rows_by_title = {
            title: connection.execute(sql.text(query.replace("$__timeFilter(started)", "started > '2000-01-01'"))).all()
            for title, query in list_queries("rawSql")
        }
    worker.engine.dispose()
    assert [title for title, rows in rows_by_title.items() if not rows] == []
    assert [rows_by_title[panel["title"]] for panel in PANELS if panel["type"] == "stat"] == [
        [(n,)] for n in (1, 1, 3, 1)
    ]


def test_every_prometheus_query_returns_a_series_from_the_exported_metrics(tmp_path):
    require_service(shutil.which("promtool"), "promtool")
    expectations = [
        {
            "expr": f"count({query.replace('$__rate_interval', '5m')} >= 0)",
            "eval_time": "5m",
            "exp_samples": [{"value": 1}],
        }
        for _, query in list_queries("expr")
    ]
    input_series = [{"series": series, "values": "0+10x5"} for series in list_exported_series()]
    test_path = tmp_path / "test.json"
    test_path.write_text(
        json.dumps({"tests": [{"interval": "1m", "input_series": input_series, "promql_expr_test": expectations}]})
    )
    assert expectations
    subprocess.run(["promtool", "test", "rules", test_path], check=True)
