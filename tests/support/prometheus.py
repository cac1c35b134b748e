"""Evaluates deploy/prometheus-rules.yaml, with promtool, on the metrics that a real failure produced."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.requirements import require_service

RULES_PATH = Path(__file__).parents[2] / "deploy/prometheus-rules.yaml"
CUMULATIVE_SUFFIXES = ("_total", "_bucket", "_sum", "_count")


def build_series(samples, minutes, job="any-name"):
    """Return `minutes` of scrapes in which gauges keep their values, and counters gain theirs every minute."""
    series = []
    for sample in samples:
        if sample.name.startswith("plantwatch_"):
            labels = ",".join(f"{name}={json.dumps(value)}" for name, value in (sample.labels | {"job": job}).items())
            increment = sample.value if sample.name.endswith(CUMULATIVE_SUFFIXES) else 0
            values = [str(sample.value + increment * minute) for minute in range(minutes + 1)]
            series.append({"series": f"{sample.name}{{{labels}}}", "values": " ".join(values)})
    return series


def assert_alerts_fire(series, expected_by_minute):
    """At each minute of `expected_by_minute`, exactly the alerts that it names must fire."""
    require_service(shutil.which("promtool"), "promtool")
    checks = [
        {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
        }
        for minute, names in expected_by_minute.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(RULES_PATH)], "evaluation_interval": "1m", "tests": [test]}, file)
        file.flush()
        result = subprocess.run(["promtool", "test", "rules", file.name], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
