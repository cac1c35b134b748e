"""The `plantwatch` entry point, which converts errors to exit codes."""

import io
import sys

from worker.cli import alerts, assets, audit, backtest, check, db, demo, history, models, replay, retrain, run, train
from worker.cli.command_group import CommandGroup
from worker.cli.compilation_progress import enable_compilation_progress
from worker.cli.exits import report_error
from worker.errors import FatalError, InvalidInputError, TransientError

app = CommandGroup("Watch a plant's sensor streams, and raise few alerts that say how bad it is and why.")
app.register("demo")(demo.run_demo)
app.register("backtest")(backtest.backtest_readings)
app.register("audit")(audit.audit_readings)
app.register("train")(train.train_models)
app.register("history")(history.save_history)
app.register("retrain")(retrain.retrain_models)
app.register("check")(check.check_deployment)
app.register("run")(run.run_worker)
app.register("replay")(replay.replay_file)
app.add_typer(alerts.app, name="alerts")
app.add_typer(assets.app, name="assets")
app.add_typer(models.app, name="models")
app.add_typer(db.app, name="db")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be outside the terminal's encoding
    enable_compilation_progress()
    try:
        app()
    except (InvalidInputError, TransientError, FatalError, OSError) as error:
        sys.exit(report_error(error))
