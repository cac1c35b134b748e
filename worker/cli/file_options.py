"""The options of the commands that read an export file."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from worker.inputs.files.options import FileOptions


class OptionDefinition(NamedTuple):
    value_type: Any
    metavar: str | None
    help_text: str


# One entry for each field of FileOptions.
FILE_OPTION_DEFINITIONS = frozendict(
    timezone=OptionDefinition(str, "ZONE", "The zone of times that name none, such as Europe/Berlin. Otherwise UTC."),
    date_order=OptionDefinition(str, "ORDER", "dmy, mdy or ymd, for dates that can be read more than one way."),
    time_format=OptionDefinition(
        str, "FORMAT", "A strftime pattern, or epoch, seconds (from the start) or serial (days)."
    ),
    every=OptionDefinition(str, "SPAN", "Time the rows by their order, this far apart: 100ms, 1s, 5m, 1h."),
    start=OptionDefinition(str, "DATE", "When a file with no dates begins."),
    time_column=OptionDefinition(str, "NAME", "The column of times."),
    asset_column=OptionDefinition(str, "NAME", "The column that names each row's asset."),
    tag_column=OptionDefinition(str, "NAME", "The column of tags, in a file with a row for each value."),
    split_tags=OptionDefinition(str, "MARK", "Read each tag as an asset and a sensor, split at the last such mark."),
    keep=OptionDefinition(
        list[str], "NAME", "Take this column or tag as a sensor, whatever it looks like. Repeatable."
    ),
    ignore=OptionDefinition(list[str], "NAME", "Leave this column or tag out. Repeatable."),
    header_row=OptionDefinition(int, "N", "The row of names, counted from 1; 0 if there is none."),
    decimal=OptionDefinition(str, "MARK", "point or comma, for numbers such as 1,234."),
    encoding=OptionDefinition(str, "NAME", "For text that is not UTF-8, UTF-16 or Windows-1252."),
    sheet=OptionDefinition(str, "NAME", "The sheet of a workbook."),
    good=OptionDefinition(list[str], "FLAG", "The quality flag of a good value, if not 1, 192 or Good. Repeatable."),
    hold=OptionDefinition(bool, None, "An empty cell means no change: hold the sensor's last value."),
    skip_bad_rows=OptionDefinition(
        bool, None, "Leave out rows with too many cells, or no readable time, asset or tag."
    ),
    label_column=OptionDefinition(
        list[str], "ROLE=NAME", "A column of the --labels file, such as start=tripped or asset=unit. Repeatable."
    ),
)


def add_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `file_options` parameter of `command` with one command-line option for each field."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        fields: dict[str, Any] = {}
        for name in FILE_OPTION_DEFINITIONS:
            if (value := arguments.pop(name)) is not None:
                fields[name] = tuple(value) if isinstance(value, list) else value
        command(**arguments, file_options=FileOptions(**fields))

    declared_parameters = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in declared_parameters if parameter.name != "file_options"]
    parameters += map(_create_parameter, FILE_OPTION_DEFINITIONS)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _create_parameter(name: str) -> inspect.Parameter:
    definition = FILE_OPTION_DEFINITIONS[name]
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=definition.help_text,
        metavar=definition.metavar,
        show_default=False,
        rich_help_panel="Reading the file",
    )
    value_type = definition.value_type
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value_type | None, option]
    )
