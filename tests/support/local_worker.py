"""A worker without Kafka. It runs the real scoring step, recorder, auditor and CLI in the test's process."""

import io
import json
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from tests.support.records import make_command, select_rows, write_records
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.overrides import build_action_alert
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND, get_current_timestamp
from worker.services.auditing import audit_due_windows
from worker.store import actions, database, models, tables
lazy from worker.cli.main import main


class LocalWorker:
    """Monitors simulated pumps that produce one reading every `sample_interval` microseconds."""

    def __init__(self, database_url, sample_interval=SECOND):
        self.database_url = database_url
        self.engine = database.connect(database_url)
        self.sample_interval = sample_interval
        self.states = {}
        self.generated_counts = {}

    def generate_readings(self, count, asset="pump"):
        """Return the asset's next `count` healthy readings."""
        offset = self.generated_counts.get(asset, 0)
        self.generated_counts[asset] = offset + count
        seed = offset + sum(asset.encode())
        return simulate_pump(asset, count, seed, START + offset * self.sample_interval, self.sample_interval)

    def generate_fault(self, count, sensor, size, asset="pump"):
        """Return `count` faulty readings, with 100 healthy ones before and after."""
        return inject_fault(self.generate_readings(count + 200, asset), sensor, 100, 100 + count, size)

    def train_model(self, count=4000, asset="pump"):
        """Train on the asset's next `count` readings, store the model, and return its entry."""
        model = train_model(self.generate_readings(count, asset), TrainingConfig(reference_rows=512))
        return models.save_model(self.engine, asset, model, "engineer")

    def process_readings(self, readings):
        """Score, record and audit `readings`. Returns the `raised` alerts."""
        asset = readings.asset
        model = models.load_model_in_use(self.engine, asset)
        registry = actions.load_overrides(self.engine)
        overrides = registry.get_scoring_overrides(asset, model.approved_at if model else None)
        override_result = run_step(model, self.states.get(asset, AssetState(asset)), overrides, AlertingConfig())
        result = run_step(model, override_result.state, readings, AlertingConfig())
        self.states[asset] = result.state
        write_records(self.engine, [result.scores], override_result.alerts + result.alerts)
        self.audit_windows()
        return [alert for alert in result.alerts if alert.event == "raised"]

    def apply_command(self, action, **fields):
        self._record_command(make_command(action, **fields))

    def audit_windows(self):
        """Audit every window that has unaudited readings, and return the summaries."""
        return audit_due_windows(self.engine, "auditor", get_current_timestamp(), idle_seconds=0, limit=10_000)

    def select_rows(self, table_name, **column_values):
        return select_rows(self.engine, getattr(tables, table_name), **column_values)

    def run_command(self, *arguments, use_kafka=False):
        """Run a CLI command, and return its exit code and its stdout and stderr.

        Unless `use_kafka`, an operator's command is recorded directly instead of being sent.
        """
        output = io.StringIO()
        argv = ["plantwatch", *map(str, arguments), "--db", self.database_url]
        send_patch = patch("worker.stream.commands.send_command", lambda _, command: self._record_command(command))
        with (
            nullcontext() if use_kafka else send_patch,
            patch.object(sys, "argv", argv),
            redirect_stdout(output),
            redirect_stderr(output),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
        return exit_info.value.code, output.getvalue()

    def run_successfully(self, *arguments):
        """Run a CLI command, assert that it exits with 0, and return its output."""
        exit_code, output = self.run_command(*arguments)
        assert exit_code == 0, output
        return output

    def run_json(self, *arguments):
        """Run a CLI command with `--json`, and return its parsed output."""
        _, output = self.run_command(*arguments, "--json")
        return json.loads(output)

    def run_retrain(self, *arguments):
        """Return the outcome of retraining the only asset, with the names of its failed gates under `failed`."""
        [outcome] = self.run_json("retrain", *arguments)
        return outcome | {"failed": [gate["name"] for gate in outcome["gates"] if not gate["passed"]]}

    def _record_command(self, command):
        write_records(self.engine, alerts=[build_action_alert(command)])
