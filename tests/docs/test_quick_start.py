"""The README's commands, as they are written."""

import json
import re
import shlex
from datetime import UTC, datetime

import polars as pl

from tests.docs.reference import DOCS
from worker.monitoring.backtesting.simulation import inject_fault, simulate_pump
from worker.readings import SECOND, to_timestamp

HEALTHY_ROW_COUNT = 6000
ROW_COUNT = 7000


def test_readme_commands_give_the_same_alert_in_backtest_and_worker(deployment):
    start = to_timestamp(datetime(2027, 1, 10, 6, tzinfo=UTC)) - HEALTHY_ROW_COUNT * SECOND
    readings = inject_fault(simulate_pump("pump-1", ROW_COUNT, start=start), "flow", 6300, 6500, -15)
    table = pl.DataFrame(readings.values, list(readings.sensors)).with_columns(
        time=readings.times.view("datetime64[us]")
    )
    table.write_csv(deployment.directory / "pump.csv")
    readme = (DOCS.parent / "README.md").read_text().replace("localhost:9092", deployment.brokers)
    *commands, run_arguments = [
        shlex.split(line, comments=True) for line in re.findall(r"^plantwatch (\w+ .*--.*)", readme, re.M)
    ]
    assert [command[0] for command in (*commands, run_arguments)] == ["backtest", "train", "replay", "run"]

    for command in commands:
        process = deployment.run_command(*command, brokers=None)
        assert process.returncode == 0, process.stderr
    worker = deployment.start_worker(*run_arguments[1:], brokers=None)

    assert "flow" in (deployment.directory / "backtest/report.html").read_text()
    backtest_alert = json.loads((deployment.directory / "backtest/alerts.jsonl").read_text().splitlines()[0])
    live_alert = worker.wait_until(lambda: deployment.read_json("alerts"), "the alert")[0]
    assert (live_alert["time"], live_alert["sensors"][0]["name"]) == (backtest_alert["time"], "flow")
    assert worker.get("/")[0] == 200
