"""`plantwatch retrain`."""

from collections import Counter
from typing import Annotated

import typer

from worker.cli.exits import EXIT_FAILURE, EXIT_MODEL_HELD
from worker.cli.options import ASSET_PATTERN_HELP, DatabaseOption, JsonOption
from worker.cli.output import print_json, print_lines
lazy from worker.inputs.tags import read_tag_table
lazy from worker.services.database import connect_database
lazy from worker.services.retraining import retrain_assets
lazy from worker.settings import load_settings


def retrain_models(
    asset_pattern: Annotated[str, typer.Option("--asset", help=ASSET_PATTERN_HELP, show_default="all")] = "*",
    days: Annotated[float | None, typer.Option(help="Days of readings to use.", show_default="28")] = None,
    database_url: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train on recent healthy readings, and promote each model that passes its gates. Safe to schedule.

    Exits with 3 if a model was held for review, and with 1 if an asset failed.
    """
    settings = load_settings(db=database_url, retraining={"days": days})
    engine = connect_database(settings)
    tag_table = read_tag_table(settings.inputs.tags)
    outcomes = []
    for outcome in retrain_assets(engine, asset_pattern, tag_table.get_sensor_limits, settings.retraining):
        outcomes.append(outcome)
        if not as_json:
            candidate = f" model {outcome.version}" if outcome.version else ""
            print_lines(f"{outcome.asset}: {outcome.result}{candidate}: {outcome.reason}")
    result_counts: Counter[str] = Counter(outcome.result for outcome in outcomes)
    if as_json:
        print_json(outcomes)
    else:
        _print_totals(result_counts)
    if result_counts["failed"]:
        raise typer.Exit(EXIT_FAILURE)
    if result_counts["held"]:
        raise typer.Exit(EXIT_MODEL_HELD)


def _print_totals(result_counts: Counter[str]) -> None:
    totals = ", ".join(f"{count} {result}" for result, count in result_counts.items())
    print_lines(f"{totals}." if totals else "No assets yet.")
    if result_counts["held"]:
        print_lines("See why with `plantwatch models diff ASSET`, and approve with `plantwatch models promote ASSET`.")
