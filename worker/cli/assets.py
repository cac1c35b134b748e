"""`plantwatch assets`."""

from typing import Annotated

import typer

from worker.cli.command_group import CommandGroup
from worker.cli.options import AssetPatternArgument, BrokersOption, DatabaseOption, JsonOption, NoteOption, UserOption
from worker.cli.output import print_rows
from worker.cli.submission import submit_command
from worker.inputs.files.options import FileOptions
lazy from worker.formatting import format_timestamp
lazy from worker.inputs.files.timezones import parse_option_timestamp
lazy from worker.readings import get_current_timestamp, to_datetime
lazy from worker.services.database import connect_database
lazy from worker.services.fleet import AssetStatus, list_asset_statuses
lazy from worker.settings import load_settings

ASSET_COLUMNS = ("asset", "model", "latest", "budget", "standing")

app = CommandGroup("See the status of assets, and change it.")


@app.register("list")
def list_assets(database_url: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """List the assets that have readings or a model. Times are UTC."""
    settings = load_settings(db=database_url)
    statuses = list_asset_statuses(connect_database(settings), settings.alerting, get_current_timestamp())
    rows = [
        {
            "asset": status.asset,
            "model": status.model_version,
            "latest": status.latest_time,
            "budget": status.budget,
            "standing": _describe_overrides(status) or ("watched" if status.model_version else "no model"),
        }
        for status in statuses
    ]
    print_rows(rows, ASSET_COLUMNS, as_json, "No assets yet.")


@app.register("budget")
def set_budget(
    asset_pattern: AssetPatternArgument,
    budget: Annotated[
        float | None, typer.Argument(metavar="N", help="False alarms a month.", show_default="the model's")
    ] = None,
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Change the false-alarm budget, with no restart and no retraining."""
    submit_command(load_settings(brokers=brokers, db=database_url), "budgeted", asset_pattern, user, budget=budget)


@app.register("maintenance")
def start_maintenance(
    asset_pattern: AssetPatternArgument,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Close its episodes and stop scoring it, until `resume` or `relearn`."""
    submit_command(load_settings(brokers=brokers, db=database_url), "maintenance", asset_pattern, user, note=note)


@app.register("relearn")
def relearn_asset(
    asset_pattern: AssetPatternArgument,
    since_text: Annotated[str | None, typer.Option("--since", help="When it was changed.", show_default="now")] = None,
    sensor: Annotated[str | None, typer.Option(help="Only this one was replaced.", show_default=False)] = None,
    cancel: Annotated[bool, typer.Option("--off", help="Cancel the relearning.")] = False,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Discard its past behaviour. It shows as learning until a person promotes a model trained from now on."""
    settings = load_settings(brokers=brokers, db=database_url)
    if cancel:
        submit_command(settings, "resumed", asset_pattern, user, ends="relearning", note=note)
    else:
        since = to_datetime(parse_option_timestamp(since_text, FileOptions())) if since_text else None
        submit_command(settings, "relearning", asset_pattern, user, since=since, sensor=sensor, note=note)


@app.register("shadow")
def shadow_asset(
    asset_pattern: AssetPatternArgument,
    cancel: Annotated[bool, typer.Option("--off", help="Send its notifications again.")] = False,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Score and record it, but send no notifications."""
    settings = load_settings(brokers=brokers, db=database_url)
    if cancel:
        submit_command(settings, "resumed", asset_pattern, user, ends="shadowed", note=note)
    else:
        submit_command(settings, "shadowed", asset_pattern, user, note=note)


@app.register("retire")
def retire_asset(
    asset_pattern: AssetPatternArgument,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Close its episodes, and stop scoring, retraining and expecting it. Its history stays."""
    submit_command(load_settings(brokers=brokers, db=database_url), "retired", asset_pattern, user, note=note)


@app.register("resume")
def resume_asset(
    asset_pattern: AssetPatternArgument,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """End maintenance or retirement."""
    submit_command(load_settings(brokers=brokers, db=database_url), "resumed", asset_pattern, user, note=note)


def _describe_overrides(status: AssetStatus) -> str:
    descriptions = [status.suspended, "shadow" if status.shadow else None]
    descriptions += [f"learning {sensor or ''}".strip() for sensor in status.relearning]
    descriptions += [
        f"{shelf.sensor or ''} shelved until {format_timestamp(shelf.until)}".strip() for shelf in status.shelves
    ]
    return ", ".join(filter(None, descriptions))
