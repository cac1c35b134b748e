"""`plantwatch demo`: the whole worker on an embedded broker, with a simulated plant or the user's files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
lazy import asyncio
lazy import logging

import typer
lazy import msgspec

from worker.cli.file_options import add_file_options
from worker.cli.output import print_lines
from worker.cli.progress import print_event
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.cli.demo_runner import DEMO_USER, DemoRunner
lazy from worker.logs import configure_logging
lazy from worker.monitoring.backtesting.simulation import SimulatedFault, simulate_plant
lazy from worker.monitoring.config import TrainingConfig
lazy from worker.readings import Readings, get_current_timestamp
lazy from worker.services.database import connect_database
lazy from worker.services.exports import load_export
lazy from worker.services.training import train_and_promote
lazy from worker.settings import Settings, load_settings
lazy from worker.stream.kafka.embedded import EmbeddedBroker
lazy from worker.stream.replay import ReplayRow, merge_readings, throttle_rows

DATABASE_FILE_NAME = "plantwatch-demo.db"
SQLITE_FILE_SUFFIXES = ("", "-wal", "-shm", "-journal")
SIMULATION_SPEED = 300  # simulated seconds a second, so a one-hour window closes every 12 seconds
MIN_SIMULATED_ROWS = 4000  # enough for every fault and one closed window


@add_file_options
def run_demo(
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="How long the simulated plant runs.")] = 40,
    training_path: Annotated[
        Path | None, typer.Option("--train", help="Your own healthy history.", show_default=False)
    ] = None,
    data_path: Annotated[
        Path | None, typer.Option("--data", help="Your own readings, scored to their end.", show_default=False)
    ] = None,
    database_url: Annotated[
        str | None, typer.Option("--db", help="SQLAlchemy URL.", show_default=f"a new {DATABASE_FILE_NAME}")
    ] = None,
    *,
    file_options: FileOptions,
) -> None:
    """See plantwatch at work, with nothing to set up."""
    if bool(training_path) != bool(data_path):
        raise InvalidInputError("give --train and --data together, or neither")
    configure_logging(logging.WARNING)
    # The configured database is the plant's, so the demo uses it only if --db names it.
    settings = load_settings(db=database_url or f"sqlite:///{DATABASE_FILE_NAME}")
    faults: list[SimulatedFault] = []
    if training_path and data_path:
        histories, rows = _load_files(training_path, data_path, file_options, settings)
    else:
        row_count = max(MIN_SIMULATED_ROWS, int(seconds * SIMULATION_SPEED))
        speed = row_count / seconds
        histories, live_readings, faults = simulate_plant(row_count, get_current_timestamp())
        rows = throttle_rows(merge_readings([readings] for readings in live_readings), speed)
        settings = settings.model_copy(update={"training": TrainingConfig()})
        print_lines(f"Three simulated pumps, at {speed:.0f} times real time.")

    if not database_url:
        for suffix in SQLITE_FILE_SUFFIXES:
            Path(DATABASE_FILE_NAME + suffix).unlink(missing_ok=True)
    engine = connect_database(settings)
    for history in histories:
        print_lines(f"Training {history.asset} on {len(history):,} readings…")
        train_and_promote(engine, history, settings, DEMO_USER, print_event)

    broker = EmbeddedBroker(settings)
    runner = DemoRunner(broker.settings, engine)
    asyncio.run(runner.run_worker(rows))
    runner.audit_remaining_windows()
    runner.print_summary(faults)
    # A URL that the user gave may contain a password.
    print_lines("", f"It is all in SQL: try `plantwatch alerts list --db {'URL' if database_url else settings.db}`.")


def _load_files(
    training_path: Path, data_path: Path, file_options: FileOptions, settings: Settings
) -> tuple[list[Readings], Iterator[ReplayRow]]:
    """Return each asset's training history and the rows to publish."""
    training_export = load_export(training_path, file_options, settings.inputs, print_event)
    data_export = load_export(data_path, file_options, settings.inputs, print_event)
    histories = [training_export.sample_history(asset) for asset in training_export.asset_names]
    if len(histories) == len(data_export.asset_names) == 1:
        # Each file may have named its only asset after itself.
        histories = [msgspec.structs.replace(histories[0], asset=data_export.asset_names[0])]
    return histories, merge_readings(map(data_export.iter_chunks, data_export.asset_names))
