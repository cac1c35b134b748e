"""`plantwatch models`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from worker.cli.command_group import CommandGroup
from worker.cli.exits import append_hint
from worker.cli.options import AssetFilterOption, DatabaseOption, JsonOption, PromoteOption, UserOption, resolve_user
from worker.cli.output import convert_to_row, format_value, print_json, print_lines, print_rows
from worker.cli.progress import describe_stored_version
lazy from worker.monitoring.model.gate_result import GateResult
lazy from worker.services import models
lazy from worker.services.database import connect_database
lazy from worker.services.errors import InvalidAssetNameError
lazy from worker.settings import load_settings

MODEL_COLUMNS = ("asset", "version", "status", "origin", "started", "ended", "approved_by", "failed")

AssetArgument = Annotated[str, typer.Argument(show_default=False)]
VersionInUseArgument = Annotated[int | None, typer.Argument(show_default="the one in use")]
NewestVersionArgument = Annotated[int | None, typer.Argument(show_default="the newest")]

app = CommandGroup("See models, and choose which are in use.")


@app.register("list")
def list_models(
    asset_pattern: AssetFilterOption = "*", database_url: DatabaseOption = None, as_json: JsonOption = False
) -> None:
    """List every version, with its training range. Times are UTC."""
    engine = connect_database(load_settings(db=database_url))
    rows = [
        convert_to_row(entry) | {"failed": [gate.name for gate in entry.gates if not gate.passed]}
        for entry in models.list_versions(engine, asset_pattern)
    ]
    print_rows(rows, MODEL_COLUMNS, as_json, "No models yet: see `plantwatch train`.")


@app.register("show")
def show_model(
    asset: AssetArgument,
    version: VersionInUseArgument = None,
    database_url: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's training range, settings, report and gate results."""
    description = models.describe_version(connect_database(load_settings(db=database_url)), asset, version)
    if as_json:
        print_json(description.properties | {"gates": description.gates, "report": description.report_lines})
        return
    for key, value in description.properties.items():
        if text := format_value(value):
            print_lines(f"{key.replace('_', ' '):<16}  {text}")
    print_lines("", *description.report_lines, *_describe_gates(description.gates))


@app.register("diff")
def compare_models(
    asset: AssetArgument,
    old: VersionInUseArgument = None,
    new: NewestVersionArgument = None,
    database_url: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two versions. If the newest is in use, it is compared with the one that it replaced."""
    comparison = models.compare_versions(connect_database(load_settings(db=database_url)), asset, old, new)
    if as_json:
        print_json(comparison)
        return
    rows = [convert_to_row(change) for change in comparison.changes]
    print_rows(rows, ("what", "old", "new"), as_json=False, empty_message="They are the same.")
    drift = ", ".join(f"{sensor} {shift:.2f}" for sensor, shift in comparison.drift.items())
    print_lines(
        "",
        f"Drift, in standard deviations: {drift or 'unknown, as sensors were lost'}",
        *_describe_gates(comparison.gates),
    )


@app.register("promote")
def promote_model(
    asset: AssetArgument,
    version: NewestVersionArgument = None,
    user: UserOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Approve a model and put it in use. Later drift is measured from it."""
    user = resolve_user(user)
    version = models.promote_version(connect_database(load_settings(db=database_url)), asset, version, user)
    print_lines(f"{asset}: model {version} is in use, approved by {user}.")


@app.register("rollback")
def roll_back_model(asset: AssetArgument, user: UserOption = None, database_url: DatabaseOption = None) -> None:
    """Go back to the model that was in use before this one."""
    version = models.roll_back_version(connect_database(load_settings(db=database_url)), asset, resolve_user(user))
    print_lines(f"{asset}: model {version} is in use again.")


@app.register("export")
def export_model(
    asset: AssetArgument,
    file: Annotated[Path, typer.Argument(show_default=False)],
    version: Annotated[int | None, typer.Option(show_default="the one in use")] = None,
    database_url: DatabaseOption = None,
) -> None:
    """Write a model to a file."""
    version = models.export_version(connect_database(load_settings(db=database_url)), asset, version, file)
    print_lines(f"Wrote model {version} of {asset} to {file}.")


@app.register("import")
def import_model(
    file: Annotated[Path, typer.Argument(help="From `plantwatch models export`.", show_default=False)],
    asset: Annotated[str | None, typer.Option(help="Whose model it becomes.", show_default="from the file")] = None,
    promote: PromoteOption = False,
    user: UserOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Store a model from a file as an asset's next version."""
    with append_hint(InvalidAssetNameError, "give --asset"):
        asset, model = models.read_importable_model(file, asset)
    engine = connect_database(load_settings(db=database_url))
    stored = models.store_model(engine, asset, model, resolve_user(user), promote=promote, origin="import")
    print_lines(f"{asset}: {describe_stored_version(stored)}")


def _describe_gates(gates: Sequence[GateResult]) -> list[str]:
    return [f"{'Passed' if gate.passed else 'FAILED'} {gate.name}: {gate.detail}." for gate in gates]
