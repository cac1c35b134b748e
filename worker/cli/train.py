"""`plantwatch train`."""

from pathlib import Path
from typing import Annotated

import typer

from worker.cli.exits import append_hint
from worker.cli.file_options import add_file_options
from worker.cli.options import (
    AssetSelectionOption,
    DatabaseOption,
    PromoteOption,
    UserOption,
    parse_time_range,
    resolve_user,
)
from worker.cli.output import print_lines, print_warning
from worker.cli.progress import describe_stored_version
from worker.cli.training_options import (
    BudgetOption,
    ContextOption,
    ExcludeOption,
    GraceOption,
    MethodOption,
    OffOption,
    RoleOption,
    apply_roles,
    parse_excluded_ranges,
)
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.cli.training_progress import TrainingProgress
lazy from worker.monitoring.overrides import is_pattern
lazy from worker.services.database import connect_database
lazy from worker.services.errors import EmptyDatabaseError, EmptyTrainingRangeError
lazy from worker.services.training import TrainingRequest, train_assets
lazy from worker.services.training_tasks import UntrainedAsset
lazy from worker.settings import load_settings


@add_file_options
def train_models(
    file: Annotated[Path | None, typer.Argument(help="Healthy history.", show_default="the stored readings")] = None,
    asset: AssetSelectionOption = None,
    share_reference: Annotated[bool, typer.Option("--fleet", help="Let the assets share one reference.")] = False,
    promote: PromoteOption = False,
    start_text: Annotated[str | None, typer.Option("--from", help="Train from this time on.", metavar="DATE")] = None,
    end_text: Annotated[
        str | None, typer.Option("--until", help="Train on what came before this time.", metavar="DATE")
    ] = None,
    exclude: ExcludeOption = None,
    method: MethodOption = None,
    budget: BudgetOption = None,
    off: OffOption = None,
    grace: GraceOption = None,
    context: ContextOption = None,
    role: RoleOption = None,
    user: UserOption = None,
    database_url: DatabaseOption = None,
    *,
    file_options: FileOptions,
) -> None:
    """Train a model on healthy readings and store it. An asset's first model is put in use."""
    if share_reference and not is_pattern(asset or ""):
        raise InvalidInputError("--fleet needs a pattern that names its assets, such as --asset 'pump-*'")
    training_overrides = {"method": method, "budget": budget, "off": off, "grace": grace, "context": context}
    settings = apply_roles(load_settings(db=database_url, training=training_overrides), role)
    request = TrainingRequest(
        path=file,
        file_options=file_options,
        asset=asset,
        # An empty value, such as an unset shell variable, leaves that side unbounded.
        time_range=parse_time_range(start_text or None, end_text or None, file_options),
        excluded_ranges=parse_excluded_ranges(exclude, file_options),
        share_reference=share_reference,
        promote=promote,
        user=resolve_user(user),
    )
    asset_count = 0
    failure_count = 0
    with (
        append_hint(EmptyDatabaseError, "give a FILE, or let `plantwatch run` record some"),
        append_hint(EmptyTrainingRangeError, "check --from and --until"),
        TrainingProgress() as progress,
    ):
        for result in train_assets(connect_database(settings), request, settings, progress.handle_event):
            progress.count_asset()
            asset_count += 1
            if isinstance(result, UntrainedAsset):
                failure_count += 1
                print_warning(f"plantwatch: {result.error}")
            else:
                print_lines(f"  {describe_stored_version(result)}")
    if failure_count:
        raise InvalidInputError(f"{failure_count} of {asset_count} assets could not be trained; the others were")
